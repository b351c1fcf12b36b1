"""Whole batches from the cache: drawn from the seed and the position for training, and in order for scoring."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

import treadle
from treadle.recipes.driving.augment import Augmenter, strength
from treadle.recipes.driving.cache import Mapped, digest
from treadle.recipes.driving.episodes import STOPS, corrected_steer
from treadle.recipes.driving.samples import Samples
from treadle.recipes.driving.settings import Driving
from treadle.recipes.driving.splits import Draw

Batch = dict[str, Tensor]
SCORING_BATCH = 64


class Frames(treadle.Source):
    def __init__(self, samples: Samples, settings: Driving, embeddings: Mapped | None = None) -> None:
        self.samples, self._settings, self._embeddings = samples, settings, embeddings
        self._pictures = samples.pictures(settings.sensor, settings.cut, settings.workers)

    @cached_property
    def draw(self) -> Draw:
        return Draw(self.samples, self._settings)

    def take(self, rows: np.ndarray) -> Batch:
        table, settings = self.samples.table[rows], self._settings
        steer = corrected_steer(table["steer"], table["speed"], table["angle"], settings.side_steering)
        fields = {
            "picture": self._pictures.gather(rows),
            "speed": (table["speed"] / settings.speed_factor).astype(np.float32),
            "branch": table["branch"].astype(np.int64),
            "controls": np.stack([steer, table["throttle"], table["brake"]], 1, dtype=np.float32),
        }
        if settings.model == "squeeze":
            fields["stops"] = np.stack([table[name] for name in STOPS], 1, dtype=np.float32)
        if self._embeddings is not None:
            fields["embeddings"] = self._embeddings.gather(rows)
        return {name: torch.from_numpy(array) for name, array in fields.items()}

    def in_order(self, device: torch.device) -> Iterator[Batch]:
        for batch, _ in self.read(treadle.Reading(), 0, 0):
            yield {name: field.to(device) for name, field in batch.items()}

    def count(self, reading: treadle.Reading) -> int:
        return -(-len(self.samples) // (reading.batch_size or SCORING_BATCH))

    def read(self, reading: treadle.Reading, epoch: int, start: int) -> Iterator[tuple[Batch, int]]:
        size, count = reading.batch_size or SCORING_BATCH, self.count(reading)
        for index in range(start, count):
            if reading.training:
                yield self._drawn(reading, size, epoch * count + index)
            else:
                rows, samples = reading.share(np.arange(index * size, min((index + 1) * size, len(self.samples))))
                yield self.take(rows), samples

    def _drawn(self, reading: treadle.Reading, size: int, position: int) -> tuple[Batch, int]:
        random = np.random.default_rng(treadle.derive(reading.seed, "draw", position))
        rows, samples = reading.share(self.draw(random, size))
        batch = self.take(rows)
        if preset := self._settings.augmentation:
            seed = treadle.derive(reading.seed, "augment", position, reading.rank)
            Augmenter(strength(preset, position * size), seed)(batch["picture"])
        if self._settings.withhold and "stops" in batch:
            withheld, _ = reading.share(random.random(size) < self._settings.withhold)
            batch["stops"][torch.from_numpy(withheld), 1:] = 1  # no mask shows a light's colour, so that one stays
        return batch, samples

    def describe(self) -> dict[str, Any]:
        table = self.samples.table
        numbers = [table[name] for name in table.dtype.names or () if name not in ("rgb", "mask")]
        files = [each.path.name for each in (self._pictures, self._embeddings) if each is not None]
        return {"length": len(table), "sample": digest(*numbers, files)}
