"""Decides how many units each group gives up, so that the loss suffers least for the MACs that are saved."""

import math
from collections.abc import Callable, Iterator
from itertools import islice

import numpy as np

from treadle.recipes.widths.shrinking.graph import LEAST_UNITS, Graph

Cheapest = Callable[[np.ndarray], Iterator[tuple[int, float]]]
LEAST_CHOICES = 4
"""A narrow group takes a smaller multiple, so that it has this many widths."""
EVENNESS = 2
"""A cost is divided by this power of the share of its group that is left. Fine-tuning mends the harm that is measured,
but not a bottleneck."""


class Allocation:
    def __init__(self, graph: Graph, multiple: int, budget: float) -> None:
        self._budget = budget * graph.macs
        self._widths = [len(group) for group in graph.groups]
        self._steps = [_step(graph, group, multiple) for group in graph.groups]
        self._least = [step * math.ceil(LEAST_UNITS / step) for step in self._steps]
        self._numbers = {unit: number for number, group in enumerate(graph.groups) for unit in group.tolist()}
        spare = [unit for group, least in zip(graph.groups, self._least, strict=True) for unit in group[least:]]
        self.least_macs = graph.without(np.array(spare, int)).macs

    def choose(self, graph: Graph, cheapest: Cheapest, target: float) -> np.ndarray:
        """Units without which the model has at most `target` MACs. What takes it below the budget is no gain."""
        groups = sorted(graph.groups, key=lambda group: self._numbers[group[0]])
        uses = np.array([layer.uses for layer in graph.layers.values()], float)
        sides = [[graph.axes[name, axis] for name in graph.layers] for axis in (0, 1)]
        sizes = np.array([[len(units) for units in side] for side in sides], float)
        counts = np.array([[[(units == group[0]).sum() for units in side] for side in sides] for group in groups])
        widths, queues = [len(group) for group in groups], [cheapest(group) for group in groups]
        offers = [self._offer(number, widths[number], queues[number]) for number in range(len(groups))]
        chosen: list[int] = []
        while (macs := graph.other_macs + sizes.prod(0) @ uses) > target:
            after = sizes - counts * np.array([len(units) for units, _ in offers])[:, None, None]
            gains = np.minimum((sizes.prod(0) - after.prod(1)) @ uses, macs - self._budget)
            best = min(np.flatnonzero(gains).tolist(), key=lambda number: offers[number][1] / gains[number])
            chosen += offers[best][0]
            sizes, widths[best] = after[best], widths[best] - len(offers[best][0])
            offers[best] = self._offer(best, widths[best], queues[best])
        return np.array(chosen, int)

    def _offer(self, number: int, width: int, queue: Iterator[tuple[int, float]]) -> tuple[list[int], float]:
        """A group's next units, down to its next width, and their cost."""
        count = width % self._steps[number] or self._steps[number]
        if width - count < self._least[number]:
            return [], math.inf
        units, costs = zip(*islice(queue, count), strict=True)
        return list(units), sum(costs) * (self._widths[number] / (width - count / 2)) ** EVENNESS


def _step(graph: Graph, group: np.ndarray, multiple: int) -> int:
    """The number that the group's units are a multiple of. A unit of a grouped convolution is several channels."""
    channels = min(count for name in graph.layers if (count := int((graph.outputs(name) == group[0]).sum())))
    step = multiple // math.gcd(multiple, channels)
    while step % 2 == 0 and len(group) < LEAST_CHOICES * step:
        step //= 2
    return step
