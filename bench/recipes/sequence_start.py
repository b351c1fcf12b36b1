"""How soon `treadle sequence train` takes its first step on a large text, and with how much memory of its own.

python -m bench.recipes.sequence_start
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import treadle
from bench.timing import show


def own_megabytes(pid):
    """Resident memory that is not a view of a file. Linux only."""
    fields = dict(line.split(":", 1) for line in Path(f"/proc/{pid}/status").read_text().splitlines())
    return int(fields["RssAnon"].split()[0]) / 1000


def start(megabytes):
    with tempfile.TemporaryDirectory() as folder:
        text, run = Path(folder, "text.txt"), Path(folder, "run")
        block = np.random.default_rng(0).integers(32, 127, 10**6, np.uint8).tobytes()
        with text.open("wb") as file:
            file.writelines([block] * megabytes)
            os.fsync(file.fileno())
        began, peak = time.perf_counter(), 0.0
        command = ["treadle", "sequence", "train", "--data", text, "--run", run, "--log", "1", "--quiet"]
        with subprocess.Popen([sys.executable, "-m", *command]) as process:
            while not ((run / "history.jsonl").exists() and any(row["step"] for row in treadle.open(run).history)):
                if process.poll() is not None:
                    raise RuntimeError("training ended before its first step")
                peak = max(peak, own_megabytes(process.pid))
                time.sleep(0.02)
            seconds = time.perf_counter() - began
            process.kill()
        return megabytes, seconds, peak


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, nargs="+", default=[1, 1000])
    rows = map(start, parser.parse_args().megabytes)
    show("To the first logged step, file in the page cache", ["text, MB", "seconds", "peak own memory, MB"], rows)
