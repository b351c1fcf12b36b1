"""The public keywords, as editors and type checkers see them. `Options` has their defaults and checks."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, TypedDict

import torch

from treadle.metrics.triggers import Trigger
from treadle.runs.run import Run

Precision = Literal["fp32", "tf32", "bf16", "fp16", "auto"]
When = int | Trigger | Callable[[Any], Any] | None


class ScoringKeywords(TypedDict, total=False):
    """Those of `evaluate` and `predict`, which `fit` and `Loop` have too."""

    batch_size: int | None
    """Samples in a batch, over all ranks together."""
    collate: Callable[[Any], Any] | None
    """Makes a batch of a dataset's samples, as a DataLoader's `collate_fn` does."""
    workers: int
    """Processes that load a dataset."""
    seed: int | None
    """Decides all randomness from here on, which leaves out the model's initialisation."""
    device: str | torch.device | None
    """Such as "cpu", "cuda:1", "mps" or "xpu". By default where the model is, and for training else CUDA if present."""
    precision: Precision
    """With "fp32" nothing is cast, "bf16" and "fp16" are mixed precision, and "auto" is the fastest that is native."""
    compile: bool | Literal["auto"]
    """Whether to compile. With "auto", training is compiled where the run is long enough to gain."""
    channels_last: bool | Literal["auto"]
    """Whether convolutions get channels_last inputs. With "auto", only where no code can notice it."""
    plain: bool
    """No speed-up at all, to rule the engine out."""


class Keywords(ScoringKeywords, total=False):
    """Those of `fit` and `Loop`."""

    epochs: float | None
    """The limit in epochs. With `steps` too, the first that is reached; `math.inf` runs until stopped."""
    steps: float | None
    """The limit in steps."""
    run: str | os.PathLike[str] | Literal[False] | None
    """The run's folder or URL, by default a new one under runs/. The same call continues it. False writes nothing."""
    restart: bool
    """Start again in that folder. The run that it holds is kept, under earlier/."""
    fork: str | os.PathLike[str] | Run | None
    """A run, or one of its checkpoints, to continue in this run's folder with whatever has changed."""
    dry_run: bool
    """Try a few steps, a validation and a save, and then undo them."""
    accumulate: int
    """Gradient accumulation: the batches that one step joins."""
    micro_batch_size: int | Literal["auto"] | None
    """Split each batch into pieces of at most this size. "auto" halves them whenever memory runs out."""
    shuffle: bool
    """Whether tensors and datasets get a new order in each epoch."""
    drop_last: bool
    """Whether to leave out an epoch's short last batch in training."""
    valid: Any
    """The data to validate on, or `treadle.Sets` of several."""
    valid_batches: int | None
    """Validate on only the first so many batches of each set."""
    score: Callable[[Any], Any] | None
    """From a batch of `valid` to its values. By default the loss of `fit`."""
    schedule: Any
    """A learning rate schedule, such as `treadle.Cosine()`, or a dict of them by the optimizers' names."""
    clip: float | Mapping[Any, float | None] | None
    """The largest gradient norm, or a dict of them by the optimizers' names."""
    average: float | None
    """The decay of an EMA of the weights, which is then what is validated, left in the model and loaded."""
    keep_modes: bool
    """Leave each module in the mode that it is in, even a pretrained model that is wholly in eval mode."""
    deterministic: bool
    """Whether to keep to kernels that repeat bit for bit."""
    log: When
    """When to write a row of the history. By default every 50 steps."""
    validate: When
    """When to validate. By default at each epoch's end."""
    save: When
    """When to save. By default at each validation, and every 10 minutes."""
    best: str | Sequence[str] | None
    """The scores whose best checkpoints are kept. By default "min:valid/loss"."""
    keep: int | Literal["all"] | None
    """Recent checkpoints to keep beside the best. By default the run's, else 2."""
    patience: int | None
    """Finish after this many validations without a new best."""
    init: Any
    """Weights to start from, with a fresh optimizer: a run, a checkpoint, a state dict, or a file, Lightning's too."""
    hooks: Any
    """Functions to call after each step, or objects with before_step, after_step, after_validation or after_save."""
    sinks: Any
    """Functions that are called with each row of the history."""
    quiet: bool
    """Print to log.txt only."""
    profile: bool
    """Say where the steps' time goes, and write a trace."""
    config: Any
    """Your own settings, which are stored and compared."""
    notes: Any
    """Stored, and never compared."""
    allow: str | Sequence[str]
    """Names of the changes to accept when a run continues."""
