"""The flags of `driving collect` and `driving drive`."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from treadle import UsageError
from treadle.recipes.bounds import Bounded

Density = Literal["empty", "regular", "dense"]
Looks = Literal["seen", "unseen", "final"]
DENSITIES: tuple[Density, ...] = ("empty", "regular", "dense")
PLAIN_RECORDING: dict[str, Any] = {
    "lapses": 0.0,
    "random_looks": 0.0,
    "random_speeds": 0.0,
    "traffic": list(DENSITIES),
    "every": 1,
}
"""The paper's way to record. It holds for any dataset or run that was stored without these settings."""


@dataclass(kw_only=True)
class Collect(Bounded):
    out: Path = Path("data/driving")
    """The dataset's folder. Episodes that are already there are kept."""
    episodes: int = 36
    """How many routes to record. Every 36 hold each turn, density and look equally."""
    noise: float = 0.2
    """The share of the time in which the steering is disturbed."""
    pedal_noise: float = 0.0
    """The share of the time in which the pedals are disturbed."""
    lapses: float = 0.0
    """The share of the time in which the car ignores hazards, so that the data shows near misses."""
    random_looks: float = 0.0
    """The share of the episodes in which each frame has a look that is drawn at random."""
    random_speeds: float = 0.0
    """The share of the frames that are stored with a speed drawn at random, and the expert's controls for it."""
    traffic: list[Density] = field(default_factory=lambda: list(DENSITIES))
    """The densities that the episodes take in turn."""
    every: int = 1
    """Keep one frame in so many. There are ten a second, and neighbours are much alike."""
    sides: bool = True
    """Record the left and right cameras too."""
    seed: int = 0
    """Decides the routes. Give a validation set another seed."""

    def __post_init__(self) -> None:
        self.within(1, 100_000, "episodes")
        self.within(0, 1, "noise", "pedal_noise", "lapses", "random_looks", "random_speeds")
        self.within(1, 100, "every")
        self.within(0, 2**32 - 1, "seed")
        if not self.traffic:
            raise UsageError("--traffic needs at least one value")

    def recording(self) -> dict[str, Any]:
        """All that decides what an episode holds."""
        return {name: value for name, value in vars(self).items() if name not in ("out", "episodes")}


@dataclass(kw_only=True)
class Drive(Bounded):
    driver: str = field(metadata={"positional": True})
    """A run of `driving train`, or `expert`, or `straight`: the expert's pedals with no steering."""
    checkpoint: Literal["best", "last"] = "best"
    """Which of a run's weights drive."""
    routes: int = 60
    """Routes for each look and density: a third each go left, right and straight."""
    looks: list[Looks] = field(default_factory=lambda: ["seen", "unseen"])
    """Seen looks are recorded by `collect`, and the others never. Tune on unseen, and keep final for the end."""
    densities: list[Density] = field(default_factory=lambda: list(DENSITIES))
    """How much traffic."""
    seed: int = 0
    """Decides the routes. No seed gives a route that `collect` records."""
    out: Path | None = None
    """Write the scores to this CSV file."""
    record: Path | None = None
    """Write the first drive to this GIF file."""

    def __post_init__(self) -> None:
        self.within(3, 30_000, "routes")
        self.within(0, 2**32 - 1, "seed")
        if self.routes % 3:
            raise UsageError(f"--routes must be a multiple of 3, to hold each turn equally, not {self.routes}")
        if not self.looks or not self.densities:
            raise UsageError("--looks and --densities each need at least one value")
        for flag, path, suffix in (("out", self.out, ".csv"), ("record", self.record, ".gif")):
            if path and (path.suffix.lower() != suffix or path.is_dir()):
                raise UsageError(f"--{flag} must name a file that ends in {suffix}, not {path}")
