"""The CARLA collector's episodes as tables, with a row for each frame and camera."""

import json
import math
import os
import re
import reprlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from treadle import UsageError
from treadle.recipes.driving.cache import Mapped, place

MAX_BYTES = 1 << 24
CAMERAS = {0: "Central", -30: "Left", 30: "Right"}
COMMANDS = ("follow", "left", "right", "straight")
CONTROLS = ("steer", "throttle", "brake")
NOISY = tuple(f"{name}_noise" for name in CONTROLS)
STOPS = ("stop_traffic_lights", "stop_vehicle", "stop_pedestrian")
SENSORS = ("rgb", "mask")
ROW = np.dtype(
    [(name, "i4") for name in ("episode", "frame", "angle", "branch")]
    + [(name, "f8") for name in ("speed", *CONTROLS, *NOISY, *STOPS)]  # NaN where an optional field is absent
    + [(name, "u8") for name in SENSORS]  # a hash of the picture's file, or 0 if there is none
)
FRAME_FILE = re.compile(r"(measurements|(?:central|left|right)?(?:rgb|semanticseg))_([0-9]{1,9})\.(json|png)")


def find_episodes(folder: Path) -> list[Path]:
    """In natural order, so that episode_10 follows episode_9. Those without frames are left out."""
    named = (path for path in folder.iterdir() if path.name.lower().startswith("episode_") and path.is_dir())
    found = [path for path in named if any(usual.endswith("json") for usual, _ in _frame_files(path))]
    if not found:
        raise UsageError(f"{folder} has no episodes: expected files such as episode_00000/measurements_00000.json")
    return sorted(found, key=lambda path: (re.sub(r"\d+", lambda digits: digits[0].zfill(20), path.name.lower()), path))


def _frame_files(folder: Path) -> Iterator[tuple[str, str]]:
    """Each file's name as the collector would write it, in lower case, and as it is. Other files are passed over."""
    for name in os.listdir(folder):
        match = FRAME_FILE.fullmatch(name.lower())
        if match and (match[1] == "measurements") == (match[3] == "json"):
            yield f"{match[1]}_{int(match[2]):05d}.{match[3]}", name


class Episode:
    """The files of one folder, whatever the case and the leading zeros of their names."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._names: dict[str, str] = {}
        for usual, name in sorted(_frame_files(folder)):
            if (other := self._names.setdefault(usual, name)) != name:
                raise UsageError(f"{folder} has both {other} and {name} for one frame: remove one")

    def measurements_file(self, frame: int) -> Path:
        return self._file(f"measurements_{frame:05d}.json")

    def picture_file(self, frame: int, angle: int, sensor: str) -> Path:
        if sensor == "mask" and not angle and (plain := f"semanticseg_{frame:05d}.png") in self._names:
            return self._file(plain)
        return self._file(f"{CAMERAS[angle]}{'RGB' if sensor == 'rgb' else 'SemanticSeg'}_{frame:05d}.png")

    def _file(self, usual: str) -> Path:
        return self._folder / self._names.get(usual.lower(), usual)

    def table(self) -> np.ndarray:
        """The files are read again only if one of them has been added, removed or written to."""
        stats = {name: os.stat(os.path.join(self._folder, name)) for name in self._names.values()}
        stamps = [(name, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for name, stat in stats.items()]
        frames = sorted(int(match[1]) for name in self._names if (match := re.search(r"(\d+)\.json", name)))
        path = place("episodes", str(self._folder.resolve()), stamps)
        return Mapped(path, (len(frames) * len(CAMERAS),), ROW, lambda: map(self._rows, frames))[:]

    def _rows(self, frame: int) -> list[tuple[Any, ...]]:
        measured = _measurements(self.measurements_file(frame))
        return [
            (0, frame, angle, *measured, *(_hash(self.picture_file(frame, angle, sensor)) for sensor in SENSORS))
            for angle in CAMERAS
        ]


def _hash(path: Path) -> int:
    return xxhash.xxh3_64_intdigest(_content(path)) if path.is_file() else 0


def _content(path: Path) -> bytes:
    if path.stat().st_size > MAX_BYTES:
        raise UsageError(f"{path} is larger than a frame's file may be ({MAX_BYTES:,} bytes)")
    return path.read_bytes()


def _measurements(path: Path) -> tuple[float, ...]:
    content = _content(path)
    try:
        fields = json.loads(content)
    except ValueError as error:
        raise UsageError(f"{path} is not valid JSON: {error}") from error
    except RecursionError:
        raise UsageError(f"{path} is nested too deeply to be a frame's measurements") from None
    try:
        if not isinstance(fields, dict):
            raise UsageError("expected an object of measurements")
        controls = [_number(fields, name) for name in CONTROLS]
        optional = [_number(fields, name, math.nan) for name in (*NOISY, *STOPS)]
        return int(branch_of(_number(fields, "directions"))), _speed(fields), *controls, *optional
    except UsageError as error:
        raise UsageError(f"{path}: {error}") from None


def _number(fields: dict[str, Any], name: str, default: float | None = None) -> float:
    if name not in fields:
        if default is None:
            raise UsageError(f"the field {name!r} is missing")
        return default
    if not isinstance(value := fields[name], int | float) or not abs(value) < 1e30:
        raise UsageError(f"{name} must be a finite number, not {reprlib.repr(value)}")
    return float(value)


def _speed(fields: dict[str, Any]) -> float:
    player = fields.get("playerMeasurements")
    if isinstance(player, dict) and "forwardSpeed" in player:
        return _number(player, "forwardSpeed")
    pitch, yaw = (math.radians(_number(fields, f"rotation_{name}", 0)) for name in ("pitch", "yaw"))
    heading = {"x": math.cos(pitch) * math.cos(yaw), "y": math.cos(pitch) * math.sin(yaw), "z": math.sin(pitch)}
    return sum(_number(fields, f"velocity_{axis}", 0) * part for axis, part in heading.items())


def branch_of(directions: Any) -> np.ndarray:
    """The head for each of CARLA's commands. At the goal, which is 0, the car follows the lane."""
    directions = np.asarray(directions)
    if len(unknown := directions[~np.isin(directions, (0, 2, 3, 4, 5))]):
        raise UsageError(f"directions must be 0, 2, 3, 4 or 5, not {unknown[0]:g}")
    return np.maximum(directions.astype(np.int64) - 2, 0)


def corrected_steer(steer: Any, speed: Any, angle: Any, strength: float) -> np.ndarray:
    """What brings a car that heads where a side camera looks back to the lane."""
    correction = np.minimum(0.3, strength * np.arctan(np.pi / (3.6 * np.abs(speed) + 0.05)) / 3.1415)
    return np.clip(steer - np.sign(angle) * correction, -1, 1)
