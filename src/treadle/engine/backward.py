"""The gradient of a step's loss, over all its batches and all ranks."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from treadle.data.batches import parts_of
from treadle.engine import private
from treadle.engine.capture import Numbers, Outcome, Work
from treadle.engine.gradients import nonzero, objective_of, refuse_token_mean, scale
from treadle.engine.hardware import HALVES
from treadle.engine.plan import Plan
from treadle.engine.reduction import Reduction
from treadle.errors import UsageError
from treadle.metrics.values import Carry, Values, as_values, frozen, join_parts, need_samples

Loss = Callable[[Any], Any]
Graph = Callable[[Loss, Any, Work, Numbers], Outcome | None]


class Backward:
    def __init__(self, plan: Plan, device: torch.device, precision: str, ranks: int) -> None:
        self._plan, self._device, self._ranks = plan, device, ranks
        self.half = HALVES.get(precision)
        self._autocast = self.half and torch.autocast(device.type, self.half)

    def __call__(
        self,
        graph: Graph | None,
        loss: Loss,
        batch: Any,
        samples: list[int | None],
        parameters: list[Tensor],
        weight: float,
    ) -> tuple[Values, Tensor]:
        """Leave the gradient of the mean loss in `.grad`, and return the values and that loss.

        The backward pass runs on `weight` times the loss, which keeps fp16 gradients in range.
        """
        parts = parts_of(batch)
        work = Work(self._device.type, self.half, parameters, len(parts) > 1 or self._ranks > 1)
        if work.joined:
            return self._joined(graph, loss, parts, samples, work, weight)
        values, mean, _ = self._add(graph, loss, parts[0], work, (weight, weight))
        if weight != 1:
            scale(gradients_of(parameters), 1 / weight)
        return values, mean

    def _joined(
        self, graph: Graph | None, loss: Loss, parts: list[Any], samples: list[int | None], work: Work, weight: float
    ) -> tuple[Values, Tensor]:
        """The gradients of the totals are summed. They are divided by the usual count, and then put right."""
        plan, each, total = self._plan, [], torch.zeros((), dtype=torch.float32, device=self._device)
        count: Any = 0
        reduction = Reduction(work.parameters) if self._ranks > 1 else None
        overlaps = plan.made and not plan.whole_backward and not plan.compile_from
        try:
            for index, (part, size) in enumerate(zip(parts, samples, strict=True), 1):
                if reduction and overlaps and index == len(parts):
                    reduction.overlap()
                real = size != 0  # else it is filler
                weights = (real * weight / plan.nominal, (size or 0) * weight / plan.nominal)
                values, objective, own = self._add(graph if real else None, loss, part, work, weights)
                refuse_token_mean(part, values)
                share, own = (need_samples(size, "loss"),) * 2 if own is None else (int(real), own if real else 0)
                total, count = total.add(objective, alpha=share), count + own
                each.append(values)
        finally:
            if reduction:
                reduction.unhook()
        if len(parts) > 1 and any(type(value) is Carry for value in each[0].values()):
            raise UsageError("carried state belongs to one batch's rows, so it cannot be used with accumulate above 1")
        if reduction:
            total, count = reduction.finish(total, count)
        divisor = nonzero(count.double() if isinstance(count, Tensor) else count)
        if isinstance(divisor, Tensor) or divisor * weight != plan.nominal:
            scale(gradients_of(work.parameters), plan.nominal / (divisor * weight))
        return each[0] if len(parts) == 1 else join_parts(each, samples), total / divisor

    def _add(
        self, graph: Graph | None, loss: Loss, batch: Any, work: Work, weights: tuple[float, float]
    ) -> tuple[Values, Tensor, Any]:
        """Add one batch's gradient to `.grad`. The first weight is for a total, and the second for a mean."""
        if graph and (outcome := graph(loss, batch, work, [weights])):
            _accumulate(work.parameters, outcome[3])
            return outcome[:3]
        if self._autocast:
            with self._autocast:
                values = as_values(loss(batch))
        else:
            values = as_values(loss(batch))
        torch.clear_autocast_cache()  # inside the user's own autocast, stale copies of the weights would stay
        objective, count = objective_of(values, work.joined)
        if not self._plan.made:
            self._plan.whole_backward |= _has_reentrant_checkpoint(objective)
        if objective.requires_grad and work.parameters:
            weight = weights[count is None]
            if self._plan.whole_backward or type(objective) is not Tensor:
                (objective * weight).backward()
            else:
                private.backward(objective, torch.full_like(objective, weight), work.parameters)
        detached = dict(zip(values, map(frozen, values.values()), strict=True))
        return detached, detached["loss"] if objective is values["loss"] else objective.detach(), count


def gradients_of(parameters: list[Tensor]) -> list[Tensor]:
    return [gradient for parameter in parameters if (gradient := parameter.grad) is not None]


def _accumulate(parameters: list[Tensor], gradients: list[Tensor | None]) -> None:
    pairs = [(p, g) for p, g in zip(parameters, gradients, strict=True) if g is not None]
    if later := [(p.grad, g) for p, g in pairs if p.grad is not None]:
        private.add_each(*map(list, zip(*later, strict=True)))
    taken = set()  # generated code gives equal gradients, or parts, one memory, and each is later scaled in place
    for parameter, gradient in pairs:
        if parameter.grad is None:
            memory = gradient.untyped_storage().data_ptr()
            parameter.grad = gradient.clone() if memory in taken else gradient
            taken.add(memory)


def _has_reentrant_checkpoint(objective: Tensor) -> bool:
    waiting, seen = [objective.grad_fn], set()
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            if "Checkpoint" in node.name():
                return True
            seen.add(node)
            waiting += [following for following, _ in node.next_functions]
    return False
