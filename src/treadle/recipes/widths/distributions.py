"""Distributions over paths, and estimates of the gradient of a path's expected loss."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import product
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from treadle.recipes.widths.space import STAGES, Space, Widths

Draws = tuple[list[Widths], list[Tensor]]
"""Paths, and the gradient of each one's log-probability at the logits that drew it."""


class Distribution(nn.Module):
    """A row of logits, all 0 at first, for each unit (a layer, a stage, or the whole network).

    A subclass gives `sample` and `mode`. A row is a softmax over `choices`, unless `probabilities` says otherwise.
    """

    def __init__(self, units: Sequence[str], choices: Sequence[str]) -> None:
        super().__init__()
        self.units, self.choices = list(units), list(choices)
        self.logits = nn.Parameter(torch.zeros(len(units), len(choices), dtype=torch.float64))

    def to(self, *_: Any, **__: Any) -> Self:
        """It stays on the CPU, where paths are drawn: some accelerators have no float64."""
        return self

    def sample(self) -> tuple[Widths, Tensor]:
        """A path drawn with torch's generator, and the gradient of its log-probability by the logits."""
        raise NotImplementedError

    def mode(self) -> Widths:
        raise NotImplementedError

    def probabilities(self) -> Tensor:
        return self.logits.detach().cpu().softmax(1)

    def entropy(self) -> Tensor | None:
        """Of each row, in nats."""
        return torch.special.entr(self.probabilities()).sum(1)

    def chances(self) -> list[dict[str, float]]:
        """For each unit, the probability of each thing that it may draw."""
        return [dict(zip(self.choices, row, strict=True)) for row in self.probabilities().tolist()]


class Binomial(Distribution):
    """Each filter but the first is there with probability σ(logit). By stage, all its layers have one width."""

    def __init__(self, space: Space, by_stage: bool = False) -> None:
        super().__init__([f"Block_[{most}]" for most in STAGES] if by_stage else _layers(space), ["share"])
        self.trials = torch.tensor(STAGES if by_stage else space.full, dtype=torch.float64)[:, None] - 1
        self.unit_of = [STAGES.index(most) if by_stage else layer for layer, most in enumerate(space.full)]

    def probabilities(self) -> Tensor:
        return self.logits.detach().cpu().sigmoid()

    def entropy(self) -> None:
        return None

    def sample(self) -> tuple[Widths, Tensor]:
        widths = 1 + torch.binomial(self.trials, self.probabilities())
        return self._path(widths), widths - self._means()

    def mode(self) -> Widths:
        return self._path(self._means().round())

    def chances(self) -> list[dict[str, float]]:
        law = torch.distributions.Binomial(self.trials, self.probabilities(), validate_args=False)
        table = law.log_prob(torch.arange(max(STAGES), dtype=torch.float64)).exp().tolist()
        return [
            {str(n + 1): row[n] for n in range(int(most) + 1)} for row, most in zip(table, self.trials, strict=True)
        ]

    def _means(self) -> Tensor:
        return 1 + self.trials * self.probabilities()

    def _path(self, widths: Tensor) -> Widths:
        return tuple(widths[self.unit_of, 0].long().tolist())


class OfRatios(Distribution):
    def __init__(self, space: Space, ratios: Sequence[float], units: Sequence[str]) -> None:
        super().__init__(units, [f"{ratio:g}" for ratio in ratios])
        self.space, self.ratios = space, ratios

    def path(self, picks: Tensor) -> Widths:
        return self.space.of_ratios([self.ratios[pick] for pick in picks.tolist()])


class Categorical(OfRatios):
    """Each layer draws one of the ratios."""

    def __init__(self, space: Space, ratios: Sequence[float]) -> None:
        super().__init__(space, ratios, _layers(space))

    def picks(self) -> Tensor:
        return torch.multinomial(self.probabilities(), 1)[:, 0]

    def sample(self) -> tuple[Widths, Tensor]:
        picks = self.picks()
        return self.path(picks), F.one_hot(picks, len(self.ratios)) - self.probabilities()

    def mode(self) -> Widths:
        return self.path(self.probabilities().argmax(1))


class Multinomial(OfRatios):
    """Draws how many layers get each ratio. They get them in the order of the ratios."""

    def __init__(self, space: Space, ratios: Sequence[float]) -> None:
        super().__init__(space, ratios, ["Alphas"])
        self.depth = len(space.full)

    def sample(self) -> tuple[Widths, Tensor]:
        picks = torch.multinomial(self.probabilities()[0], self.depth, replacement=True)
        counts = picks.bincount(minlength=len(self.ratios))
        return self.path(picks.sort().values), counts - self.depth * self.probabilities()

    def mode(self) -> Widths:
        counts = (self.depth * self.probabilities()[0]).long()
        counts[: self.depth - int(counts.sum())] += 1
        return self.path(torch.repeat_interleave(counts))


def _layers(space: Space) -> list[str]:
    return [f"Layer_{layer}" for layer in range(len(space.full))]


def named(kind: str, space: Space, ratios: Sequence[float]) -> Distribution:
    if kind.endswith("binomial"):
        return Binomial(space, by_stage=kind == "block-binomial")
    return (Categorical if kind == "categorical" else Multinomial)(space, ratios)


@contextmanager
def drawing_from(seed: int) -> Iterator[None]:
    """For samples beside the search's own, whose number must not change it."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


def draw(distribution: Distribution, samples: int, estimator: str) -> Draws:
    """To enumerate, each sample comes with every ratio in each of its layers."""
    if estimator != "enumerate":
        paths, scores = zip(*(distribution.sample() for _ in range(samples)), strict=True)
        return list(paths), list(scores)
    assert isinstance(distribution, Categorical)
    varied = [
        distribution.path(picks.index_fill(0, torch.tensor(layer), pick))
        for picks in (distribution.picks() for _ in range(samples))
        for layer, pick in product(*map(range, distribution.logits.shape))
    ]
    return varied, []


def estimate(distribution: Distribution, scores: list[Tensor], losses: Tensor, estimator: str) -> Tensor:
    """The gradient of the expected loss. The estimate is unbiased if the logits have not moved since the draws."""
    if estimator == "enumerate":
        probabilities = distribution.probabilities()
        losses = losses.view(-1, *probabilities.shape).mean(0)
        return probabilities * (losses - (probabilities * losses).sum(1).mean())
    if estimator == "leave-one-out":
        losses = losses - (losses.sum() - losses) / (len(losses) - 1)
    return (losses[:, None, None] * torch.stack(scores)).mean(0)
