"""The user's own `optimizer.step()`. A hook takes its gradients through the stages of any other update."""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from traceback import walk_stack
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from treadle._torch import eager
from treadle.engine.backend.device import scalar
from treadle.engine.context import Context, StepRecord
from treadle.engine.update.all_reduce import AllReduce
from treadle.engine.update.gradients import gradients_of, scale_, total_norm
from treadle.engine.update.update import Update


class ManualStep:
    def __init__(
        self, update: Update, context: Context, current: Callable[[], Any], grad_scaler: bool, exits: ExitStack
    ) -> None:
        """`current` gives the step whose body is running, or None. With `grad_scaler`, the state has the user's."""
        self._update, self._fused, self._context, self._current = update, update.fused, context, current
        self._grad_scaler = grad_scaler
        self.last_step = 0
        self._calls: list[Any] = []  # a step for each open call of `optimizer.step`, which may call its parent's
        self._one = scalar(1, context.device)
        self._timing = ExitStack()
        self._idle = _without_groups(update.optimizer) if self._fused.known and context.device.type == "cpu" else None
        exits.enter_context(eager.step_hooks_enabled(update.optimizer))
        exits.enter_context(update.optimizer.register_step_pre_hook(self._before))
        exits.enter_context(update.optimizer.register_step_post_hook(self._after))

    def _before(self, optimizer: Optimizer, args: Any, keywords: Any) -> Any:
        step, update, fused = self._current(), self._update, self._fused
        if self._calls and not _is_inside_a_step():  # the last call has raised, which no hook sees
            self._calls.clear()
        self._calls.append(step)
        if step is None or update.is_stepping or self._calls.count(step) > 1:
            return None
        if self._context.timer.enabled:
            self._timing.enter_context(self._context.timer.span("optimizer"))
        self.last_step, closure = step.number, args[1] if len(args) > 1 else keywords.get("closure")
        fused.refresh()
        if closure is not None:
            fused.restore_counts()
            return args[:1], keywords | {"closure": lambda: self._finish(step, closure())}
        earlier, update.finished_gradients = update.finished_gradients, []
        if not earlier or earlier != [(id(each), eager.version(each)) for each in gradients_of(fused.trainable)]:
            self._finish(step, None)
        is_usual = self._idle and not keywords and not hasattr(optimizer, "found_inf")
        fits = is_usual and all(map(_has_own_layout, fused.every))
        if fits and (groups := fused.groups_for(gradients_of(fused.every))) is not None:
            # On the CPU, torch's default step is a loop in Python. So the fused kernel steps, and that finds no groups.
            fused.step(groups, self._one, None)
            return (self._idle,), {}
        fused.restore_counts()
        return None

    def _after(self, *_: Any) -> None:
        self._calls.pop()
        if self._context.timer.enabled and not self._calls:
            self._timing.close()

    def _finish(self, step: StepRecord, loss: Any) -> Any:
        """All-reduce, check and clip. Returns the loss over all ranks."""
        optimizer: Any = self._update.optimizer
        every, found_inf = self._fused.every, getattr(optimizer, "found_inf", None)
        if getattr(optimizer, "grad_scale", None) is not None:  # a GradScaler leaves the unscaling to a fused step
            scale_(gradients_of(every), 1 / optimizer.grad_scale)
            optimizer.grad_scale = None
        loss = self._all_reduce(step, loss) if self._context.ranks.size > 1 else loss
        scaled = found_inf is not None or (self._grad_scaler and self._context.ranks.size > 1)
        self._update.check_and_clip(step, None, gradients_of(every), scaled)
        if found_inf is not None:
            found_inf.copy_(self._update.overflow)
        elif scaled and self._update.overflow:  # on another rank
            optimizer.zero_grad()
        return loss

    def _all_reduce(self, step: StepRecord, loss: Any) -> Tensor:
        samples, every = 1 if step.samples is None else step.samples, self._fused.every
        scale_(gradients_of(every), samples)
        all_reduce, loss = AllReduce(self._fused.trainable, self._context.ranks), 0 if loss is None else loss
        total, count = all_reduce.finish(loss * samples, samples, self._context.device)
        scale_(gradients_of(every), 1 / count)
        return total / count

    def end_step(self, step: StepRecord) -> None:
        """The user's GradScaler skips a step on the rank that has overflowed, and the others wait for that rank."""
        if self._grad_scaler and self._context.ranks.size > 1 and self.last_step != step.number:
            self._fused.refresh()
            gradients = gradients_of(self._fused.every)
            if not self._update.plan.made and not total_norm(gradients, self._context.device).isfinite():
                self._all_reduce(step, None)


def _is_inside_a_step() -> bool:
    """Whether torch's module that has called the hook is also further up the stack."""
    caller = sys._getframe(2)
    return any(frame.f_globals is caller.f_globals for frame, _ in walk_stack(caller.f_back))


def _without_groups(optimizer: Optimizer) -> Optimizer:
    """Not by `copy`, which lets AdamW reset a setting in the groups that both would share."""
    idle = object.__new__(type(optimizer))
    idle.__setstate__(optimizer.__getstate__() | {"param_groups": []})
    return idle


def _has_own_layout(parameter: Tensor) -> bool:
    """A gradient that was set by hand may be laid out in any way."""
    gradient = parameter.grad
    return gradient is None or (gradient.layout == torch.strided and gradient.stride() == parameter.stride())
