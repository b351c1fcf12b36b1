"""What a CUDA graph is to a GPU: the calls of generated code, recorded once on buffers that stay, and played again.

Allocating its buffers takes a small graph longer than its arithmetic. A tape gives the bits that the code gives, so it
may come and go unrecorded.
"""

import ctypes
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from treadle._torch import eager
from treadle.trees import tensors_in

MOST_RECORDINGS = 8
LARGEST = 32 << 20  # bytes. In a larger graph, allocating is no part worth the memory


class Tape:
    def __init__(self, code: Any, copied: set[int], changed: list[int], written: list[int]) -> None:
        """By index: the inputs that are new at each call, those that change, and those of them that need a backup."""
        self._code, self._copied, self._changed, self._written = code, copied, changed, written
        self._recordings_left = MOST_RECORDINGS
        self.calls: list[Callable[[], Any]] = []
        self.inputs: list[Tensor] = []
        self.outputs: list[Tensor] = []
        self.size = 0
        """The bytes that a play goes through."""
        self._addresses: list[int] = []

    def __call__(self, *inputs: Tensor) -> Any:
        """As the code itself."""
        if self.serves(inputs):
            for index in self._copied:
                self.inputs[index].copy_(inputs[index].detach())
            for call in self.calls:
                call()
            self.mark_changed()
        elif not self._recordings_left or not self._copied.isdisjoint(self._changed):
            return self._code(*inputs)
        else:
            return self._record(inputs)
        return [*map(Tensor.clone, self.outputs)]

    def serves(self, inputs: Sequence[Tensor]) -> bool:
        return bool(self.calls) and self._addresses_of(inputs) == self._addresses

    def _addresses_of(self, inputs: Sequence[Tensor]) -> list[int]:
        addresses = [*map(Tensor.data_ptr, inputs)]
        for index in self._copied:
            addresses[index] = 0
        return addresses

    def mark_changed(self) -> None:
        eager.increment_version([self.inputs[index] for index in self._changed])

    def _record(self, given: Sequence[Tensor]) -> Any:
        for index, (old, new) in enumerate(zip(self._addresses, self._addresses_of(given), strict=False)):
            if old != new and type(given[index]) is not nn.Parameter and index not in self._changed:
                self._copied.add(index)  # such as a tensor that the model assigns at each step
        inputs, recorder = [each.detach() for each in given], _Recorder()
        for index in self._copied:
            inputs[index] = inputs[index].new_empty_strided(inputs[index].shape, inputs[index].stride())
            inputs[index].copy_(given[index].detach())
        self.calls, left, self._recordings_left = [], self._recordings_left, 0
        outputs, is_whole = self._code.watched(inputs, recorder, recorder.kernel)
        own = {each.untyped_storage() for each in inputs}
        self.size = sum(storage.nbytes() for storage in recorder.storages)
        if not (is_whole and recorder.is_whole and self.size <= LARGEST and own.isdisjoint(_storages(outputs))):
            return outputs
        self.calls, self.inputs, self.outputs = recorder.calls, inputs, list(outputs)
        self._addresses, self._recordings_left = self._addresses_of(given), left - 1
        return [*map(Tensor.clone, outputs)]

    def player(self, inputs: Sequence[Tensor], blocks: dict[Tensor, Tensor], kept: list[Tensor]) -> "Player | None":
        """`blocks` holds the rows of many batches for each tensor of the batch. `kept` are outputs to keep."""
        slots = {index: blocks[each] for index, each in enumerate(inputs) if each in blocks}
        written = [self.inputs[index] for index in self._written]
        plain = all(
            each.is_contiguous() for each in (*slots.values(), *(self.inputs[i] for i in slots), *written, *kept)
        )
        if not (plain and slots.keys() <= self._copied and {*kept} <= {*self.outputs}):
            return None
        for index in self._copied - slots.keys():
            self.inputs[index].copy_(inputs[index].detach())
        return Player(self, {self.inputs[index]: block for index, block in slots.items()}, written, kept)

    def changes(self, start: int, end: int) -> bool:
        """Whether a play may write to memory between these addresses."""
        storages = _storages([self.inputs[index] for index in self._changed])
        return any(start < (first := each.data_ptr()) + each.nbytes() and first < end for each in storages)


class Player:
    """Plays a tape on one batch after another. It moves bytes, since a call to torch would take as long as a layer."""

    def __init__(self, tape: Tape, blocks: dict[Tensor, Tensor], written: list[Tensor], kept: list[Tensor]) -> None:
        """The first two of `kept` are single numbers that must be finite."""
        self._tape, self._calls, self._blocks, self._kept = tape, tape.calls, blocks, kept
        self._slots = [(_memory(slot), _memory(block), slot.nbytes) for slot, block in blocks.items()]
        self._written, self._watched = [*map(_memory, written)], [*map(_memory, kept)]
        self._first, self._second = (each.numpy().item for each in kept[:2])
        self._rows: list[list[bytes]] = []

    def __call__(self) -> bool:
        """The next batch. If that fails or is not finite, nothing has changed."""
        done = len(self._rows)
        for slot, block, size in self._slots:
            slot[:] = block[done * size : (done + 1) * size]
        backups = [*map(bytes, self._written)]
        try:
            for call in self._calls:
                call()
            if math.isfinite(self._first() + self._second()):
                self._rows.append([*map(bytes, self._watched)])
                return True
        except Exception:  # the batch is taken again as a usual step, which reports it
            pass
        for memory, backup in zip(self._written, backups, strict=True):
            memory[:] = backup
        return False

    def finish(self) -> dict[Tensor, Tensor]:
        """For each kept output, its value after each batch."""
        self._tape.mark_changed()
        found = {each: each.new_empty(len(self._rows), *each.shape) for each in self._kept}
        for each, column in zip(self._kept, zip(*self._rows, strict=True), strict=False):
            _memory(found[each])[:] = b"".join(column)
        return found


class _Recorder(TorchFunctionMode):
    def __init__(self) -> None:
        self.calls: list[Callable[[], Any]] = []
        self.storages: set[torch.UntypedStorage] = set()
        self.is_whole = True

    def kernel(self, function: Callable[..., None], *arguments: Any) -> None:
        """A generated one, which torch does not see."""
        function(*arguments)
        self.calls.append(partial(function, *arguments))
        self.storages |= _storages(arguments)

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, call = function(*args, **(kwargs or {})), partial(function, *args, **(kwargs or {}))
        if function is Tensor.untyped_storage:  # asked by `kernel`
            return result
        results, given = tensors_in(result), _storages([args, kwargs or {}])
        fresh = [index for index, each in enumerate(results) if each.untyped_storage() not in given]
        self.calls.append(partial(_into, call, {index: results[index] for index in fresh}) if fresh else call)
        self.storages |= given | _storages(results)
        self.is_whole &= bool(results)  # a number may steer the code
        return result


def _into(call: Callable[[], Any], buffers: dict[int, Tensor]) -> None:
    """An operator that allocates its results. Later calls look for them where they first were."""
    results = tensors_in(call())
    for index, buffer in buffers.items():
        buffer.copy_(results[index])


def _storages(tree: Any) -> set[torch.UntypedStorage]:
    return {each.untyped_storage() for each in tensors_in(tree)}


def _memory(tensor: Tensor) -> memoryview:
    """Of a contiguous tensor, which must outlive it. `numpy()` would forbid the user to resize a buffer."""
    return memoryview((ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr())).cast("B")
