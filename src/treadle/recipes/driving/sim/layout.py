"""Where things are at highway-env's intersection.

A place is a complex number, with the centre at 0. As in CARLA, angles grow clockwise, so `1j * forward` points right.
Traffic on arm k comes from the direction `outward(k)`.
"""

import math
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache
from itertools import pairwise

import numpy as np

from treadle.errors import needs_extra
from treadle.recipes.driving.sim.interface import LEFT, RIGHT, STRAIGHT

with needs_extra("driving"):
    from highway_env.envs.intersection_env import IntersectionEnv

LANE = 4.0
SIDEWALK = 3.0
MOUTH = 11.0
"""From the centre to where the arms begin. The lights stand here."""
STOP_LINE = 14.0
ARM = 100.0
SPACING = 0.25
_EXITS = {LEFT: 1, STRAIGHT: 2, RIGHT: 3}


def outward(arm: int) -> complex:
    return 1j ** (arm + 1)


def beside(arm: int, distance: float, right: float) -> complex:
    """A place on an arm, by its distance from the centre and how far it is to the right of arriving traffic."""
    return outward(arm) * complex(distance, -right)


def beyond_kerb(places: np.ndarray) -> np.ndarray:
    """The distance from the road's edge, negative on the road."""
    x, y = abs(places.real), abs(places.imag)
    corner = MOUTH - LANE - np.hypot(MOUTH - x, MOUTH - y)
    return np.where(in_junction(places), corner, np.minimum(x, y) - LANE)


def in_junction(places: np.ndarray, reach: float = MOUTH) -> np.ndarray:
    return np.maximum(abs(places.real), abs(places.imag)) < reach


def against_traffic(places: np.ndarray, forward: complex) -> np.ndarray:
    """Which places are in a lane whose traffic comes towards a car that faces `forward`."""
    flow = np.where(abs(places.real) > abs(places.imag), np.sign(places.imag), -1j * np.sign(places.real))
    return ((flow / forward).real < 0) & ~in_junction(places) & (beyond_kerb(places) < 0)


@dataclass(frozen=True, eq=False)
class Path:
    """The middle of the lanes from one arm's far end to another's. The junction begins ARM metres along it."""

    arm: int
    points: np.ndarray
    length: float

    @cached_property
    def _listed(self) -> list[complex]:
        """For one point at a time, Python's numbers are several times as fast as numpy's."""
        return list(self.points.tolist())

    def at(self, along: float) -> complex:
        index = min(int(along / SPACING), len(self._listed) - 2)
        first, second = self._listed[index : index + 2]
        return first + (second - first) * (along / SPACING - index)

    def forward(self, along: float) -> complex:
        chord = self.at(along + SPACING) - self.at(along)
        return chord / abs(chord)

    def locate(self, place: complex) -> tuple[float, float]:
        """How far along the path a place is, and how far from it."""
        distances = abs(self.points - place)
        nearest = int(distances.argmin())
        return nearest * SPACING, float(distances[nearest])

    def first_ahead(self, along: float, places: list[complex], width: float, reach: float) -> float:
        """The distance to the first place within `width` of the path, from the bumper on; infinite if there is none."""
        stretch = _stretch(self, round(along / SPACING), width, reach)
        left, right, top, bottom = stretch.box
        found = math.inf
        for place in places:
            if left < place.real < right and top < place.imag < bottom and (gap := _gap(stretch, place)) < found:
                found = gap
        return found


@dataclass(frozen=True, eq=False)
class _Stretch:
    points: np.ndarray
    width: float
    box: tuple[float, float, float, float]


@cache
def _stretch(path: Path, start: int, width: float, reach: float) -> _Stretch:
    points = path.points[start : start + int(reach / SPACING)]
    # A path bends one way, by a right angle at most, so its ends span the box that holds it.
    first, last = complex(points[0]), complex(points[-1])
    (left, right), (top, bottom) = sorted((first.real, last.real)), sorted((first.imag, last.imag))
    return _Stretch(points, width, (left - width, right + width, top - width, bottom + width))


@lru_cache(8192)  # in a queue, the same question comes at every tick
def _gap(stretch: _Stretch, place: complex) -> float:
    distances = abs(stretch.points - place)
    nearest = int(distances.argmin())
    return nearest * SPACING if distances[nearest] < stretch.width and nearest * SPACING > 2.5 else math.inf


@cache
def paths() -> dict[tuple[int, int], Path]:
    """By arm and turn."""
    network = IntersectionEnv({"initial_vehicle_count": 0}).road.network
    found = {}
    for arm in range(4):
        for turn, offset in _EXITS.items():
            exit_ = (arm + offset) % 4
            nodes = [f"o{arm}", f"ir{arm}", f"il{exit_}", f"o{exit_}"]
            points, length = [], 0.0
            for start, end in pairwise(nodes):
                lane = network.get_lane((start, end, 0))
                distances = np.arange(-length % SPACING, lane.length, SPACING)
                points += [complex(*lane.position(along, 0)) for along in distances]
                length += float(lane.length)
            found[arm, turn] = Path(arm, np.array(points), length)
    return found
