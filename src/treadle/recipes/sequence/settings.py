"""The settings of `treadle sequence train` and `treadle sequence sample`."""

import math
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar, Literal, Self, cast

from treadle import UsageError
from treadle.recipes.bounds import Bounded
from treadle.recipes.sequence.layout import Layout
from treadle.recipes.settings import options
from treadle.recipes.training import Training, kept_defaults, no_flag

BUILT_IN = "python"
MAX_RATE, MAX_LENGTH, MAX_WIDTH = 384_000, 10**8, 16_384
AS_ORIGINAL = {"optimizer": "adamw", "embedding": None, "io_activation": "elu"}
"""As in the original wayback, and in runs that were stored before these were settings."""


@dataclass(kw_only=True)
class Train(Training):
    NAMES: ClassVar = (BUILT_IN,)
    TEST_WEIGHTS: ClassVar = "best"
    FORMER_DEFAULTS: ClassVar = {
        **AS_ORIGINAL,
        "steps": 8000,
        "epochs": None,  # a run's limit is either
        "batch_size": 32,
        "widths": [384],
        "boundaries": [32],
        "dropout": 0.1,
        "rate": 0.008,
        "beta2": 0.99,
        "weight_decay": 0.15,
    }
    FROM_INIT: ClassVar = ("widths", "embedding", "io_activation")
    PRESETS: ClassVar = {
        "wayback": {"widths": [256], "periods": [1, 4, 4], "boundaries": [32, 16, 8], "batch_size": 32},
        "large": {
            **AS_ORIGINAL,
            "widths": [1000],
            "io_sizes": [512],
            "boundaries": [100],
            "batch_size": 100,
            "steps": 10_000,
            "rate": 0.002,
            "beta2": 0.999,
            "schedule": "plateau",
            "validate": 100,
            "weight_decay": 0,
            "norm_penalty": 1e-7,
            "dropout": 0,
            "average": None,
        },
    }

    data: str = BUILT_IN
    """A text file, a sound file, or a folder of either kind. By default the text of Python's own help."""
    steps: int | None = 3000
    batch_size: int = 96
    """Rows read side by side, over all ranks together."""
    micro_batch_size: None = no_flag(None)  # the hidden state belongs to a whole batch
    drop_last: bool = no_flag(False)
    channels_last: bool = no_flag(False)
    clip: float | None = 1.0
    average: float | None = 0.98
    validate: int | str | None = 500
    """How often to validate, beginning before the first step."""
    compile: bool | Literal["auto"] = False
    """The recurrent layers have a backward pass of their own, which is never compiled."""
    cell: Literal["lstm", "gru", "rnn", "residual", "mingru"] = "lstm"
    """The recurrent cell. A plain stack of mingru takes all of a segment's steps at once, by a parallel scan."""
    activation: Literal["tanh", "elu", "identity"] = "tanh"
    """The cell's activation."""
    widths: list[int] = field(default_factory=lambda: [352])
    """Units in each layer, from the bottom. With --periods, one number serves for all."""
    periods: list[int] = field(default_factory=list)
    """Makes a wayback model: each layer updates once in this many updates of the layer below. The first is 1."""
    boundaries: list[int] = field(default_factory=lambda: [20])
    """How many of its own updates each layer backpropagates through. A stack uses the largest."""
    vskip: bool = False
    """Let each layer read all the others."""
    carry: bool = True
    """If false, a wayback layer's state is made anew from the layer above whenever that updates."""
    io_sizes: list[int] = field(default_factory=lambda: [256])
    """Hidden sizes of the output network."""
    io_activation: Literal["gelu", "elu"] = "gelu"
    """The activation of those hidden layers."""
    embedding: int | None = 64
    """Features of the input's embedding. With null, there is an input network of --io-sizes in its place."""
    chunk_size: int = 1
    """Elements that the model reads at each step."""
    dropout: float = 0.05
    """Dropout before the output network."""
    optimizer: Literal["soap", "adamw"] = "soap"
    """SOAP is AdamW in the eigenbasis of each matrix's inputs, and needs fewer steps. AdamW wants half its rate."""
    rate: float = 0.018
    """The peak learning rate. Under SOAP, a residual cell's matrices take an eighth of it."""
    beta2: float = 0.97
    """Decay of the optimizer's second moment."""
    weight_decay: float = 0.13
    """Decoupled decay, on matrices."""
    norm_penalty: float = 0.0
    """Adds this multiple of the gradient of each matrix's norm, before clipping."""
    schedule: Literal["linear", "plateau", "constant"] = "linear"
    """Warm up and fall to zero; or cut the rate tenfold when validation stops improving; or keep it."""
    decay_patience: int = 1
    """With plateau, how many validations without a new best or a cut go by before the next such one cuts the rate."""
    alphabet: str | None = None
    """The symbols that text may hold, or "bytes" for all 256. By default those found in the data."""
    sample_rate: int = 44_100
    """Audio is resampled to this many frames a second."""
    valid_segments: int | None = None
    """Score at most this many segments in each validation."""
    sample_every: int = field(default=1000, compare=False)
    """Steps between the samples in the report. With 0, there are none."""

    def __new__(cls, **given: Any) -> Self:
        """Notes the keywords, since `__init__` cannot tell a default from the same value given."""
        settings = super().__new__(cls)
        vars(settings)["_given"] = {*given, "epochs"} if "steps" in given else set(given)
        return settings

    def __post_init__(self) -> None:
        super().__post_init__()
        self.at_least(1, "chunk_size", "valid_segments")
        self.at_least(0, "dropout", "rate", "beta2", "weight_decay", "norm_penalty", "decay_patience", "sample_every")
        self.below(1, "dropout", "beta2")
        self.within(1, MAX_RATE, "sample_rate")
        self.within(1, MAX_WIDTH, "embedding")
        if min(self.io_sizes, default=1) < 1:
            raise UsageError(f"--io-sizes must be numbers from 1, or [] for none, not {self.io_sizes}")
        if (widest := max([*self.widths, *self.io_sizes], default=1)) > MAX_WIDTH:
            raise UsageError(f"--widths and --io-sizes must be at most {MAX_WIDTH}, not {widest}")
        if self.accumulate > 1:
            raise UsageError("--accumulate cannot be used with carried state: raise --batch-size instead")
        self.layout()

    def with_kept_defaults(self) -> Self:
        """What a Python caller left out is filled in as on the command line."""
        known, values = options(cast(type, type(self))), vars(self)
        unset = {name for name in known.keys() - values["_given"] if values[name] == known[name].default}
        kept = kept_defaults(type(self), values) if unset else {}
        return replace(self, **{name: value for name, value in kept.items() if name in unset})

    def layout(self) -> Layout:
        return Layout(self.widths, self.boundaries, self.periods, vskip=self.vskip, carry=self.carry)

    @property
    def segment_length(self) -> int:
        """A segment's last chunk is only a target."""
        return (self.layout().steps + 1) * self.chunk_size


@dataclass(kw_only=True)
class Sample(Bounded):
    run: Path = field(metadata={"positional": True})
    """The folder of a `sequence train` run."""
    primer: str = ""
    """The text to continue, or for audio a sound file. By default a new line, or silence."""
    length: int | None = None
    """How many new bytes or frames to draw. By default 500 bytes, or a second."""
    temperature: float = 1.0
    """Lower is more cautious. With 0, always the likeliest symbol."""
    seed: int = 0
    """Decides the draws."""
    which: int | Literal["best", "last"] = "best"
    """The checkpoint to use: best, last or a step."""
    output: Path | None = None
    """A new file to write. Audio needs one; text is printed otherwise."""

    def __post_init__(self) -> None:
        if not 0 <= self.temperature < math.inf:
            raise UsageError(f"--temperature must be a finite number from 0, not {self.temperature}")
        self.within(0, MAX_LENGTH, "length")
