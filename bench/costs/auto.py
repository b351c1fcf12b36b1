"""compile="auto" against on and off, cold cache and compile time included: `python -m bench.costs.auto [MODEL...]`.

Each figure is a whole `fit` in a new process. A long run is timed through its start, its compile and some seconds of
steps, and the rest is scaled from those steps; with --in-full every run goes to its end.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time

import torch
from torch import nn

import treadle
from bench.matrix.workloads import classify, labelled, mlp
from bench.timing import show

SAMPLE_SECONDS = 4


def cnn() -> nn.Module:
    def stage(inputs: int, outputs: int) -> list[nn.Module]:
        return [nn.Conv2d(inputs, outputs, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)]

    return nn.Sequential(*stage(1, 16), *stage(16, 32), *stage(32, 64), nn.Flatten(), nn.Linear(576, 10))


def transformer() -> nn.Module:
    layer = nn.TransformerEncoderLayer(32, 2, 64, dropout=0, batch_first=True)
    return nn.Sequential(layer, nn.Flatten(), nn.Linear(8 * 32, 10))


# A model, a sample's shape, and the steps of a short run and of a long one.
MODELS = {
    "mlp": (mlp, (32,), 2_000, 1_000_000),
    "cnn": (cnn, (1, 28, 28), 300, 50_000),
    "transformer": (transformer, (8, 32), 1_000, 200_000),
}


def measure(name: str, steps: int, compile: bool | str, in_full: bool) -> dict[str, float]:
    make, shape, *_ = MODELS[name]
    model, data, marks = make(), labelled(6400, *shape), []
    optimizer = torch.optim.AdamW(model.parameters())

    def watch(step: treadle.Step) -> None:
        if step.number == 10:
            marks.append(time.perf_counter())
        elif not in_full and marks and step.number % 10 == 0 and time.perf_counter() > marks[0] + SAMPLE_SECONDS:
            marks.append(time.perf_counter())
            step.stop()

    start = time.perf_counter()
    with tempfile.TemporaryDirectory() as folder:
        keywords = {"batch_size": 64, "steps": steps, "compile": compile, "hooks": watch, "device": "cpu"}
        run = treadle.fit(model, classify, data, optimizer=optimizer, run=folder, quiet=True, **keywords)
        seconds = time.perf_counter() - start
        pace = (marks[-1] - marks[0]) / (run.step - 10)
        return {
            "seconds": seconds + pace * (steps - run.step),
            "compiled": run.plan["updates"]["optimizer"]["compile_from"],
        }


def cold(*arguments: object) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as cache:
        program = f"from bench.costs.auto import *; print(json.dumps(measure{arguments!r}))"
        environment = os.environ | {"TORCHINDUCTOR_CACHE_DIR": cache, "TMPDIR": cache}
        return json.loads(subprocess.check_output([sys.executable, "-c", program], env=environment))


def typical(*arguments: object) -> dict[str, float]:
    """The median of three for a run of a few seconds, which is easily disturbed."""
    results = [cold(*arguments)]
    results += [cold(*arguments) for _ in range(2 * (results[0]["seconds"] < 10))]
    return sorted(results, key=lambda result: result["seconds"])[len(results) // 2]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(MODELS))
    parser.add_argument("--in-full", action="store_true")
    arguments, rows = parser.parse_args(), []
    for name in arguments.models:
        for steps in MODELS[name][2:]:
            off, on, auto = (typical(name, steps, compile, arguments.in_full) for compile in (False, True, "auto"))
            times = [each["seconds"] for each in (off, on, auto)]
            rows.append((name, steps, *times, "compiled" if auto["compiled"] else "eager", times[2] / min(times[:2])))
    show("Seconds for a whole fit", ["model", "steps", "off", "on", "auto", "auto chose", "auto ÷ better"], rows)
