"""Collating samples, and knowing how many the batch holds whatever its shape."""

import copy
from collections.abc import Callable
from dataclasses import fields, is_dataclass
from functools import partial
from typing import Any, NamedTuple

from torch.utils.data import default_collate

from treadle.data.batches import count_samples, field_length
from treadle.data.generators import generators_of
from treadle.data.rng import fork_rng

Collate = Callable[[Any], Any]


class Counted(NamedTuple):
    """A batch on its way through a loader."""

    batch: Any
    samples: int | None
    drew: bool = False
    """Whether its worker has used a global generator."""


def collate_counted(collate: Collate, samples: Any, asked: int | None = None) -> Counted:
    """`asked` is for a dataset whose `__getitems__` gives something other than a list of samples."""
    asked = len(samples) if asked is None else asked
    if collate is default_collate or not isinstance(samples, list) or len(samples) != asked:
        return Counted(collate(samples), asked)
    given = [sample for sample in samples if sample is not None]
    batch = collate(samples)
    if type(batch) is list and batch and {*map(id, batch)} <= {*map(id, given)}:
        return Counted(batch, len(batch))
    rows = _rows(batch)
    if rows == asked or (rows and rows < len(given) and _rows_are_samples(collate, given, rows)):
        return Counted(batch, rows)
    return Counted(batch, len(given))


def _rows(batch: Any) -> int | None:
    return 0 if batch is None else field_length(batch) or count_samples(batch)


def _rows_are_samples(collate: Collate, samples: list[Any], rows: int) -> bool:
    """Fewer rows than samples may mean that some were dropped, or that they were packed, or that time comes first.

    Collated one by one, dropped samples give no row and the others one each. Any other layout soon gives too many.
    """
    with fork_rng(*generators_of(collate).values()):
        for sample in samples:
            try:
                own = _rows(copy.copy(collate)([copy.deepcopy(sample)]))
            except Exception:  # as when nothing is left to stack
                own = 0
            if own is None or own > 1 or (rows := rows - own) < 0:
                return False
    return rows == 0


def describe_collate(collate: Any) -> str | None:
    """Its name, with the numbers that it was set up with."""
    if collate is None:
        return None
    settings, inner = (collate.keywords, collate.func) if isinstance(collate, partial) else ({}, collate)
    if is_dataclass(inner):
        settings = {field.name: getattr(inner, field.name, None) for field in fields(inner)}
    name = getattr(inner, "__name__", type(inner).__name__)
    numbers = [f"{key}={value}" for key, value in settings.items() if isinstance(value, int | float)]
    return f"{name}({', '.join(numbers)})" if numbers else name
