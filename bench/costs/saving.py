"""How long a 200 MB checkpoint holds up training: `python -m bench.costs.saving`.

The stall is the longest gap between two steps around each save. The total is what ten saves add to the run.
"""

import os
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from torch import nn

import treadle
from bench.timing import show

SAVES, PERIOD = 10, 30  # about two seconds, so that no trainer waits for its previous write
STEPS = (SAVES + 1) * PERIOD + PERIOD - 1  # the first save is a warm-up, and the last has time to be written
Save = Callable[[Path], Any]


class Job:
    """A model and AdamW's two moments of 200 MB together, and the gaps between its steps."""

    def __init__(self) -> None:
        torch.manual_seed(0)
        self.model = nn.Sequential(*(nn.Linear(1020, 1020) for _ in range(16)))
        self.optimizer = torch.optim.AdamW(self.model.parameters(), 1e-5, fused=True)
        self.x, self.marks = torch.randn(64, 1020), []

    def loss(self, *_: Any) -> torch.Tensor:
        self.marks.append(time.perf_counter())
        return self.model(self.x).square().mean()

    def state(self) -> dict[str, Any]:
        return {"model": self.model.state_dict(), "optimizer": self.optimizer.state_dict()}

    def by_hand(self, folder: Path, save: Save | None) -> None:
        for step in range(1, STEPS + 1):
            self.optimizer.zero_grad()
            self.loss().backward()
            self.optimizer.step()
            if save and step % PERIOD == 0:
                save(folder / f"{step // PERIOD % 2}")


def with_treadle(job: Job, folder: Path, saving: bool) -> None:
    keywords = {"steps": STEPS, "save": PERIOD * saving, "compile": False, "device": "cpu"}
    treadle.fit(job.model, job.loss, optimizer=job.optimizer, run=folder, quiet=True, **keywords)


def torch_save(job: Job, durable: bool = False) -> Save:
    def save(path: Path) -> None:
        with path.open("wb") as file:
            torch.save(job.state(), file)
            if durable:
                os.fsync(file.fileno())

    return save


def lightning_async(job: Job) -> Save:
    from lightning.pytorch.plugins.io import AsyncCheckpointIO, TorchCheckpointIO

    writer = AsyncCheckpointIO(TorchCheckpointIO())
    return lambda path: writer.save_checkpoint(job.state(), path)


def ignite_disk(job: Job) -> Save:
    from ignite.handlers import DiskSaver

    return lambda path: DiskSaver(path.parent, require_empty=False)(job.state(), path.name)


def accelerate_state(job: Job) -> Save:
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True)
    accelerator.prepare(job.model, job.optimizer)
    return accelerator.save_state


def distributed_async(job: Job) -> Save:
    from torch.distributed.checkpoint import async_save

    pending: list[Any] = []

    def save(path: Path) -> None:
        while pending:
            pending.pop().result()
        pending.append(async_save(job.state(), checkpoint_id=path, no_dist=True))

    return save


def measure(train: Callable[[Job, Path], None]) -> tuple[float, float]:
    job = Job()
    with tempfile.TemporaryDirectory(dir=".") as folder:
        train(job, Path(folder))
        os.sync()
    gaps = [after - before for before, after in pairwise(job.marks)]
    windows = [gaps[save * PERIOD - 1 : save * PERIOD + PERIOD - 2] for save in range(2, SAVES + 2)]
    return statistics.median(map(max, windows)), sum(map(sum, windows))


PEERS = {
    "torch.save": torch_save,
    "torch.save and fsync (durable)": lambda job: torch_save(job, durable=True),
    "Lightning, AsyncCheckpointIO": lightning_async,
    "Ignite, DiskSaver": ignite_disk,
    "Accelerate, save_state": accelerate_state,
    "torch.distributed.checkpoint.async_save (durable)": distributed_async,
}

if __name__ == "__main__":
    warnings.simplefilter("ignore")
    rows = []

    def add(name: str, saving: tuple[float, float], idle: tuple[float, float]) -> None:
        stall = saving[0] - idle[1] / (SAVES * (PERIOD - 1))
        rows.append((name, stall, stall / (rows[0][1] if rows else stall), saving[1] - idle[1]))

    add(
        "Treadle (durable)",
        *(measure(lambda job, folder, on=on: with_treadle(job, folder, on)) for on in (True, False)),
    )
    idle = measure(lambda job, folder: job.by_hand(folder, None))
    for name, make in PEERS.items():
        add(name, measure(lambda job, folder, make=make: job.by_hand(folder, make(job))), idle)
    show("Saving 200 MB", ["", "stall, s", "÷ Treadle", "ten saves add, s"], rows)
