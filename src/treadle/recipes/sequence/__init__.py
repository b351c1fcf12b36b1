"""Recurrent models of text and audio. The commands import torch only when they run."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from treadle.recipes.sequence.settings import Sample, Train

if TYPE_CHECKING:
    from treadle import Run


def train(settings: Train, hooks: Sequence[Any] = ()) -> "Run":
    from treadle.recipes.sequence import training

    return training.train(settings, hooks)


def sample(settings: Sample) -> None:
    from treadle.recipes.sequence import sampling

    sampling.sample(settings)


def scoring(run: "Run", data: str | None = None) -> dict[str, Any]:
    from treadle.recipes.sequence import training

    return training.scoring(run, data)


def portable(run: "Run", checkpoint: str | int, raw: bool) -> tuple[Any, ...]:
    """For `treadle export`: a network on plain tensors, and an example of its arguments."""
    from treadle.recipes.sequence import stepper

    return stepper.with_example(run, checkpoint, raw)
