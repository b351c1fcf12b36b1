import copy
import json
import pickle
import shutil

import pytest
import torch
import torch.nn.functional as F
from harness import Crash, crash_at, untimed
from PIL import Image
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import treadle
from treadle import vision
from treadle.cli import main
from treadle.recipes import widths

QUICK = {"batch_size": 32, "rounds": 2, "samples": 32, "quiet": True, "seed": 0}
UNTRAINED = QUICK | {"steps": 1, "rate": 0, "distill": 0, "run": False}


def data(*shape):
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(96, *(shape or (3, 8, 8)), generator=generator)
    return x, x.flatten(1)[:, :3].argmax(1)


def loss(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])


def macs(model, x):
    with FlopCounterMode(display=False) as counter:
        copy.deepcopy(model).eval()(x)
    return counter.get_total_flops() // 2 // len(x)


def conv(inputs, outputs, kernel=3, **keywords):
    return nn.Conv2d(inputs, outputs, kernel, padding=kernel // 2, **keywords)


class Around(nn.Module):
    """Two convolutions of 16 channels, whatever `middle` does with their outputs, and a head."""

    def __init__(self, middle, width=16, **parts):
        super().__init__()
        self.a, self.b, self.middle, self.parts = conv(3, 16), conv(16, 16), middle, nn.ModuleDict(parts)
        self.scale = nn.Parameter(torch.rand(16))
        self.last, self.head = conv(width, 32), nn.Linear(32, 3)

    def forward(self, x):
        a = self.a(x).relu()
        return self.head(self.last(self.middle(self, a, self.b(a))).relu().mean((2, 3)))


def channels_last_norm(net, a, b):
    return (net.parts.norm(b.permute(0, 2, 3, 1)) * net.scale).permute(0, 3, 1, 2)


def squeeze_excite(net, a, b):
    n, c, _, _ = b.shape
    return b * net.parts.gate(b.mean((2, 3))).sigmoid().view(n, c, 1, 1)


NARROWED = {
    "residual": lambda: Around(lambda net, a, b: a + net.parts.norm(b), norm=nn.BatchNorm2d(16)),
    "concatenation": lambda: Around(lambda net, a, b: torch.cat([a, b, a], dim=1), 48),
    "depthwise after a concatenation": lambda: Around(
        lambda net, a, b: net.parts.each(torch.cat([a, b], 1)), 64, each=conv(32, 64, groups=32)
    ),
    "grouped": lambda: Around(lambda net, a, b: net.parts.grouped(b), 32, grouped=conv(16, 32, groups=4)),
    "transposed": lambda: Around(lambda net, a, b: net.parts.up(b), 8, up=nn.ConvTranspose2d(16, 8, 2, 2, groups=2)),
    "group norm": lambda: Around(lambda net, a, b: net.parts.norm(b), norm=nn.GroupNorm(2, 16)),
    "layer norm and scale": lambda: Around(channels_last_norm, norm=nn.LayerNorm(16)),
    "gated halves": lambda: Around(lambda net, a, b: torch.mul(*b.chunk(2, 1)), 8),
    "squeeze and excite": lambda: Around(squeeze_excite, gate=nn.Linear(16, 16)),
    "shared layer": lambda: Around(lambda net, a, b: net.b(net.parts.act(b)), act=nn.PReLU(16)),
    "flatten": lambda: Around(
        lambda net, a, b: net.parts.mix(F.max_pool2d(b, 2).flatten(1))[..., None, None], mix=nn.Linear(256, 16)
    ),
}


@pytest.mark.parametrize("name", NARROWED)
def test_narrows_within_the_budget_and_leaves_the_original(name):
    torch.manual_seed(0)
    model, (x, y) = NARROWED[name](), data()
    before = copy.deepcopy(model.state_dict())
    small = widths.shrink(model, loss, (x, y), budget=0.12, multiple=1, **UNTRAINED)
    assert 0.08 < macs(small, x) / macs(model, x) <= 0.12
    assert small.b.out_channels == len(small.b.weight) < 16 and small(x).shape == (96, 3)
    assert type(small) is Around and small.training and model.training
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("middle", "why"),
    [
        (lambda net, a, b: b.view(-1, 16, 64).view(b.shape), "the model's code fixes its width"),
        (lambda net, a, b: b.unflatten(1, (4, -1)).transpose(1, 2).flatten(1, 2), "unflatten splits its channels"),
        (lambda net, a, b: b.detach() * a.mean(1, keepdim=True), "gradient does not reach it"),
        (lambda net, a, b: b.softmax(1), "its channels go through softmax"),
        (lambda net, a, b: b / b.shape[1], "computes a factor from its width"),
        (lambda net, a, b: b + torch.arange(16.0).view(16, 1, 1), "meet others that cannot be narrowed"),
        (lambda net, a, b: b[:, torch.arange(16).flip(0)], "go through getitem"),
    ],
)
def test_names_what_it_leaves_whole(middle, why):
    small = widths.shrink(Around(middle), loss, data(), budget=0.6, **UNTRAINED | {"run": "run"})
    whole = treadle.open("run").notes["shrink"]["whole"]
    assert small.b.out_channels == 16 and whole.keys() == {"b", "head"} and why in whole["b"]


@pytest.mark.parametrize("groups", [1, 2])
def test_copies_of_channels_go_without_changing_the_outputs(groups):
    torch.manual_seed(0)
    first, second = conv(3, 16), conv(16, 4, groups=groups)
    model = nn.Sequential(first, nn.ReLU(), second, nn.AdaptiveAvgPool2d(1), nn.Flatten())
    with torch.no_grad():
        first.weight[1::2], first.bias[1::2] = 3 * first.weight[::2], 3 * first.bias[::2]
    x, y = data()
    small = widths.shrink(model, loss, (x, y), budget=0.5, multiple=1, **UNTRAINED)
    assert small[0].out_channels == 8
    assert (small[:3](x) - model[:3](x)).norm() < 0.02 * model[:3](x).norm()


def test_keeps_small_weights_that_matter_and_drops_large_ones_that_do_not():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, 16, bias=False), nn.Linear(16, 3, bias=False))
    with torch.no_grad():
        model[0].weight.copy_(torch.eye(16))
        model[1].weight[:, 8:] *= 10
    x, y = data(16)
    x[:, 8:] *= 1e-4
    small = widths.shrink(model, loss, (x, y), budget=0.5, **UNTRAINED)
    assert torch.equal(small[0].weight, torch.eye(16)[:8])


@pytest.mark.parametrize("penalty", [lambda p: (p**2).sum(), lambda p: p.view(-1).abs().mean(), torch.norm])
def test_a_penalty_on_the_weights_leaves_nothing_whole(penalty):
    def penalised(model, batch):
        return loss(model, batch) + 1e-4 * sum(penalty(weight) for weight in model.parameters())

    model, (x, y) = NARROWED["residual"](), data()
    small = widths.shrink(model, penalised, (x, y), budget=0.12, multiple=1, **UNTRAINED)
    assert macs(small, x) <= 0.12 * macs(model, x)


def test_a_weight_that_reaches_the_outputs_through_an_unknown_function_stays_whole():
    model = Around(lambda net, a, b: b * net.a.weight.cumsum(0)[-1, 0, 0, 0])
    small = widths.shrink(model, loss, data(), budget=0.3, **UNTRAINED)
    assert small.a.out_channels == 16 > small.b.out_channels


def test_narrows_a_model_that_holds_results_with_a_graph():
    def remember(net, a, b):
        net.features = b
        return b

    model, (x, y) = Around(remember), data()
    model(x)
    small = widths.shrink(model, loss, (x, y), **UNTRAINED | {"distill": 1, "budget": 0.2})
    assert small.b.out_channels < 16 and model.features.grad_fn


def test_keeps_the_statistics_of_a_batch_norm_that_the_model_holds_in_eval_mode():
    class Frozen(Around):
        def train(self, mode=True):
            super().train(mode).parts.eval()
            return self

    model = Frozen(lambda net, a, b: net.parts.norm(b), norm=nn.BatchNorm2d(16))
    norm = widths.shrink(model.train(), loss, data(), budget=0.2, **UNTRAINED).parts.norm
    assert norm.num_features < 16 and not norm.running_mean.any() and (norm.running_var == 1).all()


def test_narrows_beside_attention():
    layer = nn.TransformerEncoderLayer(16, 2, 128, batch_first=True)
    model = nn.Sequential(nn.Linear(4, 16), layer, nn.Flatten(), nn.Linear(80, 3))
    x, y = data(5, 4)
    small = widths.shrink(model, loss, (x, y), budget=0.5, **UNTRAINED)
    assert (small[0].out_features, small[1].linear2.in_features) == (16, 40)
    with torch.no_grad():
        assert small.eval()(x).shape == (96, 3)
    with pytest.raises(treadle.UsageError, match=r"narrowest model has 0.2\d* of the MACs(.|\n)*multi_head_attention"):
        widths.shrink(model, loss, (x, y), budget=0.2, **UNTRAINED)


def test_continues_bit_for_bit_and_is_rebuilt_from_its_run():
    torch.manual_seed(0)
    model, (x, y) = vision.ResNet20(classes=3), data()
    del model.blocks[4:6], model.blocks[1:3]

    def go(run, model=model, **keywords):
        keywords = QUICK | {"budget": 0.5, "epochs": 2, "distill": 1.0, "save": 2} | keywords
        return widths.shrink(model, loss, (x, y), valid=(x[:32], y[:32]), run=run, **keywords)

    small = go("whole")
    with pytest.raises(Crash):
        go("cut", hooks=crash_at(5))
    torch.testing.assert_close(go("cut").state_dict(), small.state_dict(), rtol=0, atol=0)
    assert untimed(treadle.open("whole")) == untimed(treadle.open("cut"))
    assert "weights" not in (treadle.open("cut").path / "log.txt").read_text().replace("final weights", "")
    assert torch.equal(widths.shrunk("whole", model)(x), pickle.loads(pickle.dumps(small)).eval()(x))
    assert treadle.open("whole").notes["shrink"]["macs"] == [macs(model, x), macs(small, x)]
    with pytest.raises(treadle.UsageError, match=r"has widths for a budget of 0\.5"):
        go("cut", budget=0.4)
    other = copy.deepcopy(model)
    nn.init.zeros_(other.head.bias)
    with pytest.raises(treadle.Changed, match="original"):
        go("cut", other)
    with pytest.raises(treadle.UsageError, match="was not shrunk from a model like this one"):
        widths.shrunk("whole", vision.ResNet20())


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"budget": 50}, "budget must be a share"),
        ({"budget": 1e-4}, "no widths fit"),
        ({"optimizer": torch.optim.SGD([nn.Parameter(torch.ones(1))])}, "must be a function of it"),
        ({"epoch": 3}, "epoch"),
    ],
)
def test_refuses(keywords, message):
    with pytest.raises(treadle.UsageError, match=message):
        widths.shrink(NARROWED["residual"](), loss, data(), **UNTRAINED | keywords)


def command(line):
    return main(line.split())


def test_the_command_gives_a_run_that_predicts_and_exports_alone(capsys):
    assert command("classify --run big --steps 25 --batch-size 64 --width 16 --crop 1 --cutout 2 --quiet") == 0
    assert command("widths shrink big --run small --budget 0.4 --steps 25 --rounds 2") == 0
    assert "Left whole" in capsys.readouterr().out
    big, run = treadle.open("big"), treadle.open("small")
    assert run.metrics["test/accuracy"] > big.metrics["test/accuracy"] - 0.1
    assert command("resume small") == 0
    assert command("widths shrink small --run smaller") == 2
    assert command("widths shrink big --run big --restart") == 2
    shutil.rmtree("big")
    images, labels = vision.load_images("digits").test
    Image.fromarray(images[0, 0].numpy()).save("digit.png")
    capsys.readouterr()
    assert command("predict small digit.png --json") == 0
    answer = json.loads(capsys.readouterr().out)["classes"]
    assert command("export small --out small.pt2") == 0
    answers = torch.export.load("small.pt2").module()(images).argmax(1)
    assert (answers == labels).float().mean() == pytest.approx(run.metrics["test/accuracy"], abs=0.01)
    assert list(answer) == [str(answers[0].item())]
