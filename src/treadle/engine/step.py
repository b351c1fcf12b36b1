"""One turn of the loop."""

from collections.abc import Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any

from torch.optim import Optimizer

from treadle.data.adapters import Zip
from treadle.data.batches import count_samples, parts_of
from treadle.data.rng import fork_rng, reseed
from treadle.errors import UsageError
from treadle.metrics.values import Carry, Values

if TYPE_CHECKING:
    from treadle.engine.backward import Loss
    from treadle.engine.session import Session

OWN: Any = object()


class Step:
    """`number` and `epoch` count from 1. `values` holds what the step's updates returned, and what it logged."""

    def __init__(
        self, session: "Session", number: int, epoch: int, ends_epoch: bool | None, batch: Any, counts: list[Any]
    ) -> None:
        self._session, self._counts = session, counts
        self.number, self.epoch, self.batch = number, epoch, batch
        if ends_epoch is not None:
            self.ends_epoch = ends_epoch
        self.samples: int | None = None if None in counts else sum(counts)
        """This rank's samples in the step, if their number is clear."""
        self.values: Values = {}
        self.events: set[str] = set()
        self.clock = 0.0
        """Seconds since this process began to train. It is set between turns, and is the same on all ranks."""
        self._carried: list[Any] = []

    @cached_property
    def ends_epoch(self) -> bool:
        """Where only the next batch can tell, that is read after the body, unless the body asks first."""
        session = self._session
        if session.number < self.number:
            with fork_rng():
                return session.feed.ends_epoch()
        ended = session.feed.ends_epoch()
        if session.hooks.may_draw_after:  # what they draw must not depend on where that batch was loaded
            reseed("after", session.seed, self.number, session.ranks.rank)
        return ended

    @property
    def progress(self) -> float:
        """The share of the run that was done before this step. It stays 0 in a run without an end."""
        session = self._session
        session.follows_progress = True
        if session.total:
            return min(1.0, max(0, self.number - 1) / session.total)
        return (self.epoch - 1) / (session.options.epochs or float("inf"))

    def update(self, optimizer: Optimizer, loss: "Loss", batch: Any = OWN) -> Values:
        """Step the optimizer on the gradient of `loss(batch)`. Returns its values from before the update."""
        return self._run(optimizer, loss, batch, True)

    def gradients(self, optimizer: Optimizer, loss: "Loss", batch: Any = OWN) -> Values:
        """As `update`, but the clipped gradients are left in `.grad` and no step is taken."""
        return self._run(optimizer, loss, batch, False)

    def log(self, values: Mapping[str, Any]) -> None:
        """Numbers, tensors and aggregates are joined until the next row. Images and text go in this step's row."""
        if type(values) is not dict and not isinstance(values, Mapping):
            raise UsageError(f'log takes a dict, such as {{"loss": loss}}, not a {type(values).__name__}')
        self._session.recorder.log(self, values, self._carried)

    def stop(self, reason: str = "stop() was called") -> None:
        """Finish the run when this step ends."""
        self._session.stopping = reason

    def _run(self, optimizer: Optimizer, loss: "Loss", batch: Any, stepping: bool) -> Values:
        batch, counts = (
            (self.batch, self._counts) if batch is OWN or batch is self.batch else (batch, self._counts_of(batch))
        )
        values = self._session.updates.of(optimizer, loss)(self, loss, batch, counts, stepping)
        if Carry in map(type, values.values()):
            self._carried += self._session.state.carry(values)
        self.values.update(values)
        return values

    def _counts_of(self, batch: Any) -> list[int | None]:
        """A batch that was made from the step's own is filler wherever that is."""
        counts = [count_samples(part) for part in parts_of(batch)]
        if len(counts) != len(self._counts) or isinstance(self._session.feed.source, Zip):
            return counts
        return [own if own == 0 or count is None else count for own, count in zip(self._counts, counts, strict=True)]
