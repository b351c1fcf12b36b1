"""A driver who knows the route and the hazards, and the noise that makes it show how to recover."""

import math
from collections.abc import Callable, Iterator

import numpy as np

from treadle.recipes.driving.sim.interface import LEFT, RIGHT, TICK, Controls, Intentions, State, View

CRUISE, TURNING = 10.0, 5.5
FULL_LOCK = math.pi / 3
HALF_CAR = 2.5
ENGINE, BRAKES, DRAG = 4.0, 8.0, 0.15
STOP_FOR_LIGHT, STOP_FOR_VEHICLE, STOP_FOR_PEDESTRIAN = 10, 7.5, 12


def intentions(light: float, vehicle: float, pedestrian: float) -> Intentions:
    """The CARLA collector's rule, from the distance to each kind of hazard."""
    return Intentions(
        0.0 if light < STOP_FOR_LIGHT else min(light / 40, 1.0),
        0.0 if vehicle < STOP_FOR_VEHICLE else min(vehicle / 30, 1.0),
        0.0 if pedestrian < STOP_FOR_PEDESTRIAN else pedestrian / 70 if pedestrian <= 35 else 1.0,
    )


def pedals(speed: float, command: int, stops: Intentions) -> tuple[float, float]:
    target = (TURNING if command in (LEFT, RIGHT) else CRUISE) * min(stops)
    if target == 0:
        return 0.0, 1.0
    throttle, brake = DRAG * target / ENGINE + 0.4 * (target - speed), 0.4 * (speed - target - 1)
    return min(max(throttle, 0.0), 0.75), min(max(brake, 0.0), 1.0)


def acceleration(speed: float, throttle: float, brake: float) -> float:
    """Brakes stop a car, and never reverse it."""
    return max(ENGINE * throttle - BRAKES * brake - DRAG * speed, -speed / TICK)


def expert(state: State, camera: Callable[[], View]) -> Controls:
    # Pure pursuit for a bicycle whose centre slips: the angle that puts the waypoint on the centre's circle.
    point = state.waypoint
    wheel = math.atan2(4 * HALF_CAR * point.imag, abs(point) ** 2 + 2 * HALF_CAR * point.real)
    return Controls(min(max(wheel / FULL_LOCK, -1.0), 1.0), *pedals(state.speed, state.command, state.intentions))


def straight(state: State, camera: Callable[[], View]) -> Controls:
    return expert(state, camera)._replace(steer=0.0)


def pulses(share: float, random: np.random.Generator) -> Iterator[float]:
    """An offset for each tick: triangular pulses of 1 to 2.5 seconds, which fill `share` of the time."""
    while True:
        ticks = int(random.integers(10, 26))
        peak = random.choice((-1, 1)) * random.uniform(0.1, 0.3) if random.random() < share else 0.0
        yield from (peak * np.bartlett(ticks + 2)[1:-1]).tolist()


def lapses(share: float, random: np.random.Generator) -> Iterator[Intentions | None]:
    """For each tick, None or intentions that have nothing to do with the hazards. A lapse lasts 0.5 to 2 seconds."""
    while True:
        ticks, whim = int(random.integers(5, 21)), random.random()
        yield from [Intentions(whim, whim, whim) if random.random() < share else None] * ticks


def speeds(share: float, random: np.random.Generator) -> Iterator[float | None]:
    """For each frame, None or a speed to store in place of the car's. A fifth of those are 0.

    A network that only sees true speeds learns to keep them: it brakes late, and once it stands it never starts.
    """
    while True:
        speed = max(random.uniform(-CRUISE / 4, CRUISE), 0.0)
        yield speed if random.random() < share else None


def disturbed(controls: Controls, steering: float, push: float) -> Controls:
    """`push` acts on the pedals as on one lever, which has the throttle above 0 and the brake below."""
    steer, lever = np.clip((controls.steer + steering, controls.throttle - controls.brake + 3 * push), -1, 1).tolist()
    return Controls(steer, max(lever, 0.0), max(-lever, 0.0)) if push else controls._replace(steer=steer)
