"""`micro_batch_size`: a batch runs in pieces, and with "auto" in smaller ones whenever memory runs out."""

import copy
import gc
from collections.abc import Callable
from typing import Any

import torch

from treadle.data.batches import count_samples, split_batch
from treadle.engine.backend.device import is_oom
from treadle.engine.context import Context
from treadle.engine.state import State
from treadle.engine.update.backward import Loss, Piece, key_of
from treadle.engine.update.split_check import check_split
from treadle.errors import UsageError

Split = Callable[[list[Piece], Loss], list[Piece]]


class MicroBatches:
    def __init__(
        self,
        wanted: int | str | None,
        context: Context,
        state: State,
        halvings: list[list[int]],
        announce: Callable[[], None],
    ) -> None:
        """`announce` stores a new size, so that a resume takes it too."""
        self._context, self._state, self._sharded, self._announce = context, state, state.is_sharded, announce
        self.size, self.auto = wanted, wanted == "auto"
        self._what, self._largest, self._halvings = "batches", 1, halvings
        """Each step from which "auto" has taken a smaller size, that size, and any earlier calls in that step."""
        self._training: list[list[int]] = []
        self._step = self._calls = 0  # the latest step, and how many of its updates have run
        self._checked: set[Any] = set()
        self.batch_of_piece: list[int] = []  # in the latest split
        if self.auto and self._sharded:
            raise UsageError("a sharded model cannot repeat a pass, so give micro_batch_size a number")

    def for_validation(self, halvings: list[list[int]]) -> "MicroBatches":
        """Validation takes training's size, or less if it has run out of memory itself."""
        own = copy.copy(self)
        own._halvings, own._training, own._what = halvings, self._halvings, "validation batches"
        own._checked = set()
        return own

    def _calls_in(self, step: int) -> int:
        return self._calls if step == self._step else 0

    def _size_at(self, step: int) -> Any:
        now = [step, self._calls_in(step)]
        sizes = [size for first, size, *calls in self._halvings if [first, *calls] <= now]
        sizes += [size for first, size, *_ in self._training if first <= step]
        return min(sizes, default=None) if self.auto else self.size

    def run(self, step: int, attempt: Callable[[list[Piece]], Any], batches: list[Piece], loss: Loss) -> Any:
        result = self.repeated(step, lambda: attempt(self.split(step, batches, loss)))
        self._step, self._calls = step, self._calls_in(step) + 1
        return result

    def repeated(self, step: int, attempt: Callable[[], Any]) -> Any:
        """With "auto", until it fits in memory on all ranks. It takes its pieces from `split`."""
        while self.auto:
            undo, failure, self._largest = self._state.snapshot(), None, 1
            try:
                result = attempt()
            except RuntimeError as error:
                if not is_oom(error):
                    raise
                failure = error.with_traceback(None)  # its frames hold the activations
            failed, largest = map(int, self._context.ranks.all_reduce_max(failure is not None, self._largest))
            if not failed:
                return result
            if largest == 1:
                raise failure or torch.OutOfMemoryError("another rank ran out of memory on a single sample")
            result = failure = None
            gc.collect()
            undo()
            size, calls = (largest + 1) // 2, self._calls_in(step)
            self._halvings.append([step, size, calls] if calls else [step, size])
            self._context.say(f"Out of memory at step {step}: {self._what} now run in micro-batches of {size}.")
            self._announce()
        return attempt()

    def split(self, step: int, batches: list[Piece], loss: Loss) -> list[Piece]:
        size = self._size_at(step)
        each = [_pieces_of(batch, samples, size) for batch, samples in batches]
        pieces = [piece for own in each for piece in own]
        self.batch_of_piece = [number for number, own in enumerate(each) for _ in own]
        if self.auto:  # a filler piece counts for nothing, but takes as much memory
            self._largest = max(self._largest, *(samples or count_samples(piece) or 1 for piece, samples in pieces))
        if self._sharded and size:  # each pass has collectives, so all ranks must make as many
            pieces += [(pieces[0][0], 0)] * (int(self._context.ranks.all_reduce_max(len(pieces))[0]) - len(pieces))
        elif len(pieces) > len(batches):
            self._check(step, loss, batches, size)
        return pieces

    def _check(self, step: int, loss: Loss, batches: list[Piece], size: int) -> None:
        """Once for each loss."""
        if (key := (self._calls_in(step), key_of(loss))) not in self._checked:
            batch, samples = max(batches, key=lambda piece: piece[1] or 0)
            rows = samples or count_samples(batch) or 0
            if check_split(loss, batch, rows, size, self._state, self._context):
                self._checked.add(key)


def _pieces_of(batch: Any, samples: int | None, size: int | None) -> list[Piece]:
    if size is None or (samples and samples <= size):
        return [(batch, samples)]
    rows = samples or count_samples(batch)
    if rows is None:
        raise UsageError("micro_batch_size cannot split a batch whose tensors share no first dimension")
    return [(split_batch(batch, rows, size)[0][0], 0)] if samples == 0 else [*split_batch(batch, rows, size)]
