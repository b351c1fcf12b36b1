"""How a value is joined across batches, steps and ranks."""

from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any, ClassVar

import torch

from treadle._torch.eager import has_float64
from treadle.errors import UsageError

_FORM, CPU = attrgetter("dtype", "is_cpu"), torch.device("cpu")
Then = Callable[..., Any]


class Aggregate:
    """Holds one batch's `parts`. `then` is a function of the final aggregate."""

    kinds: ClassVar[dict[str, type["Aggregate"]]] = {}

    def __init__(self, value: Any, *, then: Then | None = None) -> None:
        self.parts: tuple[Any, ...] = (value,)
        self.then = then

    def __init_subclass__(cls) -> None:
        Aggregate.kinds[cls.__name__] = cls

    @classmethod
    def of(cls, parts: Sequence[Any], then: Then | None = None) -> "Aggregate":
        made = object.__new__(cls)
        made.parts, made.then = tuple(parts), then
        return made

    @classmethod
    def join(cls, items: Sequence["Aggregate"]) -> "Aggregate":
        """One aggregate that stands for all the items, oldest first."""
        columns = zip(*(item.parts for item in items), strict=True)
        return cls.of([cls.reduce(stacked(column)) for column in columns], items[-1].then)

    @staticmethod
    def reduce(values: torch.Tensor) -> torch.Tensor:
        return values.sum(0)

    def final(self) -> Any:
        """The aggregate before `then`, or None if it has no observations."""
        return stacked(self.parts)[0]

    @property
    def value(self) -> Any:
        final = self.final()
        return final if final is None or self.then is None else self.then(final)

    def item(self) -> float:
        value = self.value
        return float("nan") if value is None else float(value)

    __float__ = item

    def __repr__(self) -> str:
        return f"{type(self).__name__}{self.parts}"


class Sum(Aggregate):
    """The elementwise sum, in float64."""


class Mean(Aggregate):
    """The sum of the totals over the sum of the counts, elementwise."""

    def __init__(self, total: Any, count: Any = 1, *, then: Then | None = None) -> None:
        if isinstance(total, torch.Tensor) and not getattr(count, "ndim", 0) and (torch.is_tensor(count) or not count):
            total = torch.where(total.isnan() & (count == 0), 0, total)  # `mean * count`, where all is masked
        self.parts = (total, count)
        self.then = then

    def final(self) -> Any:
        total, count = stacked(self.parts[:1])[0], self.parts[1]
        if type(count) is int:
            return total / count if count else None
        count = stacked([count])[0]
        return total / stacked([count], total.device)[0] if count.any() else None


class Min(Aggregate):
    """The elementwise minimum."""

    @staticmethod
    def reduce(values: torch.Tensor) -> torch.Tensor:
        return values.amin(0)


class Max(Aggregate):
    """The elementwise maximum."""

    @staticmethod
    def reduce(values: torch.Tensor) -> torch.Tensor:
        return values.amax(0)


class Last(Aggregate):
    """The latest value."""

    @classmethod
    def join(cls, items: Sequence[Aggregate]) -> Aggregate:
        return items[-1]


class Stack(Aggregate):
    """Every value, on a new leading axis."""

    @classmethod
    def join(cls, items: Sequence[Aggregate]) -> Aggregate:
        return cls.of([part for item in items for part in item.parts], items[-1].then)

    def final(self) -> Any:
        return stacked(self.parts)


class Each(Aggregate):
    """A bare value: each of its elements is an observation of the given weight. It is summed only when joined."""

    def __init__(self, value: Any, weight: Any) -> None:
        self.parts = (value, weight)
        self.then = None

    @classmethod
    def join(cls, items: Sequence[Aggregate]) -> Aggregate:
        values, weights = zip(*[item.parts for item in items], strict=True)
        if len({getattr(value, "shape", ()) for value in values}) > 1:
            return Mean.join([cls.join([item]) for item in items])
        rows = stacked(values)
        if type(weights[0]) is int and weights[0] and len(set(weights)) == 1:
            return Mean(rows.sum() * weights[0], rows.numel() * weights[0])
        rows, counts = rows.reshape(len(values), -1), stacked(weights, rows.device)
        totals = torch.where(counts == 0, 0, rows.sum(1) * counts)  # a mean over nothing is NaN
        return Mean.of([totals.sum(), rows.shape[1] * counts.sum()])


class MetricStates(Aggregate):
    """The states that a torchmetrics metric had after each batch. They are joined as it would join ranks' states."""

    @classmethod
    def join(cls, items: Sequence[Aggregate]) -> Aggregate:
        then: Any = items[-1].then
        return cls.of(then.shorten([part for item in items for part in item.parts]), then)

    def final(self) -> Any:
        return self.parts


def join(items: Sequence[Aggregate], name: str) -> Aggregate:
    kinds = set(map(type, items))
    if kinds == {Each, Mean}:
        first = next(index for index, item in enumerate(items) if type(item) is Each)
        if all(type(item) is Each for item in items[first:]):  # the usual case: a running mean, then fresh values
            return join([*items[:first], Each.join(items[first:])], name)
        return join([Each.join([item]) if type(item) is Each else item for item in items], name)
    if len(kinds) > 1:
        raise UsageError(f"{name!r} is given as several kinds of value: {sorted(kind.__name__ for kind in kinds)}")
    try:
        return type(items[0]).join(items)
    except UsageError as error:
        raise UsageError(f"{name!r}: {error}") from None


def stacked(values: Sequence[Any], device: torch.device | None = None) -> torch.Tensor:
    """Numbers, arrays or tensors on a new leading axis, widened. Unless it is given, the device is theirs."""
    kinds, away = set(map(type, values)), device is not None and device.type != "cpu"
    if kinds <= {int, float, bool} and not away:
        return torch.tensor(values, dtype=torch.float64)
    if kinds != {torch.Tensor} or len(set(map(_FORM, values))) > 1 or device not in (None, values[0].device):
        devices = (value.device for value in values if isinstance(value, torch.Tensor) and not value.is_cpu)
        device = device or next(devices, CPU)
        values = [_widened(value, device) for value in values]
    try:
        return _widened(torch.stack(tuple(values)), values[0].device)
    except RuntimeError:
        shapes = sorted({tuple(value.shape) for value in values})
        raise UsageError(f"an aggregate keeps its shape, but this one was given the shapes {shapes}") from None


def _widened(value: Any, device: torch.device) -> torch.Tensor:
    """In float64. A device that has none joins only one step's batches, and leaves longer sums to the host."""
    try:
        tensor = value if isinstance(value, torch.Tensor) else torch.as_tensor(value, dtype=torch.float64, device=CPU)
    except (TypeError, ValueError):
        raise UsageError(f"an aggregate takes numbers, arrays and tensors, not this {type(value).__name__}") from None
    if device.type == "cpu":
        return tensor.cpu().double()
    kind = torch.float64 if has_float64(device) else torch.float32 if tensor.is_floating_point() else torch.int64
    if tensor.is_cpu and not tensor.ndim:  # a copy would wait for the device
        return torch.full((), tensor.item(), dtype=kind, device=device)
    return tensor.to(kind).to(device)
