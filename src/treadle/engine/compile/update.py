"""An update's stages as one graph: forward and backward, and where it may also the clip and the optimizer's step."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from treadle.engine.backend.device import HALF_TYPES
from treadle.engine.compile.graph import Graph, Outcome, Work
from treadle.engine.compile.optim import traced_step
from treadle.engine.compile.verify import Mismatch
from treadle.engine.context import Context
from treadle.engine.counts import Counts
from treadle.engine.update.backward import Loss, Pass, forward, mean_of, seed_of
from treadle.engine.update.gradients import clip_factor, total_norm
from treadle.engine.update.update import Update
from treadle.metrics.aggregates import Aggregate
from treadle.metrics.torchmetrics import is_metric
from treadle.metrics.values import Carry
from treadle.trees import on_tensors


class CompiledUpdate:
    def __init__(self, update: Update, context: Context, deterministic: bool, compiling: Callable[[], Any]) -> None:
        self._fused, self._clip = update.fused, update.clip
        scale = update.scaler.scale if update.scaler else None
        self._work = Work(context.device.type, HALF_TYPES.get(context.precision), [], scale=scale)
        graph = Graph(update.plan, context.device, deterministic, compiling, _stages)
        self._gradients, self._update = (
            context.timer.timed(f"compiled {part}", graph) for part in ("gradients", "update")
        )
        self._whole, self.close = self._work, graph.close

    def gradients(self, step: int, loss: Loss, batch: Any, joined: bool, weights: tuple[float, float]) -> Any:
        work = self._work._replace(parameters=self._fused.trainable, joined=joined)
        return (outcome := self._gradients(step, loss, batch, work, [weights])) and outcome[:2]

    def update(self, step: int, loss: Loss, batch: Any) -> Outcome | None:
        fused = self._fused
        if self._whole.groups is not fused.groups:
            self._whole = self._work._replace(parameters=fused.trainable, groups=fused.groups, clip=self._clip)
        return self._update(step, loss, batch, self._whole, fused.numbers())


def _stages(loss: Loss, batch: Any, work: Work, numbers: Tensor) -> Outcome:
    """`numbers` holds each group's settings. Without groups, it holds the weights that `seed_of` takes."""
    found = forward(loss, batch, work.device, work.half, work.joined, Counts())
    scaled = found.objective
    if not work.groups:
        seed = seed_of(found, work.joined, numbers[0].float())
        scaled = scaled * (seed if work.scale is None else seed * work.scale)
    raw = torch.autograd.grad(scaled, work.parameters, allow_unused=True)
    with torch.no_grad():
        values = {name: _copied(value) for name, value in found.values.items()}
        found = Pass(
            values, found.denominators, _copied(mean_of(found)), found.is_total, _copied(found.count), found.doubt
        )
        gradients = [
            g if g is None else torch.empty_like(p).copy_(g) for p, g in zip(work.parameters, raw, strict=True)
        ]
        if work.groups is None:
            return found, gradients, None
        norm = total_norm([gradient for gradient in gradients if gradient is not None], scaled.device)
        if work.clip is not None:
            gradients = [g if g is None else g * clip_factor(norm, work.clip) for g in gradients]
        good, first = (norm + found.objective).isfinite(), 0
        for index, group in enumerate(work.groups):
            traced_step(group, gradients[first : first + len(group.parameters)], numbers[index], good)
            first += len(group.parameters)
        return found, gradients, norm


def _copied(value: Any) -> Any:
    """As `frozen` does, in a way that can be traced."""
    if isinstance(value, Tensor):
        return value.detach().clone()
    if isinstance(value, Aggregate):
        return value.of([_copied(part) for part in value.parts], value.then)
    if is_metric(value):
        raise Mismatch("a torchmetrics metric keeps its state outside the graph")
    return Carry(on_tensors(_copied, value.value)) if isinstance(value, Carry) else value
