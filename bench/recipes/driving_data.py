"""The driving cache: `python -m bench.recipes.driving_data speed|memory EPISODES`."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections import deque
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
from treadle.recipes.driving.samples import Samples, training_samples, validation_samples
from treadle.recipes.driving.settings import Driving

BATCH, BATCHES = 120, 20
# So small a network that it hides nothing of what the data takes.
TRAIN = (
    "driving train --steps 300 --validate 300 --batch-size 120 --conv.channels 4 --conv.kernels 5 --conv.strides 16 "
    "--conv.dropouts 0 --compile false --precision fp32 --device cpu --quiet"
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
    for file in {file for pair in files for file in pair}:  # both sources start in the system's cache
        file.read_bytes()
    deque(frames.in_order(torch.device("cpu")), maxlen=0)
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


def fill(folder: Path) -> None:
    settings = Driving(data=str(folder), workers=1).settled()
    for samples in (training_samples(settings), validation_samples(settings)):
        Frames(samples, settings)


def peak_megabytes(arguments: list[object], cache: Path) -> int:
    child = subprocess.Popen(
        [sys.executable, "-m", *map(str, arguments)], env=os.environ | {"TREADLE_DATA": str(cache)}
    )
    _, status, usage = os.wait4(child.pid, 0)
    if status:
        sys.exit(f"{arguments[0]} failed")
    return round(usage.ru_maxrss * 1024 / 1e6)


def memory(folder: Path) -> None:
    """The steps are the same at each size. The cache and the validation grow."""
    rows = []
    for copies in (1, 10):
        data, cache, run = (Path(os.environ["TREADLE_DATA"], f"{name}-{copies}") for name in ("data", "cache", "run"))
        data.mkdir()
        for number, episode in enumerate(find_episodes(folder.resolve()) * copies):
            (data / f"episode_{number}").symlink_to(episode)
        filling = peak_megabytes(["bench.recipes.driving_data", "fill", data], cache)
        training = peak_megabytes(["treadle", *TRAIN.split(), "--data", data, "--run", run], cache)
        rows.append((copies, round(sum(file.stat().st_size for file in cache.rglob("*.npy")) / 1e6), filling, training))
    show("Peak resident memory, MB", ("Copies of the data", "Cache, MB", "Filling it", "Training and validating"), rows)


if __name__ == "__main__":
    if sys.argv[1] == "fill":
        fill(Path(sys.argv[2]))
    else:
        with tempfile.TemporaryDirectory() as scratch:
            os.environ["TREADLE_DATA"] = scratch
            {"speed": speed, "memory": memory}[sys.argv[1]](Path(sys.argv[2]))
