"""The benchmarks' rules, on a scripted simulator."""

import pytest

from treadle.recipes.driving.sim.expert import expert
from treadle.recipes.driving.sim.interface import Intentions, State
from treadle.recipes.driving.sim.scoring import Outcome, attempt, pooled, score, wilson

START = {
    "speed": 0,
    "command": 2,
    "intentions": Intentions(1, 1, 1),
    "waypoint": 6 + 0j,
    "to_goal": 50,
    "route_length": 50,
    "off_route": 0,
    "sidewalk": 0,
    "opposite_lane": 0,
    "collided": False,
    "ran_red_light": False,
}
GOAL = {"to_goal": 1.9}


class Scripted:
    view = None

    def __init__(self, changes):
        self.changes = iter(changes)

    def reset(self, route):
        return State(**START)

    def step(self, controls):
        return State(**START | next(self.changes, {}))


@pytest.mark.parametrize(
    ("changes", "outcome"),
    [
        ([GOAL], ("arrived", True)),
        ([{"to_goal": 2.1}], ("timeout", True)),
        ([{}] * 558 + [GOAL], ("arrived", True)),  # 50 m at 5 km/h take 36 s
        ([{}] * 560 + [GOAL], ("timeout", True)),
        ([GOAL | {"collided": True}], ("collision", True)),
        ([{"off_route": 21}, GOAL], ("lost", True)),
        ([{"ran_red_light": True}, GOAL], ("arrived", False)),
        ([{"sidewalk": 0.31}, GOAL], ("arrived", False)),
        ([{"sidewalk": 0.29, "opposite_lane": 0.39}, GOAL], ("arrived", True)),
        ([{"opposite_lane": 0.41}, GOAL], ("arrived", False)),
        ([{"sidewalk": 0.029 * n} for n in range(1, 30)] + [GOAL], ("arrived", True)),
        ([{"sidewalk": 0.031 * n} for n in range(1, 30)] + [GOAL], ("arrived", False)),
    ],
)
def test_how_a_drive_ends(changes, outcome):
    assert attempt(Scripted(changes), None, expert) == outcome


def test_traffic_school_needs_arrival_too():
    outcomes = [("arrived", True), ("arrived", False), ("collision", True), ("timeout", True)]
    found = score("m", "seen", "empty", [Outcome(*outcome) for outcome in outcomes])
    assert (found.nocrash, found.traffic_school, found.collisions, found.lost, found.timeouts) == (0.5, 0.25, 1, 0, 1)
    assert (found.traffic_school_low, found.traffic_school_high) == wilson(1, 4)


def test_pooled_scores_are_those_of_all_the_routes():
    outcomes = [Outcome(ending, lawful) for ending in ("arrived", "collision", "lost", "timeout") for lawful in (0, 1)]
    parts = [outcomes * 3 + outcomes[:1], outcomes[1:5], outcomes[1:2] * 49]
    whole = score("m", "seen", "all", [outcome for part in parts for outcome in part])
    assert pooled([score("m", "seen", "empty", part) for part in parts]) == whole


@pytest.mark.parametrize(
    ("successes", "trials", "interval"),
    [(81, 263, (0.2553, 0.3662)), (15, 148, (0.0624, 0.1605)), (0, 20, (0, 0.1611)), (1, 29, (0.0061, 0.1718))],
)
def test_intervals_match_newcombe_1998(successes, trials, interval):
    assert wilson(successes, trials) == pytest.approx(interval, abs=1e-4)
