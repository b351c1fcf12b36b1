"""The commands for many runs: jobs, sweep and table."""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from treadle.catalog.jobfile import Job, job_files
from treadle.catalog.table import table as compare
from treadle.cli.commands import recipe_settings, run_recipe
from treadle.display.words import printable
from treadle.errors import UsageError
from treadle.jobs.folder import JobFolder
from treadle.jobs.space import parse_space
from treadle.jobs.sweep import Sweep, check_size, draws, grid
from treadle.recipes.bounds import Bounded
from treadle.runs.files import write_bytes
from treadle.runs.run import parse_rule

if TYPE_CHECKING:
    from treadle.jobs.scheduler import Executor, JobSource


@dataclass(kw_only=True)
class Working(Bounded):
    folder: Path = field(metadata={"positional": True})
    """The folder of job files. Their runs and logs are written beside them."""
    script: Path | None = None
    """Your own training script. It is given --run=FOLDER/NAME, and a flag for each setting."""
    workers: int | None = None
    """Jobs at a time, spread over the GPUs. By default one for each GPU, or else 1; on Ray, as many as fit."""
    threads: int | None = None
    """Threads for each job. By default its share of this machine; on Ray, 1."""
    tries: int = 3
    """How often a job may raise an error before it has failed."""
    retry: bool = False
    """Give failed jobs all their tries again."""
    wait: bool = True
    """Stay until the jobs that other commands are running have ended, to take them up if those die."""
    ray: str | None = field(default=None, metadata={"const": "local"})
    """Run on the Ray cluster at this address. With no address, start a private one on this machine."""

    def __post_init__(self) -> None:
        self.at_least(1, "workers", "threads", "tries")
        if self.ray and "=" in self.ray:
            raise UsageError(f"--ray took {self.ray!r} for its address: put --ray last")
        if self.script and not self.script.is_file():
            raise UsageError(f"--script: there is no file {self.script}")


@dataclass(kw_only=True)
class Sweeping(Working):
    space: list[str] = field(default_factory=list, metadata={"positional": True})
    """Settings as NAME=VALUES: epochs=2 (fixed), lr=0.1,0.01 (choices), depth=2..6 or lr=log:1e-4..1e-1 (ranges)."""
    recipe: str | None = None
    """The training command to sweep, such as classify or "sequence train", in place of --script."""
    method: Literal["grid", "random", "optuna"] = "grid"
    """How points are chosen."""
    trials: int | None = None
    """How many points random or optuna tries. Raise it later to extend the sweep."""
    seeds: int | None = None
    """Run each point with seed=0, 1, ... up to this many."""
    goal: str = "min:valid/loss"
    """The final metric that optuna optimises and that orders the table. For a run's best value: min:best/valid/loss."""
    sweep_seed: int = 0
    """Decides which points random and optuna draw."""
    write_only: bool = False
    """Write the jobs and leave them for `treadle jobs`."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.at_least(1, "trials", "seeds")
        if (self.recipe is None) == (self.script is None):
            raise UsageError("give either --recipe or --script")
        if (self.method == "grid") != (self.trials is None):
            raise UsageError("--trials goes with --method random or optuna, and they need it")
        if not self.space and (self.trials or not self.seeds):
            raise UsageError("name the settings to sweep as NAME=VALUES, such as lr=0.1,0.01")
        parse_rule(self.goal)
        if self.method == "optuna" and self.write_only:
            raise UsageError("optuna needs results to choose its points, so it cannot go with --write-only")
        check_size((self.trials or 1) * (self.seeds or 1))


@dataclass(kw_only=True)
class Comparing:
    runs: list[Path] = field(metadata={"positional": True})
    """Runs, or folders of runs or jobs."""
    by: list[str] | None = None
    """The settings that make a row. By default all that differ, except seed and fold."""
    metrics: list[str] | None = None
    """The metrics to show. By default those of validation and test."""
    sort: str | None = None
    """Put the best row first, by such as max:valid/accuracy."""
    csv: Path | None = None
    """Also write the table to this file."""


def jobs(settings: Working) -> None:
    if not job_files(settings.folder):
        raise UsageError(f"there are no job files (NAME.json) in {settings.folder}")
    _raise_failures(_work(settings, JobFolder(settings.folder.resolve())))


def sweep(settings: Sweeping) -> None:
    space = parse_space(settings.space)
    if settings.seeds and "seed" in space:
        raise UsageError("give either --seeds or seed=..., not both")
    script = settings.script.name if settings.script else None
    written = Sweep(settings.folder.resolve(), settings.recipe, script, settings.seeds, partial(_prepare, settings))
    source: JobSource = written
    if settings.trials is None:
        written.add(grid(space))
    elif settings.method == "random":
        written.add(draws(space, settings.sweep_seed, settings.trials))
    else:
        from treadle.jobs.optuna_sweep import OptunaSweep

        source = OptunaSweep(written, space, settings.trials, settings.goal, settings.sweep_seed)
    if settings.write_only:
        print(f"{len(written.paths())} jobs are in {settings.folder}")
        return
    failed = _work(settings, source)
    try:
        print(f"\n{compare(written.paths(), sort=settings.goal)}")
    except UsageError as error:
        print(f"\n{compare(written.paths())}")
        _say(f"Not ordered by --goal: {error}")
    _raise_failures(failed)


def table(settings: Comparing) -> None:
    found = compare(settings.runs, by=settings.by, metrics=settings.metrics, sort=settings.sort)
    print(found)
    if settings.csv:
        write_bytes(settings.csv, found.csv().encode("utf-8-sig"))  # without the mark, Excel guesses the encoding


def _prepare(settings: Working, job: Job) -> Callable[[], object]:
    """Check a job, and give the function that runs it."""
    if job.recipe is not None:
        values = {**job.settings, "run": str(job.run)}
        recipe_settings(job.recipe, values)
        return partial(run_recipe, job.recipe, values)
    if settings.script is None or settings.script.name != job.script:
        raise UsageError(f"this job is for a script named {job.script}: give its path with --script")
    from treadle.jobs.script import run_script

    return partial(run_script, settings.script.absolute(), job)


def _executor(settings: Working) -> "AbstractContextManager[Executor]":
    if settings.ray:
        from treadle.jobs.cluster import on_ray

        return on_ray(settings.ray, settings.workers, settings.threads)
    from treadle.jobs.local import Local

    return nullcontext(Local(settings.workers, settings.threads))


def _work(settings: Working, source: "JobSource") -> dict[Path, str]:
    from treadle.jobs.scheduler import Scheduler

    scheduler = Scheduler(source, partial(_prepare, settings), _say, settings.tries, settings.retry, settings.wait)
    with _executor(settings) as executor:
        scheduler.work(executor)
    _say(f"{len(scheduler.finished)} of {len(source.paths())} jobs have finished")
    return scheduler.failed


def _say(text: str) -> None:
    print(printable(text), flush=True)


def _raise_failures(failed: dict[Path, str]) -> None:
    for path, error in sorted(failed.items()):
        print(printable(f"{path.stem} failed: {error}"), file=sys.stderr)
    if failed:
        print("Edit a job's file to run it again, or give --retry.", file=sys.stderr)
        raise SystemExit(1)
