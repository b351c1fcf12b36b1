"""Collecting and driving in a simulator. The commands import it only when they run."""

from typing import TYPE_CHECKING

from treadle.recipes.driving.sim.settings import Collect, Drive

if TYPE_CHECKING:
    from treadle.recipes.driving.sim.scoring import Score


def collect(settings: Collect) -> None:
    from treadle.recipes.driving.sim import collecting, junction

    collecting.collect(junction.Junction(), settings)


def drive(settings: Drive) -> "list[Score]":
    from treadle.recipes.driving.sim import junction, testing

    first, *others = junction.fleet()
    return testing.drive(first, settings, others)
