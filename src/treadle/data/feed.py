"""The batches of each step, and the position from which they continue."""

from collections.abc import Iterator
from itertools import islice
from time import monotonic
from typing import Any, cast

import torch

from treadle.data.adapters import Nothing, Zip
from treadle.data.arrays import Arrays
from treadle.data.base import Reading, Source
from treadle.data.batches import Batches, count_samples, to_device
from treadle.errors import UsageError

MOST_LEFT_COUNTED = 1000


class Feed:
    def __init__(self, source: Source, reading: Reading, accumulate: int) -> None:
        self.source, self.reading, self.accumulate = source, reading, accumulate
        self.count = self._planned = self._count()
        self.epoch = 0
        """Whole epochs read."""
        self.offset = 0
        """Batches read of the next."""
        self.ended: bool | None = False
        """Whether the last batch ended its epoch. None until `ends_epoch` has looked."""
        self._looks_ahead = not (isinstance(source, Nothing) or (source.exact and self.count is not None))
        self.waited = 0.0
        """Seconds spent reading while the device had nothing to do."""
        backend = torch.get_device_module(reading.device)
        self.reads_blocks = type(source) is Arrays and accumulate == reading.ranks == 1 and source.only_numbers()
        """Whether `peek` and `skip` may be used."""
        self._on_cpu, self._stream = reading.device.type == "cpu", getattr(backend, "current_stream", None)
        self._reader: Iterator[tuple[Any, int | None]] | None = None
        self._ahead: Any = None
        self._state_behind: Any = None  # the source's state before the batch that was read ahead

    def _count(self) -> int | None:
        counts = self.reading.gather(self.source.count(self.reading))
        return None if None in counts else min(counts)

    def steps_left(self, epochs: float) -> float | None:
        """Steps until that many epochs are done, if the source's length is known."""
        if self.epoch >= epochs:
            return 0
        if self.count is None:
            return None
        whole, rest = (-(-batches // self.accumulate) for batches in (self.count, max(1, self.count - self.offset)))
        return rest + whole * (epochs - self.epoch - 1)

    def next(self) -> tuple[Any, list[int | None]]:
        """One step's batch, and the samples in each of its parts. A step never spans two epochs."""
        batch, samples = self._one()
        if self.accumulate == 1:
            return batch, [samples]
        items = [(batch, samples)]
        while len(items) < self.accumulate and not self.ends_epoch():
            items.append(self._one())
        batches, counts = zip(*items, strict=True)
        if isinstance(self.source, Zip):
            return tuple(map(Batches, zip(*batches, strict=True))), list(counts)
        return Batches(batches), list(counts)

    def whole_batches_left(self) -> int:
        """In this epoch."""
        return cast(Arrays, self.source).length // cast(int, self.reading.batch_size) - self.offset

    def peek(self, count: int) -> Any:
        """The next batches, end to end."""
        return cast(Arrays, self.source).block(self.reading, self.epoch, self.offset, count)

    def skip(self, count: int) -> None:
        self.offset, self._reader = self.offset + count, None
        if ended := self.offset == self.count:
            self._end_epoch()
        self.ended = ended

    def ends_epoch(self) -> bool:
        """This may read the next batch, which may be made from the model. So ask late, but before the next step."""
        if self.ended is None:
            self._state_behind = self.source.state_dict()
            self._read_ahead()
            self.ended = self._ahead is None
            if self.ended:
                self._end_epoch()
        return self.ended

    def _one(self) -> tuple[Any, int | None]:
        if self._reader is None:
            self._reader = iter(self.source.read(self.reading, self.epoch, self.offset))
            if self._looks_ahead:
                self._read_ahead()
            else:
                self.count = self._count()  # a dataset may have grown
        item = self._ahead if self._looks_ahead else self._read()
        if item is None:
            hint = "; an iterator can be read only once, so pass what makes it" if self.source.caveat else ""
            raise UsageError(f"the data gave no batch {self.offset + 1} in epoch {self.epoch + 1}{hint}")
        self.offset += 1
        self.ended = None if self._looks_ahead else self.offset == self.count
        if self.ended:
            next(self._reader, None)  # a sampler may have work to do after its last batch
            self._end_epoch()
        elif self.ended is None and self.reading.ranks > 1:
            self.ends_epoch()  # all must look together
        batch, samples = item
        return to_device(batch, self.reading.device), count_samples(batch) if samples is None else samples

    def _read(self) -> Any:
        began = monotonic()
        item = next(self._reader, None)  # type: ignore[arg-type]
        # Asked before the batch is copied, which would make an idle device look busy.
        if self._on_cpu or (self._stream and self._stream().query()):
            self.waited += monotonic() - began
        return item

    def _end_epoch(self) -> None:
        if self._planned not in (None, self.offset):
            self.reading.say(
                f"Note: epoch {self.epoch + 1} had {self.offset} batches, not {self._planned}. "
                f"Under a limit in epochs, schedules and progress still assume {self._planned}."
            )
            self._planned = None
        self.source.end_epoch()
        self.epoch, self.offset, self._reader = self.epoch + 1, 0, None

    def _read_ahead(self) -> None:
        assert self._reader is not None
        self._ahead = self._read()
        if self.reading.ranks > 1 and not all(more := self.reading.gather(self._ahead is not None)):
            if any(more):
                left = sum(1 for _ in islice(self._reader, MOST_LEFT_COUNTED)) + (self._ahead is not None)
                counts = [f"{n}+" if n > MOST_LEFT_COUNTED else str(n) for n in self.reading.gather(left)]
                self.reading.say(
                    f"Epoch {self.epoch + 1} ends with the shortest stream. Batches left, by rank: {', '.join(counts)}."
                )
            self._ahead = None

    def state_dict(self) -> dict[str, Any]:
        behind = self._looks_ahead and self._reader is not None
        source = self._state_behind if behind else self.source.state_dict()
        return {"epoch": self.epoch, "offset": self.offset, "source": source}

    def load_state_dict(self, state: dict[str, Any], same_data: bool = True) -> None:
        self.epoch, self.offset = state["epoch"], state["offset"]
        if same_data:
            self.source.load_state_dict(state["source"])
        elif self.offset:
            self.offset = 0
            self.reading.say(f"The batches have changed, so epoch {self.epoch + 1} starts again.")
