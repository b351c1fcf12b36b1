"""Every gradient and parameter is treated alike, whatever its type or layout, and whoever steps it."""

import copy
from functools import partial

import pytest
import torch
from harness import assert_identical, interrupted, loss, net, table, train
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.testing import assert_close

import treadle

KEYWORDS = {"shuffle": False, "run": False, "quiet": True, "device": "cpu"}


@pytest.mark.parametrize("momentum", [0, 0.9])
@pytest.mark.parametrize("keywords", [{"clip": 0.1}, {"accumulate": 3}, {"micro_batch_size": 3}, {"precision": "fp16"}])
def test_a_sparse_gradient_moves_the_weights_as_a_dense_one(keywords, momentum):
    def weights(sparse):
        torch.manual_seed(0)
        model = nn.Embedding(3, 2, sparse=sparse)
        sgd = partial(torch.optim.SGD, lr=0.1, momentum=momentum)
        train(False, table(29)[1], model=model, make_optimizer=sgd, loss=lambda m, x: m(x).square(), **keywords)
        return model.weight

    assert_close(weights(True), weights(False))


class Mixed(nn.Module):
    def __init__(self):
        torch.manual_seed(0)
        super().__init__()
        self.wave, self.wide = nn.Parameter(torch.randn(4, dtype=torch.cfloat)), nn.Parameter(torch.randn(4).double())
        self.turned = nn.Parameter(torch.randn(3, 4).T)

    def forward(self, x):
        return ((x * self.wave).abs() + x * self.wide).float() @ self.turned


def test_complex_and_free_tensors_are_clipped_averaged_and_saved():
    def go(run, hook=()):
        model, shift = Mixed(), torch.zeros(3, requires_grad=True)
        optimizer = torch.optim.Adam([*model.parameters(), shift], lr=0.1)
        keywords = {"clip": 0.3, "average": 0.7, "steps": 6, "shuffle": False, "hooks": hook, "state": {"shift": shift}}
        shifted = lambda m, batch: (m(batch[0]) + shift).square()  # noqa: E731
        return *train(run, table(48), model=model, make_optimizer=lambda _: optimizer, loss=shifted, **keywords), shift

    model, shift, averages = Mixed(), torch.zeros(3, requires_grad=True), None
    optimizer = torch.optim.Adam(tensors := [*model.parameters(), shift], lr=0.1)
    for x in table(48)[0].split(8):
        optimizer.zero_grad()
        (model(x) + shift).square().mean().backward()
        nn.utils.clip_grad_norm_(tensors, 0.3)
        optimizer.step()
        averages = [0.7 * old + 0.3 * new.detach() for old, new in zip(averages or tensors, tensors, strict=True)]
    straight, resumed = go("straight"), interrupted(partial(go, "stopped"), [2, 4])
    assert_close([*straight[0].parameters(), straight[3]], averages)
    assert_identical(straight, resumed)
    assert torch.equal(straight[3], resumed[3])
    assert_close(straight[2].weights(), straight[0].state_dict())
    assert_close(straight[2].weights(raw=True), model.state_dict())


def test_batchnorm_statistics_are_averaged_with_the_weights():
    def go(run, hook=()):
        return train(run, model=model if run == "straight" else net(noisy=True), average=0.8, hooks=hook)

    model = net(noisy=True)
    expected = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.8), use_buffers=True)
    straight = go("straight", lambda _: expected.update_parameters(model))
    for name in ("running_mean", "running_var", "weight"):
        assert_close(getattr(model[1], name), getattr(expected.module[1], name))
    assert_identical(straight, interrupted(partial(go, "stopped"), [3, 11]))


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("unscales", [False, True])
def test_a_grad_scaler_of_ones_own_is_clipped_and_still_skips(fused, unscales):
    def one_step(model, optimizer, scaler, batch, number, clip):
        optimizer.zero_grad()
        scaler.scale(loss(model, batch)["loss"] * (1e38 if number == 2 else 1)).backward()
        if unscales or clip:
            scaler.unscale_(optimizer)
        if clip:
            nn.utils.clip_grad_norm_(model.parameters(), clip)
        scaler.step(optimizer)
        scaler.update()

    ours, plain = (
        {
            "model": m,
            "optimizer": torch.optim.SGD(m.parameters(), 1, fused=fused),
            "scaler": torch.amp.GradScaler("cpu"),
        }
        for m in (net(), net())
    )
    with treadle.Loop(table(), state=ours, batch_size=8, steps=4, clip=0.05, **KEYWORDS) as loop:
        for step in loop:
            one_step(**ours, batch=step.batch, number=step.number, clip=None)
            one_step(**plain, batch=step.batch, number=step.number, clip=0.05)
    assert_close(ours["model"].state_dict(), plain["model"].state_dict())
    assert ours["scaler"].get_scale() == plain["scaler"].get_scale() < 2**16


@pytest.mark.parametrize(("option", "plain"), [({"cautious": True}, False), ({}, True)])
def test_an_unknown_option_or_plain_means_torchs_own_step(option, plain):
    def make(parameters):
        return torch.optim.AdamW([{"params": parameters, **option}], lr=0.1)

    optimizer = make((expected := net()).parameters())
    for batch in zip(*(part.split(8) for part in table(48)), strict=True):
        optimizer.zero_grad()
        loss(expected, batch)["loss"].backward()
        optimizer.step()
    with torch.profiler.profile() as profile:
        model = train(False, table(48), model=net(), make_optimizer=make, steps=6, shuffle=False, plain=plain)[0]
    assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=0)
    assert not any("fused" in event.name for event in profile.events())


class Lookback(torch.optim.SGD):
    """In eval mode its weights are a third of those that it trains, which rounds on the way back."""

    def __init__(self, parameters):
        super().__init__([{"params": parameters, "train_mode": False}], lr=0.1)

    def switch(self, training):
        group = self.param_groups[0]
        for parameter in group["params"] if group["train_mode"] != training else ():
            parameter.data.mul_(3 if training else 1 / 3)
        group["train_mode"] = training

    def train(self):
        self.switch(True)

    def eval(self):
        self.switch(False)


def test_an_optimizer_with_modes_is_switched_and_its_training_weights_come_back_exactly():
    def go(run, hook=(), **keywords):
        return train(run, model=net(), make_optimizer=Lookback, valid=table(9), hooks=hook, **keywords)

    often = go("often", validate=1, save=1)
    assert_close(often[0].state_dict(), go(False, validate=None)[0].state_dict(), rtol=0, atol=0)
    assert_close(often[2].weights(), often[0].state_dict(), rtol=0, atol=0)
    assert_close(often[2].weights(raw=True), {key: 3 * value for key, value in often[0].state_dict().items()})
    assert often[2].metrics["valid/loss"] == pytest.approx(loss(often[0], table(9))["loss"].item())
    assert_identical(go("straight"), interrupted(partial(go, "stopped"), [3, -12]))
    assert_identical(go("straight"), go("stopped"))


def test_a_submodule_that_was_compiled_leaves_no_trace_in_the_saved_names():
    def go(run, hook=()):
        model = net()
        model[0] = torch.compile(model[0], backend="eager")
        return train(run, model=model, average=0.5, steps=6, hooks=hook)

    stopped = interrupted(partial(go, "stopped"), [3])
    assert_identical(go("straight"), stopped)
    assert torch.equal(stopped[2].load(copy.deepcopy(net()))[0].weight, stopped[0][0].weight)
