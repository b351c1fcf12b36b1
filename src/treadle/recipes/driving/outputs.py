"""What a run shows people: a glimpse of a batch, and the predictions on the validation samples."""

import csv
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

import treadle
from treadle.recipes.driving.batches import Batch, Frames
from treadle.recipes.driving.episodes import COMMANDS, CONTROLS
from treadle.recipes.driving.network import Driver, trained
from treadle.recipes.driving.pictures import CLASSES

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


@torch.no_grad()
def write_predictions(folder: Path, run: "treadle.Run", checkpoint: str | int, frames: Frames, device: Any) -> None:
    model, rows, path = trained(run, checkpoint).to(device), iter(frames.samples.table), folder / "predictions.csv"
    with treadle.whole_file(path, "w", newline="", encoding="utf-8", errors="backslashreplace") as file:
        writer = csv.writer(file)
        writer.writerow(["episode", "frame", "angle", "command", *CONTROLS, *(f"true_{name}" for name in CONTROLS)])
        for batch in frames.in_order(device):
            both = torch.cat([model(batch).controls(batch["branch"]), batch["controls"]], 1).cpu().numpy()
            for numbers, row in zip(both.astype(np.str_), rows, strict=False):
                episode = frames.samples.episodes[row["episode"]]  # an absolute path, so it never reads as a formula
                writer.writerow([episode, row["frame"], row["angle"], COMMANDS[row["branch"]], *numbers])
