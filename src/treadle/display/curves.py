"""A run's columns, and curves thinned for drawing."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

MOST_LINES = 12
"""A logged vector up to this long is a line for each element. Other arrays are shown as they last were."""
DENSE = 400
"""A curve with more points than this also gets a line of local means."""


@dataclass
class Column:
    steps: list[int] = field(default_factory=list)
    values: list[Any] = field(default_factory=list)


@dataclass
class Logged:
    """What a run has logged, by kind and name."""

    numbers: dict[str, list["Curve"]] = field(default_factory=dict)
    arrays: dict[str, tuple[int, Any]] = field(default_factory=dict)
    images: dict[str, Column] = field(default_factory=dict)
    texts: dict[str, Column] = field(default_factory=dict)
    forked_at: int = 0
    """Up to this step, the rows are a parent's."""


@dataclass(frozen=True)
class Curve:
    steps: np.ndarray
    values: np.ndarray
    """NaN where the logged number was not finite."""
    element: str = ""
    """Such as "[2]", for one element of a vector."""

    def split(self, step: int) -> tuple["Curve", "Curve"]:
        """Up to a step, and after it. The second begins where the first ends, so that they join."""
        cut = int(np.searchsorted(self.steps, step, "right"))
        rest = max(0, cut - 1) if cut < len(self.steps) else cut
        return Curve(self.steps[:cut], self.values[:cut]), Curve(self.steps[rest:], self.values[rest:])

    def thinned(self, most: int) -> "Curve":
        """At most `most` true points: the ends, and each stretch's highest, lowest and first gap. So spikes stay."""
        if len(self.values) <= most:
            return self
        gaps = bool(np.isnan(self.values).any())
        table = _stretches(self.values, max(1, (most - 2) // (2 + gaps)), self.values[-1])
        missing = np.isnan(table)
        picks = [np.where(missing, -np.inf, table).argmax(1), np.where(missing, np.inf, table).argmin(1)]
        places = np.array([*picks, missing.argmax(1)] if gaps else picks) + np.arange(len(table)) * table.shape[1]
        last = len(self.values) - 1
        kept = np.unique(np.append(places.clip(max=last), [0, last]))
        return Curve(self.steps[kept], self.values[kept], self.element)

    def means(self, most: int) -> "Curve":
        """The mean of each stretch."""
        finite = ~np.isnan(self.values)
        if not finite.any():
            return Curve(self.steps[:0], self.values[:0])
        steps, values = (np.nanmean(_stretches(part[finite], most, np.nan), 1) for part in (self.steps, self.values))
        return Curve(steps.round().astype(np.int64), values)

    def points(self) -> dict[str, list[Any]]:
        return {"x": self.steps.tolist(), "y": list(map(_short, self.values.tolist()))}


def _short(value: float) -> float | None:
    """To six digits, but a count keeps all of its own."""
    return None if value != value else value if value.is_integer() else float(f"{value:.6g}")


def _stretches(values: np.ndarray, most: int, filler: float) -> np.ndarray:
    """The values as up to `most` rows of one length."""
    width = -(-len(values) // most)
    return np.append(values, [filler] * (-len(values) % width)).reshape(-1, width)
