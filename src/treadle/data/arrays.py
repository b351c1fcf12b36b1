"""Tensors and arrays, sliced a batch at a time."""

import math
from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import torch

from treadle._torch.eager import GRAIN_SIZE
from treadle.data.base import Reading
from treadle.data.batches import fields_of, to_device
from treadle.data.contents import Described, contents, sample_of
from treadle.data.rng import derive
from treadle.errors import UsageError
from treadle.trees import on_tensors

SPLIT_AHEAD, BLOCK_BYTES = 256, 1 << 20
SCORING_BATCH_SIZE = 256
SAMPLED_ROWS = 64


def batch_size_of(reading: Reading) -> int:
    if reading.batch_size is None and reading.training:
        raise UsageError("batch_size is needed to cut this data into batches")
    return reading.batch_size or SCORING_BATCH_SIZE


def count_batches(length: int, reading: Reading, drop_last: bool) -> int:
    size = batch_size_of(reading)
    if drop_last and length < size:
        raise UsageError(f"drop_last leaves no batch: the data has {length} samples, and batch_size is {size}")
    return length // size if drop_last else -(-length // size)


def epoch_order(length: int, reading: Reading, epoch: int) -> np.ndarray:
    if not reading.shuffle:
        return np.arange(length)
    return np.random.default_rng(derive(reading.seed, "order", epoch)).permutation(length)


def is_columns(data: Any) -> bool:
    return any(map(_is_array, _leaves(data))) or (isinstance(data, tuple) and any(isinstance(f, Mapping) for f in data))


def _is_array(value: Any) -> bool:
    return isinstance(value, torch.Tensor | np.ndarray) and value.ndim > 0


def _leaves(data: Any) -> list[Any]:
    if not isinstance(data, tuple | Mapping):
        return [data]
    return [leaf for field in fields_of(data) for leaf in _leaves(field)]


def _rows_in(field: Any) -> int | None:
    """The length of a field that is no array, if it has rows at all."""
    if isinstance(field, str | bytes | Mapping) or not hasattr(field, "__getitem__"):
        return None
    if hasattr(field, "shape"):
        return field.shape[0] if len(field.shape) else None
    return len(field) if isinstance(field, Sequence | torch.utils.data.Dataset) and hasattr(field, "__len__") else None


def _on_one_thread(column: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    """Waking torch's threads would take longer than gathering, and on a busy machine longer than the steps."""
    taken = column.new_empty(len(rows), *column.shape[1:])
    most = max(1, GRAIN_SIZE * len(column) // max(1, column.numel()))
    for first in range(0, len(rows), most):
        torch.index_select(column, 0, rows[first : first + most], out=taken[first : first + most])
    return taken


class Arrays(Described):
    """Each batch is cut from the user's own columns, where they are, so it shows every edit made before it."""

    def __init__(self, data: Any, drop_last: bool = False) -> None:
        lazy = isinstance(data, Mapping) and not isinstance(data, MutableMapping)  # as an .npz file is
        self.data, self.drop_last = dict(data) if lazy else data, drop_last
        columns = [leaf for leaf in _leaves(self.data) if _is_array(leaf)]
        lengths = [len(column) for column in columns]
        if len(set(lengths)) != 1:
            raise UsageError(f"the data's tensors must have one length, but theirs are {lengths}")
        self.length = lengths[0]
        if not self.length:
            raise UsageError("the data has no samples")
        tensors = [column for column in columns if isinstance(column, torch.Tensor)]
        for layout in {tensor.layout for tensor in tensors} - {torch.strided, torch.sparse_coo}:
            raise UsageError(f"torch cannot take rows of a {layout} tensor: use to_sparse_coo()")
        self.row_bytes = sum(math.prod(column.shape[1:]) * column.itemsize for column in columns) or 1
        self._order: tuple[Any, Any] = None, None
        self._plain = type(data) is tuple and all(type(f) is torch.Tensor and f.ndim and f.is_cpu for f in data)

    def count(self, reading: Reading) -> int:
        return count_batches(self.length, reading, self.drop_last)

    def rows(self, reading: Reading, epoch: int, start: int, count: int) -> torch.Tensor:
        """Of `count` batches, from the one at `start`."""
        size, key = batch_size_of(reading), (reading.seed, reading.shuffle, epoch)
        if self._order[0] != key:
            self._order = key, epoch_order(self.length, reading, epoch)
        return torch.from_numpy(self._order[1][start * size : (start + count) * size])

    def block(self, reading: Reading, epoch: int, start: int, count: int) -> Any:
        """Those batches end to end."""
        return self._cut(self.data, self.rows(reading, epoch, start, count), one_thread=True)

    def only_numbers(self) -> bool:
        """Whether a batch is no more than rows of memory."""
        return all(
            (type(leaf) is torch.Tensor and leaf.ndim and leaf.is_cpu and not (leaf.is_sparse or leaf.requires_grad))
            or (isinstance(leaf, np.ndarray) and leaf.ndim and leaf.dtype.kind in "biufc")
            for leaf in _leaves(self.data)
        )

    def extents(self) -> list[tuple[int, int]]:
        """Each column's first address, and where it would end if it were contiguous."""
        columns = _leaves(self.data)
        starts = [each.data_ptr() if isinstance(each, torch.Tensor) else each.ctypes.data for each in columns]
        return [(start, start + each.nbytes) for start, each in zip(starts, columns, strict=True)]

    def read(self, reading: Reading, epoch: int, start: int) -> Iterator[tuple[Any, int]]:
        size = batch_size_of(reading)
        order = self.rows(reading, epoch, start, self.count(reading) - start)
        plain = self._plain and reading.ranks == 1
        # Scoring edits nothing, so its small batches are gathered many at a time.
        gathered = plain and not reading.training and min(SPLIT_AHEAD, BLOCK_BYTES // (size * self.row_bytes))
        ahead, lead = (gathered or SPLIT_AHEAD) * size, size * bool(start)  # after a skip, one batch may be all
        for first, last in pairwise([0, *range(lead or ahead, len(order), ahead), len(order)]):
            block = order[first:last]
            sizes = [min(size, left) for left in range(len(block), 0, -size)]
            if gathered and not any(column.is_sparse or column.requires_grad for column in self.data):
                columns = [column.index_select(0, block).split_with_sizes(sizes) for column in self.data]
                yield from zip(zip(*columns, strict=True), sizes, strict=True)
                continue
            for rows, samples in zip(block.split_with_sizes(sizes), sizes, strict=True):
                if plain:  # a small step feels each microsecond
                    yield tuple([column.index_select(0, rows) for column in self.data]), samples
                else:
                    rows, samples = reading.share(rows) if reading.ranks > 1 else (rows, samples)
                    yield self._cut(self.data, rows), samples

    def take(self, rows: Any) -> Any:
        rows = np.asarray(rows, dtype=np.int64)
        return self._cut(self.data, torch.from_numpy(np.where(rows < 0, rows + self.length, rows)))

    def sample(self) -> str:
        rows = np.linspace(0, self.length - 1, min(SAMPLED_ROWS, self.length)).astype(np.int64)
        return sample_of(on_tensors(lambda tensor: None if tensor.requires_grad else tensor, self.take(rows)))

    def facts(self) -> dict[str, Any]:
        facts = {"length": self.length, "sample": self.sample(), "contents": contents(self.data, self.hashed)}
        return facts | ({"drop_last": True} if self.drop_last else {})

    def _cut(self, data: Any, rows: torch.Tensor, one_thread: bool = False) -> Any:
        """Copies of the rows, in the data's own structure."""
        if isinstance(data, torch.Tensor) and data.ndim:
            if one_thread:
                return _on_one_thread(data, rows)
            return data.index_select(0, rows if data.is_cpu else to_device(rows, data.device))
        if _is_array(data) and data.dtype.kind in "biufc":
            native = data[rows.numpy()].astype(data.dtype.newbyteorder("="), order="C", subok=False, copy=False)
            return torch.from_numpy(native)
        if isinstance(data, tuple) and data and (len(data) != self.length or is_columns(data[:SAMPLED_ROWS])):
            fields = [self._cut(field, rows, one_thread) for field in data]
            return type(data)(*fields) if hasattr(data, "_fields") else tuple(fields)
        if isinstance(data, Mapping) and data:
            return {name: self._cut(field, rows, one_thread) for name, field in data.items()}
        if (length := _rows_in(data)) == self.length:
            if hasattr(data, "shape") and not _is_array(data):  # a table, or a sparse matrix
                return getattr(data, "iloc", data)[rows.numpy()]
            return [data[row] for row in rows.tolist()]
        if length and self.length / 2 < length < self.length * 2:
            raise UsageError(
                f"a {type(data).__name__} in the data has {length} rows, but its tensors have {self.length}. "
                "If it is the same for every batch, keep it out of the data"
            )
        return data
