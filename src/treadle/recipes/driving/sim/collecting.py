"""Record the expert in the format of CARLA's data collector."""

import dataclasses
import json
import math
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock
from PIL import Image

from treadle import UsageError, whole_file
from treadle.recipes.driving.episodes import CAMERAS
from treadle.recipes.driving.sim.expert import disturbed, expert, lapses, pulses, speeds
from treadle.recipes.driving.sim.interface import RANDOM, TICK, TURNS, Controls, Route, Simulator, State, View
from treadle.recipes.driving.sim.scoring import attempt
from treadle.recipes.driving.sim.settings import PLAIN_RECORDING, Collect

_TRIES = 20
_PRINT = partial(print, flush=True)


def collect(simulator: Simulator, settings: Collect, say: Callable[[str], None] = _PRINT) -> None:
    settings.out.mkdir(parents=True, exist_ok=True)
    with _locked(settings):
        for number in range(settings.episodes):
            folder = settings.out / f"episode_{number:05d}"
            if not folder.exists():
                unfinished = settings.out / "unfinished"
                route, frames = _record_episode(simulator, settings, number, unfinished)
                unfinished.rename(folder)
                say(f"{folder.name}: {frames} frames, {route.look}, {route.density}")
    frames = sum(1 for _ in settings.out.glob("episode_*/measurements_*.json"))
    say(f"{settings.out} holds {frames} frames, or {frames * settings.every * TICK / 3600:.2f} hours")


@contextmanager
def _locked(settings: Collect) -> Iterator[None]:
    """Start a dataset, or check that the one already there was recorded in the same way. Others wait their turn."""
    wanted = settings.recording()
    path, lock = settings.out / "metadata.json", settings.out / ".lock"

    def is_empty() -> bool:  # a kill leaves a draft
        return all(each == lock or each.name.startswith(f".{path.name}.") for each in settings.out.iterdir())

    if not is_empty():  # so that no lock is left in someone else's folder
        _refuse_changes(path, wanted)
    with FileLock(lock):
        if is_empty():
            with whole_file(path) as file:
                file.write(_json({"treadle": wanted}))
        _refuse_changes(path, wanted)
        yield


def _refuse_changes(path: Path, wanted: dict[str, Any]) -> None:
    try:
        recorded = {"pedal_noise": 0.0} | PLAIN_RECORDING | json.loads(path.read_bytes())["treadle"]
        changed = [name for name in wanted if recorded[name] != wanted[name]]
    except (FileNotFoundError, ValueError, KeyError, TypeError, RecursionError):
        cause = "holds files that `driving collect` did not write"
        raise UsageError(f"{path.parent} {cause}: choose another --out") from None
    for name in changed:
        cause = f"was recorded with --{name.replace('_', '-')} {recorded[name]}, not {wanted[name]}"
        raise UsageError(f"{path.parent} {cause}: choose another --out")


def _record_episode(simulator: Simulator, settings: Collect, number: int, folder: Path) -> tuple[Route, int]:
    """As in CARLA's collector, a drive that fails is thrown away. With lapses, one that fails shows most."""
    looks, density = simulator.looks("seen"), settings.traffic[number // 3 % len(settings.traffic)]
    at_random = np.random.default_rng((2, settings.seed, number)).random() < settings.random_looks
    look = RANDOM if at_random else looks[number % len(looks)]
    for try_ in range(_TRIES):
        seed = (0, settings.seed, number, try_)
        route = Route(TURNS[number % 3], density, look, False, seed)
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        recorder = _Recorder(simulator, settings, route, folder)
        if attempt(simulator, route, recorder).ending == "arrived" or settings.lapses:
            (folder / "metadata.json").write_bytes(
                _json({"weather": route.look, "density": route.density, "turn": route.turn})
            )
            return route, recorder.frames
    raise UsageError(f"the expert failed {_TRIES} times on episode {number}: lower --noise")


class _Recorder:
    """A driver. It saves the expert's controls as the targets, and drives with the disturbed ones."""

    def __init__(self, simulator: Simulator, settings: Collect, route: Route, folder: Path) -> None:
        self.frames = self._ticks = 0
        self._simulator, self._folder, self._every = simulator, folder, settings.every
        self._cameras = CAMERAS if settings.sides else {0: CAMERAS[0]}
        steering, pedals, attention, pace = np.random.default_rng(route.seed).spawn(4)
        self._noises = pulses(settings.noise, steering), pulses(settings.pedal_noise, pedals)
        self._lapses, self._speeds = lapses(settings.lapses, attention), speeds(settings.random_speeds, pace)

    def __call__(self, state: State, camera: Callable[[], View]) -> Controls:
        whim = next(self._lapses)
        driven = expert(dataclasses.replace(state, intentions=whim) if whim else state, camera)
        driven = disturbed(driven, *map(next, self._noises))
        if self._ticks % self._every == 0:
            if (speed := next(self._speeds)) is not None:
                state = dataclasses.replace(state, speed=speed)
            self._save(state, expert(state, camera), driven)
        self._ticks += 1
        return driven

    def _save(self, state: State, target: Controls, driven: Controls) -> None:
        for angle, name in self._cameras.items():
            image, mask = self._simulator.view(math.radians(angle))
            in_red = np.zeros_like(image)
            in_red[..., 0] = mask
            for kind, pixels in (("RGB", image), ("SemanticSeg", in_red)):
                Image.fromarray(pixels).save(self._folder / f"{name}{kind}_{self.frames:05d}.png", compress_level=1)
        measurements = {
            **target._asdict(),
            **{f"{name}_noise": value for name, value in driven._asdict().items()},
            **{f"stop_{name}": value for name, value in state.intentions._asdict().items()},
            "directions": float(state.command),
            "gameTimestamp": round(self._ticks * TICK * 1000),
            "playerMeasurements": {
                "forwardSpeed": state.speed,
                "intersectionOffroad": state.sidewalk,
                "intersectionOtherlane": state.opposite_lane,
            },
        }
        (self._folder / f"measurements_{self.frames:05d}.json").write_bytes(_json(measurements))
        self.frames += 1


def _json(values: dict[str, Any]) -> bytes:
    return json.dumps(values, indent=1, sort_keys=True).encode()
