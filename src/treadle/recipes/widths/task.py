"""The images of a training or a search, and the networks for them."""

import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

import treadle
from treadle import UsageError, vision
from treadle.recipes.widths.network import Slimmable, listed_in
from treadle.recipes.widths.settings import Weights
from treadle.recipes.widths.space import Space, Widths

Batch = tuple[Tensor, Tensor]
EPOCHS, LEAST_STEPS = 4, 400
LEAST_SIDE = 5
"""Below this the network ends on one pixel, and a batch of one image has no variance."""
SCORING_BATCH = 128


class Task:
    def __init__(self, settings: Weights) -> None:
        images = vision.load_images(settings.data, settings.image_size, settings.valid_size)
        side = min(images.shape[1:])
        if side < LEAST_SIDE:
            raise UsageError(f"a side of {side} pixels is too short; give --image-size {LEAST_SIDE} or more")
        if settings.crop >= side:
            raise UsageError(f"--crop must be below the images' shorter side, {side}")
        calibration = images.shuffled(settings.calibration)[0][: settings.train_size]
        count = math.ceil(len(calibration) / SCORING_BATCH)
        self.calibration = list(calibration[: len(calibration) // count * count].chunk(count))
        images = images.limited(settings.train_size)
        self.settings, self.images = settings, images
        self.space = Space(images.shape, len(images.classes), settings.blocks)
        self.uniform = {f"{ratio:g}": self.space.uniform(ratio) for ratio in settings.ratios}
        self.steps_per_epoch = settings.steps_per_epoch(len(images.train[1]))
        self.default_epochs = max(EPOCHS, math.ceil(LEAST_STEPS / self.steps_per_epoch))
        self.config = {"classes": images.classes, "shape": list(images.shape)}
        self.scoring = {"batch_size": SCORING_BATCH, **settings.scoring_keywords()}
        """Keywords for `evaluate`, `predict` and `follow`."""

    def beside_uniform(self, paths: dict[str, Widths]) -> dict[str, Widths]:
        return paths | {name: path for name, path in self.uniform.items() if path not in paths.values()}

    def augmented(self, batch: Any) -> Any:
        if isinstance(batch, treadle.Batches):
            return treadle.Batches(map(self.augmented, batch))
        x = vision.crop(batch[0], self.settings.crop)
        flips = self.images.mirrored if self.settings.flip == "auto" else self.settings.flip
        return vision.flip(x) if flips else x, batch[1]

    def network(self, listed: Iterable[Widths] = ()) -> Slimmable:
        network = Slimmable(self.space, listed)
        network.mean, network.std = torch.tensor(self.images.mean), torch.tensor(self.images.std)
        network.calibration = self.calibration
        return network

    def pretrained(self, source: Path) -> Slimmable:
        """The network in a training, a search, or a file of their weights."""
        try:
            weights = _weights_of(treadle.open(source)) if source.is_dir() else safetensors.torch.load_file(source)
        except (FileNotFoundError, safetensors.SafetensorError) as error:
            reason = "it is no run, and no safetensors file" if source.exists() else "there is no such file"
            raise UsageError(f"cannot read weights from {source}: {reason}") from error
        try:
            network = self.network(map(self.space.check, listed_in(weights)))
            network.load_state_dict(weights)
        except (RuntimeError, ValueError) as error:
            raise UsageError(
                f"the weights in {source} are not those of a slimmable network with --blocks {self.space.blocks}, "
                f"{self.space.shape[0]} input channels and {self.space.classes} classes"
            ) from error
        return network


def _weights_of(run: "treadle.Run") -> dict[str, Tensor]:
    return run.weights("best" if run.best else "last")  # a search has no best: its weights never change
