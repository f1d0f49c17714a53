"""The plain baseline that speeds are measured against: MuJoCo used in the obvious way, physics alone.

The 29-joint G1 has seven thin capsules a foot, six-dimensional contacts and self-collision, as in Unitree's own
capsule model. It stands under small random targets on 2 cm of noise, on a height field of 5 cm cells, stepped
4 x 5 ms by `mujoco.rollout` with MuJoCo's default solver settings.
"""

from __future__ import annotations

import time

import mujoco
import mujoco.rollout
import numpy as np

from watchstep.config import RobotConfig
from watchstep.robot import g1
from watchstep.robot.mjcf import g1_spec, part_of
from watchstep.sim.mujoco.ground import add_tile
from watchstep.terrain.tile import Tile

ROBOT = RobotConfig(body="full", substeps=4)


def seven_capsule_g1() -> mujoco.MjSpec:
    spec = g1_spec(ROBOT)
    for body in spec.bodies:
        if part_of(body.name) == "ankle_roll":
            for geom in list(body.geoms):
                spec.delete(geom)
            for y in np.linspace(-0.027, 0.027, 7):
                half = 0.025 if abs(y) > 0.02 else 0.09
                ends = [0.04 - half, y, -0.025, 0.04 + half, y, -0.025]
                body.add_geom(type=mujoco.mjtGeom.mjGEOM_CAPSULE, size=[0.01, 0, 0], fromto=ends)
    for geom in spec.geoms:
        geom.condim = 6
    return spec


def baseline_rate(threads: int, robots: int = 256, steps: int = 40, spec: mujoco.MjSpec | None = None) -> float:
    """Control steps per second. The run is shorter than the robots can stand unaided."""
    rng, spec = np.random.default_rng(0), spec or seven_capsule_g1()
    add_tile(spec, Tile(8.0, heights=rng.uniform(0, 0.02, (161, 161))))
    model, pose = spec.compile(), g1.MOTORS[ROBOT.motors].default_pos
    datas = [mujoco.MjData(model) for _ in range(threads)]
    state = np.zeros((robots, 1 + model.nq + model.nv))
    state[:, 1:3], state[:, 3], state[:, 4], state[:, 8 : 8 + g1.JOINTS] = (
        rng.uniform(-3, 3, (robots, 2)),
        0.79,
        1,
        pose,
    )
    with mujoco.rollout.Rollout(nthread=threads) as pool:
        for step in range(-5, steps):  # the first five let the feet land
            if step == 0:
                started = time.perf_counter()
            targets = pose + rng.uniform(-0.05, 0.05, (robots, 1, g1.JOINTS))
            state = pool.rollout(model, datas, state, targets.repeat(ROBOT.substeps, axis=1))[0][:, -1]
    return robots * steps / (time.perf_counter() - started)
