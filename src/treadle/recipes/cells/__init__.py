"""Cell search and retraining (DARTS). The commands import torch only when they run."""

from typing import TYPE_CHECKING, Any

from treadle.recipes.cells.settings import Retraining, Search, Show

if TYPE_CHECKING:
    from torch import nn

    from treadle import Run


def search(settings: Search) -> "Run":
    from treadle.recipes.cells import searching

    return searching.search(settings)


def train(settings: Retraining) -> "Run":
    from treadle.recipes.cells import retraining

    return retraining.train(settings)


def show(settings: Show) -> None:
    from treadle.recipes.cells import showing

    showing.show(settings)


def scoring(run: "Run", data: str | None = None) -> dict[str, Any]:
    """The keywords for `treadle.follow`: the run's own validation images, or every image of `data`."""
    from treadle.recipes.cells import rebuilding

    return rebuilding.scoring(run, data)


def classifier(run: "Run", checkpoint: str | int = "last", raw: bool = False) -> "nn.Module":
    """A run's trained network, from uint8 images in NCHW to logits."""
    from treadle.recipes.cells import rebuilding

    return rebuilding.classifier(run, checkpoint, raw)
