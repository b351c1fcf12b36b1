"""Noticing that a run mostly waits for its data, and saying what to change."""

import os
from collections.abc import Callable
from time import monotonic
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

from treadle.data.arrays import Arrays
from treadle.data.datasets import Indexed
from treadle.data.feed import Feed
from treadle.data.source import Reading, Source
from treadle.data.sources import Zip
from treadle.data.streams import Stream
from treadle.trees import walk

LEAST_SECONDS, LEAST_SHARE = 4.0, 0.5


class Waiting:
    def __init__(self, feed: Feed) -> None:
        self._feed, self._seconds, self._said = feed, 0.0, False
        self._start: tuple[float, float] | None = None
        vars(feed).update(next=self._timed(feed.next), ends_epoch=self._timed(feed.ends_epoch))

    def _timed(self, read: Callable[[], Any]) -> Callable[[], Any]:
        on_cpu = self._feed.reading.device.type == "cpu"

        def timed() -> Any:
            began = monotonic() - self._seconds  # so a read inside another counts once
            result = read()
            if on_cpu or torch.cuda.current_stream().query():  # a GPU that is still busy has not been kept waiting
                self._seconds = monotonic() - began
            return result

        return timed

    def review(self) -> None:
        """Counts from the first call, which leaves out starting workers and replaying a stream."""
        self._start = self._start or (monotonic(), self._seconds)
        passed, waited = monotonic() - self._start[0], self._seconds - self._start[1]
        if passed >= LEAST_SECONDS and waited > LEAST_SHARE * passed and not self._said:
            self._said, reading = True, self._feed.reading
            reading.say(
                f"Note: this run waits for data {waited / passed:.0%} of the time. {remedy(self._feed.source, reading)}"
            )


def remedy(source: Source, reading: Reading) -> str:
    if isinstance(source, Zip):
        return " ".join(dict.fromkeys(remedy(each, reading) for each in source.sources))
    if isinstance(source, Arrays):
        maps: list[bool] = []
        walk(lambda leaf: maps.append(isinstance(leaf, np.memmap)), source.data)
        if any(maps):
            return "Read the memory map into memory, move its file to a faster disk, or read it with shuffle=False."
        return "Cutting the batches is what takes the time: keep the data in contiguous tensors of a small type."
    if isinstance(source, Indexed):
        own = source.loader.num_workers if source.loader is not None else 0
        if own and not source.loader.persistent_workers:  # type: ignore[union-attr]
            return _more_workers("the loader's num_workers", own) + " Short epochs need persistent_workers."
        return _more_workers("the loader's num_workers" if own else "workers", own or reading.workers)
    if isinstance(source, Stream):
        if isinstance(source.batches, DataLoader):
            more = _more_workers("the loader's num_workers", source.batches.num_workers)
            return f"{more} Each worker must yield its own share of an IterableDataset."
        return "An iterable is read between steps: make its batches ahead of time, or in a DataLoader with num_workers."
    return f"Make {type(source).__name__}.read faster, or have it prepare batches ahead."


def _more_workers(name: str, now: int) -> str:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    most = max(1, cores // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
    if now < most:
        return f"Load it in more processes: set {name} to {min(most, max(4, 2 * now))}."
    return "Every core has a worker, so make the samples cheaper: decode them once, and augment whole batches."
