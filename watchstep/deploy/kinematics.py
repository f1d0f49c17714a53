"""Forward kinematics of the G1's legs and waist, in numpy. A transform is a 4 x 4 matrix, from child to parent."""

from __future__ import annotations

import csv
from collections.abc import Sequence
from importlib import resources

import numpy as np

_TABLE = (resources.files("watchstep") / "robot/g1_links.csv").read_text("utf-8")
_LINKS = list(csv.DictReader(_TABLE.splitlines()))[1:]


def _columns(*names: str) -> np.ndarray:
    return np.array([[float(link[name]) for name in names] for link in _LINKS])


JOINT_NAMES = [f"{link['joint']}_joint" for link in _LINKS]
G1_MOTORS = {
    "g1": list(range(29)),
    "g1-locked-waist": [*range(13), *range(15, 29)],
    "g1-23": [*range(13), *range(15, 20), *range(22, 27)],
}
"""The motors that each variant has. Its messages keep the places of the others, whose joints are as if at 0."""
LOWER, UPPER = _columns("lower", "upper").T
AXES = np.array([[float(link["axis"] == name) for name in "xyz"] for link in _LINKS])
FEET, TORSO = [5, 11], 14
SOLE = np.array([0.037, 0.0, -0.035, 1.0])
"""The middle of the sole, in the ankle roll link."""
CROSS = np.cross(np.eye(3), np.eye(3)[:, None]).reshape(3, 9)
"""`(v @ CROSS).reshape(3, 3) @ u` is the cross product v x u."""


def rotation(vectors: np.ndarray) -> np.ndarray:
    """The matrices [..., 3, 3] of rotation vectors [..., 3], by Rodrigues' formula."""
    cross = (vectors @ CROSS).reshape(*vectors.shape, 3)
    angle = np.sqrt(np.square(vectors).sum(-1) + 1e-18)[..., None, None]
    return np.eye(3) + np.sin(angle) / angle * cross + (1 - np.cos(angle)) / angle**2 * (cross @ cross)


def quat_rotation(quat: np.ndarray) -> np.ndarray:
    """The matrix of a quaternion wxyz, of any length but 0."""
    cross = (quat[1:] @ CROSS).reshape(3, 3)
    return np.eye(3) + 2 / (quat @ quat) * (quat[0] * cross + cross @ cross)


def transform(position: Sequence[float] | np.ndarray, turn: np.ndarray) -> np.ndarray:
    matrix = np.eye(4)
    matrix[:3, :3], matrix[:3, 3] = turn, position
    return matrix


def origin(x: float = 0, y: float = 0, z: float = 0, roll: float = 0, pitch: float = 0, yaw: float = 0) -> np.ndarray:
    """The transform that a URDF writes as xyz and rpy."""
    about_x, about_y, about_z = rotation(np.diag([roll, pitch, yaw]))
    return transform((x, y, z), about_z @ about_y @ about_x)


def yaw_of(matrix: np.ndarray) -> float:
    return float(np.arctan2(matrix[1, 0], matrix[0, 0]))


_IN_PARENT = np.array(list(map(transform, _columns("x", "y", "z"), rotation(_columns("rx", "ry", "rz")))))


def link_poses(joint_pos: np.ndarray) -> np.ndarray:
    """The transforms [15, 4, 4] from each link of the legs and the waist to the pelvis, in motor order."""
    poses = _IN_PARENT[:18].copy()  # three chains of six; the waist's is filled up with links that are dropped
    poses[:, :3, :3] = poses[:, :3, :3] @ rotation(AXES[:18] * joint_pos[:18, None])
    for depth in range(1, 6):
        poses[depth::6] = poses[depth - 1 :: 6] @ poses[depth::6]
    return poses[: TORSO + 1]
