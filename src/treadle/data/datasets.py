"""Map-style datasets, bare or inside a DataLoader."""

from collections.abc import Callable, Iterator
from itertools import count, islice
from typing import Any

import numpy as np
import torch
from torch.utils import data
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, Subset, TensorDataset, default_collate

from treadle._torch.loader import end_workers
from treadle.data.arrays import Arrays, batch_size_of, epoch_order
from treadle.data.base import Reading, Source
from treadle.data.batches import count_samples, fingerprint
from treadle.data.generators import generators_of
from treadle.data.rng import derive, reseed, seed_generator
from treadle.data.sampler_state import Memory
from treadle.data.worker_transport import Parcel
from treadle.errors import UsageError
from treadle.trees import tensors_in

SAMPLER_CHUNK = 256
WORKER_SETTINGS = ("timeout", "prefetch_factor", "multiprocessing_context", "persistent_workers")
DRAWING = (data.RandomSampler, data.SubsetRandomSampler, data.WeightedRandomSampler)
DRAWN_BY = ("indices", "weights", "num_samples", "_num_samples", "replacement")
TRUE_TO_LENGTH = (*DRAWING, data.SequentialSampler, DistributedSampler, list, range)
Order = tuple[tuple[int, ...], Any, int | None]  # a batch's position, its rows, and the samples that it counts for


class Fetcher(torch.utils.data.Dataset[Any]):
    """Loads one batch with the generators seeded from its position, so it is the same in any process."""

    def __init__(self, dataset: Any, loader: DataLoader[Any] | None) -> None:
        self.dataset = dataset
        self.collate: Callable[[Any], Any] = default_collate if loader is None else loader.collate_fn
        self.batched = loader is None or loader.batch_sampler is not None
        self.init = None if loader is None else loader.worker_init_fn
        self.generators = generators_of([dataset, self.collate])
        self.refresh()

    def refresh(self) -> None:
        """A TensorDataset is sliced whole. Its tensors, or a subset's indices, may be replaced between epochs."""
        self.rows = np.asarray(self.dataset.indices) if type(self.dataset) is Subset else None
        base = self.dataset if self.rows is None else self.dataset.dataset
        self.arrays = Arrays(tuple(base.tensors)) if type(base) is TensorDataset else None

    def seed(self, use: str, *position: int) -> None:
        reseed(use, *position)
        for path, generator in self.generators.items():
            seed_generator(generator, derive(position[0], *position[1:], use, path))

    def __getitem__(self, order: Order) -> tuple[Any, int | None]:
        position, rows, samples = order
        if self.arrays and self.batched and self.collate is default_collate:
            return list(self.arrays.take(rows if self.rows is None else self.rows[rows])), samples
        self.seed("load", *position)
        if not self.batched:
            return self.collate(self.dataset[rows]), samples
        many = getattr(self.dataset, "__getitems__", None)
        items = many(rows) if many else [self.dataset[row] for row in rows]
        if self.collate is default_collate or not samples:
            return self.collate(items), samples
        missing = sum(item is None for item in items) if isinstance(items, list) else 0
        batch = self.collate(items)
        return batch, _kept(batch, samples) or samples - missing

    def start_worker(self, worker: int) -> None:
        # Code in a worker expects to find the user's dataset here.
        object.__setattr__(torch.utils.data.get_worker_info(), "dataset", self.dataset)
        if self.init:
            self.init(worker)
        self.generators = generators_of([self.dataset, self.collate])  # a spawned worker has globals of its own


def _kept(batch: Any, asked: int) -> int | None:
    """The samples in a batch from which a collate function has plainly dropped some."""
    found = count_samples(batch)
    by_time = all(tensor.shape[1:2] == (asked,) for tensor in tensors_in(batch) if tensor.ndim)
    return found if found and found < asked and not by_time else None


class Orders:
    """A sampler whose orders can be replaced, so that persistent workers serve every epoch."""

    current: Iterator[Order]

    def __iter__(self) -> Iterator[Order]:
        return self.current


class Indexed(Source):
    def __init__(self, dataset: Any, loader: DataLoader[Any] | None = None) -> None:
        self.dataset, self.loader = dataset, loader
        self.sampler = None if loader is None else _sampler_of(loader)
        self.batch_size = None if loader is None else loader.batch_size
        # The length that a sampler of the user's own claims may be a guess.
        self._inner = self.sampler.sampler if type(self.sampler) is BatchSampler else None
        self.exact = loader is None or type(self._inner) in TRUE_TO_LENGTH
        if loader is None and not len(dataset):
            raise UsageError("the dataset has no samples")
        self._fetcher = Fetcher(dataset, loader)
        self._memory = Memory(self.sampler, skip=dataset)
        self._orders = Orders()
        self._pool: DataLoader[Any] | None = None
        self._loading: Any = None

    def count(self, reading: Reading) -> int | None:
        if self.sampler is None:
            return -(-len(self.dataset) // batch_size_of(reading))
        try:
            return len(self.sampler)
        except (TypeError, NotImplementedError):
            self.exact = False
            return None

    def read(self, reading: Reading, epoch: int, start: int) -> Iterator[tuple[Any, int | None]]:
        self._fetcher.refresh()
        self._memory.begin_epoch(reading, self._fetcher.generators.values())
        orders = self._order(reading, epoch, start)
        workers = (self.loader.num_workers if self.loader is not None else 0) or reading.workers
        return self._in_workers(orders, workers, reading) if workers else map(self._fetcher.__getitem__, orders)

    def end_epoch(self) -> None:
        self._memory.end_epoch()
        if self._pool is not None and not self._pool.persistent_workers:
            self._end_workers()

    def _order(self, reading: Reading, epoch: int, start: int) -> Iterator[Order]:
        for index, rows in enumerate(self._rows(reading, epoch, start), start):
            position = (reading.seed, epoch, index, reading.rank)
            if self._fetcher.batched:
                yield position, *reading.share(rows if hasattr(rows, "__len__") else list(rows), self.batch_size)
            elif reading.ranks == 1:
                yield position, rows, None
            else:
                raise UsageError("a DataLoader with batch_size=None cannot be split among ranks; give it a batch size")

    def _rows(self, reading: Reading, epoch: int, start: int) -> Iterator[Any]:
        if self.sampler is None:
            size, order = batch_size_of(reading), epoch_order(len(self.dataset), reading, epoch)
            return (order[first : first + size].tolist() for first in range(start * size, len(order), size))
        return islice(self._replay(self.sampler, reading, epoch, resumed=bool(start)), start, None)

    def _replay(self, sampler: Any, reading: Reading, epoch: int, resumed: bool) -> Iterator[Any]:
        """The sampler's batches, drawn in seeded chunks so that no step's own draws can reach them."""
        self._fetcher.seed("sampler", reading.seed, epoch)
        for part in (sampler, getattr(sampler, "sampler", None)):
            if hasattr(part, "set_epoch"):
                part.set_epoch(epoch)  # type: ignore[union-attr]
        # Some samplers yield one list again and again.
        batches = (rows.copy() if isinstance(rows, list) else rows for rows in sampler)
        for number in count():
            self._fetcher.seed("sampler", reading.seed, epoch, number)
            if not (chunk := list(islice(batches, SAMPLER_CHUNK))):
                return
            if not number:
                self._memory.compare_first(fingerprint(chunk[0]), resumed, reading)
            yield from chunk

    def _in_workers(self, orders: Iterator[Order], workers: int, reading: Reading) -> Iterator[Any]:
        if self._pool is None:
            theirs = self.loader is not None and self.loader.num_workers
            self._pool = DataLoader(
                self._fetcher,
                batch_size=None,
                sampler=self._orders,
                num_workers=workers,
                collate_fn=Parcel,
                worker_init_fn=self._fetcher.start_worker,
                pin_memory=reading.device.type == "cuda",
                generator=torch.Generator().manual_seed(reading.seed),
                **{name: getattr(self.loader, name) for name in WORKER_SETTINGS if theirs},
            )
        self._orders.current = orders
        self._loading = iter(self._pool)
        while (loaded := next(self._loading, None)) is not None:  # iter() on it again would start it over
            yield loaded

    def describe(self) -> dict[str, Any]:
        facts: dict[str, Any] = {"length": len(self.dataset)} if hasattr(self.dataset, "__len__") else {}
        if self._fetcher.arrays:
            facts["sample"] = self._fetcher.arrays.describe()["sample"]
        if self._fetcher.rows is not None:
            facts["subset"] = fingerprint(self._fetcher.rows)
        if self.loader is not None:
            sampler = type(getattr(self.sampler, "sampler", self.sampler)).__name__
            size = getattr(self.sampler, "batch_size", None)
            facts |= {"batch_size": size, "drop_last": self.loader.drop_last, "sampler": sampler}
        # What a sampler of the user's own holds may differ by chance, as a seed or a time does. It is not refused.
        for name, value in vars(self._inner).items() if type(self._inner) in DRAWING else ():
            if name in DRAWN_BY:
                plain = repr(value) if type(value) in (bool, range) else None
                facts[f"sampler.{name.lstrip('_')}"] = (self._memory.given.get(f"sampler.{name}") or [plain])[0]
        return facts

    def state_dict(self) -> Any:
        return self._memory.state_dict()

    def load_state_dict(self, state: Any) -> None:
        self._memory.load_state_dict(state)

    def close(self) -> None:
        self._end_workers()
        self._memory.close()

    def _end_workers(self) -> None:
        end_workers(self._loading)
        self._loading = self._pool = None


def _sampler_of(loader: DataLoader[Any]) -> Any:
    sampler = loader.sampler
    if type(sampler) is DistributedSampler and loader.batch_size:
        # It pads by repeating samples, and the engine splits each batch itself.
        whole: Any = DistributedSampler(sampler.dataset, 1, 0, shuffle=sampler.shuffle, seed=sampler.seed)
        return BatchSampler(whole, loader.batch_size, loader.drop_last)
    return sampler if loader.batch_sampler is None else loader.batch_sampler
