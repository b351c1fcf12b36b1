"""Validation inside a run, and what follows from its scores."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

from treadle.data.base import Source
from treadle.engine.best import Best
from treadle.engine.dry_run import valid_batches
from treadle.engine.ema import EMA
from treadle.engine.evaluate import Scorer
from treadle.engine.hooks import Hooks
from treadle.engine.options import Options
from treadle.engine.schedules import Schedule
from treadle.engine.state import State
from treadle.engine.update.micro_batches import MicroBatches, Split
from treadle.metrics.triggers import Alarm
from treadle.runs.history import Row


class Validation:
    def __init__(
        self,
        options: Options,
        sources: dict[str, Source],
        scorer: Callable[[Split], Scorer],
        micro_batches: MicroBatches,
        state: State,
        ema: EMA,
        best: Best,
        schedules: list[Schedule],
        stored: Callable[[str, Any, int], Any],
        hooks: Hooks,
    ) -> None:
        """`stored` turns an image or text into what the history holds."""
        self._score, self._patience, self.sources, self._scorer = options.score, options.patience, sources, scorer
        self._state, self._ema, self._best, self._schedules, self._stored = state, ema, best, schedules, stored
        self._micro_batches, self.due = micro_batches, Alarm(options.validate)
        self._most_batches, self._hooks = valid_batches(options), hooks

    def __call__(self, step: Any, regular: bool) -> Row:
        """One that is not `regular` is only for the run's end. One that fails has changed nothing."""

        def attempt() -> tuple[Scorer, Row]:
            scorer = self._scorer(partial(self._micro_batches.split, step.number))
            return scorer, scorer.scores(self._score, self.sources, self._state, self._most_batches)

        with self._ema.applied():  # a whole pass is repeated, so that its scores depend on the last size alone
            scorer, scores = self._micro_batches.repeated(step.number, attempt)
        scores |= {name: self._stored(f"valid/{name}", value, step.number) for name, value in scorer.shown.items()}
        scores = {f"valid/{name}": value for name, value in scores.items()}
        followers: list[Any] = [self._best, *self._schedules * regular]
        before = copy.deepcopy([each.state_dict() for each in followers])
        try:
            step.events.add("validation")
            if self._best.observe(step.number, scores, validation=True, regular=regular):
                step.events.add("best")
            for schedule in followers[1:]:
                schedule.after_validation(step, scores)
            self._hooks.after_validation(step, scores, regular)
        except Exception:
            for each, state in zip(followers, before, strict=True):
                each.load_state_dict(state)
            raise
        if regular and self._patience and self._best.waited >= self._patience:
            step.stop(f"no new best in {self._best.waited} validations")
        return scores
