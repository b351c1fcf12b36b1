"""One offline HTML page about a run, or about several side by side."""

import os
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np

from treadle.catalog.table import table as compared
from treadle.display import panels
from treadle.display.curves import Curve, Logged
from treadle.display.pages import render, write_page
from treadle.display.panels import Panel
from treadle.display.scores import best_columns, directions, marked, tested
from treadle.display.settings import told_apart
from treadle.display.words import duration, shown
from treadle.errors import UsageError
from treadle.remote.reading import open as open_run
from treadle.runs.files import local_path
from treadle.runs.run import Run

MOST_RUNS = 100
TILES = 12


def report(*runs: Run | str | os.PathLike[str], out: str | os.PathLike[str] | None = None) -> Path | None:
    """Write the page and return its path: by default RUN/report.html, or comparison.html for several runs.

    A run with no folder is written only if `out` is given.
    """
    if not 0 < len(runs) <= MOST_RUNS:
        raise UsageError(f"a report takes 1 to {MOST_RUNS} runs, not {len(runs)}")
    opened = [run if isinstance(run, Run) else open_run(run) for run in runs]
    if out is None:
        out = "comparison.html" if len(opened) > 1 else opened[0].path and opened[0].path / "report.html"
    if out is None:
        return None
    if len(opened) == 1:
        return write_page(out, _one(opened[0], local_path(out)))
    return write_page(out, _several(dict(zip(_names(opened), opened, strict=True)), local_path(out)))


def notebook_html(run: Run) -> str:
    """A small table of a run's scores and their curves. It has no script, so every notebook shows it."""
    logged, bests = panels.logged_by(run), panels.bests(run)
    rows = [
        (name, value, bests.get(name), _sparkline(logged.numbers[name][0]) if name in logged.numbers else "")
        for name, value in _scores(run).items()
    ]
    return render("notebook.html", **_heading(run, logged), error=run.error, rows=rows)


def _one(run: Run, page: Path) -> dict[str, Any]:
    logged, bests, scores = panels.logged_by(run), panels.bests(run), _scores(run)
    notes = {name: f"best {shown(best['value'])} at step {best['step']:,}" for name, best in bests.items()}
    notes |= dict.fromkeys([name for name in scores if name.startswith("test/")], tested(run, logged))
    settings = panels.settings("Settings", panels.settings_of(run))
    own = _own_parts(run, logged, panels.IMAGE_BYTES, page)
    latest = panels.table("Latest values", ["name", "value"], [list(pair) for pair in scores.items()])
    return _heading(run, logged) | {
        "errors": [("The run failed", run.error)] if run.error else [],
        "tiles": [(name, value, notes.get(name, "")) for name, value in scores.items()][:TILES],
        "parts": [
            *(part for part in own if part.get("leads")),
            *_part("Curves", panels.charts({"": logged})),
            *(part for part in own if not part.get("leads")),
            *_part("Details", [settings, *_records(run)] + [latest] * (len(scores) > TILES)),
        ],
    }


def _several(runs: dict[str, Run], page: Path) -> dict[str, Any]:
    logs = {name: panels.logged_by(run) for name, run in runs.items()}
    settings = [panels.settings_of(run) for run in runs.values()]
    values = {key: [own.get(key) for own in settings] for own in settings for key in own}
    differing = {key: told_apart(key, own) for key, own in values.items() if len(set(map(str, own))) > 1}
    shared = panels.settings("Settings in common", {key: own[0] for key, own in values.items() if key not in differing})
    bests = {name: panels.bests(run) for name, run in runs.items()}
    signs = directions(runs, logs, bests)
    results = best_columns(logs, bests, signs) | _latest(runs, logs)
    tables = [_by_run("Results", runs, results, page)]
    if differing := {key: own for key, own in differing.items() if set(own) != {"–"}}:
        tables.append(_by_run("Settings that differ", runs, differing, page))
    image_bytes = panels.IMAGE_BYTES // len(runs)
    each = [
        (name, _own_parts(run, logs[name], image_bytes, page) + _part("Details", _records(run)))
        for name, run in runs.items()
    ]
    return {
        "title": f"{len(runs)} runs",
        "subtitle": ", ".join(f"{n} {status}" for status, n in Counter(r.status for r in runs.values()).items()),
        "errors": [(f"{name} failed", run.error) for name, run in runs.items() if run.error],
        "tiles": _winners(list(runs), results),
        "parts": [
            *_part("Over seeds and folds", _repeats([run for run in runs.values() if run.path], signs)),
            *_part("Runs", tables),
            *(part | {"runs": list(runs)} for part in _part("Curves", panels.charts(logs))),
            *_part("Settings", [shared]),
        ],
        "each": each,
    }


def _latest(runs: dict[str, Run], logs: dict[str, Logged]) -> dict[str, list[Any]]:
    columns: dict[str, list[Any]] = {fact: [getattr(run, fact) for run in runs.values()] for fact in ("status", "step")}
    scores = [_scores(run) for run in runs.values()]
    if any(has_tests := [any(metric.startswith("test/") for metric in own) for own in scores]):
        columns["tested"] = [
            tested(runs[name], logs[name]) if has else None for name, has in zip(runs, has_tests, strict=True)
        ]
    metrics = sorted(dict.fromkeys(metric for own in scores for metric in own), key=_importance)[:TILES]
    return columns | {metric: [own.get(metric) for own in scores] for metric in metrics}


def _winners(names: list[str], results: dict[str, list[Any]]) -> list[tuple[str, Any, str]]:
    """A tile for each best score, since a long table may have its winner out of sight."""
    tiles = []
    for score, cells in results.items():
        if won := [(name, cell["winner"]) for name, cell in zip(names, cells, strict=True) if isinstance(cell, dict)]:
            tiles.append((score, won[0][1], won[0][0] + f", tied with {len(won) - 1} more" * (len(won) > 1)))
    return tiles[:TILES]


def _by_run(title: str, runs: dict[str, Run], columns: dict[str, list[Any]], page: Path) -> Panel:
    names = [panels.linked(name, "report.html", run, page) for name, run in runs.items()]
    rows = [list(row) for row in zip(names, *columns.values(), strict=True)]
    return panels.table(title, ["run", *columns], rows) | {"swatches": True, "wide": True}


def _repeats(runs: list[Run], signs: dict[str, int]) -> list[Panel]:
    """The table of `treadle table`, if some runs differ only in seed or fold."""
    found = compared(runs) if runs else None
    if found is None or len(found.rows) == len(runs):
        return []
    header, *rows = found.cells()
    columns = []
    for name, cells in zip(header, zip(*rows, strict=True), strict=True):
        means = [row.metrics[name].mean if name in row.metrics else None for row in found.rows]
        columns.append(marked(cells, means, signs[name]) if name in signs else told_apart(name, cells))
    table = panels.table("Mean ± standard deviation", header, [list(row) for row in zip(*columns, strict=True)])
    return [table | {"wide": True}, panels.pairs("Not finished, so not counted", found.unfinished.items())]


def _records(run: Run) -> list[Panel]:
    return [panels.parent(run), panels.provenance(run), panels.checkpoints(run)]


def _own_parts(run: Run, logged: Logged, image_bytes: int, page: Path) -> list[dict[str, Any]]:
    outputs = _part("Outputs", panels.outputs(run, logged, image_bytes))
    return panels.stored_sections(run, page) + outputs + _part("Where the time goes", panels.profile(run))


def _part(title: str, members: list[Panel]) -> list[dict[str, Any]]:
    """A section of the page, unless it has nothing to show."""
    members = [panel for panel in members if panel.get("rows") != []]
    return [{"title": title, "panels": members}] if members else []


def _heading(run: Run, logged: Logged) -> dict[str, Any]:
    info, clock = run.info, logged.numbers.get("time/seconds")
    facts = [
        run.notes.get("recipe"),
        f"step {run.step:,}" + (f" of {info['total']:,}" if info.get("total") else ""),
        run.parent and f"forked from {Path(run.parent['path']).name} at step {run.parent['step']:,}",
        info.get("epoch") and f"epoch {info['epoch']:,}",
        clock and duration(np.nan_to_num(clock[0].values[-1])),
        info.get("speed") and f"{shown(info['speed'])} steps/s",
    ]
    title = run.path.resolve().name if run.path else "unsaved run"
    return {"title": title, "status": run.status, "subtitle": " · ".join(str(fact) for fact in facts if fact)}


def _scores(run: Run) -> dict[str, Any]:
    values = panels.scalars(run)
    names = [name for name in values if name not in panels.BOOKKEEPING and not name.startswith(("time/", "train/lr"))]
    return {name: values[name] for name in sorted(names, key=_importance)}


def _importance(name: str) -> int:
    return {"test": 0, "valid": 1, "validator": 2, "train": 3}.get(name.partition("/")[0], 4)


def _names(runs: list[Run]) -> list[str]:
    """Each run's path without the folders that all share."""
    places = [run.url or (run.path and run.path.resolve()) for run in runs]
    if repeated := [place for place, count in Counter(places).items() if place and count > 1]:
        raise UsageError(f"{repeated[0]} is named twice")
    paths = [Path(os.sep, place).absolute() if place else None for place in places]
    common = os.path.commonpath([path.parent for path in paths if path] or [Path()])
    return [str(path.relative_to(common)) if path else f"unsaved run {n}" for n, path in enumerate(paths, 1)]


def _sparkline(curve: Curve) -> str:
    """The points of an SVG polyline that fills 160 by 28 pixels."""
    line = curve.means(80)
    if len(line.steps) < 2:
        return ""
    x, y = ((part - part.min()) / (np.ptp(part) or 1) for part in (line.steps, line.values))
    return " ".join(f"{160 * a:.1f},{28 * (1 - b):.1f}" for a, b in zip(x, y, strict=True))
