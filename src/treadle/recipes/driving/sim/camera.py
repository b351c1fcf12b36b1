"""The CARLA collector's camera, after its crop and resize, over flat ground and upright boxes.

A pixel is red, green, blue and a class id, so one pass draws both the image and the mask.
"""

import math
from collections.abc import Iterable, Sequence
from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw

from treadle.recipes.driving.pictures import SIZE
from treadle.recipes.driving.sim.interface import View
from treadle.recipes.driving.sim.layout import LANE, SIDEWALK, STOP_LINE, beyond_kerb
from treadle.recipes.driving.sim.looks import Colour, Look

NOTHING, BUILDING, PEDESTRIAN, POLE, LINE, ROAD, PAVEMENT, VEGETATION, VEHICLE, SIGN = 0, 1, 4, 5, 6, 7, 8, 9, 10, 12
WIDTH, HEIGHT = SIZE
AHEAD, UP = 2.0, 1.4

_COS, _SIN = math.cos(math.radians(15)), math.sin(math.radians(15))
_FOCAL = 400 / math.tan(math.radians(50))  # in pixels of the 800x600 frame, of which rows 90 to 485 are kept
_FOCAL_X, _FOCAL_Y = _FOCAL * WIDTH / 800, _FOCAL * HEIGHT / 395
_CENTRE_X, _CENTRE_Y = WIDTH / 2, (300 - 90) * HEIGHT / 395
_SURFACES = (VEGETATION, PAVEMENT, ROAD, LINE)
_GRAINS = 8
_MAP_CELLS, _CELL = 1280, 0.125


class Band(NamedTuple):
    bottom: float
    top: float
    colour: Colour


class Box(NamedTuple):
    """Its lid is never drawn, so it should be taller than the camera is high."""

    kind: int
    place: complex
    forward: complex
    length: float
    width: float
    bands: Sequence[Band]
    lamp: Band | None = None
    """On the front face alone, and as bright in any light."""


class Camera:
    def __init__(self, look: Look) -> None:
        self._look = look
        self._horizon, depth, self._rays = _rays()
        surfaces = np.array([look.ground, look.sidewalk, look.road, look.line])
        colours = (surfaces[:, None] * np.linspace(0.93, 1.07, _GRAINS)[:, None]).reshape(-1, 3)
        palette = np.empty((len(depth), len(colours), 4), np.uint8)  # one for each row, whose haze is the same all over
        palette[..., :3], palette[..., 3] = look.lit(colours, depth[..., None]), np.repeat(_SURFACES, _GRAINS)
        self._palette = palette.view(np.uint32).ravel()
        self._rows = np.arange(len(depth))[:, None] * len(colours)

        sky = np.full((self._horizon, 4), NOTHING, np.uint8)
        sky[:, :3] = np.linspace(look.sky, look.haze, self._horizon)
        self._sky = sky.view(np.uint32)

    def render(self, eye: complex, forward: complex, boxes: Iterable[Box], frame: int) -> View:
        cells = self._rays * np.complex64(forward) + np.complex64(eye / _CELL + _MAP_CELLS / 2 * (1 + 1j))
        places = cells.view(np.float32).clip(0, _MAP_CELLS - 1).astype(np.int32)
        surfaces = _ground().take(places[:, 1::2] * _MAP_CELLS + places[:, ::2])
        pixels = np.empty((HEIGHT, WIDTH), np.uint32)
        pixels[: self._horizon], pixels[self._horizon :] = self._sky, self._palette.take(self._rows + surfaces)
        canvas = Image.frombytes("RGBA", (WIDTH, HEIGHT), pixels.data)
        self._draw(ImageDraw.Draw(canvas), eye, forward, boxes)
        image = np.frombuffer(bytearray(canvas.tobytes("raw", "RGB")), np.uint8).reshape(HEIGHT, WIDTH, 3)
        if self._look.raindrops:
            streaks = _streaks(frame, self._look.raindrops)
            image[streaks] = image[streaks] // 4 * 3 + 50
        return View(image, np.frombuffer(bytearray(canvas.tobytes("raw", "A")), np.uint8).reshape(HEIGHT, WIDTH))

    def _draw(self, pen: ImageDraw.ImageDraw, eye: complex, forward: complex, boxes: Iterable[Box]) -> None:
        strips: list[float] = []
        for box in sorted(boxes, key=lambda box: -abs(box.place - eye)):
            place = (box.place - eye) / forward
            if place.real + 0.7 * (box.length + box.width) >= 0.7 * abs(place.imag):
                strips += _strips(box, place, box.forward / forward)
        if not strips:
            return
        table = np.fromiter(strips, float, len(strips)).reshape(-1, 13)
        ahead, right, heights = table[:, [0, 0, 1, 1]], table[:, [2, 2, 3, 3]], table[:, [4, 5, 5, 4]]
        paint, (shade, distance, glows, kind) = table[:, 6:9], table[:, 9:].T[..., None]
        colours = np.where(glows, paint, self._look.lit(paint * shade, distance))
        inks = np.hstack([colours, kind]).astype(np.uint8).view(np.int32).ravel()
        for outline, ink in zip(_project(ahead, right, heights).reshape(-1, 8).tolist(), inks.tolist(), strict=True):
            pen.polygon(outline, fill=ink)


def _strips(box: Box, place: complex, forward: complex) -> list[float]:
    """The bands of the sides that face a camera at 0, which looks along the real axis.

    Each has 13 numbers: its two ends ahead and to the right, its heights, colour, shade, distance, glow and id.
    """
    strips: list[float] = []
    near = 0.3 + max(0.0, box.bands[-1].top - UP) * _SIN / _COS  # nearer than this, the top is behind the tilted lens
    for side, turn in enumerate((1, 1j, -1, -1j)):
        normal = forward * turn
        out, across, shade = (box.width, box.length, 0.8) if side % 2 else (box.length, box.width, 1.0)
        middle = place + normal * out / 2
        if (middle / normal).real >= 0:
            continue
        first, second = middle - normal * 0.5j * across, middle + normal * 0.5j * across
        if first.real > second.real:
            first, second = second, first
        if second.real <= near:
            continue
        if first.real < near:
            first += (second - first) * (near - first.real) / (second.real - first.real)
        ends, paint = (first.real, second.real, first.imag, second.imag), (shade, abs(middle), False, box.kind)
        for bottom, top, colour in box.bands:
            strips += (*ends, bottom, top, *colour, *paint)
        if box.lamp and side == 0:
            strips += (*ends, box.lamp.bottom, box.lamp.top, *box.lamp.colour, shade, 0, True, box.kind)
    return strips


def _project(ahead: np.ndarray, right: np.ndarray, height: np.ndarray) -> np.ndarray:
    depth = ahead * _COS + (UP - height) * _SIN
    down = (UP - height) * _COS - ahead * _SIN
    return np.stack([_CENTRE_X + _FOCAL_X * right / depth, _CENTRE_Y + _FOCAL_Y * down / depth], -1)


@lru_cache(16)  # routes that are driven side by side are at the same frame
def _streaks(frame: int, raindrops: int) -> tuple[np.ndarray, np.ndarray]:
    tops = np.random.default_rng(frame).integers((HEIGHT - 4, WIDTH), size=(raindrops, 2))
    return tops[:, :1] + np.arange(4), tops[:, 1:]


@cache
def _rays() -> tuple[int, np.ndarray, np.ndarray]:
    """The first row of the ground, the depth of each row from there on, and where each pixel meets the map."""
    down = (np.arange(HEIGHT) + 0.5 - _CENTRE_Y) / _FOCAL_Y
    right = (np.arange(WIDTH) + 0.5 - _CENTRE_X) / _FOCAL_X
    fall = _SIN + down * _COS
    horizon = int((fall <= 0).sum())
    depth = (UP / fall)[horizon:, None]
    return horizon, depth, (depth * (_COS - down[horizon:, None] * _SIN + 1j * right) / _CELL).astype(np.complex64)


@cache
def _ground() -> np.ndarray:
    """A flat map of palette entries. Past its edge the last cell repeats, which carries the roads to the horizon."""
    axis = ((np.arange(_MAP_CELLS) + 0.5 - _MAP_CELLS / 2) * _CELL).astype(np.float32)
    x, y = axis[None], axis[:, None]
    kerb = beyond_kerb(x + 1j * y)
    along, across = np.maximum(abs(x), abs(y)), np.minimum(abs(x), abs(y))
    arriving = (x * y > 0) == (abs(y) > abs(x))
    centre_line = (across < 0.15) & (along > STOP_LINE) & ((along - STOP_LINE) % 5 < 3)
    stop_line = arriving & (across < LANE) & (abs(along - STOP_LINE) < 0.3)
    surface = (kerb < SIDEWALK).astype(np.uint8) + (kerb < 0) + (centre_line | stop_line)
    grain = np.random.default_rng(0).integers(_GRAINS, size=(_MAP_CELLS // 4,) * 2, dtype=np.uint8)
    return (surface * _GRAINS + grain.repeat(4, 0).repeat(4, 1)).ravel()
