"""What to change when a run mostly waits for its data."""

import os

import numpy as np
from torch.utils.data import DataLoader

from treadle.data.adapters import Zip
from treadle.data.arrays import Arrays
from treadle.data.base import Reading, Source
from treadle.data.batches import leaves
from treadle.data.datasets import Indexed
from treadle.data.streams import Stream
from treadle.data.workers import usable_cores


def remedy(source: Source, reading: Reading) -> str:
    if isinstance(source, Zip):
        return " ".join(dict.fromkeys(remedy(each, reading) for each in source.sources))
    if isinstance(source, Arrays):
        if any(isinstance(leaf, np.memmap) for leaf in leaves(source.data)):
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
    most = max(1, usable_cores() // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
    if now < most:
        return f"Load it in more processes: set {name} to {min(most, max(4, 2 * now))}."
    return "Every core has a worker, so make the samples cheaper: decode them once, and augment whole batches."
