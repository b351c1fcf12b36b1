"""All of a run's updates. Each is planned at its first call, which runs eagerly."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import asdict
from functools import partial
from typing import TYPE_CHECKING, Any

from torch import Tensor
from torch.optim import Optimizer

from treadle.data.batches import parts_of
from treadle.engine import plan
from treadle.engine.backward import Loss, gradients_of
from treadle.engine.capture import Capture
from treadle.engine.checking import undone_on_error
from treadle.engine.gradients import Guard
from treadle.engine.kernels import Kernels
from treadle.engine.options import per_optimizer
from treadle.engine.plan import Census
from treadle.engine.update import Update
from treadle.errors import UsageError
from treadle.metrics.values import Values
from treadle.runs.weights import is_sharded

if TYPE_CHECKING:
    from treadle.engine.session import Session
    from treadle.engine.step import Step


class Updates:
    def __init__(self, session: "Session") -> None:
        self._session, self._options, self._state = session, session.options, session.state
        self.device, self.precision, self.ranks = session.device, session.precision, session.ranks
        self.guard = Guard(self.device)
        self.wants_norm = any(monitor.needs_gradient_norm for monitor in session.hooks.monitors)
        self.step: Step | None = None
        """The step whose body is running."""
        self.skipped = 0
        """The last step that overflowed in fp16."""
        self._clips = per_optimizer("clip", self._options.clip, self._state.optimizers)
        self._each: dict[Optimizer, Update] = {}
        self._ready: dict[Any, Update] = {}
        self._census: Census | None = None
        self._used: set[str] = set()
        for optimizer in self._state.optimizers.values():
            self._add(optimizer)

    def _add(self, optimizer: Optimizer) -> Update:
        name = next((name for name, each in self._state.optimizers.items() if each is optimizer), None)
        if name is None:
            raise UsageError(
                f"this {type(optimizer).__name__} is not an optimizer of the state, so it would not be saved"
            )
        self._state.check_optimizer(name, optimizer)
        clip = self._clips.get(name, self._options.clip if isinstance(self._options.clip, int | float) else None)
        self._each[optimizer] = Update(name, optimizer, clip, self)
        return self._each[optimizer]

    def of(self, optimizer: Optimizer, loss: Loss) -> Callable[..., Values]:
        """What to call for this update, with the step, the loss, the batch, its samples and whether to step."""
        key = (optimizer, getattr(loss, "__code__", None))
        return self._ready.get(key) or partial(self._first_call, self._each.get(optimizer) or self._add(optimizer), key)

    def _first_call(
        self, update: Update, key: Any, step: "Step", loss: Loss, batch: Any, samples: list[int | None], stepping: bool
    ) -> Values:
        """This process's first call with this loss, which may follow a resume."""
        session, made = self._session, update.plan.made
        if not callable(loss):
            raise UsageError(f"an update needs the loss as a function of the batch, not as a {type(loss).__name__}")
        session.record.use_loss(update.name, loss)
        if not hasattr(update, "kernels"):
            modules = self._state.modules.values() if update.plan.channels_last or not made else ()
            strict = self.device.type == "cuda" and self._options.deterministic and update.plan.strict
            update.kernels = Kernels(modules, self.device, self.precision, strict, session.console.say)
            self._used.add(update.name)
            if made:
                self._announce(update)
        values = (update if made else partial(self._plan, update))(step, loss, batch, samples, stepping)
        self._ready[key] = update
        return values

    def _plan(
        self, update: Update, step: "Step", loss: Loss, batch: Any, samples: list[int | None], stepping: bool
    ) -> Values:
        session, wanted, chosen = self._session, self._options.compile, update.plan
        chosen.whole_backward = any(
            is_sharded(p) for module in self._state.modules.values() for p in module.parameters()
        )
        chosen.nominal = max(1, sum(self.ranks.gather(sum(count or 0 for count in samples))))
        chosen.shape = plan.shape_of(parts_of(batch)[0])
        left = None if session.total is None else session.total - step.number
        calls = None if left is None else left * len(samples)
        self._census = census = Census() if plan.needs_census(wanted, calls) and not chosen.whole_backward else None
        values = update(step, loss, batch, samples, stepping)
        chosen.channels_last = update.kernels.channels_last
        if not gradients_of(update.lists.trainable) and self.skipped != step.number:
            unreached = f"depends on no trainable parameter of {update.name!r}: is it detached, or of another model?"
            if update.lists.trainable and len(self._each) == 1:
                raise UsageError(f"the loss {unreached}")
            session.console.say(f"Note: at step {step.number} the loss {unreached}")  # its turn may come later
        if chosen.whole_backward:
            chosen.why = "sharded or reentrantly checkpointed models are not compiled"
        else:
            decide = partial(plan.decide, wanted, census, self.device, step.number, left, session.may_end_early)
            chosen.compile_from, chosen.why = self.ranks.lead(decide)
        chosen.made = True
        self._announce(update)
        return values

    @contextmanager
    def first_pass(self) -> Iterator[None]:
        """The pass that is counted for the plan. If it fails, it has changed nothing."""
        with undone_on_error(self._state.buffers()), self._census or nullcontext():
            yield

    def _announce(self, update: Update) -> None:
        if update.plan.compile_from and not update.capture:
            compiling = partial(self._compiling, update)
            update.capture = Capture(update.plan, self.device, self._options.deterministic, compiling)
        self._session.announce_plan(update.name if len(self._each) > 1 else "", update.plan)

    @contextmanager
    def _compiling(self, update: Update) -> Iterator[None]:
        with self._session.status.paused():
            yield
        if not update.plan.compile_from:
            self._announce(update)

    def refreshed(self) -> set[Tensor]:
        """The parameters whose gradients each update clears."""
        used = [update.optimizer for update in self._each.values() if update.name in self._used]
        return {parameter for optimizer in used for group in optimizer.param_groups for parameter in group["params"]}

    def plans(self) -> dict[str, Any]:
        return {update.name: asdict(update.plan) for update in self._each.values() if update.plan.made}

    def state_dict(self) -> dict[str, Any]:
        scalers = {update.name: vars(update.scaler) for update in self._each.values() if update.scaler}
        return {"plans": self.plans(), "scalers": scalers, "used": self._used}

    def load_state_dict(self, state: dict[str, Any], keep_plans: bool, longer: bool) -> None:
        self._used = state["used"]
        for update in self._each.values():
            if update.scaler:
                vars(update.scaler).update(state["scalers"].get(update.name, {}))
            saved = state["plans"].get(update.name)
            if saved and keep_plans and not (longer and saved["why"] == plan.TOO_SHORT):
                vars(update.plan).update(saved)

    def close(self) -> None:
        for update in self._each.values():
            update.close()
