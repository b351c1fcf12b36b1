"""Values gathered since they were last written."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import reduce
from operator import add, mul
from typing import Any
from warnings import catch_warnings

import torch

from treadle._torch.eager import has_float64
from treadle.metrics.aggregates import Aggregate, Mean, Then, join
from treadle.metrics.collect import Collect
from treadle.metrics.host_queue import HostQueue
from treadle.metrics.values import as_aggregate
from treadle.nested import flattened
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

    def add(self, name: str, value: Any, samples: Any, position: int = 0) -> None:
        """A plain tensor on the CPU is read at once. Any other value must be `frozen`.

        `samples` is what a single number weighs. It may be a tensor on the number's device.
        `position` orders the batches of all ranks, for a `Collect`.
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
        if isinstance(item, Collect):  # it would fill the device
            item = item.at(position)
        elif all(part.is_cpu or has_float64(part.device) for part in item.parts if isinstance(part, torch.Tensor)):
            return self._append(name, item)
        self._items.setdefault(name, [])
        self._queue.put((name, item))
        self._receive(self._queue.arrived())

    def add_rows(self, name: str, rows: torch.Tensor, samples: Any) -> None:
        """As `add` of each row in turn, to the last bit. `samples` is one number, or a tensor of one for each."""
        each = isinstance(samples, torch.Tensor)
        counts = samples.tolist() if each else [samples] * len(rows)
        if rows.ndim == 1 and all(counts):
            self._tally(name, 0, 0)
            total, count = (tally := self._items[name][-1]).parts
            tally.parts = reduce(add, map(mul, rows.tolist(), counts), total).real, reduce(add, counts, count)
        elif rows.dtype is torch.bool and all(counts) and self._is_whole_number(name):
            self._tally(name, int(rows.count_nonzero()), rows.numel())
        else:
            for index, row in enumerate(rows):
                self.add(name, row, samples[index] if each else samples)

    def _is_whole_number(self, name: str) -> bool:
        """Whether its running total is one, to which counts add alike in any order."""
        items = self._items.get(name)
        return not (items and _is_tally(items[-1])) or items[-1].parts[0].is_integer()

    def _receive(self, count: int | None = None) -> None:
        for name, item in self._queue.take(count):
            self._append(name, item)

    def _append(self, name: str, item: Aggregate) -> None:
        if type(item) is Mean and all(map(_is_one_number, item.parts)):
            return self._tally(name, *map(plain, item.parts))
        items = self._items.setdefault(name, [])
        items.append(item)
        if isinstance(item, Collect):  # joining would not shorten it
            return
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
        window, with_then = self._over_ranks(gather)
        results = {name: window._explained(name) for name in window._items}
        row = flattened(self._agreed(results, gather if with_then else None), "/")
        return {name: value for name, value in row.items() if value is not None}

    def _over_ranks(self, gather: Gather | None) -> tuple["Window", list[str]]:
        """A window of all ranks' values, and the names that have a `then`."""
        self._receive()
        window, with_then = self, dict.fromkeys([*self._thens, *self._remembered])
        if gather is not None:
            window = Window()
            for state in gather({"items": on_tensors(torch.Tensor.cpu, self._saved_items()), "results": with_then}):
                window.absorb(state)
            with_then, window._thens, window._remembered = window._remembered, self._thens, self._remembered
        return window, [name for name in window._items if name in with_then]

    def _agreed(self, results: dict[str, Any], gather: Gather | None) -> dict[str, Any]:
        """Those of the first rank that has each `then`. One that had no batch has never seen it."""
        known = {name: result for name, result in results.items() if name in self._thens}
        for each in reversed(gather(known)) if gather else ():
            results |= each
        return results

    def _explained(self, name: str) -> Any:
        try:
            return plain(self._result(name))
        except Exception as error:
            error.add_note(f"Treadle: this was raised in working out {name!r}.")
            raise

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

    def _saved_items(self) -> dict[str, Any]:
        return {name: [(type(item).__name__, item.parts) for item in items] for name, items in self._items.items()}

    def state_dict(self, gather: Gather | None = None) -> dict[str, Any]:
        """A `then` cannot be saved, so its result is, in case the window is read before the name comes again."""
        window, with_then = self._over_ranks(gather)
        results = dict.fromkeys(with_then)
        for name in with_then:
            with suppress(Exception), catch_warnings(action="ignore"):  # half a window may hold just one class
                results[name] = plain(window._result(name))
        return {"items": self._saved_items(), "results": self._agreed(results, gather if with_then else None)}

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


def plain(value: Any) -> Any:
    """Numbers and lists in place of tensors and arrays."""
    if isinstance(value, Mapping):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, tuple | list):
        return [plain(item) for item in value]
    return value.tolist() if hasattr(value, "tolist") else value
