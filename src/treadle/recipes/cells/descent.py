"""How the weights descend, in a search and in retraining alike."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from treadle.recipes.cells.settings import Shared


def weight_optimizer(weights: Iterable[Tensor], settings: Shared) -> torch.optim.SGD:
    return torch.optim.SGD(weights, lr=settings.rate, momentum=settings.momentum, weight_decay=settings.decay)


@dataclass(frozen=True)
class Calendar:
    """The schedules of DARTS move once an epoch, and the first epoch has their first value."""

    per_epoch: int
    total: int
    floor: float

    @classmethod
    def of(cls, settings: Shared, samples: int) -> "Calendar":
        per_epoch = settings.steps_per_epoch(samples)
        return cls(per_epoch, settings.steps or per_epoch * (settings.epochs or 1), settings.final_rate / settings.rate)

    def elapsed(self, progress: float) -> float:
        """The share of the run that was over when this epoch began."""
        return round(progress * self.total) // self.per_epoch * self.per_epoch / self.total

    def cosine(self, progress: float) -> float:
        return self.floor + (1 - self.floor) * (1 + math.cos(math.pi * self.elapsed(progress))) / 2
