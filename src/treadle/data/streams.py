"""Iterables. They resume by their own `state_dict` where that is exact, or else by replaying the epoch."""

import copy
from collections.abc import Iterable, Iterator
from itertools import count, islice
from typing import Any

from torch.utils.data import DataLoader, IterableDataset, default_collate
from xxhash import xxh3_64

from treadle._torch.loader import end_workers, forget_kept_workers, loader_with
from treadle.data import libraries
from treadle.data.arrays import batch_size_of, count_batches
from treadle.data.base import Reading
from treadle.data.batches import clone_batch, count_samples, fields_of, fingerprint, leaves, length_of, slice_batch
from treadle.data.collate import Collate, Counted, collate_counted, describe_collate
from treadle.data.contents import Described, contents, sample_of
from treadle.data.epochs import Epochs, set_epoch
from treadle.data.generators import epoch_parts, objects_in
from treadle.data.rng import derive, reseed
from treadle.data.sampler_state import SamplerState
from treadle.data.stream_workers import LoaderHooks
from treadle.data.workers import start_spared
from treadle.errors import UsageError

LONGEST_SAVED = 1_000_000
END = object()


class Stream(Described):
    """Its items are batches, or with `collate` samples."""

    exact = False

    def __init__(self, batches: Any, collate: Collate | None = None, drop_last: bool = False) -> None:
        self.batches, self._of_samples, self._drop_last = batches, collate is not None, drop_last
        self._loader = batches if isinstance(batches, DataLoader) else None
        self.collate: Any = collate or getattr(self._loader, "collate_fn", None)
        self._stock = libraries.is_stock_loader(batches)
        inside = [part for part in objects_in(batches, depth=1) if isinstance(part, DataLoader)]
        self._relayed = inside[0] if len(inside) == 1 or self._loader is not None else None
        self._stateful = libraries.has_state(batches) and libraries.state_is_whole(batches)
        listed = isinstance(batches, list | tuple)
        saves_itself = self._stateful and not self._stock
        self._at_epoch_start = SamplerState(None if listed or saves_itself else batches, longest=LONGEST_SAVED)
        self._may_reuse = not listed and (self._loader is None or not self._loader.num_workers)
        self._epochs = Epochs()
        self._checked = self._loader is not None
        self._first: str | None = None
        self._same_on_ranks: bool | None = None
        self._iterator: Any = None
        self._position: Any = None  # a saved state_dict, which must be loaded after set_epoch
        self._was_read = self._was_loaded = self._workers_drew = False
        self._seeds = libraries.drawn_seeds(batches)
        self._copies: list[tuple[Any, LoaderHooks]] = []
        self._worker_states: list[Any] | None = []  # by loader
        self.batch_size = getattr(self._loader, "batch_size", None)
        if isinstance(batches, Iterator) and not self._stateful:
            self.caveat = (
                "the data is a one-shot iterator, so this run cannot be resumed bit for bit "
                "unless a new iterator gives the same batches from the start"
            )

    def count(self, reading: Reading) -> int | None:
        length = length_of(self.batches)
        return count_batches(length, reading, self._drop_last) if length and self._of_samples else length

    def read(self, reading: Reading, epoch: int, start: int) -> Iterator[tuple[Any, int | None]]:
        seeks = self._position is not None
        self._iterator = items = self._open(reading, epoch, start)
        if self._of_samples:
            items = self._collated(batch_size_of(reading))
        for index in count(start if seeks else 0):
            # Ranks draw alike until their streams are known to differ.
            own = reading.rank if index and not self._same_on_ranks else 0
            reseed("stream", reading.seed, epoch, index, own)
            item = next(items, END)
            batch, samples, drew = item if type(item) is Counted else (item, None, False)
            self._workers_drew |= drew
            self._compare_ranks(batch, reading)
            if index < 2:
                self._inspect(batch, index, bool(start), reading)
            if batch is END:
                break
            if index >= start:
                samples = self._samples_in(batch, index) if samples is None else samples
                yield self._share(clone_batch(batch) if self._may_reuse else batch, samples, reading)

    def _open(self, reading: Reading, epoch: int, start: int) -> Iterator[Any]:
        self._stop()
        position, self._position, self._was_read, self._workers_drew = self._position, None, True, False
        if position is not None and not (start or self._stock):
            self.batches.load_state_dict(position)
        self._at_epoch_start.begin_epoch(reading)
        reseed("epoch", reading.seed, epoch)
        parts = epoch_parts([self.batches, self.collate])
        if reading.training:
            self._epochs.begin(parts, epoch, bool(start), reading.say)
            for inner in self._inner_loaders() if parts else ():
                if epoch_parts(inner.dataset):
                    forget_kept_workers(inner)  # they would not see set_epoch
        else:  # it may share other parts with the training's data
            own = self.batches if self._loader is None else self._loader.dataset
            parts = {path: part for path, part in parts.items() if part is own and isinstance(own, Iterable)}
        set_epoch(parts, epoch, self._epochs.at_start)
        stream = self._prepare(self.batches, not self._of_samples, reading, derive(reading.seed, "shuffle", epoch))
        if position is not None and (start or self._stock):
            stream.load_state_dict(position)
        self._was_loaded = position is not None
        reseed("stream", reading.seed, epoch)
        return start_spared(iter, stream) if self._stock else iter(stream)

    def _prepare(self, stream: Any, counts: bool, reading: Reading, seed: int) -> Any:
        """A copy of a loader or a pipeline that, if it `counts`, yields each batch with its number of samples."""

        def inner(part: Any, counts: bool) -> Any:
            return self._prepare(part, counts, reading, derive(seed))

        if libraries.is_a(stream, "webdataset", "DataPipeline"):
            return libraries.prepare_pipeline(stream, inner, counts, seed)
        if not libraries.is_stock_loader(stream):
            return stream
        loader = loader_with(
            stream, in_order=True, dataset=inner(stream.dataset, counts and stream.batch_sampler is None)
        )
        inherited = None
        if stream.persistent_workers and reading.training and self._worker_states is not None:
            inherited = next(iter(self._worker_states[len(self._copies) :]), None) or []
        hooks = LoaderHooks(loader, counts, inherited)
        loader.collate_fn, loader.worker_init_fn = hooks.collate, hooks.start_worker
        self._copies.append((loader, hooks))
        return loader

    def _collated(self, size: int) -> Iterator[Counted]:
        while samples := list(islice(self._iterator, size)):
            if len(samples) == size or not self._drop_last:
                yield collate_counted(self.collate, samples)
            if len(samples) < size:
                return

    def _samples_in(self, batch: Any, index: int) -> int | None:
        """A subclass or wrapper of a loader hides the collating, but the loader's sampler still tells the size."""
        found, loader = count_samples(batch), self._relayed
        if loader is None or not loader.batch_size or isinstance(loader.dataset, IterableDataset):
            return found
        batches, rows = length_of(self.batches), length_of(loader.sampler)
        if not (batches and rows) or batches != length_of(loader.batch_sampler):
            return found
        asked: int = min(loader.batch_size, rows - index % batches * loader.batch_size)
        sizes = [size for leaf in leaves(batch) for size in getattr(leaf, "shape", ())]
        if found is None or asked in sizes or (type(batch) is list and len(batch) == asked):
            return asked
        dropped = 1 < found < asked
        return found if dropped or loader.collate_fn is default_collate else asked

    def _compare_ranks(self, batch: Any, reading: Reading) -> None:
        """Ranks split each batch for as long as they all read the same ones."""
        if self._same_on_ranks is False:
            return
        same = reading.ranks > 1 and len(set(reading.gather(batch is END or fingerprint(batch, xxh3_64())))) == 1
        if self._same_on_ranks and not same and reading.ranks > 1:
            reading.say(
                "Note: the ranks' streams began alike and now differ, so each rank takes its own batches whole."
            )
        self._same_on_ranks = same

    def _share(self, batch: Any, samples: int | None, reading: Reading) -> tuple[Any, int | None]:
        if not self._same_on_ranks:
            return batch, samples
        if samples is None:
            raise UsageError("every rank reads the same batches, and they have no common length to split by")
        rows, mine = reading.share(range(samples), self.batch_size)
        return slice_batch(batch, samples, rows.start, rows.stop), mine

    def _inspect(self, batch: Any, index: int, resumed: bool, reading: Reading) -> None:
        if not self._checked and reading.training and batch is not END:
            self._check_keywords(batch, reading)
        several = getattr(self._loader, "num_workers", 0) > 1
        if index == 0:
            self._first = fingerprint(batch) if several else None
            self._at_epoch_start.compare_first(batch, resumed, reading)
        elif several and fingerprint(batch) == self._first != fingerprint(None):
            raise UsageError(
                "every worker of this DataLoader yields the same batches: split the IterableDataset "
                "by torch.utils.data.get_worker_info(), or use one worker"
            )

    def _check_keywords(self, item: Any, reading: Reading) -> None:
        self._checked, wanted, found = True, reading.batch_size, count_samples(item)
        told = f"each item of a {type(self.batches).__name__} is taken for a whole batch"
        if self._of_samples:
            told = "an iterable is read in order"
        elif wanted and wanted not in (found, (found or 0) * reading.ranks):
            labelled = any(isinstance(f, int | float) or getattr(f, "shape", None) == () for f in fields_of(item))
            if labelled or isinstance(self.batches, IterableDataset):
                raise UsageError(
                    f"{told}, but the first is no batch of {wanted}. If the items are samples, give collate= or "
                    f"pass DataLoader(data, batch_size={wanted}); if they are batches, leave out batch_size"
                )
            reading.say(
                f"Note: {told}, so batch_size does not cut it. Put samples in a DataLoader, columns in a tuple."
            )
        if reading.workers:
            reading.say(f"Note: {told}, so workers do not load it.")

    def end_epoch(self) -> None:
        hooks = [each for _, each in self._copies]
        self._stop()
        if self._worker_states is not None:
            self._worker_states = [each.left_behind() for each in hooks]
        self._at_epoch_start.end_epoch()

    def facts(self) -> dict[str, Any]:
        facts: dict[str, Any] = {"length": length_of(self.batches)}
        if isinstance(self.batches, list) and self.batches:
            facts["sample"] = sample_of([self.batches[0], self.batches[-1]])
        if self._of_samples:
            facts |= {"collate": describe_collate(self.collate), "drop_last": self._drop_last}
        listed = isinstance(self.batches, list | tuple)
        held = contents(list(self.batches) if listed else self.batches, self.hashed, ordered=listed)
        if self._loader is not None:  # each worker forms batches of its own
            facts |= {"batch_size": self.batch_size, "workers": max(1, self._loader.num_workers)}
            held |= {"drop_last": self._loader.drop_last, "collate": describe_collate(self.collate)}
        return facts | {"contents": held}

    def state_dict(self) -> Any:
        position = self._position
        if position is None and self._stateful and not self._workers_drew:  # no loader saves its workers' generators
            # Between epochs these libraries' states tell only where some earlier reading ended.
            needed = self._iterator is not None or not (self._stock or libraries.is_hugging_face(self.batches))
            position = copy.deepcopy((self._iterator if self._stock else self.batches).state_dict()) if needed else None
        return {
            "position": position,
            "epoch_start": self._at_epoch_start.state_dict(),
            "workers": self._worker_states,
            "seeds": [holder["seed"] for holder in self._seeds],
            "same_on_ranks": self._same_on_ranks,
            "set_epoch": self._epochs.state_dict(),
        }

    def load_state_dict(self, state: Any) -> None:
        if "own" in state:  # an earlier release kept one of the two
            state = state | {"position" if libraries.has_state(self.batches) else "epoch_start": state["own"]}
        for holder, seed in zip(self._seeds, state.get("seeds", ()), strict=False):
            holder["seed"] = seed
        if "epoch_start" in state:
            self._at_epoch_start.load_state_dict(state["epoch_start"])
        self._position, self._worker_states = state.get("position"), state.get("workers")
        self._same_on_ranks = state["same_on_ranks"]
        self._epochs.load_state_dict(state.get("set_epoch"))
        if self._position is not None and self._was_read and not self._stock:
            self.batches.load_state_dict(copy.deepcopy(self._position))  # undoes the reading, even if none follows

    def close(self) -> None:
        end_workers(self._iterator)
        self._stop()
        for inner in self._inner_loaders() if self._was_read else ():
            if not hasattr(inner, "state_dict"):
                end_workers(forget_kept_workers(inner))  # they ignore the signal by which torch ends them
        self._epochs.close()
        self._at_epoch_start.close()
        super().close()

    def _inner_loaders(self) -> list[DataLoader[Any]]:
        return [part for part in objects_in(self.batches) if isinstance(part, DataLoader) and part is not self.batches]

    def _stop(self) -> None:
        if self._stock or not self._stateful:
            end_workers(self._iterator)
            if self._loader is not None and not self._stock and self._loader.persistent_workers:
                end_workers(forget_kept_workers(self._loader))  # they would not see set_epoch
        for loader, _ in self._copies:
            end_workers(forget_kept_workers(loader))
        if self._was_loaded:
            libraries.forget_position(self.batches)
        self._iterator, self._copies, self._was_loaded = None, [], False
