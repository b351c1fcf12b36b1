"""The rules of NoCrash and Traffic-school, for any simulator."""

import csv
import math
from collections import Counter, deque
from collections.abc import Generator, Iterable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import NormalDist
from typing import Any, Literal, NamedTuple

from treadle import whole_file
from treadle.recipes.driving.sim.interface import TICK, Controls, Driver, Drivers, Route, Simulator, State, one_by_one

Ending = Literal["arrived", "collision", "lost", "timeout"]
_LOST = 20.0


class Outcome(NamedTuple):
    ending: Ending
    lawful: bool


@dataclass(frozen=True)
class Score:
    """Shares of the routes from 0 to 1, with their 95% intervals, then how many ended badly in each way."""

    model: str
    look: str
    density: str
    routes: int
    nocrash: float
    traffic_school: float
    nocrash_low: float
    nocrash_high: float
    traffic_school_low: float
    traffic_school_high: float
    collisions: int
    lost: int
    timeouts: int

    def worded(self, rule: Literal["nocrash", "traffic_school"]) -> str:
        return "{:.0%} ({:.0%}-{:.0%})".format(*(getattr(self, rule + end) for end in ("", "_low", "_high")))

    def row(self) -> dict[str, Any]:
        """For people to read."""
        shares = {"NoCrash": self.worded("nocrash"), "Traffic-school": self.worded("traffic_school")}
        endings = {"collisions": self.collisions, "lost": self.lost, "timeouts": self.timeouts}
        return (
            {"model": self.model, "look": self.look, "density": self.density, "routes": self.routes} | shares | endings
        )


def attempt(simulator: Simulator, route: Route, driver: Driver) -> Outcome:
    return attempts([simulator], [route], one_by_one(driver))[0]


def attempts(simulators: Sequence[Simulator], routes: Sequence[Route], drivers: Drivers) -> list[Outcome]:
    """The outcome of each route. As many are driven side by side as there are simulators."""
    outcomes = {}
    for first in range(0, len(routes), len(simulators)):
        drives = list(map(_judged, simulators, routes[first : first + len(simulators)]))
        states = dict(enumerate(map(next, drives)))
        while states:
            chosen = drivers(list(states.values()), [simulators[car].view for car in states])
            for car, controls in zip(list(states), chosen, strict=True):
                try:
                    states[car] = drives[car].send(controls)
                except StopIteration as end:
                    outcomes[first + car] = end.value
                    del states[car]
    return [outcomes[number] for number in range(len(routes))]


def _judged(simulator: Simulator, route: Route) -> Generator[State, Controls, Outcome]:
    state = simulator.reset(route)
    recent, lawful = deque([state], maxlen=10), True
    for _ in range(int((state.route_length / (5 / 3.6) + 20) / TICK)):
        state = simulator.step((yield state))
        lawful &= not (
            state.ran_red_light
            or state.sidewalk - recent[0].sidewalk > 0.3
            or state.opposite_lane - recent[0].opposite_lane > 0.4
        )
        recent.append(state)
        if state.collided:
            return Outcome("collision", lawful)
        if state.to_goal < 2:
            return Outcome("arrived", lawful)
        if state.off_route > _LOST:
            return Outcome("lost", lawful)
    return Outcome("timeout", lawful)


def score(model: str, look: str, density: str, outcomes: Sequence[Outcome]) -> Score:
    routes, endings = len(outcomes), Counter(outcome.ending for outcome in outcomes)
    arrived, lawful = endings["arrived"], outcomes.count(Outcome("arrived", True))
    shares = (arrived / routes, lawful / routes, *wilson(arrived, routes), *wilson(lawful, routes))
    return Score(model, look, density, routes, *shares, endings["collision"], endings["lost"], endings["timeout"])


def pooled(scores: Sequence[Score]) -> Score:
    """One score over the routes of several densities."""
    outcomes = []
    for one in scores:
        arrived, lawful = round(one.nocrash * one.routes), round(one.traffic_school * one.routes)
        counts: dict[Ending, int] = {"collision": one.collisions, "lost": one.lost, "timeout": one.timeouts}
        outcomes += [Outcome("arrived", number < lawful) for number in range(arrived)]
        outcomes += [Outcome(ending, False) for ending in Counter(counts).elements()]
    return score(scores[0].model, scores[0].look, "all", outcomes)


def write_csv(path: Path, scores: Sequence[Score], columns: Sequence[str] = ()) -> None:
    """By default with every field."""
    with whole_file(path, "w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, columns or list(asdict(scores[0])), extrasaction="ignore")
        writer.writeheader()
        writer.writerows(map(asdict, scores))


def as_line(cells: Iterable[Any]) -> str:
    """The names or the values of a `Score.row`, in columns."""
    return "{:<16}{:<8}{:<9}{:>6}  {:<18}{:<18}{:>10}{:>6}{:>10}".format(*cells)


def wilson(successes: int, trials: int) -> tuple[float, float]:
    """The 95% score interval of a share, which stays honest at none and at all."""
    z = NormalDist().inv_cdf(0.975)
    middle, spread = successes + z**2 / 2, z * math.sqrt(successes * (trials - successes) / trials + z**2 / 4)
    return max((middle - spread) / (trials + z**2), 0.0), min((middle + spread) / (trials + z**2), 1.0)
