"""What training minimises, and what validation reports."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

import treadle
from treadle.recipes.driving.batches import Batch
from treadle.recipes.driving.episodes import COMMANDS, CONTROLS
from treadle.recipes.driving.network import Outputs
from treadle.recipes.driving.settings import Driving
from treadle.vision.constants import constant

EMBEDDINGS = ("perception", "speed", "intention")


def losses(outputs: Outputs, batch: Batch, settings: Driving) -> dict[str, Tensor]:
    error = torch.abs if settings.loss == "L1" else torch.square
    branch, new = batch["branch"], partial(constant, device=batch["controls"].device, dtype=batch["controls"].dtype)
    weighted = (error(outputs.controls(branch) - batch["controls"]) * new(settings.control_weights)).sum(1)
    speed = error(outputs.speed - batch["speed"])
    control = (new(settings.branch_weights)[branch] * weighted + settings.branch_weights[-1] * speed).mean()
    if not settings.taught:
        return {"loss": control}
    gaps, map_gaps = _gaps(outputs, batch, settings)
    terms = [weight * gap.square().sum(1).mean() for weight, gap in zip(settings.embedding_weights, gaps, strict=True)]
    terms += [settings.map_weight * gap.square().mean() for gap in map_gaps]
    mimic = settings.mimic_weight * torch.stack(terms).sum()
    return {"loss": control + mimic, "control": control, "mimic": mimic}


def scores(outputs: Outputs, batch: Batch, settings: Driving) -> dict[str, Any]:
    """`loss` totals the absolute errors of controls and embeddings, and `mse` their squares."""
    error = outputs.controls(batch["branch"]) - batch["controls"]
    steer = CONTROLS.index("steer")
    by_command = {
        "control_mae": error.abs().mean(1),
        "control_mse": error.square().mean(1),
        "steer_mae": error[:, steer].abs(),
        "always_straight_mae": batch["controls"][:, steer].abs(),
    }
    values: dict[str, Any] = {}
    gaps, map_gaps = _gaps(outputs, batch, settings) if settings.taught else ([], [])
    if map_gaps:
        values["map_mse"] = sum(gap.square().mean() for gap in map_gaps)
    for total, kind, size in (("loss", "mae", torch.abs), ("mse", "mse", torch.square)):
        values[total] = values[f"control_{kind}"] = size(error).mean()
        if settings.taught:
            named = zip(EMBEDDINGS, settings.embedding_weights, gaps, strict=True)
            parts = {f"mimic_{kind}/{name}": size(gap).sum(1) / 3 for name, weight, gap in named if weight}
            mimic = settings.mimic_weight * sum(parts.values(), error.new_zeros(len(error)))
            by_command[f"mimic_{kind}"] = mimic
            values |= {total: values[total] + mimic.mean(), f"mimic_{kind}": mimic.mean(), **parts}
    for branch, command in enumerate(COMMANDS):
        chosen = batch["branch"] == branch
        for name, errors in by_command.items():
            values[f"{name}/{command}"] = treadle.Mean((errors * chosen).sum(), chosen.sum())
    return values


def _gaps(outputs: Outputs, batch: Batch, settings: Driving) -> tuple[list[Tensor], list[Tensor]]:
    """How far the embeddings are from the teacher's, and the maps, if they are matched."""
    owns = [*outputs.embeddings, *(outputs.flat_maps() if settings.matches_maps else ())]
    targets = batch["embeddings"].split([each.shape[1] for each in owns], 1)
    gaps = [own - target for own, target in zip(owns, targets, strict=True)]
    return gaps[: len(EMBEDDINGS)], gaps[len(EMBEDDINGS) :]
