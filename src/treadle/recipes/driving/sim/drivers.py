"""Who can be put at the wheel."""

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from treadle import UsageError
from treadle.recipes.driving.sim.expert import expert, pedals, straight
from treadle.recipes.driving.sim.interface import Controls, Drivers, State, View, one_by_one

BUILT_IN = {"expert": one_by_one(expert), "straight": one_by_one(straight)}


def load_drivers(name: str, checkpoint: str = "best") -> tuple[str, Drivers]:
    """The kind of model, and its drivers."""
    if name in BUILT_IN:
        return name, BUILT_IN[name]
    if not Path(name).expanduser().is_dir():
        raise UsageError(f"{name!r} is not a run's folder, nor {' or '.join(BUILT_IN)}")
    from treadle.recipes.driving.policy import load_policy

    policy = load_policy(Path(name).expanduser(), checkpoint)

    def drivers(states: Sequence[State], cameras: Sequence[Callable[[], View]]) -> list[Controls]:
        images, masks = zip(*(camera() for camera in cameras), strict=True)
        stops, speeds, commands = zip(*((each.intentions, each.speed, each.command) for each in states), strict=True)
        if policy.needs_masks:
            rows = policy(None, masks, stops, speeds, commands)
        else:
            rows = policy(images, None, None, speeds, commands)
        if not np.isfinite(rows).all():
            raise UsageError(f"the model in {name} gave controls that are not finite")
        if policy.oracle:
            rows[:, 1:] = list(map(pedals, speeds, commands, stops))
        return [Controls(*row) for row in rows.tolist()]

    return policy.name, drivers
