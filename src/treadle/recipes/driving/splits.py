"""Drawing samples by group: first a group by its share, then one of its members."""

from collections.abc import Iterator

import numpy as np

from treadle import UsageError
from treadle.recipes.driving.episodes import COMMANDS, NOISY, STOPS
from treadle.recipes.driving.rows import BLOCK, spilled
from treadle.recipes.driving.samples import Samples
from treadle.recipes.driving.settings import Driving

STANDING = 0.0666  # of the speed factor
NEEDED: dict[str | None, tuple[str, ...]] = {"noise": NOISY, "hazards": STOPS, "hazards-moving": STOPS}


class Draw:
    def __init__(self, samples: Samples, settings: Driving) -> None:
        if needed := NEEDED.get(settings.split):
            samples.require(needed, "the split")
        found = list(groups(samples.table[:1], settings))
        self._sizes = np.zeros(len(found), np.int64)

        def members() -> Iterator[np.ndarray]:
            for group, name in enumerate(found):
                for index, block in enumerate(samples.table.blocks()):
                    rows = np.flatnonzero(groups(block, settings)[name])
                    self._sizes[group] += len(rows)
                    yield index * BLOCK + rows

        self._members = spilled(members(), np.int64)
        self._starts = self._sizes.cumsum() - self._sizes
        shares = np.array(settings.shares or self._sizes > 0, float)
        if len(shares) != len(found) or not shares.any():
            raise UsageError(f"the split needs a share for each of {', '.join(found)}; one at least above 0")
        for name, share, size in zip(found, shares, self._sizes, strict=True):
            if share and not size:
                raise UsageError(f"the split's group {name!r} has a share of {share:g}, but no samples")
        self._shares = shares / shares.sum()

    def __call__(self, random: np.random.Generator, count: int) -> np.ndarray:
        group = random.choice(len(self._shares), count, p=self._shares)
        return self._members[self._starts[group] + random.integers(self._sizes[group])]


def groups(table: np.ndarray, settings: Driving) -> dict[str, np.ndarray]:
    """For each group, which of these rows belong to it. Groups may overlap."""
    split, bounds = settings.split, settings.thresholds
    speed = table["speed"] / settings.speed_factor
    if split in ("brake", "speed"):
        if not bounds or not (np.diff(bounds) > 0).all():
            raise UsageError(f"the split {split} needs rising thresholds, not {bounds}")
        bins = np.searchsorted(bounds, speed if split == "speed" else table["brake"])
        names = [*(f"up to {bound}" for bound in bounds), f"over {bounds[-1]}"]
        return {name: bins == index for index, name in enumerate(names)}
    if len(bounds) != (count := 2 if split == "speed-throttle" else 0):
        raise UsageError(f"the split {split} takes {count} thresholds, not {bounds}")
    match split:
        case "speed-throttle":
            starting = (speed < bounds[0]) & (table["throttle"] > bounds[1])
            return {"starting": starting, "other": ~starting}
        case "command":
            return {name: table["branch"] == branch for branch, name in enumerate(COMMANDS)}
        case "camera":
            return {"left": table["angle"] < 0, "central": table["angle"] == 0, "right": table["angle"] > 0}
        case "noise":
            steer, throttle, brake = (table[name] != table[name.removesuffix("_noise")] for name in NOISY)
            return {"steering noise": steer, "pedal noise": throttle | brake, "no noise": ~(steer | throttle | brake)}
        case "hazards" | "hazards-moving":
            light, vehicle, walker = (table[name] < 1 for name in STOPS)
            light &= (speed >= STANDING) | (split == "hazards")
            close = table["stop_pedestrian"] == 0
            hazards = {"pedestrian ahead": walker & ~close, "pedestrian close": close, "vehicle": vehicle}
            return hazards | {"light": light, "clear": ~(light | vehicle | walker)}
    return {"all": np.ones(len(table), bool)}
