"""From whatever the user brings to a `Source`."""

import copy
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from itertools import repeat
from typing import Any

from torch.utils.data import DataLoader, Dataset, IterableDataset

from treadle._torch.loader import iterates_as
from treadle.data.arrays import Arrays, is_columns
from treadle.data.base import Reading, Source
from treadle.data.collate import Collate
from treadle.data.datasets import Indexed
from treadle.data.rng import derive
from treadle.data.streams import Stream
from treadle.errors import UsageError


def as_source(data: Any, *, collate: Collate | None = None, drop_last: bool = False) -> Source:
    if collate is not None and not callable(collate):
        raise UsageError(f"collate must be a function from a list of samples to a batch, not {collate!r}")
    source = _source_of(data)
    if collate is None and not drop_last:
        return source
    parts = _parts(source)
    if collate and not any(map(_has_samples, parts)):
        raise UsageError(f"collate is for a dataset, or a list or stream of samples. {_why_not(parts[0])}")
    if not collate and not any(isinstance(part, Arrays) or _is_dataset(part) for part in parts):
        raise UsageError(f"drop_last is for tensors, a dataset, or samples with collate. {_why_not(parts[0])}")
    return _batched(source, collate, drop_last)


def _parts(source: Source) -> list[Source]:
    return [part for each in source.sources for part in _parts(each)] if isinstance(source, Zip) else [source]


def _is_dataset(source: Source) -> bool:
    return isinstance(source, Indexed) and source.loader is None


def _has_samples(source: Source) -> bool:
    return _is_dataset(source) or (isinstance(source, Stream) and not isinstance(source.batches, DataLoader))


def _why_not(source: Source) -> str:
    if isinstance(source, Arrays):
        return "Tensors are sliced whole: put them in a TensorDataset"
    if isinstance(source, Indexed | Stream) and not _has_samples(source):
        return "A DataLoader forms its own batches: give it collate_fn or drop_last"
    return "This data comes in batches already"


def _batched(source: Source, collate: Collate | None, drop_last: bool) -> Source:
    """The same data under these keywords. The parts of a Zip that form their own batches stay as they are."""
    if isinstance(source, Zip):
        zipped = copy.copy(source)
        zipped.sources = [_batched(part, collate, drop_last) for part in source.sources]
        return zipped
    if isinstance(source, Arrays):
        return Arrays(source.data, drop_last)
    if isinstance(source, Indexed) and _is_dataset(source):
        return Indexed(source.dataset, None, collate, drop_last)
    if isinstance(source, Stream) and collate and _has_samples(source):
        kind = partial(Indexed, loader=None) if isinstance(source.batches, list | tuple | range) else Stream
        return kind(source.batches, collate=collate, drop_last=drop_last)
    return source


def _source_of(data: Any) -> Source:
    if isinstance(data, Source):
        return data
    if data is None:
        return Nothing()
    if isinstance(data, DataLoader):
        # A subclass with an iteration of its own does something that reading its parts would leave out.
        plain = iterates_as(data, DataLoader) and not isinstance(data.dataset, IterableDataset)
        return Indexed(data.dataset, data) if plain else Stream(data)
    items = data.values() if isinstance(data, Mapping) else data if isinstance(data, list | tuple) else ()
    if items and all(isinstance(item, DataLoader | Dataset) for item in items):
        raise UsageError(
            "these are several data sets: give treadle.Sets(a=..., b=...) to score each, "
            "or treadle.Zip(a, b) to read them side by side"
        )
    if is_columns(data):
        return Arrays(data)
    tables = items if isinstance(data, tuple | Mapping) else [data] if hasattr(data, "columns") else ()
    if tables and all(hasattr(table, "iloc") for table in tables):
        raise UsageError('a pandas table cannot be read by itself: give its numbers, as table.to_numpy("float32")')
    if not isinstance(data, str | bytes | Mapping):
        indexable = hasattr(data, "__getitem__") and hasattr(data, "__len__")
        if indexable and not isinstance(data, list | tuple | range | IterableDataset):
            return Indexed(data)
        if isinstance(data, Iterable):
            return Stream(data)
    hint = "a dataset needs __len__" if isinstance(data, Dataset) else "give tensors, a dataset, a loader or batches"
    raise UsageError(f"a {type(data).__name__} cannot be read as data: {hint}")


class Nothing(Source):
    """No data: one endless epoch of batches that are None. Scoring it is one call."""

    def count(self, reading: Reading) -> int | None:
        return None if reading.training else 1

    def read(self, reading: Reading, epoch: int, start: int) -> Iterator[tuple[Any, int]]:
        return repeat((None, 1)) if reading.training else iter([(None, 1)])


class Zip(Source):
    """Several sources side by side, each in its own order. An epoch ends with the shortest.

    A batch is a tuple of their batches, and counts for the samples of the first.
    """

    def __init__(self, *data: Any) -> None:
        if not data:
            raise UsageError("Zip needs at least one source")
        self.sources = [as_source(each) for each in data]
        self.caveat = next((source.caveat for source in self.sources if source.caveat), None)

    def count(self, reading: Reading) -> int | None:
        counts = [source.count(reading) for source in self.sources]
        self.exact = all(source.exact for source in self.sources)
        return None if None in counts else min(count or 0 for count in counts)

    def read(self, reading: Reading, epoch: int, start: int) -> Iterator[tuple[Any, int | None]]:
        readers = [
            source.read(replace(reading, seed=derive(reading.seed, "zip", index)), epoch, start)
            for index, source in enumerate(self.sources)
        ]
        return ((tuple(batch for batch, _ in items), items[0][1]) for items in zip(*readers, strict=False))

    def end_epoch(self) -> None:
        for source in self.sources:
            source.end_epoch()

    def describe(self) -> dict[str, Any]:
        return {str(index): source.describe() for index, source in enumerate(self.sources)}

    def state_dict(self) -> Any:
        return [source.state_dict() for source in self.sources]

    def load_state_dict(self, state: Any) -> None:
        for source, own in zip(self.sources, state, strict=True):
            source.load_state_dict(own)

    def close(self) -> None:
        for source in self.sources:
            source.close()
