"""The processes of one run. Under torchrun they find each other; alone, every method is trivial."""

import atexit
import os
import pickle
import sys
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist

from treadle._torch import eager
from treadle.runs.weights import is_sharded

T = TypeVar("T")


class Ranks:
    in_step = True
    """False from a run's start until all ranks have ended it together."""

    def __init__(self, device: torch.device) -> None:
        if dist.is_available() and not dist.is_initialized() and int(os.environ.get("WORLD_SIZE", 1)) > 1:
            _connect(device)
        joined = dist.is_available() and dist.is_initialized()
        self.rank, self.size = (dist.get_rank(), dist.get_world_size()) if joined else (0, 1)
        self._control = _control_group(dist.group.WORLD) if self.size > 1 else None
        self.gather_if_several = self.gather if self.size > 1 else None

    def gather(self, value: T, group: Any = None) -> list[T]:
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, group or self._control)
        return values

    def on_rank0(self, work: Callable[[], T]) -> T:
        """Only rank 0 does the work. Every rank gets its result, or its error."""
        if self.size == 1:
            return work()
        outcome: list[Any] = [None, None]
        if self.rank == 0:
            try:
                outcome[0] = work()
            except Exception as error:
                dist.broadcast_object_list([None, _sendable(error)], 0, self._control)
                raise
        dist.broadcast_object_list(outcome, 0, self._control)
        if outcome[1] is not None:
            raise outcome[1]
        return outcome[0]

    def all_reduce_max(self, *values: float) -> list[float]:
        """Each value's maximum over the ranks. It travels between hosts, so no device is waited for."""
        if self.size == 1:
            return list(values)
        joined = torch.tensor(values, dtype=torch.float64, device="cpu")
        dist.all_reduce(joined, dist.ReduceOp.MAX, self._control)
        return joined.tolist()

    def broadcast(self, tensors: Iterable[torch.Tensor]) -> None:
        """Give every rank the values of rank 0."""
        by_device: dict[torch.device, list[torch.Tensor]] = {}
        for tensor in tensors if self.size > 1 else ():
            if tensor.layout == torch.strided and not is_sharded(tensor):
                by_device.setdefault(tensor.device, []).append(tensor.detach() if tensor.requires_grad else tensor)
        for together in by_device.values():
            eager.broadcast_coalesced(together)

    def post_failure(self, message: str) -> str | None:
        """Tell the other ranks why this one ends. Returns the message of a rank that failed earlier, if one did."""
        Ranks.in_step = False
        if self.size > 1 and (store := eager.default_store()) is not None:
            with suppress(RuntimeError):  # the store may have gone with its host
                own = f"rank {self.rank} failed: {message}"
                first = store.compare_set("treadle/failure", "", own).decode()
                return None if first == own or first.endswith(message) else first
        return None

    def end_together(self, signal: int) -> int:
        """Wait for all ranks. Returns a signal that one of them has had, or 0."""
        signals, Ranks.in_step = self.gather(signal), True
        return max(signals)

    def forget_failure(self) -> None:
        Ranks.in_step = False
        if self.size > 1 and self.rank == 0 and (store := eager.default_store()) is not None:
            store.delete_key("treadle/failure")


def _sendable(error: Exception) -> Exception:
    """One that holds a connection, or needs keywords to be made, would leave the other ranks waiting or misled."""
    with suppress(Exception):
        return cast(Exception, pickle.loads(pickle.dumps(error)))
    return RuntimeError(f"{type(error).__name__}: {error}")


def _connect(device: torch.device) -> None:
    backend = "gloo"
    if device.type != "cpu":
        torch.accelerator.set_device_index(device.index)
        backend = f"cpu:gloo,{device.type}:{dist.get_default_backend_for_device(device)}"
    store, rank, size = next(dist.rendezvous("env://"))
    # torchrun's store outlives a restart, with the dead ranks' addresses in it. So each attempt takes a fresh prefix.
    store = dist.PrefixStore(f"treadle/{_attempt(store, rank, size)}", store)
    dist.init_process_group(backend, store=store, rank=rank, world_size=size)
    atexit.register(_disconnect)


def _disconnect() -> None:
    """Not after a failure: with its peers inside a collective, NCCL would wait here until its timeout."""
    if dist.is_initialized() and Ranks.in_step and not hasattr(sys, "last_value"):
        dist.destroy_process_group()


def _attempt(store: Any, rank: int, size: int) -> str:
    """A name that the living ranks agree on. Hosts count restarts apart, so each rank asks rank 0 for it."""
    token = os.urandom(8).hex()
    if rank:
        store.set(f"treadle/asks/{rank}", token)
        name = store.get(f"treadle/answer/{token}").decode()
        store.add(f"treadle/heard/{name}", 1)
        return str(name)
    while store.add(f"treadle/heard/{token}", 0) < size - 1:
        for other in range(1, size):
            store.set(f"treadle/answer/{store.get(f'treadle/asks/{other}').decode()}", token)
        time.sleep(0.02)
    return token


@cache
def _control_group(world: Any) -> Any:
    return None if "gloo" in dist.get_backend() else dist.new_group(backend="gloo")


# A group that is still held keeps its threads, and one of them at work while Python shuts down aborts the process.
atexit.register(_control_group.cache_clear)
