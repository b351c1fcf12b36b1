"""Whole runs of small models, each in a new process with a cold cache: `python -m bench.costs.small TEXT [JOB...]`.

TEXT is a text file for the transformer. Treadle has its defaults and a run folder, and its compiling is timed.
The job "folds" is a cross-validation of 60 runs of 2,000 steps, with compile=True.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
import torch._dynamo  # as any optimizer would, so that no contender is timed for it

import treadle
from bench.costs.small_jobs import JOBS, classify, digits
from bench.matrix.workloads import mlp
from bench.timing import show

FOLDS, REPEATS, FOLD_STEPS, FOLD_BATCH = 10, 6, 2000, 64


def by_hand(model: Any, loss: Any, data: Any, size: int, steps: int, folder: Path) -> float:
    """Tuned: slices of tensors, fused AdamW, and a mean loss that is worked out only when it is logged."""
    optimizer, window, number = torch.optim.AdamW(model.parameters(), fused=True), [], 0
    folder.mkdir()
    with open(folder / "history.jsonl", "w", buffering=1) as history:
        while number < steps:
            rows = torch.randperm(len(data[0]))
            for batch in [*zip(*(part[rows].split(size) for part in data), strict=True)][: steps - number]:
                value, number = loss(model, batch), number + 1
                value.backward()
                optimizer.step()
                optimizer.zero_grad()
                window.append(value.detach())
                if number % 50 == 0:
                    mean, window = torch.stack(window).mean().item(), []
                    history.write(json.dumps({"step": number, "loss": mean}) + "\n")
    torch.save(model.state_dict(), folder / "weights.pt")
    return mean


def with_treadle(model: Any, loss: Any, data: Any, size: int, steps: int, folder: Path, **keywords: Any) -> float:
    optimizer = torch.optim.AdamW(model.parameters())
    run = treadle.fit(model, loss, data, optimizer=optimizer, batch_size=size, steps=steps, run=folder, **keywords)
    return run.metrics["train/loss"]


def folds(contender: str, folder: Path, repeats: int) -> float:
    """The mean held-out accuracy of an MLP 64-64-10 on the digits."""
    (x, y), scores = digits(folder), []
    for number in range(repeats * FOLDS):
        torch.manual_seed(number // FOLDS)
        held = torch.randperm(len(x)) % FOLDS == number % FOLDS
        arguments = (model := mlp(64, 64), classify, (x[~held], y[~held]), FOLD_BATCH, FOLD_STEPS, folder / str(number))
        by_hand(*arguments) if contender == "hand" else with_treadle(*arguments, compile=True)
        scores.append((model(x[held]).argmax(1) == y[held]).float().mean().item())
    return sum(scores) / len(scores)


def measure(name: str, contender: str, text: Path, steps: int, folder: Path) -> tuple[float, float]:
    if contender.startswith("JAX"):
        from bench.costs import small_jax
    torch.manual_seed(0)
    job = JOBS.get(name, JOBS["tabular"])
    model, data, start = job.model(), job.data(text), time.perf_counter()
    if name == "folds":
        result = folds(contender, folder, REPEATS)
    elif contender.startswith("JAX"):
        result = small_jax.train(name, model, data, job.batch_size, steps, contender == "JAX scan")
    else:
        result = (by_hand if contender == "hand" else with_treadle)(
            model, job.loss, data, job.batch_size, steps, folder / "run"
        )
    return time.perf_counter() - start, result


def apart(name: str, contender: str, given: argparse.Namespace, cache: str, threads: str | None = None) -> list[float]:
    command = [sys.executable, "-m", __spec__.name, given.text, name, "--steps", str(given.steps), "--one", contender]
    environment = os.environ | {"TORCHINDUCTOR_CACHE_DIR": cache, "TMPDIR": cache}
    environment |= {"OMP_NUM_THREADS": threads} if threads else {}
    printed = subprocess.run(command, env=environment, capture_output=True, text=True)
    if printed.returncode:
        raise SystemExit(printed.stderr)
    return json.loads(printed.stdout.splitlines()[-1])


def row_of(name: str, given: argparse.Namespace) -> list[Any]:
    with tempfile.TemporaryDirectory() as cache:
        timed = {
            "hand": apart(name, "hand", given, cache, given.hand_threads),
            "cold": apart(name, "Treadle", given, cache),
        }
        for contender in ["warm"] if name == "folds" else ["JAX", "JAX scan"]:
            timed[contender] = apart(name, contender, given, cache)
    seconds = [timed[each][0] if each in timed else "" for each in ("hand", "cold", "warm", "JAX", "JAX scan")]
    return [
        name,
        *seconds,
        timed["hand"][0] / timed["cold"][0],
        " / ".join(f"{each[1]:.3g}" for each in timed.values()),
    ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text")
    parser.add_argument("jobs", nargs="*", default=[*JOBS, "folds"])
    parser.add_argument("--steps", type=int, default=100_000)
    parser.add_argument("--hand-threads", default="1", help="of the hand loop; one is the quickest for such models")
    parser.add_argument("--one", help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.one:
        with tempfile.TemporaryDirectory() as scratch:
            print(json.dumps(measure(given.jobs[0], given.one, Path(given.text), given.steps, Path(scratch))))
    else:
        header = [
            "",
            "hand",
            "Treadle",
            "with a warm cache",
            "JAX",
            "JAX scan",
            "hand ÷ Treadle",
            "last loss, or accuracy",
        ]
        show("Seconds for a whole job", header, (row_of(name, given) for name in given.jobs))
