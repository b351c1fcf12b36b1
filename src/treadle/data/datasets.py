"""Map-style datasets, bare or inside a DataLoader."""

from collections.abc import Iterator
from itertools import count, islice
from typing import Any

import numpy as np
import torch
from torch.utils import data
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, Subset, TensorDataset, default_collate

from treadle._torch.loader import SAMPLER_SETTINGS, end_workers, set_worker_dataset
from treadle.data.arrays import Arrays, batch_size_of, count_batches, epoch_order
from treadle.data.base import Reading
from treadle.data.batches import fingerprint, length_of
from treadle.data.collate import Collate, collate_counted, describe_collate
from treadle.data.contents import Described, contents
from treadle.data.epochs import Calls, Epochs, given_before, set_epoch
from treadle.data.generators import epoch_parts, generators_of
from treadle.data.rng import derive, reseed, seed_generator
from treadle.data.sampler_state import SamplerState
from treadle.data.worker_transport import Parcel
from treadle.errors import UsageError

SAMPLER_CHUNK = 256
WORKER_SETTINGS = ("timeout", "prefetch_factor", "multiprocessing_context", "persistent_workers")
RANDOM_SAMPLERS = (data.RandomSampler, data.SubsetRandomSampler, data.WeightedRandomSampler)
TRUE_TO_LENGTH = (*RANDOM_SAMPLERS, data.SequentialSampler, DistributedSampler, list, range)
Order = tuple[tuple[int, ...], Calls, Any, int | None]
"""A batch's seed, epoch, index and rank; the program's calls of `set_epoch`; its rows; the samples it counts for."""


class Fetcher(torch.utils.data.Dataset[Any]):
    """Loads one batch with the generators seeded from its position, so it is the same in any process."""

    def __init__(self, dataset: Any, loader: DataLoader[Any] | None, collate: Collate | None) -> None:
        self.dataset = dataset
        self.collate: Collate = (collate or default_collate) if loader is None else loader.collate_fn
        self.epoch: int | None = None  # as the dataset was told it
        self.batched = loader is None or loader.batch_sampler is not None
        self.init = None if loader is None else loader.worker_init_fn
        self.generators = generators_of([dataset, self.collate])
        self.refresh()

    def set_epoch(self, seed: int, epoch: int, calls: Calls) -> None:
        self.epoch = epoch
        self.seed("epoch", seed, epoch)
        set_epoch(epoch_parts([self.dataset, self.collate]), epoch, calls)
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
        position, calls, rows, samples = order
        if self.epoch not in (None, position[1]):  # in a persistent worker
            self.set_epoch(position[0], position[1], calls)
        if self.arrays and self.batched and self.collate is default_collate:
            return list(self.arrays.take(rows if self.rows is None else self.rows[rows])), samples
        self.seed("load", *position)
        if not self.batched:
            return self.collate(self.dataset[rows]), samples
        many = getattr(self.dataset, "__getitems__", None)
        items = many(rows) if many else [self.dataset[row] for row in rows]
        batch, kept, _ = collate_counted(self.collate, items, len(rows))
        return batch, samples and kept

    def start_worker(self, worker: int) -> None:
        set_worker_dataset(self.dataset)  # code in a worker expects to find the user's there
        if self.init:
            self.init(worker)
        self.generators = generators_of([self.dataset, self.collate])  # a spawned worker has globals of its own


class Orders:
    """A sampler whose orders can be replaced, so that persistent workers serve every epoch."""

    current: Iterator[Order]

    def __iter__(self) -> Iterator[Order]:
        return self.current


class Indexed(Described):
    def __init__(
        self,
        dataset: Any,
        loader: DataLoader[Any] | None = None,
        collate: Collate | None = None,
        drop_last: bool = False,
    ) -> None:
        self.dataset, self.loader, self._drop_last = dataset, loader, drop_last
        self.collate = collate if loader is None else loader.collate_fn
        self.sampler = None if loader is None else _sampler_of(loader)
        self.batch_size = None if loader is None else loader.batch_size
        # The length that a sampler of the user's own claims may be a guess.
        self._inner = self.sampler.sampler if type(self.sampler) is BatchSampler else None
        self.exact = loader is None or type(self._inner) in TRUE_TO_LENGTH
        if loader is None and not len(dataset):
            raise UsageError("the dataset has no samples")
        self._fetcher = Fetcher(dataset, loader, collate)
        self._sampler_state = SamplerState(self.sampler, skip=dataset)
        self._sharded = False  # whether each rank's sampler gives rows of its own
        self._orders, self._epochs = Orders(), Epochs()
        self._pool: DataLoader[Any] | None = None
        self._loading: Any = None

    def count(self, reading: Reading) -> int | None:
        if self.sampler is None:
            return count_batches(len(self.dataset), reading, self._drop_last)
        length = length_of(self.sampler)
        self.exact &= length is not None
        return length

    def read(self, reading: Reading, epoch: int, start: int) -> Iterator[tuple[Any, int | None]]:
        self._sampler_state.begin_epoch(reading, self._fetcher.generators.values())
        calls: Calls = {}
        if reading.training:  # validation may share the training's dataset, so it must not set its epoch
            parts = epoch_parts([self.dataset, self.collate])
            self._epochs.begin(parts | self._sampler_parts(reading), epoch, bool(start), reading.say)
            calls = {**({} if epoch else given_before(parts, reading.say)), **self._epochs.calls}
            self._fetcher.set_epoch(reading.seed, epoch, calls)
        else:
            self._fetcher.refresh()
        orders = self._order(reading, epoch, start, calls)
        workers = (self.loader.num_workers if self.loader is not None else 0) or reading.workers
        return self._in_workers(orders, workers, reading) if workers else map(self._fetcher.__getitem__, orders)

    def end_epoch(self) -> None:
        self._sampler_state.end_epoch()
        if self._pool is not None and not self._pool.persistent_workers:
            self._end_workers()

    def _sampler_parts(self, reading: Reading) -> dict[str, Any]:
        parts = {f"sampler{path}": part for path, part in epoch_parts(self.sampler, skip=self.dataset).items()}
        if not reading.training:
            return {path: parts[path] for path in ("sampler", "sampler.sampler") if path in parts}
        return {"loader": self.loader} | parts if hasattr(type(self.loader), "set_epoch") else parts

    def _order(self, reading: Reading, epoch: int, start: int, calls: Calls) -> Iterator[Order]:
        for index, rows in enumerate(self._rows(reading, epoch, start), start):
            position = (reading.seed, epoch, index, reading.rank)
            if self._fetcher.batched or isinstance(rows, list):
                rows = rows if hasattr(rows, "__len__") else list(rows)
                yield position, calls, *((rows, len(rows)) if self._sharded else reading.share(rows, self.batch_size))
            elif reading.ranks == 1 or self._sharded:
                yield position, calls, rows, None
            else:
                raise UsageError("a DataLoader with batch_size=None cannot be split among ranks; give it a batch size")

    def _rows(self, reading: Reading, epoch: int, start: int) -> Iterator[Any]:
        if self.sampler is None:
            size, order = batch_size_of(reading), epoch_order(len(self.dataset), reading, epoch)
            end = count_batches(len(order), reading, self._drop_last) * size
            return (order[first : first + size].tolist() for first in range(start * size, end, size))
        return islice(self._replay(self.sampler, reading, epoch, resumed=bool(start)), start, None)

    def _replay(self, sampler: Any, reading: Reading, epoch: int, resumed: bool) -> Iterator[Any]:
        """The sampler's batches, drawn in seeded chunks so that no step's own draws can reach them."""
        self._fetcher.seed("sampler", reading.seed, epoch)
        set_epoch(self._sampler_parts(reading), epoch, self._epochs.at_start)
        # Some samplers yield one list again and again.
        batches = (rows.copy() if isinstance(rows, list) else rows for rows in sampler)
        for number in count():
            self._fetcher.seed("sampler", reading.seed, epoch, number)
            chunk = list(islice(batches, SAMPLER_CHUNK))
            if not number:
                self._sampler_state.compare_first(chunk[:1], resumed, reading)
                self._compare_ranks(chunk, reading)
            if not chunk:
                return
            yield from chunk

    def _compare_ranks(self, chunk: list[Any], reading: Reading) -> None:
        """To split batches that are split already would leave samples out."""
        sharded = reading.ranks > 1 and len(set(reading.gather(fingerprint(chunk)))) > 1
        if sharded and reading.training and not self._sharded:
            reading.say("Note: the sampler gives each rank other rows, so each rank takes its own batches whole.")
        self._sharded = sharded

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
                pin_memory=reading.device.type not in ("cpu", "mps"),
                generator=torch.Generator().manual_seed(reading.seed),
                **{name: getattr(self.loader, name) for name in WORKER_SETTINGS if theirs},
            )
        self._orders.current = orders
        self._loading = iter(self._pool)
        while (loaded := next(self._loading, None)) is not None:  # iter() on it again would start it over
            yield loaded

    def facts(self) -> dict[str, Any]:
        facts: dict[str, Any] = {"length": len(self.dataset)} if hasattr(self.dataset, "__len__") else {}
        if self._fetcher.arrays:
            facts["sample"] = self._fetcher.arrays.sample()
        if self._fetcher.rows is not None:
            facts["subset"] = fingerprint(self._fetcher.rows)
        facts["contents"] = contents(self.dataset if self.loader is None else self.loader, self.hashed)
        if self.loader is None:
            facts |= {"collate": describe_collate(self.collate), "drop_last": self._drop_last or None}
        else:
            facts["contents"]["collate"] = describe_collate(self.collate)
            sampler = type(getattr(self.sampler, "sampler", self.sampler)).__name__
            size = getattr(self.sampler, "batch_size", None)
            facts |= {"batch_size": size, "drop_last": self.loader.drop_last, "sampler": sampler}
        for name, value in vars(self._inner).items() if type(self._inner) in RANDOM_SAMPLERS else ():
            if name in SAMPLER_SETTINGS:
                plain = repr(value) if type(value) in (bool, range) else None
                facts[f"sampler.{name.lstrip('_')}"] = (self._sampler_state.given.get(f"sampler.{name}") or [plain])[0]
        return {name: fact for name, fact in facts.items() if fact is not None}

    def state_dict(self) -> Any:
        return self._sampler_state.state_dict() | {"set_epoch": self._epochs.state_dict()}

    def load_state_dict(self, state: Any) -> None:
        self._sampler_state.load_state_dict(state)
        self._epochs.load_state_dict(state.get("set_epoch"))

    def close(self) -> None:
        self._end_workers()
        self._epochs.close()
        self._sampler_state.close()
        super().close()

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
