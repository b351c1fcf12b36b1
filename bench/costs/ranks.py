"""ResNet-20 on two one-thread ranks, against hand-written DDP and against one rank: `python -m bench.costs.ranks`."""

import argparse
import multiprocessing
import os
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import partial
from itertools import pairwise

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.nn.parallel import DistributedDataParallel

import treadle
from bench.timing import interleaved, show
from treadle.vision import ResNet20

BATCH = 128
WARM_UP = 3


def parts(steps: int):
    torch.manual_seed(0)
    data = torch.randn(steps * BATCH, 3, 32, 32), torch.randint(10, (steps * BATCH,))
    return ResNet20(), data


def loss(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])


def by_treadle(steps: int, precision: str) -> list[float]:
    model, data = parts(steps)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    ends = []
    keywords = {"precision": precision, "compile": False, "device": "cpu", "run": False, "quiet": True, "seed": 0}
    keywords["channels_last"] = True  # as in the hand loop
    hooks = [lambda _: ends.append(time.perf_counter())]
    treadle.fit(model, loss, data, optimizer=optimizer, batch_size=BATCH, steps=steps, hooks=hooks, **keywords)
    return ends


def by_hand(steps: int, precision: str) -> list[float]:
    model, (images, labels) = parts(steps)
    model, images = model.to(memory_format=torch.channels_last), images.contiguous(memory_format=torch.channels_last)
    rank, ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    if ranks > 1:
        model = DistributedDataParallel(model, broadcast_buffers=False, gradient_as_bucket_view=True, static_graph=True)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9, fused=True)
    ends = []
    for batch in torch.randperm(len(labels)).split(BATCH):
        mine = batch[rank::ranks]
        with torch.autocast("cpu", torch.bfloat16, enabled=precision == "bf16"):
            value = loss(model, (images[mine], labels[mine]))
        optimizer.zero_grad()
        value.backward()
        optimizer.step()
        ends.append(time.perf_counter())
    return ends


def join(rank: int, ranks: int, store: str) -> None:
    torch.set_num_threads(1)
    if ranks > 1:
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(ranks), GLOO_SOCKET_IFNAME="lo")
        dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=ranks)


def step_seconds(processes: list[ProcessPoolExecutor], train, steps: int, precision: str) -> float:
    running = [process.submit(train, WARM_UP + steps, precision) for process in processes]
    ends = [each.result() for each in running][0][WARM_UP - 1 :]  # noqa: RUF015
    return statistics.median(after - before for before, after in pairwise(ends))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--precision", choices=["fp32", "bf16"], default="bf16")
    flags = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)
    with ExitStack() as stack:
        store = f"{stack.enter_context(tempfile.TemporaryDirectory())}/store"
        start = partial(ProcessPoolExecutor, 1, multiprocessing.get_context("spawn"), join)
        groups = {ranks: [stack.enter_context(start((r, ranks, store))) for r in range(ranks)] for ranks in (1, 2)}
        contenders = {
            f"{name} {ranks}": partial(step_seconds, group, train, flags.steps, flags.precision)
            for ranks, group in groups.items()
            for name, train in {"Treadle": by_treadle, "Hand-written": by_hand}.items()
        }
        seconds = interleaved(contenders, flags.rounds)
    pairs = {name: (seconds[f"{name} 1"], seconds[f"{name} 2"]) for name in ("Treadle", "Hand-written")}
    show(
        f"ResNet-20, batch {BATCH} over all ranks, {flags.precision}, eager, median of {flags.rounds}",
        ["", "one rank, ms a step", "two ranks", "gain"],
        [[name, 1000 * one, 1000 * two, one / two] for name, (one, two) in pairs.items()],
    )
