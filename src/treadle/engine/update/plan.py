"""How one optimizer's update runs. It is stored, so that a resumed run rounds alike."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from treadle.errors import UsageError
from treadle.trees import tensors_in

TOO_SHORT = "too short to repay compiling"


@dataclass
class Plan:
    """With the step and the batch's shape, it alone decides the path. The fields' names are those of format 1."""

    made: bool = False
    channels_last: bool = False
    nominal: float = 1.0
    """The first step's samples, by which totals are divided until their true count is known."""
    compile_from: int | None = None
    why: str = ""
    """Why it runs eagerly."""
    shape: Any = None
    """Of each tensor in the batch that graphs are traced with."""
    varying: list[list[int]] = field(default_factory=list)
    """For each of those, the axes whose size may differ. Empty while none may."""
    others: int = 0
    """Batches that have run eagerly for their shape."""
    graphs: list[str] = field(default_factory=list)
    """Digests of the graphs that have been checked against eager."""
    misses: int = 0
    differentiates_batch: bool = False
    """Whether the loss has called `requires_grad_` on its batch, as physics-informed nets and gradient penalties do."""

    def __str__(self) -> str:
        path = f"compiled from step {self.compile_from}" if self.compile_from else f"eager ({self.why})"
        return "channels_last, " * self.channels_last + path


class Fallback(NamedTuple):
    """Where a compiled update has turned eager. run.json holds it, since a checkpoint may be older."""

    step: int
    calls: int
    """How many batches of that step had run compiled."""
    why: str


def cannot_resume(why: str) -> UsageError:
    return UsageError(
        f"this run was compiled, but now {why}. To go on eagerly, which changes its last bits, give compile=False"
    )


def shape_of(batch: Any) -> list[list[int]]:
    flat = type(batch) is tuple and {*map(type, batch)} == {torch.Tensor}  # as most are, and a walk takes longer
    return [[*tensor.shape] for tensor in (batch if flat else tensors_in(batch))]
