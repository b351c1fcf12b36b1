"""The simulator: highway-env's intersection, bicycle model and collision test, with our own traffic and camera."""

import cmath
from functools import cache

import numpy as np

from treadle.errors import needs_extra
from treadle.recipes.driving.sim import layout, scenery
from treadle.recipes.driving.sim.camera import AHEAD, Box, Camera
from treadle.recipes.driving.sim.expert import FULL_LOCK, acceleration
from treadle.recipes.driving.sim.interface import RANDOM, TICK, Controls, Route, State, View
from treadle.recipes.driving.sim.looks import LOOKS, random_look
from treadle.recipes.driving.sim.settings import Looks
from treadle.recipes.driving.sim.traffic import AT_STOP_LINE, Car, Traffic

with needs_extra("driving"):
    from highway_env.utils import are_polygons_intersecting
    from highway_env.vehicle.kinematics import Vehicle

_LOOK_AHEAD = 6.0
_FOOTPRINT = (
    np.linspace(-0.4, 0.4, 5)[:, None] * Vehicle.LENGTH + 1j * np.linspace(-0.45, 0.45, 10) * Vehicle.WIDTH
).ravel()


class Junction:
    def looks(self, group: Looks) -> list[str]:
        return [name for name, look in LOOKS.items() if look.group == group]

    def reset(self, route: Route) -> State:
        random = np.random.default_rng(route.seed)
        before, after = (2 * random.integers((12, 7), (23, 15)) + route.held_out).tolist()
        ego = Car.on(int(random.integers(4)), route.turn, layout.ARM - before)
        ego.place += 1j * ego.forward * random.uniform(-0.5, 0.5)
        end = ego.path.length - layout.ARM + after
        self._goal, self._length = ego.path.at(end), end - ego.along
        self._body = Vehicle(None, [ego.place.real, ego.place.imag], cmath.phase(ego.forward))
        self._route, self._houses = route, scenery.houses(random)
        self._frame, self._ran_red_light = 0, False
        self.traffic = Traffic(ego, route.density, random)
        return self._state(ego.path.locate(ego.place)[1])

    def step(self, controls: Controls) -> State:
        steer, throttle, brake = np.clip(controls, (-1, 0, 0), 1).tolist()
        body, ego = self._body, self.traffic.ego
        body.act({"steering": steer * FULL_LOCK, "acceleration": acceleration(ego.speed, throttle, brake)})
        body.step(TICK)
        ego.place, ego.forward = complex(*body.position), cmath.rect(1, body.heading)
        before, ego.speed = ego.along, max(float(body.speed), 0.0)
        ego.along, off_route = ego.path.locate(ego.place)
        self._ran_red_light |= before <= AT_STOP_LINE < ego.along and self.traffic.lights.signal(ego.path.arm) == "red"
        self.traffic.step()
        self._frame += 1
        return self._state(off_route)

    def view(self, yaw: float = 0.0) -> View:
        ego = self.traffic.ego
        eye, forward = ego.place + AHEAD * ego.forward, ego.forward * cmath.rect(1, yaw)
        if self._route.look == RANDOM:
            camera = Camera(random_look(np.random.default_rng((*self._route.seed, self._frame))))
        else:
            camera = _camera(self._route.look)
        boxes = self._houses + scenery.road_users(self.traffic) + scenery.lights(self.traffic)
        return camera.render(eye, forward, boxes, self._frame)

    def _state(self, off_route: float) -> State:
        ego = self.traffic.ego
        footprint = ego.place + ego.forward * _FOOTPRINT
        kerb = layout.beyond_kerb(footprint)
        obstacles = scenery.road_users(self.traffic, within=self._body.diagonal) + scenery.POLES
        return State(
            speed=ego.speed,
            command=ego.command,
            intentions=self.traffic.intentions(ego),
            waypoint=(ego.path.at(ego.along + _LOOK_AHEAD) - ego.place) / ego.forward,
            to_goal=abs(self._goal - ego.place),
            route_length=self._length,
            off_route=off_route,
            sidewalk=int(np.count_nonzero(kerb > 0)) / len(footprint),
            opposite_lane=int(np.count_nonzero(layout.against_traffic(footprint, ego.forward))) / len(footprint),
            collided=bool(kerb.max() > layout.SIDEWALK) or any(map(self._touches, obstacles)),
            ran_red_light=self._ran_red_light,
        )

    def _touches(self, box: Box) -> bool:
        if abs(box.place - self.traffic.ego.place) > self._body.diagonal:
            return False
        signs = np.array([-1 - 1j, -1 + 1j, 1 + 1j, 1 - 1j, -1 - 1j])
        corners = box.place + box.forward * (signs.real * box.length + 1j * signs.imag * box.width) / 2
        outline, still = np.stack([corners.real, corners.imag], 1), np.zeros(2)
        return bool(are_polygons_intersecting(self._body.polygon(), outline, still, still)[0])


@cache
def _camera(look: str) -> Camera:
    return Camera(LOOKS[look])


def fleet() -> list[Junction]:
    """Enough simulators to give a network batches."""
    return [Junction() for _ in range(60)]
