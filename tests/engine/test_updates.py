"""The update against plain loops."""

import copy
import math
from contextlib import nullcontext
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from harness import assert_identical, interrupted, loss, net, table, train
from torch import nn
from torch.optim import SGD, Adam, AdamW, NAdam, RMSprop
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import treadle

OPTIMIZERS = {
    "sgd": partial(SGD, lr=0.1),
    "momentum": partial(SGD, lr=0.1, momentum=0.9, weight_decay=0.01, dampening=0.1),
    "nesterov": partial(SGD, lr=0.1, momentum=0.9, nesterov=True),
    "adam": partial(Adam, lr=0.01, weight_decay=0.01),
    "amsgrad": partial(Adam, lr=0.01, amsgrad=True, maximize=True),
    "adamw": partial(AdamW, lr=0.01, weight_decay=0.1),
    "fused": partial(AdamW, lr=0.01, fused=True),
    "rmsprop": partial(RMSprop, lr=0.01, momentum=0.5),
    "nadam": partial(NAdam, lr=0.01),
}


def plain_loop(model, optimizer, data, epochs=3, size=8, clip=None, factor=None, loss=loss):
    base, batches = optimizer.param_groups[0]["lr"], list(zip(*(part.split(size) for part in data), strict=True))
    for index, batch in enumerate(batches * epochs):
        if factor:
            optimizer.param_groups[0]["lr"] = base * factor(index / (len(batches) * epochs))
        optimizer.zero_grad()
        loss(model, batch)["loss"].backward()
        if clip:
            nn.utils.clip_grad_norm_(model.parameters(), clip)
        optimizer.step()
    return model


def fading(progress):
    return 1 - progress


@pytest.mark.parametrize(
    ("name", "compile"),
    [(name, False) for name in OPTIMIZERS] + [(name, True) for name in ("momentum", "adam", "adamw", "rmsprop")],
)
def test_fit_ends_with_the_weights_of_a_plain_loop(name, compile):
    expected = net()
    plain_loop(expected, OPTIMIZERS[name](expected.parameters()), table(), clip=0.5, factor=fading)
    keywords = {"shuffle": False, "epochs": 3, "clip": 0.5, "schedule": fading, "compile": compile}
    model, _, run = train(False, model=net(), make_optimizer=OPTIMIZERS[name], **keywords)
    assert_close(model.state_dict(), expected.state_dict(), rtol=1e-4, atol=1e-5)
    assert run.plan["updates"]["optimizer"]["compile_from"] == (2 if compile else None)


def test_lbfgs_in_float64_matches_a_plain_loop_and_resumes():
    x = torch.linspace(0, 1, 20, dtype=torch.float64)[:, None]

    def residual(model, batch):
        inputs = x.clone().requires_grad_()
        (slope,) = torch.autograd.grad(model(inputs).sum(), inputs, create_graph=True)
        return (slope - inputs.cos()).square().mean()

    def make():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(1, 6), nn.Tanh(), nn.Linear(6, 1, bias=False)).double()
        return model, torch.optim.LBFGS(model.parameters(), max_iter=3, line_search_fn="strong_wolfe")

    def go(run, hook):
        model, optimizer = make()
        keywords = {"steps": 6, "hooks": hook, "run": run, "quiet": True, "device": "cpu"}
        return model, optimizer, treadle.fit(model, residual, optimizer=optimizer, **keywords)

    expected, optimizer = make()

    def closure():
        optimizer.zero_grad()
        value = residual(expected, None)
        value.backward()
        return value

    for _ in range(6):
        optimizer.step(closure)
    straight = go("straight", ())
    assert_close(straight[0].state_dict(), expected.state_dict())
    assert_identical(straight, interrupted(partial(go, "stopped"), [2, 4]))


def token_loss(model, batch):
    x, y, mask = batch
    return treadle.Mean((F.cross_entropy(model(x).mT, y, reduction="none") * mask).sum(), mask.sum())


def test_accumulated_token_gradients_equal_the_joined_batch():
    torch.manual_seed(0)
    x, y = torch.randn(5, 30, 4), torch.randint(3, (5, 30))
    mask = torch.arange(30) < torch.tensor([3, 30, 0, 0, 7])[:, None]
    expected = net()
    optimizer = SGD(expected.parameters(), lr=0.5)
    for rows in (slice(0, 2), slice(2, 4), slice(4, 5)):  # the second is all masked, and the last is short
        optimizer.zero_grad()
        if mask[rows].any():
            F.cross_entropy(expected(x[rows])[mask[rows]], y[rows][mask[rows]]).backward()
        optimizer.step()
    for size, accumulate in ((2, 1), (1, 2)):
        keywords = {"batch_size": size, "accumulate": accumulate, "epochs": 1, "shuffle": False, "loss": token_loss}
        model, _, run = train(False, (x, y, mask), model=net(), make_optimizer=partial(SGD, lr=0.5), **keywords)
        assert_close(model.state_dict(), expected.state_dict())
        assert run.step == 3


def test_each_update_touches_its_own_parameters_only():
    first, second = net(), nn.Linear(3, 3)
    state = {
        "first": first,
        "second": second,
        "a": SGD(first.parameters(), lr=0.1),
        "b": SGD(second.parameters(), lr=0.1),
    }
    before = copy.deepcopy(second.state_dict())
    with treadle.Loop(table(), state=state, batch_size=8, steps=2, run=False, device="cpu") as loop:
        for step in loop:
            step.update(state["a"], lambda batch: F.cross_entropy(second(first(batch[0])), batch[1]))
    assert second.weight.grad is None
    assert_close(second.state_dict(), before)
    assert not torch.equal(first[0].weight, net()[0].weight)


@pytest.mark.parametrize("style", ["backward", "closure", "gradients"])
def test_steps_by_hand_are_clipped_once(style):
    expected, model = net(), net()
    plain_loop(expected, SGD(expected.parameters(), lr=0.5), table(), clip=0.1)
    optimizer = SGD(model.parameters(), lr=0.5)
    keywords = {"batch_size": 8, "epochs": 3, "shuffle": False, "clip": 0.1, "run": False, "device": "cpu"}
    with treadle.Loop(table(), state={"model": model, "optimizer": optimizer}, **keywords) as loop:
        for step in loop:
            optimizer.zero_grad()
            if style == "closure":
                optimizer.step(torch.enable_grad()(lambda: loss(model, step.batch)["loss"].backward()))  # noqa: B023
                continue
            if style == "gradients":
                step.gradients(optimizer, partial(loss, model))
            else:
                loss(model, step.batch)["loss"].backward()
            optimizer.step()
    assert_close(model.state_dict(), expected.state_dict())
    assert not optimizer._optimizer_step_pre_hooks


@pytest.mark.parametrize("oddity", ["none", "transposed", "missing", "frozen", "laid out anew", "state anew"])
def test_a_step_by_hand_is_torchs_whatever_its_gradients(oddity):
    def one_step(model, optimizer, batch, number):
        optimizer.zero_grad()
        loss(model, batch)["loss"].backward()
        if oddity == "transposed":
            model[0].weight.grad = model[0].weight.grad.T.contiguous().T
        elif oddity == "missing" and number % 2:
            model[0].bias.grad = None
        elif oddity == "frozen":
            model[0].bias.requires_grad_(False).grad = torch.ones(8)
        optimizer.step()
        if oddity == "laid out anew" and number == 3:
            model[0].weight.data = model[0].weight.data.T.contiguous().T
        elif oddity == "state anew":
            moment = optimizer.state[model[0].weight]["exp_avg"]
            moment.data = moment.T.contiguous().T

    expected, model = net(), net()
    plain, optimizer = (OPTIMIZERS["adamw"](each.parameters()) for each in (expected, model))
    with treadle.Loop(
        table(), state={"m": model, "o": optimizer}, batch_size=8, steps=6, run=False, device="cpu"
    ) as loop:
        for step in loop:
            one_step(model, optimizer, step.batch, step.number)
            one_step(expected, plain, step.batch, step.number)
    assert_close(model.state_dict(), expected.state_dict())
    assert_close(optimizer.state_dict()["state"], plain.state_dict()["state"])
    assert "step" not in vars(optimizer) and all(own["step"]._base is None for own in optimizer.state.values())


def test_a_graph_from_before_a_step_by_hand_is_refused_as_in_plain_torch():
    model = net()
    optimizer = SGD(model.parameters(), lr=0.1)
    with treadle.Loop(
        table(), state={"m": model, "o": optimizer}, batch_size=8, steps=2, run=False, device="cpu"
    ) as loop:
        for step in loop:
            value = loss(model, step.batch)["loss"]
            value.backward(retain_graph=True)
            optimizer.step()
            with pytest.raises(RuntimeError, match="modified by an inplace operation"):
                value.backward()


def test_a_parameter_that_outgrows_its_state_is_refused_as_in_plain_torch():
    model = nn.ParameterList([torch.ones(4, 2)])
    optimizer = Adam(model.parameters())
    with treadle.Loop(None, state={"m": model, "o": optimizer}, steps=3, run=False, device="cpu") as loop:
        for step in loop:
            if step.number == 3:
                model[0].data = torch.ones(5, 2)
            model[0].grad = torch.ones_like(model[0])
            with pytest.raises(RuntimeError, match="must match") if step.number == 3 else nullcontext():
                optimizer.step()


class HalvedInPlace(torch.autograd.Function):
    forward = staticmethod(lambda context, value: value.clone())
    backward = staticmethod(lambda context, gradient: gradient.mul_(0.5))


def lay_out_anew(parameter):
    parameter.grad = parameter.grad.T.contiguous().T


@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate", "ignore:grad and param")
@pytest.mark.parametrize("oddity", ["writes to its gradient", "hook", "listed twice"])
@pytest.mark.parametrize("accumulate", [1, 2])
def test_an_update_is_torchs_whatever_its_backward_pass_or_list(oddity, accumulate):
    def halved(model, batch):
        value = loss(model, batch)["loss"]
        return {"loss": HalvedInPlace.apply(value) if oddity == "writes to its gradient" else value}

    def make_optimizer(parameters):
        parameters = list(parameters)
        if oddity == "hook":
            parameters[0].register_post_accumulate_grad_hook(lay_out_anew)
        return Adam(parameters + parameters[:1] * (oddity == "listed twice"), lr=0.01)

    expected = net()
    plain_loop(expected, make_optimizer(expected.parameters()), table(48), clip=0.2, loss=halved)
    keywords = {"batch_size": 8 // accumulate, "accumulate": accumulate, "epochs": 3, "shuffle": False, "clip": 0.2}
    model = train(False, table(48), model=net(), make_optimizer=make_optimizer, loss=halved, **keywords)[0]
    assert_close(model.state_dict(), expected.state_dict(), rtol=1e-4, atol=1e-5)


def test_a_later_loss_that_is_a_partial_leaves_no_gradient_outside_its_optimizer():
    def distilled(model, teacher, batch):
        return (model(batch[0]) - teacher(batch[0])).square().mean()

    model, teacher = net(), net(seed=1)
    state = {"model": model, "teacher": teacher, "optimizer": SGD(model.parameters(), lr=0.1)}
    with treadle.Loop(table(), state=state, batch_size=8, steps=2, run=False, quiet=True, device="cpu") as loop:
        for step in loop:
            own = partial(loss, model) if step.number == 1 else partial(distilled, model, teacher)
            step.update(state["optimizer"], own)
    assert [parameter.grad for parameter in teacher.parameters()] == [None] * 4


def test_an_optimizer_under_two_names_is_refused():
    optimizer = SGD((model := net()).parameters(), lr=0.1)
    with pytest.raises(treadle.UsageError, match="'own' and 'optimizer' are one optimizer"):
        train(False, model=model, make_optimizer=lambda _: optimizer, state={"own": optimizer})


class Doubling(SGD):
    def step(self, closure):
        closure()
        for parameter in self.param_groups[0]["params"]:
            parameter.grad *= 2
        super().step()


@pytest.mark.parametrize(("kind", "norm"), [(SGD, 0.01), (Doubling, 0.02)])
def test_a_hand_written_step_that_is_tried_again_is_clipped_once(kind, norm):
    SGD(net().parameters())  # from now on the parent's step has hooks too
    optimizer = kind((model := net()).parameters(), lr=0.1)

    def closure(batch):
        optimizer.zero_grad()
        loss(model, batch)["loss"].backward()

    state = {"model": model, "optimizer": optimizer}
    with treadle.Loop(table(), state=state, batch_size=8, steps=2, clip=0.01, run=False, device="cpu") as loop:
        for step in loop:
            with pytest.raises(TypeError):
                optimizer.step(partial(closure, None))
            optimizer.step(partial(closure, step.batch))
            found = nn.utils.get_total_norm([parameter.grad for parameter in model.parameters()])
            assert found.item() == pytest.approx(norm, rel=1e-4)


@pytest.mark.parametrize(("value", "diverges"), [(3e38, False), (math.inf, True), (math.nan, True)])
def test_a_large_gradient_is_checked_by_its_elements_and_not_by_their_sum(value, diverges):
    model = nn.Linear(4, 4096)
    model.weight.register_hook(lambda gradient: gradient.index_fill(0, torch.tensor([7]), value))
    with pytest.raises(treadle.Diverged, match="gradient") if diverges else nullcontext():
        assert train(False, model=model, make_optimizer=partial(SGD, lr=0.0), steps=2)[2].step == 2


@pytest.mark.filterwarnings("ignore:None of the inputs")
def test_reentrant_checkpointing_and_sparse_embeddings_get_their_gradients():
    def make():
        torch.manual_seed(0)
        return nn.ModuleList([nn.Embedding(3, 4, sparse=True), net()])

    def both(model, batch):
        return {"loss": checkpoint(model[1], model[0](batch[1]) + batch[0], use_reentrant=True).square().mean()}

    expected = make()
    plain_loop(expected, SGD(expected.parameters(), lr=0.1), table(), loss=both)
    model, *_ = train("run", model=make(), make_optimizer=OPTIMIZERS["sgd"], loss=both, epochs=3, shuffle=False)
    assert_close(model.state_dict(), expected.state_dict())


class Convolutions(nn.Module):
    def __init__(self, flatten):
        torch.manual_seed(0)
        super().__init__()
        self.first, self.norm, self.last = nn.Conv2d(2, 4, 1, bias=False), nn.BatchNorm2d(4), nn.Linear(8, 3)
        self.flatten = flatten

    def forward(self, x):
        return self.last(self.flatten(self.norm(self.first(x.view(-1, 2, 2, 1)))))


def written_through_a_reshape(x):
    x = x.clone()
    x.flatten(1)[:, :3] = 0
    return x.flatten(1)


@pytest.mark.parametrize(
    ("flatten", "takes_it"),
    [(lambda x: x.flatten(1), True), (lambda x: x.view(len(x), -1), False), (written_through_a_reshape, False)],
)
def test_channels_last_changes_no_result_and_leaves_no_trace(flatten, takes_it):
    expected = Convolutions(flatten)
    plain_loop(expected, AdamW(expected.parameters()), table())
    keywords = {"epochs": 3, "shuffle": False, "valid": table(9), "channels_last": takes_it or "auto"}
    model, _, run = train(False, model=Convolutions(flatten), **keywords)
    assert_close(model.state_dict(), expected.state_dict())
    assert run.plan["updates"]["optimizer"]["channels_last"] == takes_it
    scores = treadle.evaluate(model, loss, table(9))
    assert scores["loss"] == pytest.approx(loss(expected.eval(), table(9))["loss"].item(), rel=1e-5)
    assert model.first.weight.is_contiguous() and not model.first._forward_pre_hooks


def test_hooks_on_gradients_and_on_the_optimizer_fire_at_each_step():
    model, calls = net(), []
    model[0].weight.register_post_accumulate_grad_hook(lambda parameter: calls.append("gradient"))

    def watched(parameters):
        optimizer = AdamW(parameters)
        optimizer.register_step_post_hook(lambda *_: calls.append("step"))
        return optimizer

    train(False, model=model, make_optimizer=watched, steps=4, compile=True)
    assert calls == ["gradient", "step"] * 4


def test_the_average_is_torchs_and_is_what_is_left_validated_and_loaded():
    model = net()
    expected = torch.optim.swa_utils.AveragedModel(model, multi_avg_fn=torch.optim.swa_utils.get_ema_multi_avg_fn(0.8))
    _, _, run = train(
        "run", model=model, average=0.8, valid=table(9), hooks=lambda _: expected.update_parameters(model)
    )
    assert_close(model.state_dict(), expected.module.state_dict())
    assert_close(run.load(net()).state_dict(), model.state_dict())
    assert run.metrics["valid/loss"] == pytest.approx(loss(expected, table(9))["loss"].item())
    assert_close(run.load(net(), raw=True).state_dict(), train(False, model=net())[0].state_dict(), rtol=0, atol=0)


def poisoned(model, steps):
    """Hooks that make the first layer's gradient infinite at these steps."""
    now = []
    model[0].weight.register_hook(lambda gradient: gradient * math.inf if now[-1] in steps else gradient)
    return type("Counter", (), {"before_step": lambda self, step: now.append(step.number)})()


def test_an_fp16_overflow_only_skips_its_update():
    model, seen = net(), []
    optimizer = AdamW(model.parameters())

    def look(step):
        seen.append(copy.deepcopy((model.state_dict(), optimizer.state_dict()["state"])))

    keywords = {"precision": "fp16", "average": 0.5, "log": 1, "save": 1, "keep": "all", "steps": 5}
    run = train("run", model=model, make_optimizer=lambda _: optimizer, hooks=[poisoned(model, {3}), look], **keywords)[
        2
    ]
    assert_close(seen[2], seen[1], rtol=0, atol=0)
    assert_close(run.weights(3), run.weights(2), rtol=0, atol=0)
    assert not torch.equal(seen[3][0]["0.weight"], seen[2][0]["0.weight"])
    assert [(row["step"], row["train/skipped"]) for row in run.history] == [(1, 0), (2, 0), (3, 1), (4, 0), (5, 0)]


def test_the_loss_scale_survives_a_resume():
    def go(run, hook=None):
        model = net()
        return train(run, model=model, precision="fp16", hooks=[poisoned(model, range(2, 18)), hook or repr], steps=24)

    assert_identical(go("straight"), interrupted(partial(go, "stopped"), [10, 19]))


def test_endless_overflow_is_an_error():
    model = net()
    with pytest.raises(treadle.Diverged, match="since step 3"):
        train(False, model=model, precision="fp16", steps=100, hooks=poisoned(model, range(3, 100)))


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision_follows_fp32(precision):
    keywords = {"make_optimizer": OPTIMIZERS["sgd"], "accumulate": 2, "clip": 0.5}
    half, full = (train(False, model=net(), precision=each, **keywords)[0] for each in (precision, "fp32"))
    assert_close(half.state_dict(), full.state_dict(), rtol=0, atol=0.01)
    assert not torch.equal(half[0].weight, full[0].weight)


@pytest.mark.parametrize("native", [False, True])
def test_auto_precision_follows_the_processor_and_then_the_run(native, monkeypatch):
    monkeypatch.setattr("treadle._torch.eager.cpu_has_bf16", lambda: native)
    assert train("run", precision="auto", steps=2)[2].plan["precision"] == ("bf16" if native else "fp32")
    monkeypatch.setattr("treadle._torch.eager.cpu_has_bf16", lambda: not native)
    assert train("run", precision="auto", steps=4)[2].plan["precision"] == ("bf16" if native else "fp32")


@pytest.mark.parametrize("fault", ["loss", "gradient", "running_var", "exp_avg_sq"])
def test_divergence_is_loud_and_reaches_no_checkpoint(fault):
    x, y = table()
    model = net(noisy=True)
    model.register_buffer("mask", torch.tensor([-math.inf, 0]))
    hooks = [poisoned(model, {3})] if fault == "gradient" else []
    if fault == "loss":
        x[16] = math.nan
    elif fault == "running_var":
        hooks = [lambda step: step.number == 3 and model[1].running_var.fill_(math.inf)]
    elif fault == "exp_avg_sq":
        calls = []
        model[0].weight.register_hook(lambda gradient: calls.append(1) or gradient * (1e30 if len(calls) == 3 else 1))
    with pytest.raises(treadle.Diverged, match=f"{fault}.* step 3") as caught:
        train("run", (x, y), model=model, shuffle=False, save=1, hooks=hooks)
    run = treadle.open("run")
    assert (caught.value.step, run.status, run.checkpoints) == (3, "failed", [1, 2])
    assert "Diverged" in run.error


def test_an_adamw_group_with_coupled_weight_decay_keeps_it():
    def make_optimizer(parameters):
        return torch.optim.AdamW([{"params": parameters, "decoupled_weight_decay": False}], weight_decay=0.5)

    x, y = table(48)
    optimizer = make_optimizer((reference := net()).parameters())
    for batch in zip(x.split(8), y.split(8), strict=True):
        optimizer.zero_grad()
        loss(reference, batch)["loss"].backward()
        optimizer.step()

    def go(hook):
        return train("run", (x, y), model=net(), make_optimizer=make_optimizer, epochs=1, shuffle=False, hooks=hook)

    torch.testing.assert_close(interrupted(go, [3])[0].state_dict(), reference.state_dict())
