"""Saving and loading a replay buffer, beside pickle: `python -m bench.costs.replay [--tiny]`.

A time is what the buffer adds to a whole run that saves once, or to one that continues from that checkpoint. It
includes the background write, so pickle's file is synced too.
"""

import argparse
import gc
import os
import pickle
import tempfile
import time
from collections import deque, namedtuple
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

import treadle
from bench.timing import show

Named = namedtuple("Named", ["state", "action", "reward", "following", "done"])


@dataclass
class Record:
    state: Any
    action: int
    reward: float
    following: Any
    done: bool


SHAPES: dict[str, tuple[Any, Callable[..., Any], Callable[[Any], Any]]] = {
    "deque of tuples of arrays": (deque, lambda *fields: fields, np.array),
    "list of tuples of arrays": (list, lambda *fields: fields, np.array),
    "deque of namedtuples of arrays": (deque, Named, np.array),
    "list of dicts of arrays": (list, lambda *fields: Named(*fields)._asdict(), np.array),
    "list of dataclasses of arrays": (list, Record, np.array),
    "deque of namedtuples of tensors": (deque, Named, torch.tensor),
    "list of tuples of numbers": (list, lambda *fields: fields, lambda row: float(row[0])),
}


def buffer_of(shape: str, size: int) -> Any:
    """A transition shares its next state with the following one, which pickle stores once. Some have none."""
    container, record, kind = SHAPES[shape]
    states = [*map(kind, np.random.default_rng(0).random((size + 1, 4), np.float32))]
    ends = [index % 50 == 49 for index in range(size)]
    return container(record(states[i], i % 2, i / 7, None if end else states[i + 1], end) for i, end in enumerate(ends))


def timed(work: Callable[[], Any]) -> float:
    """With the garbage collector off, as in `timeit`: one of its passes takes longer than either contender."""
    gc.disable()
    try:
        start = time.perf_counter()
        kept = work()  # noqa: F841 (freeing it is no part of loading)
        return time.perf_counter() - start
    finally:
        gc.enable()


def run(folder: Path, buffer: Any, filling: Any) -> Any:
    with treadle.Loop(state={"buffer": buffer}, steps=1, seed=0, run=folder, quiet=True, device="cpu") as loop:
        for _ in loop:
            loop.state["buffer"] = filling
    assert len(loop.state["buffer"]) == len(filling)
    return loop


def with_treadle(buffer: Any, folder: Path) -> list[float]:
    return [timed(partial(run, folder / "run", type(buffer)(), buffer)) for _ in ("save", "load")]


def with_pickle(buffer: Any, folder: Path) -> list[float]:
    def save() -> None:
        with (folder / "buffer").open("wb") as file:
            pickle.dump(buffer, file, pickle.HIGHEST_PROTOCOL)
            file.flush()
            os.fsync(file.fileno())

    return [timed(save), timed(lambda: pickle.loads((folder / "buffer").read_bytes()))]


def added(measure: Callable[[Any, Path], list[float]], buffer: Any, rounds: int) -> Any:
    """The least times with the buffer, less the least with an empty one."""
    times = []
    for each in [buffer, type(buffer)()] * rounds:
        with tempfile.TemporaryDirectory(dir=".") as folder:
            times.append(measure(each, Path(folder)))
    return 1000 * (np.min(times[::2], 0) - np.min(times[1::2], 0))


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--tiny", action="store_true")
    rows = []
    for size, rounds in [(1000, 1)] if parser.parse_args().tiny else [(10_000, 5), (100_000, 2)]:
        for shape in SHAPES:
            ours, theirs = (added(each, buffer_of(shape, size), rounds) for each in (with_treadle, with_pickle))
            rows.append((shape, size, *np.stack([ours, theirs, ours / theirs], 1).flatten().tolist()))
    header = ["", "transitions", "save, ms", "pickle", "÷ pickle", "load, ms", "pickle", "÷ pickle"]
    show("A replay buffer", header, rows)
