"""The loss, the accuracy, and a run's last look at held-out images."""

from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

import treadle
from treadle.recipes.classify.sections import mistakes

LARGEST_BATCH = 256
PIXELS_AT_ONCE = LARGEST_BATCH * 64 * 64


def values(logits: Tensor, labels: Tensor, smoothing: float = 0.0) -> dict[str, Tensor]:
    return {"loss": F.cross_entropy(logits, labels, label_smoothing=smoothing), "accuracy": logits.argmax(1) == labels}


def score(model: nn.Module, batch: tuple[Tensor, Tensor]) -> dict[str, Tensor]:
    return values(model(batch[0]), batch[1])


def batch_size_for(shape: tuple[int, int, int]) -> int:
    return max(1, min(LARGEST_BATCH, PIXELS_AT_ONCE // (shape[1] * shape[2])))


def logits_of(model: nn.Module, images: Tensor, shape: tuple[int, int, int], **keywords: Any) -> Tensor:
    return treadle.predict(model, lambda model, x: model(x), images, batch_size=batch_size_for(shape), **keywords)


def conclude(
    loop: "treadle.Loop", logits: Tensor, labels: Tensor, read: Callable[[list[int]], Tensor], is_test: bool
) -> None:
    """Put the mistakes in the report, and the test scores in the history."""
    if loop.outputs:
        part = "test images" if is_test else "validation images"
        mistakes(part, read, labels, logits, loop.run.config["classes"]).save(loop.run)
    if is_test:
        loop.record({f"test/{name}": value.double().mean().item() for name, value in values(logits, labels).items()})
