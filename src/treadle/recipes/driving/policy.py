"""A trained run as a function from what a car senses to its controls."""

import os
from typing import Any

import numpy as np
import torch
from PIL import Image

import treadle
from treadle.recipes.driving.episodes import branch_of
from treadle.recipes.driving.network import settings_of, trained
from treadle.recipes.driving.pictures import prepared

LEAST_BRAKE = 0.05


class Policy:
    def __init__(self, run: "treadle.Run", checkpoint: str | int, device: str | None) -> None:
        self._settings, self._device = settings_of(run), treadle.pick_device(device)
        self._model = trained(run, checkpoint).to(self._device)
        self.kind, self.oracle = self._settings.model, self._settings.oracle
        untaught = self.kind == "mimic" and not self._settings.taught
        self.name = ("untaught" if untaught else self.kind) + "+oracle" * self.oracle
        self.needs_masks = self.kind == "squeeze"

    @torch.no_grad()
    def __call__(self, rgb: Any, masks: Any, intentions: Any, speeds: Any, commands: Any) -> np.ndarray:
        """Steer, throttle and brake for each car.

        `rgb` is uint8 in NHWC, `masks` hold CARLA's ids, `intentions` are for lights, vehicles and pedestrians,
        `speeds` are in m/s, and `commands` are CARLA's directions. What the network does not read may be None.
        """
        settings, pictures = self._settings, masks if self.needs_masks else rgb
        if pictures is None or (self.needs_masks and intentions is None):
            raise treadle.UsageError(f"a {self.kind} needs {'masks and intentions' if self.needs_masks else 'frames'}")
        fields = {
            "picture": np.stack([prepared(Image.fromarray(each), settings.sensor, settings.cut) for each in pictures]),
            "speed": (np.asarray(speeds) / settings.speed_factor).astype(np.float32),
            "branch": branch_of(commands),
        }
        if self.needs_masks:
            fields["stops"] = np.array(intentions, np.float32)
        batch = {name: torch.from_numpy(array).to(self._device) for name, array in fields.items()}
        return drivable(self._model(batch).controls(batch["branch"]).cpu().numpy())


def drivable(controls: np.ndarray) -> np.ndarray:
    """Within their ranges, and with no brake that is slight or weaker than the throttle."""
    controls = controls.clip(np.array([-1, 0, 0], controls.dtype), 1)
    controls[controls[:, 2] < np.maximum(LEAST_BRAKE, controls[:, 1]), 2] = 0
    return controls


def load_policy(
    run: "treadle.Run | str | os.PathLike[str]", checkpoint: str | int = "best", device: str | None = "cpu"
) -> Policy:
    return Policy(run if isinstance(run, treadle.Run) else treadle.open(run), checkpoint, device)
