"""One optimizer's update. Fused, compiled and hand-written steps are ways through these same stages."""

import inspect
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from treadle._torch import eager
from treadle.data.rng import fork_rng
from treadle.engine.backend.device import TESTED
from treadle.engine.context import Context, StepRecord
from treadle.engine.update.backward import Backward, Loss, Pass, Piece, mean_of
from treadle.engine.update.checks import Checks, LossScaler
from treadle.engine.update.fused import Fused
from treadle.engine.update.gradients import clip_factor, gradients_of, is_sparse, scale_, total_norm
from treadle.engine.update.micro_batches import MicroBatches
from treadle.engine.update.plan import Plan
from treadle.errors import UsageError
from treadle.metrics.aggregates import Mean
from treadle.metrics.collect import Collect
from treadle.metrics.monitor import GRADIENT_NORM, Monitor

if TYPE_CHECKING:
    from treadle.engine.compile.update import CompiledUpdate


class Update:
    def __init__(
        self,
        name: str,
        optimizer: Optimizer,
        clip: float | None,
        context: Context,
        checks: Checks,
        micro_batches: MicroBatches,
        monitors: list[Monitor],
    ) -> None:
        self.name, self.optimizer, self.clip, self._monitors = name, optimizer, clip, monitors
        self._wants_norm = any(monitor.needs_gradient_norm for monitor in monitors)
        self._context, self._checks, self._micro_batches = context, checks, micro_batches
        closure = inspect.signature(type(optimizer).step).parameters.get("closure")
        self._needs_closure = closure is not None and closure.default is inspect.Parameter.empty
        self.scaler = LossScaler(context.device) if context.precision == "fp16" else None
        if self._needs_closure and self.scaler:
            kind = type(optimizer).__name__
            raise UsageError(f"{kind} cannot work on scaled losses: use another precision than fp16")
        self.plan = Plan()
        self.backward = Backward(context, self.plan, checks, self.scaler, micro_batches.auto)
        self.fused = Fused(optimizer, context.device, not context.plain and context.device.type in TESTED)
        self.may_be_one_graph = self.fused.known and context.ranks.size == 1 and not (self.scaler or micro_batches.size)
        """Whether a step on one batch is of the kind that a graph can take whole."""
        self.compiled: CompiledUpdate | None = None
        self.overflow: Any = None
        """In fp16, whether the latest update was skipped."""
        self.finished_gradients: list[tuple[int, int]] = []
        """Those that `step.gradients` has left, by their ids and versions. They need no all-reduce or clip."""
        self.is_stepping = False
        eager.tell_scheduler_of_step(optimizer)

    def __call__(self, step: StepRecord, loss: Loss, pieces: list[Piece], stepping: bool, around: Any = None) -> Pass:
        """`around` is a context for the forward and backward passes."""
        fused, compiled, self.finished_gradients = self.fused, self.compiled, []
        fused.refresh(stepping)
        if compiled and stepping and len(pieces) == 1 and self._is_one_graph(compiled):
            if outcome := compiled.update(step.number, loss, pieces[0][0]):
                found, gradients, norm = outcome
                for parameter, gradient in zip(fused.trainable, gradients, strict=True):
                    parameter.grad = gradient
                self._checks.finite(step.number, found.objective, [], norm)
                self._offer_norm(step, norm)
                return found
            compiled = None
        with around or nullcontext():
            found = self._differentiate(step, loss, pieces, compiled)
        gradients = gradients_of(fused.trainable)
        self.check_and_clip(step, mean_of(found), gradients, self.scaler)
        if stepping:
            self._step(step, gradients, found, partial(self._differentiate, step, loss, pieces, compiled))
        elif not self._skips():
            self.finished_gradients = [(id(gradient), eager.version(gradient)) for gradient in gradients]
        return found

    def _is_one_graph(self, compiled: "CompiledUpdate") -> bool:
        watched = self._monitors and any(monitor.functions.waiting for monitor in self._monitors)
        return bool(self.may_be_one_graph and not watched and compiled.takes_step and self.fused.groups)

    def repeatable(self, steps: range) -> range:
        """Those of the next steps that one call of the graph may take."""
        if not (self.compiled and (steps := self.compiled.repeatable(steps))):
            return steps[:0]
        self.fused.refresh(True)
        return steps if self._is_one_graph(self.compiled) else steps[:0]

    def _differentiate(
        self, step: StepRecord, loss: Loss, pieces: list[Piece], compiled: "CompiledUpdate | None"
    ) -> Pass:
        """Leave the gradient of the mean loss in `.grad`."""
        graph, parameters = partial(compiled.gradients, step.number) if compiled else None, self.fused.trainable
        overlaps = self.plan.made and not (self.plan.compile_from or self._context.plain or self._micro_batches.auto)

        def attempt(pieces: Any) -> Any:
            for parameter in self.fused.every:
                parameter.grad = None
            return pieces, *self.backward(graph, loss, pieces, parameters, overlaps)

        accumulates = len(pieces) > 1
        micro, guarded = self._micro_batches, partial(compiled.attempt, attempt) if compiled else attempt
        pieces, passes, all_reduce = micro.run(step.number, guarded, pieces, loss) if micro.size else guarded(pieces)
        if all_reduce and accumulates:  # the data's order is by batch, and only then by rank
            for number, (values, *_) in zip(micro.batch_of_piece or range(len(passes)), passes, strict=False):
                values |= {name: value.at(number) for name, value in values.items() if type(value) is Collect}
        return self.backward.finish(passes, pieces, parameters, all_reduce)

    def check_and_clip(
        self, step: StepRecord, loss: Tensor | None, gradients: list[Tensor], scaler: Any = None
    ) -> None:
        """With a scaler, the engine's or the user's, a norm that is not finite is an overflow and no error."""
        needs_norm = self.clip or scaler or self._wants_norm or not self._checks.has_kernel
        if not needs_norm and self.fused.all_float32 and not any(map(is_sparse, gradients)):
            self._checks.finite(step.number, loss, gradients, None)
            return self._offer_gradients(step, False)
        norm = total_norm(gradients, self._context.device)
        self._checks.finite(step.number, loss, [], None if scaler else norm)
        if scaler:
            self.overflow = ~norm.isfinite().to(self._context.device)
        if isinstance(scaler, LossScaler):
            scaler.update(self.overflow)
            if self._checks.immediate:
                scaler.sync(step.number)
        self._offer_norm(step, norm, self.overflow if scaler else None)
        self._offer_gradients(step, self.overflow if scaler else False)
        if self.clip:
            scale_(gradients, clip_factor(norm, self.clip))

    def _skips(self) -> bool:
        """Whether fp16 has overflowed. The gradients are then cleared. It waits for the device."""
        if skips := bool(self.scaler and self.overflow):
            self.optimizer.zero_grad()
        return skips

    def _step(self, step: StepRecord, gradients: list[Tensor], found: Pass, again: Callable[[], Pass]) -> None:
        fused, skip = self.fused, self._checks.skip
        groups = fused.groups_for(gradients)
        if flagged := self.scaler and skip is not None and (groups is not None or fused.takes_found_inf()):
            skip = self.overflow.float().maximum(skip)
        elif self._skips():
            return None
        if groups is not None:
            return fused.step(groups, self._checks.one, skip)
        first = [found]

        def closure() -> Any:
            if first:
                return mean_of(first.pop())
            mean = mean_of(again())
            self.check_and_clip(step, mean, gradients_of(fused.trainable))
            return mean

        fused.restore_counts()
        self.is_stepping = True
        vars(self.optimizer).update({"found_inf": skip} if flagged else {})
        try:
            self.optimizer.step(*[closure] * self._needs_closure)
        finally:
            vars(self.optimizer).pop("found_inf", None)
            self.is_stepping = False

    def _offer_gradients(self, step: StepRecord, overflow: Any) -> None:
        for monitor in self._monitors:
            if monitor.functions.waiting and not overflow:
                with fork_rng(), self._context.timer.span("hooks"):
                    monitor.functions.with_gradients(step, self.fused.every)

    def _offer_norm(self, step: StepRecord, norm: Any, overflow: Tensor | None = None) -> None:
        if self._wants_norm:
            if overflow is not None and overflow.is_cpu:
                norm = None if overflow else norm
            elif overflow is not None:
                norm = Mean(torch.where(overflow, 0, norm), ~overflow)
            step.values[GRADIENT_NORM] = step.values[f"{GRADIENT_NORM}/{self.name}"] = norm

    def close(self) -> None:
        self.fused.restore_counts()
        if self.compiled:
            self.compiled.close()
