"""The G1's links, joints and motors, in motor order.

`g1_links.csv` tabulates Unitree's published figures for the 29-joint G1, revision 1.0: for each link its
joint, its pose in the parent (position and rotation vector), mass, centre of mass and inertia tensor.
"""

from __future__ import annotations

import csv
import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from watchstep.config import RobotConfig


@dataclass(frozen=True)
class Link:
    name: str
    parent: str
    joint: str
    axis: np.ndarray
    limits: np.ndarray  # rad
    torque: float  # N m
    position: np.ndarray
    rotation: np.ndarray
    mass: float
    com: np.ndarray
    inertia: np.ndarray  # xx, yy, zz, xy, xz, yz, about the centre of mass


def _link(row: dict[str, str]) -> Link:
    def numbers(columns: str) -> np.ndarray:
        return np.array([float(row[column]) for column in columns.split()])

    axis = np.array([float(row["axis"] == name) for name in "xyz"])
    return Link(
        row["link"],
        row["parent"],
        row["joint"],
        axis,
        numbers("lower upper"),
        float(row["torque"]),
        numbers("x y z"),
        numbers("rx ry rz"),
        float(row["mass"]),
        numbers("cx cy cz"),
        numbers("ixx iyy izz ixy ixz iyz"),
    )


_TABLE = Path(__file__).with_name("g1_links.csv").read_text(encoding="utf-8")
LINKS = [_link(row) for row in csv.DictReader(_TABLE.splitlines())]
JOINT_NAMES = [f"{link.joint}_joint" for link in LINKS[1:]]
JOINT_LIMITS = np.array([link.limits for link in LINKS[1:]])
TORQUE_LIMITS = np.array([link.torque for link in LINKS[1:]])
MASS = sum(link.mass for link in LINKS)
JOINTS, LEG_JOINTS, WAIST, ARMS = 29, 12, slice(12, 15), slice(15, 29)
SOLE = (0.037, 0.0, -0.035)
"""The middle of the sole, in the ankle roll link. This point is the position of a foot."""


def _per_joint(leg: list[float], waist: list[float], arm: list[float]) -> np.ndarray:
    return np.array(leg * 2 + waist + arm * 2, dtype=float)


def _pose(hip: float, knee: float, ankle: float) -> np.ndarray:
    pose = _per_joint([hip, 0, 0, knee, ankle, 0], [0, 0, 0], [0.2, 0.2, 0, 0.6, 0, 0, 0])
    pose[JOINT_NAMES.index("right_shoulder_roll_joint")] *= -1
    return pose


ARMATURE = _per_joint(
    [0.010178, 0.025102, 0.010178, 0.025102, 0.007219, 0.007219],
    [0.010178, 0.007219, 0.007219],
    [0.003610] * 5 + [0.00425] * 2,
)


@dataclass(frozen=True)
class Motors:
    """Position control: torque = stiffness (target - q) - damping dq, target = default_pos + action_scale a."""

    default_pos: np.ndarray
    stiffness: np.ndarray
    damping: np.ndarray
    action_scale: np.ndarray


MOTORS = {
    "lab": Motors(
        default_pos=_pose(-0.25, 0.55, -0.3),
        stiffness=_per_joint([100, 100, 100, 150, 40, 40], [200] * 3, [40] * 7),
        damping=_per_joint([2.5, 2.5, 2.5, 4, 2, 2], [5] * 3, [2] * 7),
        action_scale=_per_joint([0.5, 0.25, 0.25, 0.5, 0.4, 0.2], [0.25] * 3, [0.25] * 7),
    ),
    "paper": Motors(
        default_pos=_pose(-0.18, 0.40, -0.22),
        stiffness=ARMATURE * (20 * math.pi) ** 2,
        damping=4 * ARMATURE * 20 * math.pi,
        action_scale=np.full(JOINTS, 0.25),
    ),
}


def torque_limits(robot: RobotConfig) -> np.ndarray:
    """Each motor's limit. The six with linkages have 50 N m in Unitree's MJCF files, and 35 in its URDFs."""
    return np.where(TORQUE_LIMITS == 50, robot.ankle_torque, TORQUE_LIMITS)


def driven_joints(robot: RobotConfig) -> int:
    """How many joints the policy moves: the first so many in motor order."""
    return LEG_JOINTS if robot.driven == "legs" else JOINTS


def simulated_joints(robot: RobotConfig) -> int:
    """How many joints the body has. The waist is never fused: a policy trained without it falls on the G1."""
    return WAIST.stop if robot.body == "lab" else JOINTS
