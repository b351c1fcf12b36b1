"""The search: rounds that each measure the channels, remove the cheapest and repair the layers that read them."""

import math
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from itertools import chain, islice
from typing import Any

import torch
from torch import Tensor, nn

import treadle
from treadle import UsageError
from treadle.recipes.widths.shrinking import resizing, summary
from treadle.recipes.widths.shrinking.allocation import Allocation
from treadle.recipes.widths.shrinking.calls import Loss, mean_loss
from treadle.recipes.widths.shrinking.graph import Graph
from treadle.recipes.widths.shrinking.importance import Importance
from treadle.recipes.widths.shrinking.settings import Method
from treadle.recipes.widths.shrinking.trials import tried
from treadle.trees import tensors_in

READING = ("batch_size", "collate", "workers", "drop_last", "shuffle", "device", "deterministic")
BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)


def narrow(
    model: nn.Module, loss: Loss, data: Any, method: Method, keywords: Mapping[str, Any]
) -> tuple[nn.Module, dict[str, Any]]:
    """A narrower copy of the model, and what was done, as JSON values."""
    small = resizing.copy_of(model)
    reading = {name: keywords[name] for name in READING if name in keywords}
    reading["seed"] = keywords.get("seed") or 0
    if not reading.get("device"):
        reading["device"] = next((weight.device for weight in small.parameters() if not weight.is_cpu), None)
    with (
        treadle.Loop(data, state={}, steps=math.inf, run=False, quiet=True, **reading) as loop,
        torch.compiler.set_stance("force_eager"),
    ):
        if not keywords.get("keep_modes"):
            small.train()  # in which a model may hold its BatchNorm in eval mode
        norms = [each for each in small.modules() if isinstance(each, BATCH_NORMS) and each.training]
        findings = _search(small.to(loop.device), norms, loss, Batches(loop, method.samples), method)
        if loop.ranks > 1:  # each has seen other samples
            weights, findings = _of_rank0((small.cpu().state_dict(), findings), loop)
            small = resizing.with_weights(model, weights, "rank 0")
    for module, own in zip(small.modules(), model.modules(), strict=True):
        module.training = own.training
    return resizing.copy_of(small), findings  # a graph that the model holds would expect the weights' old shapes


def _search(small: nn.Module, norms: list[Any], loss: Loss, batches: "Batches", method: Method) -> dict[str, Any]:
    """Narrows in place. The `norms` use each batch's statistics, as they will in fine-tuning."""

    def run(model: nn.Module) -> Any:
        return loss(model, batches.first.batch)

    def losses() -> Iterator[tuple[Callable[[], Tensor], int]]:
        for step in batches.draw():
            yield partial(lambda batch: mean_loss(loss(small, batch)), step.batch), _samples(step)

    full = graph = tried(small, run)
    allocation = Allocation(graph, method.multiple, method.budget)
    _check_budget(graph, method.budget, allocation.least_macs)
    small.eval()
    for norm in norms:
        norm.train()
    if method.budget < 1:
        for number in range(1, method.rounds + 1):
            importance = Importance(small, graph, losses)
            units = allocation.choose(graph, importance.cheapest, full.macs * method.budget ** (number / method.rounds))
            importance.repair(units)
            resizing.remove(small, graph, units)
            graph = graph.without(units)
        _recalibrate(norms, losses)
    return summary.findings(full, graph, _samples(batches.first)) | {"budget": method.budget}


class Batches:
    """An endless loop's steps, handed out for so many samples at a time, or for an epoch if that is less."""

    def __init__(self, loop: "treadle.Loop", samples: int) -> None:
        steps = iter(loop)
        self.first = next(steps)
        self._steps = chain([self.first], steps)
        self._count = _of_rank0(math.ceil(samples / _samples(self.first)), loop)

    def draw(self) -> Iterator["treadle.Step"]:
        for step in islice(self._steps, self._count):
            if step.ends_epoch:
                self._count = min(self._count, step.number)
            yield step


def _samples(step: "treadle.Step") -> int:
    return step.samples or next((len(each) for each in tensors_in(step.batch) if each.ndim), 1)


def _of_rank0(value: Any, loop: "treadle.Loop") -> Any:
    shared = [value]
    if loop.ranks > 1:
        torch.distributed.broadcast_object_list(shared)
    return shared[0]


def _check_budget(graph: Graph, budget: float, least: int) -> None:
    if not graph.layers:
        raise UsageError(
            "the loss runs no convolution or linear layer of the model that it is given, so there is nothing to narrow"
        )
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
