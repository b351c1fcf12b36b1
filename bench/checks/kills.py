"""SIGKILL at random moments, over eager and compiled runs: `python -m bench.checks.kills [--kills 200]`.

Every killed run must end bit for bit like an undisturbed one, and no kill may take away a checkpoint.
"""

import argparse
import multiprocessing
import random
import tempfile
from functools import partial
from multiprocessing.synchronize import Event
from pathlib import Path

import numpy as np
import torch
from torch import nn

import treadle
from bench.matrix.workloads import classify, labelled
from bench.timing import show
from treadle.trees import on_tensors

STEPS = 600
SEVERAL = "compiled, several steps a call"


class Augmented(torch.utils.data.Dataset):
    def __init__(self, rows: int = 200) -> None:
        self.x, self.y = labelled(rows, 8)

    def __len__(self) -> int:
        return len(self.x)

    def __getitem__(self, row: int) -> tuple[torch.Tensor, torch.Tensor]:
        return self.x[row] + torch.randn(8) * random.random() * np.random.rand(), self.y[row]


def noisy_net() -> nn.Module:
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Dropout(0.1), nn.Linear(32, 10))


def fit_noisy(data: object, **keywords: object) -> tuple[treadle.Run, torch.optim.Optimizer]:
    """The run that is killed, here and in a bucket."""
    model = noisy_net()
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    run = treadle.fit(
        model,
        classify,
        data,
        valid=labelled(50, 8),
        optimizer=optimizer,
        batch_size=16,
        schedule=treadle.Cosine(10),
        average=0.9,
        log=7,
        seed=0,
        device="cpu",
        quiet=True,
        **keywords,
    )
    return run, optimizer


def train(folder: Path, path: str, stepping: Event) -> None:
    """Several steps fall into one call only for tensors, and without a hook."""
    several, compile = path == SEVERAL, path != "eager"

    def tell(step: treadle.Step) -> None:
        if step.number > 1 and not step.ends_epoch:
            stepping.set()

    data = labelled(200, 8) if several else Augmented()
    watching = {"hooks": [] if several else [tell], "sinks": lambda row: several and stepping.set()}
    run, _ = fit_noisy(data, run=folder, steps=STEPS, compile=compile, **watching)
    assert bool(run.plan["updates"]["optimizer"]["compile_from"]) == compile


def attempt(folder: Path, path: str, delay: float | None = None, from_start: bool = False) -> bool:
    """Whether the process was killed before it could finish."""
    context = multiprocessing.get_context("fork")
    stepping = context.Event()
    process = context.Process(target=train, args=(folder, path, stepping))
    process.start()
    while delay is not None and not from_start and not stepping.wait(0.01) and process.is_alive():
        pass
    process.join(delay)
    process.kill()
    process.join()
    if process.exitcode not in (0, -9):
        raise SystemExit(f"the run in {folder} failed")
    return process.exitcode == -9


def result(folder: Path) -> object:
    run = treadle.open(folder)
    state = torch.load(max(folder.glob("checkpoints/step-*/state.pt")))
    optimizer = dict(dict(state["shared"]["value"])["state"]["value"])["optimizers"]
    weights = [run.weights(which, raw=raw) for which in ("last", "best") for raw in (False, True)]
    history = [{name: value for name, value in row.items() if not name.startswith("time/")} for row in run.history]
    return on_tensors(torch.Tensor.tolist, [weights, optimizer]), history, run.status


def newest(folder: Path) -> int:
    return max((int(path.name[5:]) for path in folder.glob("checkpoints/step-*")), default=0)


def trial(top: Path, path: str, wanted: int) -> tuple[object, ...]:
    draw = random.Random(path)
    train(top / "straight", path, multiprocessing.Event())  # here, so that each forked attempt finds its graph
    expected, kills, runs, differing, lost, in_saves = result(top / "straight"), 0, 0, 0, 0, 0
    while kills < wanted:
        folder, runs = top / f"killed{runs}", runs + 1
        kill, before = partial(attempt, folder, path), 0
        # A quarter of the kills fall while the run opens or loads, and the others while it trains and saves.
        while kill(draw.uniform(0, 0.08) if kills < wanted else None, draw.random() < 0.25):
            kills, in_saves = kills + 1, in_saves + (folder / "checkpoints/.draft").exists()
            lost, before = lost + (newest(folder) < before), newest(folder)
        differing += result(folder) != expected
        lost += len(list(folder.glob("checkpoints/damaged-*")))
    return path, kills, in_saves, runs, differing, lost


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--only-several", action="store_true", help="all kills on runs of several steps a call")
    given = parser.parse_args()
    shares = {SEVERAL: 1} if given.only_several else {"eager": 0.5, "compiled": 0.25, SEVERAL: 0.25}
    torch.set_num_threads(1)
    import torch._inductor.compile_fx  # so that each forked attempt starts with it

    with tempfile.TemporaryDirectory() as scratch:
        rows = [trial(Path(scratch, path), path, round(share * given.kills)) for path, share in shares.items()]
    show(
        "SIGKILL at random moments",
        ["update", "kills", "of them inside a save", "runs", "runs that differ", "checkpoints lost"],
        rows,
    )
    raise SystemExit(any(row[4] or row[5] for row in rows))
