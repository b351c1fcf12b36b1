"""Runs side by side: the mean, deviation and count of their results, over seeds or folds."""

import csv
import html
import io
import json
import math
import statistics
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from treadle.catalog.outcomes import Outcome, Runs, outcomes
from treadle.errors import UsageError, needs_extra
from treadle.runs.run import parse_rule

if TYPE_CHECKING:
    import pandas

FORMULA_STARTS = tuple("=+-@＝＋－＠")
REPEATS = ("seed", "fold")
FOLD_FACTS = ("data.", "valid.", "schedule.steps")
"""What a run records that follows from its fold or seed."""


class Summary(NamedTuple):
    mean: float
    deviation: float | None
    """The sample standard deviation. None for one run."""
    runs: int

    @classmethod
    def of(cls, values: Sequence[float]) -> "Summary":
        if not all(map(math.isfinite, values)):
            return cls(math.nan, None, len(values))
        return cls(statistics.fmean(values), statistics.stdev(values) if len(values) > 1 else None, len(values))


@dataclass
class Row:
    settings: dict[str, Any]
    runs: list[str] = field(default_factory=list)
    """The finished runs. Only these are in the metrics."""
    unfinished: dict[str, str] = field(default_factory=dict)
    """The status of each other run."""
    metrics: dict[str, Summary] = field(default_factory=dict)


@dataclass(repr=False)
class Table:
    by: list[str]
    metrics: list[str]
    rows: list[Row]

    @property
    def unfinished(self) -> dict[str, str]:
        return {name: status for row in self.rows for name, status in row.unfinished.items()}

    def cells(self) -> list[list[str]]:
        """The header and the rows, as people read them."""
        body = [
            [*map(_text, row.settings.values()), str(len(row.runs)), *(_cell(row, name) for name in self.metrics)]
            for row in self.rows
        ]
        return [[*self.by, "runs", *self.metrics], *body]

    def csv(self) -> str:
        """Numbers in full. Text is quoted, and gets a leading ' where a spreadsheet would take it for a formula."""
        output = io.StringIO()
        csv.writer(output, quoting=csv.QUOTE_NONNUMERIC).writerows(map(_inert, line) for line in self._in_full())
        return output.getvalue()

    def to_pandas(self) -> "pandas.DataFrame":
        """The columns of `csv`, with each setting as it was given."""
        with needs_extra("pandas"):
            import pandas

        header, *lines = self._in_full()
        figures = {f"{name} {part}": float for name in self.metrics for part in ("mean", "deviation")}
        return pandas.DataFrame(lines, columns=header).astype(figures)

    def _in_full(self) -> list[list[Any]]:
        parts = [f"{name} {part}" for name in self.metrics for part in ("mean", "deviation", "count")]
        lines: list[list[Any]] = [[*self.by, "count", *parts, "runs", "unfinished"]]
        for row in self.rows:
            figures = [figure for name in self.metrics for figure in row.metrics.get(name, (None, None, 0))]
            names = ["; ".join(row.runs), _named(row.unfinished)]
            lines.append([*row.settings.values(), len(row.runs), *figures, *names])
        return lines

    def __repr__(self) -> str:
        cells = [[_quoted_if_odd(cell) for cell in line] for line in self.cells()]
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        lines = ["  ".join(map(str.ljust, line, widths)).rstrip() for line in cells]
        return "\n".join([*lines, *map(_quoted_if_odd, self._notes())])

    def _repr_html_(self) -> str:
        lines = (
            "".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in line)
            for tag, line in zip(["th", *["td"] * len(self.rows)], self.cells(), strict=True)
        )
        notes = "".join(f"<p>{html.escape(note)}</p>" for note in self._notes())
        return f"<table>{''.join(f'<tr>{line}</tr>' for line in lines)}</table>{notes}"

    def _notes(self) -> list[str]:
        return [f"Not finished, so not counted: {_named(self.unfinished)}"] if self.unfinished else []


def table(
    runs: Runs,
    by: str | Iterable[str] | None = None,
    *,
    metrics: str | Iterable[str] | None = None,
    sort: str | None = None,
) -> Table:
    """Compare runs, or the runs and jobs under some folders.

    Runs that agree in the settings `by` share a row: by default, those that differ only in seed or fold.
    `metrics` are by default those of validation and test. `sort`, such as "min:valid/loss", puts the best row first.
    """
    found = outcomes(runs)
    known = {name for outcome in found for name in outcome.settings}
    settings = _differing(found) if by is None else [_in_full(name, known) for name in _names(by)]
    _require("setting", settings, known)
    results = list(dict.fromkeys(name for outcome in found for name in outcome.results))
    shown = _usual(results) if metrics is None else _names(metrics)
    sign, metric = parse_rule(sort) if sort else (1, None)
    if metric and metric not in shown:
        shown.insert(0, metric)
    if results:
        _require("metric", shown, results)
    rows = [_row(group, settings, shown) for group in _groups(found, settings)]
    rows.sort(key=lambda row: [_order(value) for value in row.settings.values()])
    if metric:
        rows.sort(key=lambda row: _order(sign * row.metrics[metric].mean if metric in row.metrics else None))
    return Table(settings, shown, rows)


def _quoted_if_odd(text: str) -> str:
    """A terminal would obey control codes."""
    return text if text.isprintable() else repr(text)


def _names(names: str | Iterable[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(dict.fromkeys(names))


def _in_full(name: str, known: set[str]) -> str:
    """Such as optimizer.lr for lr, where only one setting ends so."""
    endings = [other for other in known if other.endswith(f".{name}")]
    return endings[0] if name not in known and len(endings) == 1 else name


def _require(kind: str, names: list[str], known: Iterable[str]) -> None:
    known = set(known)
    if missing := [name for name in names if name not in known]:
        raise UsageError(f"no run has the {kind} {missing[0]!r}; they have: {', '.join(sorted(known))}")


def _differing(found: list[Outcome]) -> list[str]:
    chosen = dict.fromkeys(name for outcome in found for name in outcome.chosen)
    incidental = {name for outcome in found for name in outcome.incidental}
    names = [name for name in chosen if name not in incidental and _splits(found, [], name)]
    # Runs that trained differently must not be averaged, but a column that repeats another is only noise.
    started = [outcome for outcome in found if outcome.recorded]
    for name in dict.fromkeys(name for outcome in started for name in outcome.recorded):
        if not name.startswith(FOLD_FACTS) and name not in incidental and _splits(started, names, name):
            names.append(name)
    return names


def _splits(found: list[Outcome], names: list[str], name: str) -> bool:
    if name.rpartition(".")[2] in REPEATS:
        return False
    return len(_groups(found, [*names, name])) > len(_groups(found, names))


def _groups(found: list[Outcome], names: list[str]) -> list[list[Outcome]]:
    groups: dict[str, list[Outcome]] = {}
    for outcome in found:
        groups.setdefault(_key([outcome.settings.get(name) for name in names]), []).append(outcome)
    return list(groups.values())


def _usual(results: list[str]) -> list[str]:
    held_out = [name for name in results if name.startswith(("valid/", "test/"))]
    return held_out or [name for name in results if name.startswith("train/") and name != "train/lr"]


def _key(value: Any) -> str:
    """Equal for 1 and 1.0, but not for 1 and true."""
    if isinstance(value, list):
        return f"[{','.join(map(_key, value))}]"
    return json.dumps(int(value) if isinstance(value, float) and value.is_integer() else value, sort_keys=True)


def _row(group: list[Outcome], settings: list[str], metrics: list[str]) -> Row:
    finished = [outcome for outcome in group if outcome.status == "finished"]
    values = {name: [outcome.results[name] for outcome in finished if name in outcome.results] for name in metrics}
    return Row(
        {name: group[0].settings.get(name) for name in settings},
        [outcome.name for outcome in finished],
        {outcome.name: outcome.status for outcome in group if outcome.status != "finished"},
        {name: Summary.of(numbers) for name, numbers in values.items() if numbers},
    )


def _order(value: Any) -> tuple[int, Any]:
    """Numbers, then text, then what is missing."""
    if isinstance(value, int | float):
        return (0, value) if value == value else (2, 0)
    return (2, 0) if value is None else (1, _text(value))


def _text(value: Any) -> str:
    return "-" if value is None else value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _cell(row: Row, metric: str) -> str:
    if metric not in row.metrics:
        return "-"
    mean, deviation, count = row.metrics[metric]
    spread = "" if deviation is None else f" ± {deviation:.2g}"
    return f"{mean:.5g}{spread}{f' ({count} of {len(row.runs)})' if count < len(row.runs) else ''}"


def _named(statuses: Mapping[str, str]) -> str:
    return "; ".join(f"{name} ({status})" for name, status in statuses.items())


def _inert(value: Any) -> Any:
    if value is None or type(value) in (int, float):
        return value
    text = _text(value)
    return f"'{text}" if text.startswith(("\t", "\r", "\n")) or text.lstrip().startswith(FORMULA_STARTS) else text
