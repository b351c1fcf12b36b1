"""What a report holds, as plain data. A panel is a dict with a "kind" and a "title", as a `Section` makes them."""

import math
import os
import shlex
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any
from urllib.parse import quote

import numpy as np

from treadle.display import columns, curves, scores, sections, shares
from treadle.display.curves import Column, Curve, Logged
from treadle.display.pictures import data_address, encode, logged_picture
from treadle.display.settings import in_words, told_apart
from treadle.errors import UsageError
from treadle.runs import history
from treadle.runs.files import read_json
from treadle.runs.holds import validator_folders
from treadle.runs.run import Run

Panel = dict[str, Any]

POINTS, CURVE_POINTS = 130_000, 4_000  # for the page, and for one curve
IMAGE_BYTES = 1_500_000
MOMENTS = 12  # how many of a name's images or texts are shown
TEXT_LENGTH = 5_000
CELLS = 10_000
BOOKKEEPING = ("step", "epoch", "time/seconds")


def logged_by(run: Run) -> Logged:
    """The run's history, and its validators' scores as validator/NAME/METRIC."""
    scored = (
        {"step": step} | _under(name, record)
        for name, validator in validator_folders(run.path).items()
        for step, record in validator.scores().items()
    )
    rows = history.read_rows(run.path / history.FILE, parse=columns.parse) if run.path else run.rows()
    logged = replace(columns.read(chain(rows, scored)), forked_at=run.parent.get("step", 0))
    scores.place_tests(run, logged)
    return logged


def charts(logs: Mapping[str, Logged]) -> list[Panel]:
    """For one run, a chart for each quantity over all its data sets. For several, a chart for each name."""
    groups: dict[str, list[tuple[str, int | None, Curve]]] = {}
    for place, (run, logged) in enumerate(logs.items()):
        sets = _data_sets(logged)
        for name, lines in logged.numbers.items():
            if name in BOOKKEEPING:
                continue
            title, label = _placed(name, sets)
            for line in lines:
                if len(logs) == 1 and logged.forked_at:
                    halves = zip((", parent", ""), line.split(logged.forked_at), strict=True)
                    members = [(label + line.element + whose, None, half) for whose, half in halves if len(half.steps)]
                    groups.setdefault(title, []).extend(members)
                elif len(logs) == 1:
                    groups.setdefault(title, []).append((label + line.element, None, line))
                else:
                    groups.setdefault(name + line.element, []).append((run, place, line))
    # A lone point is no curve, and stands among the latest values.
    drawn = {title: group for title, group in groups.items() if any(len(line.steps) > 1 for *_, line in group)}
    most = _allowance([len(line.steps) for group in drawn.values() for *_, line in group])
    return [
        {"kind": "chart", "title": title, "x": "step", "series": [_series(*member, most) for member in drawn[title]]}
        for title in sorted(drawn, key=lambda title: _rank(title, [label for label, *_ in drawn[title]]))
    ]


def _data_sets(logged: Logged) -> set[str]:
    """Such as the "night" of valid/night/loss, which is known by there being a train/loss."""
    found = (name.split("/", 2) for name in logged.numbers if name.startswith(("valid/", "test/")))
    return {parts[1] for parts in found if len(parts) == 3 and f"train/{parts[2]}" in logged.numbers}


def _placed(name: str, sets: set[str]) -> tuple[str, str]:
    """The chart that a name belongs in, and its label there."""
    parts = name.split("/")
    if parts[0] not in ("train", "valid", "test", "validator") or len(parts) == 1:
        return name, name
    has_set = parts[0] == "validator" or (parts[0] != "train" and parts[1] in sets)
    cut = 2 if has_set and len(parts) > 2 else 1
    return "/".join(parts[cut:]), "/".join(parts[:cut])


def _rank(title: str, labels: list[str]) -> tuple[bool, bool, bool]:
    """Losses first, then other validated scores, and timings last."""
    return title.startswith("time/"), not title.endswith("loss"), "valid" not in " ".join([title, *labels])


def _allowance(lengths: list[int]) -> int:
    """The most points that each curve may have. Short curves leave their share to long ones."""
    most = CURVE_POINTS
    while most > 8 and sum(min(length, most) for length in lengths) > POINTS:
        most = most * 3 // 4
    return most


def _series(name: str, run: int | None, line: Curve, most: int) -> dict[str, Any]:
    series: dict[str, Any] = {"name": name, "joined": True, **line.thinned(most).points()}
    if run is not None:
        series["run"] = run
    if len(line.steps) > curves.DENSE:
        series["means"] = line.means(min(150, max(2, most // 8))).points()
    return series


def outputs(run: Run, logged: Logged, image_bytes: int) -> list[Panel]:
    """Logged arrays, images and text."""
    panels = [_array(f"{name}, step {step:,}", array) for name, (step, array) in logged.arrays.items()]
    for name, column in logged.images.items():
        room, sources, captions = image_bytes // len(logged.images), [], []
        for step, value in _moments(column):
            if picture := logged_picture(run.path, value, longest=min(768, max(32, math.isqrt(room // 3)))):
                sources.append(data_address(encode(picture)))
                captions.append(f"step {step:,}")
                room -= len(sources[-1])
                if room < len(sources[-1]):
                    break
        panels.append({"kind": "images", "title": name, "sources": sources[::-1], "captions": captions[::-1]})
    for name, column in logged.texts.items():
        moments = [(step, text[:TEXT_LENGTH] + "…" * (len(text) > TEXT_LENGTH)) for step, text in _moments(column)]
        panels.append({"kind": "texts", "title": name, "moments": moments})
    return panels


def _moments(column: Column) -> list[tuple[int, Any]]:
    """Entries spread evenly over the run, newest first."""
    places = np.linspace(len(column.steps) - 1, 0, min(MOMENTS, len(column.steps))).round().astype(int)
    return [(column.steps[place], column.values[place]) for place in places]


def _array(title: str, array: list[Any]) -> Panel:
    try:
        matrix = np.array(array, dtype=np.float64, ndmin=2)
    except (TypeError, ValueError):
        return _note(title, str(array)[:TEXT_LENGTH])
    if matrix.ndim > 2 or not 0 < matrix.size <= CELLS:
        return _note(title, f"An array of shape {matrix.shape}. Its values are in history.jsonl.")
    return sections.Section("").heatmap(matrix, title=title).panels[0]


def stored_sections(run: Run, page: Path) -> list[dict[str, Any]]:
    """`page` is the file that will show them, which links start from."""
    found = []
    for file in (run.path / sections.FOLDER).glob("*.json") if run.path else ():
        try:
            section = read_json(file)
            members = [_with_links(sections.drawable(panel), run, page) for panel in section["panels"]]
            found.append((float(section["order"]), str(section["title"]), members))
        except (OSError, UsageError, KeyError, TypeError, ValueError):
            found.append((math.inf, file.stem, [_damaged(file)]))
    found.sort(key=lambda entry: entry[:2])
    return [{"title": title, "panels": panels, "leads": order < 0} for order, title, panels in found]


def _with_links(panel: Panel, run: Run, page: Path) -> Panel:
    if panel["kind"] != "table":
        return panel
    return panel | {"rows": [[linked(cell, cell, run, page) for cell in row] for row in panel["rows"]]}


def linked(text: Any, target: Any, run: Run, page: Path) -> Any:
    """The text as a link, if the target is a page inside the run."""
    if run.path and isinstance(target, str) and target.endswith(".html"):
        with suppress(OSError, ValueError):  # on Windows, no relative path leads to another drive
            file = (run.path / target).resolve()
            if file.is_relative_to(run.path.resolve()) and file.is_file():
                return {"text": text, "href": quote(Path(os.path.relpath(file, page.resolve().parent)).as_posix())}
    return text


def profile(run: Run) -> list[Panel]:
    if not run.path or not (file := run.path / shares.FILE).exists():
        return []
    try:
        found = read_json(file)
        return [table("", shares.HEADER, shares.rows(found)), _note("", "\n".join(shares.notes(found, Path())))]
    except (OSError, KeyError, TypeError, ValueError, AttributeError, ZeroDivisionError):
        return [_damaged(file)]


def settings_of(run: Run) -> dict[str, Any]:
    """The config's lists stay lists, for the trackers."""
    own = {name.removeprefix("optimizers."): value for name, value in _flat(run.settings)}
    return own | dict(_flat(run.config or {}, joins=False))


def settings(title: str, values: Mapping[str, Any]) -> Panel:
    return pairs(title, ((name, in_words(name, value)) for name, value in values.items()))


def parent(run: Run) -> Panel:
    """Where a fork began, and what it changed."""
    found = run.parent
    changes = [(name, " → ".join(told_apart(name, both))) for name, both in found.get("changes", {}).items()]
    return pairs("Forked from", [("run", found.get("path")), ("step", found.get("step")), *changes])


def provenance(run: Run) -> Panel:
    facts = dict(run.provenance)
    facts["command"] = shlex.join(facts.get("command", []))
    if git := facts.pop("git", None):
        # The diff may hold anything, and reports get passed around.
        facts["commit"] = git["commit"] + (" with uncommitted changes" if git.get("diff") else "")
    facts |= facts.pop("versions", {})
    return pairs("Provenance", chain(_flat(facts), _flat(run.plan, "plan.")))


def checkpoints(run: Run) -> Panel:
    reasons: dict[int, list[str]] = {step: [] for step in run.checkpoints}
    for name, best in bests(run).items():
        reasons.get(best["step"], []).append(f"best {name}")
    if reasons:
        reasons[max(reasons)].insert(0, "last")
    return table("Checkpoints", ["step", "kept as"], [[step, ", ".join(why)] for step, why in reasons.items()][::-1])


def bests(run: Run) -> dict[str, dict[str, Any]]:
    """The step and value of each best score, the validators' among them."""
    found = {name.partition(":")[2]: best for name, best in run.best.items() if best}
    for name, validator in validator_folders(run.path).items():
        if best := validator.summary().get("best"):
            found[f"validator/{name}/{best['metric']}"] = best
    return found


def scalars(run: Run) -> dict[str, Any]:
    """The latest value of each number, the validators' among them."""
    latest = dict(run.metrics)
    for name, validator in validator_folders(run.path).items():
        latest |= _under(name, validator.summary())
    return {name: value for name, value in latest.items() if isinstance(value, int | float | None)}


def _under(validator: str, record: dict[str, Any]) -> dict[str, Any]:
    return {f"validator/{validator}/{metric}": value for metric, value in record.get("metrics", {}).items()}


def table(title: str, header: list[str], rows: list[list[Any]]) -> Panel:
    return {"kind": "table", "title": title, "header": header, "rows": rows}


def pairs(title: str, items: Iterable[tuple[str, Any]]) -> Panel:
    """Names and values. Numbers are shown in full, as settings must be."""
    rows = [(name, str(value)) for name, value in items if value not in (None, "", [], {})]
    return {"kind": "pairs", "title": title, "rows": rows}


def _note(title: str, text: str) -> Panel:
    return {"kind": "text", "title": title, "text": text}


def _damaged(file: Path) -> Panel:
    return _note("", f"{file.name} is damaged, and was passed over.")


def _flat(value: Any, prefix: str = "", joins: bool = True) -> Iterator[tuple[str, Any]]:
    if isinstance(value, list) and any(isinstance(item, dict) for item in value):
        value = value[0] if len(value) == 1 else dict(enumerate(value))
    if isinstance(value, dict):
        for name, item in value.items():
            yield from _flat(item, f"{prefix}{name}.", joins)
    else:
        yield prefix[:-1], ", ".join(map(str, value)) if joins and isinstance(value, list) else value
