import math
from collections import Counter
from itertools import product

import pytest
import torch
from torch.distributions import Binomial as BinomialLaw
from torch.distributions import Multinomial as MultinomialLaw
from torch.testing import assert_close

from treadle import UsageError
from treadle.recipes.widths import distributions
from treadle.recipes.widths.distributions import Binomial, Categorical, Multinomial, named
from treadle.recipes.widths.objectives import against_uniform, over_budget, squared
from treadle.recipes.widths.space import Space

RATIOS = [0.25, 0.5, 0.75, 1]


def estimate(distribution, losses_of, samples, estimator):
    paths, scores = distributions.draw(distribution, samples, estimator)
    return distributions.estimate(distribution, scores, losses_of(paths), estimator)


class Toy(Space):
    full = (2, 2, 3, 4)


def loss(path):
    return math.sin(path[0] * path[2]) + 0.3 * path[1] - 0.1 * path[3] ** 2 + 1


def losses(paths):
    return torch.tensor(list(map(loss, paths)), dtype=torch.float64)


def outcomes(kind, logits):
    """Every path, with its log-probability by torch's own distributions."""
    if kind.endswith("binomial"):
        most = Toy.full if kind == "binomial" else (2, 3, 4)
        law = BinomialLaw(torch.tensor(most).double() - 1, logits=logits[:, 0])
        for widths in product(*(range(1, each + 1) for each in most)):
            path = widths if kind == "binomial" else (widths[0], *widths)
            yield path, law.log_prob(torch.tensor(widths).double() - 1).sum()
    elif kind == "categorical":
        for picks in product((0, 1), repeat=4):
            path = tuple(most if pick else most // 2 for pick, most in zip(picks, Toy.full, strict=True))
            yield path, logits.log_softmax(1)[range(4), picks].sum()
    else:
        for halves in range(5):
            path = (*(most // 2 for most in Toy.full[:halves]), *Toy.full[halves:])
            yield path, MultinomialLaw(4, logits=logits[0]).log_prob(torch.tensor([halves, 4 - halves]).double())


@pytest.fixture(params=["binomial", "block-binomial", "categorical", "multinomial"])
def case(request, monkeypatch):
    """A distribution, the probability of each path, and the exact gradient of the expected loss."""
    monkeypatch.setattr(distributions, "STAGES", (2, 3, 4))
    torch.manual_seed(1)
    distribution = named(request.param, Toy(), [0.5, 1])
    distribution.logits.data.uniform_(-0.7, 0.7)
    chances = {path: log.exp() for path, log in outcomes(request.param, distribution.logits)}
    (gradient,) = torch.autograd.grad(sum(p * loss(path) for path, p in chances.items()), distribution.logits)
    return distribution, {path: p.item() for path, p in chances.items()}, gradient


def test_paths_come_at_their_probabilities_and_the_estimates_mean_is_the_gradient(case):
    distribution, chances, gradient = case
    draws = [distribution.sample() for _ in range(4000)]
    counts, scores = Counter(path for path, _ in draws), dict(draws)
    assert counts.keys() == chances.keys()
    assert all(abs(counts[path] - 4000 * p) < 4 * math.sqrt(4000 * p) for path, p in chances.items())
    for estimator, samples in (("plain", 1), ("leave-one-out", 2)):
        mean = 0
        for paths in product(chances, repeat=samples):
            distribution.sample = iter([(path, scores[path]) for path in paths]).__next__
            mean += math.prod(map(chances.get, paths)) * estimate(distribution, losses, samples, estimator)
        assert_close(mean, gradient)


@pytest.mark.parametrize("case", ["categorical"], indirect=True)
def test_the_enumerating_estimates_mean_is_the_gradient(case):
    distribution, chances, gradient = case
    mean = 0
    for picks, chance in zip(product((0, 1), repeat=4), chances.values(), strict=True):
        distribution.picks = torch.tensor(picks).clone
        mean += chance * estimate(distribution, losses, 2, "enumerate")
    assert_close(mean, gradient)


def test_the_modes_at_the_start():
    space = Space()
    assert Binomial(space).mode() == Binomial(space, by_stage=True).mode() == (8,) * 7 + (16,) * 6 + (32,) * 6
    mode = Multinomial(space, RATIOS).mode()
    assert [width / most for width, most in zip(mode, space.full, strict=True)] == sorted(RATIOS * 5)[:19]
    assert space.macs(mode) == 17_870_848
    assert Categorical(space, RATIOS).entropy().tolist() == pytest.approx([math.log(4)] * 19)


@pytest.mark.parametrize(("estimator", "expected"), [("plain", -0.1007), ("leave-one-out", -0.25)])
def test_a_worked_gradient(estimator, expected, monkeypatch):
    distribution, widths = Binomial(Space()), iter([8, 11, 13])
    distribution.logits.data.fill_(0.5)
    monkeypatch.setattr(torch, "binomial", lambda trials, _: torch.full_like(trials, next(widths) - 1))
    gradient = estimate(distribution, lambda _: torch.tensor([0.3, 0.2, 0.1]), 3, estimator)
    assert gradient[0, 0].item() == pytest.approx(expected, abs=5e-5)
    assert distribution.chances()[0]["16"] == pytest.approx((1 + math.exp(-0.5)) ** -15)


@pytest.mark.parametrize(
    ("entropy", "millions", "expected"), [(0.55, 15, 0.2), (0.28, 30, 0.08), (0.7, 5, 0.1), (0.5, 50, 1.1)]
)
def test_the_loss_against_the_uniform_curve(entropy, millions, expected):
    assert against_uniform(entropy, millions * 1e6, [(20e6, 0.4), (10e6, 0.6), (40e6, 0.3)]) == pytest.approx(expected)


def test_a_curve_that_falls_to_zero_is_refused():
    with pytest.raises(UsageError, match="must stay above 0"):
        against_uniform(0.5, 40, [(10, 0.6), (20, 0.2)])


def test_the_penalties():
    assert [over_budget(0.5, macs, 100, 2) for macs in (50, 100, 125)] == [0.5, 0.5, 1.0]
    assert squared(0.5, 300, 100, 0.5) == 5.0
