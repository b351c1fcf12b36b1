"""Several of `fit`'s steps in one call of its graph, between the moments when something is due.

The graph is the one that single steps run, on the same batches, seeds and learning rates, and its values are summed in
the same order. So no result depends on how steps fall into calls.
"""

from collections.abc import Callable
from typing import cast

from torch.optim import Optimizer

from treadle.data.arrays import Arrays
from treadle.engine.schedules import Schedule
from treadle.engine.setup import Parts
from treadle.engine.step import Step
from treadle.engine.update.backward import Loss
from treadle.engine.update.update import Compiled
from treadle.metrics.values import frozen
from treadle.trees import on_tensors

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

    def __call__(self, due: float) -> Step | None:
        """Take what it can of the steps up to the one numbered `due`, and give the last. None if a single is next."""
        parts, progress, feed, update = self._parts, self._parts.progress, self._parts.feed, self._update
        if not update.compiled or (first := progress.step + 1) < self._next_try:
            return None
        count = int(min(MOST, due + 1 - first, feed.whole_batches_left()))
        if count < FEWEST or not (steps := update.repeatable(range(first, first + count))):
            return None
        self._next_try = steps.stop  # what stands in the way would mostly do so at the next step too
        block, size, epoch = feed.peek(len(steps)), cast(int, feed.reading.batch_size), feed.epoch + 1
        if not (ready := update.compiled.player(self._loss, block, size, cast(Arrays, feed.source).extents())):
            return None
        player, (found, gradients, _), draws = ready
        try:
            self._play(player, steps, draws)
        finally:
            rows, done = player.finish(), range(first, progress.step + 1)
            if done:
                for name, value in found.values.items():
                    parts.logger.log_steps(name, value, found.denominators.get(name, size), rows, done)
                progress.epoch = epoch
                feed.skip(len(done))
        if done != steps:
            return None
        # What is due now sees all that it would see after a single step.
        batch = on_tensors(lambda rows: rows[-size:], block)
        step = Step(parts.actions, progress, progress.step, epoch, feed.ended, batch, [size])
        step.values = {name: frozen(value) for name, value in found.values.items()}
        for parameter, gradient in zip(update.fused.trainable, gradients, strict=True):
            parameter.grad = frozen(gradient)
        return step

    def _play(self, player: Callable[[], bool], steps: range, draws: bool) -> None:
        parts, progress, feed = self._parts, self._parts.progress, self._parts.feed
        scheduled, averaged = bool(parts.learning_rates.schedules), bool(parts.ema.decay)
        for number in steps:
            if scheduled:
                last = feed.offset + number - steps.start + 1 == feed.count
                step = Step(parts.actions, progress, number, feed.epoch + 1, last, None, [feed.reading.batch_size])
                parts.learning_rates.before_step(step, progress.total)
                cast(Compiled, self._update.compiled).follow_settings()
            if draws:
                parts.seeds.seed_torch(number)
            if not player():
                return
            progress.step = number
            if averaged:
                parts.ema.update(None)
