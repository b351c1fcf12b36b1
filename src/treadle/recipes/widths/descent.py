"""The optimizers, and the loss of a slimmable network over a list of paths."""

from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

from treadle.recipes.widths.network import Slimmable
from treadle.recipes.widths.settings import Search, Weights
from treadle.recipes.widths.space import Widths
from treadle.recipes.widths.task import Batch

DECAYS = {"adamw": 0.05, "sgd": 4e-5}
LOGIT_MOMENTA, LOGIT_DECAYS = {"adam": 0.8, "sgd": 0.9}, {"adam": 0, "sgd": 4e-5}


def weight_optimizer(network: Slimmable, settings: Weights) -> torch.optim.Optimizer:
    decay = DECAYS[settings.optimizer] if settings.decay is None else settings.decay
    if settings.optimizer == "sgd":
        return torch.optim.SGD(network.parameters(), settings.rate, settings.momentum, weight_decay=decay)
    return torch.optim.AdamW(network.parameters(), settings.rate, (settings.momentum, 0.99), weight_decay=decay)


def logit_optimizer(logits: Tensor, settings: Search) -> torch.optim.Optimizer:
    kind = settings.alpha_optimizer
    momentum = LOGIT_MOMENTA[kind] if settings.alpha_momentum is None else settings.alpha_momentum
    decay = LOGIT_DECAYS[kind] if settings.alpha_decay is None else settings.alpha_decay
    if kind == "sgd":
        return torch.optim.SGD([logits], settings.alpha_rate, momentum, weight_decay=decay)
    return torch.optim.Adam([logits], settings.alpha_rate, (momentum, 0.95), weight_decay=decay)


def score(network: Slimmable, batch: Batch, paths: Mapping[str, Widths]) -> dict[str, Tensor]:
    return _values({name: network(batch[0], path) for name, path in paths.items()}, batch[1])


def summed_loss(
    network: Slimmable, batch: Batch, paths: Mapping[str, Widths], distil: bool = False
) -> dict[str, Tensor]:
    """As `score`, whose loss is here "mean". With `distil`, the first path teaches the others."""
    logits = {name: network(batch[0], path) for name, path in paths.items()}
    first, *others = logits.values()
    target = first.detach().softmax(1) if distil else batch[1]
    total = sum((F.cross_entropy(each, target) for each in others), F.cross_entropy(first, batch[1]))
    values = _values({name: each.detach() for name, each in logits.items()}, batch[1])
    return values | {"mean": values["loss"], "loss": total}


def _values(logits: Mapping[str, Tensor], labels: Tensor) -> dict[str, Tensor]:
    """The loss and accuracy over all paths, and of each."""
    losses = {f"loss/{name}": F.cross_entropy(each, labels) for name, each in logits.items()}
    hits = {f"accuracy/{name}": each.argmax(1) == labels for name, each in logits.items()}
    return {"loss": torch.stack([*losses.values()]).mean(), "accuracy": torch.stack([*hits.values()]), **hits, **losses}
