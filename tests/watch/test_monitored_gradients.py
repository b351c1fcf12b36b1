"""Gradients of the same step, and sampled steps, against plain loops."""

import copy

import numpy as np
import pytest
import torch
from torch import nn
from watch.test_monitors import Average, assert_column, counting, regression, squared_error
from watch.toys import Crash, column, crash_at

import treadle
from treadle import Monitor, Stack, Watch

QUIET = {"run": False, "quiet": True}


def plain_loop(model, data):
    """Each step's gradient before clipping, and its product with the weight before the update."""
    model, gradients, products = copy.deepcopy(model), [], []
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for batch in zip(*(part.split(8) for part in data), strict=True):
        optimizer.zero_grad()
        squared_error(model, batch).backward()
        gradients.append(model[0].weight.grad.numpy().copy())
        products.append((model[0].weight.grad * model[0].weight).sum().item())
        assert nn.utils.clip_grad_norm_(model.parameters(), 0.1) > 0.1
        optimizer.step()
    return np.array(gradients), np.array(products)


def watches(weight):
    return [
        Watch("product", lambda step: (weight.grad.mul_(2) * weight).sum() / 2, Stack),  # changes only a copy
        Watch("gradient", lambda step: weight.grad),
    ]


@pytest.mark.parametrize(
    "way",
    [{}, {"batch_size": 4, "accumulate": 2}, {"micro_batch_size": 3}, {"plain": True}],
    ids=str,
)
def test_gradients_of_sampled_steps_across_a_resume(way):
    def train(run, *hooks):
        model, data = regression()
        hooks = [Monitor(watches(model[0].weight), 4, sample_every=2), *hooks]
        keywords = {"batch_size": 8, "compile": False, "shuffle": False, "epochs": 1, "clip": 0.1, "save": 1} | way
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        return treadle.fit(model, squared_error, data, optimizer=optimizer, run=run, hooks=hooks, **keywords)

    gradients, products = plain_loop(*regression())
    with pytest.raises(Crash):
        train("parts", crash_at(4))
    parts, whole = train("parts"), train("whole")
    assert bool(parts.plan["updates"]["optimizer"]["compile_from"]) == ("compile" in way)
    assert_column(parts, "gradient", {4: gradients[3], 6: gradients[5]})
    assert_column(parts, "product", {4: products[[1, 3]], 6: products[[5]]})
    assert column(parts, "product") == column(whole, "product")
    torch.testing.assert_close(parts.weights(), whole.weights(), rtol=0, atol=0)


@pytest.mark.parametrize("way", ["none", "zeros", "closure", "gradients"])
def test_a_hand_written_step_may_clear_its_gradients(way):
    model, data = regression()
    gradients, products = plain_loop(model, data)
    state = {"model": model, "optimizer": (optimizer := torch.optim.SGD(model.parameters(), 0.1))}
    keywords = {"batch_size": 8, "shuffle": False, "epochs": 1, "clip": 0.1, "compile": False} | QUIET
    with treadle.Loop(data, state=state, hooks=[Monitor(watches(model[0].weight), 1)], **keywords) as loop:
        for step in loop:
            if way == "gradients":
                step.gradients(optimizer, lambda batch: squared_error(model, batch))
            elif way != "closure":
                squared_error(model, step.batch).backward()
            optimizer.step(*[lambda batch=step.batch: squared_error(model, batch).backward()] * (way == "closure"))
            optimizer.zero_grad(set_to_none=way != "zeros")
    assert_column(loop.run, "gradient", dict(enumerate(gradients, 1)))
    assert_column(loop.run, "product", dict(enumerate(products[:, None], 1)))


def test_each_optimizer_gives_its_own_gradient_when_it_has_a_turn():
    a, b = torch.zeros((), requires_grad=True), torch.zeros((), requires_grad=True)
    state = {"a": a, "b": b, "first": torch.optim.SGD([a]), "second": torch.optim.SGD([b])}
    functions = {"a": lambda step: a.grad, "b": lambda step: b.grad, "both": lambda step: a.grad + b.grad}
    monitor = Monitor([Watch(*item) for item in functions.items()], 1)
    with treadle.Loop(None, state=state, steps=4, clip=0.5, hooks=[monitor], **QUIET) as loop:
        for step in loop:
            step.update(state["first"], lambda batch, n=step.number: n * (a + b))
            if step.number % 2 == 0:
                step.update(state["second"], lambda batch, n=step.number: 10 * n * (a + b))
    assert [column(loop.run, name) for name in functions] == [{1: 1, 2: 2, 3: 3, 4: 4}, {2: 20, 4: 40}, {2: 22, 4: 44}]


def test_a_dict_gives_a_value_for_each_key_as_it_was_before_the_update():
    model, data = regression()
    weight, first = model[0].weight, model[0].weight.detach().clone()
    gradients, _ = plain_loop(model, data)
    values = [
        Watch("most", lambda step: {"layer": {"weight": weight.grad}, "absent": None}, treadle.Max),
        Watch("latest", lambda step: {"gradient": weight.grad, "weight": weight}),
        Watch("whole", lambda step: {"gradient": weight.grad}, lambda found: treadle.Min(found["gradient"])),
    ]
    hooks = [Monitor(values, 6), Monitor(values, treadle.At(1), prefix="first")]
    keywords = {"batch_size": 8, "shuffle": False, "epochs": 1, "clip": 0.1, "compile": False, "hooks": hooks} | QUIET
    run = treadle.fit(model, squared_error, data, optimizer=torch.optim.SGD(model.parameters(), 0.1), **keywords)
    assert_column(run, "most/layer/weight", {6: gradients.max(0)})
    assert_column(run, "latest/gradient", {6: gradients[-1]})
    assert_column(run, "whole", {6: gradients.min(0)})
    assert column(run, "first/latest/weight")[1] == first.tolist()
    assert not column(run, "most/absent")


def test_a_body_without_an_optimizer():
    model = nn.Linear(1, 1)
    monitor = Monitor(Watch("gradient", lambda step: model.bias.grad[0]), 1)
    with treadle.Loop(None, state={"model": model}, steps=2, hooks=[monitor], **QUIET) as loop:
        for step in loop:
            model.zero_grad()
            (step.number * model.bias).sum().backward()
    assert column(loop.run, "gradient") == {1: 1, 2: 2}


def train_bias(function, **keywords):
    model = nn.Linear(1, 1)
    keywords |= {"optimizer": torch.optim.SGD(model.parameters()), "epochs": 1, "compile": False} | QUIET
    hooks = [Monitor(Watch("v", lambda step: function(model)), 1)]
    data = list(torch.tensor([[0.25], [1e38], [0.5]]))
    return treadle.fit(model, lambda model, x: (model.bias * x).sum(), data, hooks=hooks, **keywords)


def test_fp16_gives_unscaled_gradients_and_none_after_an_overflow():
    assert column(train_bias(lambda model: model.bias.grad[0], precision="fp16"), "v") == {1: 0.25, 3: 0.5}


def test_a_function_may_not_replace_the_updates_gradients():
    with pytest.raises(treadle.UsageError, match="may not call backward or zero_grad"):
        train_bias(lambda model: model.zero_grad())


def test_a_function_must_give_numbers():
    with pytest.raises(treadle.UsageError, match="takes numbers, arrays and tensors, not this str"):
        train_bias(lambda model: str(model.bias.grad))


def test_a_dry_run_tries_what_is_seldom_sampled():
    calls = []
    monitor = Monitor(Watch("called", lambda step: calls.append(step.number)), sample_every=5.0)
    counting(10, monitor, dry_run=True)
    counting(10, monitor)
    assert calls == [1, 2, 3, 5, 10]


def test_sampling_skips_functions_quantities_and_empty_windows():
    calls = []
    values = ["v", Average("mean", ["v"]), Watch("called", lambda step: calls.append(step.number))]
    run = counting(10, Monitor(values, 6, sample_every=3), Monitor("v", 2, suffix="rare", sample_every=5))
    assert calls == [3, 6, 9]
    assert column(run, "v") == column(run, "mean") == {6: 4.5, 10: 9}
    assert column(run, "v_rare") == {6: 5, 10: 10}


@pytest.mark.parametrize("every", [0, -1, 1.5, True, None])
def test_sample_every_is_a_count(every):
    with pytest.raises(treadle.UsageError, match="sample_every"):
        Monitor("loss", sample_every=every)
