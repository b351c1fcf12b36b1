"""One turn of the loop."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from torch.optim import Optimizer

from treadle.data.batches import count_samples, parts_of
from treadle.data.rng import fork_rng
from treadle.engine.context import Progress, StepRecord
from treadle.engine.update.backward import Loss
from treadle.errors import UsageError
from treadle.metrics.aggregates import Sum
from treadle.metrics.values import Carry, Values, as_values

OWN: Any = object()


@dataclass(frozen=True)
class Actions:
    """What a step can have the engine do."""

    progress: Progress
    update: Callable[..., Any]
    log: Callable[[StepRecord, Mapping[str, Any], list[Any]], None]
    carry: Callable[[Values], list[Any]]
    ends_epoch: Callable[[], bool]
    after_loading: Callable[[int], None]
    zipped: bool
    """Whether a batch is a tuple of several sources' batches."""


class Step(StepRecord):
    """`number` and `epoch` count from 1. `values` holds what the step's updates returned, and what it logged."""

    def __init__(
        self, actions: Actions, number: int, epoch: int, ends_epoch: bool | None, batch: Any, counts: list[Any]
    ) -> None:
        super().__init__(number, epoch, None if None in counts else sum(counts))
        self._actions, self._progress, self._counts, self.batch = actions, actions.progress, counts, batch
        self._carried: list[Any] = []
        if ends_epoch is not None:
            self.ends_epoch = ends_epoch

    @cached_property
    def ends_epoch(self) -> bool:
        """Where only the next batch can tell, that is read after the body, unless the body asks first."""
        if self._progress.step < self.number:
            with fork_rng():
                return self._actions.ends_epoch()
        ended = self._actions.ends_epoch()
        self._actions.after_loading(self.number)
        return ended

    @property
    def progress(self) -> float:
        """The share of the run that was done before this step. It stays 0 in a run without an end."""
        progress = self._progress
        progress.follows_progress = True
        if progress.total:
            return min(1.0, max(0, self.number - 1) / progress.total)
        return (self.epoch - 1) / progress.limit[0]

    def update(self, optimizer: Optimizer, loss: Loss, batch: Any = OWN) -> Values:
        """Step the optimizer on the gradient of `loss(batch)`. Returns its values from before the update."""
        return self._run(optimizer, loss, batch, True)

    def gradients(self, optimizer: Optimizer, loss: Loss, batch: Any = OWN) -> Values:
        """As `update`, but the clipped gradients are left in `.grad` and no step is taken."""
        return self._run(optimizer, loss, batch, False)

    def log(self, values: Mapping[str, Any]) -> None:
        """Numbers, tensors and aggregates are joined until the next row. Images and text go in this step's row."""
        if type(values) is not dict and not isinstance(values, Mapping):
            raise UsageError(f'log takes a dict, such as {{"loss": loss}}, not a {type(values).__name__}')
        self._actions.log(self, as_values(values), self._carried)

    def stop(self, reason: str = "stop() was called") -> None:
        """Finish the run when this step ends."""
        self._progress.stop_reason = reason

    def _run(self, optimizer: Optimizer, loss: Loss, batch: Any, stepping: bool) -> Values:
        batch = self.batch if batch is OWN else batch
        counts = self._counts if batch is self.batch else self._counts_of(batch)
        pieces = [*zip(parts_of(batch), counts, strict=True)]
        found, skipped = self._actions.update(self, optimizer, loss, pieces, stepping)
        values = found.values
        if skipped is not None:
            self.log({"skipped": Sum(skipped)})
        if Carry in map(type, values.values()):
            self._carried += self._actions.carry(values)
        self.values.update(values)
        for name, count in found.denominators.items():
            self.denominators.append((values[name], count))
        return values

    def _counts_of(self, batch: Any) -> list[int | None]:
        """A batch that was made from the step's own counts for nothing wherever that does."""
        counts = [count_samples(part) for part in parts_of(batch)]
        if len(counts) != len(self._counts) or self._actions.zipped:
            return counts
        return [own if own == 0 or count is None else count for own, count in zip(self._counts, counts, strict=True)]
