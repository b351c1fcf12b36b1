"""COiLTRAiNE's two uses of the slope test: cutting the rate, and finishing a run whose validation is stale."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

import treadle

CHECK_EVERY = 1000
STALE_AFTER = 3
LEAST_RATE = 1e-7


def is_flat(series: Any, threshold: int) -> bool:
    """Whether more than `threshold` values show no fall, with their spikes or without."""
    return all(treadle.steps_without_decrease(series, discard=discard) > threshold for discard in (0.0, 0.1))


@dataclass
class Stalling(treadle.Schedule):
    rate: float
    decay: float
    after: int
    lag: int = 1
    stale: bool = False
    cosine: bool = False

    def __post_init__(self) -> None:
        self.needs_validation, self.needs_total = self.stale, self.cosine
        self._cuts: list[int] = []
        self._errors: list[float] = []
        self._losses = torch.zeros(0, dtype=torch.float64)  # since the last cut
        self._waiting: list[Any] = []  # still on the device

    def factor_at(self, step: Any, total: Any) -> float:
        cuts = sum(step.number >= cut + self.lag for cut in self._cuts)
        factor = max(self.decay**cuts, LEAST_RATE / max(self.rate, LEAST_RATE))
        return factor * treadle.Cosine(warmup=0.05).factor_at(step, total) if self.cosine else factor

    def after_step(self, step: Any, gather: Callable[[Any], list[Any]]) -> None:
        loss = loss_of(step)
        self._waiting.append(float(loss) if loss.is_cpu else loss)  # small tensors would pin the heap
        if step.number % CHECK_EVERY:
            return
        fresh = torch.tensor(gather([float(loss) for loss in self._waiting]), dtype=torch.float64).mean(0)
        self._losses, self._waiting = torch.cat([self._losses.cpu(), fresh[fresh.isfinite()]]), []
        if is_flat(self._losses.numpy(), self.after):
            self._cuts, self._losses = [*self._cuts, step.number], self._losses[:0].clone()

    def after_validation(self, step: Any, scores: Mapping[str, Any]) -> None:
        if self.stale:
            self._errors = [*self._errors, scores["valid/loss"]]
            if is_flat(self._errors, STALE_AFTER):
                step.stop("the validation error is stale")


def loss_of(step: Any) -> torch.Tensor:
    """The step's mean loss. Over several batches, it comes as an aggregate."""
    loss = step.values["loss"]
    return getattr(loss, "value", loss).clone()
