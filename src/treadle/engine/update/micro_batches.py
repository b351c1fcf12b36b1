"""`micro_batch_size`: a batch runs in pieces, and with "auto" in smaller ones whenever memory runs out."""

import gc
from collections.abc import Callable
from typing import Any

import torch

from treadle.data.batches import clone_batch, count_samples, split_batch
from treadle.engine.context import Context
from treadle.engine.update.backward import Piece
from treadle.errors import UsageError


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
        self.halvings = halvings
        """Each step from which "auto" has taken a smaller size, and that size."""
        if self.auto and sharded:
            raise UsageError("a sharded model cannot repeat a pass, so give micro_batch_size a number")

    def size_at(self, step: int) -> Any:
        return min((size for first, size in self.halvings if first <= step), default=None) if self.auto else self.size

    def run(self, step: int, attempt: Callable[[list[Piece]], Any], batches: list[Piece]) -> Any:
        if not self.auto:
            return attempt(self.split(step, batches))
        while True:
            undo, failure = self._snapshot(), None
            pieces = self.split(step, [(clone_batch(batch), samples) for batch, samples in batches])
            try:
                result = attempt(pieces)
            except torch.OutOfMemoryError as error:
                failure = error.with_traceback(None)  # its frames hold the activations
            largest = max(samples or 1 for _, samples in pieces)
            failed, largest = map(int, self._context.ranks.all_reduce_max(failure is not None, largest))
            if not failed:
                return result
            if largest == 1:
                raise failure or torch.OutOfMemoryError("another rank ran out of memory on a single sample")
            result = failure = None
            gc.collect()
            undo()
            self.halvings.append([step, size := (largest + 1) // 2])
            self._context.say(f"Out of memory at step {step}: batches now run in micro-batches of {size}.")
            self._announce()

    def split(self, step: int, batches: list[Piece]) -> list[Piece]:
        size = self.size_at(step)
        pieces = [piece for batch, samples in batches for piece in pieces_of(batch, samples, size)]
        if self._sharded:  # each pass has collectives, so all ranks must make as many
            pieces += [(pieces[0][0], 0)] * (int(self._context.ranks.all_reduce_max(len(pieces))[0]) - len(pieces))
        return pieces


def pieces_of(batch: Any, samples: int | None, size: int | None) -> list[Piece]:
    if size is None or (samples and samples <= size):
        return [(batch, samples)]
    rows = samples or count_samples(batch)
    if rows is None:
        raise UsageError("micro_batch_size cannot split a batch whose tensors share no first dimension")
    return [(split_batch(batch, rows, size)[0][0], 0)] if samples == 0 else [*split_batch(batch, rows, size)]
