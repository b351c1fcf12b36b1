"""The values that a sweep may give each setting, as written on the command line."""

import json
import math
import random
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from treadle.errors import UsageError

NUMBER = r"[-+]?(?:\d+(?:\.\d+)?|\.\d+)(?:[eE][-+]?\d+)?"
RANGE = re.compile(rf"(log:)?({NUMBER})\.\.({NUMBER})")


@dataclass(frozen=True)
class Choices:
    values: Sequence[Any]

    def __contains__(self, value: Any) -> bool:
        return value in self.values

    def draw(self, generator: random.Random) -> Any:
        return generator.choice(self.values)


@dataclass(frozen=True)
class Range:
    """Both ends are included. If both are integers, so are the values."""

    low: float
    high: float
    log: bool

    @property
    def whole(self) -> bool:
        return isinstance(self.low, int) and isinstance(self.high, int)

    def __contains__(self, value: Any) -> bool:
        return type(value) is (int if self.whole else float) and self.low <= value <= self.high

    def draw(self, generator: random.Random) -> float:
        low, high = (self.low - 0.5, self.high + 0.5) if self.whole else (self.low, self.high)
        if self.log:
            return self.nearest(math.exp(generator.uniform(math.log(low), math.log(high))))
        return self.nearest(generator.uniform(low, high))

    def nearest(self, value: float) -> float:
        """Six digits keep names and tables short, and draws the same on every machine."""
        rounded = min(max(round(value) if self.whole else float(f"{value:.6g}"), self.low), self.high)
        return rounded if self.whole else float(rounded)


Space = dict[str, Choices | Range]


def parse_space(words: Iterable[str]) -> Space:
    space: Space = {}
    for word in words:
        name, equals, text = word.partition("=")
        if not (name and equals and text):
            raise UsageError(f"{word!r} is not NAME=VALUES, such as lr=0.1,0.01 or depth=2..6 or lr=log:1e-4..1e-1")
        if name in space:
            raise UsageError(f"{name} is given twice; join its values with commas")
        space[name] = _range(word, match) if (match := RANGE.fullmatch(text)) else Choices(_values(word, text))
    return space


def _range(word: str, match: re.Match[str]) -> Range:
    if not all(math.isfinite(float(end)) for end in match.groups()[1:]):
        raise UsageError(f"{word}: a range needs finite ends")
    low, high = (int(end) if end.lstrip("+-").isdigit() else float(end) for end in match.groups()[1:])
    if low >= high or (match[1] and low <= 0):
        raise UsageError(f"{word}: a range runs from low to high, and a log range starts above 0")
    return Range(low, high, bool(match[1]))


def _values(word: str, text: str) -> list[Any]:
    """Split at commas. Each part is JSON if it reads as such, and otherwise text."""
    values, rest = [], text + ","
    while rest := rest.lstrip():
        try:
            value, end = json.JSONDecoder().raw_decode(rest)
        except (ValueError, RecursionError):
            end = 0
        if not (end and rest[end:].lstrip().startswith(",")):
            end = rest.index(",")
            value = rest[:end].strip()
            if not value or value[0] in '[{"' or value.startswith("log:") or RANGE.fullmatch(value):
                raise UsageError(f"{word[:200]}: cannot read {value[:40]!r} as one value; put text in double quotes")
            if re.fullmatch(r"[-+]?\.\d+", value):
                value = float(value)
        values.append(value)
        rest = rest[rest.index(",", end) + 1 :]
    return values
