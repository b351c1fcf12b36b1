"""What every benchmark shares: interleaved rounds, and tables that name the hardware."""

import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence

import torch

from treadle.runs.provenance import processor


def interleaved(contenders: Mapping[str, Callable[[], float]], rounds: int = 5) -> dict[str, float]:
    """The median of each contender's own measurement. They take turns, so a slow spell hits them all."""
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, measure in contenders.items():
            samples[name].append(measure())
    return {name: statistics.median(values) for name, values in samples.items()}


def show(title: str, header: Sequence[str], rows: Iterable[Sequence[object]], device: str = "cpu") -> None:
    """Print a Markdown table."""
    hardware = f"{processor()}, {torch.get_num_threads()} threads" if device == "cpu" else torch.cuda.get_device_name()
    print(f"\n{title} ({hardware}, torch {torch.__version__})\n")
    for row in (header, ["---"] * len(header), *rows):
        print("|", " | ".join(f"{cell:.4g}" if isinstance(cell, float) else str(cell) for cell in row), "|", flush=True)
