"""One optimizer's update: its gradients, the finite check, the clip and the step."""

import inspect
from functools import partial
from typing import TYPE_CHECKING, Any

from torch import Tensor
from torch.optim import Optimizer

from treadle.data.batches import parts_of
from treadle.engine import gradients as grads
from treadle.engine import private
from treadle.engine.backward import Backward, Graph, Loss, gradients_of
from treadle.engine.by_hand import ByHand
from treadle.engine.capture import Capture, Work
from treadle.engine.gradients import Scaler
from treadle.engine.kernels import Kernels, usual_layout
from treadle.engine.optimizers import Fused, fused_step
from treadle.engine.plan import Plan
from treadle.errors import UsageError
from treadle.metrics.aggregates import Sum
from treadle.metrics.monitor import GRADIENT_NORM
from treadle.metrics.values import Carry, Values
from treadle.trees import on_tensors

if TYPE_CHECKING:
    from treadle.engine.step import Step
    from treadle.engine.updates import Updates


class Update:
    kernels: Kernels
    """Set at the first call."""

    def __init__(self, name: str, optimizer: Optimizer, clip: float | None, shared: "Updates") -> None:
        self.name, self.optimizer, self._clip, self._shared = name, optimizer, clip, shared
        self._guard, self._ranks, self._device = shared.guard, shared.ranks, shared.device
        self._needs_closure = _needs_closure(optimizer)
        if self._needs_closure and shared.precision == "fp16":
            raise UsageError(
                f"{type(optimizer).__name__} cannot work on scaled losses: use another precision than fp16"
            )
        self.scaler = Scaler() if shared.precision == "fp16" else None
        self.plan = Plan()
        self.backward = Backward(self.plan, self._device, shared.precision, self._ranks.size)
        self.capture: Capture | None = None
        self.lists: Fused = Fused(optimizer)
        self._may_be_whole = self._ranks.size == 1 and not self.scaler
        self._work = Work(self._device.type, self.backward.half, [], clip=clip)
        private.note_stepped(optimizer)
        self._by_hand = ByHand(self, shared)

    def __call__(self, step: "Step", loss: Loss, batch: Any, samples: list[int | None], stepping: bool) -> Values:
        values = self._update(step, loss, batch, samples, stepping)
        if self.kernels.channels_last:
            for name, value in values.items():
                if type(value) is Carry:
                    value.value = on_tensors(usual_layout, value.value)
                elif type(value) is Tensor:
                    values[name] = usual_layout(value)
        return values

    def _update(self, step: "Step", loss: Loss, batch: Any, samples: list[int | None], stepping: bool) -> Values:
        self._by_hand.settled = []
        lists, capture = self.lists, self.capture
        lists.refresh()
        if capture and stepping and self._may_be_whole and lists.groups and len(samples) == 1:
            values = self._as_one_graph(step, loss, parts_of(batch)[0], capture)
            if values is not None:
                return values
            capture = None
        graph = partial(capture, step.number) if capture else None
        values, mean = self._differentiate(graph, loss, batch, samples)
        gradients = gradients_of(lists.trainable)
        ordinary = lists.all_float32 and not any(map(grads.is_sparse, gradients))
        if not self.settle(step, mean, gradients, ordinary, self.scaler):
            return values
        if not stepping:
            self._by_hand.settled = [(gradient, private.version(gradient)) for gradient in gradients]
            return values
        dense = ordinary or not any(map(grads.is_sparse, gradients))
        if dense and not private.may_replace_gradients(lists.trainable) and self.step_fused(lists.trainable, gradients):
            return values
        first = [mean]

        def closure() -> Tensor:
            if first:
                return first.pop()
            again = self._differentiate(graph, loss, batch, samples)[1]
            self.settle(step, again, gradients_of(lists.trainable), False, None)
            return again

        self._by_hand.step_as_they_are(step, *[closure] * self._needs_closure)
        return values

    def step_fused(self, parameters: list[Tensor], gradients: list[Tensor]) -> bool:
        """Step those of the parameters that have a gradient. False if the optimizer must do so itself."""
        lists = self.lists
        lists.refit()
        complete = len(gradients) == len(parameters) == len(lists.trainable)
        groups = lists.groups if complete else lists.groups_of(lambda parameter: parameter.grad is not None)
        if groups is None:
            return False
        for group, numbers in zip(groups, lists.numbers(), strict=True):
            own = gradients if len(groups) == 1 else gradients_of(group.parameters)
            fused_step(group, own, numbers, self._guard.one, self._guard.skip)
        return True

    def _as_one_graph(self, step: "Step", loss: Loss, batch: Any, capture: Capture) -> Values | None:
        lists = self.lists
        if self._work.groups is not lists.groups:
            self._work = self._work._replace(parameters=lists.trainable, groups=lists.groups)
        outcome = self.kernels.run(capture, step.number, loss, batch, self._work, lists.numbers())
        if outcome is None:
            return None
        values, mean, _, gradients, norm = outcome
        for parameter, gradient in zip(lists.trainable, gradients, strict=True):
            parameter.grad = gradient
        self._guard.check(step.number, mean, [], norm)
        self._offer_norm(step, norm)
        return values

    def _differentiate(
        self, graph: Graph | None, loss: Loss, batch: Any, samples: list[int | None]
    ) -> tuple[Values, Tensor]:
        """A choice of kernels that the model cannot take is dropped, and the pass is made again."""
        for parameter in self.lists.every:
            parameter.grad = None
        arguments = (graph, loss, batch, samples, self.lists.trainable, self.scaler.scale if self.scaler else 1)
        try:
            if self.plan.made:
                return self.kernels.run(self.backward, *arguments)
            with self._shared.first_pass():
                return self.kernels.run_watched(self.backward, *arguments)
        except RuntimeError as error:
            if not self.kernels.give_way(error):
                raise
        self.plan.channels_last, self.plan.strict = self.kernels.channels_last, self.kernels.strict
        return self._differentiate(graph, loss, batch, samples)

    def settle(
        self, step: "Step", mean: Tensor | None, gradients: list[Tensor], ordinary: bool, scaler: Scaler | None
    ) -> bool:
        """Check and clip the gradients. False if fp16 has overflowed, and they are then cleared."""
        if ordinary and gradients and not (self._clip or scaler or self._shared.wants_norm):
            self._guard.check(step.number, mean, gradients, None)
            return True
        norm = grads.norm_of(gradients, self._device)
        self._guard.check(step.number, mean, [], None if scaler else norm)
        if scaler:
            accepted = scaler.accepts(norm, step.number)
            step.log({"skipped": Sum(int(not accepted and self._ranks.rank == 0))})
            if not accepted:
                self.optimizer.zero_grad()
                self._shared.skipped = step.number
                self._offer_norm(step, None)
                return False
        self._offer_norm(step, norm)
        if self._clip:
            grads.scale(gradients, grads.clip_factor(norm, self._clip))
        return True

    def _offer_norm(self, step: "Step", norm: Tensor | None) -> None:
        if self._shared.wants_norm:
            step.values[GRADIENT_NORM] = step.values[f"{GRADIENT_NORM}/{self.name}"] = norm

    def close(self) -> None:
        self._by_hand.exits.close()
        self.lists.restore()
        if self.capture:
            self.capture.close()


def _needs_closure(optimizer: Optimizer) -> bool:
    closure = inspect.signature(type(optimizer).step).parameters.get("closure")
    return closure is not None and closure.default is inspect.Parameter.empty
