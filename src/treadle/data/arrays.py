"""Tensors and arrays, sliced a batch at a time."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from treadle.data.base import Reading, Source
from treadle.data.batches import fingerprint
from treadle.data.rng import derive
from treadle.errors import UsageError
from treadle.trees import on_tensors

BLOCK_BYTES = 1 << 20
BLOCK_BATCHES = 64
SCORING_BATCH_SIZE = 256
SAMPLED_ROWS = 64


def batch_size_of(reading: Reading) -> int:
    if reading.batch_size is None and reading.training:
        raise UsageError("batch_size is needed to cut this data into batches")
    return reading.batch_size or SCORING_BATCH_SIZE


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
    return [leaf for field in (data.values() if isinstance(data, Mapping) else data) for leaf in _leaves(field)]


def _rows_in(field: Any) -> int | None:
    """The length of a field that is no array, if it has rows at all."""
    if isinstance(field, str | bytes | Mapping) or not hasattr(field, "__getitem__"):
        return None
    if hasattr(field, "shape"):
        return field.shape[0] if len(field.shape) else None
    return len(field) if isinstance(field, Sequence | torch.utils.data.Dataset) and hasattr(field, "__len__") else None


def _split(block: torch.Tensor, size: int) -> Sequence[torch.Tensor]:
    """As `block.split(size)`, in two thirds of the time."""
    if block.shape[0] <= size:
        return [block]
    whole, rest = divmod(block.shape[0], size)
    return block.split_with_sizes([size] * whole + [rest] * bool(rest))


class Arrays(Source):
    def __init__(self, data: Any) -> None:
        self.data = data
        columns = [leaf for leaf in _leaves(data) if _is_array(leaf)]
        lengths = [len(column) for column in columns]
        if len(set(lengths)) != 1:
            raise UsageError(f"the data's tensors must have one length, but theirs are {lengths}")
        self.length = lengths[0]
        if not self.length:
            raise UsageError("the data has no samples")
        tensors = [column for column in columns if isinstance(column, torch.Tensor)]
        for layout in {tensor.layout for tensor in tensors} - {torch.strided, torch.sparse_coo}:
            raise UsageError(f"torch cannot take rows of a {layout} tensor: use to_sparse_coo()")
        self._bytes = sum(math.prod(column.shape) * column.itemsize for column in columns)
        self._learned = any(tensor.requires_grad for tensor in tensors)
        self._editable = [tensor for tensor in tensors if not tensor.is_inference()]
        self._resident: Any = None
        self._placed_at = 0

    def count(self, reading: Reading) -> int:
        return -(-self.length // batch_size_of(reading))

    def read(self, reading: Reading, epoch: int, start: int) -> Iterator[tuple[Any, int]]:
        size = batch_size_of(reading)
        order = torch.from_numpy(epoch_order(self.length, reading, epoch))
        if reading.ranks > 1:
            for first in range(start * size, self.length, size):
                rows, samples = reading.share(order[first : first + size])
                yield self._cut(self._placed(reading.device), rows, len(rows))[0], samples
            return
        # Small batches are gathered many at a time. Blocks count from the epoch's start, wherever reading starts,
        # because a batch's alignment in memory can change the last bit of a product.
        batches = max(1, min(BLOCK_BATCHES, BLOCK_BYTES * self.length // max(1, self._bytes * size)))
        batches = 1 if self._learned else batches  # each backward pass needs a graph of its own
        position, end, last = start, self.count(reading), (self.length - 1) % size + 1
        while position < end:
            skip, edits = position % batches, self._edits()
            first = (position - skip) * size
            for batch in self._cut(self._placed(reading.device), order[first : first + batches * size], size)[skip:]:
                position += 1
                yield batch, size if position < end else last
                if self._edits() != edits:
                    break

    def _edits(self) -> int:
        """This grows whenever a tensor is changed in place. Torch has no public name for it."""
        edits = 0
        for tensor in self._editable:
            edits += tensor._version
        return edits

    def take(self, rows: Any) -> Any:
        rows = np.asarray(rows, dtype=np.int64)
        return self._cut(self.data, torch.from_numpy(np.where(rows < 0, rows + self.length, rows)), len(rows))[0]

    def describe(self) -> dict[str, Any]:
        rows = np.linspace(0, self.length - 1, min(SAMPLED_ROWS, self.length)).astype(np.int64)
        fixed = on_tensors(lambda tensor: None if tensor.requires_grad else tensor, self.take(rows))
        return {"length": self.length, "sample": fingerprint(fixed)}

    def _cut(self, data: Any, rows: torch.Tensor, size: int) -> Sequence[Any]:
        """Copies of the rows, as batches of `size` in the data's own structure."""
        if isinstance(data, torch.Tensor) and data.ndim:
            rows = rows.to(data.device, non_blocking=True)
            if data.is_sparse or data.requires_grad:
                return [data.index_select(0, part) for part in rows.split(size)]
            return _split(data.index_select(0, rows), size)
        if isinstance(data, Mapping) and data:
            batches = zip(*(self._cut(field, rows, size) for field in data.values()), strict=True)
            return [dict(zip(data, batch, strict=True)) for batch in batches]
        if isinstance(data, tuple) and data and (len(data) != self.length or is_columns(data[:SAMPLED_ROWS])):
            batches = zip(*(self._cut(field, rows, size) for field in data), strict=True)
            return [type(data)(*batch) for batch in batches] if hasattr(data, "_fields") else list(batches)
        if _is_array(data) and data.dtype.kind in "biufc":
            native = data[rows.numpy()].astype(data.dtype.newbyteorder("="), order="C", subok=False, copy=False)
            return _split(torch.from_numpy(native), size)
        if (length := _rows_in(data)) == self.length:
            if hasattr(data, "shape") and not _is_array(data):  # a table, or a sparse matrix
                return [getattr(data, "iloc", data)[part.numpy()] for part in rows.split(size)]
            return [[data[row] for row in part.tolist()] for part in rows.split(size)]
        if length and self.length / 2 < length < self.length * 2:
            raise UsageError(
                f"a {type(data).__name__} in the data has {length} rows, but its tensors have {self.length}. "
                "If it is the same for every batch, keep it out of the data"
            )
        return [data] * -(-len(rows) // size)

    def _placed(self, device: torch.device) -> Any:
        """Data that fits a GPU with plenty to spare is moved there once, and read there until it is edited."""
        if self._resident is None:
            fits = device.type == "cuda" and not self._learned and self._bytes < torch.cuda.mem_get_info(device)[0] // 8
            self._resident = on_tensors(lambda tensor: tensor.to(device), self.data) if fits else self.data
            self._placed_at = self._edits()
        elif self._edits() != self._placed_at:
            self._resident = self.data
        return self._resident
