"""The lights, the other cars and the pedestrians."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np

from treadle.recipes.driving.sim import expert
from treadle.recipes.driving.sim.interface import FOLLOW, TICK, TURNS, Intentions
from treadle.recipes.driving.sim.layout import ARM, LANE, MOUTH, STOP_LINE, Path, beside, in_junction, outward, paths
from treadle.recipes.driving.sim.looks import Colour
from treadle.recipes.driving.sim.settings import Density

Signal = Literal["green", "amber", "red"]
CARS_AND_WALKERS = {"empty": (0, 0), "regular": (8, 6), "dense": (20, 14)}
AT_STOP_LINE = ARM + MOUTH - STOP_LINE - expert.HALF_CAR
"""How far along its path a car is when its bumper reaches the line."""
_WAITING_PLACE = LANE + 1.8
_RANGE = 70.0


@dataclass
class Car:
    path: Path
    turn: int
    along: float
    place: complex
    forward: complex
    speed: float = 0.0
    colour: Colour = (0, 0, 0)

    @classmethod
    def on(cls, arm: int, turn: int, along: float, colour: Colour = (0, 0, 0)) -> "Car":
        path = paths()[arm, turn]
        return cls(path, turn, along, path.at(along), path.forward(along), colour=colour)

    @property
    def command(self) -> int:
        return self.turn if ARM - 20 < self.along < self.path.length - ARM else FOLLOW


@dataclass
class Walker:
    """Crosses one arm back and forth, and rests on each sidewalk."""

    arm: int
    distance: float
    right: float
    pace: float
    rest: float
    colour: Colour

    def __post_init__(self) -> None:
        self.place = beside(self.arm, self.distance, self.right)

    def step(self, cars: list[Car], random: np.random.Generator) -> None:
        place = self.place
        if abs(self.right) >= _WAITING_PLACE and self.right * self.pace < 0:
            self.rest -= TICK
            if self.rest > 0 or any(car.speed > 1 and abs(car.place - place) < 15 for car in cars):
                return
        for car in cars:
            if abs(place - car.place) > 4:
                continue
            offset = (place - car.place) / car.forward
            alongside = -3 < offset.real < 3.5 and abs(offset.imag) < 1.7
            if alongside and offset.imag * (-1j * outward(self.arm) * self.pace / car.forward).imag < 0:
                self.pace = -self.pace  # waiting instead could leave both waiting for the other
                return
        self.right += self.pace * TICK
        self.place = beside(self.arm, self.distance, self.right)
        if abs(self.right) >= _WAITING_PLACE and self.right * self.pace > 0:
            self.pace, self.rest = -self.pace, random.uniform(5, 25)


class Lights:
    """One arm has green at a time, and only once the junction is clear. The main arm has every other turn."""

    def __init__(self, main: int, random: np.random.Generator) -> None:
        self._main, self._random = main, random
        self._arm = main
        self._signal: Signal = "green"
        self._left = 0.0
        for _ in range(random.integers(200, 600)):
            self.step(clear=True)

    def signal(self, arm: int) -> Signal:
        return self._signal if arm == self._arm else "red"

    def step(self, clear: bool) -> None:
        self._left -= TICK
        if self._left > 0:
            return
        if self._signal == "green":
            self._signal, self._left = "amber", 2.0
        elif self._signal == "amber":
            self._signal, self._left = "red", 0.5
        elif clear and self._arm == self._main:
            self._arm = (self._main + int(self._random.integers(1, 4))) % 4
            self._signal, self._left = "green", self._random.uniform(2, 4)
        elif clear:
            self._arm, self._signal, self._left = self._main, "green", self._random.uniform(8, 12)


class Traffic:
    """Other cars keep to the middle of their lanes, and use the expert's pedals."""

    def __init__(self, ego: Car, density: Density, random: np.random.Generator) -> None:
        self.ego, self._random = ego, random
        self.lights = Lights(ego.path.arm, random)
        cars, walkers = CARS_AND_WALKERS[density]
        self.cars: list[Car] = []
        while len(self.cars) < cars:
            gap = random.uniform(12, _RANGE)
            if car := self._new_car(ARM - gap if random.random() < 0.6 else ARM + 2 * MOUTH + gap - 10):
                self.cars.append(car)
        self.walkers = [self._new_walker() for _ in range(walkers)]

    def intentions(self, car: Car) -> Intentions:
        return expert.intentions(self._to_light(car), self._to_vehicle(car), self._to_walker(car))

    def _to_light(self, car: Car) -> float:
        signal, room = self.lights.signal(car.path.arm), AT_STOP_LINE - car.along
        too_late = room < 0 or (signal == "amber" and car.speed**2 > 1.5 * expert.BRAKES * room)
        return math.inf if signal == "green" or too_late else ARM - car.along

    def _to_vehicle(self, car: Car) -> float:
        others = [other.place for other in (self.ego, *self.cars) if other is not car]
        return car.path.first_ahead(car.along, others, width=2.8, reach=33)

    def _to_walker(self, car: Car) -> float:
        walkers = [walker.place for walker in self.walkers if -_WAITING_PLACE < walker.right < _WAITING_PLACE]
        return car.path.first_ahead(car.along, walkers, width=3.0, reach=39)

    def _held(self, car: Car) -> bool:
        """Whether it stands and will not start. That is so for most cars, and quicker to tell than their pedals."""
        return not car.speed and (
            self._to_light(car) < expert.STOP_FOR_LIGHT or self._to_vehicle(car) < expert.STOP_FOR_VEHICLE
        )

    def step(self) -> None:
        everyone = [self.ego, *self.cars]
        past_line = in_junction(np.array([car.place for car in everyone]), STOP_LINE + expert.HALF_CAR)
        self.lights.step(clear=not past_line.any())
        for walker in self.walkers:
            walker.step(everyone, self._random)
        for index, car in enumerate(self.cars):
            if car.along > car.path.length - ARM + _RANGE:
                self.cars[index] = self._new_car(ARM - _RANGE) or car
                continue
            if self._held(car):
                continue
            throttle, brake = expert.pedals(car.speed, car.command, self.intentions(car))
            car.along += car.speed * TICK
            car.speed += expert.acceleration(car.speed, throttle, brake) * TICK
            car.place, car.forward = car.path.at(car.along), car.path.forward(car.along)

    def _new_car(self, along: float) -> Car | None:
        """A car on any path, unless its place is taken."""
        car = Car.on(int(self._random.integers(4)), TURNS[self._random.integers(3)], along, colour(self._random))
        offsets = [(other.place - car.place) / car.forward for other in (self.ego, *self.cars)]
        return None if any(abs(offset.real) < 10 and abs(offset.imag) < 3 for offset in offsets) else car

    def _new_walker(self) -> Walker:
        random, side = self._random, self._random.choice((-1, 1)).item()
        arm, distance, pace = int(random.integers(4)), random.uniform(STOP_LINE + 1, 55), random.uniform(1.3, 1.9)
        return Walker(arm, distance, side * _WAITING_PLACE, -side * pace, random.uniform(0, 15), colour(random))


def colour(random: np.random.Generator, low: int = 20, high: int = 236) -> Colour:
    red, green, blue = random.integers(low, high, 3).tolist()
    return red, green, blue
