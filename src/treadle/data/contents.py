"""Hashes of the data that is in memory, by column and by block of rows, so that a change can be named.

No sample is fetched. What differs between honest reruns is left out: caches, scalars, and where files lie.
"""

import gc
import math
import mmap
from abc import abstractmethod
from collections import UserDict, deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import is_dataclass
from itertools import pairwise
from operator import is_
from pathlib import PurePath
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import distributed
from torch.utils.data import DataLoader, Dataset, IterableDataset
from xxhash import xxh3_64

from treadle.data.base import Source
from treadle.data.batches import ARRAYS, ATOMS, fingerprint, sparse_parts
from treadle.data.functions import filled
from treadle.data.generators import objects_in
from treadle.data.libraries import is_a
from treadle.data.rows import RowHasher, digest, in_order, is_machinery, uncached
from treadle.trees import walk

BLOCKS, LEAST_ROWS, MOST_NAMES, MAX_DEPTH = 16, 8, 32, 12
CHUNK_BYTES = 1 << 20
MOST_MAPPED_BYTES, MOST_ARRAY_BYTES = 2 << 30, 32 << 30
"""Beyond these, in all memory maps together or in one array, four chunks stand for each block."""
MOST_ARROW_BYTES = 4 << 20
LONG_TEXT, LONG_LIST, PROBED_ROWS = 1000, 20_000, 1000
Hashed = list[tuple[list[Any], str, dict[str, Any]]]
"""Long lists, each with the hash of some of its rows and with its facts."""

_before_edits: dict[str, dict[str, Any]] = {}
"""The facts that a run began with, by those that it left behind: a notebook brings the same objects again."""


class Described(Source):
    """A source whose description ignores what runs in this process have done to the data."""

    _described: dict[str, Any] | None = None
    hashed: Hashed | None = None
    """For `contents`, so that the look at the end of a run is short."""

    @abstractmethod
    def facts(self) -> dict[str, Any]:
        """The description of the data as it is now."""

    def describe(self) -> dict[str, Any]:
        self.hashed = []
        facts = self.facts()
        self._described = _before_edits.get(repr(facts), facts)
        return self._described

    def close(self) -> None:
        with suppress(Exception):  # the data may be closed by now, and an error here would hide the run's own
            if self._described is not None and (facts := self.facts()) != self._described:
                _before_edits[repr(facts)] = self._described
        self._described = self.hashed = None


def sample_of(batch: Any) -> str:
    """The `sample` fact of stored runs, which covers only these kinds of leaves."""
    found: list[Any] = []
    walk(found.append, batch)

    def covered(leaf: Any) -> bool:
        if isinstance(leaf, torch.Tensor):
            return leaf.layout == torch.strided
        return (
            leaf.dtype != object if isinstance(leaf, np.ndarray) else isinstance(leaf, str | int | float | np.integer)
        )

    return fingerprint([leaf for leaf in found if covered(leaf)])


def contents(data: Any, hashed: Hashed | None = None, ordered: bool = True) -> dict[str, Any]:
    """Unless `ordered`, the order of distinct rows does not count, since a resume puts it back."""
    collecting = gc.isenabled()
    gc.disable()  # it would walk the user's rows again and again
    try:
        return _Hasher([] if hashed is None else hashed, ordered).facts(data, 0)
    finally:
        if collecting:
            gc.enable()


class _Hasher:
    def __init__(self, hashed: Hashed, ordered: bool) -> None:
        self._hashed, self._ordered, self._mapped_bytes = hashed, ordered, 0
        self._visited: dict[int, Any] = {}

    def facts(self, value: Any, depth: int) -> dict[str, Any]:
        try:
            return self._facts(value, depth)
        except Exception as error:  # data that trains must not be refused because it cannot be hashed
            return {"not compared": type(error).__name__}

    def _facts(self, value: Any, depth: int) -> dict[str, Any]:
        if isinstance(value, str | bytes) and len(value) > LONG_TEXT:
            return {"text": f"{len(value)} long, {digest(value[:])}"}
        if isinstance(value, ARRAYS):
            return self._array(value, depth)
        if isinstance(value, range):
            return {"range": repr(value)}
        if isinstance(value, ATOMS) or depth > MAX_DEPTH:
            return {}
        if isinstance(value, set | frozenset):
            return self._rows(in_order(value))
        if isinstance(value, list | tuple | deque) and not _holds_columns(value):
            return self._rows(list(value)) if any(row is not None for row in value) else {}  # as an empty cache is
        if isinstance(value, dict | UserDict) and (len(value) > MOST_NAMES or {*map(type, value)} != {str}):
            keys = in_order(value)
            return {"keys": self._rows(keys), "values": self._rows([value[key] for key in keys], True)} if keys else {}
        if id(value) in self._visited:
            return {}
        self._visited[id(value)] = value
        if isinstance(value, DataLoader):
            return {"dataset": self.facts(value.dataset, depth + 1)} | _samplers_of(value)
        if is_a(value, "datasets", "Dataset"):
            return self._hugging_face(value)
        ordered = self._ordered  # nothing puts back the rows of a map-style dataset
        self._ordered |= isinstance(value, Dataset) and not isinstance(value, IterableDataset)
        found = {name: facts for name, part in _parts(value).items() if (facts := self.facts(part, depth + 1))}
        self._ordered = ordered
        return found if len(found) <= MOST_NAMES else _blocks("parts", list(found.values()), digest)

    def _hugging_face(self, dataset: Any) -> dict[str, Any]:
        """Its fingerprint also changes with a file's path and time, so a small one is compared by its values."""
        if dataset.data.nbytes > MOST_ARROW_BYTES:
            return {"fingerprint": dataset._fingerprint}
        columns = dataset.with_format("arrow")[:].to_pydict()
        return {name: self._rows(column, True) for name, column in columns.items()}

    def _rows(self, rows: list[Any], ordered: bool = False) -> dict[str, Any]:
        if not rows:
            return {}
        long = len(rows) > LONG_LIST
        probe = RowHasher(fingerprint).hash(rows[:: len(rows) // PROBED_ROWS]) if long else ""
        for earlier, its_probe, facts in self._hashed:
            if (len(earlier), its_probe) == (len(rows), probe) and all(map(is_, earlier, rows)):
                return facts
        hasher = RowHasher(lambda array: self._array_hasher(array)(array))
        blocks = _blocks("rows", rows if ordered or self._ordered else _sorted_if_distinct(rows), hasher.hash)
        facts = {"length": len(rows)} | blocks | hasher.files()
        self._hashed += [(rows, probe, facts)] * long
        return facts

    def _array(self, array: Any, depth: int) -> dict[str, Any]:
        if not array.ndim or getattr(array, "requires_grad", False) or getattr(array, "is_meta", False):
            return {}
        if isinstance(array, torch.Tensor) and array.layout != torch.strided:
            return self.facts(list(array.unbind()) if array.is_nested else sparse_parts(array), depth + 1)
        if isinstance(array, np.ndarray) and array.dtype.kind in "OUT":
            return self._rows(array.tolist())
        is_indices = array.ndim == 1 and "int64" in str(array.dtype) and not _is_mapped(array)
        if is_indices and not self._ordered:
            distinct = np.unique(array) if isinstance(array, np.ndarray) else array.unique()
            array = distinct if len(distinct) == len(array) else array
        shape = f"{str(array.dtype).removeprefix('torch.')}{list(array.shape)}"
        return {"shape": shape} | _blocks("rows", array, self._array_hasher(array))

    def _array_hasher(self, array: Any) -> Callable[[Any], str]:
        mapped = _is_mapped(array)
        self._mapped_bytes += array.nbytes * mapped
        sampled = array.nbytes > MOST_ARRAY_BYTES or (mapped and self._mapped_bytes > MOST_MAPPED_BYTES)
        step = max(1, CHUNK_BYTES * len(array) // max(1, array.nbytes))

        def hashed(block: Any) -> str:
            starts = range(0, len(block), step)
            chosen = starts[:: math.ceil(len(starts) / 4) or 1] if sampled else starts
            return fingerprint([block[start : start + step] for start in chosen], xxh3_64())[:12]

        return hashed


def _blocks(word: str, rows: Any, hashed: Callable[[Any], str]) -> dict[str, Any]:
    size = max(LEAST_ROWS, math.ceil(len(rows) / BLOCKS))
    starts = range(0, len(rows), size)
    return {
        f"{word} {first}-{min(first + size, len(rows)) - 1}": hashed(rows[first : first + size]) for first in starts
    }


def _sorted_if_distinct(rows: list[Any]) -> list[Any]:
    """Names and indices are often shuffled as they are made. Values that repeat are labels, whose order matters."""
    with suppress(TypeError, ValueError, RuntimeError):  # they have no order
        if isinstance(rows[0], str | int | np.integer | PurePath | tuple | list | dict):
            ordered = sorted(rows, key=repr if isinstance(rows[0], dict) else None)
            return ordered if all(one != other for one, other in pairwise(ordered)) else rows
    return rows


def _samplers_of(loader: Any) -> dict[str, Any]:
    """The indices and weights that its samplers hold. How indices are ordered and grouped may be chance."""
    found: dict[str, list[np.ndarray]] = {}
    holders = objects_in([loader.sampler, loader.batch_sampler], skip=loader.dataset)
    for holder in [SimpleNamespace(sampler=loader.sampler, batch_sampler=loader.batch_sampler), *holders]:
        for name, value in () if is_machinery(holder) or isinstance(holder, Dataset) else uncached(holder).items():
            with suppress(TypeError, ValueError, RuntimeError):  # it holds something else
                if (
                    value is not loader.dataset
                    and getattr(value, "ndim", None) != 0
                    and len(numbers := _numbers_in(value))
                ):
                    found.setdefault(name, []).append(np.sort(numbers) if numbers.dtype.kind in "iu" else numbers)
    ranks = distributed.get_world_size() if distributed.is_available() and distributed.is_initialized() else 1
    hashes = {name: fingerprint(numbers) for name, numbers in found.items()}
    return {"sampler" if ranks == 1 else f"sampler of {ranks} ranks": hashes}


def _numbers_in(value: Any) -> np.ndarray:
    if isinstance(value, dict | set):
        value = [value[key] for key in in_order(value)] if isinstance(value, dict) else list(value)
    if isinstance(value, list | tuple) and value and isinstance(value[0], (list, tuple, range, dict, set, *ARRAYS)):
        return np.concatenate([numbers for item in value if len(numbers := _numbers_in(item))])
    if isinstance(value, ARRAYS) and value.ndim <= 1:
        value = value.reshape(-1).numpy(force=True) if isinstance(value, torch.Tensor) else value.reshape(-1)
    elif not (isinstance(value, list | tuple | range) and value and isinstance(value[0], int | float | np.number)):
        value = ()
    numbers = np.asarray(value)
    return numbers if numbers.dtype.kind in "biuf" else np.empty(0)


def _holds_columns(items: Any) -> bool:
    """Whether a list holds datasets or the stages of a pipeline, or a tuple holds columns, and not rows."""
    if not items or isinstance(items[0], Dataset | DataLoader) or is_a(items[0], "datasets", "Dataset"):
        return True
    short = isinstance(items, tuple) and len(items) <= MOST_NAMES
    is_stage = callable(items[0]) and not hasattr(items[0], "__getitem__")
    return is_stage or (short and not all(isinstance(item, str | int | float) for item in items))


def _parts(value: Any) -> dict[str, Any]:
    if isinstance(value, list | tuple | deque):
        word = "column" if isinstance(value, tuple) else "part"
        return {f"{word} {index}": item for index, item in enumerate(value)}
    if isinstance(value, dict | UserDict):
        return dict(value)
    if is_a(value, "pandas", "NDFrame"):
        columns = value.items() if value.ndim == 2 else [("values", value)]
        return {str(name): column.to_numpy() for name, column in columns}
    if is_machinery(value):
        return {}
    held = {name: part for name, part in uncached(value).items() if not _is_memo(value, name, part)}
    readable = hasattr(type(value), "__getitem__") or hasattr(type(value), "__iter__")
    if readable or is_dataclass(value) or isinstance(value, SimpleNamespace):
        return held
    return {name: part for name, part in held.items() if isinstance(part, ARRAYS)}


def _is_memo(owner: Any, name: str, part: Any) -> bool:
    """Whether it is a dict, or a list with gaps, that fetching a sample fills."""
    fetch = getattr(getattr(type(owner), "__getitem__", None), "__code__", None)
    if fetch is None or not isinstance(part, dict | list):
        return False
    helpers = [getattr(getattr(type(owner), each, None), "__code__", fetch) for each in fetch.co_names]
    fills = any(name in filled(code) for code in {fetch, *helpers})
    return fills and (isinstance(part, dict) or any(item is None for item in part))


def _is_mapped(array: Any) -> bool:
    while isinstance(array, np.ndarray):
        array = array.base
    return isinstance(array, mmap.mmap)
