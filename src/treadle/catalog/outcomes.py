"""What each run or job under some folders was asked to do, and what came of it."""

import math
import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from treadle.catalog.find import find_runs
from treadle.catalog.jobfile import Job, job_files, read_job
from treadle.catalog.repeats import LIMITS, repeats
from treadle.errors import UsageError
from treadle.runs.files import local_path
from treadle.runs.run import RECORD, Run, read_record
from treadle.runs.run import open as open_run

Place = str | os.PathLike[str] | Run
Runs = Place | Iterable[Place]


@dataclass
class Outcome:
    name: str
    status: str
    chosen: dict[str, Any]
    """The settings that a person gave, by dotted name."""
    recorded: dict[str, Any] = field(default_factory=dict)
    """All that the run noted of how it trains."""
    results: dict[str, float] = field(default_factory=dict)
    """Empty unless it has finished."""
    incidental: set[str] = field(default_factory=set)
    """The settings that do not tell experiments apart, such as the run's own path."""

    @cached_property
    def settings(self) -> dict[str, Any]:
        return self.recorded | self.chosen


def outcomes(runs: Runs) -> list[Outcome]:
    places = [runs] if isinstance(runs, str | os.PathLike | Run) else list(runs)
    found: dict[Path, Outcome] = {}
    jobs_in = cache(_jobs_in)
    for place in places:
        given = place.path if isinstance(place, Run) else place
        if given is None:
            raise UsageError("a run made with run=False has no folder to compare")
        paths = _runs_at(Path(os.path.abspath(local_path(given))), jobs_in)
        if not paths and not os.path.isfile(given):
            raise UsageError(f"there are no runs or jobs at {given}")
        for path in paths:
            found.setdefault(path.resolve(), _outcome(path, jobs_in(path.parent).get(path)))
    if not found:
        raise UsageError("there are no runs to compare")
    root = os.path.commonpath([Path(outcome.name).parent for outcome in found.values()])
    for outcome in found.values():
        outcome.name = os.path.relpath(outcome.name, root)
    return list(found.values())


def results(run: Run) -> dict[str, float]:
    """The run's latest numbers, and its best ones as best/METRIC."""
    best = {f"best/{goal.partition(':')[2]}": entry["value"] for goal, entry in run.best.items()}
    return {
        name: math.nan if value is None else value
        for name, value in (run.metrics | best).items()
        if value is None or isinstance(value, int | float)
    }


def _runs_at(path: Path, jobs_in: Callable[[Path], dict[Path, Job]]) -> list[Path]:
    if path.is_dir():
        runs = find_runs(path)
        folders = {path, *(run.parent for run in runs)} if runs != [path] else ()
        if found := {*runs, *(run for folder in folders for run in jobs_in(folder))}:
            return sorted(found)
    # A job is named by its run, begun or not, or by its file or log, as a shell's FOLDER/* gives them.
    return [run for run in (path, path.with_suffix("")) if run in jobs_in(path.parent)][:1]


def _jobs_in(folder: Path) -> dict[Path, Job]:
    """By their runs. Other JSON files are passed over."""
    jobs = {}
    for path in job_files(folder):
        with suppress(UsageError, OSError):
            jobs[path.with_suffix("")] = read_job(path)
    return jobs


def _outcome(path: Path, job: Job | None) -> Outcome:
    asked = _flat({key: value for key, value in job.content.items() if key != "settings"} | job.settings) if job else {}
    if not (path / RECORD).exists():
        return Outcome(str(path), "not started", asked)
    try:
        run = open_run(path)
        status, own = run.status, _own_settings(run)
        record = read_record(path)
        compared, repeated = record.get("identity", {}), repeats(run.config, {}, path) | record.get("repeats", {})
        incidental = {"fork", *(name for name, keyword in repeated.items() if keyword not in LIMITS)}
        incidental |= {name.replace("-", "_") for name in incidental}
        recorded = {limit: run.settings.get(limit) for limit in ("epochs", "steps")}
        recorded |= {name.removeprefix("config."): value for name, value in compared.items()} | own
        if run.parent:  # so that a fork shares no row with a run that had its settings from the start
            before = {name.removeprefix("config."): pair[0] for name, pair in run.parent["changes"].items()}
            recorded["parent.step"] = run.parent["step"]
            recorded |= {f"parent.{name}": old for name, old in before.items() if name in recorded}
        found = results(run) if status == "finished" else {}
        return Outcome(str(path), status, asked or own, recorded, found, incidental)
    except (UsageError, OSError):
        return Outcome(str(path), "unreadable", asked)


def _own_settings(run: Run) -> dict[str, Any]:
    match run.notes:
        case {"recipe": str(recipe), "settings": dict(values)}:
            return _flat({"recipe": recipe, **values})
    return _flat(run.config)


def _flat(settings: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in settings.items():
        name = prefix + key.replace("-", "_")
        flat |= _flat(value, f"{name}.") if isinstance(value, dict) and value else {name: value}
    return flat
