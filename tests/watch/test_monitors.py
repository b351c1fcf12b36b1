"""The expected numbers come from Blocks' TrainingDataMonitoring, or from a plain loop."""

import copy
import pickle
import signal

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from watch.toys import Crash, column, crash_at

import treadle
from treadle import At, Every, GradientNorm, Last, Max, Mean, Min, Monitor, On, ParameterNorm, Stack, Watch
from treadle.engine.context import StepRecord

EPOCH = On("epoch")


class Average(treadle.Quantity):
    """The mean product of its requirements."""

    def initialize(self):
        self.total, self.count = 0, 0

    def aggregate(self, *required):
        assert all(isinstance(value, np.ndarray) for value in required)
        self.total, self.count = self.total + np.prod(np.broadcast_arrays(*required), 0), self.count + 1

    def result(self):
        return self.total / self.count


def assert_column(run, name, expected):
    found = column(run, name)
    assert list(found) == list(expected)
    for step, value in expected.items():
        np.testing.assert_allclose(found[step], value, rtol=1e-6, atol=1e-6)


def watched(batches, values, *hooks, **keywords):
    """A run whose loss also returns `values(batch)`."""
    model = nn.Linear(1, 1)
    data = [torch.tensor(batch, dtype=torch.float64) for batch in batches]
    keywords = {"run": False, "quiet": True} | ({} if "steps" in keywords else {"epochs": 1}) | keywords

    def loss(model, batch):
        return {"loss": model.weight.sum(), **values(batch)}

    return treadle.fit(model, loss, data, optimizer=torch.optim.SGD(model.parameters()), hooks=hooks, **keywords)


def counting(last, *hooks, **keywords):
    """A run whose value "v" is 1, 2, ... `last` in each epoch."""
    return watched([[number] for number in range(1, last + 1)], lambda x: {"v": x.sum()}, *hooks, **keywords)


@pytest.mark.parametrize("interrupted", [False, True])
def test_values_and_quantities_are_those_before_the_update(interrupted):
    def train(*hooks):
        model = nn.Linear(2, 1, bias=False).double()
        nn.init.zeros_(model.weight)
        total = Watch("sum", lambda step: model.weight.sum())
        values = [
            Watch("cost", "loss"),
            total,
            Watch("seven", lambda step: 7),
            Watch("w", lambda step: model.weight[0]),
        ]
        means = [Watch("mean_sum", total.of, Mean), Average("xy", ["x", "y"])]
        hooks = [
            Monitor([*values, Average("xy", ["x", "y"])], 1, prefix="batch"),
            Monitor([*values, *means], EPOCH, prefix="abc", suffix="def"),
            *hooks,
        ]
        data = torch.tensor([[1.0, 2], [3, 5], [5, 8]]).double(), torch.tensor([1.0, 2, 3]).double()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
        keywords = {"batch_size": 1, "epochs": 1, "shuffle": False, "save": 1, "run": "run", "quiet": True}
        return treadle.fit(model, loss, data, optimizer=optimizer, hooks=hooks, **keywords)

    def loss(model, batch):
        x, y = batch
        return {"loss": (model(x)[:, 0] - y).square().mean(), "x": x[0], "y": y[0]}

    if interrupted:
        with pytest.raises(Crash):
            train(crash_at(3))
    run = train()
    assert_column(run, "batch/cost", {1: 1, 2: 3.896676, 3: 7.5123135})
    assert_column(run, "batch/sum", {1: 0, 2: 0.006, 3: 0.037584})
    assert_column(run, "batch/w", {1: (0, 0), 2: (0.002, 0.004), 3: (0.013844, 0.02374)})
    assert_column(run, "batch/seven", {1: 7, 2: 7, 3: 7})
    assert_column(run, "batch/xy", {1: (1, 2), 2: (6, 10), 3: (15, 24)})
    assert_column(run, "abc/cost_def", {3: 4.1363298})
    assert_column(run, "abc/sum_def", {3: 0.037584})
    assert_column(run, "abc/mean_sum_def", {3: 0.014528})
    assert_column(run, "abc/xy_def", {3: (7.333333, 12)})
    assert not column(run, "batch/x")


def test_weighting():
    def values(x):
        return {"stated": Mean(x.mean(1).sum(), len(x)), "bare": x.mean()}

    monitor = Monitor(["stated", "bare", Watch("by_step", "bare", Mean)], EPOCH)
    run = watched([[[1, 2], [3, 4]], [[10, 11], [12, 13], [14, 15]]], values, monitor)
    assert [run.metrics[name] for name in ("stated", "bare", "by_step")] == [8.5, 8.5, 7.5]


def test_mean_and_perplexity():
    def values(x):
        parts = {"each": x.sqrt().sum(0), "all": x.sqrt().sum()}
        means = {name: Mean(total, len(x)) for name, total in parts.items()}
        return means | {f"p_{name}": Mean(total, len(x), then=lambda m: (-m).exp()) for name, total in parts.items()}

    monitor = Monitor(["each", "all", "p_each", "p_all"], EPOCH)
    run = watched([[[0, 3], [2, 9]], [[2, 4], [5, 1]], [[6, 7]]], values, monitor)
    assert_column(run, "each", {3: (1.502797, 2.075560)})
    assert_column(run, "p_each", {3: (0.222507, 0.125486)})
    assert_column(run, "all", {3: 3.578357})
    assert_column(run, "p_all", {3: 0.0279215})


def test_extremes_stacks_and_reset():
    def values(x):
        v = x.square().sum(0)
        return {"v": v, "least": Min(v.min()), "negative": Max(-v), "sums": x.sum(0), "totals": Stack(x.sum())}

    schemes = [Watch("most", "v", Max), Watch("last", "v", Last), Watch("sums", scheme=Stack)]
    batches = [[[2, 3], [2, 9]], [[2, 4], [5, 1]], [[2, 1], [1, 3]], [[1, -1], [2.5, 1]]]
    run = watched(batches, values, Monitor(["least", "negative", "totals", *schemes], 2))
    assert_column(run, "most", {2: (29, 90), 4: (7.25, 10)})
    assert_column(run, "least", {2: 8, 4: 2})
    assert_column(run, "negative", {2: (-8, -17), 4: (-5, -2)})
    assert_column(run, "last", {2: (29, 17), 4: (7.25, 2)})
    assert_column(run, "sums", {2: [[4, 12], [7, 5]], 4: [[3, 4], [3.5, 0]]})
    assert_column(run, "totals", {2: [16, 12], 4: [7, 3.5]})


@pytest.mark.parametrize(
    ("last", "when", "keywords", "expected"),
    [
        (5, 2, {}, {2: 1.5, 4: 3.5, 5: 5}),  # the end writes the last, partial window
        (5, Every(steps=2) | EPOCH, {"epochs": 2}, {2: 1.5, 4: 3.5, 5: 5, 6: 1, 8: 2.5, 10: 4.5}),
        (4, Every(steps=2) | EPOCH, {}, {2: 1.5, 4: 3.5}),  # two triggers at once write once
        (5, On("step") & Every(steps=2), {}, {2: 1.5, 4: 3.5, 5: 5}),
        (3, EPOCH & Every(steps=2), {"epochs": 4}, {6: 2, 12: 2}),
        (3, 4, {"steps": 8}, {4: 1.75, 8: 2}),  # an epoch's end resets nothing
        (2, Every(epochs=2), {"epochs": 4}, {4: 1.5, 8: 1.5}),
        (3, At(0, 1, epochs=(1,)) | On("start"), {"epochs": 2}, {1: 1, 3: 2.5, 6: 2}),
        (5, lambda step: step.values["v"] == 3, {}, {3: 2, 5: 4.5}),
        (4, ..., {"log": 3}, {3: 2, 4: 4}),
        (3, None, {}, {3: 2}),
    ],
)
def test_triggers_treat_values_and_quantities_alike(last, when, keywords, expected):
    run = counting(last, Monitor(["v", Average("own", ["v"])], when), **keywords)
    assert_column(run, "v", expected)
    assert_column(run, "own", expected)


def test_a_stop_keeps_the_window_and_an_extension_withdraws_the_last_row():
    def train(steps, *hooks):
        return counting(9, Monitor(["v", Average("own", ["v"])], 4), *hooks, steps=steps, save=1, run="run")

    def interrupt(step):
        if step.number == 2:
            signal.raise_signal(signal.SIGINT)

    with pytest.raises(KeyboardInterrupt):
        train(6, interrupt)
    assert (treadle.open("run").step, column(treadle.open("run"), "v")) == (2, {})
    for steps, expected in [(6, {4: 2.5, 6: 5.5}), (6, {4: 2.5, 6: 5.5}), (9, {4: 2.5, 8: 6.5, 9: 9})]:
        run = train(steps)
        assert column(run, "v") == column(run, "own") == expected


def test_a_monitor_can_write_on_an_error():
    with pytest.raises(Crash):
        counting(9, Monitor("v", On("error")), crash_at(4), run="run")
    assert list(column(treadle.open("run"), "v").values()) == [2.5]


@settings(max_examples=6)
@given(st.lists(st.integers(1, 9), min_size=2, max_size=12), st.integers(1, 5), st.data())
def test_windows_match_a_plain_loop_across_a_resume(tmp_path_factory, sizes, every, data):
    folder = tmp_path_factory.mktemp("run")
    batches = [np.random.default_rng(seed).normal(size=size) for seed, size in enumerate(sizes)]

    def train(*hooks):
        monitor = Monitor(["mean", "exp", Watch("high", "mean", Max), Average("own", ["mean"])], every)
        return watched(batches, values, monitor, *hooks, save=1, run=folder)

    def values(x):
        return {"mean": x.mean(), "exp": Mean(x.sum(), len(x), then=torch.exp)}

    with pytest.raises(Crash):
        train(crash_at(data.draw(st.integers(1, len(sizes)))))
    run = train()
    windows = {min(at + every, len(sizes)): batches[at : at + every] for at in range(0, len(sizes), every)}
    assert_column(run, "mean", {step: np.concatenate(own).mean() for step, own in windows.items()})
    assert_column(run, "exp", {step: np.exp(np.concatenate(own).mean()) for step, own in windows.items()})
    assert_column(run, "high", {step: max(map(np.mean, own)) for step, own in windows.items()})
    assert_column(run, "own", {step: np.mean([*map(np.mean, own)]) for step, own in windows.items()})


def test_a_shared_requirement_is_computed_once_a_step():
    calls = []
    shared = Watch("number", lambda step: calls.append(step.number) or step.number)
    run = counting(3, Monitor([Average("a", [shared]), Average("b", [shared, "v"])], EPOCH))
    assert calls == [1, 2, 3]
    assert (run.metrics["a"], run.metrics["b"], "number" in run.metrics) == (2, 14 / 3, False)


def regression():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1)), (torch.randn(48, 4), 5 * torch.randn(48, 1))


def squared_error(model, batch):
    return F.mse_loss(model(batch[0]), batch[1])


def plain_norms(model, data):
    optimizer, rows = torch.optim.SGD(model.parameters(), lr=0.1), []
    for batch in zip(data[0].split(8), data[1].split(8), strict=True):
        optimizer.zero_grad()
        (loss := squared_error(model, batch)).backward()
        size = nn.utils.parameters_to_vector(model.parameters()).norm()
        rows.append([loss.item(), nn.utils.clip_grad_norm_(model.parameters(), 0.5).item(), size.item()])
        optimizer.step()
    return np.array(rows)


@pytest.mark.parametrize(("compile", "accumulate"), [(False, 1), (False, 2), (True, 1)])
def test_norms_match_a_plain_loop_across_a_resume(compile, accumulate):
    model, data = regression()
    expected = plain_norms(copy.deepcopy(model), data)

    def train(*hooks):
        norms = [GradientNorm(scheme=Stack), ParameterNorm(model, "sizes", Stack), ParameterNorm(model)]
        hooks = [Monitor(["loss", *norms], 3), *hooks]
        keywords = {"batch_size": 8 // accumulate, "accumulate": accumulate, "compile": compile, "shuffle": False}
        keywords |= {"epochs": 1, "clip": 0.5, "save": 1, "run": "run", "hooks": hooks, "quiet": True}
        return treadle.fit(model, squared_error, data, optimizer=torch.optim.SGD(model.parameters(), 0.1), **keywords)

    with pytest.raises(Crash):
        train(crash_at(5))
    run = train()
    assert bool(run.plan["updates"]["optimizer"]["compile_from"]) == compile
    assert_column(run, "loss", {3: expected[:3, 0].mean(), 6: expected[3:, 0].mean()})
    assert_column(run, "gradient_norm", {3: expected[:3, 1], 6: expected[3:, 1]})
    assert_column(run, "sizes", {3: expected[:3, 2], 6: expected[3:, 2]})
    assert_column(run, "parameter_norm", {3: expected[2, 2], 6: expected[5, 2]})


def test_monitoring_makes_no_second_pass_and_changes_no_weight():
    def train(watching):
        (model, data), passes = regression(), []
        model[0].register_forward_hook(lambda *_: passes.append("forward"))
        model[0].weight.register_hook(lambda _: passes.append("backward"))
        hooks = [Monitor(["loss", GradientNorm(), ParameterNorm(model)], 2)] * watching
        keywords = {"batch_size": 8, "epochs": 1, "compile": False, "run": False, "quiet": True, "hooks": hooks}
        treadle.fit(model, squared_error, data, optimizer=torch.optim.AdamW(model.parameters()), **keywords)
        return passes, nn.utils.parameters_to_vector(model.parameters()).tolist()

    passes, weights = train(True)
    assert passes == ["forward", "backward"] * 6
    assert weights == train(False)[1]


def two_optimizers(monitor):
    a, b = torch.zeros(1, requires_grad=True), torch.zeros(1, requires_grad=True)
    state = {"a": a, "b": b, "first": torch.optim.SGD([a]), "second": torch.optim.SGD([b])}
    with treadle.Loop(None, state=state, steps=2, hooks=[monitor], run=False, quiet=True) as loop:
        for step in loop:
            step.update(state["first"], lambda batch: (3 * a + 4 * b).sum())
            step.update(state["second"], lambda batch: (3 * a + 4 * b).sum())
    return loop.run.metrics


def test_each_optimizer_has_its_own_gradient_norm():
    metrics = two_optimizers(Monitor([GradientNorm("first", "of_a"), GradientNorm("second", "of_b")]))
    assert (metrics["of_a"], metrics["of_b"]) == (3, 4)
    with pytest.raises(treadle.UsageError, match="'first', 'second'"):
        two_optimizers(Monitor(GradientNorm()))


def test_a_gradient_norm_needs_no_count_of_samples():
    def loss(model, graph):
        return Mean(6 * model.weight.sum(), 2)

    graphs = [{"nodes": torch.zeros(3), "edges": torch.zeros(5)}]
    model, keywords = nn.Linear(1, 1), {"epochs": 1, "run": False, "hooks": [Monitor(GradientNorm())]}
    run = treadle.fit(model, loss, graphs, optimizer=torch.optim.SGD(model.parameters()), **keywords)
    assert run.metrics["gradient_norm"] == 3


def test_a_step_that_overflows_in_fp16_has_no_gradient_norm():
    model = nn.Linear(1, 1, bias=False)
    nn.init.ones_(model.weight)
    hooks = [Monitor([GradientNorm(), Average("own", GradientNorm())], 1)]
    keywords = {"epochs": 1, "precision": "fp16", "run": False, "hooks": hooks}
    data = [torch.tensor([[1000.0]]), torch.tensor([[2.0]])]
    run = treadle.fit(
        model, lambda m, x: m(x).float().sum(), data, optimizer=torch.optim.SGD([model.weight]), **keywords
    )
    assert column(run, "gradient_norm") == column(run, "own") == {2: 2}


def test_none_is_no_observation():
    even = Watch("even", lambda step: None if step.number % 2 else step.number, Mean)
    run = counting(4, Monitor([even, Average("own", even)], At(1, 4)))
    assert column(run, "even") == column(run, "own") == {4: 3}


def test_a_quantity_may_give_several_results():
    class Spread(Average):
        def result(self):
            return {"total": torch.tensor(self.total), "count": self.count}

    run = counting(3, Monitor(Spread("spread", "v")), run="run")
    assert (run.metrics["spread/total"], run.metrics["spread/count"]) == (6, 3)


def test_only_a_users_function_may_draw_random_numbers():
    model = nn.Linear(1, 1)
    assert not Monitor(["loss", GradientNorm(), ParameterNorm(model)]).may_draw

    def draws(folder, *hooks):
        monitor = Monitor([ParameterNorm(model), Watch("draw", lambda step: torch.rand(()) + np.random.random())], 1)
        return column(counting(4, monitor, *hooks, run=folder, save=1, seed=0), "draw")

    with pytest.raises(Crash):
        draws("resumed", crash_at(3))
    assert draws("resumed") == draws("whole")


def test_the_latest_value_wins_when_a_rank_has_no_samples():
    ranks = [Monitor(Watch("number", lambda step: step.number)) for _ in range(2)]
    for number, shares in enumerate([(4, 4), (1, 0)], 1):
        for monitor, samples in zip(ranks, shares, strict=True):
            step = StepRecord(number, 1, samples)
            monitor.before_step(step)
            monitor.after_step(step)
    assert ranks[0].read(lambda own: [own, ranks[1].state_dict()["window"]]) == {"number": 2}


def test_a_quantity_gets_the_samples_of_all_ranks():
    def share(*rows):
        x = torch.tensor(rows)
        values = {"each": x, "mean": x.mean(), "root": Mean(x.sum(), len(x), then=lambda mean: mean.sqrt())}
        step = StepRecord(1, 1, len(x))
        step.values = values
        return step

    def feed(step, gather):
        monitor = Monitor([Average(name, name) for name in step.values])
        monitor.begin(None, gather)
        monitor.after_step(step)
        return monitor.read(None)

    sent = []
    feed(share(9.0), lambda own: sent.append(pickle.dumps(own)) or [own])
    row = feed(share(1.0, 2.0), lambda own: [own, pickle.loads(sent.pop(0))])
    assert row == {"each": [1, 2, 9], "mean": 4, "root": 2}


def twice(quantity):
    return [Monitor(quantity, prefix="a"), Monitor(quantity, prefix="b")]


@pytest.mark.parametrize(
    ("monitors", "cause"),
    [
        (lambda: [Monitor([3])], "not 3"),
        (lambda: [Monitor(Watch("v", Max))], "then scheme="),
        (lambda: [Monitor(Watch("v", scheme="max"))], "treadle.Max"),
        (lambda: [Monitor(ParameterNorm(nn.Linear(1, 1).parameters()))], "needs a module"),
        (lambda: [Monitor(Average(requires=["v"]))], "name of its own"),
        (lambda: [Monitor(["v", "v"])], "name of its own"),
        (lambda: [Monitor(["v", Average("v", ["v"])])], "name of its own"),
        (lambda: [Monitor("v"), Monitor(Average("v", ["v"]))], "written twice"),
        (lambda: [Monitor("v", 1, prefix="train")], "train/v"),
        (lambda: [Monitor("v", prefix="valid")], "prefix 'valid'"),
        (lambda: twice(Average("own", ["v"])), "one monitor"),
        (lambda: [Monitor("w")], "needs 'w'.*'v'"),
        (lambda: [Monitor(Average("own", ["w"]))], "needs 'w'.*'v'"),
        (lambda: [Monitor("v", Every(steps=0))], "at least 1"),
        (lambda: [Monitor("v", Every(minutes=float("nan")))], "minutes above 0"),
        (lambda: [Monitor("v", On("after_lunch"))], "no event"),
        (lambda: [Monitor(Watch("ragged", lambda step: torch.zeros(step.number), Stack))], "shapes"),
    ],
)
def test_mistakes_are_named(monitors, cause):
    with pytest.raises(treadle.UsageError, match=cause):
        counting(3, *monitors())
