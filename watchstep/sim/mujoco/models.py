"""Other people's MJCF files of a robot, made ready for playback."""

from __future__ import annotations

from pathlib import Path

import mujoco

from watchstep.errors import InputError
from watchstep.robot import G1, RobotSpec
from watchstep.robot.mjcf import add_motor, open_mjcf

ARMATURE = 0.01
"""Of a joint for which the file states none."""


def read_model(path: str | Path, robot: RobotSpec = G1) -> mujoco.MjSpec:
    """The robot of an MJCF file, without its floor, and with position actuators at our torque limits for its own."""
    path = Path(path).expanduser()
    spec, _ = open_mjcf(path)
    base, joints = spec.body(robot.links[0].name), {joint.name: joint for joint in spec.joints}
    hinges = {name for name, joint in joints.items() if joint.type != mujoco.mjtJoint.mjJNT_FREE}
    if not base or base.parent.name != "world" or hinges != set(robot.joint_names):
        raise InputError(
            f"{path} must have the base {robot.links[0].name} and the {robot.joints} joints of {robot.name}, by name."
        )
    if not base.joints:
        base.add_freejoint()
    scenery = [*spec.worldbody.geoms, *(body for body in spec.worldbody.bodies if body.name != base.name)]
    for part in (*spec.actuators, *spec.keys, *scenery):
        spec.delete(part)
    spec.compiler.discardvisual = True  # or the camera would see them
    solid, feet = {g.parent.name for g in spec.geoms if g.contype or g.conaffinity}, [foot.name for foot in robot.feet]
    if not (solid.issuperset(feet) and spec.body(robot.torso)):
        raise InputError(f"{path} must have a {robot.torso}, and collision shapes on {', '.join(feet)}.")
    for link in robot.links[1:]:
        joints[link.joint].armature = joints[link.joint].armature or ARMATURE
        add_motor(spec, link, 1, 1)
    return spec
