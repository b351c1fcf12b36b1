"""compile="auto" against on and off, cold cache and compile time included: `python -m bench.costs.auto [MODEL...]`.

For each model, a `fit` with compile=False and one with True run in new processes, through their start and some seconds
of steps. A whole run of any length is scaled from those. "auto" then makes its own choice at each length.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import nn

import treadle
from bench.matrix.workloads import classify, labelled
from bench.timing import show

SAMPLE_SECONDS = 3
LENGTHS = [first * 10**power for power in range(1, 6) for first in (10, 15, 20, 30, 50, 70)]


class Residual(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layer = nn.Linear(32, 32)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + 0.1 * self.layer(x).tanh()


def deep(tensors: int) -> nn.Module:
    return nn.Sequential(*(Residual() for _ in range(tensors // 2 - 1)), nn.Linear(32, 10))


def cnn() -> nn.Module:
    def stage(inputs: int, outputs: int) -> list[nn.Module]:
        return [nn.Conv2d(inputs, outputs, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)]

    return nn.Sequential(*stage(1, 16), *stage(16, 32), *stage(32, 64), nn.Flatten(), nn.Linear(576, 10))


def transformer() -> nn.Module:
    layer = nn.TransformerEncoderLayer(32, 2, 64, dropout=0, batch_first=True)
    return nn.Sequential(layer, nn.Flatten(), nn.Linear(8 * 32, 10))


# A model, and a sample's shape. A number is that of the parameter tensors in a residual MLP.
MODELS = {str(tensors): (partial(deep, tensors), (32,)) for tensors in (10, 40, 160, 480, 5000)}
MODELS |= {"cnn": (cnn, (1, 28, 28)), "transformer": (transformer, (8, 32))}


class Enough(Exception):
    pass


def fit(name: str, **keywords: Any) -> Any:
    make, shape = MODELS[name]
    model = make()
    keywords |= {"optimizer": torch.optim.AdamW(model.parameters()), "batch_size": 64, "device": "cpu", "quiet": True}
    return treadle.fit(model, classify, labelled(6400, *shape), run=False, **keywords)


def measure(name: str, compile: bool) -> tuple[float, float]:
    """The seconds that a run takes beyond its steps, and those of a step."""
    marks, every = [], 2 if name in ("5000", "cnn") else 50

    def sink(row: dict[str, Any]) -> None:
        marks.append(time.perf_counter())
        if len(marks) > 3 and marks[-1] > marks[0] + SAMPLE_SECONDS:
            raise Enough

    import torch._dynamo  # noqa: F401 (as any optimizer does)

    start = time.perf_counter()
    with suppress(Enough):
        fit(name, steps=10**9, compile=compile, log=every, sinks=sink)
    pace = statistics.median(later - earlier for earlier, later in pairwise(marks)) / every
    return max(0, marks[0] - start - every * pace), pace


def cold(name: str, compile: bool, patience: float) -> tuple[float, float] | None:
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as cache, suppress(subprocess.TimeoutExpired):
        program = f"from bench.costs.auto import *; print(json.dumps(measure{name, compile}))"
        environment = os.environ | {"TORCHINDUCTOR_CACHE_DIR": cache, "TMPDIR": cache}
        return json.loads(subprocess.check_output([sys.executable, "-c", program], env=environment, timeout=patience))
    return None


def first_compiled(name: str) -> float:
    """The shortest of the lengths at which "auto" compiles."""
    low, high = 0, len(LENGTHS)
    while low < high:
        middle = (low + high) // 2
        run = fit(name, steps=LENGTHS[middle], hooks=lambda step: step.stop())
        low, high = (low, middle) if run.plan["updates"]["optimizer"]["compile_from"] else (middle + 1, high)
    return LENGTHS[low] if low < len(LENGTHS) else float("inf")


def row_of(name: str, patience: float) -> list[Any]:
    off, on, chosen = cold(name, False, 600), cold(name, True, patience), first_compiled(name)
    assert off
    if on is None:  # all that is known is that compiling takes longer than that
        sure = max(steps for steps in LENGTHS if off[0] + steps * off[1] <= patience)
        return [
            name,
            1e6 * off[1],
            "",
            f"over {patience:.0f}",
            "",
            chosen,
            f"{'1' if chosen > sure else '?'} up to {sure} steps",
        ]
    times = {steps: [start + steps * pace for start, pace in (off, on)] for steps in LENGTHS}
    worst = max(both[steps >= chosen] / min(both) for steps, both in times.items())
    even = round((on[0] - off[0]) / (off[1] - on[1])) if on[1] < off[1] else "never"
    return [name, 1e6 * off[1], 1e6 * on[1], on[0] - off[0], even, chosen, worst]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(MODELS))
    parser.add_argument("--patience", type=float, default=300, help="the seconds after which compiling is given up")
    given = parser.parse_args()
    header = [
        "model",
        "eager, µs",
        "compiled, µs",
        "compiling, s",
        "repaid at step",
        "auto compiles from",
        "worst ÷ better",
    ]
    show(
        f"Runs of {LENGTHS[0]} to {LENGTHS[-1]:,} steps",
        header,
        (row_of(name, given.patience) for name in given.models),
    )
