"""The recurrent layers' weights, and the fastest way to run them."""

import warnings
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from treadle.recipes.sequence.affine import Affine
from treadle.recipes.sequence.cells import ACTIVATIONS, CELLS, Tensors
from treadle.recipes.sequence.layout import Layout
from treadle.recipes.sequence.scan import Scan
from treadle.recipes.sequence.unroll import Layer, State, Unroll, Unrolling

Weights = list[list[tuple[Tensor, Tensor]]]
"""For each layer, each map's weight and bias."""


def linear(inputs: int, outputs: int) -> nn.Linear:
    layer, deviation = nn.Linear(inputs, outputs), outputs**-0.5
    nn.init.trunc_normal_(layer.weight, std=deviation, a=-2 * deviation, b=2 * deviation)
    nn.init.zeros_(layer.bias)
    return layer


class Core(nn.Module):
    """`maps[i]` holds layer i's affine maps: its cell's, then the one that restarts it, if any.

    A map's columns take the cell's own argument, if any, the input (in the bottom layer) and the layers it reads.
    """

    def __init__(self, layout: Layout, inputs: int, cell: str = "lstm", activation: str = "tanh") -> None:
        super().__init__()
        self.layout, self.inputs, self.cell, self.activation = layout, inputs, CELLS[cell], ACTIVATIONS[activation]
        upwards_only = not layout.wayback and not layout.vskip
        self.fusable = (cell, activation) == ("lstm", "tanh") and upwards_only
        self.scannable = cell == "mingru" and upwards_only
        layers = []
        for index, width in enumerate(layout.widths):
            read = sum(layout.widths[source] for source in layout.sources(index)) + (0 if index else inputs)
            maps = [
                linear(width * map.has_own_argument + read * map.reads_inputs, width * len(map.offsets))
                for map in self.cell.MAPS
            ]
            self.cell.initialize(*(map.weight.detach() for map in maps))
            if layout.restarts(index):
                maps.append(linear(layout.widths[index + 1], width * self.cell.STATES))
            layers.append(nn.ModuleList(maps))
        self.maps: Any = nn.ModuleList(layers)

    @torch.compiler.disable
    def forward(
        self, inputs: Tensor, state: State | None = None, early: Iterable[Tensor] = (), table: Tensor | None = None
    ) -> tuple[Tensor, State]:
        """All layers' outputs, (steps, features, rows), for inputs of that form, and the final state, detached.

        For a gradient, the steps before the bottom layer's cut must come as `early`; they give no outputs.
        With a `table` of (classes, features), the inputs are one-hot and stand for its rows.
        """
        device, rows, exact = inputs.device.type, inputs.shape[2], next(self.parameters()).dtype
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else exact
        weights, inputs = self.weights(table), inputs.to(exact)
        if state is None:
            zeros = ((inputs.new_zeros(width, rows),) * self.cell.STATES for width in self.layout.widths)
            state = 0, tuple(zeros)
        with torch.autocast(device, enabled=False):
            if self.fusable:
                return _by_layer(_fused_lstm, weights, inputs, state, dtype)
            if self.scannable:
                return _by_layer(partial(_scanned_mingru, self.activation.apply), weights, inputs, state, dtype)
            with torch.no_grad():
                layers = self.layers(weights, dtype, rows)
            cuts = self.layout.cuts if torch.is_grad_enabled() else [2**63] * len(layers)
            unrolling = Unrolling(self.layout, layers, state, cuts)
            flat = [tensor for maps in weights for pair in maps for tensor in pair]
            return Unroll.apply(unrolling, early, inputs, *flat), unrolling.state

    def weights(self, table: Tensor | None) -> Weights:
        weights = [[(map.weight, map.bias) for map in maps] for maps in self.maps]
        for index, width in enumerate(self.layout.widths):
            for place, shape in enumerate(self.cell.MAPS):
                weight, bias = weights[index][place]
                if any(shape.offsets):
                    bias = torch.cat([b + offset for b, offset in zip(bias.split(width), shape.offsets, strict=True)])
                if table is not None and index == 0 and shape.reads_inputs:
                    first = width * shape.has_own_argument
                    own, of_input, others = weight.tensor_split((first, first + self.inputs), dim=1)
                    weight = torch.cat([own, (of_input @ table.T).to(own.dtype), others], dim=1)
                weights[index][place] = weight, bias
        return weights

    def layers(self, weights: Weights, dtype: torch.dtype, rows: int) -> list[Layer]:
        return [self._layer(index, maps, dtype, rows) for index, maps in enumerate(weights)]

    def _layer(self, index: int, weights: Sequence[tuple[Tensor, Tensor]], dtype: torch.dtype, rows: int) -> Layer:
        layout, sources = self.layout, self.layout.sources(index)
        slower = [source for source in sources if layout.periods[source] > layout.periods[index]]
        held = sum(layout.widths[source] for source in slower)
        pairs = zip(weights, self.cell.MAPS, strict=False)
        maps = [Affine(*pair, dtype, rows, held * shape.reads_inputs) for pair, shape in pairs]
        restart = Affine(*weights[-1], dtype, rows) if layout.restarts(index) else None
        return Layer(self.cell(maps, self.activation), restart, sources, slower)


def _by_layer(
    layer: Callable[..., tuple[Tensor, Tensors]], weights: Weights, inputs: Tensor, state: State, dtype: torch.dtype
) -> tuple[Tensor, State]:
    """In a plain stack, each `layer` takes all the steps before the next begins. Its tensors have features last."""
    x, outputs, finals = inputs.mT, [], []
    for ((weight, bias),), old in zip(weights, state[1], strict=True):
        x, final = layer(x.to(dtype).contiguous(), weight.to(dtype), bias.to(dtype), tuple(part.T for part in old))
        outputs.append(x)
        finals.append(
            tuple(part.detach().T.to(inputs.dtype).clone(memory_format=torch.contiguous_format) for part in final)
        )
    return torch.cat(outputs, dim=2).mT, (0, tuple(finals))


def _scanned_mingru(
    phi: Callable[[Tensor], Tensor], x: Tensor, weight: Tensor, bias: Tensor, old: Tensors
) -> tuple[Tensor, Tensors]:
    """The gates are known for all steps at once. The scan has the state's precision."""
    g, z = F.linear(x, weight, bias).to(old[0].dtype).chunk(2, dim=2)
    z = z.sigmoid()
    h = Scan.apply(1 - z, z * phi(g), old[0])
    return h, (h[-1],)


def _fused_lstm(x: Tensor, weight: Tensor, bias: Tensor, old: Tensors) -> tuple[Tensor, Tensors]:
    """A tanh LSTM is what torch's own kernel computes."""
    own, read = weight.tensor_split((old[0].shape[1],), dim=1)
    packed = [read.contiguous(), own.contiguous(), bias, torch.zeros_like(bias)]
    start = [part[None].to(x.dtype).contiguous() for part in old]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "RNN module weights")  # they are cast, and so copied, at each call anyway
        h, *final = torch.lstm(x, start, packed, True, 1, 0.0, torch.is_grad_enabled(), False, False)
    return h, tuple(part[0] for part in final)
