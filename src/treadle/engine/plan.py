"""Whether and when to compile an update. The rule reads no clock and no cache, so it always decides alike."""

import math
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import torch

from treadle.engine import compiler, private
from treadle.errors import UsageError
from treadle.trees import tensors_in

FEWEST_STEPS = 200  # no shorter run repays a compile, so it is not even counted
LEAST_GAIN = 0.15
COMMON = 0.25  # of the steps; an epoch's short last batch is seldom worth a graph
TOO_SHORT = "too short to repay compiling"


@dataclass(frozen=True)
class Costs:
    """Round figures, in seconds."""

    operator: float
    flop: float
    byte: float
    compile: float
    compile_per_operator: float


COSTS = {"cpu": Costs(2e-6, 1e-11, 4e-11, 12, 0.06), "cuda": Costs(1e-5, 5e-15, 6e-13, 12, 0.04)}


@dataclass
class Plan:
    """How one optimizer's update runs. With the step and the batch's shape, it alone decides the path."""

    made: bool = False
    channels_last: bool = False
    strict: bool = True
    """Whether an operator with no deterministic form is an error."""
    whole_backward: bool = False
    """Reentrant checkpointing and FSDP need a backward pass that is not limited to the optimizer's parameters."""
    nominal: float = 1.0
    """The first step's samples, by which totals are divided until their true count is known."""
    compile_from: int | None = None
    why: str = ""
    shape: Any = None
    """Of each tensor in the batch that graphs are traced with."""
    varying: list[list[int]] = field(default_factory=list)
    """For each of those, the axes whose size may differ. Empty while none may."""
    others: int = 0
    """Batches that have run eagerly for their shape."""
    graphs: list[str] = field(default_factory=list)
    """Digests of the graphs that have been checked against eager."""
    misses: int = 0

    def covers(self, batch: Any) -> bool:
        shape = shape_of(batch)
        return bool(self._axes(shape) == self.varying if self.varying else shape == self.shape)

    def widen(self, step: int, batch: Any) -> bool:
        """Count a batch that is not covered. If such are common, graphs are to serve all sizes where it differs."""
        assert self.compile_from
        shape, self.others = shape_of(batch), self.others + 1
        axes = self._axes(shape)
        if axes is None or self.others <= COMMON * (step - self.compile_from + 2):
            return False
        if any(sizes[axis] < 2 for sizes, own in zip(shape, axes, strict=True) for axis in own):
            return False  # torch takes a size of 1 for a constant
        self.shape, self.varying, self.others, self.graphs = shape, axes, 0, []
        return True

    def _axes(self, shape: list[list[int]]) -> list[list[int]] | None:
        """Those that would have to vary for this shape to be covered. None if no choice of them would do."""
        if [*map(len, shape)] != [*map(len, self.shape)]:
            return None
        return [
            [axis for axis, size in enumerate(sizes) if size != first[axis] or axis in own]
            for sizes, first, own in zip(shape, self.shape, self.varying or [[]] * len(shape), strict=True)
        ]

    def __str__(self) -> str:
        path = f"compiled from step {self.compile_from}" if self.compile_from else f"eager ({self.why})"
        return "channels_last, " * self.channels_last + path


def shape_of(batch: Any) -> list[list[int]]:
    flat = type(batch) is tuple and {*map(type, batch)} == {torch.Tensor}  # as most are, and a walk takes longer
    return [[*tensor.shape] for tensor in (batch if flat else tensors_in(batch))]


class Census(private.TorchDispatchMode):
    """Counts the work of whatever runs inside it."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        from torch.utils.flop_counter import flop_registry

        super().__init__()
        self._formulas = flop_registry

    def __enter__(self) -> Any:
        self.operators = self.flops = self.bytes = 0
        return super().__enter__()

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operator(*args, **(kwargs or {}))
        self.operators += 1
        if formula := self._formulas.get(getattr(operator, "overloadpacket", None)):
            with suppress(Exception):  # an estimate must not end a run, as a formula's failure on nested tensors would
                self.flops += formula(*args, **(kwargs or {}), out_val=result)
        elif not getattr(operator, "is_view", False):
            tensors = tensors_in([args, result])
            self.bytes += sum(each.nbytes for each in tensors if each.layout == torch.strided and not each.is_nested)
        return result


def needs_census(wanted: bool | str, steps_left: float | None) -> bool:
    return wanted == "auto" and (steps_left is None or steps_left >= FEWEST_STEPS)


def decide(
    wanted: bool | str,
    census: Census | None,
    device: torch.device,
    step: int,
    steps_left: float | None,
    may_end_early: bool,
) -> tuple[int | None, str]:
    """The first step to run compiled, or None and the reason."""
    if not wanted:
        return None, "compile=False"
    wait = 0
    if wanted == "auto":
        if census is None:
            return None, TOO_SHORT
        costs = COSTS[device.type]
        overhead, moving, multiplying = (
            census.operators * costs.operator,
            census.bytes * costs.byte,
            census.flops * costs.flop,
        )
        if device.type == "cuda":  # the host and the GPU work at the same time
            eager, compiled = max(overhead, moving + multiplying), 0.15 * overhead + moving / 2 + multiplying
        else:
            eager, compiled = overhead + moving + multiplying, 0.3 * overhead + 0.6 * moving + multiplying
        if eager - compiled <= LEAST_GAIN * eager:
            return None, "compiling would gain little"
        repaid = math.ceil((costs.compile + census.operators * costs.compile_per_operator) / (eager - compiled))
        # A run of unknown length waits until it has lost as much as compiling costs.
        wait = repaid if steps_left is None or may_end_early else 0
        if steps_left is not None and steps_left < wait + repaid:
            return None, TOO_SHORT
    if missing := compiler.missing(device):
        if wanted is True:
            raise UsageError(f"compile=True, but {missing}")
        return None, missing
    return step + 1 + wait, ""
