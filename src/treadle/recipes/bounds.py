"""Checks that a command's settings lie in their ranges."""

import re
from collections.abc import Callable
from typing import Any

from treadle.errors import UsageError

MAX_CLASSES = 1_000_000


class Bounded:
    """Each method refuses the first of the named settings that is set and out of range. NaN is in no range."""

    def at_least(self, least: float, *names: str) -> None:
        self._require(lambda value: value >= least, f"at least {least}", names)

    def below(self, limit: float, *names: str) -> None:
        self._require(lambda value: value < limit, f"below {limit}", names)

    def within(self, least: float, most: float, *names: str) -> None:
        self._require(lambda value: least <= value <= most, f"from {least} to {most}", names)

    def _require(self, holds: Callable[[Any], bool], wanted: str, names: tuple[str, ...]) -> None:
        for name in names:
            if (value := getattr(self, name)) is not None and not holds(value):
                raise UsageError(f"--{name.replace('_', '-')} must be {wanted}, not {value}")


def image_shape(text: str) -> tuple[int, int, int]:
    """Channels, height and width, from an --input such as 3x32x32."""
    match = re.fullmatch(r"(\d{1,4})x(\d{1,4})x(\d{1,4})", text.strip().lower())
    if not match or not all(map(int, match.groups())):
        raise UsageError(f"--input must be like 3x32x32, with each number from 1 to 9999, not {text!r}")
    return int(match[1]), int(match[2]), int(match[3])
