"""Hashes of the data that is in memory, by column and by block of rows, so that a change can be named.

No sample is fetched. What differs between honest reruns is left out: caches, scalars, and absolute paths' folders.
"""

import json
import math
import mmap
import re
import sys
from abc import abstractmethod
from collections import UserDict, deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import is_dataclass
from datetime import date
from enum import Enum
from os import PathLike
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset
from xxhash import xxh3_64

from treadle.data.base import Source
from treadle.data.batches import ARRAYS, ATOMS, NOT_DATA, attributes_of, fingerprint, sparse_parts
from treadle.data.libraries import is_a
from treadle.trees import walk

BLOCKS, LEAST_ROWS, MOST_NAMES, MAX_DEPTH = 16, 8, 32, 12
CHUNK_BYTES = 1 << 20
MOST_MAPPED_BYTES, MOST_ARRAY_BYTES = 2 << 30, 32 << 30
"""Beyond these, in all memory maps together or in one array, four chunks stand for each block."""
MOST_ARROW_BYTES = 4 << 20
LONG_TEXT = 1000
CACHE = re.compile(r"cache|memo(?!ry)|state_dict", re.IGNORECASE)
FOLDER = re.compile(
    r"""(?: (?<=^") | (?<=[\[\ ]") )  # at the start of a JSON string
    (?:file://|[A-Za-z]:)? (?:/|\\\\) (?: (?:[^"\\/]|\\u)*+ (?:/|\\\\) )++""",
    re.VERBOSE,
)

_before_edits: dict[str, dict[str, Any]] = {}
"""The facts that a run began with, by those that it left behind: a notebook brings the same objects again."""


class Described(Source):
    """A source whose description ignores what runs in this process have done to the data."""

    _described: dict[str, Any] | None = None

    @abstractmethod
    def facts(self) -> dict[str, Any]:
        """The description of the data as it is now."""

    def describe(self) -> dict[str, Any]:
        facts = self.facts()
        self._described = _before_edits.get(repr(facts), facts)
        return self._described

    def close(self) -> None:
        with suppress(Exception):  # the data may be closed by now, and an error here would hide the run's own
            if self._described is not None and (facts := self.facts()) != self._described:
                _before_edits[repr(facts)] = self._described
        self._described = None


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


def contents(data: Any, ordered: bool = True) -> dict[str, Any]:
    """Unless `ordered`, the order of a list does not count, since a resume puts it back."""
    return _Hasher(ordered).facts(data, 0)


class _Hasher:
    def __init__(self, ordered: bool) -> None:
        self._ordered, self._mapped_bytes, self._depth = ordered, 0, 0
        self._visited: dict[int, Any] = {}
        self._objects: dict[int, tuple[Any, str]] = {}
        self._json = json.JSONEncoder(default=self._plain, skipkeys=True).encode

    def facts(self, value: Any, depth: int) -> dict[str, Any]:
        try:
            return self._facts(value, depth)
        except Exception as error:  # data that trains must not be refused because it cannot be hashed
            return {"not compared": type(error).__name__}

    def _facts(self, value: Any, depth: int) -> dict[str, Any]:
        if isinstance(value, str | bytes) and len(value) > LONG_TEXT:
            return {"text": f"{len(value)} long, {_digest(value)}"}
        if isinstance(value, ARRAYS):
            return self._array(value, depth)
        if isinstance(value, range):
            return {"range": repr(value)}
        if isinstance(value, ATOMS) or depth > MAX_DEPTH:
            return {}
        if isinstance(value, set | frozenset):
            return self._rows(sorted(map(self._text, value)))
        if isinstance(value, list | tuple | deque) and not _holds_columns(value):
            return self._rows(list(value)) if any(row is not None for row in value) else {}  # as an empty cache is
        if isinstance(value, dict | UserDict) and (len(value) > MOST_NAMES or {*map(type, value)} != {str}):
            return self._rows(sorted(value.items(), key=lambda item: self._text(item[0])))
        if id(value) in self._visited:
            return {}
        self._visited[id(value)] = value
        if is_a(value, "datasets", "Dataset"):
            return self._hugging_face(value)
        found = {name: facts for name, part in _parts(value).items() if (facts := self.facts(part, depth + 1))}
        return found if len(found) <= MOST_NAMES else _blocks("parts", list(found.values()), self._hash)

    def _hugging_face(self, dataset: Any) -> dict[str, Any]:
        """Its fingerprint also changes with a file's path and time, so a small one is compared by its values."""
        if dataset.data.nbytes > MOST_ARROW_BYTES:
            return {"fingerprint": dataset._fingerprint}
        columns = dataset.with_format("arrow")[:].to_pydict()
        return {name: self._rows(column) for name, column in columns.items()}

    def _rows(self, rows: list[Any]) -> dict[str, Any]:
        if not rows:
            return {}
        if self._ordered:
            return {"length": len(rows)} | _blocks("rows", rows, self._hash)
        return {"length": len(rows), "rows in any order": self._hash(sorted(map(self._text, rows)))}

    def _array(self, array: Any, depth: int) -> dict[str, Any]:
        if not array.ndim or getattr(array, "requires_grad", False) or getattr(array, "is_meta", False):
            return {}
        if isinstance(array, torch.Tensor) and array.layout != torch.strided:
            return self.facts(list(array.unbind()) if array.is_nested else sparse_parts(array), depth + 1)
        if isinstance(array, np.ndarray) and array.dtype.kind in "OUT":
            return self._rows(array.tolist())
        is_indices = array.ndim == 1 and "int64" in str(array.dtype) and not _is_mapped(array)
        if is_indices and not self._ordered:
            array = np.sort(array) if isinstance(array, np.ndarray) else array.sort().values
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

    def _text(self, value: Any) -> str:
        return FOLDER.sub("", self._json(value))

    def _hash(self, value: Any) -> str:
        return _digest(self._text(value))

    def _plain(self, value: Any) -> Any:
        """What stands in a row's JSON for a value that JSON does not know."""
        if isinstance(value, np.generic) or (isinstance(value, np.ndarray) and value.dtype.kind in "OUT"):
            return str(value) if isinstance(value, np.generic) else value.tolist()
        if isinstance(value, ARRAYS):
            if getattr(value, "requires_grad", False):
                return None
            dense = value.ndim and getattr(value, "layout", torch.strided) == torch.strided
            return self._array_hasher(value)(value) if dense else fingerprint(value)
        if isinstance(value, bytes | bytearray):
            return _digest(bytes(value))
        if isinstance(value, PathLike | Enum | date | range | complex):
            return str(value)
        if isinstance(value, Mapping | set | frozenset):
            return list(value.items()) if isinstance(value, Mapping) else sorted(map(self._text, value))
        if is_a(value, "PIL", "Image"):
            return getattr(value, "filename", None) or _digest(value.tobytes())
        if id(value) not in self._objects:
            self._objects[id(value)] = value, type(value).__name__  # what a cycle finds
            if self._depth < MAX_DEPTH and not _is_machinery(value):
                self._depth += 1
                held = self.facts(value, 1) if isinstance(value, Dataset) else _uncached(value)
                self._objects[id(value)] = value, self._hash(held)
                self._depth -= 1
        return self._objects[id(value)][1]


def _blocks(word: str, rows: Any, hashed: Callable[[Any], str]) -> dict[str, Any]:
    size = max(LEAST_ROWS, math.ceil(len(rows) / BLOCKS))
    starts = range(0, len(rows), size)
    return {
        f"{word} {first}-{min(first + size, len(rows)) - 1}": hashed(rows[first : first + size]) for first in starts
    }


def _digest(text: str | bytes) -> str:
    return xxh3_64(text.encode(errors="replace") if isinstance(text, str) else text).hexdigest()[:12]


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
    if isinstance(value, DataLoader):
        return {"dataset": value.dataset}
    if is_a(value, "pandas", "NDFrame"):
        columns = value.items() if value.ndim == 2 else [("values", value)]
        return {str(name): column.to_numpy() for name, column in columns}
    if not isinstance(value, Dataset) and _is_machinery(value):
        return {}
    held = _uncached(value)
    readable = hasattr(type(value), "__getitem__") or hasattr(type(value), "__iter__")
    if readable or is_dataclass(value) or isinstance(value, SimpleNamespace):
        return held
    return {name: part for name, part in held.items() if isinstance(part, ARRAYS)}


def _uncached(value: Any) -> dict[str, Any]:
    return {name: part for name, part in attributes_of(value).items() if not CACHE.search(name)}


def _is_machinery(value: Any) -> bool:
    if isinstance(value, Dataset | SimpleNamespace):
        return False
    return isinstance(value, NOT_DATA) or type(value).__module__.partition(".")[0] in sys.stdlib_module_names - {
        "__main__"
    }


def _is_mapped(array: Any) -> bool:
    while isinstance(array, np.ndarray):
        array = array.base
    return isinstance(array, mmap.mmap)
