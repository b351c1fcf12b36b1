"""The user's own `optimizer.step()`. Its gradients are reduced, clipped and checked like any others."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from treadle.engine import private
from treadle.engine.backward import gradients_of
from treadle.engine.gradients import scale
from treadle.engine.reduction import Reduction

if TYPE_CHECKING:
    from treadle.engine.step import Step
    from treadle.engine.update import Update
    from treadle.engine.updates import Updates


class ByHand:
    def __init__(self, update: "Update", shared: "Updates") -> None:
        self._update, self._shared, self._lists = update, shared, update.lists
        self.settled: list[tuple[Tensor, int]] = []
        """The gradients that `step.gradients` has dealt with already, and their versions then."""
        self._calls: list[Any] = []  # a step for each open call of `optimizer.step`, which may call its parent's
        optimizer = self._optimizer = update.optimizer
        self.exits = ExitStack()
        self.exits.enter_context(private.hooks_lent(optimizer))
        self.exits.enter_context(optimizer.register_step_pre_hook(self._before_step))
        self.exits.enter_context(optimizer.register_step_post_hook(lambda *_: self._calls.pop()))
        if self._lists.known and not private.step_is_watched(optimizer):
            self.exits.enter_context(private.step_replaced(optimizer, self._step_fused))

    def step_as_they_are(self, step: "Step", *closure: Any) -> None:
        """The optimizer's own step, on gradients that need nothing more."""
        self._calls = [step]
        self._optimizer.step(*closure)
        self._calls = []

    def _step_fused(self, own_step: Callable[..., Any], *args: Any, **keywords: Any) -> Any:
        step, lists = self._shared.step, self._lists
        lists.refresh()
        if args or keywords or step is None or self._calls or not lists.groups or _is_scaled(self._optimizer):
            return own_step(*args, **keywords)
        gradients, ordinary = self._settle(step)
        if not (ordinary and self._update.step_fused(lists.every, gradients)):
            self.step_as_they_are(step)
        return None

    def _before_step(self, optimizer: Optimizer, args: Any, keywords: Any) -> Any:
        step = self._shared.step
        self._calls.append(step)
        if step is None or self._calls.count(step) > 1 or _is_scaled(optimizer):
            return None
        self._lists.refresh()
        closure = args[1] if len(args) > 1 else keywords.get("closure")
        if closure is None:
            self._settle(step)
            return None

        def settling() -> Any:
            self.settled, mean = [], self._reduce(step, closure())
            self._update.settle(step, None, gradients_of(self._lists.every), False, None)
            return mean

        return args[:1], keywords | {"closure": settling}

    def _settle(self, step: "Step") -> tuple[list[Tensor], bool]:
        """The gradients, and whether they are plain float32 ones."""
        lists, earlier, self.settled = self._lists, self.settled, []
        now = [(id(each), private.version(each)) for each in gradients_of(lists.trainable)] if earlier else None
        if fresh := now != [(id(each), version) for each, version in earlier]:
            self._reduce(step, None)
        gradients, ordinary = gradients_of(lists.every), lists.all_float32 and all(map(_fits_gradient, lists.every))
        if fresh:
            self._update.settle(step, None, gradients, ordinary, None)
        return gradients, ordinary

    def _reduce(self, step: "Step", mean: Any) -> Any:
        """The gradients, and the loss that is returned, become those of all ranks' samples."""
        if self._shared.ranks.size == 1:
            return mean
        weight = 1 if step.samples is None else step.samples
        scale(gradients_of(self._lists.every), weight)
        total = self._shared.guard.one * weight * (0 if mean is None else torch.as_tensor(mean).detach())
        total, count = Reduction(self._lists.trainable).finish(total, weight)
        scale(gradients_of(self._lists.every), 1 / count)
        return total / count


def _fits_gradient(parameter: Tensor) -> bool:
    """One that was set by hand may be laid out in any way."""
    gradient = parameter.grad
    return gradient is None or (gradient.dtype is torch.float32 and gradient.stride() == parameter.stride())


def _is_scaled(optimizer: Optimizer) -> bool:
    """Whether the user's own `GradScaler` is taking the step."""
    return getattr(optimizer, "found_inf", None) is not None
