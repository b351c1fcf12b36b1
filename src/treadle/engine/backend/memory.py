"""Device memory that is held only for speed, as a CUDA graph's pool is, and is given up when other work needs it."""

from collections.abc import Callable
from typing import Any, Protocol
from weakref import WeakSet

import torch


class Pool(Protocol):
    def release(self) -> None: ...


POOLS: WeakSet[Pool] = WeakSet()


def retried_without_pools(call: Callable[[Any], Any], argument: Any, undo: Callable[[], None] | None = None) -> Any:
    try:
        return call(argument)
    except torch.OutOfMemoryError:
        if not POOLS:
            raise
    for pool in list(POOLS):  # past the `except`, whose traceback holds the activations
        pool.release()
    if undo:
        undo()
    return call(argument)
