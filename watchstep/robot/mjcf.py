"""A `RobotSpec` as a MuJoCo specification, which needs no mesh; and opening other people's MJCF files."""

from __future__ import annotations

from pathlib import Path

import mujoco
import numpy as np
from scipy.spatial.transform import Rotation

from watchstep.config import STEP_DT, RobotConfig
from watchstep.errors import InputError
from watchstep.robot.spec import Link, RobotSpec

SIDES = ("left", "right")
MAX_FILE_BYTES = 64 << 20


def build_model(robot: RobotSpec, config: RobotConfig) -> mujoco.MjSpec:
    """Build the robot with its position motors and no ground. Its shapes collide with any that are added."""
    spec = mujoco.MjSpec()
    spec.modelname = robot.name
    spec.compiler.degree = False
    spec.compiler.fusestatic = True
    spec.option.timestep = STEP_DT / config.substeps
    spec.option.integrator = mujoco.mjtIntegrator.mjINT_IMPLICITFAST
    motors, full, simulated = robot.motors[config.motors], config.body == "full", robot.simulated_joints(config)
    bodies, lower_legs = {"": spec.worldbody}, [*robot.feet, *robot.shins]
    for link in sorted(robot.links, key=lambda link: len(robot.chain(link))):
        joint = robot.index(link.name) - 1
        bend = link.axis * motors.default_pos[joint] * (joint >= simulated)
        rotation = Rotation.from_rotvec(link.rotation) * Rotation.from_rotvec(bend)
        body = bodies[link.name] = bodies[link.parent].add_body(
            name=link.name, pos=link.position, quat=rotation.as_quat(scalar_first=True), **_inertial(link)
        )
        if not link.parent:
            body.add_freejoint(name="floating_base_joint")
        elif joint < simulated:
            resistance = {"armature": link.armature, "damping": link.damping, "frictionloss": link.friction * full}
            body.add_joint(name=link.joint, axis=link.axis, range=link.limits, **resistance)
        masks = {"contype": int(full)}
        if full and robot.overlaps is None:  # fitted shapes overlap, so only one lower leg collides with the other
            own = 2 << lower_legs.index(link) % 2 if link in lower_legs else 0
            masks = {"contype": own, "conaffinity": 7 - own if own else 1}
        for number, (radius, *ends) in enumerate(link.shapes if full or link in lower_legs else []):
            capsule = {"type": mujoco.mjtGeom.mjGEOM_CAPSULE, "fromto": ends}
            shape = {"pos": ends[:3]} if ends[:3] == ends[3:] else capsule
            body.add_geom(name=f"{link.name}_{number}", size=[radius, 0, 0], **masks, **shape)
    for link, stiffness, damping in zip(robot.links[1 : 1 + simulated], motors.stiffness, motors.damping, strict=False):
        add_motor(spec, link, stiffness, damping)
    for first, second in robot.overlaps or ():
        if bodies[first].geoms and bodies[second].geoms:
            spec.add_exclude(bodyname1=first, bodyname2=second)
    return spec


def add_motor(spec: mujoco.MjSpec, link: Link, stiffness: float, damping: float) -> None:
    """Add a position actuator on the link's joint, within its torque limit."""
    motor = spec.add_actuator(name=link.joint, target=link.joint, trntype=mujoco.mjtTrn.mjTRN_JOINT)
    motor.set_to_position(kp=stiffness, kv=damping)
    motor.forcerange, motor.ctrllimited, motor.gear[0] = [-link.torque, link.torque], False, 1


def joint_addresses(model: mujoco.MjModel) -> np.ndarray:
    """The place in `qpos` of each actuator's joint. That in `qvel` is one less."""
    return model.jnt_qposadr[model.actuator_trnid[:, 0]]


def _inertial(link: Link) -> dict[str, object]:
    moments, axes = np.linalg.eigh(link.inertia)
    quat = Rotation.from_matrix(axes * np.sign(np.linalg.det(axes))).as_quat(scalar_first=True)
    return {"mass": link.mass, "ipos": link.com, "inertia": moments, "iquat": quat, "explicitinertial": True}


def without_meshes(path: str | Path) -> mujoco.MjSpec:
    """The robot of an MJCF file, with no floor and no meshes, whose files may therefore be missing."""
    spec = mujoco.MjSpec.from_file(str(path))
    for geom in list(spec.geoms):
        if geom.meshname or geom.parent.name == "world":
            spec.delete(geom)
    for mesh in list(spec.meshes):
        spec.delete(mesh)
    return spec


def open_mjcf(path: Path) -> tuple[mujoco.MjSpec, str]:
    """An MJCF file that compiles, and a note if that is only so without its meshes."""
    if not path.is_file():
        raise InputError(f"There is no MJCF file at {path}.")
    if path.stat().st_size > MAX_FILE_BYTES:
        raise InputError(f"{path} is over the {MAX_FILE_BYTES >> 20} MB limit for an MJCF file.")
    try:
        spec, note = mujoco.MjSpec.from_file(str(path)), ""
        spec.compiler.fusestatic = False
        try:
            spec.compile()
        except ValueError as error:
            weighed = all(geom.parent.explicitinertial for geom in spec.geoms if geom.meshname)
            if "opening file" not in str(error) or not weighed:
                raise
            spec, note = without_meshes(path), "A mesh's file is missing, so the meshes were left out."
            spec.compiler.fusestatic = False
            spec.compile()
    except ValueError as error:
        raise InputError(f"{path} is not an MJCF file that MuJoCo can load: {' '.join(str(error).split())}") from None
    return spec, note
