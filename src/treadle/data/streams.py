"""Iterables of ready batches. They resume by their own `state_dict`, or else by playing the epoch again."""

import copy
from collections.abc import Iterator, Mapping
from itertools import count
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset

from treadle._torch.loader import end_kept_workers, end_workers
from treadle.data.base import Reading, Source
from treadle.data.batches import count_samples, fingerprint
from treadle.data.rng import reseed
from treadle.data.sampler_state import Memory
from treadle.data.workers import start_spared
from treadle.errors import UsageError
from treadle.trees import on_tensors, walk

LONGEST_REMEMBERED = 1_000_000
END = object()


class Stream(Source):
    exact = False

    def __init__(self, batches: Any) -> None:
        self.batches = batches
        self._loader = batches if isinstance(batches, DataLoader) else None
        self._stateful = hasattr(batches, "state_dict") and hasattr(batches, "load_state_dict")
        listed = isinstance(batches, list | tuple)
        self._memory = Memory(None if listed or self._stateful else batches, longest=LONGEST_REMEMBERED)
        self._may_reuse = not listed and (self._loader is None or not self._loader.num_workers)
        self._checked = self._loader is not None
        self._first: str | None = None
        self._same_on_ranks: bool | None = None
        self._iterator: Any = None
        self.batch_size = getattr(self._loader, "batch_size", None)
        if isinstance(batches, Iterator) and not self._stateful:
            self.caveat = (
                "the data is a one-shot iterator, so this run cannot be resumed bit for bit "
                "unless a new iterator gives the same batches from the start"
            )

    def count(self, reading: Reading) -> int | None:
        try:
            return len(self.batches)
        except (TypeError, NotImplementedError):
            return None

    def read(self, reading: Reading, epoch: int, start: int) -> Iterator[tuple[Any, int | None]]:
        self._memory.begin_epoch(reading)
        for owner in (self.batches, getattr(self._loader, "dataset", None)):
            if hasattr(owner, "set_epoch") and not (self._stateful and start):
                owner.set_epoch(epoch)  # type: ignore[union-attr]
        reseed("stream", reading.seed, epoch)
        # A subclass of DataLoader may start its workers in a way of its own.
        self._iterator = (
            iter(self.batches) if self._loader is None or self._stateful else start_spared(iter, self._loader)
        )
        for index in count(start if self._stateful else 0):
            # Ranks draw alike until their streams are known to differ.
            own = reading.rank if index and not self._same_on_ranks else 0
            reseed("stream", reading.seed, epoch, index, own)
            batch = next(self._iterator, END)
            if index < 2 or self._same_on_ranks is None:
                self._inspect(batch, index, bool(start), reading)
            if batch is END:
                break
            if index >= start:
                yield self._share(walk(_copied, batch) if self._may_reuse else batch, reading)

    def end_epoch(self) -> None:
        self._end_workers()
        self._memory.end_epoch()

    def _inspect(self, batch: Any, index: int, resumed: bool, reading: Reading) -> None:
        mark = fingerprint(batch)
        if self._same_on_ranks is None:
            self._same_on_ranks = reading.ranks > 1 and len(set(reading.gather(mark))) == 1
        if not self._checked and reading.training and batch is not END:
            self._check_keywords(batch, reading)
        if index == 0:
            self._first = mark
            self._memory.compare_first(mark, resumed, reading)
        elif index == 1 and mark == self._first and getattr(self._loader, "num_workers", 0) > 1 and batch is not END:
            raise UsageError(
                "every worker of this DataLoader yields the same batches: split the IterableDataset "
                "by torch.utils.data.get_worker_info(), or use one worker"
            )

    def _check_keywords(self, item: Any, reading: Reading) -> None:
        self._checked, wanted, found = True, reading.batch_size, count_samples(item)
        told = f"each item of a {type(self.batches).__name__} is taken for a whole batch"
        if wanted and wanted not in (found, (found or 0) * reading.ranks):
            fields = item.values() if isinstance(item, Mapping) else item if isinstance(item, tuple | list) else [item]
            labelled = any(isinstance(field, int | float) or getattr(field, "shape", None) == () for field in fields)
            if labelled or isinstance(self.batches, IterableDataset):
                raise UsageError(
                    f"{told}, but the first is no batch of {wanted}. If the items are samples, "
                    f"pass DataLoader(data, batch_size={wanted}); if they are batches, leave out batch_size"
                )
            reading.say(
                f"Note: {told}, so batch_size does not cut it. Put samples in a DataLoader, columns in a tuple."
            )
        if reading.workers:
            reading.say(f"Note: {told}, so workers do not load it.")

    def _share(self, batch: Any, reading: Reading) -> tuple[Any, int | None]:
        samples = count_samples(batch)
        if not self._same_on_ranks:
            return batch, samples
        if samples is None:
            raise UsageError("every rank reads the same batches, and they have no common length to split by")
        rows, samples = reading.share(range(samples), self.batch_size)
        return on_tensors(lambda tensor: tensor[rows.start : rows.stop] if tensor.ndim else tensor, batch), samples

    def describe(self) -> dict[str, Any]:
        facts: dict[str, Any] = {"length": self.count(Reading())}
        if isinstance(self.batches, list) and self.batches:
            facts["sample"] = fingerprint([self.batches[0], self.batches[-1]])
        if self._loader is not None:  # each worker forms batches of its own
            facts |= {"batch_size": self.batch_size, "workers": max(1, self._loader.num_workers)}
        return facts

    def state_dict(self) -> Any:
        own = copy.deepcopy(self.batches.state_dict()) if self._stateful else self._memory.state_dict()
        return {"own": own, "same_on_ranks": self._same_on_ranks}

    def load_state_dict(self, state: Any) -> None:
        (self.batches if self._stateful else self._memory).load_state_dict(state["own"])
        self._same_on_ranks = state["same_on_ranks"]

    def close(self) -> None:
        self._end_workers()
        self._memory.close()

    def _end_workers(self) -> None:
        end_workers(self._iterator)
        if self._loader is not None and not self._stateful:
            end_kept_workers(self._loader)  # persistent ones would carry their generators into the next epoch
        self._iterator = None


def _copied(leaf: Any) -> Any:
    """An iterable may fill the same buffer again while the step still holds its batch."""
    if isinstance(leaf, torch.Tensor):
        return leaf if leaf.requires_grad or leaf.layout != torch.strided else leaf.clone()
    return leaf.copy() if isinstance(leaf, np.ndarray) else leaf
