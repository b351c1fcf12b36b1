"""The function of `evaluate` or `predict` as a compiled graph, which is kept for as long as its model lives."""

import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary, finalize

import torch
from torch import nn

from treadle.engine.backend.device import HALF_TYPES
from treadle.engine.compile.graph import Graph, Work
from treadle.engine.compile.policy import decide
from treadle.engine.counts import Counts
from treadle.engine.update.plan import Plan, shape_of
from treadle.metrics.values import as_values

NEVER_WIDENS = sys.maxsize  # as the step: else what one call's batches were like would change the next call's rounding
_KEPT: WeakKeyDictionary[nn.Module, dict[Any, Graph]] = WeakKeyDictionary()


def _outputs(loss: Callable[[Any], Any], batch: Any, work: Work, numbers: Any) -> Any:
    if not work.joined:
        return loss(batch), [], None
    counts = Counts()
    with counts:  # traced, `as` would give None
        values = as_values(loss(batch))
    return (values, counts.denominators(values)), [], None


@contextmanager
def _reporting(plan: Plan) -> Iterator[None]:
    yield
    if not plan.compile_from:
        warnings.warn(f"compile=True, but the function runs eagerly: {plan.why}", stacklevel=1)


def compiled(
    function: Any, first: Any, device: torch.device, precision: str, counted: bool, eagerly: Any
) -> Callable[[Any], Any]:
    """`function` is a partial that holds the model. The graph serves batches of the first one's shape."""
    model, shape = function.args[-1], shape_of(first)
    kept, key = _KEPT.setdefault(model, {}), (getattr(function.func, "__code__", None), str(shape), device, precision)
    if key not in kept:
        plan = Plan(shape=shape, compile_from=decide(True, None, device, 0, None, False)[0])
        kept[key] = Graph(plan, device, False, partial(_reporting, plan), _outputs)
        finalize(model, kept[key].close)
    capture, work = kept[key], Work(device.type, HALF_TYPES.get(precision), list(model.parameters()), counted)

    def call(batch: Any) -> Any:
        outcome = capture(NEVER_WIDENS, function, batch, work, [(0,)])
        return outcome[0] if outcome else eagerly(batch)

    return call
