"""A run of either kind, rebuilt from its folder for `treadle validate`, `predict` and `export`."""

from typing import Any

from torch import Tensor, nn

import treadle
from treadle import vision
from treadle.recipes.cells.retraining import network_for
from treadle.recipes.cells.searching import supernet_for
from treadle.recipes.cells.settings import Retraining, Search
from treadle.recipes.cells.task import Batch, scores
from treadle.recipes.training import saved


class Classifier(nn.Module):
    """Logits from uint8 images, which are prepared as the run's own were."""

    def __init__(self, run: "treadle.Run", network: nn.Module) -> None:
        super().__init__()
        self.network, self.mean, self.std = network, run.config["mean"], run.config["std"]

    def forward(self, images: Tensor) -> Tensor:
        return self.network(vision.normalise(images, self.mean, self.std))


def classifier(run: "treadle.Run", checkpoint: str | int, raw: bool) -> nn.Module:
    return Classifier(run, run.load(_rebuild(run)[1], checkpoint, raw=raw)).eval()


def scoring(run: "treadle.Run", data: str | None) -> dict[str, Any]:
    (settings, model), mean, std = _rebuild(run), run.config["mean"], run.config["std"]

    def score(model: nn.Module, batch: Batch) -> dict[str, Tensor]:
        return scores(model(vision.normalise(batch[0], mean, std)), batch[1])

    if data is None:
        images = settings.load().valid
    else:
        images = vision.load_labelled(data, run.config["classes"], tuple(run.config["shape"]))
    return {
        "model": model,
        "loss": score,
        "data": images,
        "batch_size": settings.batch_size,
        **settings.scoring_keywords(),
    }


def _rebuild(run: "treadle.Run") -> tuple[Search | Retraining, nn.Module]:
    """A run's settings and its network, yet without weights. No data is read."""
    ends = run.config["shape"][0], len(run.config["classes"])
    if saved(run)[0] == "cells search":
        search = Search.of(run)
        return search, supernet_for(search, *ends)
    retraining = Retraining.of(run)
    return retraining, network_for(retraining, *ends)
