"""Several of `fit`'s steps in one call of its graph, between the moments when something is due.

The graph is the one that single steps run, on the same batches, seeds and learning rates, and its values are summed in
the same order. So no result depends on how steps fall into calls.
"""

from typing import TYPE_CHECKING, Any, cast

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from treadle._torch import eager
from treadle.data.arrays import Arrays
from treadle.engine.between import BetweenSteps
from treadle.engine.schedules import Cosine, Linear, PerEpoch, PerStep, Plateau, Schedule
from treadle.engine.setup import Parts
from treadle.engine.step import Step
from treadle.engine.update.backward import Loss
from treadle.metrics.values import frozen
from treadle.trees import on_tensors

if TYPE_CHECKING:
    from treadle.engine.compile.update import Ready

FEWEST, MOST = 2, 256
LARGEST_BLOCK = 256 << 20  # bytes of batches, with the columns that the graph never reads


class Multistep:
    def __init__(self, parts: Parts, between: BetweenSteps, optimizer: Optimizer, loss: Loss) -> None:
        self._parts, self._between, self._update, self._loss = parts, between, parts.updates.of(optimizer), loss
        self._arrays, self._size = cast(Arrays, parts.feed.source), cast(int, parts.feed.reading.batch_size)
        self._most = min(MOST, LARGEST_BLOCK // (self._size * self._arrays.row_bytes))
        self._may_change_more = not all(map(_only_sets_numbers, parts.learning_rates.distinct))
        self._next_try = 0

    @classmethod
    def of(cls, parts: Parts, between: BetweenSteps, optimizer: Optimizer, loss: Loss) -> "Multistep | None":
        """None if something must see each step."""
        follows = any(type(each).after_step is not Schedule.after_step for each in parts.learning_rates.distinct)
        watched = follows or parts.hooks.sees_each_step or parts.context.timer.enabled
        return cls(parts, between, optimizer, loss) if parts.feed.reads_blocks and not watched else None

    def __call__(self) -> bool:
        """Take what it can of the steps until something is due, and then do that. False if a single step is next."""
        parts, progress, feed, update = self._parts, self._parts.progress, self._parts.feed, self._update
        if not update.compiled or (first := progress.step + 1) < self._next_try:
            return False
        count = int(min(self._most, self._between.quiet_until + 1 - first, feed.whole_batches_left()))
        if count < FEWEST or not (steps := update.repeatable(range(first, first + count))):
            return False
        self._next_try = steps.stop  # what stands in the way would mostly do so at the next step too
        if not self._arrays.only_numbers():  # a sink may have added a column
            return False
        block, size, epoch = feed.peek(len(steps)), self._size, feed.epoch + 1
        if not (ready := update.compiled.player(self._loss, block, size, self._arrays.extents())):
            return False
        player, (found, gradients, _) = ready.player, ready.outcome
        try:
            self._play(ready, steps)
        finally:
            rows, done = player.finish(), range(first, progress.step + 1)
            if done:
                for name, value in found.values.items():
                    parts.logger.log_steps(name, value, found.denominators.get(name, size), rows, done)
                progress.epoch, update.plan.misses = epoch, 0
                feed.skip(len(done))
        if done != steps:
            return False
        # What is due now sees all that it would see after a single step.
        batch = on_tensors(lambda rows: rows[-size:], block)
        step = Step(parts.actions, progress.step, epoch, feed.ended, batch, [size])
        step.events = {"step", "epoch"} if feed.ended else {"step"}
        step.values = {name: frozen(value) for name, value in found.values.items()}
        by_parameter = dict(zip(update.fused.trainable, gradients, strict=True))
        for parameter in update.fused.every:
            parameter.grad = frozen(by_parameter.get(parameter))
        self._between(step)
        return True

    def _play(self, ready: "Ready", steps: range) -> None:
        parts, progress, feed, seeds = self._parts, self._parts.progress, self._parts.feed, self._parts.seeds
        scheduled, averaged = bool(parts.learning_rates.schedules), bool(parts.ema.decay)
        player, draws, rechecks = ready.player, ready.kernel.draws, self._may_change_more or ready.kernel.reads_settings
        # A schedule or a sink may draw from any generator, and must find it as a single step leaves it.
        seeded = steps if self._may_change_more else steps[-1:] if parts.logger.sinks else ()
        for number in steps:
            if scheduled:
                last = feed.offset + number - steps.start + 1 == feed.count
                step = Step(parts.actions, number, feed.epoch + 1, last, None, [self._size])
                parts.learning_rates.before_step(step, progress.total)
                if not (rechecks or number == steps.start):
                    ready.follow_settings()
                elif not (self._update.repeatable(steps) and ready.still_serves()):
                    return
            if number in seeded:
                seeds.before(number)
                seeds.after(number)
            elif draws:
                seeds.seed_torch(number)
            if not player():
                return
            progress.step = number
            if averaged:
                parts.ema.update(None)


def _only_sets_numbers(schedule: Schedule) -> bool:
    """Within an epoch. The user's own code may change anything, and so may leave the graph out of date."""
    if type(schedule) is PerStep:
        return _is_stock(schedule.scheduler)
    return type(schedule) in (Cosine, Linear, Plateau, PerEpoch)


def _is_stock(scheduler: Any) -> bool:
    """A momentum that comes to 0 makes another step of SGD's, and so another graph."""
    stock = type(scheduler).__module__ == LRScheduler.__module__ and not hasattr(scheduler, "lr_lambdas")
    stock = stock and all(group.get("base_momentum") != 0 for group in scheduler.optimizer.param_groups)
    return stock and all(map(_is_stock, eager.chained_schedulers(scheduler)))
