"""Several steps in one call give the bits of single steps, and graphs serve later runs."""

import gc
import os
import random
import signal
import weakref
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from harness import Crash, assert_identical, loss, net, table, train
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch._dynamo.utils import counters
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close

import treadle
from treadle.data.arrays import Arrays
from treadle.engine import multistep
from treadle.engine.compile.tape import Player

pytestmark = pytest.mark.xdist_group("multistep")  # they share compiled kernels
SGD = partial(torch.optim.SGD, lr=0.1)


@pytest.fixture
def played(monkeypatch):
    """One item for each step that is taken inside a call of several."""
    steps, play = [], Player.__call__
    monkeypatch.setattr(Player, "__call__", lambda self: play(self) and not steps.append(None))
    return steps


def singly(step):
    """Any hook makes the steps run one by one."""


def rich(model, batch):
    x, y = batch
    logits = model(x)
    each = F.cross_entropy(logits, y, reduction="none")
    return {
        "loss": F.cross_entropy(logits, y),
        "accuracy": logits.argmax(1) == y,
        "each": each,
        "worst": treadle.Max(each.max(), then=torch.sqrt),
        "mean": treadle.Mean(each.sum(), (y >= 0).sum()),
        "constant": 0.1,
        "none": None,
    }


def masked(rows):
    x, y = table(rows)
    y[::5] = y[16:24] = -100
    return x, y


SCHEDULES = {
    "none": lambda optimizer: None,
    "cosine": lambda optimizer: treadle.Cosine(3),
    "function": lambda optimizer: lambda progress: 1 - progress,
    "plateau": lambda optimizer: treadle.Plateau(patience=0),
    "cycle": lambda optimizer: treadle.PerStep(torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=45)),
    "epoch": lambda optimizer: treadle.PerEpoch(torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)),
}


def test_no_result_depends_on_how_steps_fall_into_calls(played):
    @settings(max_examples=15)
    @given(st.data())
    def check(data):
        def draw(*choices):
            return data.draw(st.sampled_from(choices))

        rows, schedule, arrays = draw(64, 75, 400), SCHEDULES[draw(*SCHEDULES)], draw(False, True)
        keywords = {"log": draw(4, 7, 50), "average": draw(None, 0.9), "shuffle": draw(True, False), "steps": 45}
        keywords |= {"valid": table(10), "validate": draw(11, treadle.Every(epochs=1)), "drop_last": draw(True, False)}

        def go(**more):
            model, columns = net(noisy=True), tuple(each.numpy() if arrays else each for each in masked(rows))
            optimizer = torch.optim.AdamW(model.parameters())
            more |= {"optimizer": optimizer, "schedule": schedule(optimizer), "batch_size": 8, "seed": 1, "clip": 1.0}
            more |= {"run": False, "quiet": True, "device": "cpu", "compile": True}
            return model, optimizer, treadle.fit(model, rich, columns, **keywords, **more)

        played.clear()
        single = go(hooks=singly)
        assert not played
        several = go()
        assert len(played) >= 30
        assert_identical(several, single)
        assert_close(*([p.grad for p in each[0].parameters()] for each in (several, single)), rtol=0, atol=0)

    check()


def test_several_steps_are_those_of_a_plain_loop(played):
    x, y = table(64)
    model, optimizer = (reference := net()), torch.optim.AdamW(reference.parameters())
    for batch in [*zip(x.split(8), y.split(8), strict=True)] * 3:
        optimizer.zero_grad()
        loss(model, batch)["loss"].backward()
        optimizer.step()
    trained = train(False, (x, y), model=net(), epochs=3, shuffle=False, log=50, compile=True)[0]
    assert len(played) >= 20
    assert_close(trained.state_dict(), reference.state_dict())


def test_a_run_resumes_bit_for_bit_and_compiles_once(played):
    def go(run, stop=0, way=None):
        def sink(row):
            if row["step"] == stop:
                way()

        return train(run, table(100), steps=60, log=7, save=10, average=0.9, compile=True, sinks=sink)

    def crash():
        raise Crash

    straight, graphs = go("straight"), counters["stats"]["unique_graphs"]
    with pytest.raises(SystemExit):
        go("stopped", 14, lambda: os.kill(os.getpid(), signal.SIGUSR1))
    with pytest.raises(Crash):
        go("stopped", 35, crash)
    assert_identical(straight, go("stopped"))
    assert len(played) > 80 and counters["stats"]["unique_graphs"] == graphs
    alive = weakref.ref(straight[0][0].weight.untyped_storage())
    del straight
    gc.collect()
    assert alive() is None


@pytest.mark.parametrize("fault", ["nan", "class"])
def test_a_bad_batch_inside_a_call_is_met_as_in_a_single_step(played, fault):
    x, y = table(100)
    if fault == "nan":
        x[60] = torch.nan
    else:
        y[60] = 3

    def go(**more):
        model = net(noisy=True)
        with pytest.raises(treadle.Diverged if fault == "nan" else IndexError) as raised:
            train(False, (x, y), model=model, shuffle=False, log=50, compile=True, **more)
        return str(raised.value), model.state_dict()

    (message, state), (expected, single) = go(), go(hooks=singly)
    assert message == expected and len(played) == 5
    assert_close(state, single, rtol=0, atol=0, equal_nan=True)


def test_what_a_sink_changes_between_calls_is_obeyed(played):
    def go(compile):
        model, (x, y), weight = net(), table(200), torch.tensor(1.0)

        def edit(row):
            model[0].weight.data = model[0].weight.data * 0.9
            x.mul_(1.1)
            weight.mul_(0.5)

        def weighted(model, batch):
            return F.cross_entropy(model(batch[0]), batch[1]) * weight

        keywords = {"make_optimizer": SGD, "log": 5, "sinks": edit, "compile": compile}
        return train(False, (x, y), model=model, loss=weighted, **keywords)[0].state_dict()

    assert_close(go(True), go(False))
    assert played


@pytest.mark.parametrize("effect", ["assigns", "draws", "edits the data"])
def test_a_loss_with_effects_runs_at_every_step(played, effect):
    def go(compile):
        model, x = nn.ParameterList([torch.ones(4)]), table(200)[0]

        def effective(model, batch):
            if effect == "assigns":
                model.last = model[0].detach().clone()
            elif effect == "edits the data":
                x.add_(1)
            return (batch * model[0]).mean() * (random.randint(1, 3) if effect == "draws" else 1)

        run = train(False, x, model=model, loss=effective, make_optimizer=SGD, log=10, compile=compile)[2]
        assert run.plan["updates"]["optimizer"]["why"] == ("" if compile else "compile=False")
        return model[0], getattr(model, "last", None)

    assert_close(go(True), go(False))
    assert not played


@pytest.mark.skipif(torch.__version__ < "2.13", reason="older versions of torch cannot trace requires_grad_")
def test_a_loss_with_second_derivatives_of_its_batch_is_compiled(played):
    def curvature(model, x):
        (slope,) = torch.autograd.grad(model(x.requires_grad_()).sum(), x, create_graph=True)
        return (torch.autograd.grad(slope.sum(), x, create_graph=True)[0] - 1).square().mean()

    go = partial(train, False, table(80)[0], loss=curvature, make_optimizer=SGD, log=10)
    assert_close(go(model=net(), compile=True)[0].state_dict(), go(model=net(), compile=False)[0].state_dict())
    assert len(played) >= 16


def test_a_graph_that_was_left_serves_no_other_model_or_value():
    factor = [1.0]

    def scaled(model, batch):
        return F.cross_entropy(model(batch[0]), batch[1]) * factor[0]

    def go(compile, activation):
        model = net()
        model[1] = activation()
        return train(False, table(48), model=model, loss=scaled, make_optimizer=SGD, steps=6, compile=compile)[0]

    for factor[0], activation in [(1.0, nn.Tanh), (1.0, nn.ReLU), (2.0, nn.ReLU)]:
        assert_close(go(True, activation).state_dict(), go(False, activation).state_dict())


def linear(data, loss_of, schedule_of=lambda model, optimizer: None, momentum=0.0, **keywords):
    """Four weights, whose graphs compile soonest."""
    model = nn.ParameterList([torch.ones(4)])
    model.scale, optimizer = 1.0, SGD(model.parameters(), momentum=momentum)
    keywords |= {"schedule": schedule_of(model, optimizer), "batch_size": 8, "seed": 0, "run": False, "quiet": True}
    keywords |= {"steps": 30, "log": 20, "device": "cpu", "compile": True}
    return model, optimizer, treadle.fit(model, loss_of(optimizer), data, optimizer=optimizer, **keywords)


def scaled_mean(model, batch):
    return (batch * model[0]).mean() * model.scale


def annealing(model, optimizer):
    def factor(progress):
        model.scale = 1.0 if progress < 0.4 else 0.5
        return 1 - random.random() * torch.rand(()).item() if progress else 1

    return factor


def cycling(model, optimizer):
    return treadle.PerStep(torch.optim.lr_scheduler.CyclicLR(optimizer, 0.01, 0.1, 8, base_momentum=0))


@pytest.mark.parametrize("change", ["the rate", "the model", "the momentum"])
def test_what_a_schedule_changes_inside_a_call_is_obeyed(played, change):
    def with_rate(optimizer):
        return lambda model, batch: scaled_mean(model, batch) * optimizer.param_groups[0]["lr"]

    def halving(model, optimizer):
        return treadle.PerStep(torch.optim.lr_scheduler.MultiStepLR(optimizer, [12], 0.5))

    loss_of = with_rate if change == "the rate" else lambda optimizer: scaled_mean
    schedule_of = {"the rate": halving, "the model": annealing, "the momentum": cycling}[change]
    go = partial(linear, table(400)[0], loss_of, schedule_of, 0.9 * (change == "the momentum"))
    assert_identical(go(), go(hooks=singly))
    assert played


def test_a_sink_draws_what_it_would_after_single_steps(played):
    def go(**more):
        x = table(400)[0]
        return linear(x, lambda _: scaled_mean, sinks=lambda row: x.add_(torch.rand(4) * random.random()), **more)

    assert_identical(go(), go(hooks=singly))
    assert played


def test_columns_that_the_loss_never_reads_are_not_gathered_without_bound(played, monkeypatch):
    monkeypatch.setattr(multistep, "LARGEST_BLOCK", 3 * 8 * 4 * 1004)
    rows, block = [], Arrays.block
    monkeypatch.setattr(Arrays, "block", lambda *given: rows.append(given[-1]) or block(*given))
    linear((table(400)[0], torch.zeros(400, 1000)), lambda _: lambda model, batch: scaled_mean(model, batch[0]))
    assert played and max(rows) == 3


def test_an_expanded_tensor_that_is_new_at_each_step_stays_compiled():
    model, x = nn.ParameterList([torch.ones(4)]), table(80)[0]
    state = {"model": model, "optimizer": SGD(model.parameters())}
    with treadle.Loop(x, state=state, batch_size=8, epochs=1, run=False, quiet=True, compile=True) as loop:
        for step in loop:
            weight = torch.full((1,), float(step.number)).expand(4)
            step.update(state["optimizer"], lambda batch, weight=weight: (model[0] * weight).sum())
    assert loop.run.plan["updates"]["optimizer"]["why"] == ""
    assert_close(model[0].detach(), torch.full((4,), 1 - 0.1 * 55))


def test_a_graph_that_was_left_serves_no_other_choice_of_kernels():
    go = partial(linear, table(400)[0], lambda _: scaled_mean)
    go()
    graphs = counters["stats"]["unique_graphs"]
    with sdpa_kernel(SDPBackend.MATH):
        go()
    assert counters["stats"]["unique_graphs"] == graphs + 1
