"""Learning-rate schedules. Each gives a factor on the optimizer's own learning rates; `floor` is the least factor."""

import copy
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from treadle._torch import eager
from treadle.engine.best import score_of
from treadle.engine.checkpoint.code import digest
from treadle.errors import UsageError
from treadle.metrics.aggregates import Mean, join
from treadle.metrics.host_queue import HostQueue
from treadle.metrics.plateau import has_stalled
from treadle.metrics.values import as_aggregate
from treadle.metrics.window import Gather
from treadle.runs.run import parse_rule


class Schedule:
    needs_total = False
    needs_validation = False

    def begin(self) -> "Schedule":
        """The object that one run will use and change."""
        return copy.copy(self)

    def factor_at(self, step: Any, total: Any) -> float | None:
        """The factor for a step that is about to run, or None if the schedule has set the learning rates itself."""
        raise NotImplementedError

    def after_step(self, step: Any, gather: Gather) -> None:
        pass

    def after_validation(self, step: Any, scores: Mapping[str, Any]) -> None:
        pass

    def describe(self) -> Any:
        return repr(self)

    def state_dict(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name.startswith("_")}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state)


@dataclass
class Cosine(Schedule):
    """A linear rise over `warmup` steps (or, below 1, that share of the run), then half a cosine down to `floor`."""

    warmup: float = 0
    floor: float = 0.0
    needs_total = True

    def __post_init__(self) -> None:
        if not (self.warmup >= 0 and 0 <= self.floor <= 1):
            raise UsageError(
                f"{self} needs a warmup of at least 0, and a floor from 0 to 1 (a share of the learning rate)"
            )

    def factor_at(self, step: Any, total: Any) -> float:
        warmup = round(self.warmup * total if self.warmup < 1 else self.warmup)
        if step.number <= warmup:
            return step.number / warmup
        return self.floor + (1 - self.floor) * self._fall(min(1, (step.number - 1 - warmup) / max(1, total - warmup)))

    def _fall(self, share: float) -> float:
        return (1 + math.cos(math.pi * share)) / 2


class Linear(Cosine):
    """A linear rise over `warmup` steps, then a straight line down to `floor`."""

    def _fall(self, share: float) -> float:
        return 1 - share


@dataclass
class OfProgress(Schedule):
    function: Callable[[float], float]
    needs_total = True

    def factor_at(self, step: Any, total: Any) -> float:
        return float(self.function(step.progress))

    def describe(self) -> Any:
        return digest(self.function)


@dataclass
class Plateau(Schedule):
    """Multiply the learning rate by `factor` once more than `patience` validations in a row bring no new best."""

    metric: str = "min:valid/loss"
    patience: int = 2
    factor: float = 0.1
    floor: float = 0.0
    needs_validation = True

    def __post_init__(self) -> None:
        parse_rule(_rule(self.metric))
        if not (0 < self.factor < 1 and self.patience >= 0 and 0 <= self.floor <= 1):
            raise UsageError(f"{self} needs a factor between 0 and 1, a patience from 0 and a floor from 0 to 1")
        self._factor, self._best, self._waited = 1.0, math.inf, 0

    def factor_at(self, step: Any, total: Any) -> float:
        return self._factor

    def after_validation(self, step: Any, scores: Mapping[str, Any]) -> None:
        score = score_of(_rule(self.metric), scores)
        self._best, self._waited = (score, 0) if score < self._best else (self._best, self._waited + 1)
        if self._waited > self.patience:
            self._factor, self._waited = max(self.floor, self._factor * self.factor), 0


@dataclass
class Stall(Schedule):
    """Multiply the learning rate by `factor` when the last `window` values of `metric` show no fall, by the slope test.

    The metric is one of each step's values, or a validation score such as "valid/loss".
    With `cuts`, the stall after that many cuts finishes the run. Values from an accelerator are tested a step later.
    """

    window: int = 2000
    factor: float = 0.1
    floor: float = 0.0
    metric: str = "loss"
    cuts: int | None = None

    def __post_init__(self) -> None:
        if not (0 < self.factor < 1 and self.window >= 3 and 0 <= self.floor <= 1):
            raise UsageError(f"{self} needs a factor between 0 and 1, a window of at least 3 and a floor from 0 to 1")
        self.sign, self.name = parse_rule(_rule(self.metric))
        self.needs_validation = self.name.startswith("valid/")
        self._factor, self._cuts, self._seen, self._late = 1.0, 0, False, False
        self.queue = HostQueue()
        self._series: list[float] = []
        self._waiting: list[Any] = []  # each step's total and count

    def begin(self) -> Schedule:
        return copy.deepcopy(self)

    def factor_at(self, step: Any, total: Any) -> float:
        return self._factor

    def after_step(self, step: Any, gather: Gather) -> None:
        if self.needs_validation:
            return
        name, interval = self.name.removeprefix("train/"), max(1, self.window // 200)
        if self._late and (step.number - 1) % interval == 0:  # the device has this step to work on meanwhile
            self._test_waiting(step, gather)
        if (value := step.values.get(name)) is not None:
            on_device = self.queue.put(None if step.samples == 0 else as_aggregate(name, value, step.count_of(value)))
            self._late, self._seen = self._late if self._seen else any(gather(on_device)), True
        if step.number % interval == 0:
            if not self._seen:
                raise UsageError(f"Stall watches {name!r}, but the step's values are {list(step.values)}")
            if not self._late:
                self._test_waiting(step, gather)

    def _receive(self) -> None:
        for item in self.queue.take():
            mean = Mean(0, 0) if item is None else join([item], self.name)
            self._waiting.append(mean.parts if type(mean) is Mean else (mean.value, 1))

    def state_dict(self) -> dict[str, Any]:
        self._receive()
        return super().state_dict()

    def _test_waiting(self, step: Any, gather: Gather) -> None:
        self._receive()
        waiting, self._waiting = [(float(total), float(count)) for total, count in self._waiting], []
        sums = torch.tensor(gather(waiting), dtype=torch.float64).sum(0).tolist()
        self._test(step, [self.sign * total / count for total, count in sums if count])

    def after_validation(self, step: Any, scores: Mapping[str, Any]) -> None:
        if self.needs_validation:
            self._test(step, [score_of(_rule(self.metric), scores)])

    def _test(self, step: Any, fresh: list[float]) -> None:
        self._series = (self._series + list(filter(math.isfinite, fresh)))[-self.window :]
        if len(self._series) == self.window and has_stalled(self._series, self.window):
            if self._cuts == self.cuts:
                step.stop(f"{self.name} has stalled")
            else:
                self._factor, self._cuts = max(self.floor, self._factor * self.factor), self._cuts + 1
                del self._series[: 400 + self.window // 10]


class PerStep(Schedule):
    """A torch scheduler that is stepped between steps."""

    def __init__(self, scheduler: LRScheduler) -> None:
        if isinstance(scheduler, ReduceLROnPlateau):
            raise UsageError("ReduceLROnPlateau needs scores: use treadle.Plateau, which follows the validations")
        if not hasattr(scheduler, "optimizer"):
            raise UsageError(f"{type(self).__name__} takes a torch scheduler, not {scheduler!r}")
        self.scheduler = scheduler
        self._taken = 0

    def factor_at(self, step: Any, total: Any) -> None:
        while self._taken < self._due(step):
            self.scheduler.step()
            self._taken += 1

    def _due(self, step: Any) -> int:
        return int(step.number) - 1

    def describe(self) -> Any:
        return described(self.scheduler) | {"type": f"{type(self).__name__}({type(self.scheduler).__name__})"}

    def state_dict(self) -> dict[str, Any]:
        return {"taken": self._taken, "scheduler": copy.deepcopy(self.scheduler.state_dict())}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._taken = state["taken"]
        self.scheduler.load_state_dict(state["scheduler"])


class PerEpoch(PerStep):
    """A torch scheduler that is stepped between epochs."""

    def _due(self, step: Any) -> int:
        return int(step.epoch) - 1


def _rule(metric: str) -> str:
    return metric if ":" in metric else f"min:{metric}"


def described(scheduler: Any) -> dict[str, Any]:
    """The settings of a torch scheduler that has not begun, less those that only follow from the optimizer's."""
    return {name: value for name, value in scheduler.state_dict().items() if name not in ("base_lrs", "_last_lr")} | {
        "type": type(scheduler).__name__,
        "lr_lambdas": [digest(function) for function in getattr(scheduler, "lr_lambdas", ())] or None,
        "_schedulers": dict(enumerate(map(described, eager.chained_schedulers(scheduler)))),
    }


def as_schedule(schedule: Any) -> Schedule:
    if isinstance(schedule, Schedule):
        return schedule.begin()
    if isinstance(schedule, LRScheduler):
        name = type(schedule).__name__
        raise UsageError(f"say when {name} should step: treadle.PerStep(scheduler) or treadle.PerEpoch(scheduler)")
    if isinstance(schedule, type) or not callable(schedule):
        raise UsageError(f"{schedule!r} is no schedule: give one such as treadle.Cosine(), or a function of progress")
    return OfProgress(schedule)
