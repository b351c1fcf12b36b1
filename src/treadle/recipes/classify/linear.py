"""Logistic regression on fixed features, with its penalty chosen by cross-validation."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

PENALTIES = (1e-2, 1e-3, 1e-4, 1e-5)
FOLDS = 5
ENOUGH_HELD_OUT = 2000
ITERATIONS = 60


@dataclass(frozen=True)
class Fit:
    weight: Tensor
    bias: Tensor

    def __call__(self, features: Tensor) -> Tensor:
        return F.linear(features, self.weight, self.bias)


def fit(features: Tensor, labels: Tensor, classes: int, penalty: float) -> Fit:
    """`penalty` is on the squared weights, for features that are standardised and scaled to a length of 1."""
    std, mean = torch.std_mean(features, 0, correction=0)
    scale = (std + 0.1 * std.mean() + 1e-6) * features.shape[1] ** 0.5  # a nearly dead feature must not be magnified
    x = (features - mean) / scale
    weight, bias = x.new_zeros(classes, x.shape[1], requires_grad=True), x.new_zeros(classes, requires_grad=True)
    optimizer = torch.optim.LBFGS([weight, bias], max_iter=ITERATIONS, history_size=10, line_search_fn="strong_wolfe")

    def closure() -> Tensor:
        optimizer.zero_grad()
        loss = F.cross_entropy(F.linear(x, weight, bias), labels) + penalty / 2 * weight.square().sum()
        loss.backward()
        return loss

    optimizer.step(closure)
    unscaled = weight.detach() / scale
    return Fit(unscaled, bias.detach() - unscaled @ mean)


def held_out_fits(features: Tensor, labels: Tensor, classes: int, penalty: float) -> Iterator[tuple[Tensor, Fit]]:
    """The rows of each fold, and a fit to all the others. Each class is spread evenly over the folds."""
    shuffled = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
    order, held = shuffled[labels[shuffled].argsort(stable=True)], 0
    for fold in range(min(FOLDS, len(labels))):
        rows, rest = order[fold::FOLDS], order[torch.arange(len(order)) % FOLDS != fold]
        yield rows, fit(features[rest], labels[rest], classes, penalty)
        if (held := held + len(rows)) >= ENOUGH_HELD_OUT:
            return


def best_fit(features: Tensor, labels: Tensor, classes: int) -> tuple[Fit, float]:
    """With the penalty that has the least held-out loss, and the held-out accuracy."""
    trials = []
    for penalty in PENALTIES:
        folds = list(held_out_fits(features, labels, classes, penalty))
        logits = torch.cat([head(features[rows]) for rows, head in folds])
        truth = torch.cat([labels[rows] for rows, _ in folds])
        trials.append((F.cross_entropy(logits, truth).item(), penalty, (logits.argmax(1) == truth).float().mean()))
    _, penalty, accuracy = min(trials)
    return fit(features, labels, classes, penalty), accuracy.item()
