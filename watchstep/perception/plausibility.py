"""Checks that a walking log is physically possible. They catch wrong units, frames and orders that no header states.

A log is a dict of groups such as `base_pos`, each [T, columns]. A walk is an unbroken part of one, 20 ms a row.
"""

from __future__ import annotations

from pathlib import Path

import numpy as np
from scipy.ndimage import uniform_filter1d
from scipy.spatial.transform import Rotation

from watchstep.config import STEP_DT
from watchstep.errors import InputError
from watchstep.robot import RobotSpec

Log = dict[str, np.ndarray]

WINDOW = 10
"""Rows of a walk over which speeds are averaged: shorter than a stance, and long enough to quieten noise."""
MAX_COMMAND = 5.0  # m/s and rad/s
MAX_TILT = 0.8  # rad, for most of a log
MAX_SLIP = 0.3  # m/s, of the foot on the ground
VELOCITY_TOLERANCE = {"base_lin_vel": 0.3, "base_ang_vel": 1.0, "joint_vel": 2.0}
STATE_UNIT = "State any other unit in the header, such as"


def check_ranges(path: Path, log: Log, robot: RobotSpec) -> None:
    """Refuse quaternions, joint positions and commands that the robot cannot have."""
    if abs(np.linalg.norm(log["base_quat"], axis=1) - 1).max() > 0.1:
        raise InputError(f"{path}: base_qw to base_qz must be a unit quaternion.")
    joint_pos = log["joint_pos"]
    if abs(joint_pos).max() > 2 * np.pi:
        raise InputError(
            f"{path}: joint positions reach {abs(joint_pos).max():.0f}, so they are not in radians. "
            f"{STATE_UNIT} [deg] for degrees."
        )
    low, high = robot.joint_limits[: joint_pos.shape[1]].T
    outside = ((joint_pos < low - 0.2) | (joint_pos > high + 0.2)).mean(axis=0)
    if outside.max() > 0.2:
        raise InputError(
            f"{path}: {robot.joint_names[outside.argmax()]} is past its limits in {outside.max():.0%} of the rows. "
            "Joint positions must be absolute, in radians, and in motor order."
        )
    if abs(log["command"]).max() > MAX_COMMAND:
        raise InputError(
            f"{path}: a command reaches {abs(log['command']).max():.1f}, so it is not in m/s or rad/s. "
            f"{STATE_UNIT} [mm/s] or [deg/s]."
        )


def pose_jumps(path: Path, time: np.ndarray, log: Log) -> np.ndarray:
    """Mark the steps [T - 1] in which the base moves or turns farther than a robot can, as at a loop closure."""
    quat = log["base_quat"] / np.linalg.norm(log["base_quat"], axis=1, keepdims=True)
    moved = np.linalg.norm(np.diff(log["base_pos"], axis=0), axis=1)
    turned = 2 * np.arccos(abs((quat[1:] * quat[:-1]).sum(axis=1)).clip(max=1))
    jumps = np.zeros(len(moved), dtype=bool)
    for change, noise, top_speed in ((moved, 0.07, 2.5), (turned, 0.1, 5.0)):
        # Slow odometry is repeated from row to row, and then makes up for all that time in one step.
        steps = np.flatnonzero(change > 1e-6)
        elapsed = np.diff(time[np.r_[0, steps + 1]]).clip(0, 0.25)
        jumps[steps] |= change[steps] > noise + top_speed * elapsed
    if jumps.sum() > 5 + 0.02 * len(jumps):
        raise InputError(
            f"{path}: the base's pose jumps in {jumps.mean():.0%} of the rows, by up to {moved.max():.3g} m and "
            f"{turned.max():.1f} rad. base_x, base_y and base_z must be in metres, and the rows be of one robot. "
            f"{STATE_UNIT} [mm] for millimetres."
        )
    return jumps


def feet_in_world(walk: Log, quat: np.ndarray) -> np.ndarray:
    """The soles [T, 2, 3], given the base's orientation as wxyz."""
    rotation = Rotation.from_quat(quat, scalar_first=True).as_matrix()
    return walk["base_pos"][:, None] + np.einsum("tij,tfj->tfi", rotation, walk["feet_b"])


def quaternion_order(path: Path, walks: list[Log]) -> list[int]:
    """The columns of `base_quat` that hold w, x, y and z: those that keep the robot upright, on a foot that is still.

    Tilt alone cannot tell, since a robot facing along x, saved as xyzw, reads as upright and facing the other way.
    """
    order, xyzw = [0, 1, 2, 3], [3, 0, 1, 2]
    tilt, slip = _tilt_and_slip(walks, order)
    other_tilt, other_slip = _tilt_and_slip(walks, xyzw)
    if other_tilt + other_slip < tilt + slip - 0.15:
        order, tilt, slip = xyzw, other_tilt, other_slip
    if tilt > MAX_TILT:
        raise InputError(
            f"{path}: by its quaternion, the base leans {np.degrees(tilt):.0f} degrees for most of the log. "
            "It must be wxyz, from the pelvis to a frame whose z is up."
        )
    if slip > MAX_SLIP:
        raise InputError(
            f"{path}: neither foot ever stands still; the slower one slides at {slip:.2g} m/s. The base's position "
            "must be in metres, and its quaternion be wxyz, from the pelvis to the frame of that position. "
            f"{STATE_UNIT} [mm] for millimetres."
        )
    return order


def _tilt_and_slip(walks: list[Log], order: list[int]) -> tuple[float, float]:
    """The base's usual angle from upright, and the least that the slower foot usually moves while the other swings."""
    quats = [walk["base_quat"][:, order] for walk in walks]
    upright = Rotation.from_quat(np.vstack(quats), scalar_first=True).as_matrix()[:, 2, 2]
    tilt = np.arccos(np.median(upright).clip(-1, 1))
    feet = [feet_in_world(walk, quat) for walk, quat in zip(walks, quats, strict=True)]
    travel = np.vstack([each[WINDOW:] - each[:-WINDOW] for each in feet])
    speed = np.linalg.norm(travel, axis=-1) / (WINDOW * STEP_DT)
    slower = speed.min(axis=1)[speed.max(axis=1) > MAX_SLIP]
    return tilt, np.quantile(slower, 0.1) if len(slower) * STEP_DT > 1 else 0.0


def check_velocity(path: Path, group: str, logged: np.ndarray, derived: np.ndarray) -> None:
    """Refuse velocities [T, columns] that disagree with those `derived` from the positions."""
    logged, derived = (uniform_filter1d(values, WINDOW, axis=0) for values in (logged, derived))
    error, size = (np.sqrt(np.square(values).mean(axis=0).max()) for values in (logged - derived, derived))
    if error > max(VELOCITY_TOLERANCE[group], 0.7 * size):
        raise InputError(
            f"{path}: the velocities of {group} are {error:.2g} off those that the positions give. They must be in "
            f"m/s or rad/s, and the base's in its own frame. {STATE_UNIT} [mm/s] or [deg/s], or leave them out."
        )
