"""What a loss returns, and what becomes of it."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from treadle._torch import eager
from treadle.errors import UsageError
from treadle.metrics.aggregates import Aggregate, Each, Mean, join, stacked
from treadle.metrics.torchmetrics import is_metric, take_state
from treadle.trees import on_tensors

Values = dict[str, Any]
NARROW = (torch.float16, torch.bfloat16)  # too narrow to hold a sum
JOINABLE = (torch.Tensor, Aggregate, int, float, np.number)


class Carry:
    """Marks a value that is handed on to the next step, such as recurrent state. It is never logged."""

    def __init__(self, value: Any) -> None:
        self.value = value


def as_values(returned: Any) -> Values:
    if type(returned) is dict:
        return returned
    if not isinstance(returned, Mapping):
        return {"loss": returned}
    if not hasattr(type(returned), "to_tuple"):
        return dict(returned)
    # A Transformers ModelOutput. Its logits, caches and hidden states are no scores, and would be costly to keep.
    if "loss" not in returned:
        raise UsageError(f"the model's output has {list(returned)} but no loss: does the batch hold its labels?")
    return {name: value for name, value in returned.items() if name == "loss" or _is_score(value)}


def _is_score(value: Any) -> bool:
    return not value.ndim if isinstance(value, torch.Tensor) else isinstance(value, (*JOINABLE, Carry))


def loss_parts(values: Values) -> tuple[torch.Tensor, Any]:
    """The loss as a total and a count. The count is None for a 0-d tensor, which is already a mean."""
    loss = values.get("loss")
    if isinstance(loss, torch.Tensor):
        loss = loss.float() if loss.dtype in NARROW else loss
        return (loss, None) if loss.ndim == 0 else (loss.sum(), loss.numel())
    if isinstance(loss, Mean) and isinstance(loss.parts[0], torch.Tensor):
        total, count = loss.parts
        if total.ndim or getattr(count, "ndim", 0):
            raise UsageError("the total and count of a loss's Mean must be single numbers: sum them first")
        total = total.float() if total.dtype in NARROW else total
        return total, count.detach() if isinstance(count, torch.Tensor) else count
    got = f"a dict of {list(values)}" if "loss" not in values else f"a {type(loss).__name__}"
    raise UsageError(f'the loss must be a tensor, a treadle.Mean or a dict with one under "loss", but it is {got}')


def need_samples(samples: int | None, name: str) -> int:
    if samples is None:
        raise UsageError(
            f"{name!r} is a mean over the batch's samples, but their number is unclear: the batch's tensors share no "
            "first dimension. Return treadle.Mean(total, count) instead"
        )
    return samples


def frozen(value: Any) -> Any:
    """A value cut off from the graph, and from any tensor that is later changed in place."""
    if isinstance(value, torch.Tensor):
        fresh = value.grad_fn is not None and not eager.is_view(value)
        return value.detach() if fresh else value.detach().clone() if value.requires_grad else value.clone()
    if isinstance(value, Aggregate):
        return value.of([frozen(part) for part in value.parts], value.then)
    if isinstance(value, Carry):
        return Carry(on_tensors(frozen, value.value))
    if isinstance(value, np.ndarray):
        return torch.tensor(value)
    return take_state(value) if is_metric(value) else value


def as_aggregate(name: str, value: Any, samples: Any) -> Aggregate:
    if isinstance(value, torch.Tensor):
        return Each(value, 1 if value.ndim else need_samples(samples, name))
    if isinstance(value, Aggregate):
        return value
    if isinstance(value, int | float | np.number | np.bool_):
        return Each(float(value), need_samples(samples, name))
    raise UsageError(f"{name!r} is a {type(value).__name__}; a value is a number, a tensor, an aggregate or a Carry")


def join_values(name: str, found: Sequence[tuple[Any, Any]]) -> Any:
    """The value that one joined batch would have, from each batch's value and count."""
    values, counts = zip(*found, strict=True)
    if not isinstance(values[0], JOINABLE):
        return values[-1]
    axes = {value.ndim if isinstance(value, torch.Tensor) else None for value in values}
    if all(axes):
        alike = len({value.shape[1:] for value in values}) == 1
        return torch.cat(values if alike else [value.flatten() for value in values])
    if axes == {0} and type(counts[0]) is int and len(set(counts)) == 1 and counts[0]:
        return stacked(values).sum() / len(values)
    joined = join([as_aggregate(name, *pair) for pair in found], name)
    if isinstance(values[0], Aggregate):
        return joined
    total, count = joined.parts
    return total / stacked([count], total.device)[0]
