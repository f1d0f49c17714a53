"""Other people's MJCF files of the G1, made ready for playback."""

from __future__ import annotations

from pathlib import Path

import mujoco

from watchstep.config import RobotConfig
from watchstep.errors import InputError
from watchstep.robot import g1
from watchstep.robot.mjcf import SIDES, g1_spec

FEET = tuple(f"{side}_ankle_roll_link" for side in SIDES)
ARMATURE = 0.01
"""Of a joint for which the file states none."""


def without_meshes(path: str | Path) -> mujoco.MjSpec:
    """The robot of an MJCF file, with no floor and no meshes, whose files may therefore be missing."""
    spec = mujoco.MjSpec.from_file(str(path))
    for geom in list(spec.geoms):
        if geom.type == mujoco.mjtGeom.mjGEOM_MESH or geom.parent.name == "world":
            spec.delete(geom)
    for mesh in list(spec.meshes):
        spec.delete(mesh)
    return spec


def read_g1(path: str | Path) -> mujoco.MjSpec:
    """A 29-joint G1 from an MJCF file, with position actuators at the G1's torque limits in place of its own."""
    path = Path(path).expanduser()
    if not path.is_file():
        raise InputError(f"There is no MJCF file at {path}.")
    try:
        spec = without_meshes(path)
        for part in (*spec.actuators, *spec.keys):
            spec.delete(part)
        model = spec.compile()
    except ValueError as error:
        raise InputError(f"{path} is not an MJCF file that MuJoCo can load: {' '.join(str(error).split())}") from None
    if [joint.name for joint in spec.joints[1:]] != g1.JOINT_NAMES or model.nq != 7 + g1.JOINTS:
        raise InputError(f"{path} must have a free base and then the G1's 29 joints, by name and in motor order.")
    solid = {geom.parent.name for geom in spec.geoms if geom.contype or geom.conaffinity}
    if not (solid.issuperset(FEET) and spec.body("torso_link")):
        raise InputError(f"{path} must have a torso_link, and collision shapes other than meshes on {', '.join(FEET)}.")
    ours = g1_spec(RobotConfig(body="full"))
    for joint, like in zip(spec.joints[1:], ours.actuators, strict=True):
        joint.armature = joint.armature or ARMATURE
        motor = spec.add_actuator(target=joint.name, trntype=mujoco.mjtTrn.mjTRN_JOINT, forcerange=like.forcerange)
        motor.set_to_position(kp=1, kv=1)
    return spec
