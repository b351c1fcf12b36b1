"""Adds to a loss how far the small model's outputs are from the original's."""

from collections.abc import Mapping
from typing import Any, Self

import torch
from torch import Tensor, nn

import treadle
from treadle.recipes.widths.shrinking.calls import Loss, mean_loss
from treadle.recipes.widths.shrinking.resizing import copy_of
from treadle.trees import tensors_in


class Distillation:
    """Inside its `with`, a function from a batch to the loss's values."""

    def __init__(self, small: nn.Module, original: nn.Module, loss: Loss, weight: float, device: torch.device) -> None:
        self._small, self._loss, self._weight = small, loss, weight
        self._teacher = copy_of(original).to(device).eval().requires_grad_(False)
        self._distances: list[Tensor] = []

    def __enter__(self) -> Self:
        self._hook = self._small.register_forward_hook(self._compare, with_kwargs=True)
        return self

    def __exit__(self, *error: Any) -> None:
        self._hook.remove()

    def __call__(self, batch: Any) -> Any:
        self._distances.clear()
        values = self._loss(self._small, batch)
        if not self._distances:
            raise treadle.UsageError(
                "the loss never calls the model itself, so nothing can be distilled: give distill=0"
            )
        distance = torch.stack(self._distances).mean()
        own = dict(values) if isinstance(values, Mapping) else {}
        return own | {"loss": mean_loss(values) + self._weight * distance, "distance": distance}

    def _compare(self, _: nn.Module, arguments: Any, keywords: Any, outputs: Any) -> None:
        if (answer := _first(outputs)) is not None and answer.requires_grad:
            with torch.no_grad():
                wanted = _first(self._teacher(*arguments, **keywords))
            if wanted is not None and wanted.shape == answer.shape:
                self._distances.append(distance(answer.float(), wanted.float()))


def distance(answer: Tensor, wanted: Tensor) -> Tensor:
    """A relative squared error, which suits logits, regressions and embeddings alike."""
    return (answer - wanted).square().mean() / (wanted.square().mean() + 1e-12)


def _first(outputs: Any) -> Tensor | None:
    return next((each for each in tensors_in(outputs) if each.ndim and each.is_floating_point()), None)
