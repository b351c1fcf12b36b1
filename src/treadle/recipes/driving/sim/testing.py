"""Send a driver along held-out routes, and report."""

import csv
from collections.abc import Sequence
from dataclasses import asdict
from itertools import product

from treadle import whole_file
from treadle.recipes.driving.sim.animation import record
from treadle.recipes.driving.sim.drivers import load_drivers
from treadle.recipes.driving.sim.interface import TURNS, Route, Simulator
from treadle.recipes.driving.sim.scoring import Score, attempts, score
from treadle.recipes.driving.sim.settings import DENSITIES, Density, Drive

_ROW = "{:<8}{:<9}{:<18}{:<18}{:>10}{:>6}{:>10}"


def held_out_routes(count: int, looks: list[str], density: Density, seed: int) -> list[Route]:
    """Seen and unseen looks share their routes. Each density has its own, so that their scores can be pooled."""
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
    print(_ROW.format("look", "density", "NoCrash", "Traffic-school", "collisions", "lost", "timeouts"))
    scores = []
    for (look, density), routes in conditions.items():
        scores.append(score(model, look, density, attempts([simulator, *others], routes, drivers)))
        print(_row(scores[-1]), flush=True)
    if settings.out:
        rows = [asdict(one) for one in scores]
        with whole_file(settings.out, "w", encoding="utf-8", newline="") as file:
            writer = csv.DictWriter(file, list(rows[0]))
            writer.writeheader()
            writer.writerows(rows)
    return scores


def _row(one: Score) -> str:
    shares = one.worded("nocrash"), one.worded("traffic_school")
    return _ROW.format(one.look, one.density, *shares, one.collisions, one.lost, one.timeouts)
