"""The camera, the road and the traffic."""

import math
from itertools import islice

import numpy as np
import pytest

pytest.importorskip("highway_env")

from highway_env.envs.intersection_env import IntersectionEnv

from treadle.recipes.driving.sim import layout
from treadle.recipes.driving.sim.camera import Band, Box, Camera
from treadle.recipes.driving.sim.expert import expert, intentions, pulses, straight
from treadle.recipes.driving.sim.interface import FOLLOW, LEFT, RIGHT, STRAIGHT, TURNS, Controls, Route, one_by_one
from treadle.recipes.driving.sim.junction import Junction
from treadle.recipes.driving.sim.looks import LOOKS
from treadle.recipes.driving.sim.scoring import attempt, attempts
from treadle.recipes.driving.sim.settings import DENSITIES
from treadle.recipes.driving.sim.testing import held_out_routes
from treadle.recipes.driving.sim.traffic import Car, Walker


def route(turn=STRAIGHT, density="empty", look="noon", seed=0, held_out=True):
    return Route(turn, density, look, held_out, (seed,))


def carla_pixel(ahead, right, height):
    """Row and column by the collector's steps: tilt, project to 800x600, cut, resize."""
    pitch, focal = math.radians(-15), 400 / math.tan(math.radians(50))
    tilt = np.array([[math.cos(pitch), math.sin(pitch)], [-math.sin(pitch), math.cos(pitch)]])
    depth, up = tilt @ (ahead, height - 1.4)
    return int((300 - focal * up / depth - 90) * 88 / 395), int((400 + focal * right / depth) / 4)


def test_the_ground_is_where_carlas_camera_would_see_it():
    mask = Camera(LOOKS["noon"]).render(2 + 20j, -1j, [], 0).mask  # in the right lane, 6 m before the stop line
    expected = {(4, 0): 7, (4, 1.7): 7, (4, 2.3): 8, (5, 4.6): 8, (5, 5.5): 9, (6, 0): 6, (6, -4): 7, (7, -7): 8}
    assert {place: mask[carla_pixel(*place, 0)] for place in expected} == expected
    horizon = carla_pixel(1e6, 0, 0)[0]
    assert not mask[:horizon].any() and mask[horizon + 1 :].all()


def test_boxes_are_where_carlas_camera_would_see_them_and_the_near_hides_the_far():
    near = Box(4, 8 + 2j, 1, 0.01, 1, [Band(0, 2, (200, 0, 0))])
    far, behind = near._replace(kind=10, place=12 + 3j, width=4), near._replace(kind=1, place=-8 + 0j)
    image, mask = Camera(LOOKS["noon"]).render(0j, 1, [near, far, behind], 0)
    rows, columns = np.nonzero(mask == 4)
    assert (rows.min(), columns.max()) == pytest.approx(carla_pixel(8, 2.5, 2), abs=1)
    assert (rows.max(), columns.min()) == pytest.approx(carla_pixel(8, 1.5, 0), abs=1)
    assert np.allclose(np.median(image[mask == 4], 0), (200, 0, 0), atol=6)
    assert (mask == 10).any() and not (mask == 1).any()


def test_the_road_that_is_drawn_holds_highway_envs_lanes():
    for lane in IntersectionEnv().road.network.lanes_list():
        places = {
            side: np.array([complex(*lane.position(along, side)) for along in np.linspace(1, lane.length - 1, 9)])
            for side in (-1.9, 1.9, 2.1)
        }
        assert (layout.beyond_kerb(places[-1.9]) < 0).all() and (layout.beyond_kerb(places[1.9]) < 0).all()
        if lane.length == 100:
            forward = complex(*lane.direction)
            assert (layout.beyond_kerb(places[2.1]) > 0).all()
            assert not layout.against_traffic(places[1.9], forward).any()
            assert layout.against_traffic(places[1.9], -forward).all()


def test_looks_change_the_image_and_never_the_mask():
    junction, views = Junction(), []
    assert sorted(junction.looks("seen") + junction.looks("unseen") + junction.looks("final")) == sorted(LOOKS)
    for look in LOOKS:
        junction.reset(route(density="dense", look=look))
        views.append(junction.view())
    assert all(np.array_equal(view.mask, views[0].mask) for view in views)
    assert all(abs(view.image - views[0].image.astype(int)).mean() > 10 for view in views[1:])


def test_intentions_follow_the_collectors_rule():
    assert intentions(20, 15, 35) == (0.5, 0.5, 0.5)
    assert intentions(9.9, 7.4, 11.9) == (0, 0, 0)
    assert intentions(41, 31, 35.1) == intentions(math.inf, math.inf, math.inf) == (1, 1, 1)


def test_noise_fills_its_share_of_the_time_on_both_sides():
    offsets = np.array(list(islice(pulses(0.2, np.random.default_rng(0)), 40_000)))
    assert [(offsets > 0).mean(), (offsets < 0).mean()] == pytest.approx([0.1, 0.1], abs=0.02)


@pytest.mark.parametrize(("turn", "side"), [(LEFT, -1), (RIGHT, 1), (STRAIGHT, 0)])
def test_the_command_is_announced_and_right_is_positive(turn, side):
    commands, steers = [], []

    def driver(state, camera):
        commands.append(state.command)
        steers.append(expert(state, camera).steer)
        return expert(state, camera)

    assert attempt(Junction(), route(turn), driver) == ("arrived", True)
    assert commands[0] == commands[-1] == FOLLOW and set(commands) == {FOLLOW, turn}
    assert max(steers, key=abs) == pytest.approx(0.42 * side, abs=0.15)


@pytest.mark.parametrize("density", ["regular", "dense"])
def test_the_expert_arrives_lawfully_in_traffic(density):
    junction = Junction()
    assert {attempt(junction, one, expert) for one in held_out_routes(3, ["noon"], density, 0)} == {("arrived", True)}


def test_never_steering_succeeds_on_the_straight_third_alone():
    routes = held_out_routes(12, ["noon"], "empty", 0)
    assert [one.turn for one in routes if attempt(Junction(), one, straight).ending == "arrived"] == [STRAIGHT] * 4


def test_routes_end_side_by_side_as_they_do_alone():
    routes = held_out_routes(5, ["noon"], "empty", 0)
    alone = [attempt(Junction(), one, straight) for one in routes]
    assert attempts([Junction() for _ in range(3)], routes, one_by_one(straight)) == alone
    assert len(set(alone)) > 1


def test_the_first_hazard_is_the_one_that_a_search_of_the_whole_stretch_finds():
    random = np.random.default_rng(0)
    for path in layout.paths().values():
        for start in random.integers(240, 480, 20):
            stretch = path.points[start : start + 132]
            places = random.choice(stretch, 3) + random.normal(0, 3, (3, 2)) @ [1, 1j]
            gaps = abs(stretch[:, None] - places)
            ahead = gaps.argmin(0)[gaps.min(0) < 2.8] / 4
            assert path.first_ahead(start / 4, places.tolist(), 2.8, 33) == ahead[ahead > 2.5].min(initial=np.inf)


def test_densities_share_no_route():
    assert len({one.seed for density in DENSITIES for one in held_out_routes(6, ["noon"], density, 0)}) == 18


def test_held_out_routes_never_start_where_others_do():
    junction, starts = Junction(), {True: set(), False: set()}
    for seed in range(60):
        for held_out, found in starts.items():
            junction.reset(route(TURNS[seed % 3], seed=seed, held_out=held_out))
            found.add(junction.traffic.ego.along)
    assert len(starts[True]) > 5 and not starts[True] & starts[False]


@pytest.mark.parametrize("hazard", ["vehicle", "pedestrian"])
def test_the_expert_stops_for_a_hazard_that_full_throttle_hits(hazard):
    def approach(driver):
        junction = Junction()
        junction.reset(route())
        ego = junction.traffic.ego
        junction.traffic.step = lambda: None
        junction.traffic.lights.signal = lambda arm: "green"
        if hazard == "vehicle":
            junction.traffic.cars.append(Car.on(ego.path.arm, STRAIGHT, ego.along + 20))
        else:
            junction.traffic.walkers.append(Walker(ego.path.arm, abs(ego.place) - 20, 2, 0, 0, (0, 0, 0)))
        state = junction.step(Controls(0, 0, 1))
        assert (junction.view().mask == {"vehicle": 10, "pedestrian": 4}[hazard]).any()
        for _ in range(80):
            if (state := junction.step(driver(state, None))).collided:
                break
        return state

    careful = approach(expert)
    assert not careful.collided and careful.speed < 1e-6
    assert careful.intentions._asdict() == {"traffic_lights": 1, "vehicle": 1, "pedestrian": 1} | {hazard: 0}
    assert approach(lambda state, camera: Controls(0, 1, 0)).collided


@pytest.mark.parametrize(("signal", "lamp"), [("red", (255, 30, 25)), ("green", (30, 255, 110))])
def test_the_light_is_in_view_from_where_the_expert_waits_and_only_red_can_be_run(signal, lamp):
    junction = Junction()
    state = junction.reset(route())
    junction.traffic.lights.signal = lambda arm: "red"
    for _ in range(150):
        state = junction.step(expert(state, None))
    assert state.speed < 1e-6 and state.intentions.traffic_lights == 0 and not state.ran_red_light
    junction.traffic.lights.signal = lambda arm: signal
    junction.step(Controls(0, 0, 1))
    image, mask = junction.view()
    assert (image[mask == 12] == lamp).all(1).sum() > 30
    for _ in range(25):
        state = junction.step(Controls(0, 1, 0))
    assert state.ran_red_light == (signal == "red")


@pytest.mark.parametrize(("steer", "entered"), [(0.1, "sidewalk"), (-0.1, "opposite_lane")])
def test_drifting_leaves_the_lane_on_that_side(steer, entered):
    junction = Junction()
    state = junction.reset(route())
    while state.off_route < 2.5:
        state = junction.step(Controls(steer, 0.3, 0))
    assert getattr(state, entered) == state.sidewalk + state.opposite_lane > 0.5


def test_other_cars_get_through_and_keep_apart():
    junction, crossed = Junction(), 0
    junction.reset(route(density="dense"))
    for _ in range(300):
        junction.step(Controls(0, 0, 1))
        places = np.array([car.place for car in junction.traffic.cars])
        assert np.sort(abs(places[:, None] - places))[:, 1].min() > 3.5
        crossed += layout.in_junction(places).sum()
    assert crossed
