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
from torch import Tensor
from torch.overrides import TorchFunctionMode

from treadle._torch import eager
from treadle.engine.compile.recording import Recording
from treadle.trees import tensors_in

LARGEST = 32 << 20  # bytes. In a larger graph, allocating is no part worth the memory


class Tape(Recording):
    def __init__(self, code: Any, copied: set[int], changed: list[int], written: list[int]) -> None:
        """`written` are those of the changed inputs that need a backup."""
        super().__init__(code, copied, changed)
        self.written = written
        self.calls: list[Callable[[], Any]] = []
        self.inputs: list[Tensor] = []
        self.outputs: list[Tensor] = []
        self.size = 0
        """The bytes that a play goes through."""
        self.memory: dict[int, memoryview] = {}
        """By their ids, of the tensors whose bytes a `Player` moves."""
        self.is_contiguous = False
        """Whether `memory` has all such inputs."""
        self._extents: list[tuple[int, int]] = []

    def __call__(self, *inputs: Tensor) -> Any:
        """As the code itself."""
        if not self.serves(inputs):
            return self._record(inputs) if self._recordings_left else self._code(*inputs)
        for index in self._copied:
            self.inputs[index].copy_(inputs[index].detach())
        for call in self.calls:
            call()
        self.mark_changed()
        return [*map(Tensor.clone, self.outputs)]

    def serves(self, inputs: Sequence[Tensor]) -> bool:
        return bool(self.calls) and self._addresses_of(inputs) == self._addresses

    def mark_changed(self) -> None:
        eager.increment_version([self.inputs[index] for index in self._changed])

    def _record(self, given: Sequence[Tensor]) -> Any:
        inputs, recorder = [each.detach() for each in self._inputs_to_record(given)], _Recorder()
        self.calls, left, self._recordings_left = [], self._recordings_left, 0
        outputs, is_whole = self._code.watched(inputs, recorder, recorder.kernel)
        own = {each.untyped_storage() for each in inputs}
        self.size = sum(storage.nbytes() for storage in recorder.storages)
        if not (is_whole and recorder.is_whole and self.size <= LARGEST and own.isdisjoint(_storages(outputs))):
            return outputs
        self.calls, self.inputs, self.outputs = recorder.calls, inputs, list(outputs)
        self._addresses, self._recordings_left = self._addresses_of(given), left - 1
        moved = [*outputs, *(inputs[index] for index in {*self._copied, *self.written})]
        self.memory = {id(each): _memory(each) for each in moved if each.is_contiguous() and each.numel()}
        self.is_contiguous = all(id(each) in self.memory for each in moved[len(outputs) :])
        changed = _storages([inputs[index] for index in self._changed])
        self._extents = [(each.data_ptr(), each.data_ptr() + each.nbytes()) for each in changed]
        return [*map(Tensor.clone, outputs)]

    def fill(self, inputs: Sequence[Tensor], blocks: dict[int, Tensor]) -> list[tuple[memoryview, Tensor]] | None:
        """Copy the inputs that are no part of the batch. Gives the memory of each that is, and its block of batches.

        `blocks` are by the ids of the batch's tensors.
        """
        slots = {index: blocks[key] for index, key in enumerate(map(id, inputs)) if key in blocks}
        if not (self.is_contiguous and slots.keys() <= self._copied and all(map(Tensor.is_contiguous, slots.values()))):
            return None
        for index in self._copied - slots.keys():
            self.inputs[index].copy_(inputs[index].detach())
        return [(self.memory[id(self.inputs[index])], block) for index, block in slots.items()]

    def changes(self, start: int, end: int) -> bool:
        """Whether a play may write to memory between these addresses."""
        return any([start < last and first < end for first, last in self._extents])  # noqa: C419 (quicker)


class Player:
    """Plays a tape on one batch after another. It moves bytes, since a call to torch would take as long as a layer."""

    def __init__(self, tape: Tape, slots: list[tuple[memoryview, Tensor]], checked: Any, kept: list[Tensor]) -> None:
        """Of the outputs, `checked` are two floats that must be finite, and `kept` those to keep for each batch."""
        self._tape, self._calls, self._blocks, self._kept = tape, tape.calls, slots, kept
        self._slots = [(slot, _memory(block), len(slot)) for slot, block in slots]
        self._written = [tape.memory[id(tape.inputs[index])] for index in tape.written]
        self._watched = [tape.memory[id(each)] for each in kept]
        self._checked = [tape.memory[id(each)].cast("f" if each.itemsize == 4 else "d") for each in checked]
        self._rows: list[list[bytes]] = []

    def __call__(self) -> bool:
        """The next batch. If that fails or is not finite, nothing has changed."""
        done, (first, second) = len(self._rows), self._checked
        for slot, block, size in self._slots:
            slot[:] = block[done * size : (done + 1) * size]
        backups = [*map(memoryview.tobytes, self._written)]
        try:
            for call in self._calls:
                call()
            if math.isfinite(first[0] + second[0]):
                self._rows.append([*map(memoryview.tobytes, self._watched)])
                return True
        except Exception:  # the batch is taken again as a single step, which reports it
            pass
        for memory, backup in zip(self._written, backups, strict=True):
            memory[:] = backup
        return False

    def finish(self) -> dict[int, Tensor]:
        """By the id of each kept output, its value after each batch."""
        self._tape.mark_changed()
        columns = zip(self._kept, zip(*self._rows, strict=True), strict=False)
        return {
            id(each): torch.frombuffer(bytearray().join(rows), dtype=each.dtype).view(-1, *each.shape)
            for each, rows in columns
        }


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
