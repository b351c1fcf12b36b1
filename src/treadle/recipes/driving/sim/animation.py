"""A drive as a GIF."""

from collections.abc import Callable
from pathlib import Path

from PIL import Image, ImageDraw, ImageOps

from treadle import whole_file
from treadle.recipes.driving.episodes import COMMANDS, branch_of
from treadle.recipes.driving.sim.interface import TICK, Controls, Drivers, Route, Simulator, State, View
from treadle.recipes.driving.sim.scoring import attempt

_SIZE, _CAPTION = (400, 198), 18


def record(simulator: Simulator, route: Route, drivers: Drivers, path: Path) -> None:
    frames = []

    def filmed(state: State, camera: Callable[[], View]) -> Controls:
        (controls,) = drivers([state], [camera])
        frame = Image.fromarray(camera().image).resize(_SIZE, Image.Resampling.NEAREST)
        frames.append(ImageOps.expand(frame, (0, 0, 0, _CAPTION)))
        values = "   ".join(f"{name} {value:.2f}" for name, value in controls._asdict().items())
        caption = f"{COMMANDS[branch_of(state.command)]}   {state.speed * 3.6:.0f} km/h   {values}"
        ImageDraw.Draw(frames[-1]).text((4, _SIZE[1] + 3), caption)
        return controls

    outcome = attempt(simulator, route, filmed)
    ImageDraw.Draw(frames[-1]).text((_SIZE[0] - 52, _SIZE[1] + 3), outcome.ending, fill="yellow")
    durations = [round(TICK * 1000)] * (len(frames) - 1) + [1500]
    frames = [frame.quantize(method=Image.Quantize.FASTOCTREE) for frame in frames]
    with whole_file(path) as file:
        frames[0].save(file, "GIF", save_all=True, append_images=frames[1:], duration=durations, loop=0, optimize=False)
