"""One cell of the speed matrix, as every contender gets it: the same weights, and the same batches in one order."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from bench.matrix.workloads import WORKLOADS
from treadle.data.rng import derive

STEPS = 10**7  # never reached: `tick` ends a job by raising
WARM_UP = 100  # of the schedule
BLOCK_BYTES = 1 << 20


@dataclass(frozen=True)
class Cell:
    workload: str
    data: str = "tensors"
    call: str = "fit"
    bf16: bool = False
    accumulate: int = 1
    clip: float | None = None
    schedule: bool = False
    average: float | None = None
    monitors: bool = False
    log: int = 50
    save: int | None = None
    epoch: int | None = None
    """Batches in an epoch, if the data is cut short."""
    valid: int | None = None
    """Batches that are scored after each epoch."""
    tuned: bool = True
    """If not, all but Treadle have a DataLoader, stock AdamW and the usual layout."""

    @property
    def scores(self) -> bool:
        return self.call in ("evaluate", "predict")


class Interrupted(Exception):
    """What `tick` raises to end a contender."""


class Job:
    """A contender calls `start` for its model, and `tick` after each step, or after each pass that scores."""

    def __init__(
        self, cell: Cell, folder: Path, device: str, started: Callable[[], None], tick: Callable[..., None]
    ) -> None:
        self.cell, self.folder, self.device, self._started, self.tick = cell, folder, device, started, tick
        self.workload = WORKLOADS[cell.workload]
        self.size = self.workload.batch_size
        self.data = self.workload.data()
        self.valid = cell.valid and tuple(part[-cell.valid * self.size :] for part in self.data)
        if cell.epoch:
            self.data = tuple(part[: cell.epoch * self.size] for part in self.data)
        self.count = len(self.data if self.workload.collate else self.data[0]) // self.size
        if cell.data == "memmap":
            for index, part in enumerate(self.data):
                np.save(folder / f"{index}.npy", part.numpy())
            self.data = tuple(np.load(folder / f"{index}.npy", mmap_mode="c") for index in range(len(self.data)))
        in_memory = cell.data in ("tensors", "memmap") and not self.workload.collate
        self.ticks_by_rows = in_memory and cell.call == "fit" and cell.workload.endswith("small")
        """Whether a contender may tick once a row, with the number of steps. A hook would change how it takes them."""
        self.result = 0.0
        """Of the last pass that scored."""

    def start(self) -> nn.Module:
        torch.manual_seed(0)
        self.model = self.workload.model().to(self.device)
        self._started()
        return self.model

    def wait(self) -> None:
        """Until the work that was asked for is done."""
        if self.device == "cuda":
            torch.cuda.synchronize()

    @torch.no_grad()
    def loss_now(self) -> float:
        """On the first batch. Contenders that have done the same work agree on it."""
        if self.cell.scores:
            return self.result
        if self.workload.collate:
            batch = self.workload.collate(self.data[: self.size])
        else:
            batch = [torch.as_tensor(part[: self.size]) for part in self.data]
        return sum(loss(self.model, self.moved(batch))["loss"].item() for loss in self.workload.losses.values())

    def moved(self, batch: Any) -> Any:
        if self.device == "cpu":
            return batch
        if isinstance(batch, dict):
            return {name: part.to(self.device, non_blocking=True) for name, part in batch.items()}
        return [part.to(self.device, non_blocking=True) for part in batch]

    def given(self) -> Any:
        """The data as a user has it."""
        pinned = self.device == "cuda"
        if self.workload.collate:
            return DataLoader(self.data, self.size, collate_fn=self.workload.collate, pin_memory=pinned)
        if self.cell.data == "loader":
            return DataLoader(Samples(*self.data), self.size, num_workers=2, persistent_workers=True, pin_memory=pinned)
        if self.cell.data == "stream":
            return Stream(self.data, self.size)
        return Samples(*self.data) if self.cell.data == "dataset" else self.data

    def batches(self) -> Any:
        """The fastest plain way to batch it."""
        given = self.given() if self.cell.tuned else Samples(*self.data)
        if isinstance(given, Samples):
            return DataLoader(given, batch_sampler=Shuffled(len(given), self.size), pin_memory=self.device == "cuda")
        if not isinstance(given, tuple):
            return given
        tensors = [torch.from_numpy(part) if self.cell.data == "memmap" else part.to(self.device) for part in given]
        return Stream(tensors, self.size) if self.cell.scores else Slices(tensors, self.size)


class Samples(Dataset[Any]):
    def __init__(self, x: Tensor, y: Tensor) -> None:
        self.x, self.y = x, y

    def __len__(self) -> int:
        return len(self.x)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        return self.x[index], self.y[index]


class Stream:
    """Batches in the data's order, with no length."""

    def __init__(self, data: Any, size: int) -> None:
        self.data, self.size = data, size

    def __iter__(self) -> Iterator[tuple[Tensor, ...]]:
        yield from zip(*(part.split(self.size) for part in self.data), strict=True)


class Shuffled:
    """Each epoch's rows, in the order that Treadle draws from the seed 0."""

    def __init__(self, length: int, size: int) -> None:
        self.length, self.size, self.epoch = length, size, 0

    def order(self) -> np.ndarray:
        self.epoch += 1
        return np.random.default_rng(derive(0, "order", self.epoch - 1)).permutation(self.length)

    def __len__(self) -> int:
        return self.length // self.size

    def __iter__(self) -> Iterator[Any]:
        yield from self.order().reshape(-1, self.size).tolist()


class Slices(Shuffled):
    """Gathers a megabyte of shuffled rows at a time, and hands out views."""

    def __init__(self, data: list[Tensor], size: int) -> None:
        super().__init__(len(data[0]), size)
        self.data, self.block = data, size * max(1, BLOCK_BYTES // sum(part[:size].nbytes for part in data))

    def __iter__(self) -> Iterator[Any]:
        for rows in torch.from_numpy(self.order()).to(self.data[0].device).split(self.block):
            yield from zip(*(part.index_select(0, rows).split(self.size) for part in self.data), strict=True)
