"""Values on their way from an accelerator to the host, so that no step has to wait for them."""

from collections import deque
from itertools import takewhile
from typing import Any

import torch

from treadle.metrics.aggregates import Aggregate, MetricStates
from treadle.trees import walk


class HostQueue:
    """It stays short by itself, since the host can run only so far ahead of a device."""

    def __init__(self) -> None:
        self._items: deque[tuple[list[torch.Event], Any]] = deque()

    def put(self, item: Any) -> bool:
        """Start copying its tensors. Returns whether any was on an accelerator."""
        devices = set()

        def send(value: Any) -> Any:
            if isinstance(value, Aggregate) and type(value) is not MetricStates:
                return value.of(walk(send, value.parts), value.then)
            if not isinstance(value, torch.Tensor) or value.is_cpu:
                return value
            devices.add(value.device)
            return value.to("cpu", non_blocking=True)

        copy = walk(send, item)
        self._items.append(([torch.accelerator.current_stream(device).record_event() for device in devices], copy))
        return bool(devices)

    def arrived(self) -> int:
        """How many of the oldest can be taken without a wait."""
        return sum(1 for _ in takewhile(lambda each: all(event.query() for event in each[0]), self._items))

    def take(self, count: int | None = None) -> list[Any]:
        """So many of the oldest, or all. It waits for their copies, but not for work that was queued after them."""
        taken = [self._items.popleft() for _ in range(len(self._items) if count is None else count)]
        for event in (event for events, _ in taken for event in events if not event.query()):
            event.synchronize()
        return [item for _, item in taken]
