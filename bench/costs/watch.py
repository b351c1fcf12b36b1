"""What watching costs: monitors, a report on a long history, and the status of many runs."""

import argparse
import copy
import json
import math
import random
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from itertools import cycle, islice, permutations
from pathlib import Path
from statistics import median
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

import treadle
from bench.timing import interleaved, show
from treadle.vision import ResNet20

KINDS = ("plain", "watched", "again")


def small_run(path: Path) -> None:
    model, data = nn.Linear(4, 1), torch.randn(64, 4)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    keywords = {"batch_size": 8, "epochs": 2, "quiet": True}
    treadle.fit(model, lambda m, x: m(x).square().mean(), data, valid=data, optimizer=optimizer, run=path, **keywords)


def command(*words: object) -> tuple[float, str]:
    """The seconds that a command takes in a new process, and what it prints."""
    start = time.perf_counter()
    done = subprocess.run([sys.executable, "-m", "treadle", *map(str, words)], check=True, stdout=subprocess.PIPE)
    return time.perf_counter() - start, done.stdout.decode()


def report(folder: Path, scale: float) -> None:
    run, count, noise = folder / "long", round(1_000_000 * scale), random.Random(0)
    small_run(run)
    spikes = {step: 1000.5 + number for number, step in enumerate(range(777, count, count // 10))}
    with (run / "history.jsonl").open("w") as history:
        for step in range(1, count + 1):
            loss = 2 * math.exp(-5 * step / count) + 0.2 * noise.random()
            row = {"step": step, "epoch": step // 1000 + 1, "train/loss": spikes.get(step, loss)}
            row |= {"train/accuracy": 1 - loss / 3, "train/lr": 1 - step / count, "time/seconds": step / 97}
            row |= {"time/steps_per_second": 97 + noise.random()} | ({} if step % 1000 else {"valid/loss": loss})
            history.write(json.dumps(row) + "\n")
    seconds = interleaved({"": lambda: command("report", run)[0]}, rounds=3)[""]
    page = (run / "report.html").read_text()
    kept = f"{sum(f',{value},' in page for value in spikes.values())} of {len(spikes)}"
    sizes = [(run / name).stat().st_size / 1e6 for name in ("history.jsonl", "report.html")]
    header = ["rows", "history MB", "report MB", "seconds", "one-step spikes kept"]
    show("treadle report, median of 3", header, [[count, *sizes, seconds, kept]])


PEAK = """
import sys, time
from pathlib import Path
from treadle.cli import main
main(["report", sys.argv[1]])
print(time.process_time(), Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])
"""


def wide(folder: Path, scale: float) -> None:
    run, count, noise = folder / "wide", round(100_000 * scale), random.Random(0)
    small_run(run)
    values = [json.dumps({f"train/metric_{n}": noise.random() for n in range(200)})[1:] for _ in range(997)]
    with (run / "history.jsonl").open("w") as history:
        for step in range(1, count + 1):
            validated = "" if step % 100 else f'"valid/loss": {1 / step}, '
            history.write(f'{{"step": {step}, {validated}{values[step % len(values)]}\n')
    start = time.perf_counter()
    done = subprocess.run([sys.executable, "-c", PEAK, run], check=True, stdout=subprocess.PIPE)
    seconds, (processor_seconds, peak) = time.perf_counter() - start, map(float, done.stdout.split()[-2:])
    header = ["rows", "history MB", "seconds", "processor seconds", "peak MB"]
    size = (run / "history.jsonl").stat().st_size / 1e6
    show("treadle report of 200 metrics", header, [[count, size, seconds, processor_seconds, peak * 1024 / 1e6]])


def status(folder: Path, scale: float) -> None:
    small_run(folder / "first")
    for number in range(round(1000 * scale)):
        shutil.copytree(folder / "first", folder / "runs" / f"group-{number % 10}" / f"run-{number}")
    listed = command("status", folder / "runs")[1].count("finished")
    seconds = interleaved({"": lambda: command("status", folder / "runs")[0]})[""]
    show("treadle status, median of 5", ["runs listed", "seconds"], [[listed, seconds]])


def stepper(exits: ExitStack, model: nn.Module, data: Any, watched: bool, **keywords: Any) -> Callable[[int], float]:
    """A function that takes some steps of an open loop, and gives the seconds for each."""
    model = copy.deepcopy(model)
    state = {"model": model, "optimizer": torch.optim.AdamW(model.parameters())}
    hooks = [treadle.Monitor(["loss", treadle.GradientNorm(), treadle.ParameterNorm(model)])] if watched else []
    loop = treadle.Loop(data, state=state, steps=10**9, hooks=hooks, run=False, quiet=True, **keywords)
    steps = iter(exits.enter_context(loop))

    def loss(batch: Any) -> torch.Tensor:
        return F.cross_entropy(model(batch[0]), batch[1])

    def take(count: int) -> float:
        start = time.perf_counter()
        for step in islice(steps, count):
            step.log(step.update(state["optimizer"], loss))
        return (time.perf_counter() - start) / count

    take(5)
    return take


def monitors(folder: Path, scale: float) -> None:
    """Three loops take turns: one plain, one monitored, and a second plain one that shows the noise.

    The machine's speed drifts by more than the cost, so loops are compared within a turn, and in every order.
    """
    mlp = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 10))
    cases = {
        "ResNet-20, batch 128, eager": (
            ResNet20(),
            (1280, 3, 32, 32),
            1,
            {"batch_size": 128, "precision": "auto", "channels_last": True},
        ),
        "MLP 32-64-10, batch 64, eager": (mlp, (6400, 32), 100, {"batch_size": 64}),
        "MLP 32-64-10, batch 64, compiled": (mlp, (6400, 32), 100, {"batch_size": 64, "compile": True}),
    }
    rows, rounds, orders = [], max(1, round(150 * scale)), cycle(permutations(KINDS))
    for name, (model, shape, count, keywords) in cases.items():
        data, keywords = (torch.randn(shape), torch.randint(10, shape[:1])), {"compile": False} | keywords
        with ExitStack() as exits:
            takes = {kind: stepper(exits, model, data, kind == "watched", **keywords) for kind in KINDS}
            turns = [{kind: takes[kind](count) for kind in order} for order in islice(orders, rounds)]
        costs = (f"{median(turn[kind] / turn['plain'] for turn in turns) - 1:+.1%}" for kind in KINDS[1:])
        rows.append([name, f"{1e6 * median(turn['plain'] for turn in turns):,.0f}", *costs])
    header = ["model", "µs a step", "cost", "a second plain run"]
    show(f"Monitoring loss, gradient norm and parameter norm, median of {rounds} turns", header, rows)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (monitors, report, wide, status)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=list(parts), default=list(parts))
    parser.add_argument("--scale", type=float, default=1, help="a share of the full size")
    arguments = parser.parse_args()
    for chosen in arguments.only:
        with tempfile.TemporaryDirectory() as scratch:
            parts[chosen](Path(scratch), arguments.scale)
