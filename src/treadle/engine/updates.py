"""All of a run's updates. Each is planned at its first call, which runs eagerly."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from treadle.engine.backend import device as devices
from treadle.engine.checkpoint.record import Record
from treadle.engine.context import Context, Resume, StepRecord
from treadle.engine.options import per_optimizer
from treadle.engine.schedules import Stall
from treadle.engine.update.backward import Loss, Pass, Piece, key_of
from treadle.engine.update.checks import Checks
from treadle.engine.update.gradients import gradients_of
from treadle.engine.update.manual import ManualStep
from treadle.engine.update.micro_batches import MicroBatches
from treadle.engine.update.plan import TOO_SHORT, Fallback, Plan, cannot_resume, shape_of
from treadle.engine.update.update import Update
from treadle.errors import UsageError
from treadle.metrics.monitor import Monitor
from treadle.trees import tensors_in


class Updates:
    def __init__(
        self,
        context: Context,
        record: Record,
        monitors: list[Monitor],
        paused: Callable[[], Any],
        on_change: Callable[[], None],
        exits: ExitStack,
    ) -> None:
        """What runs inside `paused` is no training time."""
        options, state, plan = record.experiment.options, record.experiment.state, record.experiment.plan
        self._context, self._record, self._paused = context, record, paused
        self._options, self._state, self._progress = options, state, record.experiment.progress
        self._fallbacks: list[dict[str, Any]] = plan["fallbacks"]  # the list that run.json holds
        self._new_fallbacks: list[dict[str, Any]] = []
        self._shares_fallbacks = False
        for monitor in monitors:
            monitor.functions.optimizers = state.optimizers
        self._checks = Checks(context.device, context.plain)
        size, halvings = options.micro_batch_size, plan["micro_batches"]
        self.micro_batches = MicroBatches(size, context, state, halvings, self.write_plans)
        self.channels_last = False
        self.current: StepRecord | None = None
        """The step whose body is running."""
        self._each: dict[Optimizer, Update] = {}
        self._manual: list[ManualStep] = []
        self._ready: dict[Any, Callable[..., Pass]] = {}
        self._used: set[str] = set()
        self._announced: set[str] = set()
        self._last_step = 0
        clips, grad_scaler = per_optimizer("clip", options.clip, state.optimizers), state.of_type(torch.amp.GradScaler)
        for name, optimizer in state.optimizers.items():
            state.check_optimizer(name, optimizer)
            if optimizer in self._each:
                raise UsageError(f"{self._each[optimizer].name!r} and {name!r} are one optimizer: give it only once")
            update = Update(name, optimizer, clips[name], context, self._checks, self.micro_batches, monitors)
            self._each[optimizer], update.fused.on_change = update, on_change
            exits.callback(update.close)
            self._manual.append(ManualStep(update, context, lambda: self.current, bool(grad_scaler), exits))

    def of(self, optimizer: Optimizer) -> Update:
        if optimizer in self._each:
            return self._each[optimizer]
        for name, each in self._state.optimizers.items():
            if each is optimizer:
                self._state.check_optimizer(name, optimizer)
        raise UsageError(f"this {type(optimizer).__name__} is not an optimizer of the state, so it would not be saved")

    def run(self, step: StepRecord, optimizer: Optimizer, loss: Loss, pieces: list[Piece], stepping: bool) -> Any:
        """Returns the pass, and in fp16 whether it was skipped, which only rank 0 counts."""
        key = optimizer, key_of(loss)
        update = self._ready.get(key) or partial(self._first_call, self.of(optimizer), key)
        self._last_step = step.number
        found, own = update(step, loss, pieces, stepping), self._each[optimizer]
        return found, own.overflow & (self._context.ranks.rank == 0) if own.scaler else None

    def _first_call(
        self, update: Update, key: Any, step: StepRecord, loss: Loss, pieces: list[Piece], stepping: bool
    ) -> Pass:
        """This process's first call with this loss, which may follow a resume."""
        if not callable(loss):
            raise UsageError(f"an update needs the loss as a function of the batch, not as a {type(loss).__name__}")
        self._record.use_loss(update.name, loss)
        self._used.add(update.name)
        update.backward.expect_new_loss(alone=len(self._each) == 1, sharded=self._state.is_sharded)
        if update.plan.made and update.name not in self._announced:
            self._follow_plan(update, stored=True)
        found = (update if update.plan.made else partial(self._plan, update))(step, loss, pieces, stepping)
        self._ready[key] = self._context.timer.timed("optimizer", update)
        return found

    def _plan(self, update: Update, step: StepRecord, loss: Loss, pieces: list[Piece], stepping: bool) -> Pass:
        context, wanted, plan, total = self._context, self._options.compile, update.plan, self._progress.total
        plan.nominal = max(1, sum(context.ranks.gather(sum(samples or 0 for _, samples in pieces))))
        plan.channels_last, plan.why = self.channels_last, self._eager_only()
        left, counter = None if total is None else total - step.number, None
        if not plan.why:
            from treadle.engine.compile import policy

            counter, plan.why = policy.counter_for(wanted, None if left is None else left * len(pieces))
        plan.shape = shape_of(self.micro_batches.split(step.number, pieces, loss)[0][0])
        constants = [tensor for tensor in tensors_in(pieces) if not tensor.requires_grad]
        found = update(step, loss, pieces, stepping, counter)
        plan.differentiates_batch = any(tensor.requires_grad for tensor in constants)
        if not gradients_of(update.fused.trainable) and not (update.scaler and update.overflow):
            unreached = f"depends on no trainable parameter of {update.name!r}: is it detached, or of another model?"
            if update.fused.trainable and len(self._each) == 1:
                raise UsageError(f"the loss {unreached}")
            context.say(f"Note: at step {step.number} the loss {unreached}")  # its turn may come later
        plan.why = plan.why or context.ranks.on_rank0(lambda: update.backward.eager_only)
        if not plan.why:
            whole = stepping and len(pieces) == 1 and update.may_be_one_graph
            tensors = len(update.fused.trainable) if whole else None
            decide = partial(policy.decide, counter, context, step.number, left, self._may_end_early(), tensors)
            plan.compile_from, plan.why = context.ranks.on_rank0(decide)
        plan.made = True
        self._follow_plan(update, stored=False)
        return found

    def _may_end_early(self) -> bool:
        cuts = [each.cuts for each in self._record.experiment.rates.distinct if isinstance(each, Stall)]
        return any(limit is not None for limit in (self._options.patience, *cuts))

    def _eager_only(self) -> str:
        if self._context.plain:
            return "plain=True"
        if not self._options.compile:
            return "compile=False"
        if self._state.is_spread(self._context.device):
            return "a model that is sharded or spread over devices is not compiled"
        return "" if self._context.device.type in devices.TESTED else "only the CPU and CUDA are compiled for"

    def _follow_plan(self, update: Update, stored: bool) -> None:
        plan, ranks = update.plan, self._context.ranks
        self._shares_fallbacks |= ranks.size > 1 and any(ranks.gather(plan.compile_from))
        if plan.compile_from:
            from treadle.engine.compile import policy

            if not (why := policy.unavailable(self._context.device, required=False)):
                self._compile(update)
            elif stored:
                raise cannot_resume(why)
            else:
                plan.compile_from, plan.why = None, why  # on this rank alone
        self._announce(update)

    def _compile(self, update: Update) -> None:
        from treadle.engine.compile.update import CompiledUpdate

        own = {"optimizer": update.name, "rank": self._context.ranks.rank}
        due = [Fallback._make(map(each.get, Fallback._fields)) for each in self._fallbacks if each | own == each]

        def fell_back(fallback: Fallback) -> None:
            self._new_fallbacks.append(own | fallback._asdict())
            self._announce(update)

        update.compiled = CompiledUpdate(
            update.backward,
            update.fused,
            update.clip,
            self._context,
            self._options.deterministic,
            compiling=self._compiling,
            snapshot=self._state.snapshot,
            due=due[0] if due else None,
            fell_back=fell_back,
        )

    def _announce(self, update: Update) -> None:
        context, device = self._context, self._context.device
        facts = [f"{context.ranks.size} ranks"] * (context.ranks.size > 1)
        facts += [f"cpu, {torch.get_num_threads()} threads" if device.type == "cpu" else devices.name_of(device)]
        name = f" for {update.name}" * (len(self._each) > 1)
        facts.append(devices.describe_precision(context.precision, self._state.parameters().values()))
        context.say(f"Plan{name}: {', '.join(facts)}, {update.plan}.")
        if not self._announced:
            left = self._options.channels_last == "auto" and not (self.channels_last or context.plain)
            convolves = any(isinstance(part, torch.nn.Conv2d) for part in self._state.submodules().values())
            for hint in devices.hints(device, context.precision, left and convolves):
                context.say(hint)
        self._announced.add(update.name)
        self.write_plans()

    @contextmanager
    def _compiling(self) -> Iterator[None]:
        with self._paused(), self._context.timer.span("compiling"):
            yield

    def _record_fallbacks(self) -> None:
        """Only when the step has ended: if the eager pass fails too, the fault was not the graph's."""
        ranks, new = self._context.ranks, self._new_fallbacks
        if ranks.all_reduce_max(len(new))[0]:
            self._fallbacks += [each for own in ranks.gather(new) for each in own if each not in self._fallbacks]
            self._new_fallbacks = []
            self.write_plans()

    def write_plans(self) -> None:
        shown = ("channels_last", "compile_from", "why")
        plans = {name: {key: plan[key] for key in shown} for name, plan in self._plans().items()}
        self._record.write(plans)

    def end_step(self, step: StepRecord) -> Any:
        """Returns whether fp16 has skipped an update of this step, which may be a flag on the device."""
        self.current, skipped = None, None
        for update, manual in zip(self._each.values(), self._manual, strict=True):
            manual.end_step(step)
            if update.scaler and update.overflow is not None:
                skipped = update.overflow if skipped is None else skipped | update.overflow
                update.overflow = None
        self._checks.end_step()
        if self._new_fallbacks or self._shares_fallbacks:
            self._record_fallbacks()
        return skipped

    def has_stepped(self, step: int) -> bool:
        return step in (self._last_step, *(manual.last_step for manual in self._manual))

    def sync(self) -> None:
        """Raise what the device has found. Call this before anything is logged, validated, saved or returned."""
        self._checks.sync(self._progress.step)
        for update in self._each.values():
            if update.scaler:
                update.scaler.sync(self._progress.step)

    def cleared_gradients(self) -> set[Tensor]:
        """The parameters whose gradients each update clears."""
        used = [update.optimizer for update in self._each.values() if update.name in self._used]
        return {parameter for optimizer in used for group in optimizer.param_groups for parameter in group["params"]}

    def _plans(self) -> dict[str, Any]:
        return {update.name: asdict(update.plan) for update in self._each.values() if update.plan.made}

    def state_dict(self) -> dict[str, Any]:
        scalers = {update.name: update.scaler.state_dict() for update in self._each.values() if update.scaler}
        return {"plans": self._plans(), "scalers": scalers, "used": self._used}

    def load_state_dict(self, state: dict[str, Any], resume: Resume) -> None:
        self._used = state["used"]
        if resume.same_machine:
            self._fallbacks += self._record.origin.previous.get("plan", {}).get("fallbacks", [])
        for update in self._each.values():
            if update.scaler and update.name in state["scalers"]:
                update.scaler.load_state_dict(state["scalers"][update.name])
            saved = state["plans"].get(update.name)
            if saved and resume.same_machine and (resume.same_length or saved["why"] != TOO_SHORT):
                vars(update.plan).update({name: saved[name] for name in asdict(Plan()) if name in saved})
