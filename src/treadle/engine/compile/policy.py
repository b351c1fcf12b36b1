"""Whether and when to compile an update. The rule reads no clock and no cache, so it always decides alike."""

import math
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch

from treadle._torch import dynamo
from treadle.engine.update.plan import TOO_SHORT
from treadle.errors import UsageError
from treadle.trees import tensors_in

FEWEST_STEPS = 200  # no shorter run repays a compile, so it is not even counted
LEAST_GAIN = 0.15


@dataclass(frozen=True)
class Costs:
    """Round figures, in seconds."""

    operator: float
    flop: float
    byte: float
    compile: float
    compile_per_operator: float


COSTS = {"cpu": Costs(2e-6, 1e-11, 4e-11, 12, 0.06), "cuda": Costs(1e-5, 5e-15, 6e-13, 12, 0.04)}


class OpCounter(dynamo.TorchDispatchMode):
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


def counter_for(wanted: bool | str, calls_left: float | None) -> OpCounter | None:
    return OpCounter() if wanted == "auto" and (calls_left is None or calls_left >= FEWEST_STEPS) else None


def decide(
    wanted: bool | str,
    counter: OpCounter | None,
    device: torch.device,
    step: int,
    steps_left: float | None,
    may_end_early: bool,
) -> tuple[int | None, str]:
    """The first step to run compiled, or None and the reason."""
    wait = 0
    if wanted == "auto":
        if counter is None:
            return None, TOO_SHORT
        costs = COSTS[device.type]
        overhead, moving, multiplying = (
            counter.operators * costs.operator,
            counter.bytes * costs.byte,
            counter.flops * costs.flop,
        )
        if device.type == "cuda":  # the host and the GPU work at the same time
            eager, compiled = max(overhead, moving + multiplying), 0.15 * overhead + moving / 2 + multiplying
        else:
            eager, compiled = overhead + moving + multiplying, 0.3 * overhead + 0.6 * moving + multiplying
        if eager - compiled <= LEAST_GAIN * eager:
            return None, "compiling would gain little"
        repaid = math.ceil((costs.compile + counter.operators * costs.compile_per_operator) / (eager - compiled))
        # A run of unknown length waits until it has lost as much as compiling costs.
        wait = repaid if steps_left is None or may_end_early else 0
        if steps_left is not None and steps_left < wait + repaid:
            return None, TOO_SHORT
    if missing := dynamo.missing(device):
        if wanted is True:
            raise UsageError(f"compile=True, but {missing}")
        return None, missing
    return step + 1 + wait, ""
