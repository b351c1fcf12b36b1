"""The compiled update: when it is used, and that it is never trusted blindly."""

import gc
import os
import random
import signal
import subprocess
import sys
import time
import warnings
import weakref
from functools import partial

import numpy as np
import pytest
import torch
import torch._inductor.config
import torch.nn.functional as F
from harness import Crash, assert_identical, interrupted, loss, net, signal_at, table, train
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch._dynamo.utils import counters
from torch._inductor import compiler_bisector
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import treadle
from treadle.engine.compile import decompositions as loops
from treadle.engine.compile.graph import LEFT


def plan_of(result):
    return result[2].plan["updates"]["optimizer"]


SGD = partial(torch.optim.SGD, lr=0.1)
CALLS = torch.zeros(())


def counted(function):
    """Each compiled call of it adds to `CALLS`, unless it is undone."""

    def counting(model, batch):
        if torch.compiler.is_compiling():
            CALLS.add_(1)
        return function(model, batch)

    return counting


@pytest.fixture
def counts():
    """Gives the counted calls so far, and the graphs that have been made."""
    before = counters["stats"]["unique_graphs"]
    CALLS.zero_()
    return lambda: (int(CALLS), counters["stats"]["unique_graphs"] - before)


@pytest.fixture
def graphs(counts, monkeypatch):
    """As `counts`. By torch's switch for finding its own faults, graphs run as traced, which saves seconds each."""
    keeps_backend = torch._inductor.config.patch({"test_configs.bisect_keep_custom_backend_for_inductor": True})
    with keeps_backend, monkeypatch.context() as patch:
        for name, value in {"BACKEND": "inductor", "SUBSYSTEM": "pre_grad_graph", "MAX": "-1"}.items():
            patch.setenv(f"TORCH_BISECT_{name}", value)
        patch.setattr(compiler_bisector.CompilerBisector, "bisection_enabled", True)
        compiler_bisector.get_env_val.cache_clear()
        yield counts
    compiler_bisector.get_env_val.cache_clear()


def miscompiled(name, factor):
    """An identity in eager mode, with a decomposition that is not."""
    torch.library.define(f"treadle_tests::{name}", "(Tensor x) -> Tensor")
    kernel = torch.library.impl(f"treadle_tests::{name}", "CompositeImplicitAutograd")
    kernel(lambda x: x * (1 if type(x) is torch.Tensor else factor))
    return getattr(torch.ops.treadle_tests, name)


doubled, nudged = miscompiled("doubled", 2), miscompiled("nudged", 1.001)
FAILURES = []


@torch.library.custom_op("treadle_tests::fragile", mutates_args=())
def fragile(x: torch.Tensor) -> torch.Tensor:
    """At each call it takes the first of `FAILURES`, and raises that unless it is None."""
    if FAILURES and (error := FAILURES.pop(0)):
        raise error
    return x.clone()


fragile.register_fake(torch.empty_like)
fragile.register_autograd(lambda context, gradient: gradient)


def fragile_if_compiled(model, batch):
    value = loss(model, batch)["loss"]
    return fragile(value) if torch.compiler.is_compiling() else value


def test_a_compiled_run_with_dropout_and_batchnorm_resumes_bit_for_bit():
    def go(run, hook=()):
        LEFT.clear()  # as in a new process
        return train(run, compile=True, schedule=treadle.Cosine(3), save=4, hooks=hook)

    straight = go("straight")
    assert plan_of(straight)["compile_from"] == 2
    hits = counters["inductor"]["fxgraph_cache_hit"]
    assert_identical(straight, interrupted(partial(go, "stopped"), [1, 7, -14]))
    assert counters["inductor"]["fxgraph_cache_hit"] == hits + 3  # no resume generates its code again
    assert not torch._inductor.config.deterministic
    eager = train(False, compile=False, schedule=treadle.Cosine(3))
    assert straight[2].metrics == pytest.approx(eager[2].metrics, rel=1e-3)


@pytest.mark.parametrize(
    "make_optimizer",
    [
        partial(torch.optim.SGD, lr=0.1),
        partial(torch.optim.SGD, lr=0.1, momentum=0.9, nesterov=True, maximize=True),
        partial(torch.optim.Adam, lr=0.01, amsgrad=True),
        lambda parameters: torch.optim.AdamW([{"params": [p], "lr": 0.01 * i} for i, p in enumerate(parameters)]),
    ],
)
@pytest.mark.parametrize("accumulate", [1, 3])
def test_one_graph_serves_every_rate(graphs, make_optimizer, accumulate):
    keywords = {"make_optimizer": make_optimizer, "accumulate": accumulate, "schedule": treadle.Cosine(2), "steps": 6}
    keywords["loss"] = counted(loss)
    compiled, eager = (train(False, table(48), model=net(), compile=each, **keywords) for each in (True, False))
    assert_close(compiled[0].state_dict(), eager[0].state_dict())
    assert_close(compiled[0][0].weight.grad, eager[0][0].weight.grad)
    assert graphs() == (5 * accumulate, 1)


def wrong_gradient(model, batch):
    value = loss(model, batch)["loss"]
    wrong = doubled(value)
    return wrong + (value - wrong).detach()


def wrong_bias_correction(graph):
    for node in graph.find_nodes(op="call_function", target=torch.ops.aten.log.default):
        if node.meta["val"].dtype is torch.float64:
            node.target = torch.ops.aten.log2.default


@pytest.mark.parametrize(
    ("function", "fault", "why"),
    [(wrong_gradient, None, "other values or gradients"), (loss, wrong_bias_correction, "other weights")],
)
def test_a_wrong_graph_is_caught_and_leaves_no_trace(function, fault, why):
    def go(run, compile):
        model = net(noisy=True)
        model.calls = 0

        def counting(model, batch):
            model.calls += 1
            return function(model, batch)

        result = train(run, model=model, loss=counting, compile=compile)
        assert model.calls == 20
        return result

    with torch._inductor.config.patch(post_grad_custom_pre_pass=fault):
        result = go("run", True)
    assert_identical(result, go(False, False))
    assert plan_of(result)["compile_from"] is None and why in plan_of(result)["why"]
    assert plan_of(result)["why"] in (result[2].path / "log.txt").read_text()


@pytest.mark.parametrize("wrong", [False, True])
def test_masks_and_missing_values_neither_fail_a_graph_nor_spare_it_the_check(wrong):
    def masked(model, batch):
        out = model(batch.nan_to_num()).index_fill(1, torch.tensor([0]), -torch.inf)
        return doubled(out) if wrong else out

    model, x = net(), table(24)[0].index_fill(1, torch.tensor([2]), torch.nan)
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        assert_close(treadle.predict(model, masked, x, batch_size=8, compile=True), masked(model, x))
    assert any("other values" in str(each.message) for each in warned) == wrong


def test_a_rate_that_is_a_tensor_is_followed_in_any_group(graphs):
    def go(compile):
        rate = torch.tensor(0.1)

        def make_optimizer(parameters):
            first, *rest = parameters
            return torch.optim.SGD([{"params": [first]}, {"params": rest, "lr": rate}], lr=0.1)

        keywords = {"make_optimizer": make_optimizer, "hooks": lambda step: rate.mul_(0.5), "compile": compile}
        return train(False, table(48), model=net(), loss=counted(loss), steps=5, **keywords)[0].state_dict()

    assert_close(go(True), go(False))
    assert graphs() == (4, 1)


@pytest.mark.parametrize("changes", [1, 99])
def test_python_values_in_the_loss_are_never_baked_in(graphs, changes):
    def go(compile):
        weight = {"now": 1.0}

        def weighted(model, batch):
            return loss(model, batch)["loss"] * weight["now"]

        def change(step):
            weight["now"] += 3 <= step.number < 3 + changes

        keywords = {"make_optimizer": partial(torch.optim.SGD, lr=0.01), "hooks": change, "compile": compile}
        return train(False, table(48), model=net(), loss=weighted, steps=10, **keywords)

    compiled = go(True)
    assert_close(compiled[0].state_dict(), go(False)[0].state_dict())
    assert (plan_of(compiled)["compile_from"] is None) == (changes > 1)
    assert ("keeps changing: weight['now'] (test_compile.py, line" in plan_of(compiled)["why"]) == (changes > 1)


def test_a_forward_hook_added_later_is_obeyed(graphs):
    def go(compile):
        model = net()

        def add(step):
            if step.number == 3:
                model[0].register_forward_hook(lambda module, inputs, output: output * 2)

        return train(False, table(48), model=model, steps=6, hooks=add, compile=compile)[0].state_dict()

    assert_close(go(True), go(False))
    assert graphs()[1] == 2


def test_what_cannot_be_traced_runs_eagerly_and_says_why(graphs):
    def branching(model, batch):
        value = loss(model, batch)["loss"]
        return value if value > 0 else -value

    result = train(False, loss=branching, compile=True)
    assert_identical(result, train(False, loss=branching, compile=False))
    assert "cannot be compiled" in plan_of(result)["why"]


def test_aggregates_and_carried_state_come_through_a_graph(graphs):
    def go(compile):
        state = {"memory": torch.zeros(3)}

        def remembering(model, batch):
            out = model(batch[0]) + state["memory"]
            total = out.square().sum()
            return {
                "loss": treadle.Mean(total, len(out)),
                "root": treadle.Max(total, then=torch.sqrt),
                "memory": treadle.Carry(out.mean(0)),
            }

        return train(False, table(48), model=net(), loss=counted(remembering), state=state, steps=6, compile=compile)[
            2
        ].metrics

    assert go(True) == pytest.approx(go(False))
    assert graphs() == (5, 1)


def test_a_compiled_step_that_diverges_names_itself_and_spares_the_weights(graphs):
    x, y = table(48)
    x[24] = torch.nan
    model = net()
    with pytest.raises(treadle.Diverged, match="step 4"):
        train(False, (x, y), model=model, shuffle=False, compile=True)
    assert all(parameter.isfinite().all() for parameter in model.parameters())


def test_without_a_compiler_auto_is_eager_and_true_is_an_error():
    with torch._inductor.config.patch({"cpp.cxx": (None, "no-such-compiler")}):
        with pytest.raises(treadle.UsageError, match=r"no C\+\+ compiler"):
            train(False, compile=True)
        assert "compiler" in plan_of(train(False, steps=10**7, hooks=lambda step: step.stop()))["why"]


def test_auto_compiles_long_runs_and_waits_in_endless_ones():
    starts = [
        plan_of(train(False, steps=steps, hooks=lambda step: step.stop()))["compile_from"]
        for steps in (100, 5000, 10**7, float("inf"))
    ]
    assert starts[:3] == [None, None, 2]
    assert starts[3] > 5000
    endless = partial(train, False, steps=float("inf"), accumulate=3, batch_size=7, hooks=lambda step: step.stop())
    assert plan_of(endless()) == plan_of(endless())  # whatever the process has seen


@pytest.mark.parametrize("true", [1, np.True_])
def test_any_true_value_asks_to_compile(true):
    assert plan_of(train(False, steps=1, compile=true))["compile_from"] == 2


def ragged(lengths):
    generator = torch.Generator().manual_seed(0)
    return [
        (torch.randn(8, 2 * length, 4, generator=generator)[:, ::2], torch.randint(3, (8,), generator=generator))
        for length in lengths
    ]


def pooled(model, batch):
    x, y = batch
    return F.cross_entropy(model(x).mean(1) if x.shape[1] < 9 else model(x).amax(1), y)


@pytest.mark.parametrize("accumulate", [1, 2])
def test_one_graph_serves_batches_of_many_lengths(graphs, accumulate):
    lengths = [3, 5, 4, 7, 1, 2, 12, 6]
    keywords = {"loss": counted(pooled), "epochs": 1, "batch_size": None, "accumulate": accumulate}
    compiled, eager = (train(False, ragged(lengths), model=net(), compile=each, **keywords) for each in (True, False))
    assert_close(compiled[0].state_dict(), eager[0].state_dict())
    # Not the first step's, nor a length of 1, nor one at which the loss takes another branch.
    assert graphs() == (len(lengths) - accumulate - 2, 1)


def test_which_lengths_a_graph_serves_does_not_depend_on_where_the_run_resumed():
    def marked(model, batch):
        return nudged(pooled(model, batch))

    def go(run, hook=()):
        data = ragged([3, 5, 12, 4, 10, 6])
        return train(run, data, model=net(), loss=marked, epochs=1, batch_size=None, log=1, compile=True, hooks=hook)

    straight = go("straight")
    assert plan_of(straight)["compile_from"] == 2
    assert_identical(straight, interrupted(partial(go, "stopped"), [2, 4]))


def test_a_field_that_the_loss_ignores_or_has_twice_and_pythons_draws_resume_alike(graphs):
    def drawing(model, batch):
        return pooled(model, batch[:2]) * random.uniform(1, 2) + batch[2].mean()

    def go(run, hook=()):
        data = [(x.contiguous(), y) for x, y in ragged([3] * 4 + [4, 5, 6])]
        data = [(x, y, x, torch.zeros(8, 2 + (index == 3))) for index, (x, y) in enumerate(data)]
        return train(run, data, model=net(), loss=counted(drawing), epochs=1, batch_size=None, compile=True, hooks=hook)

    straight = go("straight")
    assert graphs()[0] == 5  # all but the first, and the one with the odd field
    assert_identical(straight, interrupted(partial(go, "stopped"), [2, 5]))


def test_a_short_last_batch_is_not_worth_a_graph(graphs):
    train(False, table(50), model=net(), loss=counted(loss), epochs=2, compile=True)
    assert graphs() == (14 - 1 - 2, 1)


class Medley(nn.Module):
    """Has one of each kind of layer that a small graph makes into loops."""

    def __init__(self):
        torch.manual_seed(0)
        super().__init__()
        self.words, self.gru = nn.Embedding(5, 4), nn.GRU(4, 4, batch_first=True)
        self.lstm = nn.LSTM(4, 4, batch_first=True)
        self.picture, self.head = nn.Conv2d(1, 2, 3, padding=1), nn.Linear(16, 3)

    def forward(self, x):
        states = self.lstm(self.gru(self.words((x[:, :2] > 0).long()))[0])[0]
        picture = F.interpolate(F.max_pool2d(self.picture(states[:, None]), 2), scale_factor=2.0)
        return self.head(picture.flatten(1))


def test_a_small_graph_trains_as_eager_does_and_never_writes_over_what_it_gave_out():
    def go(compile):
        model, seen = Medley(), []

        def keep(step):
            seen.append([*step.values.values(), *(parameter.grad for parameter in model.parameters())])

        keywords = {"make_optimizer": partial(torch.optim.SGD, lr=0.1), "steps": 6, "hooks": keep, "compile": compile}
        plan = plan_of(train(False, table(48), model=model, **keywords))
        outputs = treadle.predict(model.head, nn.Linear.forward, torch.eye(16), batch_size=2, compile=compile)
        assert torch.is_grad_enabled()
        return plan, [seen, outputs]

    plan, seen = go(True)
    assert plan["compile_from"] == 2, plan["why"]
    assert_close(seen, go(False)[1])


class Picked(torch.autograd.Function):
    """The size of what it sorts depends on the data."""

    @staticmethod
    def forward(context, x, mask):
        context.save_for_backward(mask)
        return x[mask].sort()[0].sum()

    @staticmethod
    def backward(context, gradient):
        return gradient * context.saved_tensors[0], None


def faint_edges(out):
    """Convolutions of slices, too faint for the first call's check to notice if they read the wrong memory."""
    kernel = torch.arange(9.0).view(1, 1, 3, 3)
    return sum(F.conv2d(out[:, 1:2], kernel, stride=stride).square().mean() for stride in (1, 2)) / 1e4


@pytest.mark.parametrize("extra", [faint_edges, lambda out: Picked.apply(out, out > 0) / 100])
def test_generated_code_keeps_to_its_own_memory(extra):
    def both(model, batch):
        value = extra(out := model(batch))
        return {"loss": out.mean() + value, "extra": value}

    def go(compile):
        torch.manual_seed(0)
        data = torch.randn(8, 1, 9, 9) - torch.linspace(2, -2, 8).view(8, 1, 1, 1)
        keywords = {"batch_size": 2, "steps": 8, "log": 1, "shuffle": False, "compile": compile}
        return train(False, data, model=nn.Conv2d(1, 3, 1, stride=2), loss=both, **keywords)

    compiled, eager = go(True), go(False)
    assert plan_of(compiled)["compile_from"] == 2, plan_of(compiled)["why"]
    assert_close(*([row["train/extra"] for row in each[2].history] for each in (compiled, eager)), rtol=1e-3, atol=0)


@torch.library.custom_op("treadle_tests::misdescribed", mutates_args=())
def misdescribed(x: torch.Tensor) -> torch.Tensor:
    """Its result is laid out otherwise than the compiler is told, as happens with torch's own operators."""
    return x.T.contiguous().T


misdescribed.register_fake(torch.empty_like)


def test_a_result_in_an_unforeseen_layout_is_caught_however_faint():
    def faint(model, batch):
        return 1 + misdescribed(batch) / 1000

    x = table(24)[0]
    with pytest.warns(UserWarning, match="runs eagerly.*stride"):
        assert_close(treadle.predict(net(), faint, x, batch_size=8, compile=True), faint(None, x))


def test_gradients_that_are_parts_of_each_other_accumulate_apart():
    def joined(model, batch):
        shifted = batch[0] + torch.cat([model[0], model[1]]) + model[2]
        return (shifted @ model[3]).view(-1).square().mean()  # a product as a loop can be viewed like any other

    def go(compile):
        torch.manual_seed(0)
        model = nn.ParameterList([torch.randn(2), torch.randn(2), torch.randn(4), torch.randn(4, 3)])
        keywords = {"make_optimizer": partial(torch.optim.SGD, lr=0.1), "batch_size": 24, "accumulate": 2, "steps": 4}
        return train(False, table(48), model=model, loss=joined, compile=compile, **keywords)

    compiled = go(True)
    assert plan_of(compiled)["compile_from"] == 2, plan_of(compiled)["why"]
    assert_close(compiled[0].state_dict(), go(False)[0].state_dict())


def test_what_an_update_changes_in_place_is_noticed_by_autograd_and_by_the_data():
    def go(compile):
        model, x = nn.ParameterList([torch.ones(4)]), table()[0]
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

        def editing(batch):
            x.add_(1)
            return (batch * model[0]).mean()

        keywords = {"batch_size": 8, "steps": 5, "seed": 0, "run": False, "device": "cpu", "compile": compile}
        with treadle.Loop(x, state={"model": model, "optimizer": optimizer}, **keywords) as loop:
            for step in loop:
                before = model[0].square().sum()
                step.update(optimizer, editing)
                with pytest.raises(RuntimeError, match="modified by an inplace operation"):
                    before.backward()
        assert loop.run.plan["updates"]["optimizer"]["compile_from"] == (2 if compile else None)
        return model[0]

    assert_close(go(True), go(False))


def test_evaluate_and_predict_keep_their_graphs_and_follow_the_model(graphs):
    model, data, factor = net(noisy=True), table(50), [1.0]

    def classes(model, batch):
        return (model(batch[0]) * factor[0]).argmax(1)

    functions = [(treadle.evaluate, counted(loss)), (treadle.predict, counted(classes))]
    for _ in range(2):
        for call, function in functions:
            assert_close(call(model, function, data, batch_size=8, compile=True), call(model, function, data))
        model[0].weight.data *= 2
        factor[0] = -1.0
    assert graphs() == (4 * 5, 3)
    with pytest.warns(UserWarning, match="runs eagerly"):
        drawn = treadle.predict(model, lambda *_: torch.tensor(np.random.rand(8)), data, batch_size=8, compile=True)
    assert len(drawn.unique()) == 56
    alive = weakref.ref(model)
    del model
    gc.collect()
    assert alive() is None


def test_torchs_own_attention_and_unflatten_are_traced(graphs):
    def attending(model, batch):
        return F.cross_entropy(model(batch[0].unflatten(1, (1, 4)))[:, 0], batch[1])

    def go(compile):
        torch.manual_seed(0)
        model = nn.TransformerEncoderLayer(4, 2, 8, dropout=0, batch_first=True)
        return train(False, table(48), model=model, loss=attending, make_optimizer=SGD, steps=3, compile=compile)

    compiled = go(True)
    assert plan_of(compiled)["compile_from"] == 2, plan_of(compiled)["why"]
    assert_close(compiled[0].state_dict(), go(False)[0].state_dict())


def test_a_long_recurrence_is_not_unrolled(graphs):
    def last_state(model, batch):
        return model(batch)[1].sum()

    result = train(
        False, torch.ones(8, 65, 1), model=nn.GRU(1, 1, batch_first=True), loss=last_state, steps=2, compile=True
    )
    assert "GRU" in plan_of(result)["why"] and graphs()[1] == 0


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.data())
def test_convolutions_as_loops_are_torchs_or_left_to_torch(data):
    def draw(least, most, count=2):
        return [data.draw(st.integers(least, most)) for _ in range(count)]

    rows, inputs, outputs = draw(1, 3, 3)
    x, weight = torch.randn(rows, inputs, *draw(3, 6)), torch.randn(outputs, inputs, *draw(1, 3))
    how = ([data.draw(st.sampled_from([1, 1, 1, 2]))] * 2, draw(0, 1), [1, 1], False, [0, 0], 1)
    forward = (x, weight, torch.randn(outputs), *how)
    expected = torch.ops.aten.convolution(*forward)
    backward = (torch.randn_like(expected), x, weight, [outputs], *how, [True] * 3)
    if how[0] == [1, 1] and all(padding < size for padding, size in zip(how[1], weight.shape[2:], strict=True)):
        assert_close(loops.convolution(*forward), expected)
        assert_close(loops.convolution_backward(*backward), torch.ops.aten.convolution_backward(*backward))
    else:
        assert loops.convolution(*forward) is loops.convolution_backward(*backward) is NotImplemented


def test_a_run_that_is_stopped_at_every_step_stays_compiled(graphs):
    result = interrupted(lambda hook: train("run", model=net(), compile=True, steps=13, hooks=hook), range(1, 13))
    assert plan_of(result)["compile_from"] == 2


def masked_tokens():
    """Every other batch has ignored targets, and the fourth and the last two have no others."""
    x, y = table(64)
    y[8:12] = y[24:32] = y[40:43] = y[48:] = -100
    return x, y


@pytest.mark.parametrize(
    "keywords",
    [{}, {"accumulate": 2}, {"micro_batch_size": 4, "precision": "fp16"}],
    ids=str,
)
def test_ignored_targets_weigh_in_a_graph_as_they_do_eagerly(counts, keywords):
    def go(compile):
        more = {"make_optimizer": SGD, "shuffle": False, "epochs": 2, "log": 4, "compile": compile}
        return train(False, masked_tokens(), model=net(), loss=counted(loss), **keywords, **more)

    compiled, eager, tolerance = go(True), go(False), 5e-3 if "precision" in keywords else 1e-5
    assert plan_of(compiled)["compile_from"] == 2, plan_of(compiled)["why"]
    assert counts()[0] >= 14
    assert_close(compiled[0].state_dict(), eager[0].state_dict(), rtol=tolerance, atol=tolerance)
    rows = ([row["train/loss"] for row in each[2].history] for each in (compiled, eager))
    assert_close(*rows, rtol=tolerance, atol=tolerance)


def test_a_graph_follows_the_loss_scale_through_overflows(graphs):
    def go(compile):
        keywords = {"make_optimizer": partial(torch.optim.SGD, lr=1e-4), "precision": "fp16", "steps": 12, "log": 12}
        steep = counted(lambda *given: loss(*given)["loss"] * 3000)
        return train(False, table(48), model=net(), loss=steep, compile=compile, **keywords)

    compiled, eager = go(True), go(False)
    assert graphs() == (11, 1)
    assert 1 < compiled[2].metrics["train/skipped"] == eager[2].metrics["train/skipped"] < 10
    assert_close(compiled[0].state_dict(), eager[0].state_dict(), rtol=0, atol=5e-3)


@pytest.mark.filterwarnings("ignore:Torchinductor does not support")
@pytest.mark.parametrize("dtype", [torch.complex64, torch.bfloat16, "sparse"], ids=str)
def test_unusual_parameters_train_as_they_do_eagerly(dtype):
    def squared(model, batch):
        return ((model(batch[1]) if dtype == "sparse" else model.weight[batch[1]]) - 1).abs().square().mean()

    def go(compile):
        torch.manual_seed(0)
        model = nn.Embedding(3, 4, sparse=True) if dtype == "sparse" else nn.Embedding(3, 4)
        model.weight.data = torch.randn(3, 4, dtype=torch.float32 if dtype == "sparse" else dtype)
        return train(False, model=model, loss=squared, make_optimizer=SGD, clip=0.1, steps=5, compile=compile)

    compiled = go(True)
    assert dtype == torch.complex64 or plan_of(compiled)["compile_from"] == (None if dtype == "sparse" else 2)
    assert compiled[0].weight.grad.is_sparse == (dtype == "sparse")
    assert_close(compiled[0].state_dict(), go(False)[0].state_dict())


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_that_is_turned_on_later(graphs, reentrant):
    def go(compile):
        model = net()
        model.saves = False

        def saving(model, batch):
            hidden = model[0](batch[0])
            out = checkpoint(model[2], hidden, use_reentrant=reentrant) if model.saves else model[2](hidden)
            return F.cross_entropy(out, batch[1])

        keywords = {"hooks": lambda step: setattr(model, "saves", step.number >= 3), "steps": 6, "compile": compile}
        return train(False, table(48), model=model, loss=saving, make_optimizer=SGD, **keywords)

    compiled = go(True)
    assert plan_of(compiled)["why"] == "reentrant checkpointing is not compiled" * reentrant
    assert_close(compiled[0].state_dict(), go(False)[0].state_dict())


def test_a_frozen_copy_that_the_loss_moves_is_moved_once_a_step():
    def go(compile):
        model = nn.ModuleList([net(), net(seed=1).requires_grad_(False)])

        def distilling(model, batch):
            for student, teacher in zip(model[0].parameters(), model[1].parameters(), strict=True):
                teacher.data.mul_(0.5).add_(student.detach(), alpha=0.5)
            return (model[0](batch[0]) - model[1](batch[0])).square().mean()

        return train(False, table(48), model=model, loss=distilling, make_optimizer=SGD, steps=4, compile=compile)

    compiled = go(True)
    assert plan_of(compiled)["compile_from"] == 2, plan_of(compiled)["why"]
    assert_close(compiled[0].state_dict(), go(False)[0].state_dict())


@pytest.fixture
def failures():
    yield FAILURES
    FAILURES.clear()


@pytest.mark.parametrize(("calls", "accumulate"), [(0, 1), (1, 1), (4, 1), (5, 2)])
def test_a_graph_that_fails_at_any_call_leaves_an_eager_run_that_resumes_alike(failures, calls, accumulate):
    """Its first calls are the eager reference and the rehearsal."""

    def go(run, hook=(), **keywords):
        keywords = {"accumulate": accumulate, "steps": 6, "save": 6, "hooks": hook, "compile": True} | keywords
        return train(run, table(48), loss=fragile_if_compiled, make_optimizer=SGD, **keywords)

    failures += [None] * calls + [torch.OutOfMemoryError()]
    straight = go("straight")
    assert plan_of(straight)["why"] == "the compiled graph ran out of memory"
    assert_close(straight[0].state_dict(), go(False, compile=False)[0].state_dict())
    failures += [None] * calls + [torch.OutOfMemoryError()]
    resumed = interrupted(partial(go, "stopped"), [-4])
    assert plan_of(resumed) == plan_of(straight)
    assert_identical(straight, resumed)


def test_pythons_draws_in_a_call_that_fails_are_drawn_again(graphs, failures):
    def drawing(model, batch):
        return random.uniform(1, 2) * fragile_if_compiled(model, batch)

    go = partial(train, False, table(48), loss=drawing, make_optimizer=SGD, steps=5)
    failures += [None] * 3 + [torch.OutOfMemoryError()]
    assert_close(go(model=net(), compile=True)[0].state_dict(), go(model=net(), compile=False)[0].state_dict())
    assert not failures


def test_an_error_that_eager_meets_too_does_not_change_the_plan(graphs, failures):
    def go(run):
        return train(run, table(48), loss=lambda *both: fragile(loss(*both)["loss"]), steps=6, save=2, compile=True)

    failures += [None] * 6 + [Crash(), Crash()]
    with pytest.raises(Crash):
        go("run")
    assert plan_of(go("run"))["compile_from"] == 2


def test_a_resume_that_cannot_compile_says_so_and_changes_nothing(graphs, failures):
    def go(run, hook=(), compile=True):
        return train(run, loss=fragile_if_compiled, steps=6, hooks=hook, compile=compile)

    for run in ("run", "eager"):
        with pytest.raises(SystemExit):
            go(run, signal_at(3))
    without_compiler = torch._inductor.config.patch({"cpp.cxx": (None, "no-such-compiler")})
    with without_compiler:
        with pytest.raises(treadle.UsageError, match=r"no C\+\+ compiler.*compile=False"):
            go("run")
        assert go("eager", compile=False)[2].step == 6
    failures.append(torch.OutOfMemoryError())
    with pytest.raises(treadle.UsageError, match=r"out of memory.*compile=False"):
        go("run")
    assert_identical(go("run"), go("straight"))


def python(program):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    return subprocess.Popen([sys.executable, "-c", program], env=environment, stdout=subprocess.PIPE, text=True)


LONG_COMPILE = """
import time, torch._inductor.config
from harness import train

torch._inductor.config.post_grad_custom_pre_pass = lambda graph: print("compiling", flush=True) or time.sleep(100)
train("run", compile=True)
"""


def test_a_second_stop_signal_ends_a_long_compile():
    with python(LONG_COMPILE) as process:
        assert process.stdout.readline() == "compiling\n"
        for _ in range(2):
            assert process.poll() is None
            process.terminate()
            time.sleep(0.2)
        assert process.wait(20) in (128 + signal.SIGTERM, -signal.SIGTERM)


WITHOUT_A_NAME = """
import sys, torch, treadle
from harness import train

def loaded():
    return [name for name in sys.modules if name.startswith(("treadle.engine.compile", "torch._inductor.compile_fx"))]

train(False, plain=True)
train(False, compile=False)
assert not loaded(), loaded()
train(False, steps=300, hooks=lambda step: step.stop())
assert not {"treadle._torch.dynamo", "torch._inductor.compile_fx"} & sys.modules.keys()

del torch._dynamo.reset_code
for keywords in ({"compile": True}, {"steps": 10**7}):
    run = train(False, hooks=lambda step: step.number == 3 and step.stop(), **keywords)[2]
    print(run.step, run.plan["updates"]["optimizer"]["why"])
"""


def test_the_compiler_is_imported_only_to_compile_and_a_torch_without_a_name_trains_eagerly():
    lines = python(WITHOUT_A_NAME).communicate()[0].splitlines()
    assert len(lines) == 2
    assert all(line.startswith(f"3 torch {torch.__version__} lacks") and "reset_code" in line for line in lines)


ON_TWO_RANKS = """
import os
from contextlib import suppress
from engine.test_compile import *
from harness import crash_at

def go(run, hook=(), fails=True):
    FAILURES[:] = [None] * 3 + [torch.OutOfMemoryError()] if fails and os.environ["RANK"] == "1" else []
    return train(run, table(48), loss=marked, model=net(), steps=6, save=6, compile=True, hooks=hook)

def marked(model, batch):
    return fragile_if_compiled(model, batch) * (1.01 if torch.compiler.is_compiling() else 1)

straight = go("straight")
with suppress(Crash):
    go("stopped", crash_at(5))
assert_identical(straight, go("stopped", fails=False))
assert [(each["rank"], each["step"]) for each in straight[2].plan["fallbacks"]] == [(1, 3)]
"""


def test_a_fallback_on_another_rank_alone_is_stored_and_taken_again():
    flags = ["--nproc-per-node", "2", "--local-addr", "127.0.0.1", "--rdzv-backend", "c10d"]
    flags += ["--rdzv-endpoint", "127.0.0.1:0", "--no-python", sys.executable, "-c", ON_TWO_RANKS]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "GLOO_SOCKET_IFNAME": "lo"}
    environment["CUDA_VISIBLE_DEVICES"] = ""
    subprocess.run([sys.executable, "-m", "torch.distributed.run", *flags], env=environment, check=True, timeout=300)
