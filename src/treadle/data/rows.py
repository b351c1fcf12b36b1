"""Hashes of lists of rows. Rows are turned into columns, so that Python does little work for each one."""

import gzip
import marshal
import os
import re
import sys
import tarfile
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from datetime import date
from enum import Enum
from itertools import chain, islice
from operator import attrgetter, methodcaller
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset
from xxhash import xxh3_64

from treadle.data.batches import ARRAYS, NOT_DATA, attributes_of, fingerprint
from treadle.data.libraries import is_a

MOST_COLUMNS, MAX_DEPTH = 32, 24
SMALL_ARRAY_BYTES, FILE_BYTES, TAR_MEMBERS = 2048, 1 << 16, 8
CACHE = re.compile(r"cache|memo(?!ry)|state_dict", re.IGNORECASE)
ABSOLUTE = re.compile(r"(file://|[A-Za-z]:)?[/\\]")
Place = tuple[int, ...]  # of a column inside a row


class RowHasher:
    """For one list. Its files may move: the folder that a column's paths share is left out, and a few are read."""

    def __init__(self, hash_array: Callable[[Any], str]) -> None:
        self._hash_array = hash_array
        self._objects: dict[int, tuple[int, Any]] = {}
        self._folders: dict[Place, dict[str, int]] = {}
        self._files: list[str] = []

    def hash(self, items: list[Any], place: Place = (), outer: tuple[set[int], ...] = ()) -> str:
        """`outer` has the ids of the containers around these, which ends a cycle."""
        kinds = set(map(type, items))
        if kinds <= {int, float, bool, bytes, type(None)}:
            return digest(items)
        if len(kinds) > 1:
            numbers = {kind: number for number, kind in enumerate(dict.fromkeys(map(type, items)))}
            apart = [self.hash([item for item in items if type(item) is kind], place, outer) for kind in numbers]
            return digest([[numbers[type(item)] for item in items], apart])
        first = items[0]
        if isinstance(first, np.generic):
            return self.hash(np.array(items).tolist() if first.dtype.kind != "f" else [*map(float, items)], place)
        if isinstance(first, str | os.PathLike | Enum | date | range | complex | int | float | bytearray):
            return self._texts(list(map(str, items)), place)
        if isinstance(first, ARRAYS):
            return self._arrays(items, place, outer)
        if len(place) > MAX_DEPTH:
            return ""
        if isinstance(first, list | tuple | deque | set | frozenset | Mapping):
            return self._containers(items, place, outer)
        if is_a(first, "PIL", "Image"):
            return self.hash([getattr(image, "filename", None) or digest(image.tobytes()) for image in items], place)
        return type(first).__name__ if is_machinery(first) else self._attributes(items, place, outer)

    def _containers(self, items: list[Any], place: Place, outer: tuple[set[int], ...]) -> str:
        own, keys = set(map(id, items)), ""
        if again := set().union(*(own & ids for ids in outer)):
            items = [item for item in items if id(item) not in again]
        outer = (*outer, own)
        if items and isinstance(items[0], Mapping):
            keys = self._fields(items, (*place, -1), outer)
            items = list(map(methodcaller("values"), items))
        elif items and isinstance(items[0], set | frozenset):
            items = list(map(in_order, items))
        return digest([keys, self._fields(items, place, outer)])

    def _fields(self, rows: list[Any], place: Place, outer: tuple[set[int], ...]) -> str:
        lengths, flat = list(map(len, rows)), list(chain.from_iterable(rows))
        width = lengths[0] if len(set(lengths)) == 1 and lengths[0] <= MOST_COLUMNS else 1
        return digest([lengths, [self.hash(flat[index::width], (*place, index), outer) for index in range(width)]])

    def _attributes(self, objects: list[Any], place: Place, outer: tuple[set[int], ...]) -> str:
        """An object that many rows share is entered once."""
        seen = self._objects
        new = {id(each): each for each in objects if id(each) not in seen}
        seen.update(zip(new, enumerate(new.values(), len(seen)), strict=True))
        slots = hasattr(objects[0], "__slots__") or not hasattr(objects[0], "__dict__")
        held = list(map(attributes_of if slots else vars, new.values()))
        if any(map(CACHE.search, set(chain.from_iterable(held)))):
            held = list(map(uncached, new.values()))
        return digest([[seen[id(each)][0] for each in objects], self.hash(held, place, outer)])

    def _arrays(self, arrays: list[Any], place: Place, outer: tuple[set[int], ...]) -> str:
        first, dtypes = arrays[0], set(map(attrgetter("dtype"), arrays))
        if any(getattr(dtype, "kind", "f") in "OUT" for dtype in dtypes):
            return self.hash([array.tolist() for array in arrays], (*place, 0), outer)
        with suppress(RuntimeError, ValueError):  # they are sparse, or on several devices
            if len(dtypes) == 1 and sum(map(attrgetter("nbytes"), arrays)) <= SMALL_ARRAY_BYTES * len(arrays):
                shapes = list(map(tuple, map(attrgetter("shape"), arrays)))
                library: Any = np if isinstance(first, np.ndarray) else torch
                if {*shapes} == {()}:
                    joined = library.stack(arrays)
                else:
                    fit = len({shape[1:] for shape in {*shapes}}) == 1
                    joined = library.concatenate(arrays if fit else [array.reshape(-1) for array in arrays])
                if not getattr(joined, "requires_grad", False):
                    return digest([shapes, self._hash_array(joined)])
        fixed = [array for array in arrays if not getattr(array, "requires_grad", False)]
        dense = [array.ndim and getattr(array, "layout", torch.strided) == torch.strided for array in fixed]
        return digest([(self._hash_array if d else fingerprint)(array) for array, d in zip(fixed, dense, strict=True)])

    def _texts(self, texts: list[str], place: Place) -> str:
        first = next(filter(None, texts), "")
        if not (ABSOLUTE.match(first) or os.path.isdir(os.path.dirname(first))):
            return digest(texts)
        self._files += dict.fromkeys([first, texts[-1]])
        folders, numbers, names = self._folders.setdefault(place, {}), [], []
        for text in texts:
            folder, _, name = text.replace("\\", "/").rpartition("/")
            numbers.append(folders.setdefault(folder, len(folders)))
            names.append(name)
        return digest([numbers, names])

    def files(self) -> dict[str, str]:
        """What the paths in the rows that were hashed lead to."""
        below_root = []
        for folders in self._folders.values():
            parts = [folder.split("/") for folder in folders if folder]
            root = len(os.path.commonprefix(parts))  # noqa: RUF071 (of lists)
            below_root.append([each[root:] for each in parts])
        found = {"folders": digest(below_root)} if below_root else {}
        for number, path in enumerate(self._files):
            with suppress(OSError, EOFError, tarfile.TarError):
                if os.path.isfile(path := path.removeprefix("file://")):
                    found[f"sampled file {number}"] = _hash_file(path)
        return found


def _hash_file(path: str) -> str:
    """By its beginning, without the times that archives note."""
    if path.endswith((".tar", ".tar.gz", ".tgz")):
        with tarfile.open(path) as archive:
            members = (archive.extractfile(member) for member in islice(archive, TAR_MEMBERS) if member.isfile())
            return digest([member.read(FILE_BYTES) for member in members if member])
    with (gzip.open if path.endswith(".gz") else open)(path, "rb") as file:
        return digest([os.path.getsize(path), file.read(FILE_BYTES)])


def digest(plain: Any) -> str:
    return xxh3_64(marshal.dumps(plain, 2)).hexdigest()[:12]  # later versions depend on reference counts


def in_order(items: Iterable[Any]) -> list[Any]:
    """Sorted alike in every process."""
    return sorted(items, key=lambda item: RowHasher(fingerprint).hash([item]) if " at 0x" in repr(item) else repr(item))


def uncached(value: Any) -> dict[str, Any]:
    return {name: part for name, part in attributes_of(value).items() if not CACHE.search(name)}


def is_machinery(value: Any) -> bool:
    package = type(value).__module__.partition(".")[0]
    standard = package != "__main__" and package in sys.stdlib_module_names
    return (standard or isinstance(value, NOT_DATA)) and not isinstance(value, Dataset | SimpleNamespace)
