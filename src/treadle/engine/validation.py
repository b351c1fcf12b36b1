"""Validation inside a run, and what follows from its scores."""

import copy
from functools import partial
from typing import Any

from treadle.data.base import Reading
from treadle.engine import signals
from treadle.engine.checkpoint.record import Experiment
from treadle.engine.context import Context
from treadle.engine.dry_run import valid_batches
from treadle.engine.ema import EMA
from treadle.engine.evaluate import Scorer
from treadle.engine.hooks import Hooks
from treadle.engine.logger import Logger
from treadle.engine.update.micro_batches import MicroBatches
from treadle.metrics.triggers import Alarm
from treadle.runs.history import Row

LONGEST_WAIT = 2.0  # seconds for which a validation goes on after a stop signal


class Validation:
    def __init__(
        self,
        context: Context,
        experiment: Experiment,
        reading: Reading,
        micro_batches: MicroBatches,
        ema: EMA,
        logger: Logger,
        hooks: Hooks,
        stop: signals.Signals,
    ) -> None:
        """`reading` and `micro_batches` are training's."""
        self._context, self._experiment, self._reading, self._stop = context, experiment, reading, stop
        self._ema, self._stored, self._hooks = ema, logger.stored, hooks
        self._micro_batches = micro_batches.for_validation(experiment.plan["valid_micro_batches"])
        self.sources, self.due = experiment.valid, Alarm(experiment.options.validate)

    def __call__(self, step: Any, regular: bool) -> Row:
        """One that is not `regular` is only for the run's end. One that fails has changed nothing."""
        options, state, best = self._experiment.options, self._experiment.state, self._experiment.best

        def attempt() -> tuple[Scorer, Row]:
            split = partial(self._micro_batches.split, step.number)
            scorer = Scorer(state.modules.values(), self._reading, self._context.precision, False, split, self._give_up)
            return scorer, scorer.scores(options.score, self.sources, state, valid_batches(options))

        with self._ema.applied():  # a whole pass is repeated, so that its scores depend on the last size alone
            scorer, scores = self._micro_batches.repeated(step.number, attempt)
        scores |= {name: self._stored(f"valid/{name}", value, step.number) for name, value in scorer.shown.items()}
        scores = {f"valid/{name}": value for name, value in scores.items()}
        followers: list[Any] = [best, *self._experiment.rates.distinct * regular]
        before = copy.deepcopy([each.state_dict() for each in followers])
        try:
            step.events.add("validation")
            if best.observe(step.number, scores, validation=True, regular=regular):
                step.events.add("best")
            for schedule in followers[1:]:
                schedule.after_validation(step, scores)
            self._hooks.after_validation(step, scores, regular)
        except Exception:
            for each, state in zip(followers, before, strict=True):
                each.load_state_dict(state)
            raise
        if regular and options.patience and best.waited >= options.patience:
            step.stop(f"no new best in {best.waited} validations")
        return scores

    def _give_up(self) -> None:
        if self._stop.waited() > LONGEST_WAIT and self._context.ranks.size == 1:
            raise signals.ending(self._stop.number)
