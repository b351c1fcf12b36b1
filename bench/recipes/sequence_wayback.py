"""Wayback beside a stack that has at least as much activation memory, on real text and speech.

    python -m bench.recipes.sequence_wayback speaker input.txt
    python -m bench.recipes.sequence_wayback bits input.txt
    python -m bench.recipes.sequence_wayback bits /usr/share/asterisk/sounds/en/digits

`speaker` reads a long speech from Tiny Shakespeare, and at step 128 asks who of 8 is speaking. The name stands in the
text, from one of the first 16 steps. `bits` is the recipe's own task, the next symbol.
"""

import argparse
import json
import re
import tempfile
import time
from collections import Counter
from pathlib import Path

import numpy as np
import torch

from bench.recipes.sequence_memory import answered, step_memory
from bench.timing import show
from treadle.recipes import sequence
from treadle.recipes.sequence import Train
from treadle.recipes.sequence.task import Task

READ, SPEAKERS, SHIFTS = 128, 8, 16
SPEAKER = {
    "wayback": {"cell": "gru", "periods": [1, 8], "boundaries": [8, 16], "batch_size": 32, "steps": 400},
    "stack": {"cell": "gru", "boundaries": [16], "batch_size": 32, "steps": 400},
}
BITS = {
    "wayback": {"periods": [1, 4], "boundaries": [16, 16]},
    "stack": {"boundaries": [16]},
}


def speeches(data):
    """Training, validation and test episodes, which share no speech, and the count of classes."""
    _, classes = np.unique(np.fromfile(data, np.uint8), return_inverse=True)
    pattern = rb"(?<=\n\n)([A-Z][^\n]*):\n(?:[^\n]+\n)+"
    long = [found for found in re.finditer(pattern, Path(data).read_bytes()) if len(found[0]) >= READ - 1]
    names = [name for name, _ in Counter(found[1] for found in long).most_common(SPEAKERS)]
    ask, parts = int(classes.max()) + 1, ([], [], [])
    for index, found in enumerate(found for found in long if found[1] in names):
        for start in range(found.start() - SHIFTS + 1, found.start() + 1):
            episode = np.append(classes[start : start + READ - 1], [ask, names.index(found[1])])
            parts[{8: 1, 9: 2, 4: 2}.get(index % 10, 0)].append(episode)
    return parts, ask + 1


def speaker(data, values, seed):
    (train, *scored), classes = speeches(data)
    settings = Train(**{"widths": [32, 32], "io_sizes": [], "weight_decay": 0.02} | values, seed=seed)
    (valid, test), seconds = answered(settings, classes, train, *scored)
    return step_memory(settings, classes), seconds, valid["recall"], test["recall"]


def bits(data, values, seed):
    start, shared = time.process_time(), {"widths": [64, 64], "io_sizes": [64], "batch_size": 32, "steps": 500}
    with tempfile.TemporaryDirectory() as folder:
        quiet = {"sample_rate": 8000, "sample_every": 0, "validate": 10**6, "device": "cpu", "quiet": True}
        settings = Train(**shared | values, **quiet, data=data, seed=seed, run=Path(folder), precision="fp32")
        run = sequence.train(settings)
        seconds, classes = time.process_time() - start, len(Task.of(run).alphabet)
        return step_memory(settings, classes), seconds, run.metrics["valid/bpc"], run.metrics["test/bpc"]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("task", choices=["speaker", "bits"])
    parser.add_argument("data")
    parser.add_argument("--stack", type=json.loads, default={}, help="other settings for the stack, as JSON")
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3], help="the settings were tuned with 0")
    flags = parser.parse_args()
    torch.set_num_threads(1)
    measure, models = (speaker, SPEAKER) if flags.task == "speaker" else (bits, BITS)
    models = models | {"stack": models["stack"] | flags.stack}
    rows = ((name, seed, *measure(flags.data, values, seed)) for name, values in models.items() for seed in flags.seeds)
    title = "Share of speakers named rightly" if flags.task == "speaker" else "Bits for each symbol"
    show(title, ["model", "seed", "MiB", "CPU seconds", "validation", "test"], rows)


if __name__ == "__main__":
    main()
