"""The settings of `shrink` and of `treadle widths shrink`."""

from dataclasses import dataclass, field, fields
from numbers import Integral, Real
from pathlib import Path
from typing import Any, ClassVar, Literal

from treadle import UsageError, vision
from treadle.recipes.training import Training

EPOCHS = 5
PRETRAINED_RATE = 0.003


@dataclass(kw_only=True)
class Method:
    budget: float = 0.5
    """The most MACs, as a share of the original's."""
    multiple: int = 8
    """Widths are multiples of this, which kernels run fastest. Narrow layers take a half or a quarter of it."""
    rounds: int = 4
    """How often the channels are measured on the way to the budget."""
    samples: int = 512
    """Training samples for each measurement."""
    distill: float = 0.0
    """The weight in the loss of the distance from the original's outputs. With 0, the original is not run."""
    rate: float = 0.03
    """The peak learning rate, as a share of each weight's size."""

    def check(self, spelling: str = "{}") -> None:
        rules: list[Any]
        rules = [(("budget",), Real, lambda value: 0 < value <= 1, "a share of the MACs, above 0 and at most 1")]
        rules += [(("multiple", "rounds", "samples"), Integral, lambda value: value >= 1, "a whole number from 1")]
        rules += [(("distill", "rate"), Real, lambda value: 0 <= value < float("inf"), "a number from 0")]
        for names, kind, holds, wanted in rules:
            for name in names:
                if not isinstance(value := getattr(self, name), kind) or not holds(value):
                    raise UsageError(f"{spelling.format(name)} must be {wanted}, not {value!r}")


@dataclass(kw_only=True)
class Shrink(Training, Method):
    NAMES: ClassVar = vision.NAMES

    source: Path = field(metadata={"positional": True}, compare=False)
    """A run of `treadle classify`."""
    checkpoint: Literal["last", "best"] | int = field(default="last", compare=False)
    """Which of its weights to start from: last, best or a step."""
    data: str | None = None
    """Where its images are, if they have moved."""
    epochs: int | None = None
    """How many epochs to fine-tune. By default 5."""
    batch_size: int | None = None  # type: ignore[assignment]
    """Samples in a batch, over all ranks together. By default as in that run."""
    rate: float | None = None  # type: ignore[assignment]
    """The peak learning rate, as a share of each weight's size. By default 0.03, or 0.003 for a pretrained backbone."""
    best: list[str] | None = field(default_factory=lambda: ["max:valid/accuracy"])

    def __post_init__(self) -> None:
        super().__post_init__()
        self.method().check("--{}")
        if self.epochs and self.steps:
            raise UsageError("give --epochs or --steps, not both")

    def method(self) -> Method:
        given = {each.name: getattr(self, each.name) for each in fields(Method)}
        return Method(**{name: value for name, value in given.items() if value is not None})
