"""What a run shows people: a glimpse of a batch, and the predictions on the validation samples."""

import csv
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

import treadle
from treadle.recipes.driving.batches import Batch, Frames
from treadle.recipes.driving.episodes import COMMANDS, CONTROLS
from treadle.recipes.driving.losses import scores
from treadle.recipes.driving.network import Driver, Outputs, trained
from treadle.recipes.driving.pictures import CLASSES
from treadle.recipes.driving.samples import Samples
from treadle.recipes.driving.settings import Driving

SHOWN = 4


@torch.no_grad()
def glimpse(model: Driver, batch: Batch) -> dict[str, Any]:
    """The first pictures as the network gets them, and what it makes of the first in eval mode."""
    first = {name: field[:1] for name, field in batch.items()}
    predicted, target = model.eval()(first).controls(first["branch"])[0], first["controls"][0]
    model.train()
    pictures = batch["picture"][:SHOWN].flatten(0, 1).cpu()
    return {
        "pictures": treadle.Image(pictures.flip(-1) if pictures.ndim == 3 else pictures * (255 // (CLASSES - 1))),
        "sample": f"{COMMANDS[int(first['branch'])]} at speed {float(first['speed']):.3f}: predicted "
        f"{_words(predicted)}; target {_words(target)}; error {_words((predicted - target).abs())}",
    }


def _words(controls: Tensor) -> str:
    return " ".join(f"{value:.3f}" for value in controls.tolist())


class Predictions:
    """Scores validation batches and keeps what was predicted, so that writing it takes no second pass."""

    def __init__(self, settings: Driving, samples: Samples) -> None:
        self._settings, self._samples, self._latest = settings, samples, torch.zeros(0)

    def __call__(self, model: Driver, batch: Batch) -> dict[str, Any]:
        outputs = model(batch)
        kept = treadle.Collect(_beside_targets(outputs, batch), then=self._keep)
        return scores(outputs, batch, self._settings) | {"predictions": kept}

    def _keep(self, controls: Tensor) -> dict[str, Any]:
        self._latest = controls
        return {}  # no score

    def write(self, folder: Path, step: int) -> None:
        (folder / "predictions").mkdir(parents=True, exist_ok=True)
        _write(folder / "predictions" / f"step-{step:09d}.csv", self._samples, self._latest)


@dataclass
class KeepPredictions:
    """A hook. Without a `folder`, as on all ranks but the first, it writes nothing."""

    predictions: Predictions
    folder: Path | None = None

    def after_validation(self, step: "treadle.Step", scores: dict[str, Any]) -> None:
        if self.folder:
            self.predictions.write(self.folder, step.number)


@torch.no_grad()
def write_predictions(folder: Path, run: "treadle.Run", checkpoint: str | int, frames: Frames, device: Any) -> None:
    model = trained(run, checkpoint).to(device)
    controls = torch.cat([_beside_targets(model(batch), batch) for batch in frames.in_order(device)])
    _write(folder / "predictions.csv", frames.samples, controls.cpu())


def _beside_targets(outputs: Outputs, batch: Batch) -> Tensor:
    return torch.cat([outputs.controls(batch["branch"]), batch["controls"]], 1)


def _write(path: Path, samples: Samples, controls: Tensor) -> None:
    """With --valid-batches, `controls` has rows for the first samples only."""
    with treadle.whole_file(path, "w", newline="", encoding="utf-8", errors="backslashreplace") as file:
        writer = csv.writer(file)
        writer.writerow(["episode", "frame", "angle", "command", *CONTROLS, *(f"true_{name}" for name in CONTROLS)])
        for numbers, row in zip(controls.numpy(), samples.table, strict=False):
            episode = samples.episodes[row["episode"]]  # an absolute path, so it never reads as a formula
            writer.writerow([episode, row["frame"], row["angle"], COMMANDS[row["branch"]], *numbers.astype(np.str_)])
