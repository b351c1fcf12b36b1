"""Sweeps, written as jobs. The job files are a sweep's only state, so it resumes, grows and can be shared."""

import itertools
import math
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from treadle.catalog.jobfile import Job, job_files, read_job
from treadle.errors import UsageError
from treadle.jobs.folder import folder_lock
from treadle.jobs.space import Choices, Range, Space
from treadle.runs.files import write_json

MAX_JOBS = 10_000
Point = dict[str, Any]


def grid(space: Space) -> Iterator[Point]:
    axes = [_axis(name, values) for name, values in space.items()]
    check_size(math.prod(map(len, axes)))
    return (dict(zip(space, values, strict=True)) for values in itertools.product(*axes))


def _axis(name: str, values: Choices | Range) -> Sequence[Any]:
    if isinstance(values, Choices):
        return values.values
    if values.log or not values.whole:
        raise UsageError(f"a grid cannot cover the range of {name}: list its values, or use --method random or optuna")
    check_size(int(values.high - values.low) + 1)
    return range(int(values.low), int(values.high) + 1)


def draws(space: Space, seed: int, count: int) -> Iterator[Point]:
    """Up to `count` distinct points; fewer if the space runs out. Asking for more keeps the first ones."""
    generator = random.Random(seed)
    seen: set[str] = set()
    for _ in range(50 * count):
        point = {name: space[name].draw(generator) for name in sorted(space)}
        if len(seen) < count and repr(point) not in seen:
            seen.add(repr(point))
            yield {name: point[name] for name in space}


def check_size(jobs: int) -> None:
    if jobs > MAX_JOBS:
        raise UsageError(f"this sweep has {jobs:,} jobs or more; the limit is {MAX_JOBS:,}")


@dataclass
class Sweep:
    """The jobs of some points. A job that the folder already holds is used again, under its old name."""

    folder: Path
    recipe: str | None
    script: str | None
    seeds: int | None
    check: Callable[[Job], object]

    def __post_init__(self) -> None:
        self._read: dict[Path, Job] = {}
        self._own: dict[Path, Job] = {}

    def paths(self) -> list[Path]:
        return [path for path in self._own if path.exists()]

    def grow(self) -> bool:
        return False

    def add(self, points: Iterable[Point]) -> None:
        drafts = [draft for point in points for draft in self.drafts(point)]
        check_size(len(drafts))
        # Trying each value once finds a misspelt one before any job is written, without checking every combination.
        checked: set[str] = set()
        for draft in drafts:
            if fresh := set(map(repr, draft.settings.items())) - checked:
                self.check(draft)
                checked |= fresh
        with folder_lock(self.folder):
            self.write(drafts)

    def drafts(self, point: Point) -> list[Job]:
        repeats = [{**point, "seed": seed} for seed in range(self.seeds)] if self.seeds else [point]
        return [Job(self.folder / "sweep.json", settings, self.recipe, self.script) for settings in repeats]

    def existing(self) -> list[Job]:
        self._read = {path: self._read.get(path) or read_job(path) for path in job_files(self.folder)}
        return list(self._read.values())

    def write(self, drafts: list[Job]) -> list[Job]:
        """The jobs that match the drafts, written where they are missing. Call it under the folder's lock."""
        known = {job.digest: job for job in self.existing()}
        taken = (path.stem for path in self.folder.iterdir())
        numbers = itertools.count(1 + max((int(stem) for stem in taken if stem.isdecimal()), default=0))
        for draft in drafts:
            if draft.digest not in known:
                job = known[draft.digest] = replace(draft, path=self.folder / f"{next(numbers):04}.json")
                write_json(job.path, job.content)
        jobs = [known[draft.digest] for draft in drafts]
        self._own.update((job.path, job) for job in jobs)
        return jobs
