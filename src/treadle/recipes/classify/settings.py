"""The settings of `treadle classify` and `treadle predict`, and the defaults that depend on the data."""

import dataclasses
import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

import treadle
from treadle import vision
from treadle.recipes.bounds import Bounded
from treadle.recipes.training import Training, saved

BACKBONE = "facebook/dinov2-small"
DEFAULTS: dict[str, dict[str, Any]] = {
    "fast": {"epochs": 3, "batch_size": 256, "width": 32, "crop": 0},
    "photo": {"epochs": 20, "batch_size": 256, "width": 48, "crop": 2},
    "resnet20": {"epochs": 3, "batch_size": 256, "width": 32, "crop": 0},
    "pretrained": {"epochs": 3, "batch_size": 32, "crop": 0},
}
LEAST_STEPS = {"fast": 200, "photo": 200, "resnet20": 200, "pretrained": 50}
LEAST_PHOTO_SIDE = 32
LEAST_SIDE = 5
"""Below this, ResNet-20 ends on one pixel, and a batch of one image has no variance to normalise by."""


@dataclass(kw_only=True)
class Classify(Training):
    NAMES: ClassVar = vision.NAMES
    PATHS: ClassVar = ("data", "pretrained")

    data: str = "digits"
    """digits, fashion-mnist, mnist, cifar10, cifar100, a folder of images per class, or an .npz file."""
    epochs: int | None = None
    """How many epochs to train. By default the model's own, or more on small data."""
    batch_size: int | None = None  # type: ignore[assignment]
    """Samples in a batch, over all ranks together. By default 256, or 32 with --pretrained."""
    best: list[str] | None = field(default_factory=lambda: ["max:valid/accuracy"])
    pretrained: str | None = field(default=None, metadata={"const": BACKBONE})
    """Start from an image model on Hugging Face or in a folder. Without a name, facebook/dinov2-small."""
    fine_tune: bool | Literal["auto"] = field(default="auto", compare=False)
    """With --pretrained, train the backbone after the head. With auto, if --epochs or --steps is given, or if
    there are enough images and the head leaves enough errors."""
    model: Literal["auto", "fast", "photo", "resnet20"] = "auto"
    """The network to train from scratch. With auto, photo for images of 32 pixels a side or more, and else fast."""
    width: int | None = None
    """Channels in the first stage of fast or photo. By default the model's own."""
    rate: float | None = None
    """The peak learning rate. By default the model's own."""
    smoothing: float = 0.1
    """Label smoothing."""
    flip: bool | Literal["auto"] = "auto"
    """Train on mirror images too, and score each image with its mirror. With auto, from scratch only, and only if
    images are known or seen to keep their class in a mirror."""
    crop: int | None = None
    """Shift training images by up to this many pixels. By default the model's own."""
    cutout: int = 0
    """Blank a random square with this side in each training image."""
    image_size: int | None = None
    """Scale the images to squares with this side."""
    valid_size: int | None = None
    """Training images to hold out for validation, if the data has none. By default a tenth, up to 2,000."""
    hold_out_test: bool | Literal["auto"] = field(default="auto", compare=False)
    """Hold out a fifth of the training images to test on, if the data has no test part. With auto, unless it is
    small and has a validation part."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.at_least(1, "width", "image_size", "valid_size")
        self.at_least(0, "rate", "smoothing", "crop", "cutout")
        self.below(1, "smoothing")
        if self.epochs and self.steps:
            raise treadle.UsageError("give --epochs or --steps, not both")
        if self.pretrained == "":
            raise treadle.UsageError("the name after --pretrained is empty")
        if self.pretrained and (self.model != "auto" or self.width):
            raise treadle.UsageError("--model and --width are for training from scratch, not for --pretrained")
        if self.fine_tune is True and not self.pretrained:
            raise treadle.UsageError("--fine-tune needs --pretrained")
        if self.pretrained and not self.fine_tune and (self.epochs or (self.steps or 1) > 1):
            raise treadle.UsageError("a head alone is fitted in one step: --epochs and --steps need --fine-tune")

    @classmethod
    def of(cls, run: "treadle.Run") -> Self:
        return super().of(run).as_chosen_in(run)

    def as_chosen_in(self, run: "treadle.Run") -> Self:
        """A run keeps what was chosen for it, whatever the evidence on this machine or the rules of this release."""
        earlier: dict[str, Any] = {"hold_out_test": True} | saved(run)[1]
        names = ["hold_out_test", "flip"]
        if self.pretrained and not (self.epochs or self.steps):
            names.append("fine_tune")
        if not self.pretrained and earlier.get("model") != "resnet20":  # which auto never stands for
            names.append("model")
        chosen = {name: earlier[name] for name in names if getattr(self, name) == "auto" and name in earlier}
        return dataclasses.replace(self, **chosen)

    def load(self) -> "vision.Images":
        """The data of a run from scratch."""
        return vision.load_images(self.data, self.image_size, self.valid_size, self.hold_out_test)

    def open(self, shape: tuple[int, int, int]) -> "vision.ImageDatasets":
        """The data of a run on a pretrained backbone."""
        return vision.open_images(self.data, shape, self.valid_size, self.hold_out_test)

    def fitted_to(self, shape: tuple[int, int, int], train: int, test: int) -> Self:
        """With the model's defaults for so many images, so that the saved settings say what ran."""
        side = min(shape[1:])
        if side < LEAST_SIDE:
            raise treadle.UsageError(f"a side of {side} pixels is too short; give --image-size {LEAST_SIDE} or more")
        if max(self.crop or 0, self.cutout) >= side:
            raise treadle.UsageError(f"--crop and --cutout must be below the images' shorter side, {side}")
        model = self.model
        if model == "auto" and not self.pretrained:
            model = "photo" if side >= LEAST_PHOTO_SIDE else "fast"
        kind = "pretrained" if self.pretrained else model
        unset = {name: value for name, value in DEFAULTS[kind].items() if getattr(self, name) is None}
        epochs = unset.pop("epochs", None)
        fitted = dataclasses.replace(self, **unset, model=model, hold_out_test=test > 0)
        if self.pretrained and not self.fine_tune:
            fitted.steps = 1
        elif epochs and not self.steps:
            fitted.epochs = max(epochs, math.ceil(LEAST_STEPS[kind] / fitted.steps_per_epoch(train)))
        return fitted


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
