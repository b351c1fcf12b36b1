"""The promises on a GPU."""

import gzip
import json
import math
import signal
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from gpu.devices import SIMULATED, python
from harness import assert_identical, interrupted, loss, net, signal_at, table, train, untimed
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

import treadle
from treadle.cli import main

DEVICE = "cuda"


def convolutions():
    torch.manual_seed(0)
    stem = [
        nn.Linear(4, 128),
        nn.Unflatten(1, (2, 8, 8)),
        nn.Conv2d(2, 16, 3, bias=False),
        nn.BatchNorm2d(16),
        nn.ReLU(),
    ]
    return nn.Sequential(*stem, nn.Conv2d(16, 16, 3), nn.MaxPool2d(2), nn.Flatten(), nn.Dropout(0.1), nn.Linear(64, 3))


def compiled_from(result):
    plan = result[2].plan["updates"]["optimizer"]
    return plan["compile_from"] or plan["why"]


@pytest.mark.parametrize("compile", [False, True])
@pytest.mark.parametrize(
    "kind", [partial(torch.optim.SGD, lr=0.1, momentum=0.9, weight_decay=0.01), torch.optim.AdamW, torch.optim.RMSprop]
)
def test_cuda_follows_the_cpu(kind, compile):
    keywords = {"make_optimizer": kind, "clip": 0.5, "schedule": treadle.Cosine(3), "valid": table(9), "average": 0.5}
    gpu = train("gpu", model=net(), device=DEVICE, compile=compile, **keywords)
    cpu = train(False, model=net(), **keywords)
    assert_close(gpu[0].state_dict(), cpu[0].state_dict(), check_device=False, rtol=1e-3, atol=1e-4)
    assert gpu[2].metrics == pytest.approx(cpu[2].metrics, rel=1e-3)
    assert compiled_from(gpu) == (2 if compile else "compile=False")
    loss(gpu[0], [part.to(DEVICE) for part in table()])["loss"].backward()
    gpu[1].step()  # the optimizer is still the user's to use


@pytest.mark.parametrize("compile", [False, True])
@pytest.mark.parametrize(("precision", "accumulate"), [("fp32", 1), ("bf16", 1), ("fp16", 1), ("bf16", 2)])
def test_cuda_resumes_bit_for_bit(precision, accumulate, compile):
    def go(run, hook=()):
        keywords = {"precision": precision, "compile": compile, "accumulate": accumulate, "valid": table(9), "save": 4}
        return train(run, model=convolutions(), device=DEVICE, hooks=hook, **keywords)

    straight = go("straight")
    assert compiled_from(straight) == (2 if compile else "compile=False")
    assert_identical(straight, interrupted(partial(go, "stopped"), [3, -10]))


def test_cuda_loaders_attention_and_carried_state_resume():
    def go(run, hook=()):
        torch.manual_seed(0)
        model = nn.ModuleList(
            [nn.Embedding(3, 32), nn.TransformerEncoderLayer(32, 2, batch_first=True), nn.LSTM(32, 3, batch_first=True)]
        )
        state = {"hidden": None}

        def recurrent(model, batch):
            (tokens,) = batch
            out, hidden = model[2](model[1](model[0](tokens)), state["hidden"])
            return {"loss": F.cross_entropy(out.flatten(0, 1), tokens.flatten()), "hidden": treadle.Carry(hidden)}

        loader = DataLoader(TensorDataset(torch.randint(3, (48, 300))), 8, shuffle=True, num_workers=1)
        return train(run, loader, model=model, loss=recurrent, state=state, device=DEVICE, precision="bf16", hooks=hook)

    assert_identical(go("straight"), interrupted(partial(go, "stopped"), [4, 9]))


@pytest.mark.parametrize("compile", [False, True])
def test_cuda_names_the_first_bad_step_late_and_saves_nothing_bad(compile):
    x, y = table()
    x[24] = math.nan
    with pytest.raises(treadle.Diverged, match="step 4"):
        train("run", (x, y), model=net(), device=DEVICE, shuffle=False, log=10, save=3, compile=compile)
    assert treadle.open("run").checkpoints == [3]


@pytest.mark.parametrize("compile", [False, True])
def test_cuda_is_not_waited_for_between_logs(compile):
    def forbid(step):
        torch.cuda.set_sync_debug_mode("error" if 4 <= step.number < 19 else "default")

    try:
        keywords = {"log": 20, "clip": 1.0, "schedule": treadle.Cosine(), "average": 0.9, "compile": compile}
        assert train("run", table(48), device=DEVICE, hooks=forbid, **keywords)[2].status == "finished"
        with pytest.raises(RuntimeError, match="synchroniz"):
            torch.cuda.set_sync_debug_mode("error")
            torch.ones((), device=DEVICE).item()
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_a_run_moves_between_cuda_and_the_cpu():
    for steps, device in ((5, DEVICE), (10, "cpu"), (20, DEVICE)):
        model = train("run", model=net(), steps=steps, device=device)[0]
    assert_close(
        model.state_dict(), train(False, model=net())[0].state_dict(), check_device=False, rtol=1e-3, atol=1e-4
    )
    assert_close(treadle.predict(model, lambda m, x: m(x), table()[0]), model.cpu()(table()[0]))


def convolved(run, hook=()):
    return train(run, model=convolutions(), device=DEVICE, precision="bf16", save=4, valid=table(9), hooks=hook)


def test_a_killed_process_resumes_bit_for_bit():
    child = python("gpu.test_promises")
    assert child.returncode == -signal.SIGKILL and treadle.open("killed").checkpoints
    assert_identical(convolved("straight"), convolved("killed"))


def test_numbers_are_exact_whatever_the_batches():
    go = partial(train, False, table(48), device=DEVICE, make_optimizer=partial(torch.optim.SGD, lr=0.1))
    whole, joined = go(model=net(), batch_size=24), go(model=net(), batch_size=8, accumulate=3)
    assert_close(joined[0].state_dict(), whole[0].state_dict())
    values = loss(whole[0], [part.to(DEVICE) for part in table()])
    expected = {name: value.double().mean().item() for name, value in values.items()}
    assert treadle.evaluate(whole[0], loss, table(), batch_size=7) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(("precision", "kind"), [("bf16", torch.bfloat16), ("fp16", torch.float16)])
def test_half_precisions_are_used_and_follow_fp32(precision, kind):
    model, kinds = net(), set()
    model.register_forward_hook(lambda module, inputs, output: kinds.add(output.dtype))
    go = partial(train, False, device=DEVICE, make_optimizer=partial(torch.optim.SGD, lr=0.1), compile=False)
    assert_close(
        go(model=model, precision=precision)[0].state_dict(), go(model=net())[0].state_dict(), rtol=0, atol=0.01
    )
    assert kinds == {kind}


def test_an_fp16_overflow_only_skips_its_update():
    model, boost, weights = net(), torch.ones((), device=DEVICE), []

    def watch(step):
        weights.append(model[0].weight.detach().clone())
        boost.fill_(1e6 if step.number == 3 else 1)

    def boosted(model, batch):
        return loss(model, batch)["loss"] * boost

    run = train("run", model=model, loss=boosted, device=DEVICE, precision="fp16", steps=6, log=6, hooks=watch)[2]
    assert list(map(torch.equal, weights, weights[1:])) == [False, False, True, False, False]
    assert run.metrics["train/skipped"] == 1


def test_graphs_are_replayed_and_leave_earlier_values_alone():
    def go(run, **keywords):
        kept = []
        keywords |= {"schedule": treadle.Cosine(3), "hooks": lambda step: kept.append(step.values["loss"])}
        return train(run, table(48), model=net(), device=DEVICE, **keywords), torch.stack(kept)

    (compiled, losses), (profiled, _) = go("compiled", compile=True), go("profiled", compile=True, profile=True)
    assert_close(losses, go(False, compile=False)[1], rtol=1e-3, atol=1e-4)
    assert_identical(compiled, profiled)
    assert json.loads(Path("profiled/profile.json").read_text())["seconds"]["compiled gradients"] > 0
    events = json.loads(gzip.decompress(Path("profiled/trace.json.gz").read_bytes()))["traceEvents"]
    assert any("GraphLaunch" in event.get("name", "") for event in events) != SIMULATED


def test_a_hand_written_step_equals_a_plain_loop():
    def by_hand(model, optimizer, scaler, batch):
        optimizer.zero_grad()
        with torch.autocast(DEVICE, torch.float16):
            value = loss(model, batch)["loss"]
        scaler.scale(value).backward()
        scaler.step(optimizer)
        scaler.update()

    ours, plain = (
        {"model": model, "optimizer": torch.optim.AdamW(model.parameters()), "scaler": torch.amp.GradScaler(DEVICE)}
        for model in (net().to(DEVICE), net().to(DEVICE))
    )
    with treadle.Loop(table(), state=ours, batch_size=8, steps=9, device=DEVICE, run="run", profile=True) as loop:
        for step in loop:
            by_hand(**ours, batch=step.batch)
            by_hand(**plain, batch=step.batch)
    assert_close(ours["model"].state_dict(), plain["model"].state_dict(), rtol=0, atol=0)
    assert not torch.equal(ours["model"][0].weight.cpu(), net()[0].weight)
    assert not torch.are_deterministic_algorithms_enabled() and not torch.backends.cudnn.deterministic


def test_a_recipe_learns_and_repeats():
    for run in ("first", "second"):
        assert main(["classify", "--device", DEVICE, "--run", run, "--quiet"]) == 0
    assert treadle.open("first").metrics["test/accuracy"] > 0.9
    assert untimed(treadle.open("first")) == untimed(treadle.open("second"))


if __name__ == "__main__":
    convolved("killed", signal_at(11, number=signal.SIGKILL))
