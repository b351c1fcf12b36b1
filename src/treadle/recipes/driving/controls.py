"""A trained driver on plain tensors, for `treadle export`."""

import torch
from torch import Tensor, nn

import treadle
from treadle.recipes.driving.episodes import COMMANDS, STOPS
from treadle.recipes.driving.network import Driver, settings_of, trained
from treadle.recipes.driving.pictures import CLASSES, SHAPES


class Controls(nn.Module):
    """Steer, throttle and brake, from prepared pictures, speeds in m/s and places in `COMMANDS`."""

    def __init__(self, driver: Driver, speed_factor: float) -> None:
        super().__init__()
        self.driver, self.speed_factor = driver, speed_factor

    def forward(self, pictures: Tensor, speeds: Tensor, branches: Tensor, stops: Tensor | None = None) -> Tensor:
        batch = {"picture": pictures, "speed": speeds / self.speed_factor, "stops": stops}
        # Outputs.controls would fix the batch size in a traced program.
        return self.driver(batch).branches[torch.arange(branches.shape[0]), branches]


def with_example(run: "treadle.Run", checkpoint: str | int, raw: bool) -> tuple[Controls, tuple[Tensor, ...]]:
    settings, rows, generator = settings_of(run), len(COMMANDS), torch.Generator().manual_seed(0)
    values = CLASSES if settings.sensor == "mask" else 256
    pictures = torch.randint(values, (rows, *SHAPES[settings.sensor]), dtype=torch.uint8, generator=generator)
    stops = [torch.rand(rows, len(STOPS), generator=generator)] if settings.model == "squeeze" else []
    example = (pictures, torch.linspace(0, settings.speed_factor, rows), torch.arange(rows), *stops)
    return Controls(trained(run, checkpoint, raw), settings.speed_factor), example
