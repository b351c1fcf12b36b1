"""The usual case: one model, one loss, one optimizer."""

from collections import ChainMap
from collections.abc import Callable
from functools import partial
from typing import Any, Unpack

from torch import nn
from torch.optim import Optimizer

from treadle.engine.keywords import Keywords
from treadle.engine.loop import Loop
from treadle.errors import UsageError
from treadle.runs.run import Run


def fit(
    model: nn.Module,
    loss: Callable[[Any, Any], Any],
    data: Any = None,
    *,
    optimizer: Optimizer,
    state: dict[str, Any] | None = None,
    **keywords: Unpack[Keywords],
) -> Run:
    """Train `model` in place on `loss(model, batch)`. `state` holds anything else to save."""
    for name, given, kind in (("model", model, nn.Module), ("optimizer", optimizer, Optimizer)):
        if not isinstance(given, kind):
            raise UsageError(f"{name} must be a torch {kind.__name__}, not {given!r}")
    if not callable(loss) or type(loss).__module__ == nn.MSELoss.__module__:
        raise UsageError(f"loss must be a function of the model and a batch, not a {type(loss).__name__}")
    loss_of = partial(loss, model)
    keywords.setdefault("score", loss_of)
    whole = ChainMap({} if state is None else state, {"model": model, "optimizer": optimizer})
    with Loop(data, state=whole, loss=loss, **keywords) as loop:
        loop._body = optimizer, loss_of
        for step in loop:
            step.log(step.update(optimizer, loss_of))
            del step  # and its batch, before the next is moved to the device
    return loop.run
