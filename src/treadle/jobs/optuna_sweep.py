"""A sweep whose next point Optuna chooses from the results so far."""

import itertools
import math
import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from treadle.catalog.jobfile import Job
from treadle.catalog.outcomes import results
from treadle.data.rng import derive
from treadle.errors import UsageError, needs_extra
from treadle.jobs.folder import Record, folder_lock
from treadle.jobs.space import Choices, Range, Space
from treadle.jobs.sweep import Point, Sweep, draws
from treadle.runs.run import open as open_run
from treadle.runs.run import parse_rule

with needs_extra("optuna"):
    import optuna
    from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
    from optuna.trial import TrialState, create_trial


class OptunaSweep:
    """The study is rebuilt from the folder for each new point, so there is no database to lose or to share."""

    def __init__(self, sweep: Sweep, space: Space, trials: int, goal: str, seed: int) -> None:
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        self._sweep, self._space = sweep, space
        self._trials, self._goal, self._seed = trials, goal, seed
        self._scores: dict[Path, float] = {}
        for point in draws(space, seed, min(trials, 20)):
            sweep.check(sweep.drafts(point)[0])
        with folder_lock(sweep.folder):
            self._history()

    def paths(self) -> list[Path]:
        return self._sweep.paths()

    def grow(self) -> bool:
        before = len(self.paths())
        if before >= self._trials * (self._sweep.seeds or 1):
            return False
        with folder_lock(self._sweep.folder):
            history = self._history()
            if len(history) < self._trials:
                tried = [point for point, _ in history]
                # Optuna may repeat a point, and that would add no job.
                offers = itertools.chain(self._suggestions(history), draws(self._space, self._seed, len(tried) + 1))
                if point := next((point for point in offers if point not in tried), None):
                    self._sweep.write(self._sweep.drafts(point))
        return len(self.paths()) > before

    def _history(self) -> list[tuple[Point, list[Job]]]:
        """Each point of the space that the folder has a job for, with the jobs of all its seeds."""
        points: list[Point] = []
        for job in self._sweep.existing():
            point = {name: job.settings.get(name) for name in self._space}
            inside = all(value in self._space[name] for name, value in point.items())
            if inside and point not in points and job.digest in [draft.digest for draft in self._sweep.drafts(point)]:
                points.append(point)
        jobs = self._sweep.write([draft for point in points for draft in self._sweep.drafts(point)])
        each = self._sweep.seeds or 1
        return [(point, jobs[index * each : (index + 1) * each]) for index, point in enumerate(points)]

    def _suggestions(self, history: list[tuple[Point, list[Job]]]) -> Iterator[Point]:
        distributions = {name: _distribution(values) for name, values in self._space.items()}
        # constant_liar steers workers away from the points that are still running.
        sampler = optuna.samplers.TPESampler(seed=derive(self._seed, len(history)) % 2**32, constant_liar=True)
        study = optuna.create_study(sampler=sampler, direction="minimize")
        for point, jobs in history:
            params = {name: _encode(self._space[name], value) for name, value in point.items()}
            score = self._score(jobs)
            state = TrialState.RUNNING if score is None else TrialState.COMPLETE
            study.add_trial(create_trial(state=state, value=score, params=params, distributions=distributions))
        for _ in range(10):
            params = study.ask(distributions).params
            yield {name: _decode(values, params[name]) for name, values in self._space.items()}

    def _score(self, jobs: list[Job]) -> float | None:
        """The mean over seeds, lower being better. None while one is unfinished."""
        for job in jobs:
            if job.path not in self._scores:
                status = Record.read(job).status
                if status == "waiting":
                    return None
                self._scores[job.path] = self._result(job) if status == "finished" else math.inf
        return statistics.fmean(self._scores[job.path] for job in jobs)

    def _result(self, job: Job) -> float:
        sign, metric = parse_rule(self._goal)
        found = results(open_run(job.run))
        if metric not in found:
            raise UsageError(f"--goal names {metric}, but {job.run} has only: {', '.join(found)}")
        return sign * found[metric] if math.isfinite(found[metric]) else math.inf


def _distribution(values: Choices | Range) -> BaseDistribution:
    if isinstance(values, Choices):
        return CategoricalDistribution(range(len(values.values)))
    if values.whole:
        return IntDistribution(int(values.low), int(values.high), log=values.log)
    return FloatDistribution(values.low, values.high, log=values.log)


def _encode(values: Choices | Range, value: Any) -> Any:
    """Optuna's choices must be scalars, so it gets their positions."""
    return values.values.index(value) if isinstance(values, Choices) else value


def _decode(values: Choices | Range, value: Any) -> Any:
    return values.values[value] if isinstance(values, Choices) else values.nearest(value)
