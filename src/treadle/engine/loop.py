"""The training loop. The caller's body is the step."""

from collections.abc import Callable, Iterator, Mapping, MutableMapping
from contextlib import ExitStack
from typing import Any, Self, Unpack

from torch.optim import Optimizer

from treadle.data.rng import reseed
from treadle.engine.backend import slurm
from treadle.engine.between import BetweenSteps
from treadle.engine.dry_run import shortened
from treadle.engine.keywords import Keywords
from treadle.engine.multistep import Multistep
from treadle.engine.opening import open_run
from treadle.engine.options import Options
from treadle.engine.profile import Profile
from treadle.engine.setup import set_up
from treadle.engine.state import State
from treadle.engine.step import Step
from treadle.engine.update.backward import Loss
from treadle.errors import UsageError


class Loop:
    """`with Loop(data, state=...) as loop: for step in loop: ...` begins where the run stopped.

    `state` holds all that is saved. `loss`, if the body has just one, is compared before the run continues.
    """

    def __init__(
        self,
        data: Any = None,
        *,
        state: MutableMapping[str, Any],
        loss: Callable[..., Any] | None = None,
        **keywords: Unpack[Keywords],
    ) -> None:
        self.state, self._data, self._loss, self._options = state, data, loss, Options.of(keywords)
        if self._options.epochs is None and self._options.steps is None:
            raise UsageError("give a limit: epochs= or steps= (math.inf runs until stopped)")
        self._ready = False
        self._body: tuple[Optimizer, Loss] | None = None  # `fit` tells that its body is one update, and logging it

    def __enter__(self) -> Self:
        with ExitStack() as exits:
            state = State(self.state)
            slurm.join(self._options.run)  # by its own name, which a dry run replaces
            options = shortened(self._options, state, exits) if self._options.dry_run else self._options
            parts = self._parts = set_up(self._data, state, self._loss, options, exits)
            open_run(parts, options, exits)
            self._between = BetweenSteps(parts, options)
            exits.push(self._between.close)
            self._exits, self._ready = exits.pop_all(), True
        context, path = parts.context, parts.folder.path
        self.run, self.outputs, self.total = parts.folder.run, path and path / "outputs", parts.progress.total
        self.device, self.precision, self.seed, self.say = context.device, context.precision, context.seed, context.say
        self.rank, self.ranks = context.ranks.rank, context.ranks.size
        return self

    def __exit__(self, *error: Any) -> None:
        self._ready = False
        self._exits.__exit__(*error)

    def record(self, values: Mapping[str, Any]) -> None:
        """Write values under the names given: in this step's row, or after the last step in its row."""
        self._parts.finish.amend(dict(values))

    def __iter__(self) -> Iterator[Step]:
        if not self._ready:
            raise UsageError("a Loop is iterated once, inside its `with`")
        self._ready, timer = False, self._parts.context.timer
        return timer.around(self._steps()) if isinstance(timer, Profile) else self._steps()

    def _steps(self) -> Iterator[Step]:
        parts, between = self._parts, self._between
        progress, feed, hooks, updates = parts.progress, parts.feed, parts.hooks, parts.updates
        ranks, state, timer = parts.context.ranks, parts.state, parts.context.timer
        next_batch, update_ema = timer.timed("data", feed.next), timer.timed("optimizer", parts.ema.update)
        multistep = self._body and Multistep.of(parts, between, *self._body)
        if not progress.finished:
            between.begin()
        while not progress.finished:
            if multistep and state.in_eval:
                self._thaw()
            if multistep and multistep():
                continue
            epoch = feed.epoch + 1
            batch, counts = next_batch()
            step = Step(parts.actions, progress.step + 1, epoch, feed.ended, batch, counts)
            parts.learning_rates.before_step(step, progress.total)
            hooks.before_step(step)
            if state.in_eval:
                self._thaw()
            parts.seeds.before(step.number)
            updates.current = step
            yield step
            skipped = updates.end_step(step)
            parts.seeds.after(step.number)
            if ranks.size > 1:
                ranks.broadcast(state.buffers())
            progress.step, progress.epoch = step.number, step.epoch
            step.events = {"step", "epoch"} if step.ends_epoch else {"step"}
            if parts.ema.decay:
                update_ema(skipped)
            for hook in hooks.after:
                hook(step)
            for schedule in parts.learning_rates.distinct:
                schedule.after_step(step, ranks.gather)
            between(step)
            del step, batch  # before the next batch is moved to the device
        reseed("end", self.seed, self.rank)  # for what follows the `for`, whether or not this process took a step

    def _thaw(self) -> None:
        state, number = self._parts.state, self._parts.progress.step + 1
        for name in state.switch_to_train():
            self.say(f"Note: {name} is no longer frozen, and trains in train mode from step {number}.")
