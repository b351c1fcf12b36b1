import random
import re
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
import torch
from harness import Crash, loss, net, table
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.data import DataLoader, Dataset

import treadle


def bowl(curvature, offset=0.0, **keywords):
    """Descent on c w² / 2 multiplies w by 1 - c rate, so the loss falls exactly while the rate is under 2 / c."""
    model = nn.ParameterList([torch.ones(3, dtype=torch.float64)])
    optimizer = torch.optim.SGD(model.parameters(), lr=0.03)
    return treadle.find_rate(
        model, lambda model, _: curvature * model[0].square().sum() / 2 + offset, optimizer=optimizer, **keywords
    )


@settings(max_examples=8)
@given(st.floats(2, 2000), st.sampled_from([0.0, -1e4]))
def test_the_limit_is_where_descent_stops_being_stable(curvature, offset):
    found = bowl(curvature, offset)
    ratio = 1e7 ** (1 / 99)
    assert [b / a for a, b in pairwise(found.rates)] == pytest.approx([ratio] * (len(found.rates) - 1))
    weights = np.cumprod(1 - curvature * np.array(found.rates))
    assert found.losses == pytest.approx(list(1.5 * curvature * weights**2 + offset), rel=1e-6)
    assert ratio**-3 < found.limit * curvature / 2 < ratio and found.suggestion == found.limit / 10
    assert found.diverged and found.rates[-1] < 10


def test_the_suggestion_trains_a_network():
    x = table(512)[0]
    data, model = (x, x[:, :3].argmax(1)), net(noisy=True)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-6)
    keywords = {"optimizer": optimizer, "batch_size": 32, "epochs": 4, "valid": data, "run": "run", "seed": 0}
    optimizer.param_groups[0]["lr"] = treadle.find_rate(model, loss, data, **keywords).suggestion
    assert not list(Path().iterdir())
    assert treadle.fit(model, loss, data, **keywords).metrics["valid/accuracy"] > 0.9


def test_it_forms_batches_and_keeps_modes_as_fit_does():
    def noting(model, batch):
        seen.add((len(batch[1]), model.training))
        return loss(model, batch)

    def collate(rows):
        return tuple(field[rows] for field in table())

    model, seen = net().eval(), set()
    keywords = {"batch_size": 8, "collate": collate, "drop_last": True, "keep_modes": True, "points": 10, "high": 0.01}
    keywords["optimizer"] = torch.optim.SGD(model.parameters())
    treadle.find_rate(model, noting, list(range(50)), **keywords)
    assert seen == {(8, False)}
    seen.clear()
    treadle.find_rate(model, noting, list(range(50)), micro_batch_size=4, **keywords)
    assert max(seen) == (4, False)


def test_it_says_when_the_range_was_too_low_or_nothing_was_learned():
    assert "try a larger high=" in repr(bowl(1.0, high=0.1))
    assert bowl(1.0, low=3, high=5).suggestion is None
    model = nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters())
    for seed in range(5):
        noise = treadle.find_rate(model, lambda m, _: m.bias * 0 + 9 + torch.randn(()), optimizer=optimizer, seed=seed)
        assert noise.suggestion is None and "did not fall" in noise._repr_html_()


def test_the_plot_needs_no_script_or_network_and_marks_the_lowest_point():
    found = bowl(10.0)
    page = found.write("plots/rates.html").read_text()
    with pytest.raises(treadle.UsageError, match=r"must end in \.html"):
        found.write("rates.png")
    assert found._repr_html_() in page and not re.search("<script|http", page)
    points = np.array([pair.split(",") for pair in re.findall('points="(.*?)"', page)[1].split()], float)
    share = np.log(found.limit / found.rates[0]) / np.log(found.rates[-1] / found.rates[0])
    assert points[found.rates.index(found.limit)] == pytest.approx([100 * share, 100], abs=0.01)
    assert float(re.search(r'x="([\d.]+)"[^>]*>lowest', page)[1]) == pytest.approx(560 * share, abs=0.1)


class Noisy(Dataset):
    def __init__(self):
        self.x, self.y, self.random = *table(), np.random.default_rng(0)

    def __len__(self):
        return len(self.x)

    def __getitem__(self, row):
        return self.x[row] + self.random.random(), self.y[row]


class Cursor:
    def __init__(self):
        self.place = 0

    def __iter__(self):
        while True:
            self.place += 1
            yield table(8, self.place)

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.place = state["place"]


class Job:
    """A loop of the user's own, part-way through, with as many kinds of state as there are."""

    def __init__(self, kind, ending):
        self.model, self.ending, self.generator = net(noisy=True), ending, torch.Generator().manual_seed(0)
        random.seed(0)
        np.random.seed(0)
        self.model.calls, self.model.seen = 0, []
        self.model.register_buffer("replaced", torch.zeros(()), persistent=False)
        self.model[2].eval()
        self.state = {"scale": torch.ones((), requires_grad=True), "counts": {"calls": 0}, "sums": np.zeros(1)}
        groups = [{"params": list(self.model.parameters())}, {"params": [self.state["scale"]], "lr": 0.5}]
        self.optimizer = torch.optim.AdamW(groups)
        self.scheduler = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.9)
        shuffler = torch.Generator().manual_seed(1)
        self.data = Cursor() if kind == "cursor" else DataLoader(Noisy(), 10, shuffle=True, generator=shuffler)
        self.step()

    def loss(self, model, batch):
        model.calls, model.replaced = model.calls + 1, model.replaced + 1
        model.seen.append(1)
        self.state["counts"]["calls"] += 1
        self.state["sums"] += 1
        if model.calls == 20 and self.ending in (Crash, KeyboardInterrupt):
            raise self.ending
        noise = random.random() + np.random.random() + torch.rand((), generator=self.generator)
        value = loss(model, (batch[0] * self.state["scale"] + noise, batch[1]))["loss"]
        return {"loss": value * (torch.nan if model.calls == 20 and self.ending else 1), "kept": treadle.Carry(noise)}

    def step(self):
        """Gradients are not cleared, so those from before count."""
        self.loss(self.model, next(iter(self.data)))["loss"].backward()
        self.optimizer.step()
        self.scheduler.step()

    def facts(self):
        model, optimizer = self.model, self.optimizer
        tensors = [*model.parameters(), *model.buffers(), *(p.grad for p in model.parameters())]
        moments = [value for own in optimizer.state.values() for value in own.values()]
        plain = [model.calls, model.seen, [part.training for part in model], optimizer.state_dict()["param_groups"]]
        return [tensor.tolist() for tensor in tensors + moments], repr(plain), repr(self.state)

    def places(self):
        tensors = [*self.model.parameters(), *self.model.buffers(), self.model[0].weight.grad]
        return [(id(each), each.data_ptr()) for each in tensors], list(map(id, self.optimizer.param_groups))


@pytest.mark.parametrize("kind", ["loader", "cursor"])
@pytest.mark.parametrize("ending", [None, treadle.Diverged, Crash, KeyboardInterrupt])
def test_training_goes_on_as_if_it_had_not_been_called(kind, ending):
    plain = Job(kind, ending)
    plain.step()
    job = Job(kind, ending)
    before = job.facts(), job.places()

    def find():
        return treadle.find_rate(job.model, job.loss, job.data, optimizer=job.optimizer, state=job.state, points=30)

    if ending in (Crash, KeyboardInterrupt):
        with pytest.raises(ending):
            find()
    elif ending:
        assert (found := find()).diverged and len(found.rates) == 17
    else:
        assert len(find().rates) > 20
    assert (job.facts(), job.places()) == before
    job.step()
    assert job.facts() == plain.facts()


def test_a_convolutions_layout_and_a_sleeping_model_stay_as_they_were():
    model = nn.Sequential(nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16)).eval()
    optimizer, strides = torch.optim.SGD(model.parameters(), momentum=0.9), model[0].weight.stride()
    images = torch.randn(8, 3, 6, 6)
    treadle.find_rate(model, lambda m, x: m(x).square(), images, optimizer=optimizer, batch_size=4, points=10)
    assert (model[0].weight.stride(), model.training, model[0].weight.grad) == (strides, False, None)
    assert not optimizer.state and not model[1].num_batches_tracked


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"low": 1, "high": 0.1}, "must rise"),
        ({"points": 3}, "at least 10"),
        ({"bach_size": 3}, "did you mean batch_size"),
        ({"data": iter([table()])}, "one-shot iterator"),
        ({"model": nn.LazyLinear(3)}, "lazy parameters"),
        ({"optimizer": "adam"}, "torch Optimizer"),
        ({"state": []}, "state must be a dict"),
        ({"loss": lambda model, batch: model(batch[0]) * torch.nan}, "at step 1"),
    ],
)
def test_a_mistake_is_named(keywords, message):
    model = net()
    given = {"model": model, "loss": loss, "data": table(), "optimizer": torch.optim.SGD(model.parameters())}
    with pytest.raises((treadle.UsageError, treadle.Diverged), match=message):
        treadle.find_rate(**given | {"batch_size": 8} | keywords)
