"""Weather and ground."""

from dataclasses import dataclass

import numpy as np

from treadle.recipes.driving.sim.settings import Looks

Colour = tuple[int, int, int]


@dataclass(frozen=True)
class Look:
    group: Looks
    sky: Colour
    haze: Colour
    ground: Colour
    road: Colour
    sidewalk: Colour
    line: Colour = (235, 235, 230)
    light: tuple[float, float, float] = (1.0, 1.0, 1.0)
    visibility: float = 400.0
    """The distance at which haze has replaced all but 1/e of a colour."""
    raindrops: int = 0

    def lit(self, colours: np.ndarray, distance: np.ndarray) -> np.ndarray:
        clear = np.exp(-distance / self.visibility)
        return np.clip(colours * self.light * clear + np.multiply(self.haze, 1 - clear), 0, 255)


LOOKS = {
    "noon": Look("seen", (95, 150, 230), (200, 220, 240), (80, 135, 65), (95, 95, 100), (175, 170, 160)),
    "rain": Look(
        "seen",
        (110, 115, 125),
        (150, 155, 160),
        (60, 100, 60),
        (60, 64, 72),
        (130, 130, 132),
        visibility=90,
        raindrops=70,
    ),
    "sunset": Look(
        "seen", (105, 95, 160), (245, 175, 120), (110, 120, 60), (100, 95, 95), (180, 165, 150), light=(1.0, 0.8, 0.65)
    ),
    "desert": Look(
        "seen", (130, 180, 235), (235, 225, 200), (205, 175, 120), (125, 120, 112), (190, 185, 180), line=(240, 210, 90)
    ),
    "snow": Look(
        "unseen", (190, 198, 210), (220, 224, 230), (232, 236, 242), (110, 112, 120), (190, 194, 200), visibility=70
    ),
    "wet dusk": Look(
        "unseen",
        (55, 55, 95),
        (135, 105, 110),
        (105, 85, 55),
        (75, 78, 95),
        (160, 140, 140),
        light=(0.7, 0.65, 0.75),
        visibility=110,
        raindrops=40,
    ),
    # No setting may be chosen by its score in these two.
    "frost": Look(
        "final", (200, 212, 205), (212, 222, 216), (206, 222, 214), (124, 130, 128), (182, 188, 180), visibility=60
    ),
    "storm": Look(
        "final",
        (40, 62, 66),
        (84, 108, 104),
        (70, 92, 50),
        (72, 80, 84),
        (140, 148, 138),
        light=(0.62, 0.72, 0.7),
        visibility=100,
        raindrops=60,
    ),
}


def random_look(random: np.random.Generator) -> Look:
    """Any sky and ground, with a greyish road that is darker than its sidewalk and its lines."""

    def tinted(low: float, high: float, tint: float) -> Colour:
        red, green, blue = (
            (random.uniform(low, high) + random.uniform(-tint, tint, 3)).clip(0, 255).astype(int).tolist()
        )
        return red, green, blue

    sky, haze, ground, road = tinted(50, 220, 50), tinted(80, 235, 35), tinted(60, 225, 50), tinted(50, 135, 12)
    sidewalk, line = tinted(max(road) + 25, 210, 15), tinted(200, 245, 35)
    red, green, blue = (random.uniform(0.55, 1.1) * random.uniform(0.85, 1.15, 3)).tolist()
    visibility, raindrops = 50 * 10 ** random.random(), max(0, int(random.integers(-100, 100)))
    return Look("seen", sky, haze, ground, road, sidewalk, line, (red, green, blue), visibility, raindrops)
