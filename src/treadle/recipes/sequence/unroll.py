"""One segment through all the layers, forwards and backwards.

Autograd would take each weight's gradient step by step, in many thin products. Here each is one product, and an update
before its layer's cut leaves nothing behind.
"""

from collections.abc import Iterable, Sequence
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from treadle.recipes.sequence.affine import Affine
from treadle.recipes.sequence.cells import ACTIVATIONS, Cell, Tensors
from treadle.recipes.sequence.layout import Layout

ELU = ACTIVATIONS["elu"]

State = tuple[int, tuple[Tensors, ...]]
"""The clock, which counts steps since the top layer's period began, and each layer's tensors."""


class Layer:
    def __init__(self, cell: Cell, restart: Affine | None, sources: list[int], slower: list[int]) -> None:
        self.cell, self.restart, self.sources, self.slower = cell, restart, sources, slower
        self.faster = sources[: len(sources) - len(slower)]
        self.maps = [*cell.maps, restart] if restart else list(cell.maps)
        self.readers = [map for map, shape in zip(cell.maps, cell.MAPS, strict=True) if shape.reads_inputs]


class Unrolling:
    """Runs from `state`, and leaves the final one there. `cuts` holds each layer's first step to be recorded."""

    def __init__(self, layout: Layout, layers: Sequence[Layer], state: State, cuts: Sequence[int]) -> None:
        self.layout, self.layers, self.state, self.cuts = layout, layers, state, cuts
        self.tape: dict[int, list[tuple[int, Tensors, Tensor | None]]] = {}

    def forward(self, early: Iterable[Tensor], inputs: Tensor) -> Tensor:
        """All layers' outputs for the steps of `inputs`, which follow those of `early`."""
        layout, clock, states = self.layout, self.state[0], list(self.state[1])
        outputs: list[Tensor] = []
        feed = chain(((x, False) for x in early), ((x, True) for x in inputs.unbind()))
        for step, (x, scored) in enumerate(feed):
            time = clock + step
            for index in layout.due(time):
                states[index] = self.update(index, step, time, x, states)
            if scored:
                outputs += [state[0] for state in states]
        self.steps = step + 1
        self.state = (time + 1) % layout.periods[-1], tuple(states)
        return torch.cat(outputs).unflatten(0, (len(inputs), -1))

    def update(self, index: int, step: int, time: int, x: Tensor, states: list[Tensors]) -> Tensors:
        layer, periods, state, restarted = self.layers[index], self.layout.periods, states[index], None
        if step >= self.cuts[index]:
            for map in layer.maps:
                map.recording = True
        if layer.slower and (time % periods[layer.slower[0]] == 0 or layer.readers[0].held is None):
            for map in layer.readers:
                map.hold(*(states[source][0] for source in layer.slower))
        if layer.restart and time % periods[index + 1] == 0:
            restarted = ELU.apply(layer.restart(states[index + 1][0]))
            state = restarted.chunk(len(state))
        inputs = [states[source][0] for source in layer.faster]
        state, saved = layer.cell.step(state, inputs if index else [x, *inputs])
        if step >= self.cuts[index]:
            self.tape.setdefault(step, []).append((index, saved, restarted))
        return state

    def backward(self, of_outputs: Tensor) -> list[Tensor | None]:
        """The gradients of `inputs`, then of each map's weight and bias."""
        widths, of_inputs = self.layout.widths, []
        deltas = [tuple(map(torch.zeros_like, state)) for state in self.state[1]]
        scored = dict(enumerate(of_outputs.contiguous().unbind(), self.steps - len(of_outputs)))
        for step in reversed(list(self.tape)):
            if step in scored:
                for delta, part in zip(deltas, scored[step].split_with_sizes(widths), strict=True):
                    delta[0].add_(part)
            for index, saved, restarted in reversed(self.tape.pop(step)):
                layer = self.layers[index]
                deltas[index], joined = layer.cell.back(deltas[index], saved)
                sizes = [widths[source] for source in layer.sources]
                of_input, *parts = joined.split_with_sizes([joined.shape[0] - sum(sizes), *sizes])
                for source, part in zip(layer.sources, parts, strict=True):
                    deltas[source][0].add_(part)
                if index == 0:
                    of_inputs.append(of_input)
                if layer.restart and restarted is not None:
                    deltas[index + 1][0].add_(layer.restart.back(ELU.back(torch.cat(deltas[index]), restarted)))
                    deltas[index] = tuple(map(torch.zeros_like, deltas[index]))
        maps = [map for layer in self.layers for map in layer.maps]
        of_maps = chain.from_iterable(map.gradients() if map.deltas else (None, None) for map in maps)
        return [torch.stack(of_inputs[::-1]), *of_maps]


class Unroll(torch.autograd.Function):
    """Joins an `Unrolling` to autograd. `weights` are those that its maps were made from."""

    @staticmethod
    def forward(ctx: Any, unrolling: Unrolling, early: Iterable[Tensor], inputs: Tensor, *weights: Tensor) -> Tensor:
        ctx.unrolling = unrolling
        return unrolling.forward(early, inputs)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, of_outputs: Tensor) -> tuple[Tensor | None, ...]:
        unrolling, ctx.unrolling = ctx.unrolling, None
        with torch.autocast(of_outputs.device.type, enabled=False):
            return None, None, *unrolling.backward(of_outputs)
