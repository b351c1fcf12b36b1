"""`treadle classify` and `treadle predict`. They import torch only when they run."""

from typing import TYPE_CHECKING, Any

from treadle.recipes.classify.settings import Classify, Predict

if TYPE_CHECKING:
    from torch import nn

    from treadle import Run


def train(settings: Classify) -> "Run":
    from treadle.recipes.classify import recipe

    return recipe.train(settings)


def predict(settings: Predict) -> None:
    from treadle.recipes.classify import prediction

    prediction.predict(settings)


def classifier(run: "Run", checkpoint: str | int = "last", raw: bool = False) -> "nn.Module":
    """A run's trained network, from uint8 images in NCHW to logits."""
    from treadle.recipes.classify import recipe

    model = recipe.rebuild(run)[1]
    run.load(model, checkpoint, raw=raw)
    return model.eval()


def scoring(run: "Run", data: str | None = None) -> dict[str, Any]:
    from treadle.recipes.classify import recipe

    return recipe.scoring(run, data)
