"""Unitree's G1 and its variants, with their joints in motor order.

`g1_links.csv` tabulates Unitree's published figures for the 29-joint G1, revision 1.0: for each link its
joint, its pose in the parent (position and rotation vector), mass, centre of mass and inertia tensor.
"""

from __future__ import annotations

import csv
import math
from dataclasses import astuple, replace
from pathlib import Path
from typing import Any

import numpy as np
from scipy.spatial.transform import Rotation

from watchstep.robot.spec import Link, Motors, RobotSpec, lumped

# The soles are capsules, since the edge of a stair would pass between spheres. But once a hard landing drives a
# capsule's axis into a box, MuJoCo finds one contact for it, and the foot tips in. So spheres wait just above.
SHAPES: dict[str, list[Any]] = {  # radius, from, to
    "ankle_roll": [(0.018, -0.046, y, -0.017, 0.12, y, -0.017) for y in (-0.02, 0.02)]
    + [(0.022, x, 0, -0.005, x, 0, -0.005) for x in (-0.04, 0.037, 0.114)],
    "knee": [(0.04, 0.008, 0, -0.01, 0.008, 0, -0.24)],
    "pelvis": [(0.065, 0, -0.01, -0.07, 0, 0.01, -0.07)],
    "hip_yaw": [(0.052, -0.005, 0, 0.04, -0.062, 0, -0.16)],
    "torso": [(0.088, 0.005, 0, 0.09, 0.005, 0, 0.21), (0.062, 0.005, 0, 0.39, 0.005, 0, 0.42)],
    "shoulder_yaw": [(0.036, 0, 0, 0.06, 0.008, 0, -0.07)],
    "elbow": [(0.034, 0, 0, -0.01, 0.13, 0, -0.01)],
    "wrist_yaw": [(0.033, 0.02, 0, 0, 0.14, 0, 0)],
}
OVERLAPS = [
    ("{}_knee_link", "{}_ankle_roll_link"),
    ("{}_elbow_link", "{}_wrist_yaw_link"),
    ("pelvis", "{}_hip_yaw_link"),
]
LEG_ACTIONS = [  # radians of hip pitch, roll and yaw, knee, and ankle pitch and roll, per unit of each action
    [0.4, 0, 0, 0, -0.2, 0],  # swing the leg
    [0, 0.25, 0, 0, 0, -0.12],  # spread it
    [0, 0, 0.25, 0, 0, 0],
    [-0.4, 0, 0, 0.8, -0.4, 0],  # shorten it
    [0, 0, 0, 0, 0.4, 0],
    [0, 0, 0, 0, 0, 0.2],
]
LINKAGE_TORQUE = 50
"""The six motors with linkages have this in Unitree's MJCF files, and 35 in its URDFs: see `robot.ankle_torque`."""


def _per_joint(leg: list[float], waist: list[float], arm: list[float]) -> np.ndarray:
    return np.array(leg * 2 + waist + arm * 2, dtype=float)


ARMATURE = _per_joint(
    [0.010178, 0.025102, 0.010178, 0.025102, 0.007219, 0.007219],
    [0.010178, 0.007219, 0.007219],
    [0.003610] * 5 + [0.00425] * 2,
)


def _link(row: dict[str, str], armature: float) -> Link:
    def numbers(columns: str) -> np.ndarray:
        return np.array([float(row[column]) for column in columns.split()])

    def body(name: str) -> str:
        return name if name in ("", "pelvis") else f"{name}_link"

    return Link(
        body(row["link"]),
        body(row["parent"]),
        row["joint"] and f"{row['joint']}_joint",
        np.array([float(row["axis"] == name) for name in "xyz"]),
        numbers("lower upper"),
        float(row["torque"]),
        numbers("x y z"),
        numbers("rx ry rz"),
        float(row["mass"]),
        numbers("cx cy cz"),
        numbers("ixx ixy ixz ixy iyy iyz ixz iyz izz").reshape(3, 3),
        armature,
        np.reshape(SHAPES.get(row["link"].removeprefix("left_").removeprefix("right_"), []), (-1, 7)),
    )


_TABLE = Path(__file__).with_name("g1_links.csv").read_text(encoding="utf-8")
LINKS = list(map(_link, csv.DictReader(_TABLE.splitlines()), [0.0, *ARMATURE]))
JOINT_NAMES = [link.joint for link in LINKS[1:]]


def _pose(hip: float, knee: float, ankle: float) -> np.ndarray:
    pose = _per_joint([hip, 0, 0, knee, ankle, 0], [0, 0, 0], [0.2, 0.2, 0, 0.6, 0, 0, 0])
    pose[JOINT_NAMES.index("right_shoulder_roll_joint")] *= -1
    return pose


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
        action_scale=np.full(len(JOINT_NAMES), 0.25),
    ),
}


def _locked_waist() -> list[Link]:
    """The waist's three links as one. Its origin is on the yaw axis, 4 mm ahead of Unitree's `torso_link`."""
    yaw, roll, torso = LINKS[13:16]
    rise, shift = roll.position * [0, 0, 1], roll.position * [1, 1, 0]
    parts = [(link.mass, link.com + at, link.inertia) for link, at in ((yaw, -rise), (roll, shift), (torso, shift))]
    arms = [replace(x, position=x.position + shift) if x.parent == torso.name else x for x in LINKS[16:]]
    return [*LINKS[:13], replace(yaw, name=torso.name, position=rise, shapes=torso.shapes, **lumped(parts)), *arms]


def _23_joints() -> list[Link]:
    """The torso turns on the waist's yaw joint, and each arm ends at the wrist's roll, in a rubber hand."""
    yaw, roll, torso = LINKS[13:16]
    inertial: dict[str, Any] = {"mass": torso.mass, "com": torso.com, "inertia": torso.inertia}
    links = [*LINKS[:13], replace(yaw, name=torso.name, position=roll.position, shapes=torso.shapes, **inertial)]
    axes = Rotation.from_quat([0.494051, 0.504265, 0.48416, 0.516933], scalar_first=True).as_matrix()
    com, inertia = np.array([0.107947, 0.00163512, 0.00202245]), axes * [0.00200292, 0.0019426, 0.000195232] @ axes.T
    for start, flip in ((16, np.ones(3)), (23, np.array([1, -1, 1]))):
        hand = lumped([(0.356929, com * flip, inertia * np.outer(flip, flip))])
        shapes = np.array([[0.033, 0.06, 0, 0, 0.2, 0, 0]])
        links += [*LINKS[start : start + 4], replace(LINKS[start + 4], shapes=shapes, **hand)]
    return links


VARIANTS = {"g1": lambda: LINKS, "g1-locked-waist": _locked_waist, "g1-23": _23_joints}


def variant(name: str, ankle_torque: float) -> RobotSpec:
    """One of `VARIANTS`."""
    links = [replace(link, torque=ankle_torque) if link.torque == LINKAGE_TORQUE else link for link in VARIANTS[name]()]
    joints, bodies = [link.joint for link in links[1:]], {link.name for link in links}
    motor, other = [JOINT_NAMES.index(joint) for joint in joints], {"left": "right", "right": "left"}
    counterparts = ["_".join(other.get(word, word) for word in joint.split("_")) for joint in joints]
    overlaps = [[body.format(side) for body in pair] for side in other for pair in OVERLAPS]
    return RobotSpec(
        name,
        links,
        {key: Motors(*(values[motor] for values in astuple(table))) for key, table in MOTORS.items()},
        leg_joints=12,
        waist_joints=sum(joint.startswith("waist") for joint in joints),
        knee=3,
        torso="torso_link",
        camera=np.array([0.058, 0.018, 0.43]),
        soles=np.array([[0.037, 0.0, -0.035]] * 2),
        sole_reach=np.array([0.075, 0.025]),
        stance=np.array([0.0, 0.1]),
        leg_actions=np.array(LEG_ACTIONS),
        lift_pose=np.array([-0.5, 0, 0, 1, -0.5, 0]),
        mirror=np.array([list(map(joints.index, counterparts)), [1 if link.axis[1] else -1 for link in links[1:]]]),
        overlaps=[pair for pair in overlaps if bodies.issuperset(pair)],
    )
