"""The samples that settings choose from folders of episodes, and their decoded pictures."""

import os
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice
from pathlib import Path

import numpy as np

from treadle import UsageError
from treadle.recipes.driving.cache import Mapped, Notices, place
from treadle.recipes.driving.episodes import ROW, STOPS, Episode, find_episodes
from treadle.recipes.driving.pictures import SHAPES, read_picture
from treadle.recipes.driving.rows import Rows, spilled
from treadle.recipes.driving.settings import Driving

FRAMES_PER_HOUR = 36_000
DECODED_AT_ONCE = 256


@dataclass
class Samples:
    episodes: list[Path]
    table: Rows
    """Rows of `episodes.ROW`."""

    def __len__(self) -> int:
        return len(self.table)

    def require(self, fields: tuple[str, ...], purpose: str) -> None:
        for block in self.table.blocks():
            for name in fields:
                for row in block[np.isnan(block[name])][:1]:
                    path = Episode(self.episodes[row["episode"]]).measurements_file(row["frame"])
                    raise UsageError(f"{path}: the field {name!r} is missing, and {purpose} needs it")

    def files(self, sensor: str) -> Iterator[Path]:
        episode = lru_cache(1)(Episode)
        for row in self.table:
            yield episode(self.episodes[row["episode"]]).picture_file(row["frame"], row["angle"], sensor)

    def pictures(self, sensor: str, cut: list[int], threads: int = 0) -> Mapped:
        """Decoded on first use, and found again by the files' contents."""

        def decode() -> Iterator[np.ndarray]:
            files = self.files(sensor)
            with ThreadPoolExecutor(threads or os.cpu_count()) as pool:
                while some := list(islice(files, DECODED_AT_ONCE)):
                    yield from pool.map(lambda path: read_picture(path, sensor, cut), some)

        return Mapped(place(sensor, cut, self.table[sensor]), (len(self), *SHAPES[sensor]), np.uint8, decode)


def training_samples(settings: Driving) -> Samples:
    return _chosen(_parts(settings)[0], settings, settings.hours)


def validation_samples(settings: Driving) -> Samples | None:
    """None if there is no validation folder, and only one episode to train on."""
    episodes = find_episodes(Path(settings.valid)) if settings.valid else _parts(settings)[1]
    return _chosen([episodes], settings, None) if episodes else None


def _parts(settings: Driving) -> tuple[list[list[Path]], list[Path]]:
    """The training episodes of each folder, and those held out."""
    kept, held = [], []
    for folder in (settings.data, *settings.more_data):
        episodes = find_episodes(Path(str(folder)))
        count = len(episodes) if settings.valid else max(1, len(episodes) * 9 // 10)
        kept.append(episodes[:count])
        held += episodes[count:]
    return kept, held


def _chosen(folders: list[list[Path]], settings: Driving, hours: float | None) -> Samples:
    sensors = [settings.sensor, *["mask"] * settings.taught]
    episodes: list[Path] = []

    def tables() -> Iterator[np.ndarray]:
        notice, total = Notices(), 0
        for folder in folders:
            frames = 0
            for episode in folder:
                notice(f"Reading {episode}")
                table = _views(Episode(episode), settings.angles, sensors)
                table["episode"] = len(episodes)
                episodes.append(episode)
                yield table
                frames += len(np.unique(table["frame"]))
                if hours is not None and frames > hours * FRAMES_PER_HOUR:
                    break
            total += frames
        if not total:
            raise UsageError(
                f"{episodes[0].parent} has no pictures for a {settings.model} at {settings.angles} degrees"
            )

    samples = Samples(episodes, spilled(tables(), ROW))
    if not any(speeds.any() for speeds in samples.table["speed"].blocks()):
        print(f"Note: no frame read from {episodes[0].parent} has a forwardSpeed or a velocity.", file=sys.stderr)
    if "mask" in sensors:
        samples.require(STOPS, "a squeeze net")
    return samples


def _views(episode: Episode, angles: list[int], sensors: list[str]) -> np.ndarray:
    """A side camera may be absent from a whole episode. Any other missing picture is an error."""
    table = episode.table()
    present = [a for a in angles if not a or all(table[sensor][table["angle"] == a].any() for sensor in sensors)]
    table = table[np.isin(table["angle"], present)]
    for sensor in sensors:
        for row in table[table[sensor] == 0][:1]:
            raise UsageError(f"{episode.picture_file(row['frame'], row['angle'], sensor)} is missing")
    return table
