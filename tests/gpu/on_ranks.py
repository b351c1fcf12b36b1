"""Cases that each rank runs in turn. Where there is one GPU only, there is one rank."""

import gc
import json
import os
import sys
import traceback
from contextlib import nullcontext, suppress
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from gpu.devices import SIMULATED, memory_limit, peak_memory, waits_forbidden
from gpu.programs import FEATURES, MIB, SGD, editing, heavy, hungry, plain_loop, pooled, with_feature
from harness import loss, net, signal_at, table, train, untimed
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard
from torch.testing import assert_close

import treadle
from treadle.trees import gathered

RANK, RANKS = int(os.environ.get("RANK", 0)), min(2, torch.cuda.device_count())
fit = partial(train, device=None, compile=False)


def no_step_waits():
    for feature in FEATURES:
        with waits_forbidden(3, 9) as hook:
            model = with_feature(feature, hook, steps=10)[0]
        assert next(model.parameters()).device == torch.device("cuda", RANK)


def the_peak_is_a_plain_loops():
    for optimizer, average in (SGD, 0.9), (torch.optim.AdamW, None):
        large = partial(heavy, 1024, 16)  # of several buckets
        plain = peak_memory(lambda: plain_loop(large(), optimizer, average, steps=2))  # noqa: B023
        keywords = {"make_optimizer": optimizer, "average": average, "steps": 3, "valid": table(9)}
        ours = peak_memory(lambda: fit(False, model=large(), **keywords))  # noqa: B023
        assert ours < 1.1 * plain, (ours, plain)


def auto_halves_on_all_ranks_when_one_runs_out():
    def go(run, hook=(), noisy=True, appetites=(16 * MIB, 32 * MIB), **keywords):
        defaults = {"batch_size": 20 * RANKS, "steps": 6, "micro_batch_size": "auto", "valid": table(41, 1)}
        keywords = defaults | {"loss": editing, "make_optimizer": SGD, "validate": 2, "hooks": hook} | keywords
        return fit(run, table(80), model=hungry(noisy, *appetites), **keywords)

    whole = go("whole", noisy=False, appetites=(0, 0), micro_batch_size=None)
    with memory_limit(120 * MIB) if RANK == RANKS - 1 else nullcontext():
        halved, straight = go("halved", noisy=False), go("straight")
        with suppress(SystemExit):
            go("stopped", signal_at(3))
    assert_close(halved[0].state_dict(), whole[0].state_dict())
    assert_close(halved[2].metrics, whole[2].metrics, rtol=1e-5, atol=0)
    plan = halved[2].plan
    assert RANK or (plan["micro_batches"][-1][1], plan["valid_micro_batches"][-1][1]) == (5, 3)
    resumed = go("stopped")
    assert_close(resumed[0].state_dict(), straight[0].state_dict(), rtol=0, atol=0)
    assert RANK or untimed(resumed[2]) == untimed(straight[2])


def a_users_grad_scaler_skips_on_all_ranks():
    for make in SGD, partial(torch.optim.AdamW, lr=0.01, fused=True):
        model, plain, data = net().cuda(), net().cuda(), table(8)
        state = {"model": model, "optimizer": (optimizer := make(model.parameters()))}
        scaler = state["scaler"] = torch.amp.GradScaler(init_scale=256)
        with treadle.Loop(data, state=state, batch_size=8, steps=5, clip=0.3, run=False, quiet=True) as loop:
            for step in loop:
                optimizer.zero_grad()
                boost = torch.inf if step.number == 3 and RANK == RANKS - 1 else 1
                scaler.scale(loss(model, step.batch)["loss"] * boost).backward()
                scaler.step(optimizer)
                scaler.update()
        assert_close(model.state_dict(), by_hand(plain, make, data, steps=4), rtol=1e-4, atol=1e-5)


def by_hand(model, make_optimizer, data, steps, average=None):
    """The weights after so many clipped steps on all the data."""
    optimizer, device = make_optimizer(model.parameters()), next(model.parameters()).device
    averaged = torch.optim.swa_utils.AveragedModel(model, multi_avg_fn=torch.optim.swa_utils.get_ema_multi_avg_fn(0.5))
    for _ in range(steps):
        optimizer.zero_grad()
        loss(model, [part.to(device) for part in data])["loss"].backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.3)
        optimizer.step()
        averaged.update_parameters(model)
    return (averaged.module if average else model).state_dict()


def sharded(model, **keywords):
    for layer in model:
        if list(layer.parameters()):
            fully_shard(layer, **keywords)
    return fully_shard(model, **keywords)


def whole_weights(model):
    return {name: gathered(value).cpu() for name, value in model.state_dict().items()}


def assert_sharded_trains(name, make, policy=None, **keywords):
    def go(run, hook=lambda step: None):
        model = sharded(make(), **policy or {})
        place = next(model.parameters()).device
        more = {"batch_size": 9, "steps": 6, "clip": 0.3, "average": 0.5, "valid": table(13), "validate": 2}
        hooks = [hook, treadle.Monitor([treadle.ParameterNorm(model)])]
        run = fit(run, table(9), model=model, make_optimizer=SGD, hooks=hooks, **more | keywords)[2]
        assert next(model.parameters()).device == place
        return whole_weights(model), run.metrics

    (weights, metrics), plain = go(name), make()
    assert_close(weights, by_hand(plain, SGD, table(9), 6, average=0.5), rtol=1e-3, atol=1e-4)
    plain.load_state_dict(weights)
    assert_close(metrics["valid/loss"], loss(plain, table(13))["loss"].item(), rtol=1e-3, atol=0)
    with suppress(SystemExit):
        go(f"{name} stopped", signal_at(3))
    assert_close(go(f"{name} stopped"), (weights, metrics), rtol=0, atol=1e-6 if make is pooled else 0)


def fsdp_trains_with_a_backward_that_is_not_deterministic():
    assert_sharded_trains("pooled", pooled)
    assert RANK or "adaptive_avg_pool2d_backward" in Path("pooled/log.txt").read_text()


def fsdp_offloads_to_the_cpu():
    assert_sharded_trains("offloaded", net, {"offload_policy": CPUOffloadPolicy()})


def fsdp_takes_micro_batches():
    def watched(model, batch):
        assert len(batch[0]) <= 2
        return loss(model, batch)

    assert_sharded_trains("split", net, micro_batch_size=2, loss=watched)


def fsdp_does_not_wait():
    with waits_forbidden(2, 7) as hook:
        fit(False, model=sharded(net()), steps=8, log=8, clip=1.0, average=0.9, accumulate=2, hooks=hook)


def an_fsdp_resume_grows_neither_on_the_device_nor_on_the_host():
    def on_host():
        gc.collect()
        tensors = (each for each in gc.get_objects() if type(each) is torch.Tensor and each.is_cpu)
        return sum(each.nbytes for each in tensors if each.layout == torch.strided)

    def go(steps):
        def note(step):
            if step.number == steps:
                held.append(on_host() - before)

        before = on_host()
        return peak_memory(lambda: fit("large", model=sharded(heavy()), steps=steps, average=0.9, hooks=note))

    held, size = [], sum(parameter.nbytes for parameter in heavy().parameters())
    fresh, resumed = go(3), go(6)
    assert resumed < 1.1 * fresh and held[1] < held[0] + size / 10, (fresh, resumed, held, size)


def generated_programs_match_the_plain_loop():
    from differential.check import check
    from differential.program import generate

    for seed in range(100, 106):
        check(generate(seed, ["sparse_embedding"] * SIMULATED, ranks=RANKS), "cuda")


CASES = [
    no_step_waits,
    the_peak_is_a_plain_loops,
    auto_halves_on_all_ranks_when_one_runs_out,
    a_users_grad_scaler_skips_on_all_ranks,
    fsdp_trains_with_a_backward_that_is_not_deterministic,
    fsdp_offloads_to_the_cpu,
    fsdp_takes_micro_batches,
    fsdp_does_not_wait,
    an_fsdp_resume_grows_neither_on_the_device_nor_on_the_host,
    generated_programs_match_the_plain_loop,
]


def leave_alone():
    """NCCL would hang in `destroy_process_group` while a peer is inside a collective."""
    dist.destroy_process_group = lambda: Path(f"destroyed-{RANK}").touch()
    fit(False, hooks=lambda step: RANK == RANKS - 1 and sys.exit(3))


if __name__ == "__main__":
    torch.cuda.set_device(RANK)
    with open(f"rank-{RANK}.jsonl", "w") as log:
        for case in CASES:
            try:
                case()
                failure = None
            except Exception:
                failure = traceback.format_exc()
            print(json.dumps([case.__name__, failure]), file=log, flush=True)
    leave_alone()
