"""The function of `evaluate` or `predict` as compiled graphs, which serve later calls with that function too."""

import warnings
from collections.abc import Callable
from functools import cache
from typing import Any

import torch

from treadle.engine.compile import policy
from treadle.engine.counts import Counts
from treadle.engine.update.backward import key_of
from treadle.engine.update.plan import shape_of
from treadle.metrics.values import as_values

MOST_GRAPHS = 4  # that one call may make


def _outputs(function: Callable[[Any], Any], batch: Any, counted: bool) -> Any:
    if not torch.compiler.is_compiling():
        return None
    if not counted:
        return (function(batch),)
    counts = Counts()
    with counts:  # traced, `as` would give None
        values = as_values(function(batch))
    return ((values, counts.denominators(values)),)


@cache
def _graphs_of(key: Any, device: torch.device) -> Any:
    from treadle.engine.compile.graph import Graphs

    return Graphs(_outputs, device, False, lambda digest: None)


def compiled(function: Any, first: Any, device: torch.device, half: bool, counted: bool, eagerly: Any) -> Any:
    """`function` is a partial that holds the model. Batches of another shape than the first one's run eagerly."""
    shape, misses, why = shape_of(first), 0, policy.unavailable(device, required=True)
    if why:
        warnings.warn(f"compile=True, but the function runs eagerly: {why}", stacklevel=1)
        return eagerly
    from treadle.engine.compile.graph import reason_for
    from treadle.engine.compile.kernel import Call
    from treadle.engine.compile.verify import Mismatch

    graphs = _graphs_of(key_of(function), device)

    def call(batch: Any) -> Any:
        nonlocal misses, why
        try:
            if not why and shape_of(batch) == shape:
                if not (outcome := graphs(*(arguments := (function, batch, counted)))):
                    if (misses := misses + 1) > MOST_GRAPHS:
                        raise Mismatch(f"it reads {graphs.changing()}")
                    graphs.trace(arguments, known := Call(batch, half, list(function.args[-1].parameters())))
                    outcome = graphs.rehearse(arguments, known, []) and graphs(*arguments)
                if outcome:
                    return outcome[0]
        except Exception as error:
            why = reason_for(error)
            graphs.clear()
            warnings.warn(f"compile=True, but the function runs eagerly: {why}", stacklevel=1)
        return eagerly(batch)

    return call
