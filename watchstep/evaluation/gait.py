"""The measures of a gait, from one scripted walk on level ground. Joints are the legs'."""

from __future__ import annotations

import mujoco
import numpy as np
import pandas as pd

from watchstep.config import STEP_DT
from watchstep.frames import heading, rotate
from watchstep.robot import G1, RobotSpec
from watchstep.robot.mjcf import SIDES
from watchstep.sim.mujoco.playback import Walk
from watchstep.sim.mujoco.simulated import PHYSICS_DT, SUBSTEPS, SimulatedRobot

CHANGES = np.array([0, 1, 5, 7, 9, 11])
COMMANDS = np.array([(0, 0, 0), (0.7, 0, 0), (0, 0, 0.6), (0, 0.3, 0), (-0.4, 0, 0), (0, 0, 0)])
"""The script: from each of the `CHANGES`, in seconds, its vx, vy and yaw rate."""
SCRIPT_S, FORWARD_S, CREEP_S = 13.0, (2.0, 5.0), (12.0, 17.0)
"""The script's length, its steady forward part, and the stand, which runs on past its end."""
STRIDE_S, TRANSIENT_S = 0.8, 0.5
CONTACT_FORCE, MIN_SWING_S, IMPACT_S = 0.02, 0.1, 0.1  # the force is in body weights
AT_STOP = 1e-3
MEASURES = [
    *("swing_height_cm", "power_w", "touchdown_speed_m_s", "peak_force_bw"),
    *("jitter_mrad", "at_stop_percent", "velocity_error_m_s", "creep_cm"),
]


def script(time: float | np.ndarray) -> np.ndarray:
    """The command at a time."""
    return COMMANDS[np.searchsorted(CHANGES, time + 1e-6) - 1]


class GaitRecorder:
    """Call it after each physics step. `trace` then has a row for each."""

    def __init__(self) -> None:
        self.rows: list[list[float]] = []

    def __call__(self, robot: SimulatedRobot) -> None:
        model, data = robot.model, robot.data
        mujoco.mj_rnePostConstraint(model, data)
        forces = data.cfrc_ext[robot.feet, 5] / (model.body_subtreemass[0] * -model.opt.gravity[2])
        power = abs(data.actuator_force * data.actuator_velocity)[: robot.robot.leg_joints].sum()
        self.rows.append([data.time, *robot.soles()[:, 2], *forces, power])

    def trace(self, walk: Walk) -> pd.DataFrame:
        """The soles' heights, their vertical forces in body weights, the power, and the heading frame's velocity."""
        columns = ["time", "left_height", "right_height", "left_force", "right_force", "power"]
        cos, sin = heading(walk.qpos[:, 3:7])
        vx_w, vy_w = np.diff(walk.qpos[:, :2], axis=0, append=walk.qpos[-1:, :2]).T / STEP_DT
        vx, vy = np.repeat(rotate(vx_w, vy_w, cos, -sin), SUBSTEPS, axis=1)
        return pd.DataFrame(self.rows, columns=columns).assign(vx=vx, vy=vy)


def swings(trace: pd.DataFrame) -> pd.DataFrame:
    """A row for each swing that ends in a touchdown: when, the sole's greatest height, its speed, and the impact."""
    rows, impact = [], round(IMPACT_S / PHYSICS_DT)
    for side in SIDES:
        height, force = trace[f"{side}_height"].to_numpy(), trace[f"{side}_force"].to_numpy()
        loaded = np.flatnonzero(force > CONTACT_FORCE)
        for k in np.flatnonzero(np.diff(loaded) > MIN_SWING_S / PHYSICS_DT):
            up, down = loaded[k : k + 2]
            speed = (height[down - 1] - height[down]) / PHYSICS_DT
            rows.append([trace.time.iloc[down], height[up:down].max(), speed, force[down : down + impact].max()])
    return pd.DataFrame(rows, columns=["time", "height", "speed", "force"], dtype=float)


def velocity_error(trace: pd.DataFrame) -> float:
    """The mean distance from the command to the velocity over a stride, for strides under one moving command."""
    time = trace.time.to_numpy()
    command, earlier = script(time), script(np.maximum(time - STRIDE_S - TRANSIENT_S, 0))
    error = trace[["vx", "vy"]].rolling(round(STRIDE_S / PHYSICS_DT)).mean() - command[:, :2]
    return np.hypot(error.vx, error.vy)[(command == earlier).all(axis=1) & command.any(axis=1)].mean()


def measure(trace: pd.DataFrame, targets: np.ndarray, xy: np.ndarray, robot: RobotSpec = G1) -> dict[str, float]:
    """Score a walk, given its joint `targets` [T, joints] and its base's `xy` [T, 2] at each control step."""
    steps = swings(trace)
    moving = steps[steps.time.between(CHANGES[1], CHANGES[-1])]
    targets = targets[: round(SCRIPT_S / STEP_DT), : robot.leg_joints]
    lower, upper = robot.joint_limits[: robot.leg_joints].T
    return {
        "swing_height_cm": 100 * steps.height[steps.time.between(*FORWARD_S)].mean(),
        "power_w": trace.power[trace.time.between(*FORWARD_S)].mean(),
        "touchdown_speed_m_s": moving.speed.mean(),
        "peak_force_bw": moving.force.mean(),
        "jitter_mrad": 1000 * np.sqrt(np.square(np.diff(targets, 2, axis=0)).mean()),
        "at_stop_percent": 100 * ((targets < lower + AT_STOP) | (targets > upper - AT_STOP)).any(axis=1).mean(),
        "velocity_error_m_s": velocity_error(trace),
        "creep_cm": 100 * float(np.linalg.norm(xy[-1] - xy[round(CREEP_S[0] / STEP_DT)])),
    }
