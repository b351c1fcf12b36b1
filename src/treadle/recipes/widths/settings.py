"""The settings of the four `treadle widths` commands."""

import dataclasses
import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Literal

from treadle import UsageError
from treadle.recipes.bounds import MAX_CLASSES, Bounded
from treadle.recipes.finals import Finals
from treadle.recipes.training import Training
from treadle.vision import NAMES

MAX_BLOCKS, MAX_RATIOS, MAX_SAMPLES, MAX_JOBS = 18, 16, 1000, 99
_PAPER = {
    "data": "cifar10",
    "valid_size": 10_000,
    "batch_size": 250,
    "optimizer": "sgd",
    "crop": 4,
    "schedule": "plateau",
    "patience": 150,
    "with_uniform": True,
}
_UNTIL_PATIENCE_ENDS = 100_000


@dataclass(kw_only=True)
class Weights(Training):
    """The data, the network, and how its weights train."""

    NAMES: ClassVar[tuple[str, ...]] = NAMES

    data: str = "digits"
    """digits, fashion-mnist, mnist, cifar10, cifar100, a folder of images per class, or an .npz file."""
    init: Path | None = None
    """Pre-trained weights: a training, a search, or the file that `treadle export` makes of one."""
    best: list[str] | None = field(default_factory=lambda: ["max:valid/accuracy"])
    blocks: int = 3
    """Blocks in each of the three stages. 3 gives ResNet-20, and 1 gives ResNet-8."""
    ratios: list[float] = field(default_factory=lambda: [0.25, 0.5, 0.75, 1.0])
    """The uniform widths, as shares of the full ones."""
    with_uniform: bool = False
    """Train a given path together with the uniform widths, and not alone."""
    random_paths: int = 2
    """Random paths in each step of a supernet, beside the widest and the narrowest."""
    distil: bool = True
    """In a supernet only the widest path sees labels, and the others learn its predictions."""
    calibration: int = 256
    """Training images on which a path with no BatchNorm of its own gets its statistics."""
    optimizer: Literal["adamw", "sgd"] = "adamw"
    """What steps the weights. The gradient is a sum over paths, and AdamW's rate does not depend on their number."""
    rate: float = 0.01
    """The weights' learning rate."""
    momentum: float = 0.9
    """The momentum of SGD, or AdamW's first beta."""
    decay: float | None = None
    """Weight decay. By default 0.05 for AdamW, and 4e-5 for SGD."""
    schedule: Literal["cosine", "plateau", "constant"] = "cosine"
    """With plateau, the rate falls by 5% after three validations with no better loss."""
    crop: int = 0
    """Shift training images by up to this many pixels."""
    flip: bool | Literal["auto"] = "auto"
    """Mirror half the training images. With auto, for Fashion-MNIST and CIFAR."""
    image_size: int | None = None
    """Scale the images to squares with this side."""
    train_size: int | None = None
    """Use at most this many training images, the same ones in every run."""
    valid_size: int | None = None
    """Training images to hold out, if the data has no validation part. By default a tenth, up to 2,000."""
    page_every: int = field(default=10, compare=False)
    """Epochs of weight training between pages that list every batch."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.at_least(1, "calibration", "image_size", "train_size", "valid_size", "page_every")
        self.at_least(0, "rate", "decay", "crop")
        self.below(math.inf, "rate", "decay", "crop")
        self.within(0, 0.999, "momentum")
        self.within(1, MAX_BLOCKS, "blocks")
        self.within(0, MAX_RATIOS, "random_paths")
        if not (1 <= len(self.ratios) <= MAX_RATIOS and all(0 < ratio <= 1 for ratio in self.ratios)):
            raise UsageError(f"--ratios must be 1 to {MAX_RATIOS} numbers above 0 and at most 1, not {self.ratios}")
        if len({max(1, math.floor(64 * ratio)) for ratio in self.ratios}) < len(self.ratios):
            raise UsageError(f"two of --ratios {self.ratios} give the same network")


@dataclass(kw_only=True)
class Train(Weights):
    TEST_WEIGHTS: ClassVar = "best"
    PRESETS: ClassVar[dict[str, dict[str, Any]]] = {"paper": _PAPER | {"epochs": _UNTIL_PATIENCE_ENDS}}

    epochs: int | None = None
    """How many epochs to train. By default 4, or more on small data, to make 400 steps."""
    path: list[str] = field(default_factory=list)
    """Paths to train: widths such as 16,12,..., a ratio such as 0.5, or a search's run. By default all of --ratios."""
    method: Literal["listed", "sampled", "supernet"] = "listed"
    """The listed paths; those and a new random one each epoch; or a supernet, by the sandwich rule."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if len(self.path) > MAX_RATIOS or sum(word.isdigit() for word in self.path) > 1:
            raise UsageError(
                f"--path takes up to {MAX_RATIOS} paths, each with commas and no spaces between its widths"
            )
        if self.method != "listed" and self.compile is True:
            raise UsageError(f"the paths of --method {self.method} keep changing, so it cannot be compiled")


@dataclass(kw_only=True)
class Search(Weights, Finals):
    PRESETS: ClassVar[dict[str, dict[str, Any]]] = {
        "paper": _PAPER
        | {
            "method": "replicas",
            "epochs": 1000,
            "shared_epochs": 100,
            "replica_epochs": 100,
            "job_epochs": _UNTIL_PATIENCE_ENDS,
            "alpha_optimizer": "sgd",
            "alpha_rate": 0.5,
            "search_batch": 250,
            "draw": "epoch",
            "finalists": 1,
        }
    }

    epochs: int | None = 10
    """Epochs of the search."""
    workers: int = 0
    """Processes that train replicas, with one thread each. By default one for each sample, or for each core."""
    method: Literal["supernet", "replicas"] = "supernet"
    """Score a path in one supernet, or by training a copy of the shared weights on it."""
    distribution: Literal["binomial", "block-binomial", "categorical", "multinomial"] = "binomial"
    """Any width for each layer; any for each stage; one of --ratios for each layer; or ratios that rise with depth."""
    budget: float | None = None
    """The most MACs, as a share of the full network's. By default 0.25 for the supernet, and none for replicas."""
    loss: Literal["auto", "fitted", "budget", "uniform", "square"] = "auto"
    """Scale each path to the budget; penalise MACs over it; compare with uniform widths; or penalise squared MACs."""
    penalty: float = 0.5
    """The weight of the penalty in the budget and square losses."""
    baseline_ratio: float | None = None
    """The uniform network that the FLOPs ratio is measured against. By default the first of --ratios."""
    samples: int = 5
    """Paths drawn at a time."""
    draw: Literal["step", "epoch"] = "step"
    """Draw new paths for each step of the logits; or once an epoch, and score those on each step's images."""
    estimator: Literal["leave-one-out", "plain", "enumerate"] = "leave-one-out"
    """Subtract the other samples' mean loss; subtract nothing; or, if categorical, try each ratio in each layer."""
    alpha_optimizer: Literal["adam", "sgd"] = "adam"
    """What steps the logits."""
    alpha_rate: float = 0.03
    """The logits' first learning rate."""
    alpha_momentum: float | None = None
    """The logits' momentum, by default 0.9; or Adam's first beta, by default 0.8."""
    alpha_decay: float | None = None
    """L2 decay of the logits. By default 4e-5 for SGD, and none for Adam."""
    alpha_patience: int = 2
    """Epochs with no better mean loss that are let pass. After one more, the logits' rate falls by 5%."""
    search_batch: int | None = None
    """Held-out images for each step. By default 128 for the supernet, and all for replicas."""
    parts: int = 1
    """Shuffle the held-out images into this many parts, and use one in each epoch."""
    shared_epochs: int | None = None
    """Epochs to train the shared weights, unless --init gives them. By default as `widths train`; 0 for none."""
    replica_epochs: float = 1.0
    """Epochs to train each replica."""
    devices: list[str] = field(default_factory=list, compare=False)
    """Devices that the replicas are spread over. By default --device."""
    jobs: int = 5
    """Jobs written in each epoch: the mode path, then sampled ones."""
    job_epochs: int | None = None
    """Epochs to train each job. By default as `widths train`."""
    warm_jobs: bool = False
    """Start the jobs from the shared weights, and not from scratch."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.at_least(1, "search_batch", "parts", "job_epochs")
        self.at_least(0, "penalty", "alpha_rate", "alpha_decay", "alpha_patience", "shared_epochs", "replica_epochs")
        self.below(math.inf, "penalty", "alpha_rate", "alpha_decay", "shared_epochs", "replica_epochs")
        self.within(0, 0.999, "alpha_momentum")
        self.within(1 + (self.estimator == "leave-one-out"), MAX_SAMPLES, "samples")
        self.within(0, MAX_JOBS, "jobs")
        for name in ("budget", "baseline_ratio"):
            if (share := getattr(self, name)) is not None and not 0 < share <= 1:
                raise UsageError(f"--{name.replace('_', '-')} is a share, above 0 and at most 1, not {share}")
        if self.estimator == "enumerate" and self.distribution != "categorical":
            raise UsageError("--estimator enumerate needs --distribution categorical")
        if self.objective == "uniform" and len(self.ratios) < 2:
            raise UsageError("the loss against uniform widths needs at least two --ratios")
        if self.method == "replicas" and not self.replica_epochs:
            raise UsageError("--replica-epochs must be above 0")
        if self.shared_epochs == 0 and not self.init and (self.warm_jobs or self.method == "supernet"):
            raise UsageError("with --shared-epochs 0 the weights are random: the supernet and --warm-jobs need --init")
        if self.ranks > 1:
            raise UsageError("a search has one rank. Train its supernet with `widths train --ranks`, and give --init")

    @property
    def objective(self) -> str:
        if self.loss != "auto":
            return self.loss
        return "uniform" if self.method == "replicas" and self.budget is None else "fitted"

    @property
    def share(self) -> float | None:
        """The budget, if there is one."""
        return self.budget or (0.25 if self.objective in ("fitted", "budget") else None)

    def training(self, **changes: Any) -> Train:
        """The settings of a weight training that this search starts."""
        own = ("run", "restart", "fork", "dry_run", "epochs", "steps", "init", "workers", "log", "save")
        shared = {each.name: getattr(self, each.name) for each in dataclasses.fields(Weights) if each.name not in own}
        return Train(**shared | changes)


@dataclass(kw_only=True)
class Export:
    run: Path = field(metadata={"positional": True})
    """A run of `widths search` or `widths train`."""
    path: str | None = None
    """Widths, a ratio or a search's run. By default the path that the run found or was given."""
    out: Path | None = None
    """Writes OUT.safetensors and OUT.pt2, and ONNX too if OUT ends in .onnx. By default the run's name."""
    checkpoint: Literal["last", "best"] | int = "best"
    """Which weights of a training to take: last, best or a step."""
    force: bool = False
    """Replace the files if they exist."""


@dataclass(kw_only=True)
class Show(Bounded):
    path: str
    """Widths such as 16,12,..., a ratio such as 0.5, or a run. A search's run also shows its jobs' results."""
    input: str | None = None
    """An image's channels, height and width. By default 3x32x32, or the run's."""
    classes: int | None = None
    """How many classes. By default 10, or the run's."""
    blocks: int | None = None
    """Blocks in each stage. By default as many as the path has, or 3."""
    layers: bool = False
    """Also list each convolution."""

    def __post_init__(self) -> None:
        self.within(1, MAX_CLASSES, "classes")
        self.within(1, MAX_BLOCKS, "blocks")
