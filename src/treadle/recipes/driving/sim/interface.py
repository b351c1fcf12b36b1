"""All that collecting and scoring know of a simulator. Units are metres, seconds and radians."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from treadle.recipes.driving.sim.settings import Density, Looks

TICK = 0.1
FOLLOW, LEFT, RIGHT, STRAIGHT = 2, 3, 4, 5
TURNS = (LEFT, RIGHT, STRAIGHT)
RANDOM = "random"
"""In place of a look's name: a new one is drawn for each frame. Only `collect --random-looks` asks for it."""


class Controls(NamedTuple):
    steer: float
    """From -1 to 1, right positive."""
    throttle: float
    brake: float


class Intentions(NamedTuple):
    """Each from 0 (stop) to 1 (clear)."""

    traffic_lights: float
    vehicle: float
    pedestrian: float


class View(NamedTuple):
    image: np.ndarray
    """RGB, uint8, 88x200x3."""
    mask: np.ndarray
    """CARLA 0.8's class ids, uint8, 88x200."""


@dataclass(frozen=True)
class Route:
    turn: int
    density: Density
    look: str
    held_out: bool
    """Routes that are held out and routes that are not never share a start or a goal."""
    seed: tuple[int, ...]
    """The simulator draws all else from this: start, goal, traffic and scenery."""


@dataclass(frozen=True)
class State:
    speed: float
    command: int
    intentions: Intentions
    waypoint: complex
    """A point of the route some metres on, seen from the car: real is ahead, imaginary is to the right."""
    to_goal: float
    """In a straight line."""
    route_length: float
    off_route: float
    sidewalk: float
    """The share of the car that is off the road."""
    opposite_lane: float
    """The share of the car that is in the oncoming lane."""
    collided: bool
    ran_red_light: bool


class Simulator(Protocol):
    def looks(self, group: Looks) -> list[str]:
        """The names of the weathers in a group. Only those that are "seen" are recorded for training."""

    def reset(self, route: Route) -> State:
        """Stand at the route's start."""

    def step(self, controls: Controls) -> State:
        """Drive for one TICK."""

    def view(self, yaw: float = 0.0) -> View:
        """What the front camera sees now, if turned to the right by `yaw`."""


Driver = Callable[[State, Callable[[], View]], Controls]
"""It is given the camera, not a picture, so that a driver which does not look costs no rendering."""
Drivers = Callable[[Sequence[State], Sequence[Callable[[], View]]], list[Controls]]
"""Drives several cars at once, each in a world of its own, so that a network gets batches."""


def one_by_one(driver: Driver) -> Drivers:
    return lambda states, cameras: list(map(driver, states, cameras))
