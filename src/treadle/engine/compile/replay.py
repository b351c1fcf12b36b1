"""Generated code as a CUDA graph. A replay gives the bits that the code gives, so it may come and go unrecorded."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from treadle._torch import eager
from treadle._torch.inductor import abandon_pool, foreach_copy_, users_of
from treadle.engine.backend.memory import POOLS
from treadle.engine.compile.recording import Recording

LARGEST_POOL = 1 / 8  # of the free memory, as nothing else can use it; so large a step seldom waits for the host


class Capture(NamedTuple):
    graph: Any
    inputs: list[Tensor]
    outputs: list[Tensor]
    lent: list[torch.UntypedStorage]
    users: list[int]
    """Of each of those, while no gradient is lent."""


class Replay(Recording):
    """Gradients are lent from the graph's own memory, and all other outputs are copied from it."""

    def __init__(self, code: Any, copied: set[int], changed: list[int], gradients: set[int]) -> None:
        super().__init__(code, copied, changed)
        self._gradients = gradients  # by index, among the outputs
        self._capture: Capture | None = None

    def warm_up(self, inputs: Sequence[Tensor]) -> None:
        """Libraries get ready for each stream at their first call on it, which cannot be captured."""
        with _on_side_stream(), _waits_refused():
            self._code(*inputs)

    def __call__(self, inputs: Sequence[Tensor]) -> list[Tensor] | None:
        """None if the code must run by itself. Nothing has changed then, nor after an error."""
        if not self._capture or self._addresses_of(inputs) != self._addresses:
            self._capture_anew(inputs)
        capture = self._capture
        if not capture or [*map(users_of, capture.lent)] != capture.users:  # someone keeps the last gradients
            return None
        outputs, lent = capture.outputs, self._gradients
        copies = {index: torch.empty_like(each) for index, each in enumerate(outputs) if index not in lent}
        with torch.no_grad():
            if self._copied:
                foreach_copy_([capture.inputs[i] for i in self._copied], [inputs[i] for i in self._copied])
            capture.graph.replay()
            foreach_copy_([*copies.values()], [outputs[index] for index in copies])
        eager.increment_version([inputs[index] for index in self._changed])
        return [each.detach() if index in lent else copies[index] for index, each in enumerate(outputs)]

    def _capture_anew(self, inputs: Sequence[Tensor]) -> None:
        if not (left := self._recordings_left):
            return
        self.release()
        with suppress(Exception):
            self._capture = self._captured(self._inputs_to_record(inputs)) if left > 1 else None
        if self._capture:
            self._addresses, self._recordings_left = self._addresses_of(inputs), left - 1
            POOLS.add(self)

    def _captured(self, inputs: list[Tensor]) -> Capture | None:
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        free, reserved, graph = _free_memory(), torch.cuda.memory_reserved(), torch.cuda.CUDAGraph()
        with _on_side_stream(), _waits_refused(), _capturing(graph):
            outputs = list(self._code(*inputs))
        own = {each.untyped_storage() for each in inputs}
        if any(each.requires_grad or each.untyped_storage() in own for each in outputs):  # a copy would not do
            return None
        if torch.cuda.memory_reserved() - reserved > LARGEST_POOL * free:
            return None
        lent = [outputs[index].untyped_storage() for index in self._gradients]
        held = [each.detach() for each in inputs]  # so that no other tensor can come to lie at their addresses
        return Capture(graph, held, outputs, lent, [*map(users_of, lent)])

    def release(self) -> None:
        self._capture, self._recordings_left = None, 0
        POOLS.discard(self)


def _free_memory() -> float:
    (free, total), share = torch.cuda.mem_get_info(), torch.cuda.get_per_process_memory_fraction()
    return min(free, share * total - torch.cuda.memory_reserved())


@cache
def _side_stream(device: int) -> Any:
    return torch.cuda.Stream(device)


@contextmanager
def _on_side_stream() -> Iterator[None]:
    main, side = torch.cuda.current_stream(), _side_stream(torch.cuda.current_device())
    side.wait_stream(main)
    try:
        with torch.cuda.stream(side):
            yield
    finally:
        main.wait_stream(side)


@contextmanager
def _waits_refused() -> Iterator[None]:
    """A wait for the device would spoil a capture."""
    mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # that this mode is a prototype, or that a graph is empty
        try:
            torch.cuda.set_sync_debug_mode("error")
            yield
        finally:
            torch.cuda.set_sync_debug_mode(mode)


@contextmanager
def _capturing(graph: Any) -> Iterator[None]:
    graph.capture_begin(pool := torch.cuda.graph_pool_handle(), capture_error_mode="thread_local")
    try:
        yield
    finally:
        try:
            graph.capture_end()
        except RuntimeError:
            abandon_pool(pool)
            empty = torch.cuda.CUDAGraph()  # torch's generator refuses to draw until some capture has ended
            empty.capture_begin(capture_error_mode="thread_local")
            empty.capture_end()
            raise
