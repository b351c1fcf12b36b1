"""The errors that Treadle raises on purpose."""

import shlex
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from numbers import Real
from typing import Any

EXTRAS = {
    "audio": ["soundfile", "soxr"],
    "tensorboard": ["tensorboard"],
    "ray": ["ray"],
    "optuna": ["optuna"],
    "driving": ["highway-env>=1.12"],
    "hf": ["transformers>=5.27", "peft"],
    "hub": ["huggingface-hub"],
    "onnx": ["onnx", "onnxscript", "onnxruntime"],
    "mlflow": ["mlflow-skinny", "sqlalchemy", "alembic"],
    "wandb": ["wandb"],
    "pandas": ["pandas"],
    "s3": ["s3fs"],
}
"""As in pyproject.toml."""


class UsageError(ValueError):
    """A mistake that the user can mend. The message names the cause."""


class Changed(UsageError):
    """A run was asked to continue with a change that alters its training."""


class Diverged(ValueError):
    """A loss, gradient or piece of state is not finite. `step` is the first step known to be bad."""

    def __init__(self, message: str, step: int = 0) -> None:
        super().__init__(message)
        self.step = step


class MissingExtra(UsageError, ModuleNotFoundError):
    """An optional dependency is not installed. The message ends with the command that installs it."""


def whole_number(name: str, value: Any, least: int) -> int:
    """It may be given as a float, such as 1e4."""
    number: Any = value
    if isinstance(value, bool) or not isinstance(value, Real) or number % 1 != 0 or number < least:
        raise UsageError(f"{name} must be a whole number of at least {least}, not {value!r}")
    return int(number)


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Put this around the imports of an extra's packages."""
    # The line names the packages, since treadle[extra] could fetch someone else's project of that name from an index.
    line = shlex.join([sys.executable, "-m", "pip", "install", *EXTRAS[extra]])
    try:
        yield
    except ModuleNotFoundError as error:
        raise MissingExtra(f"this needs the {extra} extra ({error}). Install it with: {line}") from error
