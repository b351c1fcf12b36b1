"""A model that the user has placed stays where it is, and trains as it would anywhere."""

from functools import partial
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from gpu.devices import two_gpus
from gpu.programs import SGD
from harness import assert_identical, interrupted, loss, net, table, train, untimed
from torch.testing import assert_close

import treadle
from treadle.engine.backend import device as devices


def moving_loss(model, batch):
    x, y = batch
    for layer in model:
        x = layer(x.to(next(layer.parameters(), x).device))
    return F.cross_entropy(x, y.to(x.device))


def places(model):
    return [parameter.device for parameter in model.parameters()]


def assert_trains_in_place(make, reference, loss, **keywords):
    def go(run, hook=(), make=make, **more):
        model = make()
        before, watched = places(model), [treadle.GradientNorm()]
        trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
        hooks = [hook or (lambda step: None), treadle.Monitor([*watched, treadle.ParameterNorm(model[0])])]
        more = {"clip": 0.3, "average": 0.5, "valid": table(9), "steps": 9, "save": 2, "device": None} | keywords | more
        optimizer = lambda _: torch.optim.AdamW(trainable, lr=0.01)  # noqa: E731
        result = train(run, model=model, make_optimizer=optimizer, loss=loss, hooks=hooks, **more)
        assert places(model) == before
        return result

    straight, expected = go("straight"), go("expected", make=reference, device="cpu")
    saved, wanted = straight[2].weights(), expected[2].weights()
    assert {name for name, each in expected[0].named_parameters() if each.requires_grad} <= saved.keys()
    assert_close(saved, {name: wanted[name] for name in saved}, rtol=1e-3, atol=1e-4)
    assert untimed(straight[2]) == [pytest.approx(row, rel=1e-3) for row in untimed(expected[2])]
    resumed = interrupted(partial(go, "stopped"), [3, -7])
    assert_close(resumed[2].weights(), saved, rtol=0, atol=0)
    assert untimed(resumed[2]) == untimed(straight[2])
    scores = treadle.evaluate(straight[0], loss, table(9))
    assert scores["loss"] == pytest.approx(straight[2].metrics["valid/loss"], rel=1e-3)


@pytest.mark.parametrize("keywords", [{}, {"device": "cuda", "accumulate": 2}], ids=["", "named"])
@pytest.mark.parametrize(
    "layout", [("cuda:0", "cpu"), ("cpu", "cuda:0"), pytest.param(("cuda:0", "cuda:1"), marks=two_gpus)], ids=str
)
def test_a_model_spread_over_devices(layout, keywords):
    def spread():
        model = net()
        model[0].to(layout[0]), model[2].to(layout[1])
        return model

    assert_trains_in_place(spread, net, moving_loss, **keywords)


@two_gpus
@pytest.mark.parametrize("joining", [{"batch_size": 4, "accumulate": 2}, {"micro_batch_size": 4}], ids=str)
def test_fp16_joins_batches_of_a_model_on_two_gpus(joining):
    model, expected, (x, y) = net(), net(), table(8)
    model[0].to("cuda:0"), model[2].to("cuda:1")
    keywords = {"make_optimizer": SGD, "steps": 1, "precision": "fp16", "device": None} | joining
    train(False, (x, y), model=model, loss=moving_loss, **keywords)
    F.cross_entropy(expected(x), y).backward()
    SGD(expected.parameters()).step()
    assert_close(model.state_dict(), expected.state_dict(), check_device=False, rtol=0, atol=1e-3)


@two_gpus
@pytest.mark.parametrize("device", [None, "auto"])
def test_a_model_on_the_second_gpu(device):
    assert_trains_in_place(lambda: net().to("cuda:1"), net, loss, device=device)
    assert torch.cuda.current_device() == 0

    def noisy(run, hook=()):
        return train(run, model=net(noisy=True).to("cuda:1"), device=None, hooks=hook)

    assert_identical(noisy("noisy"), interrupted(partial(noisy, "noisy stopped"), [3]))


@pytest.mark.parametrize("keywords", [{}, {"device": "cuda"}], ids=["", "named"])
@pytest.mark.parametrize("last", ["cpu", pytest.param(1, marks=two_gpus)])
def test_a_model_dispatched_by_accelerate(last, keywords):
    from accelerate import dispatch_model

    def frozen():
        model = net()
        model[2].requires_grad_(False)
        return model

    def dispatched():
        return dispatch_model(frozen(), {"0": 0, "1": 0, "2": last})

    assert_trains_in_place(dispatched, frozen, loss, **keywords)


def test_a_teacher_on_the_gpu_and_a_student_on_the_cpu_meet_on_the_gpu():
    teacher, student = net(seed=1).cuda().requires_grad_(False), net()

    def distil(model, batch):
        return F.mse_loss(model(batch[0]), teacher(batch[0]))

    train(False, model=student, loss=distil, state={"teacher": teacher}, device=None, make_optimizer=SGD, steps=2)
    assert {device.type for device in places(student)} == {"cuda"}


@pytest.fixture(params=["mps", "xpu"])
def other(request, monkeypatch):
    """A machine whose one accelerator is not NVIDIA's. No tensor can be made on it."""
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(getattr(torch, request.param), "is_available", lambda: True)
    answers = {"current_accelerator": torch.device(request.param), "is_available": True, "device_count": 1}
    for name, answer in (answers | {"current_device_index": 0}).items():
        monkeypatch.setattr(torch.accelerator, name, lambda *_, answer=answer, **__: answer)
    return request.param


def test_another_accelerator_is_taken_only_when_named_or_in_use(other):
    assert devices.pick_device(None) == torch.device("cpu")
    assert devices.pick_device(other) == torch.device(other, 0)
    placed = [torch.ones(1), SimpleNamespace(device=torch.device(other, 0))]
    assert devices.pick_device(devices.accelerator_of(placed, by_rank=True)) == torch.device(other, 0)


def test_an_idle_accelerator_is_mentioned(other, monkeypatch):
    for name, stand_in in {"manual_seed": id, "get_rng_state": id, "set_rng_state": lambda *_: None}.items():
        monkeypatch.setattr(getattr(torch, other), name, stand_in)
    run = train("run", model=net(), device=None, steps=1, make_optimizer=SGD)[2]
    assert f'give device="{other}"' in (run.path / "log.txt").read_text()
