"""Many like items, as a replay buffer holds, as a few columns. Storing each tiny array alone takes far longer."""

from collections.abc import Callable, Hashable
from enum import Enum
from itertools import accumulate, chain, pairwise, repeat
from operator import attrgetter, itemgetter
from typing import Any

import numpy as np
import torch

LARGEST_STACKED = 1 << 16  # bytes of a tensor
MOST_FIELDS = 16
NUMBERS = {bool: np.bool_, int: np.int64, float: np.float64}
Columns = tuple[str, list[Any]]
"""How to join them, and the columns: lists, which may be split again, or fresh arrays and tensors."""


def split(items: list[Any]) -> Columns | None:
    """None if they are best stored one by one."""
    first, kind = items[0], type(items[0])
    if groups := _groups(items, type):
        return groups
    if first is None or isinstance(first, Enum):
        return _groups(items, id) or ("same", [first, len(items)])
    if kind in NUMBERS:
        try:
            return "numbers", [np.fromiter(items, NUMBERS[kind], len(items))]
        except OverflowError:
            return None
    if kind in (str, bytes):
        whole = "".join(items) if kind is str else np.frombuffer(bytearray().join(items), np.uint8)
        return "slices", [whole, [*map(len, items)]]
    if kind is np.ndarray or isinstance(first, np.generic):
        groups = _groups(items, attrgetter("dtype")) or _groups(items, attrgetter("shape"))
        if groups or first.dtype.hasobject or first.dtype.names:
            return groups
        return "arrays" if kind is np.ndarray else "scalars", [np.array(items, first.dtype)]
    if kind is torch.Tensor:
        if (groups := _groups(items, _form)) or not _form(first):
            return groups
        return "tensors", [torch.stack(items), torch.empty_like(first).stride()]
    # Episodes go end to end. Lists that hold themselves would grow without end, and soon show as repeats.
    if kind is list and max(map(len, items)) > MOST_FIELDS and len({*map(id, items)}) == len(items):
        return "slices", [[*chain.from_iterable(items)], [*map(len, items)]]
    if kind in (tuple, list):
        return _groups(items, len) or _by_field(kind.__name__, items, range(len(first)))
    if kind is dict and {*map(type, first)} <= {str}:
        return _groups(items, tuple) or _by_field("dict", items, [*first])
    return None


def _groups(items: list[Any], key: Callable[[Any], Hashable]) -> Columns | None:
    """None if all have one key."""
    if len(set(map(key, items))) == 1:
        return None
    keys = [*map(key, items)]
    numbers = {each: number for number, each in enumerate(dict.fromkeys(keys))}
    order = [*map(numbers.__getitem__, keys)]
    groups: list[list[Any]] = [[] for _ in numbers]
    for number, item in zip(order, items, strict=True):
        groups[number].append(item)
    return "groups", [order, *groups]


def _form(tensor: torch.Tensor) -> Hashable:
    """None for one that is not to be stacked."""
    special = tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized or tensor.requires_grad
    if special or tensor.nbytes >= LARGEST_STACKED:
        return None
    return tensor.dtype, tensor.shape, tensor.stride(), tensor.device


def _by_field(how: str, rows: list[Any], keys: Any) -> Columns | None:
    if len(keys) > len(rows):  # each row makes a longer column
        return None
    return how, [len(rows), [*keys], *([*map(itemgetter(key), rows)] for key in keys)]


def join(how: str, columns: list[Any]) -> list[Any]:
    """The items again. None shares memory with another."""
    first, *rest = columns
    if how == "groups":
        groups = [*map(iter, rest)]
        return [next(groups[number]) for number in first]
    if how == "same":
        return [first] * rest[0]
    if how == "numbers":
        return first.tolist()
    if how == "slices":
        whole = first.tobytes() if isinstance(first, np.ndarray) else first
        return [whole[start:end] for start, end in pairwise(accumulate(rest[0], initial=0))]
    if how == "scalars":
        return [*first]
    if how == "arrays":
        return [*map(np.ndarray.copy, first)] if first.ndim > 1 else [np.array(row, first.dtype) for row in first]
    if how == "tensors":
        return [row.new_empty_strided(row.shape, rest[0]).copy_(row) for row in first]
    keys, *fields = rest
    rows = zip(*fields, strict=True) if fields else repeat((), first)
    if how == "dict":
        return [*map(dict, map(zip, repeat(keys), rows))]
    return [*rows] if how == "tuple" else [*map(list, rows)]
