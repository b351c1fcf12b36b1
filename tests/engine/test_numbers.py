"""Every sample counts once, and schedules and scores follow the steps."""

import io
import math
import random
import re
import sys
from collections import namedtuple
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from harness import interrupted, loss, net, table, train
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

import treadle


@given(rows=st.integers(1, 200), size=st.integers(1, 40), accumulate=st.integers(1, 4))
def test_values_are_those_of_the_whole_data(rows, size, accumulate):
    x, y = table(rows)
    model = net()

    def values(model, batch):
        x, y = batch
        each = F.cross_entropy(model(x), y, reduction="none")
        return {
            "loss": each.mean(),
            "elements": x,
            "weighted": treadle.Mean((each * (y + 1)).sum(), (y + 1).sum(), then=torch.exp),
            "classes": treadle.Sum(torch.bincount(y, minlength=3)),
            "least": treadle.Min(x.amin(0)),
            "most": treadle.Max(x.max()),
        }

    each = F.cross_entropy(model(x), y, reduction="none").double()
    expected = {
        "loss": each.mean().item(),
        "elements": x.double().mean().item(),
        "weighted": math.exp(np.average(each.tolist(), weights=y + 1)),
        "classes": torch.bincount(y, minlength=3).tolist(),
        "least": x.amin(0).tolist(),
        "most": x.max().item(),
    }
    keywords = {"batch_size": size, "accumulate": accumulate, "epochs": 1, "log": 10**6, "valid": (x, y)}
    run = train(False, (x, y), model=model, make_optimizer=partial(torch.optim.SGD, lr=0), loss=values, **keywords)[2]
    scores = treadle.evaluate(model, values, (x, y), batch_size=size)
    for name, value in expected.items():
        for found in (scores[name], run.metrics[f"train/{name}"], run.metrics[f"valid/{name}"]):
            assert found == pytest.approx(value, rel=1e-5)


def test_sums_are_kept_in_float64():
    counts = torch.tensor([2.0**24] + [1.0] * 99)
    assert treadle.evaluate(net(), lambda _, batch: {"n": treadle.Sum(batch[0])}, counts, batch_size=1) == {
        "n": 2**24 + 99
    }


def test_a_mean_over_an_unclear_number_of_samples_is_an_error():
    with pytest.raises(treadle.UsageError, match="number is unclear"):
        treadle.evaluate(net(), lambda model, batch: model(batch[0]).mean(), [(torch.zeros(3, 4), torch.zeros(7))])


def test_torchmetrics_give_their_own_result_and_resume():
    import torchmetrics

    x, y = table()

    def go(run, hook=()):
        f1, area = (
            kind("multiclass", num_classes=3, average="macro") for kind in (torchmetrics.F1Score, torchmetrics.AUROC)
        )

        def values(model, batch):
            for metric in (f1, area):
                metric.update(model(batch[0]).detach().softmax(1), batch[1])
            return loss(model, batch) | {"f1": f1, "area": area}

        return train(run, model=net(), loss=values, valid=(x, y), log=10, hooks=hook)

    model, _, run = go("straight")
    for name, function in (("f1", torchmetrics.functional.f1_score), ("area", torchmetrics.functional.auroc)):
        expected = function(model(x).softmax(1), y, "multiclass", num_classes=3, average="macro")
        assert run.metrics[f"valid/{name}"] == pytest.approx(expected.item())
    assert interrupted(partial(go, "stopped"), [4, 19])[2].metrics == run.metrics


def test_sets_are_scored_apart_in_eval_mode_with_the_same_draws():
    def noisy(model, batch):
        assert not (model.training and not torch.is_grad_enabled())
        return loss(model, batch) | {"draw": torch.rand(())}

    sets = treadle.Sets(city=table(9, 1), night=DataLoader(TensorDataset(*table(7, 2)), 3))
    model, _, run = train("run", loss=noisy, valid=sets, best=["max:valid/night/accuracy", "min:valid/city/loss"])
    assert run.metrics["valid/night/loss"] == pytest.approx(loss(model.eval(), table(7, 2))["loss"].item())
    assert len({row["valid/city/draw"] for row in run.history if "valid/city/draw" in row}) == 1
    assert_close(run.weights("best"), run.weights(run.best["max:valid/night/accuracy"]["step"]))


@pytest.mark.parametrize("accumulate", [1, 4])
def test_warm_up_and_cosine_need_no_total(accumulate):
    keywords = {"schedule": treadle.Cosine(warmup=4), "accumulate": accumulate, "log": 1, "epochs": 5}
    rates = [row["train/lr"] for row in train(False, table(32 * accumulate), **keywords)[2].history]
    expected = [0.25, 0.5, 0.75, 1] + [(1 + math.cos(math.pi * i / 16)) / 2 for i in range(16)]
    assert rates == pytest.approx([1e-3 * factor for factor in expected])


@pytest.mark.parametrize(("validate", "period"), [(5, 5), (treadle.Every(epochs=2), 14)])
def test_a_plateau_advances_once_for_each_fresh_score(validate, period):
    script = [3.0, 2.0, 2.5, 2.2, 1.0, 1.5, 1.4, 1.3]
    optimizer = torch.optim.SGD(net().parameters(), lr=1e-3)
    scheduler, expected = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=1), []
    for score in script:
        expected += [optimizer.param_groups[0]["lr"]] * period
        scheduler.step(score)
    scores = iter(script)
    keywords = {"valid": [None], "score": lambda _: {"loss": next(scores)}, "validate": validate, "log": 1}
    keywords |= {"schedule": treadle.Plateau(patience=1, factor=0.5), "steps": 8 * period}
    run = interrupted(lambda hook: train("run", hooks=hook, **keywords)[2], [3 * period, 6 * period + 1])
    assert [row["train/lr"] for row in run.history] == expected


def test_patience_finishes_the_run_across_a_resume():
    scores = iter([3, 2, 2, math.nan, 2.5, 0])
    keywords = {"valid": [None], "score": lambda _: {"loss": next(scores)}, "validate": 2, "patience": 3}
    run = interrupted(lambda hook: train("run", hooks=hook, **keywords)[2], [7])
    assert (run.status, run.step, run.best["min:valid/loss"]) == ("finished", 10, {"step": 4, "value": 2})


@pytest.mark.parametrize(
    "keywords", [{"best": "max:valid/acuracy"}, {"schedule": treadle.Plateau("max:valid/acuracy")}]
)
def test_a_misspelt_metric_lists_the_real_ones(keywords):
    with pytest.raises(treadle.UsageError, match=r"'valid/acuracy'.*valid/loss, valid/accuracy"):
        train(False, valid=table(9), **keywords)


@pytest.mark.parametrize(
    ("log", "steps"),
    [
        (treadle.Every(epochs=2), [14, 20]),
        (treadle.At(0, 3) | 8, [3, 8, 16, 20]),
        (treadle.Every(2) & treadle.Every(epochs=1), [14, 20]),
        (treadle.On("validation"), [7, 14, 20]),
        (lambda step: step.number in (1, 2), [1, 2, 20]),
        (treadle.Every(minutes=1e-9), list(range(1, 21))),
    ],
)
def test_triggers_fire_where_they_say_and_at_the_end(log, steps):
    rows = []
    run = train(False, log=log, valid=table(9), sinks=rows.append)[2]
    assert [row["step"] for row in rows if "train/loss" in row] == steps
    assert rows == run.history


def test_a_record_after_the_end_joins_the_last_row_and_survives():
    for _ in range(2):
        with treadle.Loop(None, state={}, steps=3, run="run") as loop:
            for step in loop:
                step.log({"count": step.number})
            if "test/score" not in loop.run.metrics:
                loop.record({"test/score": torch.tensor(0.5)})
        assert loop.run.metrics == {"train/count": 2, "test/score": 0.5}
        assert [(row["step"], row["test/score"]) for row in loop.run.history] == [(3, 0.5)]


def test_each_epoch_is_a_new_order_of_every_sample_with_its_other_fields():
    Pair = namedtuple("Pair", "number name")
    data = {"pair": Pair(np.arange(10), [f"row {n}" for n in range(10)]), "constant": "same"}
    with treadle.Loop(data, state={}, batch_size=4, epochs=2, run=False, seed=0) as loop:
        steps = list(loop)
    assert [(step.epoch, step.samples) for step in steps] == [(1, 4), (1, 4), (1, 2), (2, 4), (2, 4), (2, 2)]
    assert [step.progress for step in steps] == [n / 6 for n in range(6)]
    order = torch.cat([step.batch["pair"].number for step in steps]).tolist()
    assert sorted(order[:10]) == sorted(order[10:]) == list(range(10)) and order[:10] != order[10:]
    assert [name for step in steps for name in step.batch["pair"].name] == [f"row {n}" for n in order]
    assert steps[0].batch["constant"] == "same"


def test_a_loaders_own_settings_are_honoured():
    loader = DataLoader(range(11), 3, sampler=range(10, -1, -1), drop_last=True, collate_fn=tuple)
    with treadle.Loop(loader, state={}, epochs=1, run=False) as loop:
        assert [step.batch for step in loop] == list(loader)


def test_predictions_come_in_the_datas_order_and_structure():
    model, (x, y) = net(noisy=True), table(11)
    shuffled = DataLoader(TensorDataset(x, y), 4, shuffle=True)
    found = treadle.predict(model, lambda m, batch: {"out": (m(batch[0]),), "names": batch[1].tolist()}, shuffled)
    assert model.training and not found["out"][0].requires_grad
    assert_close(found["out"][0], model.eval()(x))
    assert found["names"] == y.tolist()
    assert_close(treadle.predict(nn.Identity(), lambda m, batch: batch, x.numpy(), batch_size=3), x)


def test_a_terminal_gets_a_bar_and_a_file_gets_plain_lines(monkeypatch, capsys):
    def marked(model, batch):
        return loss(model, batch) | {"[red]x": torch.ones(())}

    run = train("plain", quiet=False, valid=table(9), loss=marked)[2]
    said = capsys.readouterr().out
    assert said == (run.path / "log.txt").read_text() and "\x1b" not in said
    assert re.search(r"step 7/20 .*valid/loss \d.*valid/\[red\]x 1 .*steps/s", said)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys, "stdout", type("Terminal", (io.StringIO,), {"isatty": lambda _: True})())
    train("bar", quiet=False, valid=table(9), loss=marked)
    assert "━" in sys.stdout.getvalue() and "valid/[red]x" in sys.stdout.getvalue()


def test_a_score_that_needs_derivatives_is_told_how():
    def slope(model, batch):
        x = batch[0].requires_grad_()
        return torch.autograd.grad(model(x).sum(), x)[0].mean()

    with pytest.raises(RuntimeError, match="enable_grad"):
        treadle.evaluate(net(), slope, table())
    expected = slope(net(), table()).item()
    assert treadle.evaluate(net(), torch.enable_grad()(slope), table())["loss"] == pytest.approx(expected)


@pytest.mark.parametrize("draw", [partial(torch.rand, ()), random.random, np.random.random])
def test_a_score_draws_alike_on_tensors_and_on_a_dataset(draw):
    forms = (table(), TensorDataset(*table()))
    first, second = (treadle.predict(net(), lambda *_: float(draw()), data, batch_size=8) for data in forms)
    assert first == second and len(set(first)) == 7
