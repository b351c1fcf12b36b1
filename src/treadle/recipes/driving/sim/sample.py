"""A few drives, recorded on first use, for training without data of one's own."""

from pathlib import Path

from treadle.recipes.driving.sim.settings import Collect

EPISODES = 4


def sample_folder() -> Path:
    from treadle.vision.download import cache_folder

    folder = cache_folder() / "driving" / "sample"
    if not (folder / f"episode_{EPISODES - 1:05d}").exists():
        from treadle.recipes.driving.sim import collecting, junction

        settings = Collect(out=folder, episodes=EPISODES, noise=0.5, sides=False)
        collecting.collect(junction.Junction(), settings, say=lambda line: None)
    return folder
