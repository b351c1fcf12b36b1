"""`treadle driving train`."""

import dataclasses
import math
from collections.abc import Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

import treadle
from treadle.recipes.driving.batches import SCORING_BATCH, Batch, Frames
from treadle.recipes.driving.jitter import jittered
from treadle.recipes.driving.losses import losses
from treadle.recipes.driving.network import Driver, settings_of
from treadle.recipes.driving.outputs import KeepPredictions, Predictions, glimpse, write_predictions
from treadle.recipes.driving.samples import Samples, training_samples, validation_samples
from treadle.recipes.driving.schedule import Stalling, loss_of
from treadle.recipes.driving.settings import Driving
from treadle.recipes.driving.teacher import Teacher
from treadle.recipes.training import is_run

GLIMPSE_EVERY = 1000


def train(settings: Driving) -> "treadle.Run":
    settings = settings.settled()
    chosen = [training_samples(settings), validation_samples(settings)]
    model = new_model(settings)
    keywords = _keywords(settings, validated=chosen[1] is not None)
    data, valid = _frames(chosen, settings, model)
    assert data
    _ = data.draw  # a split that does not fit the data is refused before a run is made
    optimizer = torch.optim.Adam(model.parameters(), settings.rate)
    moments = cache(partial(_moments, settings))
    if not settings.continued():
        moments()  # so that a refusal leaves no run behind
    if keeper := KeepPredictions(Predictions(settings, valid.samples)) if valid else None:
        keywords |= {"valid": valid, "score": partial(keeper.predictions, model), "hooks": [keeper]}

    def loss(batch: Batch) -> dict[str, Tensor]:
        return losses(model(batch), batch, settings)

    def jittered_loss(batch: Batch) -> dict[str, Tensor]:
        return loss(batch | {"picture": jittered(batch["picture"], settings.jitter or 0)})

    state: dict[str, Any] = {"model": model, "optimizer": optimizer, "lowest": torch.tensor([math.inf, 0])}
    with treadle.Loop(data, state=state, **keywords) as loop:
        if keeper and loop.rank == 0:
            keeper.folder = loop.outputs
        held = f"{len(valid.samples):,} to validate on" if valid else "none to validate on, as there is one episode"
        folders = " and ".join([str(settings.data), *settings.more_data])
        loop.say(f"Data: {len(data.samples):,} samples to train on, from {folders}, and {held}.")
        for step in loop:
            if step.number == 1:  # only now, since `init` empties the optimizer
                _preload(optimizer, moments())
                moments.cache_clear()
            step.log(step.update(optimizer, jittered_loss if settings.jitter and settings.sensor == "rgb" else loss))
            state["lowest"] = _lowest(state["lowest"], step)
            if step.number == 1 or step.number % GLIMPSE_EVERY == 0:
                step.log(glimpse(model, step.batch[0] if settings.accumulate > 1 else step.batch))
                images = (loop.run.info.get("speed") or math.nan) * settings.batch_size * settings.accumulate
                loop.record({"time/images_per_second": images})
        if valid and loop.outputs:
            write_predictions(loop.outputs, loop.run, "best", valid, loop.device)
    return loop.run


def new_model(settings: Driving) -> Driver:
    torch.manual_seed(settings.seed)
    model = Driver(settings)
    if settings.pretrained and not settings.init:
        model.load_pretrained(settings.pretrained)
    return model


def _keywords(settings: Driving, validated: bool) -> dict[str, Any]:
    keywords = settings.keywords("driving train")
    keywords["schedule"] = Stalling(
        settings.rate, settings.decay, settings.decay_after, settings.decay_lag, settings.stale, settings.cosine
    )
    for name, steps in (("save", settings.save_at), ("validate", settings.validate_at)):
        if steps is not None:
            keywords.setdefault(name, treadle.At(*steps))
    if settings.init and settings.init_checkpoint is not None:
        keywords["init"] = treadle.open(settings.init).weights(settings.init_checkpoint)
    if not validated:
        if settings.stale or settings.patience:
            raise treadle.UsageError("--stale and --patience need --valid, or a second episode to hold out")
        keywords.pop("best", None)
    return keywords


def _moments(settings: Driving) -> dict[int, dict[str, Tensor]]:
    """The optimizer's state to start from, by each parameter's place."""
    if not (settings.init and settings.init_optimizer):
        return {}
    if not is_run(settings.init):
        raise treadle.UsageError(
            f"--init-optimizer needs a run, which {settings.init} is not: give --init RUN --init-checkpoint STEP"
        )
    which = "last" if settings.init_checkpoint is None else settings.init_checkpoint
    return dict(treadle.open(settings.init).optimizer_state(which)["state"])


def _preload(optimizer: torch.optim.Optimizer, moments: dict[int, dict[str, Tensor]]) -> None:
    parameters = optimizer.param_groups[0]["params"]
    for place, own in moments.items():
        parameter = parameters[place]  # whose device and layout may differ from the saved one's
        optimizer.state[parameter] = {
            name: value if name == "step" else torch.empty_like(parameter).copy_(value) for name, value in own.items()
        }


def _frames(chosen: Sequence[Samples | None], settings: Driving, model: Driver) -> list[Frames | None]:
    teacher = Teacher(settings.teacher, settings.device) if settings.teacher and settings.taught else None
    if teacher and teacher.model.sizes != model.sizes:
        raise treadle.UsageError(
            f"the perception, speed and intention embeddings have {teacher.model.sizes} features in "
            f"{settings.teacher}, and {model.sizes} in this mimic"
        )
    if teacher and settings.matches_maps and teacher.model.map_shapes != model.map_shapes:
        raise treadle.UsageError(
            f"the feature maps are {teacher.model.map_shapes} in {settings.teacher}, and {model.map_shapes} in this "
            "mimic: give both the same --trunk, --conv and --rows, or give --map-weight 0"
        )
    return [
        Frames(each, settings, teacher.embeddings(each, settings.matches_maps) if teacher else None) if each else None
        for each in chosen
    ]


def _lowest(before: Tensor, step: "treadle.Step") -> Tensor:
    """The lowest loss so far and its step, kept on the device."""
    loss = loss_of(step).float()
    lowest = torch.where(loss < before[0], torch.stack([loss, torch.full_like(loss, step.number)]), before.to(loss))
    step.log({"lowest_loss": treadle.Last(lowest[0]), "lowest_loss_step": treadle.Last(lowest[1])})
    return lowest


def scoring(run: "treadle.Run", data: str | None = None) -> dict[str, Any]:
    settings = dataclasses.replace(settings_of(run), device=None)
    if data is not None:
        settings = dataclasses.replace(settings, valid=data)
    if settings.valid:  # the training folders need not be on this machine
        settings = dataclasses.replace(settings, data=settings.valid, more_data=[])
    settings, model = settings.settled(), Driver(settings)
    (frames,) = _frames([validation_samples(settings)], settings, model)
    if frames is None:
        raise treadle.UsageError(f"{run.path} has no validation episodes of its own; give --data")
    loss = Predictions(settings, frames.samples)
    keywords = {"model": model, "loss": loss, "data": frames, "batch_size": SCORING_BATCH}
    return keywords | settings.scoring_keywords()
