"""Time to accuracy of `treadle classify`: python -m bench.recipes.classify (other flags go to the command)

Each run is a new process with an empty compiler cache, timed from its start to its exit.
ResNet-20 trains again with one more epoch in its cycle, until it reaches the target.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import treadle
from bench.timing import show

TARGET = 0.93
MOST_PEER_EPOCHS = 12
CONTENDERS = ("digits", "fast", "resnet20")


class Result(NamedTuple):
    name: str
    seed: int
    epochs: int | None
    accuracy: float
    """On the test images, or where there are none, on the validation images."""
    seconds: float
    precision: str


def classify(name: str, seed: int, flags: list[str]) -> Result:
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "treadle", "classify", "--quiet", f"--run={folder}/run", f"--seed={seed}"]
        start = time.perf_counter()
        subprocess.run([*command, *flags], check=True, env=os.environ | {"TORCHINDUCTOR_CACHE_DIR": f"{folder}/cache"})
        seconds = time.perf_counter() - start
        run = treadle.open(Path(folder, "run"))
        epochs = run.notes["settings"]["epochs"]
        accuracy = run.metrics.get("test/accuracy", run.metrics["valid/accuracy"])
        result = Result(name, seed, epochs, accuracy, seconds, run.plan["precision"])
        print(result, file=sys.stderr)
        return result


def peer(seed: int, first_epochs: int, flags: list[str]) -> Iterator[Result]:
    for epochs in range(first_epochs, MOST_PEER_EPOCHS + 1):
        yield (result := classify("resnet20", seed, ["--model=resnet20", f"--epochs={epochs}", *flags]))
        if result.accuracy >= TARGET:
            return


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=CONTENDERS, default=CONTENDERS)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--peer-seeds", nargs="+", type=int, help="by default the same as --seeds")
    parser.add_argument("--peer-epochs", type=int, default=3, help="the shortest cycle to try")
    parser.add_argument("--device", default="cpu")
    chosen, extra = parser.parse_known_args()
    flags = [f"--device={chosen.device}", *extra]
    fashion = ["--data=fashion-mnist", *flags]
    results = []
    for seed in chosen.seeds:
        if "digits" in chosen.only:
            results.append(classify("digits", seed, flags))
        if "fast" in chosen.only:
            results.append(classify("fast", seed, fashion))
        if "resnet20" in chosen.only and seed in (chosen.peer_seeds or chosen.seeds):
            results += peer(seed, chosen.peer_epochs, ["--batch-size=128", *fashion])
    show("treadle classify", Result._fields, results, chosen.device)
    fast = [result for result in results if result.name == "fast"]
    reached = [result.seconds for result in results if result.name == "resnet20" and result.accuracy >= TARGET]
    if fast and reached and all(result.accuracy >= TARGET for result in fast):
        ratio = min(reached) / statistics.median(result.seconds for result in fast)
        print(f"\nThe fast net's median run reaches {TARGET} {ratio:.2f}x sooner than ResNet-20's shortest.")


if __name__ == "__main__":
    main()
