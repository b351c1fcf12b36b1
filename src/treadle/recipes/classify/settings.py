"""The settings of `treadle classify` and `treadle predict`, and the defaults that depend on the data."""

import dataclasses
import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar, Literal, Self

import treadle
from treadle import vision
from treadle.recipes.bounds import Bounded
from treadle.recipes.training import Training

EPOCHS = 3
LEAST_STEPS = 200
LEAST_SIDE = 5
"""Below this, ResNet-20 ends on one pixel, and a batch of one image has no variance to normalise by."""


@dataclass(kw_only=True)
class Classify(Training):
    NAMES: ClassVar = vision.NAMES

    data: str = "digits"
    """digits, fashion-mnist, mnist, cifar10, cifar100, a folder of images per class, or an .npz file."""
    epochs: int | None = None
    """How many epochs to train. By default 3, or more on small data, to make 200 steps."""
    batch_size: int = 256
    best: list[str] | None = field(default_factory=lambda: ["max:valid/accuracy"])
    model: Literal["fast", "resnet20"] = "fast"
    """The fast net trains with Muon, and ResNet-20 with one cycle of SGD."""
    width: int = 32
    """Channels in the fast net's first stage."""
    rate: float | None = None
    """The peak learning rate. By default the model's own."""
    smoothing: float = 0.1
    """Label smoothing."""
    flip: bool | Literal["auto"] = "auto"
    """Train on mirror images too, and score each image with its mirror. With auto, for Fashion-MNIST and CIFAR."""
    crop: int = 0
    """Shift training images by up to this many pixels."""
    cutout: int = 0
    """Blank a random square with this side in each training image."""
    image_size: int | None = None
    """Scale the images to squares with this side."""
    valid_size: int | None = None
    """Training images to hold out for validation, if the data has none. By default a tenth, up to 2,000."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.at_least(1, "width", "image_size", "valid_size")
        self.at_least(0, "rate", "smoothing", "crop", "cutout")
        self.below(1, "smoothing")
        if self.epochs and self.steps:
            raise treadle.UsageError("give --epochs or --steps, not both")

    def load(self) -> "vision.Images":
        return vision.load_images(self.data, self.image_size, self.valid_size)

    def fitted_to(self, images: "vision.Images") -> Self:
        """With nothing left to the data, so that the saved settings say what ran."""
        side = min(images.shape[1:])
        if side < LEAST_SIDE:
            raise treadle.UsageError(f"a side of {side} pixels is too short; give --image-size {LEAST_SIDE} or more")
        if max(self.crop, self.cutout) >= side:
            raise treadle.UsageError(f"--crop and --cutout must be below the images' shorter side, {side}")
        epochs = self.epochs or max(EPOCHS, math.ceil(LEAST_STEPS / self.steps_per_epoch(len(images.train[0]))))
        flip = images.mirrored if self.flip == "auto" else self.flip
        return dataclasses.replace(self, epochs=None if self.steps else epochs, flip=flip)


@dataclass(kw_only=True)
class Predict(Bounded):
    run: Path = field(metadata={"positional": True})
    """A run of `treadle classify` or `treadle cells`."""
    files: list[Path] = field(metadata={"positional": True})
    """Image files, or folders of them."""
    top: int = 1
    """How many classes to give for each image."""
    checkpoint: Literal["last", "best"] | int = "last"
    """Which weights to use: last, best or a step."""
    device: str | None = None
    """Such as cpu or cuda:1. By default the best present."""
    json: bool = False
    """Print a JSON object for each image."""

    def __post_init__(self) -> None:
        self.at_least(1, "top")
