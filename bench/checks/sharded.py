"""FSDP2 on 1 GB of weights, killed and resumed on 2, 4 and 1 ranks: `python -m bench.checks.sharded`. Linux only.

It checks each rank's peak memory and the bits of the state, and times saving and loading beside torch's own.
"""

import argparse
import multiprocessing
import os
import shutil
import signal
import statistics
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import treadle
from bench.costs.memory import forget_peak, resident
from bench.timing import show

MB = 1e6
SAVED_AT, STEPS = 2, 4


def built(layers: int, width: int):
    """No rank ever holds more than its share, and one layer."""
    with torch.device("meta"):
        model = nn.Sequential(*(nn.Linear(width, width, bias=False) for _ in range(layers)))
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for part in (*model, model):
        fully_shard(part, mesh=mesh)
    torch.manual_seed(dist.get_rank())
    for parameter in model.to_empty(device="cpu").parameters():
        parameter.detach().to_local().normal_(0, width**-0.5)
    return model, torch.optim.AdamW(model.parameters(), 1e-5)


def loop_of(run: Path, model, optimizer, **keywords) -> treadle.Loop:
    data = torch.randn(16, model[0].in_features, generator=torch.Generator().manual_seed(0))
    keywords = {"steps": STEPS, "save": SAVED_AT, "keep": 1, "seed": 0, "precision": "fp32", "quiet": True} | keywords
    state = {"model": model, "optimizer": optimizer}
    return treadle.Loop(data, state=state, batch_size=4, run=run, device="cpu", **keywords)


def checksum(optimizer) -> int:
    """Of the bits of all weights and moments, by row. It does not depend on how they are sharded."""
    total = torch.zeros((), dtype=torch.int64)
    for parameter, state in optimizer.state.items():
        for tensor in (parameter, state["exp_avg"], state["exp_avg_sq"]):
            rows = torch.arange(1, len(tensor) + 1).chunk(dist.get_world_size())[dist.get_rank()]
            sums = tensor.detach().to_local().view(torch.int32).sum(1, dtype=torch.int32)
            total = 31 * total + (sums * rows).sum()
    dist.all_reduce(total)
    return total.item()


def wait_for(run: Path, step: int) -> None:
    while step not in treadle.open(run).checkpoints:
        time.sleep(0.01)


def train(run: Path, layers: int, width: int, killed: bool = False) -> dict:
    forget_peak()
    before, sums = resident(), {}
    model, optimizer = built(layers, width)
    with loop_of(run, model, optimizer) as loop:
        for step in loop:
            if step.number == SAVED_AT + 1:
                sums["saved"] = checksum(optimizer)
            step.update(optimizer, lambda x: (model(x) - x).square().mean())
            if killed and step.number == SAVED_AT + 1:
                wait_for(run, SAVED_AT)
                dist.barrier()
                os.kill(os.getpid(), signal.SIGKILL)
    peak = torch.tensor(resident("VmHWM") - before)
    dist.all_reduce(peak, dist.ReduceOp.MAX)
    return sums | {"end": checksum(optimizer), "peak": peak.item()}


def now() -> float:
    dist.barrier()
    return time.perf_counter()


def timed(folder: Path, layers: int, width: int, rounds: int) -> dict:
    """They take turns. Each one's first save, which takes its memory, is left out."""
    seconds = {name: {"pause": [], "durable": [], "load": []} for name in ("Treadle", "torch")}
    run, theirs = folder / "timed", folder / "torch"
    model, optimizer = built(layers, width)

    def state() -> dict:
        return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))

    start = 0.0
    with loop_of(run, model, optimizer, steps=rounds + 2, save=1) as loop:
        for step in loop:
            if step.number == 1:
                step.update(optimizer, lambda x: (model(x) - x).square().mean())
            else:
                seconds["Treadle"]["pause"].append(now() - start)
                wait_for(run, step.number - 1)
                seconds["Treadle"]["durable"].append(now() - start)
                while len(treadle.open(run).checkpoints) > 1:
                    time.sleep(0.01)
                if dist.get_rank() == 0:
                    shutil.rmtree(theirs, ignore_errors=True)
                    os.sync()
                given, start = state(), now()
                future = dcp.async_save(given, checkpoint_id=theirs)  # it keeps no buffers without an accelerator
                seconds["torch"]["pause"].append(now() - start)
                future.result()
                seconds["torch"]["durable"].append(now() - start)
            start = now()
    del given, future, loop, step
    for _ in range(rounds + 1):
        (model, optimizer), start = built(layers, width), now()
        with loop_of(run, model, optimizer, steps=rounds + 2, save=1):
            seconds["Treadle"]["load"].append(now() - start)
        (model, optimizer), start = built(layers, width), now()
        dcp.load(given := state(), checkpoint_id=theirs)
        set_state_dict(model, optimizer, model_state_dict=given["model"], optim_state_dict=given["optimizer"])
        seconds["torch"]["load"].append(now() - start)
        del given
    return {name: [statistics.median(values[1:]) for values in own.values()] for name, own in seconds.items()}


def as_rank(rank: int, ranks: int, folder: str, results, work, *arguments) -> None:
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=ranks)
    train(Path(folder, "warm"), 2, 8)  # what is imported on first use is not the model's
    result = work(*arguments)
    if rank == 0:
        results.put(result)
    dist.destroy_process_group()


def on_ranks(ranks: int, work, *arguments):
    """The first rank's result, or None if it was killed."""
    context = multiprocessing.get_context("fork")
    with tempfile.TemporaryDirectory() as folder:
        shared = (ranks, folder, results := context.SimpleQueue(), work, *arguments)
        processes = [context.Process(target=as_rank, args=(rank, *shared)) for rank in range(ranks)]
        for process in processes:
            process.start()
        for process in processes:
            process.join()
    return None if results.empty() else results.get()


def copied(source: str, target: str) -> None:
    (os.link if "checkpoints" in source else shutil.copyfile)(source, target)


def main(folder: Path, layers: int, width: int, rounds: int) -> bool:
    whole = on_ranks(2, train, folder / "run", layers, width)
    shutil.rmtree(folder / "run")
    assert on_ranks(2, train, folder / "killed", layers, width, True) is None
    results = {"undisturbed": (2, whole)}
    for ranks in (2, 4, 1):
        shutil.copytree(folder / "killed", folder / "run", copy_function=copied)
        results[f"resumed on {ranks}"] = ranks, on_ranks(ranks, train, folder / "run", layers, width)
        assert f"from step {SAVED_AT}" in (folder / "run/log.txt").read_text()
        shutil.rmtree(folder / "run")
    shutil.rmtree(folder / "killed")
    layer, rows, holds = 4 * width**2, [], True
    for name, (ranks, result) in results.items():
        share, copy = 4 * layers * layer / ranks, 3 * layers * layer / ranks  # weights, gradients and two moments
        beyond, limit = result["peak"] - copy, 1.2 * share + layer
        same = result["saved"] == whole["saved"], result["end"] == whole["end"] if ranks == 2 else "-"
        rows.append([name, ranks, *(round(each / MB) for each in (share, copy, beyond, limit)), *same])
        holds &= beyond <= limit and all(same)
    header = ["", "ranks", "share, MB", "checkpoint's copy", "peak beyond the copy", "limit"]
    title = f"{layers * layer / MB:.0f} MB of weights in {layers} layers, with AdamW"
    show(f"{title}: the fullest rank", [*header, "same bits on resuming", "at the end"], rows)
    seconds = on_ranks(2, timed, folder, layers, width, rounds)
    header = ["", "training waits, s", "until it is on disk", "loading, from the page cache"]
    show(f"{title}: on 2 ranks, median of {rounds}", header, [[name, *own] for name, own in seconds.items()])
    return holds


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=60)
    parser.add_argument("--width", type=int, default=2048)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--folder", help="where to write: it needs 10 times the weights")
    flags = parser.parse_args()
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory(dir=flags.folder) as folder:
        raise SystemExit(0 if main(Path(folder), flags.layers, flags.width, flags.rounds) else "a limit was missed")
