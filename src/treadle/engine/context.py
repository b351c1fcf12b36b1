"""The little that every part of the engine may know of a run."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar

import torch

from treadle.engine.backend.distributed import Ranks
from treadle.engine.counts import denominator_in_graph
from treadle.engine.keywords import Precision
from treadle.metrics.values import frozen

Function = TypeVar("Function", bound=Callable[..., Any])


class Timer:
    """Parts name their stretches of time here. This one measures nothing, and costs nothing; `Profile` measures."""

    enabled = False

    def timed(self, part: str, function: Function) -> Function:
        return function

    @contextmanager
    def span(self, part: str) -> Iterator[None]:
        yield


@dataclass(frozen=True)
class Context:
    device: torch.device
    ranks: Ranks
    seed: int
    precision: Precision
    plain: bool
    """No speed-up at all."""
    say: Callable[[str], None]
    timer: Timer


@dataclass
class Progress:
    """Where the run is. The loop moves it on, and the other parts read it."""

    limit: tuple[float, float]
    """In epochs, and in steps."""
    step: int = 0
    epoch: int = 1
    total: int | None = None
    stop_reason: str | None = None
    """Why the run will finish when this step ends."""
    finished: bool = False
    follows_progress: bool = False
    """Whether anything has read `step.progress`, so that the run's length shapes its training."""

    def at_limit(self, whole_epochs: int) -> bool:
        return whole_epochs >= self.limit[0] or self.step >= self.limit[1]

    def state_dict(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("step", "epoch", "total", "limit", "follows_progress")}


class StepRecord:
    """What the parts see of a step. `Step` adds what the loop's body can do."""

    def __init__(self, number: int, epoch: int, samples: int | None) -> None:
        self.number, self.epoch, self.samples = number, epoch, samples
        self.values: dict[str, Any] = {}
        self.events: set[str] = set()
        self.clock = 0.0
        """Seconds since this process began to train. It is set between steps, and is the same on all ranks."""
        self.denominators: list[tuple[Any, Any]] = []
        """Each value that is a mean over something else than the samples, with its count."""

    def count_of(self, value: Any) -> Any:
        """How much a 0-d value of this step weighs."""
        for mean, count in self.denominators:
            if mean is value and self.samples != 0:
                return count
        return self.samples

    def frozen(self, value: Any) -> Any:
        """A value cut off from the graph, which weighs as it did."""
        count, copy = denominator_in_graph(value), frozen(value)
        self.denominators.append((copy, self.count_of(value) if count is None else count))
        return copy


@dataclass(frozen=True)
class Resume:
    """What a part needs to know, beside its own saved state, to continue."""

    changes: Mapping[str, Any]
    """The settings that differ from the checkpoint's, by name."""
    same_machine: bool
    same_length: bool
    inherited: list[Any] = field(default_factory=list)
    """The part's states whose unwritten sums this rank takes over: its own, unless the number of ranks has changed."""


class Stateful(Protocol):
    """A checkpoint holds each such part's state under a name that never changes."""

    def state_dict(self) -> Any: ...

    def load_state_dict(self, state: Any, resume: Resume) -> None: ...
