"""What cars, pedestrians, lights and houses look like."""

import math
from functools import lru_cache

import numpy as np

from treadle.recipes.driving.sim.camera import BUILDING, PEDESTRIAN, POLE, SIGN, VEHICLE, Band, Box
from treadle.recipes.driving.sim.layout import LANE, MOUTH, beside, outward
from treadle.recipes.driving.sim.looks import Colour
from treadle.recipes.driving.sim.traffic import Traffic, colour

_DARK, _GLASS, _SKIN = (25, 25, 28), (45, 60, 75), (215, 170, 140)
_LAMPS = {
    "red": Band(2.7, 3.6, (255, 30, 25)),
    "amber": Band(2.35, 3.25, (255, 190, 20)),
    "green": Band(2.0, 2.9, (30, 255, 110)),
}
_HOUSING = [Band(2.0, 3.6, _DARK)]
POLES = [
    Box(POLE, beside(arm, MOUTH, LANE + 1.2), outward(arm), 0.2, 0.2, [Band(0, 2.0, (70, 70, 70))]) for arm in range(4)
]


def road_users(traffic: Traffic, within: float = math.inf) -> list[Box]:
    """The other cars and the pedestrians that are this near to the driver."""
    here = traffic.ego.place
    return [
        Box(VEHICLE, car.place, car.forward, 5.0, 2.0, _bodywork(car.colour))
        for car in traffic.cars
        if abs(car.place - here) <= within
    ] + [
        Box(PEDESTRIAN, walker.place, outward(walker.arm), 0.6, 0.6, _clothes(walker.colour))
        for walker in traffic.walkers
        if abs(walker.place - here) <= within
    ]


@lru_cache(4096)
def _bodywork(paint: Colour) -> list[Band]:
    return [Band(0, 0.35, _DARK), Band(0.35, 1.0, paint), Band(1.0, 1.4, _GLASS), Band(1.4, 1.6, paint)]


@lru_cache(4096)
def _clothes(shirt: Colour) -> list[Band]:
    return [Band(0, 0.85, _GLASS), Band(0.85, 1.5, shirt), Band(1.5, 1.8, _SKIN)]


def lights(traffic: Traffic) -> list[Box]:
    boxes = []
    for arm, pole in enumerate(POLES):
        lamp = _LAMPS[traffic.lights.signal(arm)]
        boxes += [pole, Box(SIGN, pole.place, pole.forward, 0.3, 1.2, _HOUSING, lamp)]
    return boxes


def houses(random: np.random.Generator) -> list[Box]:
    plots = [(arm, distance, right) for arm in range(4) for distance in (30, 46, 62) for right in (-15, 15)]
    boxes = []
    for arm, distance, right in plots:
        if random.random() < 0.6:
            length, width, height = random.uniform((6, 6, 4), (12, 10, 9)).tolist()
            bands = [Band(0, height, colour(random, 110, 200))]
            boxes.append(Box(BUILDING, beside(arm, distance, right), outward(arm), length, width, bands))
    return boxes
