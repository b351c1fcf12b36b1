"""The job that jobs.py runs. It keeps a journal, and with --kills may kill itself or its worker at any moment."""

import argparse
import os
import random
import signal
import threading
from pathlib import Path

import torch

import treadle

LIFETIME = 0.15
"""Seconds within which a kill falls: about as long as a job takes."""


def note(run: Path, event: str) -> None:
    with run.with_suffix(".journal").open("a") as journal:
        print(os.getpid(), event, file=journal)


def loss(model: torch.nn.Module, batch: tuple[torch.Tensor, torch.Tensor]) -> torch.Tensor:
    return torch.nn.functional.cross_entropy(model(batch[0]), batch[1])


def train(run: Path, seed: int) -> None:
    torch.manual_seed(seed)
    x = torch.randn(64, 8)
    data = (x, x.argmax(1))
    model = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.Dropout(0.1), torch.nn.ReLU(), torch.nn.Linear(16, 8))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    keywords = {"batch_size": 8, "epochs": 3, "seed": seed, "run": run, "device": "cpu", "quiet": True}
    treadle.fit(model, loss, data, valid=data, optimizer=optimizer, hooks=[lambda _: note(run, "step")], **keywords)
    note(run, "finished")


def kill(run: Path, victim: str, worker: int) -> None:
    if os.getppid() == worker:
        note(run, f"killed-{victim}")
        os.kill(worker if victim == "worker" else os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--run", type=Path)
    parser.add_argument("--seed", type=int)
    parser.add_argument("--kills", action=argparse.BooleanOptionalAction)
    flags = parser.parse_args()
    note(flags.run, "started")
    chance = random.Random(f"{flags.seed} {flags.run.with_suffix('.journal').read_text().count('started')}")
    (victim,) = chance.choices(["job", "worker", None], [45, 5, 50])
    if flags.kills and victim:
        timer = threading.Timer(chance.uniform(0, LIFETIME), kill, (flags.run, victim, os.getppid()))
        timer.daemon = True
        timer.start()
    train(flags.run, flags.seed)
