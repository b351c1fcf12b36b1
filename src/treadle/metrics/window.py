"""Values gathered since they were last written."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from treadle._torch.eager import has_float64
from treadle.metrics.aggregates import Aggregate, Mean, Then, join
from treadle.metrics.host_queue import HostQueue
from treadle.metrics.values import as_aggregate
from treadle.trees import on_tensors

Gather = Callable[[Any], list[Any]]
FOLD_AFTER = 64
LARGE = 4096
LISTED = 256  # up to this many elements, Python sums them sooner than a kernel starts
NUMBERS = (int, float)


class Window:
    """Means on the CPU are summed as they come, in plain floats: small tensors that wait would pin the heap.

    Other values wait on their device, and are summed many at a time. When depends on the values alone, never on reads
    or saves, so the rounding is always the same. A device without float64 sends its values to the host.
    """

    def __init__(self, fold_after: int = FOLD_AFTER) -> None:
        self._fold_after = fold_after
        self._items: dict[str, list[Aggregate]] = {}
        self._queue = HostQueue()
        self._thens: dict[str, Then] = {}
        self._remembered: dict[str, Any] = {}  # results for names whose `then` has not been seen since a resume

    def add(self, name: str, value: Any, samples: Any) -> None:
        """A plain tensor on the CPU is read at once. Any other value must be `frozen`.

        `samples` is what a single number weighs. It may be a tensor on the number's device.
        """
        counts = type(samples) is torch.Tensor or samples != 0
        if type(value) is torch.Tensor and value.is_cpu and counts:
            if axes := value.ndim:
                count = value.numel()
                return self._tally(name, sum(value.tolist()) if axes == 1 and count <= LISTED else _sum(value), count)
            if samples := plain(samples):
                return self._tally(name, value.item() * samples, samples)
        item = as_aggregate(name, value, samples)
        if item.then is not None:
            self._thens[name] = item.then
        if not counts:  # filler, or all masked
            return
        if all(part.is_cpu or has_float64(part.device) for part in item.parts if isinstance(part, torch.Tensor)):
            return self._append(name, item)
        self._items.setdefault(name, [])
        self._queue.put((name, item))
        self._receive(self._queue.arrived())

    def _receive(self, count: int | None = None) -> None:
        for name, item in self._queue.take(count):
            self._append(name, item)

    def _append(self, name: str, item: Aggregate) -> None:
        if type(item) is Mean and all(map(_is_one_number, item.parts)):
            return self._tally(name, *map(plain, item.parts))
        items = self._items.setdefault(name, [])
        items.append(item)
        first = item.parts[0]
        if len(items) >= self._fold_after or (isinstance(first, torch.Tensor) and first.numel() > LARGE):
            items[:] = [join(items, name)]

    def _tally(self, name: str, total: Any, count: Any) -> None:
        items = self._items.setdefault(name, [])
        if not (items and _is_tally(items[-1])):
            items.append(Mean(0.0, 0))
        last = items[-1]
        last.parts = (last.parts[0] + total.real, last.parts[1] + count)

    def read(self, gather: Gather | None = None) -> dict[str, Any]:
        """The aggregates, as numbers and lists. With `gather`, over all ranks."""
        self._receive()
        window = self
        if gather is not None:
            window = Window()
            window._thens = self._thens
            for state in gather(on_tensors(torch.Tensor.cpu, self.state_dict(remember=False))):
                window.absorb(state)
            window._remembered = self._remembered
        row: dict[str, Any] = {}
        for name in window._items:
            _put(row, name, window._result(name))
        return row

    def clear(self) -> None:
        self._items, self._remembered, self._queue = {}, {}, HostQueue()

    def _result(self, name: str) -> Any:
        then = self._thens.get(name)
        if then is None and name in self._remembered:
            return self._remembered[name]
        items = self._items[name]
        if then is not None:
            items[-1].then = then
        elif len(items) == 1 and _is_tally(items[0]):
            total, count = items[0].parts
            return total / count if count else None
        return join(items, name).value

    def state_dict(self, remember: bool = True) -> dict[str, Any]:
        self._receive()
        items = {name: [(type(item).__name__, item.parts) for item in items] for name, items in self._items.items()}
        with_then = [name for name in items if remember and (name in self._thens or name in self._remembered)]
        return {"items": items, "results": {name: self._result(name) for name in with_then}}

    def absorb(self, state: dict[str, Any]) -> None:
        for name, items in state["items"].items():
            self._items.setdefault(name, []).extend(Aggregate.kinds[kind].of(parts) for kind, parts in items)
        self._remembered |= state["results"]


def _sum(tensor: torch.Tensor) -> float:
    return tensor.sum(dtype=torch.float64).item()


def _is_one_number(part: Any) -> bool:
    return type(part) in NUMBERS or (type(part) is torch.Tensor and part.is_cpu and not part.ndim)


def _is_tally(item: Aggregate) -> bool:
    return type(item) is Mean and type(item.parts[0]) is float and type(item.parts[1]) in NUMBERS


def _put(row: dict[str, Any], name: str, result: Any) -> None:
    if isinstance(result, Mapping):
        for key, value in result.items():
            _put(row, f"{name}/{key}", value)
    elif result is not None:
        row[name] = plain(result)


def plain(value: Any) -> Any:
    """Numbers and lists in place of tensors and arrays."""
    if isinstance(value, tuple | list):
        return [plain(item) for item in value]
    return value.tolist() if hasattr(value, "tolist") else value
