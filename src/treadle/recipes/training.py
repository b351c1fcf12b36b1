"""The settings that every training command shares: the engine's keywords."""

import dataclasses
import math
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self

import treadle
from treadle.recipes import COMMANDS
from treadle.recipes.bounds import Bounded
from treadle.recipes.settings import build, checked, is_section, is_url, options, plain

if TYPE_CHECKING:
    from treadle import Run

_PERIOD = re.compile(r"(\d+) ?(step|epoch|minute)s?")
_TRIGGERS = ("log", "validate", "save")
SINKS = {"tensorboard": "TensorBoard", "mlflow": "MLflow", "wandb": "WandB"}
OF_ONE_CALL = ("run", "restart", "dry_run", "allow", "profile")
"""These settings are not saved with the run."""
_NOT_KEYWORDS = ("data", "ranks", *SINKS)


def no_flag(value: Any) -> Any:
    """For an inherited setting that means nothing to a command: it keeps this value, and is not saved."""
    return field(default_factory=lambda: value, init=False)


@dataclass(kw_only=True)
class Training(Bounded):
    PRESETS: ClassVar[dict[str, dict[str, Any]]] = {}
    PATHS: ClassVar[tuple[str, ...]] = ("data",)
    """Text settings that may name a file or folder. If it exists, its absolute path is saved."""
    NAMES: ClassVar[tuple[str, ...]] = ()
    """Values of those settings that are built in, and never taken for a path."""
    FORMER_DEFAULTS: ClassVar[dict[str, Any]] = {}
    """Defaults that have changed. A continued run keeps its own values of them, or these where it stored none."""
    FROM_INIT: ClassVar[tuple[str, ...]] = ()
    """Those of them that shape the model. A new run takes them from the run whose weights it starts from."""
    TEST_WEIGHTS: ClassVar[str] = "last"
    """Or "best": those that the recipe's test scores are of, for the report to say."""

    data: str | None = None
    """What to train on."""
    run: Path | None = None
    """The run's folder or URL. The same command on the same one continues it. By default a new one under runs/."""
    restart: bool = False
    """Start again in that folder. The run that it holds is kept, under earlier/."""
    fork: Path | None = None
    """A run, or one of its checkpoints, to continue in --run. Its settings hold, except for those that are given."""
    dry_run: bool = False
    """Try a few steps, a validation and a save, and keep nothing."""
    epochs: int | None = None
    """How many epochs to train."""
    steps: int | None = None
    """How many steps to train, in place of --epochs."""
    batch_size: int = 64
    """Samples in a batch, over all ranks together."""
    accumulate: int = 1
    """Batches joined in one step."""
    micro_batch_size: int | Literal["auto"] | None = None
    """Run each batch in pieces of at most this size, to save memory; BatchNorm then sees one piece at a time.
    With auto, they are halved whenever memory runs out."""
    drop_last: bool = False
    """Leave out the short batch at the end of each epoch."""
    seed: int = 0
    """Decides the first weights, the data's order and the augmentation."""
    clip: float | None = None
    """The largest gradient norm."""
    average: float | None = None
    """Decay of a weight average, which is then what is validated and loaded."""
    init: Path | None = None
    """A run, a checkpoint or a weights file to start from, with a fresh optimizer."""
    precision: Literal["auto", "fp32", "tf32", "bf16", "fp16"] = "auto"
    """With auto, the fastest that this hardware runs natively."""
    compile: bool | Literal["auto"] = "auto"
    """Whether to compile the update. With auto, only where the run is long enough to gain."""
    channels_last: bool | Literal["auto"] = True
    """Whether the engine gives convolutions their inputs in the channels_last layout, where that is faster."""
    plain: bool = False
    """Use none of the engine's speed-ups, to rule them out."""
    device: str | None = None
    """Such as cpu, cuda:1 or mps. By default a CUDA GPU if there is one."""
    deterministic: bool = True
    """Whether to keep to kernels that repeat bit for bit."""
    workers: int = 0
    """Loader processes."""
    ranks: int = 1
    """Training processes on this machine."""
    log: int | str | None = None
    """How often to log: a number of steps, or such as 2epochs or 5minutes. By default 50 steps."""
    validate: int | str | None = None
    """How often to validate. By default each epoch."""
    valid_batches: int | None = None
    """Validate on only the first so many batches."""
    save: int | str | None = None
    """How often to save. By default at each validation and every 10 minutes."""
    best: list[str] | None = None
    """The scores whose best checkpoints are kept, such as min:valid/loss or max:valid/accuracy."""
    keep: int | Literal["all"] | None = None
    """Recent checkpoints kept beside the best. By default as many as the run has kept so far, or 2."""
    patience: int | None = None
    """Finish after this many validations without a new best."""
    allow: list[str] = field(default_factory=list)
    """Names of changes to accept when continuing a run."""
    tensorboard: bool = False
    """Also write TensorBoard event files."""
    mlflow: bool = False
    """Also log to MLflow, where MLFLOW_TRACKING_URI and MLFLOW_EXPERIMENT_NAME say."""
    wandb: bool = False
    """Also log to Weights & Biases, in the project that WANDB_PROJECT names."""
    quiet: bool = False
    """Print to log.txt only."""
    profile: bool = False
    """Say where the steps' time goes, and write a trace for Perfetto."""

    def __post_init__(self) -> None:
        self.at_least(1, "epochs", "steps", "batch_size", "accumulate", "ranks", "patience", "valid_batches")
        self.at_least(0, "workers")
        if self.micro_batch_size != "auto":
            self.at_least(1, "micro_batch_size")
        self.within(0, 2**63 - 1, "seed")
        for name in _TRIGGERS:
            self._period(name)
        for name in self.PATHS:
            if isinstance(path := getattr(self, name), str):
                setattr(self, name, os.path.expanduser(path))  # no shell has seen a config file

    @classmethod
    def of(cls, run: "Run") -> Self:
        """The settings that a run was trained with."""
        return build(cls, stored_settings(cls, run), {"run": run.path})

    def values(self) -> dict[str, Any]:
        """Every setting as JSON values that mean the same in any working directory."""
        values = plain(self)
        for name in self.PATHS:
            if values[name] and values[name] not in self.NAMES and os.path.exists(values[name]):
                values[name] = os.path.realpath(values[name])
        return values

    def keywords(self, recipe: str) -> dict[str, Any]:
        """The keywords for `Loop` or `fit`. A recipe's own settings are its config, unless marked `compare=False`."""
        shared = [field.name for field in dataclasses.fields(Training) if field.name not in _NOT_KEYWORDS]
        keywords = {name: getattr(self, name) for name in shared}
        keywords |= {name: treadle.Every(**period) for name in _TRIGGERS if (period := self._period(name))}
        values = self.values()
        keywords["init"] = values["init"]
        trackers = [getattr(treadle, sink)() for flag, sink in SINKS.items() if getattr(self, flag)]
        keywords["sinks"] = [treadle.Reporter(), *trackers]
        compared = [field.name for field in dataclasses.fields(self) if field.compare]
        keywords["config"] = {name: values[name] for name in compared if name not in (*shared, "ranks", *SINKS)}
        values = {name: value for name, value in values.items() if name not in OF_ONE_CALL}
        keywords["notes"] = {"recipe": recipe, "settings": values, "test_weights": self.TEST_WEIGHTS}
        return {name: value for name, value in keywords.items() if value is not None}

    def continued(self) -> Path | None:
        """The run whose state this call takes up, if any: its own, or the one that it forks."""
        return continued_run(vars(self))

    def scoring_keywords(self, loop: "treadle.Loop | None" = None, **others: Any) -> dict[str, Any]:
        """Those that `evaluate`, `predict` and `follow` take over from training, and from its loop if that is open."""
        chosen = {"device": loop.device, "precision": loop.precision} if loop else {}
        return {"channels_last": self.channels_last, "plain": self.plain, **chosen, **others}

    def steps_per_epoch(self, samples: int) -> int:
        batches = samples // self.batch_size if self.drop_last else math.ceil(samples / self.batch_size)
        if not batches:
            raise treadle.UsageError(f"{samples} samples give no batch of {self.batch_size} with --drop-last")
        return math.ceil(batches / self.accumulate)

    def _period(self, name: str) -> dict[str, Any]:
        value = getattr(self, name)
        if value is None:
            return {}
        match = _PERIOD.fullmatch(f"{value}steps" if str(value).isdigit() else str(value))
        if not match or not int(match[1]):
            raise treadle.UsageError(
                f"--{name} must be a number of steps, or such as 2epochs or 5minutes, not {value!r}"
            )
        return {f"{match[2]}s": int(match[1])}


def continued_run(given: Mapping[str, Any]) -> Path | None:
    own, fork = (Path(place) if (place := given.get(name)) else None for name in ("run", "fork"))
    own = None if given.get("restart") or given.get("dry_run") else own
    places = [own, fork, fork.resolve().parent.parent if fork and (fork / "manifest.json").is_file() else None]
    places += [fork.parent.parent] if fork and is_url(fork) and fork.parent.name == "checkpoints" else []
    return next((place for place in places if place and is_run(place)), None)


def run_of_weights(init: Path | None) -> Path | None:
    """The run that `init` is, or is a checkpoint of."""
    return continued_run({"fork": Path(init)}) if init else None


def is_run(place: Path) -> bool:
    if is_url(place):
        with suppress(treadle.UsageError):
            return bool(treadle.open(place))
    return (place / "run.json").is_file()


def forked_settings(cls: type, *layers: Mapping[str, Any]) -> dict[str, Any]:
    """What lies under these layers of settings: for a fork, its parent's, and once it exists, its own."""
    given = {name: value for layer in layers for name, value in layer.items()}
    if not given.get("fork") or not (place := continued_run(given)):
        return kept_defaults(cls, given)
    run = treadle.open(place)
    name, values = saved(run)
    if strange := _unknown(cls, values):
        raise treadle.UsageError(f"{place} is a run of treadle {name}, and this command has no {strange[0]}")
    return stored_settings(cls, run)


def kept_defaults(cls: type, given: Mapping[str, Any]) -> dict[str, Any]:
    """For the defaults that have changed, the values of the run that is continued, or else started from."""
    if not (names := getattr(cls, "FORMER_DEFAULTS", ())):
        return {}
    if not (place := continued_run(given)):
        place, names = run_of_weights(given.get("init")), getattr(cls, "FROM_INIT", ())
    if not place:
        return {}
    run = treadle.open(place)
    is_own = "settings" in run.notes and not _unknown(cls, run.notes["settings"])
    return {name: value for name, value in stored_settings(cls, run).items() if name in names} if is_own else {}


def _unknown(cls: type, values: Mapping[str, Any]) -> list[str]:
    return [key for key in values if key not in options(cls) and not is_section(cls, key)]


def stored_settings(cls: type, run: "Run") -> dict[str, Any]:
    return checked(cls, getattr(cls, "FORMER_DEFAULTS", {}) | saved(run)[1], f"{run.path}/run.json")


def saved(run: "Run") -> tuple[str, dict[str, Any]]:
    """The command that made a run, and its settings."""
    match run.notes:
        case {"recipe": str(recipe), "settings": dict(values)}:
            return recipe, values
    raise treadle.UsageError(f"{run.path} was not made by a treadle command; use the script that made it")


def package_of(run: "Run") -> ModuleType:
    """The recipe that made a run. It comes from the table of commands, so a run's files cannot name code."""
    name = saved(run)[0]
    if name not in COMMANDS:
        raise treadle.UsageError(f"{run.path} was made by {name!r}, which is not a recipe")
    return import_module(COMMANDS[name][0].partition(":")[0])
