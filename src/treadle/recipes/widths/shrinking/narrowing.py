"""The search: rounds that each measure the channels, remove the cheapest and repair the layers that read them."""

import copy
import math
from collections.abc import Callable, Iterator, Mapping
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

import treadle
from treadle import UsageError
from treadle.recipes.widths.shrinking import resizing, summary
from treadle.recipes.widths.shrinking.allocation import Allocation
from treadle.recipes.widths.shrinking.graph import Graph
from treadle.recipes.widths.shrinking.importance import Importance
from treadle.recipes.widths.shrinking.settings import Method
from treadle.recipes.widths.shrinking.tracing import trace
from treadle.recipes.widths.shrinking.trials import tried

Loss = Callable[[Any, Any], Any]
READING = ("batch_size", "collate", "workers", "drop_last", "shuffle", "device", "deterministic")
BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)


def narrow(
    model: nn.Module, loss: Loss, data: Any, method: Method, keywords: Mapping[str, Any]
) -> tuple[nn.Module, dict[str, Any]]:
    """A narrower copy of the model, and what was done, as JSON values."""
    small = copy.deepcopy(model)
    reading = {name: keywords[name] for name in READING if name in keywords}
    if tensor := [each for each in small.parameters() if not each.is_cpu][:1]:
        reading["device"] = reading.get("device") or tensor[0].device
    seed = keywords.get("seed") or 0
    with treadle.Loop(data, state={}, steps=math.inf, seed=seed, run=False, quiet=True, **reading) as loop:
        small.to(loop.device)
        batches = Batches(iter(loop), method.samples)
        first = batches.first

        def run(model: nn.Module) -> Any:
            return loss(model, first.batch)

        probe = copy.deepcopy(small)  # train mode moves its statistics
        full = graph = tried(trace(probe, run), probe, run)
        del probe
        allocation = Allocation(graph, method.multiple, method.budget)
        _check_budget(graph, method.budget, allocation.least_macs)

        def losses() -> Iterator[tuple[Callable[[], Tensor], int]]:
            for step in batches.draw():
                yield lambda batch=step.batch: mean_loss(loss(small, batch)), step.samples  # type: ignore[misc]

        small.eval()
        norms = [each for each in small.modules() if isinstance(each, BATCH_NORMS)]
        for norm, own in zip(norms, (each for each in model.modules() if isinstance(each, BATCH_NORMS)), strict=True):
            norm.train(own.training or not keywords.get("keep_modes"))
        for number in range(1, method.rounds + 1):
            if graph.macs > (target := full.macs * method.budget ** (number / method.rounds)):
                importance = Importance(small, graph, losses)
                units = allocation.choose(graph, importance.cheapest, target)
                importance.repair(units)
                resizing.remove(small, graph, units)
                graph = graph.without(units)
        if graph is not full:
            _recalibrate([norm for norm in norms if norm.training], losses)
        findings = summary.findings(full, graph, first.samples)
        if loop.ranks > 1:  # each has seen other samples
            shared = [small.cpu().state_dict(), findings]
            torch.distributed.broadcast_object_list(shared)
            small, findings = copy.deepcopy(model), shared[1]
            resizing.take(small, shared[0], "rank 0")
    for module, own in zip(small.modules(), model.modules(), strict=True):
        module.training = own.training
    return small, findings


class Batches:
    """An endless loop's steps, handed out for so many samples at a time, or for an epoch if that is less."""

    def __init__(self, steps: Iterator["treadle.Step"], samples: int) -> None:
        self.first = next(steps)
        self._steps, self._samples, self._seen = chain([self.first], steps), samples, 0

    def draw(self) -> Iterator["treadle.Step"]:
        drawn = 0
        while drawn < self._samples:
            step = next(self._steps)
            drawn, self._seen = drawn + step.samples, self._seen + step.samples
            if step.ends_epoch:
                self._samples = min(self._samples, self._seen)
            yield step


def mean_loss(values: Any) -> Tensor:
    """From what a loss returns."""
    value = values.get("loss") if isinstance(values, Mapping) else values
    if isinstance(value, treadle.Mean):
        total, count = value.parts
        value = total / torch.as_tensor(count).clamp(min=1e-12)
    if not isinstance(value, Tensor):
        raise UsageError(f'the loss must return a tensor, or a dict with "loss" in it, not {type(value).__name__}')
    return value.mean()


def _check_budget(graph: Graph, budget: float, least: int) -> None:
    if not graph.layers:
        raise UsageError("the loss runs no convolution or linear layer of the model, so there is nothing to narrow")
    if least > budget * graph.macs:
        raise UsageError(
            f"no widths fit a budget of {budget}: the narrowest model has "
            f"{math.ceil(1000 * least / graph.macs) / 1000} of the MACs.{summary.left_whole(summary.whole(graph))}"
        )


@torch.no_grad()
def _recalibrate(norms: list[Any], losses: Any) -> None:
    momenta = [norm.momentum for norm in norms]
    seen = 0
    for loss, samples in losses() if norms else ():
        seen += samples
        for norm in norms:
            norm.momentum = samples / seen
        loss()
    for norm, momentum in zip(norms, momenta, strict=True):
        norm.momentum = momentum
