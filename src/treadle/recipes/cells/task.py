"""The images of a search or a retraining: how they are prepared, and how a network's answers are scored."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, Self, TypeVar

import torch.nn.functional as F
from torch import Tensor

import treadle
from treadle import vision
from treadle.recipes.cells.augment import random_affine
from treadle.recipes.cells.settings import Shared
from treadle.recipes.cells.stack import check_sides

Batch = tuple[Tensor, Tensor]
Settings = TypeVar("Settings", bound=Shared)


@dataclass(frozen=True)
class Task(Generic[Settings]):
    settings: Settings
    images: vision.Images

    @classmethod
    def load(cls, settings: Settings) -> Self:
        images = settings.load()
        check_sides(*images.shape[1:])
        side = min(images.shape[1:])
        if (settings.crop or 0) >= side or settings.cutout >= 2 * side:
            raise treadle.UsageError(
                f"The images' shorter side is {side}, so --crop must be below {side} and --cutout below {2 * side}."
            )
        return cls(settings, images.limited(settings.train_size))

    def keywords(self, recipe: str) -> dict[str, Any]:
        """The keywords for `Loop`. The run's config also gets what its network needs to be used without the data."""
        keywords, images = self.settings.keywords(recipe), self.images
        keywords["config"] |= {"classes": images.classes, "shape": list(images.shape)}
        keywords["config"] |= {"mean": images.mean, "std": images.std}
        return keywords | {"valid": images.valid}

    def halves(self) -> tuple[Batch, Batch]:
        """Two equal parts of the training images, drawn alike in every run. An odd image is left out."""
        half = len(self.images.train[1]) // 2
        x, y = self.images.shuffled(2 * half)
        return (x[:half], y[:half]), (x[half:], y[half:])

    def augmented(self, batch: Any) -> Any:
        if isinstance(batch, treadle.Batches):
            return treadle.Batches(map(self.augmented, batch))
        (x, y), settings = batch, self.settings
        if settings.augment == "crop":
            x = vision.crop(x, min(x.shape[2:]) // 8 if settings.crop is None else settings.crop)
        elif settings.augment == "affine":
            x = random_affine(x)
        if settings.flip == "horizontal" or (settings.flip == "auto" and self.images.mirrored):
            x = vision.flip(x)
        elif settings.flip == "vertical":
            x = vision.flip(x.mT).mT
        return vision.cutout(self.normalised(x), settings.cutout), y

    def normalised(self, x: Tensor) -> Tensor:
        return vision.normalise(x, self.images.mean, self.images.std)

    def score(self, model: Callable[[Tensor], Tensor], batch: Batch) -> dict[str, Tensor]:
        return scores(model(self.normalised(batch[0])), batch[1])


def scores(logits: Tensor, labels: Tensor) -> dict[str, Tensor]:
    hits = logits.topk(min(5, logits.shape[1])).indices == labels[:, None]
    return {"loss": F.cross_entropy(logits.float(), labels), "accuracy": hits[:, 0], "top5": hits.any(1)}
