"""Driving by squeeze and mimic. The commands import torch only when they run."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import treadle
from treadle.recipes.driving.pipeline.settings import Pipeline
from treadle.recipes.driving.settings import Driving, Embed

if TYPE_CHECKING:
    from treadle import Run


def train(settings: Driving) -> "Run":
    from treadle.recipes.driving import training

    return training.train(settings)


def embed(settings: Embed) -> None:
    from treadle.recipes.driving import teacher

    teacher.embed(settings)


def run_all(settings: Pipeline) -> "Run":
    from treadle.recipes.driving.pipeline import stages

    return stages.run(settings)


def portable(run: "Run", checkpoint: str | int, raw: bool) -> tuple[Any, ...]:
    """For `treadle export`: a network on plain tensors, and an example of its arguments."""
    from treadle.recipes.driving.controls import with_example

    return with_example(run, checkpoint, raw)


def scoring(run: "Run", data: str | None = None) -> dict[str, Any]:
    """The keywords for `treadle.follow`: the run's own validation episodes, or every episode of `data`."""
    from treadle.recipes.driving import training

    return training.scoring(run, data)


def after_score(folder: Path, loss: Any, step: int) -> None:
    """For `treadle validate`: keep the predictions that the loss from `scoring` has just made."""
    loss.write(folder, step)


def write_predictions(folder: Path, run: "Run", step: int, data: Any, device: str) -> None:
    """For `treadle validate`: predictions.csv from one checkpoint, on the data that `scoring` gave."""
    from treadle.recipes.driving import outputs

    outputs.write_predictions(folder, run, step, data, treadle.pick_device(device))
