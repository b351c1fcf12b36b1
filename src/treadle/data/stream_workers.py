"""What runs inside the workers of a stream's loader."""

import pickle
from multiprocessing import util
from typing import Any

import torch

from treadle.data.collate import Counted, collate_counted
from treadle.data.rng import global_state
from treadle.data.sampler_state import SamplerState

SPARE_BYTES = 1 << 16


class LoaderHooks:
    """The `collate_fn` and `worker_init_fn` of our copy of a loader.

    Workers are started afresh for each epoch, so that they see `set_epoch` and begin from known seeds. If the user
    asked for persistent ones, each leaves what its dataset has counted and drawn to the worker that follows it.
    """

    def __init__(self, loader: Any, counts: bool, inherited: list[Any] | None) -> None:
        self._collate, self._init, self._dataset = loader.collate_fn, loader.worker_init_fn, loader.dataset
        self._counts, self._batched = counts, loader.batch_sampler is not None
        self._watches = hasattr(loader, "state_dict")
        self._rng_at_start: bytes | None = None
        self._inherited, self._mailboxes = inherited, None
        if inherited is not None:
            size = 2 * len(pickle.dumps([self._state().state_dict(), inherited[:1]])) + SPARE_BYTES
            self._mailboxes = torch.zeros(loader.num_workers, size, dtype=torch.uint8, device="cpu").share_memory_()

    def _state(self) -> SamplerState:
        return SamplerState([self._dataset, self._collate])

    def collate(self, items: Any) -> Any:
        if not self._counts:
            return self._collate(items)
        if self._batched:
            counted = collate_counted(self._collate, items)
        else:
            counted = items if type(items) is Counted else Counted(items, None)
            counted = counted._replace(batch=self._collate(counted.batch))
        return counted._replace(drew=self._rng_at_start is not None and self._rng_at_start != global_state())

    def start_worker(self, worker: int) -> None:
        if self._init:
            self._init(worker)
        if self._inherited is not None:
            state = self._state()
            state.state_dict()  # notes the values as they were given
            for inherited in filter(None, self._inherited[worker : worker + 1]):
                state.load_state_dict(inherited)
            util.Finalize(None, self._leave, (state, worker), exitpriority=0)
        self._rng_at_start = global_state() if self._watches else None

    def _leave(self, state: SamplerState, worker: int) -> None:
        assert self._mailboxes is not None
        mailbox, packed = self._mailboxes[worker].numpy(), pickle.dumps(state.state_dict())
        if len(packed) <= len(mailbox):
            mailbox[: len(packed)].data[:] = packed

    def left_behind(self) -> list[Any] | None:
        """Each worker's state, once they have ended."""
        if self._mailboxes is None:
            return None
        return [pickle.loads(mailbox.data) if mailbox[0] else None for mailbox in self._mailboxes.numpy()]
