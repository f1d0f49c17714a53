"""The G1 as a MuJoCo specification, built from the table of figures. It needs no mesh."""

from __future__ import annotations

import mujoco
import numpy as np
from scipy.spatial.transform import Rotation

from watchstep.config import STEP_DT, RobotConfig
from watchstep.robot import g1

SIDES = ("left", "right")
Capsule = tuple[
    float, tuple[float, float, float], tuple[float, float, float]
]  # radius, from, to; a sphere if these are one point

# The soles are capsules, since the edge of a stair would pass between spheres. But once a hard landing drives a
# capsule's axis into a box, MuJoCo finds one contact for it, and the foot tips in. So spheres wait just above.
LEG_SHAPES: dict[str, list[Capsule]] = {
    "ankle_roll": [(0.018, (-0.046, y, -0.017), (0.12, y, -0.017)) for y in (-0.02, 0.02)]
    + [(0.022, (x, 0, -0.005), (x, 0, -0.005)) for x in (-0.04, 0.037, 0.114)],
    "knee": [(0.04, (0.008, 0, -0.01), (0.008, 0, -0.24))],
}
UPPER_SHAPES: dict[str, list[Capsule]] = {
    "pelvis": [(0.065, (0, -0.01, -0.07), (0, 0.01, -0.07))],
    "hip_yaw": [(0.052, (-0.005, 0, 0.04), (-0.062, 0, -0.16))],
    "torso": [(0.088, (0.005, 0, 0.09), (0.005, 0, 0.21)), (0.062, (0.005, 0, 0.39), (0.005, 0, 0.42))],
    "shoulder_yaw": [(0.036, (0, 0, 0.06), (0.008, 0, -0.07))],
    "elbow": [(0.034, (0, 0, -0.01), (0.13, 0, -0.01))],
    "wrist_yaw": [(0.033, (0.02, 0, 0), (0.14, 0, 0))],
}


def part_of(link_name: str) -> str:
    """A link's name without its side and suffix: `knee` for `left_knee_link`."""
    return link_name.removeprefix("left_").removeprefix("right_").removesuffix("_link")


def g1_spec(robot: RobotConfig) -> mujoco.MjSpec:
    """Build the robot with its position motors and no ground. Its shapes collide with any that are added."""
    spec = mujoco.MjSpec()
    spec.modelname = "g1"
    spec.compiler.degree = False
    spec.compiler.fusestatic = True
    spec.option.timestep = STEP_DT / robot.substeps
    spec.option.integrator = mujoco.mjtIntegrator.mjINT_IMPLICITFAST
    motors = g1.MOTORS[robot.motors]
    shapes = LEG_SHAPES if robot.body == "lab" else LEG_SHAPES | UPPER_SHAPES
    bodies = {"": spec.worldbody}
    for index, link in enumerate(g1.LINKS, start=-1):
        fused = index >= g1.simulated_joints(robot)
        bend = link.axis * motors.default_pos[index] * fused
        rotation = Rotation.from_rotvec(link.rotation) * Rotation.from_rotvec(bend)
        body = bodies[link.name] = bodies[link.parent].add_body(
            name=f"{link.name}_link" if link.parent else link.name,
            pos=link.position,
            quat=rotation.as_quat(scalar_first=True),
            mass=link.mass,
            ipos=link.com,
            explicitinertial=True,
        )
        _set_inertia(body, link.inertia)
        if not link.parent:
            body.add_freejoint(name="floating_base_joint")
        elif not fused:
            name, torque = g1.JOINT_NAMES[index], g1.torque_limits(robot)[index]
            body.add_joint(name=name, axis=link.axis, range=link.limits, armature=g1.ARMATURE[index])
            motor = spec.add_actuator(
                name=name, target=name, trntype=mujoco.mjtTrn.mjTRN_JOINT, forcerange=[-torque, torque]
            )
            motor.set_to_position(kp=motors.stiffness[index], kv=motors.damping[index])
        for number, (radius, start, end) in enumerate(shapes.get(part_of(link.name), [])):
            shape = (
                {"pos": start} if start == end else {"type": mujoco.mjtGeom.mjGEOM_CAPSULE, "fromto": [*start, *end]}
            )
            body.add_geom(name=f"{link.name}_{number}", size=[radius, 0, 0], contype=int(robot.body == "full"), **shape)
    for side in SIDES:  # neighbours across a short link, whose shapes overlap
        spec.add_exclude(bodyname1=f"{side}_knee_link", bodyname2=f"{side}_ankle_roll_link")
        if robot.body == "full":
            spec.add_exclude(bodyname1=f"{side}_elbow_link", bodyname2=f"{side}_wrist_yaw_link")
            spec.add_exclude(bodyname1="pelvis", bodyname2=f"{side}_hip_yaw_link")
    return spec


def _set_inertia(body: mujoco.MjsBody, tensor: np.ndarray) -> None:
    xx, yy, zz, xy, xz, yz = tensor
    moments, axes = np.linalg.eigh([[xx, xy, xz], [xy, yy, yz], [xz, yz, zz]])
    body.inertia = moments
    body.iquat = Rotation.from_matrix(axes * np.sign(np.linalg.det(axes))).as_quat(scalar_first=True)
