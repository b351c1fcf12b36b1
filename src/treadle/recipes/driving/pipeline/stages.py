"""The stages, as the steps of one run. Each can be begun again after a kill, and keeps what it had done."""

import dataclasses
from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import treadle
from treadle.recipes.driving import teacher, training
from treadle.recipes.driving.pipeline import summary
from treadle.recipes.driving.pipeline.settings import Pipeline, stage
from treadle.recipes.driving.settings import Embed
from treadle.recipes.driving.sim import animation, collecting, junction
from treadle.recipes.driving.sim.drivers import BUILT_IN, load_drivers
from treadle.recipes.driving.sim.interface import Drivers
from treadle.recipes.driving.sim.scoring import Score, attempts, score
from treadle.recipes.driving.sim.settings import Density, Looks
from treadle.recipes.driving.sim.testing import held_out_routes

EPISODES_A_STEP = 18  # times --every. A signal waits for the step's end
WAYS_ON = "Use --restart, or a new run folder. To keep recorded episodes, give the new one --data RUN/data"


def run(settings: Pipeline) -> "treadle.Run":
    settled = dataclasses.replace(settings, data=settings.data or ".").settled()  # RUN/data does not exist yet
    settings = dataclasses.replace(settled, data=settings.data and settled.data)
    if (
        settings.restart
        and settings.run
        and Path(settings.data or "/").resolve().is_relative_to(settings.run.resolve())
    ):
        raise treadle.UsageError(f"--restart would move --data aside with the rest of {settings.run}: use a new --run")
    for name in settings.trained:
        training.new_model(settings.training(name, Path()))  # refuses a network that cannot be built
    try:
        return Stages(settings).run()
    except treadle.Changed as error:  # no change can be allowed, as earlier stages would not follow it
        raise treadle.UsageError(str(error).partition("There are three ways on")[0] + WAYS_ON) from None


class Stages:
    def __init__(self, settings: Pipeline) -> None:
        self._settings, self._simulators = settings, junction.fleet()
        self._state: dict[str, Any] = {"scores": []}

    def run(self) -> "treadle.Run":
        settings, stages = self._settings, list(self._stages())
        reporter = treadle.Reporter(minutes=0.5)
        self._loop = treadle.Loop(
            state=self._state,
            steps=len(stages),
            run=settings.run,
            restart=settings.restart,
            seed=settings.seed,
            device=settings.device,
            save=treadle.At(0) | treadle.Every(steps=1),
            quiet=True,  # the networks have the progress bar
            config=settings.compared(),
            notes={"recipe": "driving all", "settings": settings.saved(), "test_weights": summary.WEIGHTS},
            sinks=[reporter],
        )
        with self._loop as loop:
            assert loop.run.path
            self._folder = loop.run.path
            self._say(f"{self._folder}: {loop.run.step} of {len(stages)} stages are done.")
            self._refuse_deleted([name for name, _ in stages[loop.run.step :]])
            for step in loop:
                name, work = stages[step.number - 1]
                self._say(f"Stage {step.number} of {len(stages)}: {name}.")
                work()
                summary.write(self._folder, settings, self._scores)
                reporter.refresh()
                if step.number == len(stages):
                    loop.record(summary.totals([each for each in self._scores if each.model not in BUILT_IN]))
            summary.write(self._folder, settings, self._scores)  # a finished run gets back a deleted scores.csv
            self._say(summary.as_text(settings, self._scores))
            self._say(f"See {self._folder / 'report.html'} and {self._folder / summary.SCORES}.")
        return loop.run

    def _stages(self) -> Iterator[tuple[str, Callable[[], Any]]]:
        settings = self._settings
        if settings.trained and not settings.data:
            at_once = EPISODES_A_STEP * settings.every
            for count in (*range(at_once, settings.episodes, at_once), settings.episodes):
                yield f"collect: up to episode {count} of {settings.episodes}", partial(self._collect, count)
        for name in settings.trained:
            if name == "mimic":
                yield "embed", self._embed
            yield f"train: {name}", partial(self._train, name)
        for name in settings.models:
            for look, density in product(settings.looks, settings.densities):
                yield f"drive: {name}, {look}, {density}", partial(self._drive, name, look, density)
        yield "record a drive", self._record

    def _refuse_deleted(self, left: list[str]) -> None:
        """What a stage that is done made must still be there for those that are left."""
        kinds = {name.partition(":")[0] for name in left}
        needed = [stage(self._folder, name) for name in self._settings.trained if left and f"train: {name}" not in left]
        if "train" in kinds and "collect" not in kinds and not self._settings.data:
            needed.append(self._settings.collecting(self._folder).out)
        for path in needed:
            if not path.exists():
                raise treadle.UsageError(f"{path} is gone, and later stages need it: put it back, or use a new --run")

    def _collect(self, count: int) -> None:
        settings = dataclasses.replace(self._settings.collecting(self._folder), episodes=count)
        collecting.collect(self._simulators[0], settings, self._loop.say)

    def _train(self, name: str) -> None:
        training.train(self._settings.training(name, self._folder))

    def _embed(self) -> None:
        mimic = self._settings.training("mimic", self._folder)
        wanted = Embed(
            run=stage(self._folder, "teacher"), data=mimic.data, maps=mimic.matches_maps, device=mimic.device
        )
        teacher.embed(wanted, self._say)

    def _drive(self, name: str, look: Looks, density: Density) -> None:
        routes = held_out_routes(self._settings.routes, self._simulators[0].looks(look), density, self._settings.seed)
        found = score(name, look, density, attempts(self._simulators, routes, self._drivers(name)))
        self._state["scores"] = [*self._state["scores"], dataclasses.asdict(found)]
        self._say(f"NoCrash {found.worded('nocrash')}, Traffic-school {found.worded('traffic_school')}")

    def _record(self) -> None:
        name, look, density = summary.filmed(self._settings)
        (route,) = held_out_routes(1, self._simulators[0].looks(look), density, self._settings.seed)
        animation.record(self._simulators[0], route, self._drivers(name), self._folder / summary.FILM)

    def _drivers(self, name: str) -> Drivers:
        # A mimic's valid/loss is mostly about embeddings, so each student's best would be chosen by another rule.
        checkpoint = "best" if name == "teacher" else "last"
        return load_drivers(name if name in BUILT_IN else str(stage(self._folder, name)), checkpoint)[1]

    @property
    def _scores(self) -> list[Score]:
        return [Score(**row) for row in self._state["scores"]]

    def _say(self, text: str) -> None:
        self._loop.say(text)
        if not self._settings.quiet:
            print(text, flush=True)
