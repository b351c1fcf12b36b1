"""How soon each command answers `--help`, and how soon each recipe's default has taken its first step.

python -m bench.costs.starts [--rounds 3] [--only help import steps] [--commands classify "cells search"]
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial

from bench.timing import interleaved, show
from treadle.cli.commands import COMMANDS

TRAINING = (
    "classify",
    "sequence train",
    "cells search",
    "cells train",
    "widths train",
    "widths search",
    "driving train",
)
# A step of a loop inside the command's own, as the width search has, counts: training has begun.
FIRST_STEP = """
import json, os, sys, time
marks = [time.perf_counter()]
import torch
marks.append(time.perf_counter())
import treadle.cli

def first_step(loop, steps=treadle.Loop.__iter__):
    for step in steps(loop):
        marks[2:] = [time.perf_counter()]
        yield step
        print(json.dumps([*marks, time.perf_counter()]), flush=True)
        os._exit(0)

treadle.Loop.__iter__ = first_step
sys.exit(treadle.cli.main([*sys.argv[1:], "--quiet"]))
"""


def python(*arguments):
    with tempfile.TemporaryDirectory() as folder:
        return subprocess.run([sys.executable, *arguments], cwd=folder, stdout=subprocess.PIPE, check=True).stdout


def help_seconds(command):
    began = time.perf_counter()
    python("-m", "treadle", *command.split(), "--help")
    return time.perf_counter() - began


def first_step(command):
    began, imported, entered, ended = json.loads(python("-c", FIRST_STEP, *command.split()).splitlines()[-1])
    return imported - began, entered - imported, ended - imported


def helps(commands, rounds):
    seconds = interleaved({name: partial(help_seconds, name) for name in ["", *(commands or COMMANDS)]}, rounds)
    rows = [(" ".join(["treadle", *name.split(), "--help"]), each) for name, each in seconds.items()]
    show("Help, for the whole process", ["command", "seconds"], rows)


def importing(commands, rounds):
    program = "import torch, time; t = time.perf_counter(); from treadle import fit; print(time.perf_counter() - t)"
    seconds = interleaved({"from treadle import fit": lambda: float(python("-c", program))}, rounds)
    show("After import torch", ["statement", "seconds"], seconds.items())


def steps(commands, rounds):
    taken = [{name: first_step(name) for name in commands or TRAINING} for _ in range(rounds)]
    rows = [(name, *map(statistics.median, zip(*(each[name] for each in taken), strict=True))) for name in taken[0]]
    header = ["command", "import torch", "from then to the first step's start", "to its end"]
    show("Seconds to the first step", header, rows)


if __name__ == "__main__":
    parts = {"help": helps, "import": importing, "steps": steps}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--commands", nargs="+", choices=COMMANDS)
    chosen = parser.parse_args()
    for part in chosen.only:
        parts[part](chosen.commands, chosen.rounds)
