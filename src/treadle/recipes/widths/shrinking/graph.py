"""Which channels of a model can only be removed together, and what each costs."""

from collections import defaultdict
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

Axis = tuple[str, int]
"""A name in the state dict, and an axis of that tensor."""
LEAST_UNITS = 2
"""With one, a channel would be broadcast, and a grouped convolution would pass for a depthwise one."""


class Ties:
    """A union-find over channels. A set of tied channels is a unit."""

    def __init__(self) -> None:
        self._parents: list[int] = []

    def new(self, count: int) -> np.ndarray:
        start = len(self._parents)
        self._parents.extend(range(start, start + count))
        return np.arange(start, start + count)

    def join(self, first: np.ndarray, *others: np.ndarray) -> np.ndarray:
        for other in others:
            differ = first != other
            for a, b in zip(first[differ].tolist(), other[differ].tolist(), strict=True):
                a, b = self._root(a), self._root(b)
                self._parents[max(a, b)] = min(a, b)
        return first

    def units(self) -> np.ndarray:
        """The unit of each channel."""
        return np.array([self._root(channel) for channel in range(len(self._parents))], dtype=int)

    def _root(self, channel: int) -> int:
        while (parent := self._parents[channel]) != channel:
            self._parents[channel] = self._parents[parent]
            channel = parent
        return channel


@dataclass(frozen=True)
class Layer:
    """A convolution or a linear layer, which is known by its weight's name."""

    groups: int
    transposed: bool
    depthwise: bool
    uses: int
    """The MACs for each pair of an input and an output channel, in the traced batch."""

    @property
    def outputs(self) -> int:
        """The weight's axis of output channels."""
        return int(self.transposed)


@dataclass(frozen=True)
class Graph:
    axes: dict[Axis, np.ndarray]
    """The unit at each index."""
    layers: dict[str, Layer]
    whole: dict[int, str]
    """The units that must stay, each with the reason."""
    other_macs: int
    """Those outside the layers, as in attention."""

    @cached_property
    def groups(self) -> list[np.ndarray]:
        """The units that may go, sorted into groups. Those of a group lie on the same axes, and so cost the same."""
        places = defaultdict(list)
        for number, units in enumerate(self.axes.values()):
            for unit in units.tolist():
                places[unit].append(number)
        groups = defaultdict(list)
        for unit in sorted(self._made - self.whole.keys()):
            groups[tuple(places[unit])].append(unit)
        return [np.array(units) for units in groups.values()]

    @cached_property
    def _made(self) -> set[int]:
        return {unit for name in self.layers for unit in self.outputs(name).tolist()}

    def outputs(self, name: str) -> np.ndarray:
        """The units that a layer writes."""
        layer = self.layers[name]
        units = self.axes[name, layer.outputs]
        if layer.depthwise:
            return self.axes[name, 0]
        return np.tile(units, layer.groups) if layer.transposed else units

    def inputs(self, name: str) -> np.ndarray:
        """The units that a layer reads, unless it is depthwise."""
        layer = self.layers[name]
        units = self.axes[name, 1 - layer.outputs]
        return units if layer.transposed else np.tile(units, layer.groups)

    @property
    def macs(self) -> int:
        pairs = {name: len(self.axes[name, 0]) * len(self.axes[name, 1]) for name in self.layers}
        return self.other_macs + sum(layer.uses * pairs[name] for name, layer in self.layers.items())

    def without(self, units: np.ndarray) -> Self:
        return replace(self, axes={axis: each[~np.isin(each, units)] for axis, each in self.axes.items()})

    def reasons(self) -> dict[str, str]:
        """For each layer of which no output channel can go, why."""
        made = {name: self.outputs(name).tolist() for name in self.layers}
        return {name: self.whole[units[0]] for name, units in made.items() if all(map(self.whole.__contains__, units))}
