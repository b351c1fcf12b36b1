"""When to log, validate, save or write a monitor."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Integral
from typing import Any

from treadle.errors import UsageError

EVENTS = ("start", "resume", "step", "epoch", "validation", "best", "interrupt", "error", "end")


class Trigger:
    def fires(self, step: Any, since: float) -> bool:
        """Whether it is due at this step. `since` is the clock's reading when it last was."""
        raise NotImplementedError

    def earliest(self, number: int) -> float:
        """The first step after `number` at which it could fire without an epoch's end, a validation or the clock."""
        return number + 1

    def __or__(self, other: Any) -> "Trigger":
        return Joined(any, self, as_trigger(other))

    def __and__(self, other: Any) -> "Trigger":
        return Joined(all, self, as_trigger(other))

    __ror__ = __or__
    __rand__ = __and__


@dataclass(frozen=True)
class Every(Trigger):
    """Every so many steps, epochs or minutes. Several of them fire on any."""

    steps: int | None = None
    epochs: int | None = None
    minutes: float | None = None

    def __post_init__(self) -> None:
        counts = [count for count in (self.steps, self.epochs) if count is not None]
        whole = all(isinstance(count, Integral) and count >= 1 for count in counts)
        if not whole or (self.minutes is None and not counts) or (self.minutes is not None and not self.minutes > 0):
            raise UsageError(f"{self} needs whole steps or epochs of at least 1, or minutes above 0")

    def fires(self, step: Any, since: float) -> bool:
        return "step" in step.events and bool(
            (self.steps and step.number % self.steps == 0)
            or (self.epochs and step.ends_epoch and step.epoch % self.epochs == 0)
            or (self.minutes and step.clock - since >= 60 * self.minutes)
        )

    def earliest(self, number: int) -> float:
        if self.minutes and self.minutes < 0.1:  # the clock is otherwise read only a few times in a second
            return number + 1
        return (number // self.steps + 1) * self.steps if self.steps else math.inf

    def __repr__(self) -> str:
        return "Every(" + ", ".join(f"{unit}={count}" for unit, count in vars(self).items() if count) + ")"


class At(Trigger):
    """After these steps, and at the end of these epochs. Step 0 is before training."""

    def __init__(self, *steps: int, epochs: tuple[int, ...] = ()) -> None:
        if not all(isinstance(number, Integral) and number >= 0 for number in (*steps, *epochs)):
            raise UsageError(f"At takes step numbers from 0, as in At(0, 100), not {steps}")
        self.steps, self.epochs = frozenset(steps), frozenset(epochs)

    def fires(self, step: Any, since: float) -> bool:
        due = step.number in self.steps or (step.ends_epoch and step.epoch in self.epochs)
        return due and ("step" in step.events or "start" in step.events)

    def earliest(self, number: int) -> float:
        return min((step for step in self.steps if step > number), default=math.inf)

    def __repr__(self) -> str:
        return f"At(*{sorted(self.steps)}, epochs={tuple(sorted(self.epochs))})"


@dataclass(frozen=True)
class On(Trigger):
    """When one of `EVENTS` happens."""

    event: str

    def __post_init__(self) -> None:
        if self.event not in EVENTS:
            raise UsageError(f"there is no event {self.event!r}; the events are {', '.join(EVENTS)}")

    def fires(self, step: Any, since: float) -> bool:
        return self.event in step.events

    def earliest(self, number: int) -> float:
        return number + 1 if self.event == "step" else math.inf


class Joined(Trigger):
    def __init__(self, rule: Callable[[Any], bool], *triggers: Trigger) -> None:
        self.rule, self.triggers = rule, triggers

    def fires(self, step: Any, since: float) -> bool:
        return self.rule([trigger.fires(step, since) for trigger in self.triggers])

    def earliest(self, number: int) -> float:
        return min(trigger.earliest(number) for trigger in self.triggers)

    def __repr__(self) -> str:
        return "(" + (" | " if self.rule is any else " & ").join(map(repr, self.triggers)) + ")"


class Predicate(Trigger):
    def __init__(self, test: Callable[[Any], Any]) -> None:
        self.test = test

    def fires(self, step: Any, since: float) -> bool:
        return "step" in step.events and bool(self.test(step))

    def __repr__(self) -> str:
        return getattr(self.test, "__qualname__", type(self.test).__name__)


def as_trigger(when: Any) -> Trigger:
    if isinstance(when, Trigger):
        return when
    if when is None or (isinstance(when, Integral) and when == 0):
        return At()
    if isinstance(when, Integral):
        return Every(steps=int(when))
    if callable(when):
        return Predicate(when)
    raise UsageError(f"{when!r} is no trigger: give a number of steps, Every, At, On or a function of the step")


class Alarm:
    """One use of a trigger, with its own clock."""

    def __init__(self, when: Any) -> None:
        self.trigger = as_trigger(when)
        self._since = 0.0

    def __call__(self, step: Any) -> bool:
        if self.trigger.fires(step, self._since):
            self._since = step.clock
            return True
        return False
