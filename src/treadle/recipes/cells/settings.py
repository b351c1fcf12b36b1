"""The settings of the three `treadle cells` commands."""

import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Literal

from treadle import UsageError, vision
from treadle.recipes.bounds import MAX_CLASSES, Bounded
from treadle.recipes.cells.genotype import MAX_NODES
from treadle.recipes.finals import Finals
from treadle.recipes.training import Training

MAX_SIDE = 4096


@dataclass(kw_only=True)
class Shared(Training):
    """What searching and retraining have in common."""

    NAMES: ClassVar[tuple[str, ...]] = vision.NAMES

    data: str = "digits"
    """digits, fashion-mnist, mnist, cifar10, cifar100, a folder of images per class, or an .npz file."""
    epochs: int | None = 10
    clip: float | None = 5.0
    """The largest norm of the weights' gradient."""
    compile: bool | Literal["auto"] = False
    """Whether to compile the update. That can take many minutes, and on a CPU gains little or nothing."""
    best: list[str] | None = field(default_factory=lambda: ["max:valid/accuracy"])
    channels: int = 16
    """The width of the first cells. Each reduction doubles it."""
    layers: int = 5
    """How many cells."""
    rate: float = 0.025
    """The weights' first learning rate. It falls along a cosine, once an epoch."""
    final_rate: float = 0.0
    """The learning rate where that cosine ends."""
    momentum: float = 0.9
    """The momentum of the weights' SGD."""
    decay: float = 3e-4
    """Weight decay."""
    augment: Literal["crop", "affine", "none"] = "crop"
    """Pad and crop; or turn, shift and scale, as pt.darts does for MNIST and Fashion-MNIST."""
    crop: int | None = None
    """The padding before a crop. By default an eighth of the shorter side, so 4 on CIFAR."""
    flip: Literal["auto", "horizontal", "vertical", "none"] = "auto"
    """Mirror half the images. With auto, horizontally for Fashion-MNIST and CIFAR, and otherwise not."""
    cutout: int = 0
    """Blank a random square with this side in each training image."""
    image_size: int | None = None
    """Scale the images to squares with this side, a multiple of 4."""
    train_size: int | None = None
    """Use at most this many training images, the same ones in every run."""
    valid_size: int | None = None
    """Training images to hold out for validation, if the data has none. By default a tenth, up to 2,000."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.at_least(0, "final_rate", "momentum", "decay", "crop", "cutout")
        self.at_least(1, "valid_size")
        self.at_least(2, "train_size")
        self.below(1, "momentum")
        self.below(math.inf, "rate", "decay")
        self.below(MAX_SIDE, "crop", "cutout", "image_size")
        if not self.rate > self.final_rate:
            raise UsageError(f"--rate must be above --final-rate, which is {self.final_rate}, not {self.rate}")
        if self.epochs is None and self.steps is None:
            raise UsageError("--epochs or --steps must be given")

    def load(self) -> "vision.Images":
        return vision.load_images(self.data, self.image_size, self.valid_size)


@dataclass(kw_only=True)
class Search(Shared, Finals):
    PRESETS: ClassVar[dict[str, dict[str, Any]]] = {
        "paper": {"data": "cifar10", "channels": 16, "layers": 8, "epochs": 50, "batch_size": 64, "order": 2}
        | {"finalists": 1}
    }

    channels: int = 8
    final_rate: float = 0.001
    nodes: int = 4
    """Nodes in a cell."""
    order: Literal[1, 2] = 1
    """With 2, the logits' gradient looks one weight step ahead."""
    alpha_rate: float = 3e-4
    """The learning rate of the logits' Adam."""
    alpha_decay: float = 1e-3
    """L2 decay of the logits."""
    warmup: int = 0
    """Epochs in which only the weights train."""
    max_skips: int | None = None
    """The most skip connections that the derived normal cell may have."""
    beta: float = 0.0
    """The weight that the penalty of β-DARTS grows towards, from 0 in the first epoch."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.at_least(0, "alpha_rate", "alpha_decay", "warmup", "max_skips", "beta")
        self.at_least(1, "nodes")
        self.below(MAX_NODES + 1, "nodes")
        self.below(math.inf, "alpha_rate", "alpha_decay", "beta")


@dataclass(kw_only=True)
class Retraining(Shared):
    PRESETS: ClassVar[dict[str, dict[str, Any]]] = {
        "paper": {"data": "cifar10", "channels": 36, "layers": 20, "epochs": 600, "batch_size": 96, "cutout": 16}
    }

    genotype: str = "DARTS_V2"
    """DARTS_V1, DARTS_V2, random:SEED, Genotype(...) text, a file that holds such text, or a search's run."""
    auxiliary: float = 0.4
    """The weight of the auxiliary head's loss. With 0 there is no head."""
    drop_path: float = 0.2
    """The probability of dropping a path grows towards this, from 0 in the first epoch."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.at_least(0, "auxiliary", "drop_path")
        self.below(math.inf, "auxiliary")
        self.below(1, "drop_path")


@dataclass(kw_only=True)
class Show(Bounded):
    genotype: str = field(metadata={"positional": True})
    """DARTS_V1, DARTS_V2, random:SEED, Genotype(...) text, a file that holds such text, or a run."""
    channels: int = 36
    """The width of the first cells."""
    layers: int = 20
    """How many cells."""
    input: str = "3x32x32"
    """An image's channels, height and width."""
    classes: int = 10
    """How many classes."""
    nested: bool = False
    """Print the genotype as pt.darts writes it, with a list for each node."""
    draw: Path | None = None
    """Draw the cells in this HTML file."""

    def __post_init__(self) -> None:
        self.within(1, MAX_CLASSES, "classes")
