"""A validator's settings."""

import re
from dataclasses import dataclass
from typing import Any

from treadle.errors import UsageError
from treadle.runs.run import parse_rule

Scores = dict[int, dict[str, Any]]
"""The metrics of each scored checkpoint, by step."""


@dataclass(kw_only=True)
class Rules:
    name: str = "valid"
    """The name of the data set. Its scores go to RUN/validation/NAME."""
    best: str = "min:loss"
    """The score whose best checkpoint is kept, such as max:accuracy."""
    patience: int | None = None
    """Ask the trainer to finish after this many checkpoints without a new best."""
    stall: int | None = None
    """Ask the trainer to finish once the slope test finds no progress over this many checkpoints."""
    hold: float = 60
    """Minutes for which unscored checkpoints are still kept after this validator has died or ended."""
    linger: float = 0
    """Minutes to wait for a stopped or dead trainer to come back."""
    raw: bool = False
    """Score the raw weights of a run that keeps an average."""
    quiet: bool = False
    """Print nothing."""

    def __post_init__(self) -> None:
        if not re.fullmatch(r"\w[\w.-]{0,99}", self.name):
            raise UsageError(f"a validator's name is up to 100 letters, digits, dots and dashes, not {self.name!r}")
        parse_rule(self.best)
        for name, least in (("patience", 1), ("stall", 3), ("hold", 0), ("linger", 0)):
            if (value := getattr(self, name)) is not None and not value >= least:
                raise UsageError(f"{name} must be at least {least}, not {value}")
