"""What the engine asks of data."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch


@dataclass(frozen=True, kw_only=True)
class Reading:
    """How a source is to be read."""

    seed: int = 0
    batch_size: int | None = None
    """Samples in a batch, over all ranks together."""
    shuffle: bool = False
    training: bool = False
    workers: int = 0
    device: torch.device = torch.device("cpu")  # noqa: RUF009 (immutable)
    rank: int = 0
    ranks: int = 1
    gather: Callable[[Any], list[Any]] = lambda value: [value]
    """Every rank's value. All ranks must call it together."""
    say: Callable[[str], None] = print

    def share(self, rows: Any, batch_size: int | None = None) -> tuple[Any, int]:
        """This rank's part of a batch's rows, and how many samples it counts for.

        A rank with no rows of its own runs the first rank's as filler that counts for none, so no collective waits.
        """
        if self.ranks == 1:
            return rows, len(rows)
        ranks = self.ranks
        if self.training and len(rows) < 2 * ranks <= (batch_size or self.batch_size or 0):
            ranks = max(1, len(rows) // 2)  # a short batch goes to fewer ranks, as BatchNorm refuses a lone row
        first, last = (-(-len(rows) * rank // ranks) for rank in (self.rank, self.rank + 1))
        mine = rows[first:last]
        return (mine, len(mine)) if len(mine) else (rows[: -(-len(rows) // ranks)], 0)


class Source(ABC):
    """Data that can be opened at any position. Subclass it to serve batches in an order of your own."""

    exact = True
    """Whether `count` can be trusted. If not, the end of an epoch is found by reading on after each step."""
    batch_size: int | None = None
    """The size of its batches, if it forms them without regard to `Reading.batch_size`."""
    caveat: str | None = None
    """Why a resumed run might see other batches. The run says so before it trains."""

    @abstractmethod
    def count(self, reading: Reading) -> int | None:
        """Batches per epoch, or None if that is unknown or varies. It is asked again at each epoch."""

    @abstractmethod
    def read(self, reading: Reading, epoch: int, start: int) -> Iterator[tuple[Any, int | None]]:
        """Yield (batch, its number of samples or None) for an epoch (from 0), leaving out the first `start`."""

    def end_epoch(self) -> None:  # noqa: B027
        """The epoch is over, whether or not `read` was read to its end."""

    def describe(self) -> dict[str, Any]:
        """JSON values that must stay the same for a run to continue."""
        return {}

    def state_dict(self) -> Any:
        """What `read` needs beyond seed and position. Most sources need nothing."""
        return None

    def load_state_dict(self, state: Any) -> None:  # noqa: B027
        """Take back what `state_dict` gave."""

    def close(self) -> None:  # noqa: B027
        """End any worker processes."""
