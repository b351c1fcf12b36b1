"""The keywords of `Loop` and `fit` with their defaults, checked before any work. `keywords` describes them."""

import difflib
import inspect
import math
import os
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any, Literal, get_args

import torch

from treadle._torch import eager
from treadle.engine import foreign
from treadle.engine.keywords import Keywords, Precision
from treadle.errors import UsageError, whole_number
from treadle.metrics.triggers import Every, On, as_trigger
from treadle.runs.run import Run

PRECISIONS = get_args(Precision)


@dataclass(kw_only=True)
class Options:
    epochs: float | None = None
    steps: float | None = None
    run: str | os.PathLike[str] | Literal[False] | None = None
    restart: bool = False
    fork: str | os.PathLike[str] | Run | None = None
    dry_run: bool = False
    seed: int | None = None
    batch_size: int | None = None
    accumulate: int = 1
    micro_batch_size: int | Literal["auto"] | None = None
    shuffle: bool = True
    drop_last: bool = False
    collate: Callable[[Any], Any] | None = None
    workers: int = 0
    valid: Any = None
    valid_batches: int | None = None
    score: Callable[[Any], Any] | None = None
    schedule: Any = None
    clip: float | Mapping[Any, float | None] | None = None
    precision: Precision = "fp32"
    compile: bool | Literal["auto"] = "auto"
    channels_last: bool | Literal["auto"] = "auto"
    plain: bool = False
    keep_modes: bool = False
    device: str | torch.device | None = None
    deterministic: bool = True
    log: Any = 50
    validate: Any = Every(epochs=1)  # noqa: RUF009 (immutable)
    save: Any = On("validation") | Every(minutes=10)
    best: str | Sequence[str] | None = None
    keep: int | Literal["all"] | None = None
    patience: int | None = None
    average: float | None = None
    init: Any = None
    hooks: Any = ()
    sinks: Any = ()
    quiet: bool = False
    profile: bool = False
    config: Any = None
    notes: Any = None
    allow: Sequence[str] = ()

    @classmethod
    def of(cls, keywords: Mapping[str, Any], known: Collection[str] = Keywords.__annotations__) -> "Options":
        for name in (name for name in keywords if name not in known):
            if ours := foreign.ours(name, foreign.TRAINER, foreign.LIGHTNING):
                raise UsageError(f"there is no keyword {name!r} here; in Treadle, use {ours}")
            near = difflib.get_close_matches(name, known, n=1)
            hint = f"did you mean {near[0]}?" if near else f"there are {', '.join(known)}"
            raise UsageError(f"there is no keyword {name!r} here; {hint}")
        return cls(**keywords)

    def __post_init__(self) -> None:
        for name in ("epochs", "steps"):
            if getattr(self, name) != math.inf:
                self._whole(name, 1)
        for name, least in {"seed": 0, "batch_size": 1, "accumulate": 1, "workers": 0, "patience": 1}.items():
            self._whole(name, least)
        self._whole("valid_batches", 1)
        if self.keep != "all":
            self._whole("keep", 1)
        if self.micro_batch_size != "auto":
            self._whole("micro_batch_size", 1)
        if ours := foreign.ours(str(self.precision), foreign.PRECISIONS):
            raise UsageError(f"precision={self.precision!r} is Lightning's; in Treadle, use {ours}")
        if self.precision not in PRECISIONS:
            raise UsageError(f"precision must be one of {', '.join(PRECISIONS)}, not {self.precision!r}")
        for name in ("profile", "plain", "drop_last", "keep_modes", "restart", "dry_run"):
            if not isinstance(value := getattr(self, name), bool):
                raise UsageError(f"{name} must be True or False, not {value!r}")
        self.plain |= not eager.COMPLETE
        for name in ("compile", "channels_last"):
            if (value := getattr(self, name)) not in (True, False, "auto"):
                raise UsageError(f'{name} must be True, False or "auto", not {value!r}')
            setattr(self, name, not self.plain and (value if value == "auto" else bool(value)))
        if self.collate is not None and not callable(self.collate):
            raise UsageError(f"collate must be a function from a list of samples to a batch, not {self.collate!r}")
        if self.average is not None and not (isinstance(self.average, Real) and 0 < self.average < 1):
            raise UsageError(f"average must be a decay between 0 and 1, such as 0.999, not {self.average!r}")
        for clip in self.clip.values() if isinstance(self.clip, Mapping) else [self.clip]:
            if clip is not None and not (isinstance(clip, Real) and clip > 0):
                raise UsageError(f"clip must be a norm above 0, not {clip!r}")
        if not (self.run is None or self.run is False or (isinstance(self.run, str | os.PathLike) and self.run)):
            raise UsageError(f"run must be a folder's path, or False to write nothing, not {self.run!r}")
        if not (self.fork is None or (isinstance(self.fork, str | os.PathLike | Run) and self.fork)):
            raise UsageError(f"fork must be a run, or the folder of a run or of a checkpoint, not {self.fork!r}")
        if self.fork is not None and self.run is False:
            raise UsageError("a fork is a run with a folder, so it cannot have run=False")
        if self.valid is not None and self.score is None:
            raise UsageError("valid= needs score=, a function from a batch to its values")
        score = self.score
        if inspect.isfunction(score) and score.__code__.co_argcount - len(score.__defaults__ or ()) > 1:
            raise UsageError("score= is called with a batch alone: give functools.partial(score, model)")
        self.log, self.validate, self.save = map(as_trigger, (self.log, self.validate, self.save))
        self.hooks, self.sinks, self.allow = map(listed, (self.hooks, self.sinks, self.allow))
        for sink in self.sinks:
            if isinstance(sink, type):
                raise UsageError(f"a sink is an object, not its class: give {sink.__name__}()")
            if not callable(sink):
                raise UsageError(f"a sink is called with each row, but {sink!r} cannot be called")

    @property
    def named_device(self) -> str | torch.device | None:
        """None where the choice is left to Treadle."""
        return None if self.device == "auto" else self.device

    def _whole(self, name: str, least: int) -> None:
        value = getattr(self, name)
        if value is not None or name in ("accumulate", "workers"):
            setattr(self, name, whole_number(name, value, least))


def listed(value: Any) -> list[Any]:
    return [] if value is None else list(value) if isinstance(value, list | tuple | set) else [value]


def per_optimizer(keyword: str, value: Any, optimizers: Mapping[str, Any]) -> dict[str, Any]:
    """A keyword's value for each optimizer by name. It may be given as a dict by name, or by the optimizers."""
    if not isinstance(value, Mapping):
        return dict.fromkeys(optimizers, value)
    names = {optimizer: name for name, optimizer in optimizers.items()}
    given = {names.get(key, key): item for key, item in value.items()}
    for name in given.keys() - optimizers.keys():
        raise UsageError(f"{keyword} names {name!r}, but the state's optimizers are {list(optimizers)}")
    return {name: given.get(name) for name in optimizers}
