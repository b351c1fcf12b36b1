"""Narrows a trained model to a budget of MACs. Torch is imported only when that runs."""

import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar, cast

import treadle
from treadle.recipes.widths.shrinking.settings import Method, Shrink

if TYPE_CHECKING:
    from torch import nn
    from torch.optim import Optimizer

    from treadle import Run

Model = TypeVar("Model", bound="nn.Module")


def shrink(
    model: Model,
    loss: Callable[[Any, Any], Any],
    data: Any,
    *,
    valid: Any = None,
    budget: float = Method.budget,
    multiple: int = Method.multiple,
    rounds: int = Method.rounds,
    samples: int = Method.samples,
    distill: float = Method.distill,
    rate: float = Method.rate,
    optimizer: "Callable[[nn.Module], Optimizer] | None" = None,
    score: Callable[[Any, Any], Any] | None = None,
    **keywords: Any,
) -> Model:
    """A copy of `model` with at most `budget` times its MACs, fine-tuned on `loss(model, batch)`.

    `keywords` are those of `treadle.fit`. Since the small model is yet to be made, `optimizer` is a function of it, and
    `score` takes it before the batch.
    """
    from treadle.recipes.widths.shrinking import tuning

    method = Method(budget=budget, multiple=multiple, rounds=rounds, samples=samples, distill=distill, rate=rate)
    method.check()
    with tuning.fine_tuned(model, loss, data, method, keywords | {"valid": valid}, optimizer, score) as (small, _):
        return cast(Model, small)


def shrunk(
    run: "Run | str | os.PathLike[str]", model: Model, checkpoint: str | int = "last", raw: bool = False
) -> Model:
    """The small model of a run of `shrink`, in eval mode. `model` is one like the original, with any weights."""
    from treadle.recipes.widths.shrinking.resizing import from_run

    run = run if isinstance(run, treadle.Run) else treadle.open(run)
    return cast(Model, from_run(run, model, checkpoint, raw))


def train(settings: Shrink) -> "Run":
    from treadle.recipes.widths.shrinking import command

    return command.train(settings)


def classifier(run: "Run", checkpoint: str | int = "last", raw: bool = False) -> "nn.Module":
    """The small network of a run of the command, from uint8 images in NCHW to logits."""
    from treadle.recipes.widths.shrinking import command

    return command.classifier(run, checkpoint, raw)


def scoring(run: "Run", data: str | None = None) -> dict[str, Any]:
    from treadle.recipes.widths.shrinking import command

    return command.scoring(run, data)
