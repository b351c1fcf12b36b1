"""Whether and when to compile an update. The rule reads no clock and no cache, so it always decides alike."""

import math
from dataclasses import dataclass
from typing import Any

import torch

from treadle.engine.context import Context
from treadle.engine.update.plan import TOO_SHORT
from treadle.errors import UsageError

FEWEST_STEPS = 200  # no shorter run repays a compile, so it is not even counted
LEAST_GAIN = 0.15
MOST_STEPPED = 64  # parameter tensors
MOST_OPERATORS = 10_000  # compiling grows with their square, and would take from five minutes to hours
COMPILE_PER_PAIR, COMPILE_PER_STEPPED = 6e-7, 0.3  # seconds, for operators and for parameter tensors
AROUND_THE_PASS = 50  # the operators that the loop and the optimizer's step cost as much as


@dataclass(frozen=True)
class Costs:
    """Round figures, in seconds."""

    operator: float
    flop: float
    byte: float
    compile: float
    compile_per_operator: float


COSTS = {"cpu": Costs(4.5e-6, 1e-11, 4e-11, 8, 0.0125), "cuda": Costs(1e-5, 4e-14, 6e-13, 12, 0.04)}
TENSOR_CORES = {"tf32": 4, "bf16": 8, "fp16": 8}  # how many times as fast as fp32 a GPU multiplies


def steps_in_graph(device: torch.device, tensors: int) -> bool:
    """Else torch's one fused kernel steps all the weights. Tracing a step takes longer than tracing the model."""
    return device.type == "cpu" and tensors <= MOST_STEPPED


def counter_for(wanted: bool | str, calls_left: float | None) -> tuple[Any, str]:
    """What counts the first pass for "auto", and the reason if the update is known to run eagerly without that."""
    if wanted is True:
        return None, ""
    if calls_left is not None and calls_left < FEWEST_STEPS:
        return None, TOO_SHORT
    try:
        from treadle.engine.compile.counter import OpCounter
    except ImportError as error:
        return None, _torch_lacks(error)
    return OpCounter(), ""


def decide(
    counter: Any, context: Context, step: int, steps_left: float | None, may_end_early: bool, tensors: int | None
) -> tuple[int | None, str]:
    """The first step to run compiled, or None and the reason. Without a counter, compiling is what was asked for.

    `tensors` counts the parameters, if the update is of a kind whose step a graph can take.
    """
    device, wait = context.device, 0
    if counter:
        costs, operators = COSTS[device.type], counter.operators
        if operators > MOST_OPERATORS:
            return None, "it has too many operators to compile in good time"
        stepped = tensors if tensors and steps_in_graph(device, tensors) else 0
        overhead, moving = operators * costs.operator, counter.bytes * costs.byte
        multiplying = counter.flops * costs.flop
        if device.type == "cuda":  # the host and the GPU work at the same time
            multiplying /= 1 if context.precision == "fp32" else TENSOR_CORES[context.precision]
            eager, compiled = max(overhead, moving + multiplying), 0.15 * overhead + moving / 2 + multiplying
        else:
            overhead += AROUND_THE_PASS * costs.operator
            eager = overhead + moving + multiplying
            compiled = (0.08 if stepped else 0.45) * overhead + 0.8 * moving + multiplying
        if eager - compiled <= LEAST_GAIN * eager:
            return None, "compiling would gain little"
        compiling = costs.compile + operators * (costs.compile_per_operator + operators * COMPILE_PER_PAIR)
        repaid = math.ceil((compiling + stepped * COMPILE_PER_STEPPED) / (eager - compiled))
        # A run of unknown length waits until it has lost as much as compiling costs.
        wait = repaid if steps_left is None or may_end_early else 0
        if steps_left is not None and steps_left < wait + repaid:
            return None, TOO_SHORT
    why = unavailable(device, required=not counter)
    return None if why else step + 1 + wait, why


def unavailable(device: torch.device, required: bool) -> str:
    """Why nothing can be compiled here. If it is `required`, a missing compiler is an error: one can be installed."""
    try:
        from treadle._torch import dynamo, inductor  # noqa: F401
    except (ImportError, AttributeError) as error:
        return _torch_lacks(error)
    if (missing := inductor.missing_compiler(device)) and required:
        raise UsageError(f"compile=True, but {missing}. Install one, or give compile=False")
    return missing or ""


def _torch_lacks(error: Exception) -> str:
    return f"torch {torch.__version__} lacks a name that Treadle compiles with: {str(error).partition(' (')[0]}"
