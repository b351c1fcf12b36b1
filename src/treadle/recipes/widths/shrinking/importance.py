"""What the loss would suffer without each unit, once the layers that read it are repaired.

This is the Fisher information of a gate on the part of a channel that the others cannot replace. The gates are zero, so
they change nothing, and there is one for each sample, so one backward pass gives every sample's gradient.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from treadle import UsageError
from treadle.recipes.widths.shrinking.calls import LAYERS, Call, Intercepted, channel_axis, names_by_id
from treadle.recipes.widths.shrinking.graph import Graph
from treadle.recipes.widths.shrinking.regression import Block, Regression

Losses = Callable[[], Iterable[tuple[Callable[[], Tensor], int]]]
"""Gives fresh batches, each as a function that computes its loss, and its number of samples."""


class Importance:
    def __init__(self, model: nn.Module, graph: Graph, losses: Losses) -> None:
        self._graph, self._names = graph, names_by_id(model)
        free, tensors = np.concatenate(graph.groups), model.state_dict(keep_vars=True)
        self._regressions = {
            name: Regression(graph, name, tensors[name])
            for name, layer in graph.layers.items()
            if not layer.depthwise and np.isin(graph.inputs(name), free).any()
        }
        self._observe(losses)
        self._totals = np.zeros(1 + max(units.max() for units in graph.axes.values()))
        self._shares = {name: np.zeros(len(each.units)) for name, each in self._regressions.items()}
        for loss, samples in losses():
            self._add(loss, samples)
        if not np.isfinite(self._totals).all():
            raise UsageError("the gradient of the model's loss on this data is not finite")

    def repair(self, units: np.ndarray) -> None:
        for regression in self._regressions.values():
            regression.repair(units)

    def cheapest(self, group: np.ndarray) -> Iterator[tuple[int, float]]:
        """The units in the order of their going, each with its cost. That rises as a unit's stand-ins go."""
        readers = [
            Elimination(block, self._shares[name][block.columns], group)
            for name, regression in self._regressions.items()
            if np.isin(regression.units, group).any()
            for block in regression.blocks
        ]
        start = sum((reader.costs() for reader in readers), np.full(len(group), 1e-30))
        gone = np.zeros(len(group), bool)
        while not gone.all():
            growth = sum((reader.costs() for reader in readers), np.full(len(group), 1e-30)) / start
            costs = np.where(gone, np.inf, self._totals[group] * growth)
            gone[place := int(costs.argmin())] = True
            yield group[place], costs[place]
            for reader in readers:
                reader.remove(place)

    def _reader(self, call: Call) -> str | None:
        name = self._names.get(id(call.get(1, "weight"))) if call.name in LAYERS else None
        return name if name in self._regressions else None

    def _observe(self, losses: Losses) -> None:
        def observe(call: Call) -> Any:
            if name := self._reader(call):
                self._regressions[name].observe(call.input, channel_axis(call))
            return call.run()

        for loss, _ in losses():
            with torch.no_grad(), Intercepted(observe):
                loss()
        self._regressions = {name: each for name, each in self._regressions.items() if each.blocks[0].rows}
        for name, regression in self._regressions.items():
            for block in regression.blocks:
                if not block.moments.isfinite().all():
                    raise UsageError(f"on this data, the inputs of {name.removesuffix('.weight')} are not finite")
                block.solve()

    def _add(self, loss: Callable[[], Tensor], samples: int) -> None:
        gates: list[tuple[Tensor, np.ndarray, str | None]] = []

        def gated(rows: Tensor, units: np.ndarray, reader: str | None = None) -> Tensor:
            """Zeros of the shape of `rows`, whose last axis has the channels."""
            gate = torch.zeros(samples, 1, len(units), device=rows.device, requires_grad=True)
            gates.append((gate, units, reader))
            if rows[..., 0].numel() % samples:
                return rows * gate[0, 0]
            return (rows.reshape(samples, -1, len(units)) * gate).view(rows.shape)

        def handle(call: Call) -> Any:
            if name := self._reader(call):
                x, axis, regression = call.input, channel_axis(call), self._regressions[name]
                change = gated(regression.residuals(regression.channels_last(x.detach(), axis)), regression.units, name)
                return call.run_on(x - change.movedim(-1, axis).flatten(axis, axis + 1).to(x.dtype))
            if call.name in NORMS and (name := self._names.get(id(weight := call.get(2, "weight")))):
                change = _shifted_statistics(call, lambda rows: gated(rows, self._graph.axes[name, 0]))
                return call.run() + (change * weight.detach()).movedim(-1, NORMS[call.name]).to(call.input.dtype)
            return call.run()

        with torch.enable_grad(), Intercepted(handle):
            value = loss()
        if not gates:
            return
        gradients = torch.autograd.grad(value, [gate for gate, _, _ in gates], materialize_grads=True)
        every = torch.cat(gradients, -1)[:, 0].cpu().double()
        sums = every.new_zeros(samples, len(self._totals))
        sums.index_add_(1, torch.from_numpy(np.concatenate([units for _, units, _ in gates])), every)
        self._totals += sums.square().sum(0).numpy()
        squares = every.square().sum(0).split([len(units) for _, units, _ in gates])
        for (_, _, name), square in zip(gates, squares, strict=True):
            if name:
                self._shares[name] += square.numpy()


NORMS = {"layer_norm": -1, "rms_norm": -1, "group_norm": 1}
"""Those that take statistics over the channels, with the channels' axis."""


def _shifted_statistics(call: Call, gated: Callable[[Tensor], Tensor]) -> Tensor:
    """How the normalised values change, to first order, as channels leave the statistics. The channels come last."""
    x, centred = call.input.detach().float().movedim(NORMS[call.name], -1), call.name != "rms_norm"
    grouped = call.name == "group_norm"
    shape = (len(x), -1, call.get(1, "num_groups")) if grouped else (-1, 1, 1)

    def mean(values: Tensor) -> Tensor:
        parts = values.reshape(*shape, x.shape[-1] // shape[2])
        return parts.mean((1, 3), keepdim=True).expand_as(parts).reshape(x.shape)

    z = x - mean(x) if centred else x
    z = z * (mean(z.square()) + 1e-6).rsqrt()
    change = z * mean(gated((z.square() - 1) / 2))
    return change + mean(gated(z)) if centred else change


class Elimination:
    """One block's part in the cost of a group's units, while they go one by one."""

    def __init__(self, block: Block, shares: np.ndarray, group: np.ndarray) -> None:
        columns = np.flatnonzero(np.isin(block.units, group))
        self._places, self._count = np.searchsorted(group, block.units[columns]), len(group)
        self._precision = block.precision.numpy()[np.ix_(columns, columns)]
        self._diagonal = self._precision.diagonal().copy()
        self._weights = shares[columns] * self._diagonal
        self._factor, self._removed = np.empty_like(self._precision), 0

    def costs(self) -> np.ndarray:
        """The variance of a channel's residual is one over its diagonal element of the precision."""
        return np.bincount(self._places, self._weights / self._diagonal, self._count)

    def remove(self, place: int) -> None:
        """A step of a Cholesky factorisation, which gives the diagonal for the channels that stay."""
        for column in np.flatnonzero(self._places == place):
            factor = self._factor[: self._removed]
            row = self._precision[column] - factor[:, column] @ factor
            self._factor[self._removed] = row = row / np.sqrt(row[column])
            self._diagonal -= row**2
            self._diagonal[column], self._removed = np.inf, self._removed + 1
