"""The driving cache: `python -m bench.driving_data speed EPISODES`, or `memory EPISODES [COPIES...]`."""

import json
import os
import subprocess
import sys
import tempfile
import time
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from PIL import Image

import treadle
from bench.timing import interleaved, show
from treadle.recipes.driving.batches import Frames
from treadle.recipes.driving.episodes import CONTROLS, Episode, find_episodes
from treadle.recipes.driving.samples import Samples, training_samples
from treadle.recipes.driving.settings import Driving

BATCH, BATCHES = 120, 20
# So small a network that it hides nothing of what the data takes.
TRAIN = (
    "driving train --steps 300 --validate 300 --batch-size 120 --conv.channels 4 --conv.kernels 5 --conv.strides 16 "
    "--conv.dropouts 0 --compile false --precision fp32 --device cpu --workers 1 --quiet"
)


def from_files(files: list[tuple[Path, Path]], random: np.random.Generator) -> tuple[torch.Tensor, torch.Tensor]:
    """A batch as a plain loader makes it. It too stays in uint8."""
    pictures, numbers = [], []
    for index in random.integers(len(files), size=BATCH):
        picture, measurements = files[index]
        pictures.append(np.asarray(Image.open(picture)))
        fields = json.loads(measurements.read_bytes())
        numbers.append([fields[name] for name in (*CONTROLS, "directions")])
    return torch.from_numpy(np.stack(pictures)), torch.tensor(numbers)


def files_of(samples: Samples) -> list[tuple[Path, Path]]:
    episodes = [Episode(folder) for folder in samples.episodes]
    measurements = (episodes[row["episode"]].measurements_file(row["frame"]) for row in samples.table)
    return list(zip(samples.files("rgb"), measurements, strict=True))


def speed(folder: Path) -> None:
    settings = Driving(data=str(folder), valid=str(folder)).settled()
    start = time.perf_counter()
    frames = Frames(training_samples(settings), settings)
    filling = time.perf_counter() - start
    random, reading = np.random.default_rng(0), treadle.Reading(batch_size=BATCH, training=True)
    files = files_of(frames.samples)
    streams = {
        "a PNG and a JSON per sample": (from_files(files, random) for _ in range(sys.maxsize)),
        "the cache": (batch for epoch in range(sys.maxsize) for batch in frames.read(reading, epoch, 0)),
    }

    def rate(stream) -> float:
        start = time.perf_counter()
        return BATCH * sum(1 for _ in islice(stream, BATCHES)) / (time.perf_counter() - start)

    rates = interleaved({name: partial(rate, stream) for name, stream in streams.items()})
    rows = [(name, f"{value:,.0f}", value / min(rates.values())) for name, value in rates.items()]
    show(f"{len(frames.samples):,} samples, cached in {filling:.1f} s", ("Source", "Samples a second", "Ratio"), rows)


def memory(folder: Path, scratch: Path, sizes: list[int]) -> None:
    """The steps are the same at each size. The cache and the validation grow."""
    rows = []
    for copies in sizes:
        data, run = scratch / f"data-{copies}", scratch / f"run-{copies}"
        data.mkdir()
        for number, episode in enumerate(find_episodes(folder.resolve()) * copies):
            (data / f"episode_{number}").symlink_to(episode)
        child = subprocess.Popen(
            [sys.executable, "-m", "treadle", *TRAIN.split(), "--data", data, "--run", run],
            env=os.environ | {"TREADLE_DATA": str(cache := scratch / f"cache-{copies}")},
        )
        _, status, usage = os.wait4(child.pid, 0)
        if status:
            sys.exit("training failed")
        size = sum(file.stat().st_size for file in cache.rglob("*.npy"))
        rows.append((copies, f"{size / 1e6:,.0f}", f"{usage.ru_maxrss * 1024 / 1e6:,.0f}"))
    show("Filling the cache, 300 steps and a validation", ("Copies of the data", "Cache, MB", "Peak RSS, MB"), rows)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["TREADLE_DATA"] = scratch
        match sys.argv[1:]:
            case ["speed", folder]:
                speed(Path(folder))
            case ["memory", folder, *copies]:
                memory(Path(folder), Path(scratch), [int(each) for each in copies] or [1, 10])
            case _:
                sys.exit(__doc__)
