"""`micro_batch_size`: a batch runs in pieces, and with "auto" in smaller ones whenever memory runs out."""

import copy
import gc
from collections.abc import Callable
from typing import Any

import torch

from treadle.data.batches import clone_batch, count_samples, split_batch
from treadle.engine.backend.device import is_oom
from treadle.engine.context import Context
from treadle.engine.update.backward import Piece
from treadle.errors import UsageError

Split = Callable[[list[Piece]], list[Piece]]


class MicroBatches:
    def __init__(
        self,
        wanted: int | str | None,
        context: Context,
        sharded: bool,
        halvings: list[list[int]],
        snapshot: Callable[[], Callable[[], None]],
        announce: Callable[[], None],
    ) -> None:
        """`snapshot` gives what undoes a failed pass. `announce` stores a new size, so that a resume takes it too."""
        self._context, self._sharded, self._snapshot, self._announce = context, sharded, snapshot, announce
        self.size, self.auto = wanted, wanted == "auto"
        self._what, self._largest, self._halvings = "batches", 1, halvings
        """Each step from which "auto" has taken a smaller size, and that size."""
        self._training: list[list[int]] = []
        if self.auto and sharded:
            raise UsageError("a sharded model cannot repeat a pass, so give micro_batch_size a number")

    def for_validation(self, halvings: list[list[int]]) -> "MicroBatches":
        """Validation takes training's size, or less if it has run out of memory itself."""
        own = copy.copy(self)
        own._halvings, own._training, own._what = halvings, self._halvings, "validation batches"
        return own

    def _size_at(self, step: int) -> Any:
        sizes = (size for first, size in (*self._halvings, *self._training) if first <= step)
        return min(sizes, default=None) if self.auto else self.size

    def run(self, step: int, attempt: Callable[[list[Piece]], Any], batches: list[Piece]) -> Any:
        if not self.auto:
            return attempt(self.split(step, batches))
        # A loss may edit its batch.
        return self.repeated(step, lambda: attempt(self.split(step, [(clone_batch(b), n) for b, n in batches])))

    def repeated(self, step: int, attempt: Callable[[], Any]) -> Any:
        """With "auto", until it fits in memory on all ranks. It takes its pieces from `split`."""
        while self.auto:
            undo, failure, self._largest = self._snapshot(), None, 1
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
            self._halvings.append([step, size := (largest + 1) // 2])
            self._context.say(f"Out of memory at step {step}: {self._what} now run in micro-batches of {size}.")
            self._announce()
        return attempt()

    def split(self, step: int, batches: list[Piece]) -> list[Piece]:
        size = self._size_at(step)
        pieces = [piece for batch, samples in batches for piece in _pieces_of(batch, samples, size)]
        if self.auto:  # a filler piece counts for nothing, but takes as much memory
            self._largest = max(self._largest, *(samples or count_samples(piece) or 1 for piece, samples in pieces))
        if self._sharded and size:  # each pass has collectives, so all ranks must make as many
            pieces += [(pieces[0][0], 0)] * (int(self._context.ranks.all_reduce_max(len(pieces))[0]) - len(pieces))
        return pieces


def _pieces_of(batch: Any, samples: int | None, size: int | None) -> list[Piece]:
    if size is None or (samples and samples <= size):
        return [(batch, samples)]
    rows = samples or count_samples(batch)
    if rows is None:
        raise UsageError("micro_batch_size cannot split a batch whose tensors share no first dimension")
    return [(split_batch(batch, rows, size)[0][0], 0)] if samples == 0 else [*split_batch(batch, rows, size)]
