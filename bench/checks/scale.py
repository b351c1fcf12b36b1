"""Long runs and large data: `python -m bench.checks.scale`."""

import os
import resource
import signal
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader

import treadle
from bench.timing import show

SAMPLES, SIZE = 10_000_000, 500


class Numbers:
    def __len__(self) -> int:
        return SAMPLES

    def __getitems__(self, rows: list[int]) -> list[int]:
        return rows[:1]  # loading is not what is measured

    def __getitem__(self, row: int) -> int:
        return row


def seconds_to_resume(data: Any) -> float:
    """From the call to the first step, at 95% of an epoch."""
    with tempfile.TemporaryDirectory() as folder:
        keywords = {"state": {}, "batch_size": SIZE, "epochs": 1, "run": folder, "quiet": True, "device": "cpu"}
        with suppress(SystemExit), treadle.Loop(data, **keywords) as loop:
            for step in loop:
                if step.number == SAMPLES // SIZE * 19 // 20:
                    os.kill(os.getpid(), signal.SIGUSR1)
        start = time.perf_counter()
        with treadle.Loop(data, **keywords) as loop:
            assert next(iter(loop)).number == step.number + 1
            return time.perf_counter() - start


def flatness(steps: int = 1_000_000, stretch: int = 50_000) -> list[tuple[int, float, float]]:
    model, rows, marks = nn.Linear(4, 1, bias=False), [], []

    def look(step: treadle.Step) -> None:
        if step.number % stretch == 0:
            marks.append(time.perf_counter())
            if step.number in (steps // 10, steps // 2, steps):
                memory = int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()
                rows.append((step.number, 1e6 * (marks[-1] - marks[-2]) / stretch, memory / 1e6))

    data, optimizer = torch.randn(80_000, 4), torch.optim.SGD(model.parameters(), lr=0.0)
    with tempfile.TemporaryDirectory() as folder:
        keywords = {"batch_size": 8, "steps": steps, "compile": False, "hooks": look, "device": "cpu"}
        treadle.fit(
            model,
            lambda m, x: m(x).sum(),
            data,
            valid=data[:64],
            optimizer=optimizer,
            run=folder,
            quiet=True,
            **keywords,
        )
    return rows


if __name__ == "__main__":
    show("A million steps", ["step", "µs per step", "resident MB"], flatness())
    kinds = {
        "tensor": torch.arange(SAMPLES),
        "dataset": Numbers(),
        "shuffled DataLoader": DataLoader(Numbers(), SIZE, shuffle=True),
    }
    show(
        "Resuming late in an epoch of 10 million",
        ["data", "seconds"],
        [(name, seconds_to_resume(data)) for name, data in kinds.items()],
    )
