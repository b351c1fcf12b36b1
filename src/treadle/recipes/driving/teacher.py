"""A teacher's embeddings. They are found by its weights and by each sample's contents, so none can be stale."""

import dataclasses
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import torch

import treadle
from treadle.recipes.driving.batches import Frames
from treadle.recipes.driving.cache import Mapped, digest, place
from treadle.recipes.driving.episodes import STOPS
from treadle.recipes.driving.network import matched, settings_of, trained
from treadle.recipes.driving.samples import Samples, training_samples, validation_samples
from treadle.recipes.driving.settings import ROWS, Embed


class Teacher:
    """The best checkpoint of a squeeze run."""

    def __init__(self, folder: Path, device: str | None = None) -> None:
        run = treadle.open(folder)
        self.settings, self._device = settings_of(run), treadle.pick_device(device)
        if self.settings.model != "squeeze":
            raise treadle.UsageError(f"{folder} trained a {self.settings.model}, and a teacher is a --model squeeze")
        if run.status != "finished":
            print(f"Note: {folder} has not finished. A mimic cannot continue once its best changes.", file=sys.stderr)
        self.model = trained(run)
        weights = [tensor.numpy() for tensor in self.model.state_dict().values()]
        reading = self.settings.speed_factor, self.settings.cut, self.settings.conv.strides
        # A run that was stored without --rows knows its embeddings by this key.
        self._key = digest(*reading, *weights, *[self.settings.rows] * (self.settings.rows != ROWS))

    def embeddings(self, samples: Samples, maps: bool = False) -> Mapped:
        """A row for each sample: perception, speed and intention, then any maps in HWC, end to end."""

        @torch.no_grad()
        def compute() -> Iterator[np.ndarray]:
            self.model.to(self._device)
            for batch in Frames(samples, self.settings).in_order(self._device):
                outputs = self.model(batch)
                yield torch.cat([*outputs.embeddings, *(outputs.flat_maps() if maps else ())], 1).cpu().numpy()

        columns = (samples.table[name] for name in ("mask", "speed", *STOPS))
        path = place("embeddings", self._key, *columns, *["maps"] * maps)
        in_maps = sum(matched(channels) * height * width for channels, height, width in self.model.map_shapes)
        return Mapped(path, (len(samples), sum(self.model.sizes) + maps * in_maps), np.float32, compute)


def embed(settings: Embed, say: Callable[[str], None] = print) -> None:
    teacher = Teacher(settings.run, settings.device)
    chosen = dataclasses.replace(teacher.settings, valid=settings.valid or teacher.settings.valid)
    if settings.data:
        chosen = dataclasses.replace(chosen, data=settings.data, more_data=[])
    chosen = chosen.settled()
    for name, samples in (("training", training_samples(chosen)), ("validation", validation_samples(chosen))):
        if samples:
            say(f"{len(samples):,} {name} samples: {teacher.embeddings(samples, settings.maps).path}")
