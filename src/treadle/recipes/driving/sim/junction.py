"""The simulator: highway-env's intersection, bicycle model and collision test, with our own traffic and camera."""

import cmath

import numpy as np

from treadle.errors import needs_extra
from treadle.recipes.driving.sim import layout, scenery
from treadle.recipes.driving.sim.camera import AHEAD, POLE, Box, Camera
from treadle.recipes.driving.sim.expert import FULL_LOCK, acceleration
from treadle.recipes.driving.sim.interface import TICK, Controls, Route, State, View
from treadle.recipes.driving.sim.looks import LOOKS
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
        self._houses, self._camera = scenery.houses(random), Camera(LOOKS[route.look])
        self._frame, self._ran_red_light = 0, False
        self.traffic = Traffic(ego, route.density, random)
        return self._state()

    def step(self, controls: Controls) -> State:
        steer, throttle, brake = np.clip(controls, (-1, 0, 0), 1).tolist()
        body, ego = self._body, self.traffic.ego
        body.act({"steering": steer * FULL_LOCK, "acceleration": acceleration(ego.speed, throttle, brake)})
        body.step(TICK)
        ego.place, ego.forward = complex(*body.position), cmath.rect(1, body.heading)
        before, ego.along, ego.speed = ego.along, ego.path.locate(ego.place)[0], max(float(body.speed), 0.0)
        self._ran_red_light |= before <= AT_STOP_LINE < ego.along and self.traffic.lights.signal(ego.path.arm) == "red"
        self.traffic.step()
        self._frame += 1
        return self._state()

    def view(self, yaw: float = 0.0) -> View:
        ego = self.traffic.ego
        eye, forward = ego.place + AHEAD * ego.forward, ego.forward * cmath.rect(1, yaw)
        return self._camera.render(eye, forward, self._houses + self._boxes, self._frame)

    def _state(self) -> State:
        ego = self.traffic.ego
        users, lights = scenery.road_users(self.traffic), scenery.lights(self.traffic)
        self._boxes = users + lights
        footprint = ego.place + ego.forward * _FOOTPRINT
        kerb = layout.beyond_kerb(footprint)
        obstacles = users + [box for box in lights if box.kind == POLE]
        return State(
            speed=ego.speed,
            command=ego.command,
            intentions=self.traffic.intentions(ego),
            waypoint=(ego.path.at(ego.along + _LOOK_AHEAD) - ego.place) / ego.forward,
            to_goal=abs(self._goal - ego.place),
            route_length=self._length,
            off_route=ego.path.locate(ego.place)[1],
            sidewalk=float((kerb > 0).mean()),
            opposite_lane=float(layout.against_traffic(footprint, ego.forward).mean()),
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


def fleet() -> list[Junction]:
    """Enough simulators to give a network batches."""
    return [Junction() for _ in range(60)]
