"""Each model's optimizer, and its schedules of the learning rate and the images' size."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn

from treadle.recipes.classify.fast import LOGIT_SCALE, FastNet
from treadle.recipes.classify.muon import Muon


def muon(net: FastNet, rate: float, others: float, momentum: float) -> torch.optim.Optimizer:
    """`others` is how many times the filters' rate the biases and the head get."""
    groups = [
        {"params": [weight for weight in net.parameters() if weight.ndim == 4]},
        {"params": [bias for name, bias in net.named_parameters() if name.endswith("bias")], "lr": others * rate},
        {"params": [net.head.weight], "lr": others * rate * net.head.in_features / LOGIT_SCALE**2},
    ]
    return Muon(groups, rate, momentum)


def hold_then_fall(progress: float) -> float:
    return min(1, (1 - progress) / 0.7)


def sgd(net: nn.Module, rate: float) -> torch.optim.Optimizer:
    return torch.optim.SGD(net.parameters(), rate, momentum=0.9, weight_decay=5e-4, nesterov=True)


def one_cycle(progress: float) -> float:
    return min(0.04 + 0.96 * progress / 0.25, (1 - progress) / 0.75)


@dataclass(frozen=True)
class Method:
    optimizer: Callable[[Any, float], torch.optim.Optimizer]
    rate: float
    schedule: Callable[[float], float]
    scales: tuple[tuple[float, float], ...] = ()
    """Until each share of the run, the images are resized by a factor. Small ones make the early steps cheap."""


METHODS = {
    "fast": Method(partial(muon, others=150, momentum=0.8), 0.04, hold_then_fall),
    "photo": Method(partial(muon, others=120, momentum=0.7), 0.04, hold_then_fall, scales=((0.65, 0.75),)),
    "resnet20": Method(sgd, 0.2, one_cycle),
}
