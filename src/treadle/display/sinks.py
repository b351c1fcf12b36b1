"""What the sinks share: a row as numbers, pictures and text, each given out once."""

import math
from pathlib import Path

import PIL.Image

from treadle.display.curves import MOST_LINES
from treadle.display.pictures import logged_picture
from treadle.runs.history import Row

LONGEST_SIDE = 2048
Value = float | str | PIL.Image.Image
Reached = dict[str, int]
"""The last step at which each name was sent. A step's row may come again: with more in it, or after a resume."""


def unsent(row: Row, reached: Reached, run: Path | None) -> dict[str, Value]:
    """A vector becomes a number for each element. Long vectors and matrices are left out."""
    flat = {}
    for name, value in row.items():
        if not isinstance(value, list):
            flat[name] = value
        elif len(value) <= MOST_LINES and not any(isinstance(element, list) for element in value):
            flat |= {f"{name}/{place}": element for place, element in enumerate(value)}
    values: dict[str, Value] = {}
    for name, value in flat.items():
        if name == "step" or row["step"] <= reached.get(name, -1):
            continue
        if isinstance(value, str):
            values[name] = value.encode(errors="replace").decode()
        elif not isinstance(value, dict):
            values[name] = math.nan if value is None else value
        elif picture := logged_picture(run, value, LONGEST_SIDE):
            values[name] = picture
    return values
