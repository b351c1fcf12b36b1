"""Send a driver along held-out routes, and report."""

from collections.abc import Sequence
from itertools import product

from treadle.recipes.driving.sim.animation import record
from treadle.recipes.driving.sim.drivers import load_drivers
from treadle.recipes.driving.sim.interface import TURNS, Route, Simulator
from treadle.recipes.driving.sim.scoring import Score, as_line, attempts, score, write_csv
from treadle.recipes.driving.sim.settings import DENSITIES, Density, Drive


def held_out_routes(count: int, looks: list[str], density: Density, seed: int) -> list[Route]:
    """All looks share their routes. Each density has its own, so that their scores can be pooled."""
    seeds = [(1, seed, n, DENSITIES.index(density)) for n in range(count)]
    return [Route(TURNS[n % 3], density, looks[n // 3 % len(looks)], True, seeds[n]) for n in range(count)]


def drive(simulator: Simulator, settings: Drive, others: Sequence[Simulator] = ()) -> list[Score]:
    """With `others`, several routes are driven side by side, which is faster for a network."""
    model, drivers = load_drivers(settings.driver, settings.checkpoint)
    for path in filter(None, (settings.out, settings.record)):
        path.parent.mkdir(parents=True, exist_ok=True)
    conditions = {
        (look, density): held_out_routes(settings.routes, simulator.looks(look), density, settings.seed)
        for look, density in product(settings.looks, settings.densities)
    }
    if settings.record:
        record(simulator, next(iter(conditions.values()))[0], drivers, settings.record)
    print(f"{model}: success on {settings.routes} routes each, with 95% intervals")
    scores = []
    for (look, density), routes in conditions.items():
        scores.append(score(model, look, density, attempts([simulator, *others], routes, drivers)))
        row = scores[-1].row()
        if len(scores) == 1:
            print(as_line(row))
        print(as_line(row.values()), flush=True)
    if settings.out:
        write_csv(settings.out, scores)
    return scores
