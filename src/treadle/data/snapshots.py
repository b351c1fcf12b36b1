"""Copies of the numbers, names and containers that a sampler or iterable holds."""

import copy
from contextlib import suppress
from itertools import islice
from pathlib import PurePath
from typing import Any, NamedTuple

import numpy as np
import torch

from treadle.data.batches import fingerprint

MOST_ITEMS = 50_000
"""A copy goes into every checkpoint. Arrays and lists of numbers are cheap there, and count apart."""
MAX_DEPTH = 8
PACKED_FROM = 1000
PREVIEWED = 8


class Packed(NamedTuple):
    """A long list of numbers."""

    array: np.ndarray


class NotCopied(Exception):
    """The value is too large, or holds something else."""


def copy_of(whole: Any, most_numbers: float) -> Any:
    items = numbers = 0

    def inner(value: Any, depth: int) -> Any:
        nonlocal items, numbers
        array = _as_array(value)
        items += 10 if array is value else 1 + (len(value) // 256 if type(value) is str else 0)
        numbers += 0 if array is None else len(array)
        if items > MOST_ITEMS or numbers > most_numbers or depth > MAX_DEPTH:
            raise NotCopied
        if array is not None:
            if array is value:
                return value.copy() if isinstance(value, np.ndarray) else value.detach().clone()
            return Packed(array) if len(array) >= PACKED_FROM else array.tolist()
        if isinstance(value, np.integer | np.str_):
            return value.item()
        if type(value) in (int, float, bool, str, type(None)) or isinstance(value, np.floating | PurePath):
            return value
        if isinstance(value, dict):
            return {inner(key, depth + 1): inner(item, depth + 1) for key, item in value.items()}
        if type(value) in (list, tuple):
            return type(value)(inner(item, depth + 1) for item in value)
        raise NotCopied

    return inner(whole, 0)


def _as_array(value: Any) -> Any:
    if type(value) is list and value and (kinds := set(map(type, value))) <= {int, np.int64, np.int32, float}:
        array = np.array(value)
        return array if array.dtype.kind == "i" or kinds == {float} else None
    if type(value) is torch.Tensor:
        return value if value.ndim == 1 and value.layout == torch.strided and not value.requires_grad else None
    return value if type(value) is np.ndarray and value.ndim == 1 and value.dtype.kind in "biufU" else None


def hash_of(copied: Any, in_order: bool) -> str:
    """Stands for a copy. Unless `in_order`, the order of distinct indices or names does not count."""
    value = copied.array if _is_packed(copied) else copied
    if isinstance(value, torch.Tensor):
        value = (value.double() if value.is_floating_point() else value).numpy(force=True)
    if (array := _as_array(value)) is not None:
        ordered = array if in_order or array.dtype.kind == "f" else np.sort(array)
        return fingerprint(ordered if (ordered[1:] != ordered[:-1]).all() else array)
    if not isinstance(value, dict | list | tuple):
        return repr(value)
    hashes = [hash_of(item, in_order) for item in (value.items() if isinstance(value, dict) else value)]
    as_is = in_order or type(value) is tuple or len(set(hashes)) < len(hashes)
    return fingerprint(repr(hashes if as_is else sorted(hashes)))


def refilled(live: Any, copied: Any) -> Any:
    """The copy's contents, in the live object if that can take them."""
    if isinstance(copied, dict):
        live = live if isinstance(live, dict) else {}
        items = {
            key: refilled(copy.copy(live.get(key)) if type(item) is dict else None, item)
            for key, item in copied.items()
        }
        live.clear()
        live.update(items)
        return live
    if _is_packed(copied):
        copied = copied.array.tolist()
    elif isinstance(copied, list | tuple):
        copied = type(copied)(refilled(None, item) for item in copied)
    if type(live) is type(copied) and (type(live) is list or (_is_array(live) and _form(live) == _form(copied))):
        with suppress(ValueError, RuntimeError):  # it is read-only
            live[:] = copied
            return live
    return copied


def preview(value: Any, depth: int = 0) -> Any:
    """Enough of what cannot be copied to see, within one process, that it has been shuffled or replaced."""
    if isinstance(value, dict | list | tuple) and depth < 2:
        items = value.values() if isinstance(value, dict) else value
        return [preview(item, depth + 1) for item in islice(items, PREVIEWED)]
    return fingerprint(value[:PREVIEWED]) if _is_array(value) and value.ndim and not depth else id(value)


def _is_packed(value: Any) -> bool:
    return getattr(value, "_fields", None) == Packed._fields  # a stored one may name another module


def _is_array(value: Any) -> bool:
    return type(value) is np.ndarray or (type(value) is torch.Tensor and value.layout == torch.strided)


def _form(array: Any) -> tuple[Any, ...]:
    return array.shape, array.dtype
