"""Where each run under a folder stands."""

from pathlib import Path
from typing import Any

from rich.cells import cell_len

from treadle.catalog.find import find_runs
from treadle.display.words import duration, printable, shown
from treadle.errors import UsageError
from treadle.remote.reading import glance, runs_at
from treadle.remote.store import Store
from treadle.runs.files import is_url
from treadle.runs.holds import validator_folders

Entry = dict[str, Any]

HEADER = ("run", "status", "step", "steps/s", "left", "best")
COLORS = {"finished": 32, "running": 36, "training": 36, "loading": 36, "stopped": 33}  # all else is red
FIELDS = ("status", "step", "total", "epoch", "speed", "seconds_left", "updated", "metrics", "best", "error")
VALIDATOR_FIELDS = ("status", "scored", "step", "metrics", "best", "request", "error")


def survey(folder: Path) -> list[Entry]:
    """JSON values for each run. One that cannot be read is listed as "unreadable", with the reason."""
    if is_url(folder):
        return [_entry(url, name) | {"path": Store(url).url} for name, url in runs_at(folder).items()]
    return [
        _entry(path, str(path.relative_to(folder)) if path != folder else folder.resolve().name)
        for path in find_runs(folder)
    ]


def _entry(path: Path | str, name: str) -> Entry:
    entry: Entry = {"run": name, "path": str(path)} | dict.fromkeys(FIELDS)
    folder = None if is_url(path) else Path(path)
    try:
        run = glance(path)
        info, folder = run.info, run.path
        found = entry | {field: info.get(field) for field in FIELDS}
        _run_row(found)  # fails now, for this run alone, if a field is of the wrong kind
        entry = found if found["status"] == "training" else found | {"seconds_left": None}
    except (UsageError, OSError) as error:
        entry |= {"status": "unreadable", "error": str(error)}
    except (TypeError, KeyError, AttributeError):
        entry |= {"status": "unreadable", "error": "its status.json was not written by Treadle"}
    summaries = {name: validator.summary() for name, validator in validator_folders(folder).items()}
    entry["validators"] = {name: {f: own.get(f) for f in VALIDATOR_FIELDS} for name, own in summaries.items()}
    return entry


def as_table(entries: list[Entry], color: bool) -> str:
    """A line for each run, and below it one for each of its validators. An error ends its line."""
    rows = [[*HEADER, ""]]
    for entry in entries:
        rows.append(_run_row(entry))
        rows += [_validator_row(name, validator) for name, validator in entry["validators"].items()]
    rows = [[printable(str(cell)) for cell in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    lines: list[str] = []
    for row in rows:
        cells = [cell + " " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True)]
        if color and lines:
            cells[1] = f"\x1b[{COLORS.get(row[1], 31)}m{cells[1]}\x1b[0m"
        lines.append("  ".join(cells).rstrip())
    return "\n".join(lines)


def _run_row(entry: Entry) -> list[str]:
    step = shown(entry["step"]) + (f"/{shown(entry['total'])}" if entry["total"] else "")
    left = "" if entry["seconds_left"] is None else duration(entry["seconds_left"])
    best = next((_best(goal.partition(":")[2], best) for goal, best in (entry["best"] or {}).items() if best), "")
    speed = shown(entry["speed"]) if entry["speed"] else ""
    return [entry["run"], entry["status"], step, speed, left, best, _last_line(entry["error"])]


def _validator_row(name: str, validator: Entry) -> list[str]:
    best = _best(validator["best"]["metric"], validator["best"]) if validator["best"] else ""
    remark = _last_line(validator["error"]) or ("asked to finish" if validator["request"] else "")
    return [f"  validator {name}", validator["status"] or "unreadable", shown(validator["step"]), "", "", best, remark]


def _best(metric: str, best: Entry) -> str:
    return f"{metric} {shown(best['value'])} at {shown(best['step'])}"


def _last_line(error: str | None) -> str:
    return (error or "").strip().rpartition("\n")[2][:200]
