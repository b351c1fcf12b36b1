"""What is true at the first step may be false at the second, and no speed-up may show it."""

import subprocess
import sys
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from harness import assert_identical, interrupted, loss, net, table, train
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import treadle

SGD = partial(torch.optim.SGD, lr=0.1)


def pictures():
    return table(48)[0].repeat(1, 8).view(48, 2, 4, 4).cumsum(3), table(48)[1]


def convolutions(*middle):
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), *middle, nn.Flatten(), nn.Linear(16, 3))


class Late(nn.Module):
    """From its third call on, it needs the usual order in memory."""

    def __init__(self, how):
        super().__init__()
        self.how, self.calls = how, 0

    def forward(self, x):
        self.calls += 1
        return x if self.calls < 3 else self.how(x)


def written(x):
    (x := x.clone()).flatten(1)[:, :3] = 0
    return x


@pytest.mark.parametrize(
    ("middle", "takes_it"),
    [
        (nn.ReLU, True),
        (nn.Dropout, False),
        (partial(Late, written), False),
        (partial(Late, lambda x: x.view(8, -1).view_as(x)), False),
    ],
)
def test_auto_takes_channels_last_only_where_nothing_can_notice(middle, takes_it):
    go = partial(train, False, pictures(), make_optimizer=SGD, steps=6)
    (model, _, run), expected = go(model=convolutions(middle())), go(model=convolutions(middle()), plain=True)[0]
    assert_close(model.state_dict(), expected.state_dict())
    assert run.plan["updates"]["optimizer"]["channels_last"] == takes_it
    assert not model._forward_pre_hooks and model[0].weight.is_contiguous()


@pytest.mark.parametrize("wanted", ["auto", True, False])
def test_a_hook_that_comes_later_sees_the_layout_only_if_that_was_asked_for(wanted):
    model, usual = convolutions(), []

    def add(step):
        if step.number == 2:
            model[0].register_forward_hook(lambda module, inputs, output: usual.append(output.is_contiguous()))

    train(False, pictures(), model=model, steps=4, hooks=add, channels_last=wanted)
    assert usual == [wanted is not True] * 2


def test_code_that_cannot_take_channels_last_is_told_the_way_out():
    with pytest.raises(RuntimeError, match="channels_last=False"):
        train(False, pictures(), model=convolutions(Late(lambda x: x.view(8, -1))), channels_last=True)


def test_mixed_precision_sees_a_weight_that_the_loss_edits_and_one_that_it_first_used_without_grad():
    moved = []

    def nudging(model, batch):
        with torch.no_grad():
            before = model(batch[0])
            model[2].bias.add_(4)
            moved.append((model(batch[0]) - before).mean().item())
            model[2].bias.sub_(4)
        return loss(model, batch)

    model = train(False, model=net(), loss=nudging, precision="bf16", steps=2, valid=table(8))[0]
    assert moved == pytest.approx([4] * 3, abs=0.05) and model[0].weight.grad is not None


@pytest.mark.parametrize("teacher", [False, True])
def test_reentrant_checkpointing_may_begin_at_any_step(teacher):
    def go(first):
        other, calls = net(seed=1), []

        def checkpointed(model, batch):
            calls.append(None)
            x = batch[0].clone().requires_grad_()
            logits = checkpoint(model, x, use_reentrant=True) if len(calls) >= first else model(x)
            return F.cross_entropy(logits + other(x) if teacher else logits, batch[1]) + model[0].bias.sum()

        return train(False, model=net(), loss=checkpointed, make_optimizer=SGD, steps=5)[0].state_dict()

    assert_close(go(3), go(99))


def test_a_model_outside_the_state_gets_no_gradient():
    teacher = net(seed=1)
    train(False, model=net(), loss=lambda model, batch: F.mse_loss(model(batch[0]), teacher(batch[0])), steps=3)
    assert teacher[0].weight.grad is None


@pytest.mark.parametrize("as_tensor", [False, True])
def test_a_learning_rate_that_is_edited_goes_on_along_the_schedule(as_tensor):
    def go(run, hook=repr):
        optimizer = torch.optim.SGD((model := net()).parameters(), lr=torch.tensor(0.5) if as_tensor else 0.5)

        def cut(step):
            if step.number == 4:
                optimizer.param_groups[0]["lr"] *= 0.25

        keywords = {"schedule": treadle.Linear(), "steps": 8, "log": 1, "hooks": [cut, hook]}
        return train(run, model=model, make_optimizer=lambda _: optimizer, **keywords)

    straight = go("straight")
    expected = [0.5 * (1 - done / 8) * (0.25 if done >= 3 else 1) for done in range(8)]
    assert [row["train/lr"] for row in straight[2].history] == pytest.approx(expected)
    assert_identical(straight, interrupted(partial(go, "stopped"), [4, 6]))


class Cooling:
    heat = 1.0


class Warming(nn.Linear):
    def __init__(self):
        torch.manual_seed(0)
        super().__init__(4, 3)
        self.calls, self.centre, self.recent, self.warm, self.built = 0, 0.0, [], False, False
        self.cooling, self.level = Cooling(), torch.ones(())

    def forward(self, x):
        if not self.built:
            self.helper, self.built = torch.Generator(), True
        self.calls += 1
        self.cooling.heat *= 0.99
        self.level.data.mul_(0.99)
        x = x * self.level * self.cooling.heat
        self.warm, self.centre = self.warm or self.calls > 12, 0.9 * self.centre + 0.1 * x.mean(0)
        self.recent.append(self.calls / 20)
        return super().forward(x - self.centre) * sum(self.recent[-3:]) + (self.helper is None)


class Flagged(nn.Linear):
    late = False

    def forward(self, x):
        return super().forward(x) * (2 if self.late else 1)


@pytest.mark.parametrize("same_objects", [False, True])
def test_what_a_module_keeps_in_plain_attributes_is_saved(same_objects):
    def make():
        return nn.Sequential(Warming(), Flagged(3, 3))

    def go(run, hook=repr, model=None):
        model = model or make()
        turn = lambda step: step.number == 10 and setattr(model[1], "late", True)  # noqa: E731
        return train(run, model=model, save=4, hooks=[turn, hook])

    resumed = interrupted(partial(go, "stopped", model=make() if same_objects else None), [3, -11, 14])
    assert_identical(go("straight"), resumed)
    assert resumed[0][0].calls == 20


class Pretrained(nn.Module):
    from_pretrained = classmethod(lambda kind: kind().eval())

    def __init__(self):
        super().__init__()
        self.layer, self.dropout = nn.Linear(4, 4), nn.Dropout()

    def forward(self, x):
        return self.dropout(self.layer(x))


@pytest.mark.parametrize(
    ("change", "keywords", "trains"),
    [
        (repr, {}, True),
        (repr, {"keep_modes": True}, False),
        (lambda base: base.requires_grad_(False), {}, False),
        (lambda base: base.layer.train(), {}, False),
        (lambda base: base.add_module("head", nn.Identity()), {}, True),
        (lambda base: base.add_module("noise", nn.Dropout()), {}, False),
    ],
)
def test_a_pretrained_model_inside_a_wrapper_trains_in_train_mode(change, keywords, trains, capsys):
    change(base := Pretrained.from_pretrained())
    model, seen = nn.Sequential(base, nn.BatchNorm1d(4).eval(), nn.Linear(4, 3)), set()
    look = lambda _: seen.add((base.dropout.training, model[1].training))  # noqa: E731
    train(False, model=model, valid=table(9), hooks=look, quiet=False, **keywords)
    assert seen == {(trains, False)} and not base.dropout.training
    assert ("model.0 was wholly in eval mode" in capsys.readouterr().out) == trains


def test_a_pretrained_model_follows_into_train_mode_when_it_is_unfrozen():
    def go(run, hook=repr):
        torch.manual_seed(0)
        base, seen = Pretrained.from_pretrained().requires_grad_(False), []
        thaw = lambda step: (seen.append(base.training), base.requires_grad_(step.number >= 3))  # noqa: E731
        return *train(run, model=nn.Sequential(base, nn.Linear(4, 3)), steps=6, hooks=[thaw, hook]), seen

    straight = go("straight")
    assert straight[3] == [False] * 3 + [True] * 3
    assert_identical(straight, interrupted(partial(go, "stopped"), [2, 3, 4]))


@pytest.mark.parametrize("name", ["torch._fused_adamw_", "torch._foreach_norm, torch._foreach_lerp_"])
def test_a_torch_that_lacks_a_private_name_trains_by_the_plain_path(name):
    program = f"""
import sys, torch, torch._dynamo  # which names them all
sys.path[:0] = {sys.path}
del {name}
from harness import net, train
model, _, run = train(False, model=net(), average=0.5, clip=0.1)
print(run.plan["plain"], run.metrics["train/loss"])
"""
    said = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout.split()
    expected = train(False, model=net(), average=0.5, clip=0.1)[2].metrics["train/loss"]
    assert said[0] == "True" and float(said[1]) == pytest.approx(expected, rel=1e-5)


def test_a_parameter_that_is_unfrozen_late_is_averaged_from_where_it_stood():
    def go(run, hook=(), **keywords):
        model, seen = net(), []
        model[0].requires_grad_(False)

        def unfreeze(step):
            seen.append(model[0].weight.detach().clone())
            model[0].requires_grad_(step.number >= 3)

        hooks = [unfreeze, hook or (lambda step: None)]
        return *train(run, model=model, make_optimizer=SGD, steps=6, average=0.8, hooks=hooks, **keywords), seen

    straight = go("straight", save=2, keep="all")
    expected = straight[3][0]
    for weight in straight[3][1:]:
        expected = 0.8 * expected + 0.2 * weight
    assert not torch.equal(expected, straight[3][0])
    assert_close(straight[0][0].weight, expected)
    assert_identical(interrupted(partial(go, "stopped"), [2, 3]), straight)
