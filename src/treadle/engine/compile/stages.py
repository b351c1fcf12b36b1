"""What is traced: forward and backward, and where it may also the clip and the optimizer's step."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from treadle.engine.compile.kernel import mark_gradients
from treadle.engine.compile.optim import traced_step
from treadle.engine.compile.verify import Mismatch
from treadle.engine.counts import Counts
from treadle.engine.update.backward import Loss, Pass, forward, mean_of, seed_of
from treadle.engine.update.fused import Group
from treadle.engine.update.gradients import clip_factor, total_norm
from treadle.metrics.aggregates import Aggregate
from treadle.metrics.torchmetrics import is_metric
from treadle.metrics.values import Carry
from treadle.trees import on_tensors

Outcome = tuple[Pass, list[Any], Any]
"""The pass, the gradients, and their norm."""


class Work(NamedTuple):
    """What the graph is to do with the loss."""

    device: str
    half: torch.dtype | None
    parameters: list[Tensor]
    joined: bool = False
    scale: Tensor | None = None
    """Of the loss, in fp16."""
    groups: list[Group] | None = None
    """If given, the graph also clips and steps."""
    clip: float | None = None
    detaches: bool = False
    """Whether the loss gets aliases of the batch's tensors. Torch traces `requires_grad_` on those, but on no input."""


def stages(loss: Loss, batch: Any, work: Work, numbers: Tensor) -> Outcome | None:
    """`numbers` holds each group's settings. Without groups, it holds the weights that `seed_of` takes."""
    if not torch.compiler.is_compiling():
        return None
    batch = on_tensors(_alias, batch) if work.detaches else batch
    found = forward(loss, batch, work.device, work.half, work.joined, Counts())
    scaled = found.objective
    if not work.groups:
        seed = seed_of(found, work.joined, numbers[0].to(scaled.dtype))
        scaled = scaled * (seed if work.scale is None else seed * work.scale)
    raw = torch.autograd.grad(scaled, work.parameters, allow_unused=True)
    with torch.no_grad():
        values = {name: _copied(value) for name, value in found.values.items()}
        found = Pass(
            values, found.denominators, _copied(mean_of(found)), found.is_total, _copied(found.count), found.doubt
        )
        gradients, norm = [_laid_out(g, p) for p, g in zip(work.parameters, raw, strict=True)], None
        if work.groups:
            norm = total_norm([gradient for gradient in gradients if gradient is not None], scaled.device)
            if work.clip is not None:
                gradients = [g if g is None else g * clip_factor(norm, work.clip) for g in gradients]
        mark_gradients(gradients)
        if work.groups and norm is not None:
            good, first = (norm + found.objective).isfinite(), 0
            for index, group in enumerate(work.groups):
                traced_step(group, gradients[first : first + len(group.parameters)], numbers[index], good)
                first += len(group.parameters)
        return found, gradients, norm


def _alias(tensor: Tensor) -> Tensor:
    return tensor if tensor.requires_grad else tensor.detach()


def _laid_out(gradient: Tensor | None, parameter: Tensor) -> Any:
    """Like its parameter, as autograd leaves one in `.grad`."""
    if gradient is not None and gradient.layout != torch.strided:
        raise Mismatch("sparse gradients are not compiled")
    return None if gradient is None else torch.empty_like(parameter).copy_(gradient)


def _copied(value: Any) -> Any:
    """As `frozen` does, in a way that can be traced."""
    if isinstance(value, Tensor):
        return value.detach().clone()
    if isinstance(value, Aggregate):
        return value.of([_copied(part) for part in value.parts], value.then)
    if is_metric(value):
        raise Mismatch("a torchmetrics metric keeps its state outside the graph")
    return Carry(on_tensors(_copied, value.value)) if isinstance(value, Carry) else value
