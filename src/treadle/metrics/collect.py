"""Scores that need every sample at once, such as AUC or BLEU."""

from collections.abc import Callable, Mapping, Sequence
from operator import itemgetter
from pathlib import PurePath
from typing import Any

import numpy as np
import torch

from treadle.errors import UsageError
from treadle.metrics.aggregates import Aggregate
from treadle.metrics.concat import concat
from treadle.trees import on_tensors, walk

UNCHANGING = (str, bytes, int, float, np.generic, PurePath, frozenset, type(None))


class Collect(Aggregate):
    """`then(*values)`, with each value joined over all batches and ranks, in the data's order and on the CPU.

    Its parts are the batches, each as its position in the data and its values.
    """

    def __init__(self, *values: Any, then: Callable[..., Any]) -> None:
        if not values or not callable(then):
            raise UsageError("Collect takes values and a function of them, as in Collect(labels, scores, then=auc)")
        self.parts = (((), [walk(_copied, _listed(value)) for value in values]),)
        self.then = then

    def at(self, position: int) -> Aggregate:
        """A later call gives the coarser position: first the batch within its step, and then the step."""
        return self.of([((position, *within), values) for within, values in self.parts], self.then)

    @classmethod
    def join(cls, items: Sequence[Aggregate]) -> Aggregate:
        """Ranks come in order, and the sort keeps that within a position."""
        return cls.of(sorted((part for item in items for part in item.parts), key=itemgetter(0)), items[-1].then)

    def final(self) -> list[Any]:
        batches = [values for _, values in self.parts]
        if len(sizes := {len(values) for values in batches}) > 1:
            raise UsageError(f"Collect needs as many values from each batch, but was given {sorted(sizes)}")
        columns = zip(*batches, strict=True)
        return [on_tensors(torch.Tensor.cpu, concat(column, [None] * len(column))) for column in columns]

    @property
    def value(self) -> Any:
        if self.then is None:
            return None
        result = self.then(*self.final())
        walk(_check_result, result, is_leaf=lambda part: not isinstance(part, Mapping | list | tuple))
        return result


def _listed(value: Any) -> Any:
    """A DataLoader collates text into a tuple, which `concat` would take for fields."""
    if isinstance(value, Mapping):
        return {key: _listed(field) for key, field in value.items()}
    return list(value) if type(value) is tuple else value


def _copied(value: Any) -> Any:
    if isinstance(value, torch.Tensor):  # NumPy has no bfloat16
        return value.detach().to(torch.float32 if value.dtype in (torch.float16, torch.bfloat16) else None, copy=True)
    if isinstance(value, np.ndarray):
        return walk(_copied, value.tolist()) if value.dtype.hasobject else value.copy()
    if isinstance(value, set):
        return set(value)
    if not isinstance(value, UNCHANGING):
        kind = type(value).__name__
        raise UsageError(f"Collect takes tensors, arrays, numbers, text, and lists and dicts of those, not a {kind}")
    return value


def _check_result(value: Any) -> None:
    if not isinstance(value, torch.Tensor | np.ndarray | np.generic | int | float | str | None):
        raise UsageError(f"Collect's then= must return a number or a dict of numbers, not a {type(value).__name__}")
