"""Long sequences, cut into overlapping segments for truncated backpropagation through time."""

from collections.abc import Iterator
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch

from treadle.data.base import Reading
from treadle.data.batches import fingerprint
from treadle.data.contents import Described, contents
from treadle.data.rng import derive
from treadle.errors import UsageError

WHOLE = int, np.integer
SAMPLED = 16
"""Examples, and elements of each, that stand for the data when a run is continued."""


class Segment(NamedTuple):
    data: Any
    """A tensor of shape (rows, length, ...), or a tuple of them if an example is a tuple."""
    mask: torch.Tensor
    """(rows, length): false where `data` is padding."""
    first: bool
    """Whether the rows begin new examples, so that carried state must be reset."""


class Segments(Described):
    """Batches in which each row continues the same row of the batch before, until `first` is set.

    `examples` is one example or a list of them. An example is an array with time as its first axis, or a tuple of
    such arrays. Arrays are only ever sliced, so they may be memory maps.

    Segments hold `length` elements, of which the first `overlap` repeat the segment before. The others are its
    targets, and are what a batch counts as its samples. With `pad`, rows run to the end of the longest example;
    without, they stop at the last whole segment of the shortest. With `rotate`, training reads each example from a
    random offset and round again to it, from as many offsets as fill a batch.

    Evaluation always pads and never rotates. It divides a lone example among the rows.
    `limit` caps the segments in an epoch, and `batch_size` replaces the run's.
    """

    def __init__(
        self,
        examples: Any,
        length: int,
        *,
        overlap: int = 1,
        pad: bool = False,
        rotate: bool = True,
        limit: int | None = None,
        batch_size: int | None = None,
    ) -> None:
        if not (isinstance(length, WHOLE) and isinstance(overlap, WHOLE) and 0 <= overlap < length):
            raise UsageError(f"Segments needs whole numbers with 0 <= overlap < length, not {overlap} and {length}")
        for name, value in (("limit", limit), ("batch_size", batch_size)):
            if value is not None and not (isinstance(value, WHOLE) and value >= 1):
                raise UsageError(f"the {name} of Segments must be a whole number from 1, not {value!r}")
        given = examples if isinstance(examples, list) else [examples]
        self.examples = _checked(given)
        self.length, self.overlap, self.stride = int(length), int(overlap), int(length - overlap)
        self.pad, self.rotate, self.limit, self.batch_size = pad, rotate, limit, batch_size
        self._tuples = isinstance(given[0], tuple)
        self._sizes = np.array([len(example[0]) for example in self.examples])
        if self._sizes.max() <= overlap:
            raise UsageError(
                f"the data has no targets: its longest example has {self._sizes.max()} elements, "
                f"and the first {overlap} are only context"
            )

    def count(self, reading: Reading) -> int | None:
        _, counts = self._plan(reading, 0)
        if reading.training and reading.shuffle and len(counts) > 1:
            alone = self._segments(self._sizes, reading)
            if alone.min() != alone.max():
                return None  # it depends on which examples meet in a batch
        return int(min(counts.sum(), self.limit or counts.sum()))

    def read(self, reading: Reading, epoch: int, start: int) -> Iterator[tuple[Segment, int]]:
        batches, counts = self._plan(reading, epoch)
        places = ((rows, index) for rows, count in zip(batches, counts, strict=True) for index in range(count))
        for rows, index in islice(places, start, self.limit):
            mine, counted = reading.share(rows)
            segment, targets = self._cut(mine, index)
            yield segment, targets if counted else 0

    def facts(self) -> dict[str, Any]:
        chosen = self.examples[:: -(-len(self.examples) // SAMPLED)]
        sample = [array[:: max(1, len(array) // SAMPLED)] for example in chosen for array in example]
        names = ("length", "overlap", "pad", "rotate", "limit", "batch_size")
        return {name: getattr(self, name) for name in names} | {
            "examples": len(self.examples),
            "elements": int(self._sizes.sum()),
            "sample": fingerprint(sample),
            "contents": contents(self.examples if len(self.examples) > 1 else self.examples[0], self.hashed),
        }

    def _plan(self, reading: Reading, epoch: int) -> tuple[np.ndarray, np.ndarray]:
        """An epoch's batches of rows, each row as (example, offset, size), and each batch's number of segments."""
        size = self.batch_size or reading.batch_size
        if size is None:
            raise UsageError("Segments needs a batch_size: the number of rows that are read side by side")
        rows = self._training_rows(reading, epoch, size) if reading.training else self._evaluation_rows(size)
        counts = self._segments(rows[:, 2], reading)
        join = np.maximum if self._pads(reading) else np.minimum
        counts = join.reduceat(counts, np.arange(0, len(rows), size))
        if not counts.any():
            raise UsageError(
                f"the data is shorter than a segment: every batch has an example of fewer than {self.length} elements "
                f"(the shortest has {self._sizes.min()}). Use a shorter length, or pad=True"
            )
        return np.pad(rows, ((0, -len(rows) % size), (0, 0))).reshape(-1, size, 3), counts

    def _training_rows(self, reading: Reading, epoch: int, size: int) -> np.ndarray:
        total = len(self.examples)
        if total < size and not self.rotate:
            raise UsageError(f"{total} examples cannot fill a batch of {size}: lower batch_size, or use rotate=True")
        random = np.random.default_rng(derive(reading.seed, "segments", epoch))
        copies = np.clip(self._sizes, 1, -(-size // total))
        example = np.repeat(np.arange(total), copies)
        sizes, offsets = self._sizes[example], np.zeros_like(example)
        if self.rotate:
            # Evenly spaced from a random one, so that even a part of an epoch reads all the data equally often.
            turn = np.arange(len(example)) * sizes // copies[example]
            offsets = (random.integers(np.maximum(self._sizes, 1))[example] + turn) % np.maximum(sizes, 1)
        rows = np.stack([example, offsets, sizes], axis=1)
        return random.permutation(rows) if reading.shuffle else rows

    def _evaluation_rows(self, size: int) -> np.ndarray:
        if len(self.examples) > 1:
            return np.array([(example, 0, elements) for example, elements in enumerate(self._sizes)])
        total = self._sizes[0]
        span = -(-(total - self.overlap) // (size * self.stride)) * self.stride
        offsets = range(0, total - self.overlap, span)
        return np.array([(0, offset, min(span + self.overlap, total - offset)) for offset in offsets])

    def _pads(self, reading: Reading) -> bool:
        return self.pad or not reading.training

    def _segments(self, sizes: np.ndarray, reading: Reading) -> np.ndarray:
        targets = np.maximum(sizes - self.overlap, 0)
        return -(-targets // self.stride) if self._pads(reading) else targets // self.stride

    def _cut(self, rows: np.ndarray, index: int) -> tuple[Segment, int]:
        start = index * self.stride
        filled = np.clip(rows[:, 2] - start, 0, self.length)
        blocks = [np.zeros((len(rows), self.length, *array.shape[1:]), array.dtype) for array in self.examples[0]]
        for row, ((example, offset, _), count) in enumerate(zip(rows.tolist(), filled.tolist(), strict=True)):
            for block, array in zip(blocks, self.examples[example] if count else (), strict=False):
                first = (offset + start) % len(array)
                head = array[first : first + count]
                block[row, : len(head)] = head
                if len(head) < count:
                    block[row, len(head) : count] = array[: count - len(head)]
        data = tuple(map(torch.from_numpy, blocks))
        mask = torch.from_numpy(np.arange(self.length) < filled[:, None])
        targets = int(np.maximum(filled - self.overlap, 0).sum())
        return Segment(data if self._tuples else data[0], mask, index == 0), targets


def _checked(given: list[Any]) -> list[tuple[np.ndarray, ...]]:
    if not given:
        raise UsageError("Segments was given no examples")
    examples: list[tuple[np.ndarray, ...]] = []
    for index, example in enumerate(given):
        arrays = tuple(_array(part, index) for part in (example if isinstance(example, tuple) else (example,)))
        if len({len(array) for array in arrays}) != 1:
            raise UsageError(f"the arrays of example {index} must share one length, not {[*map(len, arrays)]}")
        if examples and _form(arrays) != _form(examples[0]):
            raise UsageError(
                f"examples must agree in all but length: example 0 holds {_form(examples[0])} "
                f"and example {index} holds {_form(arrays)}"
            )
        examples.append(arrays)
    return examples


def _array(part: Any, index: int) -> np.ndarray:
    if isinstance(part, bytes):
        return np.frombuffer(part, np.uint8)
    array = part.numpy(force=True) if isinstance(part, torch.Tensor) else np.asarray(part)
    if not array.ndim or array.dtype.kind not in "biufc":
        raise UsageError(
            f"example {index} must be bytes, or an array of numbers with time as its first axis, "
            f"not a {type(part).__name__}. A list is read as several examples"
        )
    return array


def _form(arrays: tuple[np.ndarray, ...]) -> list[str]:
    return [f"{array.dtype}{list(array.shape[1:])}" for array in arrays]
