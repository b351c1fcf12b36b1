"""Width search on a slimmable ResNet. The commands import torch only when they run."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from treadle.recipes.widths.settings import Export, Search, Show, Train
from treadle.recipes.widths.shrinking import shrink as shrink
from treadle.recipes.widths.shrinking import shrunk as shrunk

if TYPE_CHECKING:
    from torch import nn

    from treadle import Run
    from treadle.recipes.widths.distributions import Distribution


def train(settings: Train, hooks: Sequence[Any] = ()) -> "Run":
    from treadle.recipes.widths import training

    return training.train(settings, hooks)


def search(settings: Search, hooks: Sequence[Any] = (), distribution: "Distribution | None" = None) -> "Run":
    from treadle.recipes.widths import searching

    return searching.search(settings, hooks, distribution)


def export(settings: Export) -> None:
    from treadle.recipes.widths import exporting

    exporting.export(settings)


def show(settings: Show) -> None:
    from treadle.recipes.widths import showing

    showing.show(settings)


def scoring(run: "Run", data: str | None = None) -> dict[str, Any]:
    from treadle.recipes.widths import training

    return training.scoring(run, data)


def classifier(run: "Run", checkpoint: str | int = "last", raw: bool = False) -> "nn.Module":
    """The network that `export` would write, from uint8 images in NCHW to logits."""
    from treadle.recipes.widths import exporting

    return exporting.classifier(run, checkpoint, raw)
