"""Samples of about the same length, to be padded together."""

from collections.abc import Callable, Sequence
from itertools import groupby


def by_length(lengths: Sequence[int], cost: Callable[[int], float], overhead: float) -> list[list[int]]:
    """The samples' indices, shortest first. A group costs `overhead`, and `cost` of its longest for each sample."""
    order = sorted(range(len(lengths)), key=lengths.__getitem__)
    best = {0: (0.0, 0)}  # for the first so many: the least cost, and the last group's start
    end = 0
    for length, alike in groupby(order, lengths.__getitem__):
        end, each = end + len(list(alike)), cost(length)
        best[end] = min((before + overhead + (end - start) * each, start) for start, (before, _) in best.items())
    groups = []
    while end:
        groups.append(order[best[end][1] : end])
        end = best[end][1]
    return groups[::-1]
