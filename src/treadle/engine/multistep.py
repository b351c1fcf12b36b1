"""Several of `fit`'s steps in one call of its graph, between the moments when something is due.

The graph is the one that single steps run, on the same batches, seeds and learning rates, and its values are summed in
the same order. So no result depends on how steps fall into calls.
"""

from typing import Any, cast

from torch import Tensor
from torch.optim import Optimizer

from treadle.data.arrays import Arrays
from treadle.engine.schedules import Schedule
from treadle.engine.setup import Parts
from treadle.engine.step import Step
from treadle.engine.update.backward import Loss

FEWEST, MOST = 2, 256


class Multistep:
    def __init__(self, parts: Parts, optimizer: Optimizer, loss: Loss) -> None:
        self._parts, self._update, self._loss = parts, parts.updates.of(optimizer), loss
        self._next_try = 0

    @classmethod
    def of(cls, parts: Parts, optimizer: Optimizer, loss: Loss) -> "Multistep | None":
        """None if something must see each step."""
        follows = any(type(each).after_step is not Schedule.after_step for each in parts.learning_rates.distinct)
        watched = follows or parts.hooks.sees_each_step or parts.context.timer.enabled
        return cls(parts, optimizer, loss) if parts.feed.reads_blocks and not watched else None

    def __call__(self, due: float) -> None:
        """Take what it can of the steps before the one numbered `due`. Any that it leaves run one by one."""
        parts, progress, feed, update = self._parts, self._parts.progress, self._parts.feed, self._update
        if not update.compiled or (first := progress.step + 1) < self._next_try:
            return
        count = int(min(MOST, due - first, feed.inner_batches_left()))
        if count < FEWEST or not (steps := update.repeatable(range(first, first + count))):
            return
        self._next_try = steps.stop  # what stands in the way would mostly do so at the next step too
        compiled: Any = update.compiled
        block, size = feed.peek(len(steps)), feed.reading.batch_size
        if not (found := compiled.player(self._loss, block, size, cast(Arrays, feed.source).extents())):
            return
        play, outcome, draws = found
        scheduled, averaged, done = bool(parts.learning_rates.schedules), bool(parts.ema.decay), 0
        try:
            for number in steps:
                if scheduled:
                    step = Step(parts.actions, progress, number, feed.epoch + 1, False, None, [size])
                    parts.learning_rates.before_step(step, progress.total)
                    compiled.follow_settings()
                if draws:
                    parts.seeds.seed_torch(number)
                if not play():
                    break
                done += 1
                if averaged:
                    parts.ema.update(None)
        finally:
            rows: dict[Tensor, Tensor] = play.finish()
            if done:
                for name, value in outcome.values.items():
                    parts.logger.log_steps(name, value, outcome.denominators.get(name, size), rows, steps[:done])
                progress.step, progress.epoch = first + done - 1, feed.epoch + 1
                feed.skip(done)
