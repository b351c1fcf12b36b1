"""Peak copies of the weights on Linux, and the time to extend a run: `python -m bench.costs.memory`."""

import argparse
import multiprocessing
import re
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
from torch import nn

import treadle
from bench.timing import show


def resident(name: str = "VmRSS") -> int:
    """This process's bytes of memory: now, or with "VmHWM" at their peak."""
    return 1024 * int(re.search(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def forget_peak() -> None:
    Path("/proc/self/clear_refs").write_text("5")


def train(run: str, layers: int, width: int, steps: int) -> None:
    torch.manual_seed(0)
    model, data = nn.Sequential(*(nn.Linear(width, width, bias=False) for _ in range(layers))), torch.randn(2, width)
    optimizer = torch.optim.AdamW(model.parameters())
    keywords = {"valid": data, "validate": 1, "average": 0.9, "precision": "fp32", "compile": False, "device": "cpu"}
    treadle.fit(
        model, lambda model, x: model(x).square().mean(), data, optimizer=optimizer, batch_size=2, steps=steps,
        run=run, save=1, seed=0, quiet=True, **keywords,
    )  # fmt: skip


def peak_copies(run: str, layers: int, steps: int) -> float:
    train(f"{run}-warm-{steps}", 2, 8, 2)  # what is imported on first use is no copy
    forget_peak()
    before = resident()
    train(run, layers, 1024, steps)
    return (resident("VmHWM") - before) / (layers * 4 * 1024**2)


def seconds_to_extend(run: str, tensors: int) -> float:
    train(run, tensors, 2, 1)
    start = time.process_time()
    train(run, tensors, 2, 2)
    return time.process_time() - start


def apart(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:
        return process.submit(function, *arguments).result()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=64, help="of 4 MiB each")
    parser.add_argument("--tensors", type=int, default=1000)
    flags = parser.parse_args()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        train(f"{folder}/warm", 2, 2, 1)
        peaks = [apart(peak_copies, f"{folder}/large", flags.layers, steps) for steps in (3, 6)]
        times = [apart(seconds_to_extend, f"{folder}/{n}", n) for n in (flags.tensors, 10 * flags.tensors)]
    show(f"Peak copies of {4 * flags.layers} MiB of weights, with AdamW and average", ["fresh", "resumed"], [peaks])
    header = [f"{flags.tensors} tensors", f"{10 * flags.tensors} tensors", "ratio"]
    show("CPU seconds to extend a run by a step", header, [[*times, times[1] / times[0]]])
