"""Collecting and driving in a simulator. The commands import it only when they run."""

from pathlib import Path
from typing import TYPE_CHECKING

from treadle.recipes.driving.sim.settings import Collect, Drive

if TYPE_CHECKING:
    from treadle.recipes.driving.sim.scoring import Score

SAMPLE_EPISODES = 4


def collect(settings: Collect) -> None:
    from treadle.recipes.driving.sim import collecting, junction

    collecting.collect(junction.Junction(), settings)


def sample() -> Path:
    """A few drives, recorded on first use, for training without data of one's own."""
    from treadle.vision.download import cache_folder

    folder = cache_folder() / "driving" / "sample"
    if not (folder / f"episode_{SAMPLE_EPISODES - 1:05d}").exists():
        from treadle.recipes.driving.sim import collecting, junction

        settings = Collect(out=folder, episodes=SAMPLE_EPISODES, noise=0.5, sides=False)
        collecting.collect(junction.Junction(), settings, say=lambda line: None)
    return folder


def drive(settings: Drive) -> "list[Score]":
    from treadle.recipes.driving.sim import junction, testing

    first, *others = junction.fleet()
    return testing.drive(first, settings, others)
