"""Compiled updates on a GPU: their memory, and CUDA graphs."""

import gc
from collections import Counter
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from gpu.devices import SIMULATED, memory_limit, peak_memory, real_only, waits_forbidden
from harness import Crash, assert_identical, crash_at, loss, net, table, train
from torch import nn
from torch.testing import assert_close

import treadle

SGD = partial(torch.optim.SGD, lr=0.1)
MIB = 1 << 20
on_gpu = partial(train, device="cuda", compile=True)


def compiled_from(result):
    plan = result[2].plan["updates"]["optimizer"]
    return plan["compile_from"] or plan["why"]


@pytest.fixture
def launches(monkeypatch):
    """Counts torch's captures and replays. Under "before", it takes what is to run before each, by name."""
    seen = Counter(before={})

    class Counted(torch.cuda.CUDAGraph):
        def capture_begin(self, *pool, **keywords):
            seen["captures"] += 1
            seen["before"].get("capture", bool)()
            super().capture_begin(*pool, **keywords)

        def capture_end(self):
            seen["before"].pop("end", bool)()
            super().capture_end()

        def replay(self):
            seen["replays"] += 1
            seen["before"].get("replay", bool)()
            super().replay()

    monkeypatch.setattr(torch.cuda, "CUDAGraph", Counted)
    return seen


def fail():
    raise RuntimeError("the driver refuses")


@pytest.mark.parametrize(("precision", "accumulate"), [("fp32", 1), ("fp16", 3)])
def test_replays_give_the_bits_of_the_code_and_may_fail_at_any_time(launches, precision, accumulate):
    go = partial(on_gpu, False, table(48), steps=8, clip=1.0, precision=precision, accumulate=accumulate, log=8)
    with waits_forbidden(2, 7) as hook:
        replayed = go(hooks=hook)
    assert (compiled_from(replayed), launches["captures"]) == (2, 1)
    assert launches["replays"] == 1 + 7 * accumulate  # the check's, and each batch's after the first step
    assert_close(replayed[0].state_dict(), go(compile=False)[0].state_dict(), rtol=0.05, atol=0.02)
    for failing in ("replay", "capture"):
        launches["replays"] = 0
        launches["before"] = {failing: lambda: launches["replays"] in (0, 4) and fail()}
        assert_identical(replayed, other := go())
        assert (compiled_from(other), launches["replays"]) == (2, 4 if failing == "replay" else 0)


@real_only
def test_a_capture_that_cuda_has_spoiled_leaves_the_run_and_the_process_whole(launches):
    def spoil():
        torch.cuda.set_sync_debug_mode("default")
        with pytest.raises(RuntimeError):
            torch.cuda.current_stream().synchronize()

    launches["before"]["end"] = spoil
    spoiled = on_gpu(False, steps=5)
    assert (compiled_from(spoiled), launches["replays"]) == (2, 0)
    assert_identical(spoiled, on_gpu(False, steps=5))
    assert launches["replays"] == 5


def test_the_check_sees_a_replay(launches, monkeypatch):
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: None)
    result = on_gpu(False, steps=4)
    assert "other values" in compiled_from(result)
    assert_identical(result, on_gpu(False, steps=4, compile=False))


def test_a_loss_that_waits_for_the_device_is_compiled_but_not_replayed(launches):
    def solved(model, batch):
        logits = model(batch[0])
        return F.cross_entropy(logits / torch.linalg.eigvalsh((logits.T @ logits).detach())[-1], batch[1])

    go = partial(on_gpu, False, table(48), loss=solved, steps=5, make_optimizer=SGD)
    result = go()
    assert compiled_from(result) == 2
    assert_close(result[0].state_dict(), go(compile=False)[0].state_dict(), rtol=1e-3, atol=1e-4)
    assert SIMULATED or launches["replays"] == 0
    torch.cuda.empty_cache()


class Centered(nn.Module):
    """It assigns a buffer and an attribute, as a running statistic often is."""

    def __init__(self):
        super().__init__()
        self.net, self.last = net(), None
        self.register_buffer("center", torch.zeros(3))

    def forward(self, x):
        out = self.net(x)
        self.last, centered = out.detach(), out - self.center
        self.center = 0.9 * self.center + 0.1 * out.detach().mean(0)
        return centered


@pytest.mark.parametrize("keeps_gradients", [False, True])
def test_nothing_that_is_kept_is_written_over(launches, keeps_gradients):
    def go(compile):
        model, kept = Centered(), []

        def keep(step):
            kept.append([model.center, model.last, step.values["loss"]])
            kept.append([model.net[0].weight.grad[0]] if keeps_gradients and step.number == 5 else [])

        result = on_gpu(False, table(48), model=model, make_optimizer=SGD, steps=8, hooks=keep, compile=compile)
        return compiled_from(result), kept

    start, kept = go(True)
    assert (start, launches["captures"], launches["replays"]) == (2, 2, 5 if keeps_gradients else 8)
    assert_close(kept, go(False)[1], rtol=1e-3, atol=1e-4)


def test_a_buffer_that_the_graph_writes_to_may_be_replaced(launches):
    def go(compile):
        model = nn.Sequential(nn.BatchNorm1d(4), net())

        def replace(step):
            if step.number == 4:
                model[0].running_mean = model[0].running_mean + 1

        return on_gpu(False, table(48), model=model, make_optimizer=SGD, steps=8, hooks=replace, compile=compile)

    result = go(True)
    assert (compiled_from(result), launches["captures"], launches["replays"]) == (2, 2, 8)
    assert_close(result[0].state_dict(), go(False)[0].state_dict(), rtol=1e-3, atol=1e-4)


def test_what_the_host_draws_is_never_replayed(launches):
    def scaled(model, batch):
        return loss(model, batch)["loss"] * torch.rand(())

    go = partial(on_gpu, False, table(48), loss=scaled, steps=6, make_optimizer=SGD)
    result = go(model=net())
    assert (compiled_from(result), launches["captures"]) == (2, 0)
    assert_close(result[0].state_dict(), go(model=net(), compile=False)[0].state_dict(), rtol=1e-3, atol=1e-4)


def test_batches_of_many_lengths_are_not_captured(launches):
    def pooled(model, batch):
        return F.cross_entropy(model(batch[0]).mean(1), batch[1])

    data = [(table(8 * length)[0].view(8, length, 4), table(8)[1]) for length in (3, 5, 4, 7, 6, 9)]
    go = partial(on_gpu, False, data, loss=pooled, epochs=1, batch_size=None, make_optimizer=SGD)
    result = go(model=net())
    assert (compiled_from(result), launches["captures"]) == (2, 0)
    assert_close(result[0].state_dict(), go(model=net(), compile=False)[0].state_dict(), rtol=1e-3, atol=1e-4)


WIDTH = 256 if SIMULATED else 2048  # on a real GPU, the weights must dwarf cuBLAS's workspaces


def deep(frozen=False):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, WIDTH), *(nn.Linear(WIDTH, WIDTH) for _ in range(12)), nn.Linear(WIDTH, 3))
    model[:-2].requires_grad_(not frozen)
    return model


@pytest.mark.parametrize(("frozen", "accumulate"), [(False, 1), (True, 1), (False, 2)])
def test_a_compiled_run_and_its_check_take_a_plain_loops_memory(frozen, accumulate):
    def plain():
        model, (x, y) = deep(frozen).cuda(), (part.cuda() for part in table(8))
        optimizer = torch.optim.AdamW(model.parameters())
        for _ in range(2):
            optimizer.zero_grad()
            loss(model, (x, y))["loss"].backward()
            optimizer.step()

    def go(hook=()):
        result = on_gpu("run", table(48), model=deep(frozen), steps=4, save=2, accumulate=accumulate, hooks=hook)
        assert compiled_from(result) == 2

    def stopped():
        with pytest.raises(Crash):
            go(crash_at(3))

    most = 1.1 * peak_memory(plain) + (0 if SIMULATED else 100 * MIB)
    assert peak_memory(stopped) <= most
    assert peak_memory(go) <= most


ROOM = MIB if SIMULATED else 512 * MIB


def greedy(model, batch):
    """It needs `ROOM` while it lasts, compiled or not."""
    wide = batch[0][:1, :1].expand(ROOM // 4 // 256, 128).contiguous() @ torch.ones(128, 128, device="cuda")
    return loss(model, batch)["loss"] + wide.square().mean() * 1e-30


@pytest.mark.parametrize("other", ["short batch", "validation"])
def test_a_graphs_pool_is_given_up_to_eager_work_that_needs_it(launches, other):
    keywords = {"loss": greedy, "steps": 9} | ({} if other == "short batch" else {"valid": table(8), "validate": 6})
    go = partial(on_gpu, False, table(50 if other == "short batch" else 48), **keywords)
    roomy, launches["replays"] = go(), 0

    def crowd(step):
        if step.number == 3:
            gc.collect()
            torch.cuda.empty_cache()
            share = (torch.cuda.memory_reserved() + ROOM * 0.4) / torch.cuda.mem_get_info()[1]
            torch.cuda.set_per_process_memory_fraction(share)

    with memory_limit(40 * ROOM):
        tight = go(hooks=crowd)
    assert (compiled_from(tight), launches["replays"]) == (2, 6)
    assert_identical(tight, roomy)


def test_a_pool_that_would_take_much_of_the_device_is_not_kept(launches):
    with memory_limit(3 * ROOM):
        result = on_gpu(False, table(48), loss=greedy, steps=4)
    assert (compiled_from(result), launches["replays"]) == (2, 0)


def greedy_if_compiled(model, batch):
    return (greedy if torch.compiler.is_compiling() else lambda *given: loss(*given)["loss"])(model, batch)


def test_a_graph_that_does_not_fit_leaves_an_eager_run():
    with memory_limit(ROOM // 2):
        result = on_gpu(False, loss=greedy_if_compiled, steps=5)
    assert compiled_from(result) == "the compiled graph ran out of memory"
    assert_identical(result, on_gpu(False, loss=greedy_if_compiled, steps=5, compile=False))


def test_a_resume_that_lacks_the_memory_says_so_and_changes_nothing():
    def go(run, hook=(), **keywords):
        return on_gpu(run, loss=greedy_if_compiled, steps=6, save=3, hooks=hook, **keywords)

    with pytest.raises(Crash):
        go("run", crash_at(4))
    with memory_limit(ROOM // 2), pytest.raises(treadle.UsageError, match=r"out of memory.*compile=False"):
        go("run")
    assert_identical(go("run"), go("straight"))
