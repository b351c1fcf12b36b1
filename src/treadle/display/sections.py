"""A recipe's own part of the report. It is stored as data, so building a report runs no recipe."""

import hashlib
import math
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from treadle.display.graphs import layout
from treadle.display.pages import write_page
from treadle.display.pictures import data_address, encode
from treadle.errors import UsageError
from treadle.runs.files import local_path, write_json

if TYPE_CHECKING:
    from treadle.runs.run import Run

FOLDER = Path("outputs", "sections")


class Section:
    """A titled part of a run's report. Each method adds a panel and returns the section.

    Numbers may be lists, arrays or tensors. Sections are shown by `order`, then by title.
    Those with an order below 0 come first on the page, above the curves.
    """

    def __init__(self, title: str, *, order: float = 0) -> None:
        self.title = title
        self.order = order
        self.panels: list[dict[str, Any]] = []

    def text(self, text: str, *, title: str = "", fixed: bool = False) -> Self:
        """Plain text; with `fixed`, in a fixed-width font."""
        return self._add("text", title, text=str(text), fixed=fixed)

    def table(self, rows: Iterable[Mapping[str, Any]], *, title: str = "") -> Self:
        """A dict for each row. The columns are their keys. The path of a page inside the run becomes a link."""
        records = list(rows)
        header = list(dict.fromkeys(name for row in records for name in row))
        return self._add(
            "table", title, header=header, rows=[[row.get(name, "") for name in header] for row in records]
        )

    def images(self, images: Iterable[Any], captions: Iterable[str] | None = None, *, title: str = "") -> Self:
        """A grid of pictures, each anything that `treadle.Image` takes."""
        sources = [data_address(encode(image)) for image in images]
        texts = _labels(captions, len(sources), "captions") if captions is not None else [""] * len(sources)
        return self._add("images", title, sources=sources, captions=texts)

    def animation(self, gif: str | os.PathLike[str], *, title: str = "", alt: str = "") -> Self:
        """A GIF file, stored whole. `alt` describes it to those who cannot see it."""
        return self._add("images", title, sources=[data_address(Path(gif).read_bytes(), "gif")], captions=[""], alt=alt)

    def heatmap(
        self,
        values: Any,
        *,
        rows: Iterable[Any] | None = None,
        columns: Iterable[Any] | None = None,
        marks: Iterable[Sequence[int]] = (),
        x: str = "",
        y: str = "",
        title: str = "",
    ) -> Self:
        """A matrix, with its first row at the top. `rows` and `columns` label it; `x` and `y` name the axes.

        `marks` are the (row, column) of cells to outline.
        """
        matrix = _plain(values)
        if not matrix or not all(isinstance(row, list) and len(row) == len(matrix[0]) for row in matrix):
            raise UsageError("a heat map needs a matrix: one or more rows of equal length")
        height, width = len(matrix), len(matrix[0])
        rows = _labels(range(height) if rows is None else rows, height, "row labels")
        columns = _labels(range(width) if columns is None else columns, width, "column labels")
        cells = _plain(marks)
        for cell in cells:
            if not (isinstance(cell, list) and len(cell) == 2 and cell[0] in range(height) and cell[1] in range(width)):
                raise UsageError(f"a mark must be a (row, column) of this {height} by {width} matrix, not {cell}")
        return self._add("heatmap", title, values=matrix, rows=rows, columns=columns, marks=cells, x=x, y=y)

    def chart(
        self,
        *,
        lines: Mapping[str, Sequence[Any]] | None = None,
        points: Mapping[str, Sequence[Any]] | None = None,
        x: str = "",
        y: str = "",
        title: str = "",
    ) -> Self:
        """Lines and scattered points, each by name as (xs, ys) or (xs, ys, a hover label for each point)."""
        series = []
        for joined, group in ((True, lines), (False, points)):
            for name, given in (group or {}).items():
                parts = _plain(given)
                if len(parts) not in (2, 3) or not all(isinstance(p, list) and len(p) == len(parts[0]) for p in parts):
                    raise UsageError(f"series {name!r} must be (xs, ys) or (xs, ys, labels), all of one length")
                series.append({"name": name, "joined": joined} | dict(zip(("x", "y", "labels"), parts, strict=False)))
        return self._add("chart", title, series=series, x=x, y=y)

    def graph(self, edges: Iterable[Sequence[Any]], *, title: str = "") -> Self:
        """A directed graph without cycles, drawn left to right, from (source, target) or (source, target, label)."""
        triples = [[*map(str, edge), ""][:3] for edge in edges]
        layout(triples)  # refuses now what the report could not draw
        return self._add("graph", title, edges=triples)

    def save(self, run: "Run | str | os.PathLike[str]") -> None:
        """Store the section in a run, in place of any with the same title. A run with no folder stores nothing."""
        folder = local_path(run) if isinstance(run, str | os.PathLike) else run.path
        if folder is None:
            return
        (folder / FOLDER).mkdir(parents=True, exist_ok=True)
        words = "-".join(re.findall("[a-z0-9]+", self.title.lower()))[:60]
        name = f"{words}-{hashlib.sha256(self.title.encode()).hexdigest()[:8]}.json"
        write_json(folder / FOLDER / name, {"title": self.title, "order": self.order, "panels": self.panels})

    def write(self, out: str | os.PathLike[str]) -> Path:
        """Write the section alone, as an offline HTML page."""
        return write_page(out, {"title": self.title, "parts": [{"panels": list(map(drawable, self.panels))}]})

    def _add(self, kind: str, title: str, **content: Any) -> Self:
        self.panels.append(_plain({"kind": kind, "title": title, **content}))
        return self


def drawable(panel: dict[str, Any]) -> dict[str, Any]:
    if panel["kind"] == "chart":  # a copy, since the page adds to each series
        return panel | {"series": [each | {"name": str(each["name"])} for each in panel["series"]]}
    if panel["kind"] == "table":  # in a report's own tables, a dict is a link or a winner
        return panel | {"rows": [[str(c) if isinstance(c, dict) else c for c in row] for row in panel["rows"]]}
    return panel | layout(panel["edges"]) if panel["kind"] == "graph" else panel


def _labels(labels: Iterable[Any], count: int, what: str) -> list[str]:
    texts = [str(_plain(label)) for label in labels]
    if len(texts) != count:
        raise UsageError(f"expected {count} {what}, but got {len(texts)}")
    return texts


def _plain(value: Any) -> Any:
    """JSON values, with null for a number that is not finite."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, Mapping):
        return {str(name): _plain(item) for name, item in value.items()}
    return [_plain(item) for item in value] if isinstance(value, Iterable) else str(value)
