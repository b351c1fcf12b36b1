"""The settings of `treadle driving all`, and those that it gives each stage."""

# ruff: noqa: RUF009 (the calls give fields)
import dataclasses
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Literal

from treadle import UsageError
from treadle.recipes.driving.settings import OFF, Driving, Small, Split, Trunk, without
from treadle.recipes.driving.sim.settings import DENSITIES, PLAIN_RECORDING, Collect, Density, Drive, Looks
from treadle.recipes.training import OF_ONE_CALL, SINKS, no_flag

Model = Literal["expert", "straight", "teacher", "mimic", "untaught", "baseline"]
HARMLESS = ("workers", "device", "compile", "channels_last", "plain", "log", "save", "save_at", "keep", "quiet", *SINKS)
ADDED = PLAIN_RECORDING | OFF
"""Settings that the paper lacks, at the values that turn them off."""
PAPER = ADDED | {
    "episodes": 108,
    "intention_trunk": "same",
    "jitter": 0.5,
    "split": None,
    "embedding_weights": Driving().embedding_weights,
}


@dataclass(kw_only=True)
class Pipeline(Small):
    FORMER_DEFAULTS: ClassVar = PAPER | {"models": ["straight", "mimic", "baseline"]}
    PRESETS: ClassVar[dict[str, dict[str, Any]]] = {
        "paper": PAPER | {"teacher_steps": 1500, "steps": 3000},
        "large": {
            "models": ["expert", "teacher", "mimic", "untaught", "baseline"],
            "episodes": 2160,
            "teacher_steps": 3000,
            "steps": 15_000,
            "validate": 5000,
        },
    }

    data: str | None = None
    """Episodes to train on. By default --episodes are recorded into RUN/data."""
    fork: Path | None = None
    """Not for this command. Fork one of its stages with `treadle driving train`."""
    dry_run: bool = False
    """Not for this command."""
    epochs: int | None = None
    """How many epochs each student trains, in place of --steps."""
    seed: int = 0
    """Decides the episodes, the first weights, the samples' order and the held-out routes."""
    mimic_weight: float = Small.mimic_weight
    """The weight of the mimic loss."""
    intention_trunk: Trunk | Literal["same", "shared"] = "shared"
    """A mimic's second trunk. With shared, both embeddings are cut from the first."""
    rows: int = 60
    """How many of a picture's 88 rows are read, from the top. A network with a ResNet reads all."""
    map_weight: float = 1.0
    """The weight of a conv trunk's feature maps in the mimic loss. They show where in the picture to look."""
    embedding_weights: list[float] = field(default_factory=lambda: [0.02, 0.02, 0.2])
    """The weights of the perception, speed and intention embeddings in the mimic loss."""
    withhold: float = 0.75
    """The share of the teacher's samples in which it must find vehicles and pedestrians without their intentions."""
    split: Split | None = "hazards"
    """Draw a group first, then one of its samples. With null, all samples are as likely."""
    jitter: float | None = None
    """From 0 to 1: how far each frame's brightness, tint, saturation and contrast vary, from the first step on."""
    validate: int | str | None = 1000
    """How often each network is validated."""
    models: list[Model] = field(default_factory=lambda: ["straight", "mimic", "untaught", "baseline"])
    """Who is trained and scored. Untaught is the mimic's net without the mimic loss. A mimic brings its teacher."""
    episodes: int = 720
    """How many routes to record."""
    noise: float = 0.5
    """The share of the recorded time in which the steering is disturbed."""
    pedal_noise: float = 0.3
    """The share of the recorded time in which the pedals are disturbed."""
    lapses: float = 0.25
    """The share of the recorded time in which the car ignores hazards."""
    random_looks: float = 0.8
    """The share of the episodes in which each frame has a look that is drawn at random."""
    random_speeds: float = 0.7
    """The share of the frames that are stored with a speed drawn at random, and the expert's controls for it."""
    traffic: list[Density] = field(default_factory=lambda: ["dense", "regular", "dense"])
    """The densities that the recorded episodes take in turn."""
    every: int = 4
    """Record one frame in so many."""
    sides: bool = False
    """Record the left and right cameras too."""
    teacher_steps: int = 1500
    """How long the teacher trains. --steps or --epochs is for each of the others."""
    routes: int = 60
    """Held-out routes for each look and density: a third each go left, right and straight."""
    looks: list[Looks] = field(default_factory=lambda: ["seen", "unseen"])
    """Where to score. Seen looks are recorded, and the others never. Tune on unseen, and keep final for the end."""
    densities: list[Density] = field(default_factory=lambda: list(DENSITIES))
    """In how much traffic to score."""
    model: Any = no_flag("baseline")
    teacher: Any = no_flag(None)
    init: Any = no_flag(None)
    init_checkpoint: Any = no_flag(None)
    validate_at: Any = no_flag(None)
    best: Any = no_flag(["min:valid/loss"])
    patience: Any = no_flag(None)
    stale: Any = no_flag(False)
    ranks: Any = no_flag(1)
    allow: Any = no_flag(())

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.fork or self.dry_run:
            raise UsageError(
                "--fork and --dry-run are for one training, and this command has several stages. "
                "Give them to `treadle driving train`, as in --fork RUN/stages/mimic"
            )
        self.at_least(1, "teacher_steps")
        self.models, self.looks, self.densities = _once(self.models), _once(self.looks), _once(self.densities)
        # Whatever a later stage would refuse is refused before the first begins.
        self.collecting(Path())
        self.driving("expert")
        if not self.models:
            raise UsageError("--models needs at least one value")
        if "mimic" in self.models and not self.mimic_weight:
            raise UsageError("a mimic needs a --mimic-weight above 0; without the loss it is --models untaught")
        if "mimic" in self.models and self.intention_size != self.intention_fc.neurons[-1]:
            raise UsageError("--intention-size must be the last of --intention-fc.neurons, which is the teacher's")

    @property
    def trained(self) -> list[str]:
        needed = {*self.models, *["teacher"] * ("mimic" in self.models)}
        return [name for name in ("teacher", "mimic", "untaught", "baseline") if name in needed]

    def saved(self) -> dict[str, Any]:
        return {name: value for name, value in self.values().items() if name not in (*OF_ONE_CALL, "fork")}

    def compared(self) -> dict[str, Any]:
        """What must stay the same for a run to continue."""
        compared = {name: value for name, value in self.saved().items() if name not in HARMLESS}
        return without(compared, ADDED | {"micro_batch_size": None})  # as in a run that was stored without these

    def collecting(self, folder: Path) -> Collect:
        names = (each.name for each in dataclasses.fields(Collect) if each.name != "out")
        return Collect(out=folder / "data", **{name: getattr(self, name) for name in names})

    def training(self, name: str, folder: Path) -> Driving:
        owns: dict[str, dict[str, Any]] = {
            "teacher": {"model": "squeeze", "steps": self.teacher_steps, "epochs": None}
            | dict.fromkeys(("pretrained", "augmentation", "jitter")),
            "mimic": {"model": "mimic", "teacher": stage(folder, "teacher")},
            "untaught": {"model": "mimic", "mimic_weight": 0.0},
            "baseline": {},
        }
        values = {each.name: getattr(self, each.name) for each in dataclasses.fields(Driving) if each.init}
        values |= {"data": self.data or str(self.collecting(folder).out), "run": stage(folder, name), "restart": False}
        # The folder may have been moved. The engine still compares the samples and the embeddings by their contents.
        values["allow"] = ["config.data", "config.teacher"]
        return Driving(**values | owns[name])

    def driving(self, driver: str) -> Drive:
        return Drive(driver=driver, routes=self.routes, looks=self.looks, densities=self.densities, seed=self.seed)

    @classmethod
    def without_data(cls) -> dict[str, Any]:
        return {}

    @classmethod
    def translate(cls, tree: dict[str, Any], path: Path) -> dict[str, Any]:
        raise UsageError(f"{path} is a COiLTRAiNE config, which is for one network: give it to `treadle driving train`")


def stage(folder: Path, name: str) -> Path:
    return folder / "stages" / name


def _once(values: list[Any]) -> list[Any]:
    return list(dict.fromkeys(values))
