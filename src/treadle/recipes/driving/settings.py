"""The settings of `treadle driving train` and `embed`."""

# ruff: noqa: RUF009 (the calls give fields with factories)
import dataclasses
import math
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Literal, Self, cast

from treadle import UsageError
from treadle.recipes.driving.sim.sample import sample_folder
from treadle.recipes.settings import options, plain
from treadle.recipes.training import Training, no_flag

EPOCHS = 5
ROWS = 88
OFF: dict[str, Any] = {"rows": ROWS, "map_weight": 0.0, "withhold": 0.0}
"""What the paper lacks. These values also hold for a run that was stored without the settings."""
Trunk = Literal["conv", "resnet18", "resnet34"]
Split = Literal["command", "brake", "speed", "speed-throttle", "hazards", "hazards-moving", "camera", "noise"]
Augmentation = Literal["soft", "soft_harder", "medium", "medium_harder", "high", "hard_harder"]


def _require(holds: Any, message: str) -> None:
    if not holds:
        raise UsageError(message)


def without(values: dict[str, Any], implied: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if (name, value) not in implied.items()}


def _listed(*values: Any) -> Any:
    return field(default_factory=lambda: list(values))


@dataclass
class Layers:
    neurons: list[int]
    """The width of each linear layer."""
    dropouts: list[float]
    """The dropout after each."""


def _layers(neurons: list[int], dropouts: list[float]) -> Any:
    return field(default_factory=lambda: Layers(list(neurons), list(dropouts)))


@dataclass
class Convolutions:
    channels: list[int] = _listed(32, 32, 64, 64, 128, 128, 256, 256)
    kernels: list[int] = _listed(5, 3, 3, 3, 3, 3, 3, 3)
    strides: list[int] = _listed(2, 1, 2, 1, 2, 1, 1, 1)
    dropouts: list[float] = _listed(*[0.0] * 8)


@dataclass(kw_only=True)
class Driving(Training):
    PATHS: ClassVar = ("data", "valid", "pretrained")
    NAMES: ClassVar = ("imagenet",)

    data: str | None = None
    """A folder of episodes, or its name under $COIL_DATASET_PATH. By default a few drives, and --preset small."""
    more_data: list[str] = _listed()
    """Further folders to train on."""
    valid: str | None = None
    """Episodes to validate on. By default the last tenth of the episodes is held out."""
    epochs: int | None = None
    """How many epochs to train, each of as many draws as there are samples. By default 5."""
    drop_last: bool = no_flag(False)  # every batch is drawn whole
    best: list[str] | None = _listed("min:valid/loss", "min:valid/mse")
    workers: int = 0
    """Threads that fill the cache. With 0, one for each core."""
    model: Literal["baseline", "squeeze", "mimic"] = "baseline"
    """The squeeze teacher sees masks and stop intentions. The others see the camera."""
    teacher: Path | None = None
    """The squeeze run whose embeddings a mimic matches."""
    trunk: Trunk = "conv"
    """The network that reads the picture."""
    intention_trunk: Trunk | Literal["same", "shared"] = "same"
    """A mimic's second trunk. With shared, both embeddings are cut from the first."""
    pretrained: str | None = None
    """Weights for the ResNet trunks: a safetensors file, a Hugging Face name, or imagenet."""
    init_checkpoint: int | None = None
    """The step of --init to start from. By default its last."""
    init_optimizer: bool = field(default=False, compare=False)
    """Also take Adam's moments and counts from the run that --init names. The rate and its schedule start anew."""
    hours: float | None = None
    """Whole episodes of each training folder are taken until they exceed this. By default all."""
    angles: list[int] = _listed(-30, 0, 30)
    """The cameras to use where their files exist: -30 is left, 0 central and 30 right."""
    side_steering: float = 6.0
    """How strongly a side camera's steering is corrected."""
    speed_factor: float = 12.0
    """Speeds in m/s are divided by this."""
    cut: list[int] = _listed(90, 485)
    """The rows kept from an 800x600 frame."""
    rows: int = ROWS
    """How many of a picture's 88 rows are read, from the top. A network with a ResNet reads all."""
    split: Split | None = None
    """Draw a group first, then one of its samples. By default all samples are as likely."""
    thresholds: list[float] = _listed()
    """The bounds between the groups of the splits brake, speed and speed-throttle."""
    shares: list[float] = _listed()
    """Each group's weight in the draw. By default they are equal."""
    augmentation: Augmentation | None = None
    """A preset that grows stronger as training goes on."""
    jitter: float | None = None
    """From 0 to 1: how far each frame's brightness, tint, saturation and contrast vary, from the first step on."""
    loss: Literal["L1", "L2"] = "L1"
    """The error of the controls and the speed: absolute or squared."""
    branch_weights: list[float] = _listed(0.95, 0.95, 0.95, 0.95, 0.05)
    """The weights of follow, left, right, straight and the speed head."""
    control_weights: list[float] = _listed(0.5, 0.45, 0.05)
    """The weights of steer, throttle and brake."""
    mimic_weight: float = 0.067
    """The weight of the mimic loss. With 0, the mimic's net trains without a teacher."""
    embedding_weights: list[float] = _listed(0.43, 0.14, 0.43)
    """The weights of the perception, speed and intention embeddings in the mimic loss."""
    map_weight: float = 0.0
    """The weight of a conv trunk's feature maps in the mimic loss. They show where in the picture to look."""
    withhold: float = 0.0
    """The share of a teacher's samples in which it must find vehicles and pedestrians without their intentions."""
    rate: float = 2e-4
    """Adam's learning rate."""
    decay: float = 0.1
    """The factor on the rate when the training loss has stalled."""
    decay_after: int = 5000
    """Steps without progress that make a stall."""
    decay_lag: int = 1
    """Steps from a stall to the new rate. COiLTRAiNE takes 1000."""
    cosine: bool = False
    """Also warm the rate up, and lower it to 0 by the end. It suits short runs."""
    stale: bool = False
    """Finish when more than three validations show no progress."""
    save_at: list[int] | None = field(default=None, compare=False)
    """Steps at which to save, unless --save is given."""
    validate_at: list[int] | None = field(default=None, compare=False)
    """Steps at which to validate, unless --validate is given."""
    oracle: bool = field(default=False, compare=False)
    """When driving, take the expert's pedals."""
    perception_size: int = 512
    """Features of the perception embedding."""
    intention_size: int = 128
    """Features of a mimic's intention embedding."""
    conv: Convolutions = field(default_factory=Convolutions)
    conv_fc: Layers = _layers([512, 512], [0.5, 0.5])
    speed_fc: Layers = _layers([128, 128], [0.0, 0.0])
    intention_fc: Layers = _layers([128, 128], [0.0, 0.0])
    join: Layers = _layers([512], [0.0])
    join2: Layers = _layers([512], [0.0])
    speed_head: Layers = _layers([256, 256], [0.0, 0.5])
    branches: Layers = _layers([256, 256], [0.0, 0.5])

    def __post_init__(self) -> None:
        super().__post_init__()
        self.at_least(0, "hours", "side_steering", "mimic_weight", "map_weight", "rate", "init_checkpoint")
        self.at_least(1, "perception_size", "intention_size", "decay_after", "decay_lag")
        self.within(0, 1, "jitter", "withhold")
        self.within(1, ROWS, "rows")
        self._check_lists()
        self._check_model()
        _require(0 < self.speed_factor < math.inf, "--speed-factor must be above 0")
        _require(0 < self.decay <= 1, "--decay must be above 0 and at most 1")
        _require(not (self.epochs and self.steps), "give --epochs or --steps, not both")
        _require(self.split or not (self.thresholds or self.shares), "--thresholds and --shares need a --split")
        _require(self.init or self.init_checkpoint is None, "--init-checkpoint needs --init")
        _require(self.init or not self.init_optimizer, "--init-optimizer needs --init")

    def _check_lists(self) -> None:
        counts = {"branch_weights": 5, "control_weights": 3, "embedding_weights": 3, "cut": 2}
        for name in (*counts, "shares", "save_at", "validate_at"):
            values, flag = getattr(self, name) or [], "--" + name.replace("_", "-")
            _require(len(values) == counts.get(name, len(values)), f"{flag} takes {counts.get(name)} numbers")
            _require(all(0 <= value < math.inf for value in values), f"{flag} takes finite numbers from 0")
        _require(self.cut[0] < self.cut[1] <= 600, "--cut takes a first and a last row, up to 600")
        _require(self.angles and set(self.angles) <= {-30, 0, 30}, "--angles takes some of -30, 0 and 30")
        for name, part in vars(self).items():
            if isinstance(part, Layers | Convolutions):
                lists, flag = vars(part), "--" + name.replace("_", "-")
                even = part.dropouts and len({len(each) for each in lists.values()}) == 1
                _require(even, f"{flag}: {' and '.join(lists)} each need one number for each layer")
                sizes = [size for key, each in lists.items() if key != "dropouts" for size in each]
                _require(min(sizes) >= 1, f"{flag}: sizes must be at least 1")
                _require(all(0 <= p < 1 for p in part.dropouts), f"{flag}: dropouts must be from 0 and below 1")

    def _check_model(self) -> None:
        if self.model == "mimic":
            _require(self.teacher or not self.mimic_weight, "a mimic needs --teacher RUN, or else --mimic-weight 0")
        else:
            _require(not self.teacher, "--teacher is for --model mimic")
        if self.model == "squeeze":
            _require(not self.pretrained, "a squeeze net reads masks, which --pretrained weights do not fit")
            _require(not self.augmentation, "a squeeze net reads masks, and --augmentation is for camera frames")

    @property
    def taught(self) -> bool:
        return bool(self.teacher and self.mimic_weight)

    @property
    def matches_maps(self) -> bool:
        return self.taught and bool(self.map_weight) and self.trunk == "conv"

    @property
    def sensor(self) -> str:
        return "mask" if self.model == "squeeze" else "rgb"

    def keywords(self, recipe: str) -> dict[str, Any]:
        keywords = super().keywords(recipe)
        return keywords | {"config": without(keywords["config"], OFF)}

    def settled(self) -> Self:
        """With a limit, and with folders in place of names, so that the saved settings say what ran."""
        return dataclasses.replace(
            self,
            epochs=None if self.steps else self.epochs or EPOCHS,
            data=_folder(str(sample_folder()) if self.data is None else self.data),
            more_data=[_folder(name) for name in self.more_data],
            valid=self.valid and _folder(self.valid),
        )

    @classmethod
    def without_data(cls) -> dict[str, Any]:
        return cls.PRESETS["small"] | {"steps": 300}

    @classmethod
    def translate(cls, tree: dict[str, Any], path: Path) -> dict[str, Any]:
        """Typed values from a COiLTRAiNE config."""
        from treadle.recipes.driving.coiltraine import translate

        return translate(tree, path, options(cast(type, cls)))


@dataclass(kw_only=True)
class Small(Driving):
    """Networks that learn to drive in the simulator within minutes."""

    steps: int | None = 3000
    batch_size: int = 32
    compile: bool | Literal["auto"] = False
    jitter: float | None = 0.5
    control_weights: list[float] = _listed(0.6, 0.2, 0.2)
    mimic_weight: float = 1.0
    rate: float = 3e-3
    cosine: bool = True
    perception_size: int = 64
    intention_size: int = 32
    conv: Convolutions = field(
        default_factory=lambda: Convolutions([16, 32, 48, 64], [4, 3, 3, 3], [4, 2, 2, 1], [0.0] * 4)
    )
    conv_fc: Layers = _layers([128, 64], [0.0, 0.0])
    speed_fc: Layers = _layers([32, 32], [0.0, 0.0])
    intention_fc: Layers = _layers([32, 32], [0.0, 0.0])
    join: Layers = _layers([128], [0.0])
    join2: Layers = _layers([64], [0.0])
    speed_head: Layers = _layers([32], [0.0])
    branches: Layers = _layers([64], [0.0])


Driving.PRESETS = {"small": {name: plain(getattr(Small(), name)) for name in Small.__annotations__}}


@dataclass(kw_only=True)
class Embed:
    run: Path = field(metadata={"positional": True})
    """A run of `treadle driving train --model squeeze`."""
    data: str | None = None
    """A folder of episodes, in place of the teacher's own training data."""
    valid: str | None = None
    """A folder of episodes, in place of the teacher's own validation data."""
    maps: bool = False
    """Put the feature maps after the embeddings, for a mimic with a --map-weight."""
    device: str | None = None
    """Such as cpu or cuda:1. By default the best present."""


def _folder(name: str) -> str:
    root = os.environ.get("COIL_DATASET_PATH")
    places = [Path(name).expanduser(), *([Path(root).expanduser() / name] if root else [])]
    for place in places:
        if place.is_dir():
            return str(place.resolve())
    also = f", here or under {root}" if root else "" if os.sep in name else ", and COIL_DATASET_PATH is not set"
    raise UsageError(f"there is no folder {name}{also}")
