"""SIGKILL of runs on S3, each followed by the loss of the machine: `python -m bench.checks.bucket [--kills 100]`.

Every run must end bit for bit like an undisturbed local one. After each kill the bucket is read with boto3 alone:
each checkpoint in it must be whole, and the newest no older than before.
"""

import argparse
import json
import multiprocessing
import os
import random
import shutil
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from xxhash import xxh128

from bench.checks.kills import Augmented, fit_noisy
from bench.checks.s3_server import BUCKET, DROPPING, FAILING, UP, Server, client, objects, s3_server
from bench.timing import show
from treadle.trees import on_tensors

STEPS, STEP_SECONDS = 300, 0.03
MOMENTS = ["starting", "training", "an upload", "an upload", "an outage"]


def train(run: str | Path, on_step: Callable[[], None] = lambda: None) -> object:
    """Returns all that must be the same."""
    done, optimizer = fit_noisy(Augmented(), run=run, steps=STEPS, compile=False, hooks=lambda step: on_step())
    weights = [done.weights(which, raw=raw) for which in ("last", "best") for raw in (False, True)]
    history = [{name: value for name, value in row.items() if not name.startswith("time/")} for row in done.history]
    return on_tensors(torch.Tensor.tolist, [weights, optimizer.state_dict()["state"]]), history, done.checkpoints


def attempt(url: str, server: Server, moment: str | None, draw: random.Random) -> bool:
    """Whether the process was killed before it could finish."""
    steps = multiprocessing.RawValue("i", 0)

    def on_step() -> None:
        steps.value += 1
        time.sleep(STEP_SECONDS * bool(moment))

    def wait_for(condition: Callable[[], object]) -> None:
        while process.is_alive() and not condition():
            time.sleep(0.005)

    process = multiprocessing.get_context("fork").Process(target=train, args=(url, on_step))
    process.start()
    if moment != "starting":
        wait_for(lambda: steps.value)
    if moment == "an upload":
        server.hold_at.value = draw.randint(1, 30)
        wait_for(lambda: server.holding.value)
    elif moment == "an outage":  # one that passes, and then one that it dies in
        for _ in range(2):
            server.state.value = UP
            process.join(draw.uniform(0, 1))
            server.refused.value, server.state.value = 0, draw.choice([DROPPING, FAILING])
            wait_for(lambda: server.refused.value)
    else:
        process.join(moment and draw.uniform(0, 1 if moment == "starting" else 3))
    process.kill()
    process.join()
    server.hold_at.value, server.holding.value, server.state.value = 0, False, UP
    shutil.rmtree(os.environ["TREADLE_CACHE"], ignore_errors=True)
    if process.exitcode not in (0, -9):
        raise SystemExit(f"the run at {url} failed")
    return process.exitcode == -9


def inspect(s3: Any, name: str) -> tuple[int, int, int]:
    """The step of the newest checkpoint, how many there are, and how many are not whole."""

    def read(key: str) -> bytes:
        return s3.get_object(Bucket=BUCKET, Key=key)["Body"].read()

    manifests = objects(s3, f"{name}/manifests/")
    files = json.loads(read(max(manifests)))["files"] if manifests else {}
    steps, partial = [], 0
    for checkpoint in {file.rpartition("/")[0] for file in files if file.startswith("checkpoints/")}:
        try:
            inside = {file: pieces for file, pieces in files.items() if file.startswith(f"{checkpoint}/")}
            found = {file: b"".join(read(f"{name}/{key}") for key, *_ in pieces) for file, pieces in inside.items()}
            facts = json.loads(found[f"{checkpoint}/manifest.json"])
            sums = {file: xxh128(found[f"{checkpoint}/{file}"]).hexdigest() for file in facts["files"]}
            partial += sums != {file: listed["xxh128"] for file, listed in facts["files"].items()}
            steps.append(facts["step"])
        except (KeyError, s3.exceptions.NoSuchKey):
            partial += 1
    return max(steps, default=0), len(steps), partial


def main(wanted: int, scratch: Path) -> bool:
    expected, draw = train(scratch / "straight"), random.Random(0)
    kills, counts = Counter[str](), Counter[str]()
    with s3_server() as server:
        s3 = client()
        while kills.total() < wanted:
            counts["runs"] += 1
            name, before = f"run{counts['runs']}", 0
            url = f"s3://{BUCKET}/{name}"
            while attempt(url, server, moment := draw.choice(MOMENTS) if kills.total() < wanted else None, draw):
                kills[str(moment)] += 1
                newest, whole, partial = inspect(s3, name)
                counts.update({"steps back": newest < before, "checkpoints read": whole, "partial": partial})
                before = newest
                print(f"kill {kills.total()}, during {moment}: {name} is at step {newest}", flush=True)
            counts["runs that differ"] += train(url, finished_already) != expected
            shutil.rmtree(os.environ["TREADLE_CACHE"])
    header = ["runs", "runs that differ", "checkpoints read", "partial", "steps back"]
    row = [kills.total(), kills["an upload"], kills["an outage"], *(counts[name] for name in header)]
    show("SIGKILL on S3, with the local folder wiped", ["kills", "in an upload", "in an outage", *header], [row])
    return not (counts["runs that differ"] or counts["partial"] or counts["steps back"])


def finished_already() -> None:
    raise SystemExit("a run finished, but its end was not in the bucket")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    torch.set_num_threads(1)
    import s3fs  # noqa: F401 (so that each forked attempt starts with it)

    with tempfile.TemporaryDirectory() as folder:
        os.environ["TREADLE_CACHE"] = f"{folder}/cache"
        raise SystemExit(not main(parser.parse_args().kills, Path(folder)))
