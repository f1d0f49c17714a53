"""Working out a `RobotSpec` from a YAML file and the MJCF that it names.

Each link's frame is at its joint and, in the default pose, parallel to the base's; a foot's is parallel to its sole.
"""

from __future__ import annotations

import zlib
from pathlib import Path

import numpy as np
from scipy.spatial.transform import Rotation

from watchstep.errors import InputError, unknown
from watchstep.robot import shapes
from watchstep.robot.mjcf import open_mjcf
from watchstep.robot.robot_file import RobotFile
from watchstep.robot.skeleton import BASE, Skeleton
from watchstep.robot.spec import REFERENCE_HEIGHT, REFERENCE_LEG, REFERENCE_MASS, Link, Motors, RobotSpec, lumped

ARMATURE = 0.01
"""Of a joint for which the files state none, on a robot of the G1's size."""
HOLD_RATE = 25.0
"""The natural frequency, in rad/s, of a joint that is only held."""
MAX_SOLE_TILT, UPPER_SHAPES = 0.25, 14
FLIP = np.array([1, -1, 1])


def derive(path: Path) -> RobotSpec:
    """Read a robot's YAML file."""
    file = RobotFile.read(path)
    try:
        return _derive(path, file)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def _derive(path: Path, file: RobotFile) -> RobotSpec:
    mjcf = path.parent / Path(file.mjcf).expanduser()
    source, note = open_mjcf(mjcf)
    body, notes = Skeleton(source.compile(), file), [note] if note else []
    leg, mirror, feet = body.leg, _mirror(body, file), [body.leg - 1, 2 * body.leg - 1]
    origins = np.vstack([body.anchors, np.zeros(3)])  # the last row, as of `frames`, is the base's
    frames = np.tile(np.eye(3), (len(origins), 1, 1))
    frames[feet], soles = _soles(body, file, origins)
    middles = np.einsum("fij,fj->fi", frames[feet], soles[:, :3]) + origins[feet]
    size = file.size or round((body.anchors[:leg, 2].max() - middles[0, 2]) / REFERENCE_LEG, 3)
    knee, mass = _knee(body), body.model.body_mass[body.bodies].sum()
    capsules = _capsules(body, file, knee, size)
    for foot, sole in zip(feet, soles, strict=True):
        capsules.setdefault(foot, _moved(shapes.foot_shapes(sole, size), frames[foot], origins[foot]))
    weight = round(mass / REFERENCE_MASS, 3)
    torque = _filled(file, "torque_limit", body, body.stated_torques(), 130 * weight * size, notes)
    stated = body.model.dof_armature[body.dofs]
    armature = _filled(file, "armature", body, np.where(stated > 0, stated, np.inf), ARMATURE * weight * size, notes)

    def link(j: int) -> Link:
        frame, origin, parent = frames[j], origins[j], BASE if j == BASE else body.parent_of(j)
        parts = [(m, (at - origin) @ frame, frame.T @ own @ frame) for m, at, own in body.masses(j) if m]
        axis, hinged = body.axes[j] @ frame * (j != BASE), j != BASE
        turn = Rotation.from_matrix(frames[parent].T @ frame) * Rotation.from_rotvec(-axis * body.pose[j])
        return Link(
            body.link_name(j),
            body.link_name(parent) * hinged,
            body.names[j] * hinged,
            axis,
            body.limits[j] * hinged,
            torque[j] * hinged,
            (origin - origins[parent]) @ frames[parent],
            turn.as_rotvec(),
            **lumped(parts or [(1e-4, np.zeros(3), 1e-7 * np.eye(3))]),
            armature=armature[j] * hinged,
            shapes=_moved(capsules.get(j, np.zeros((0, 7))), frame.T, -origin @ frame),
            damping=body.model.dof_damping[body.dofs[j]] * hinged,
            friction=body.model.dof_frictionloss[body.dofs[j]] * hinged,
        )

    links = [link(j) for j in range(BASE, len(body.ids))]
    torso = max([BASE, *range(2 * leg, 2 * leg + body.waist)], key=lambda j: links[1 + j].mass)
    every = np.concatenate(list(capsules.values()))
    radii, ends = every[:, :1], every[:, 1:].reshape(-1, 2, 3)
    top = (ends[..., 2] + radii).max()
    front = (ends[..., 0] + radii)[ends[..., 2] + radii > top - 0.3 * size].max()
    actions, lift, motors = *_leg_actions(body, file, knee), _motors(body, file, armature, notes)
    return RobotSpec(
        path.stem,
        links,
        {"lab": motors, "paper": motors},
        leg_joints=2 * leg,
        waist_joints=body.waist,
        knee=knee,
        torso=body.link_name(torso),
        camera=np.array([front + 0.01, 0, top - 0.05 * size]) - origins[torso],
        soles=soles[:, :3],
        sole_reach=0.4 * soles[0, 3:],
        stance=middles[0, :2],
        leg_actions=actions,
        lift_pose=lift,
        mirror=mirror,
        size=float(size),
        stature=round(-middles[0, 2] / REFERENCE_HEIGHT, 3),
        weight=weight,
        notes=notes,
        source=f"{zlib.crc32(file.model_dump_json(exclude={'mjcf'}).encode() + mjcf.read_bytes()):08x}",
    )


def _moved(capsules: np.ndarray, turn: np.ndarray, shift: np.ndarray) -> np.ndarray:
    ends = capsules[:, 1:].reshape(-1, 2, 3) @ turn.T + shift
    return np.column_stack([capsules[:, 0], ends.reshape(-1, 6)]).round(5)


def _mirror(body: Skeleton, file: RobotFile) -> np.ndarray:
    """Each joint's counterpart and sign. A joint outside the legs that has no counterpart is its own."""
    names, leg = body.names, body.leg
    alike = -(body.axes * FLIP) @ body.axes.T  # an axis is mirrored as a rotation is
    apart = np.linalg.norm((body.anchors * FLIP)[:, None] - body.anchors, axis=2)
    misfit = apart / abs(body.anchors[:leg, 2]).max() + 1 - abs(alike)
    order = np.where(misfit.min(1) < 0.05, (misfit - 1e-6 * np.eye(len(names))).argmin(1), np.arange(len(names)))
    order = np.where(order[order] == np.arange(len(names)), order, np.arange(len(names)))
    order[: 2 * leg] = np.roll(np.arange(2 * leg), leg)
    sign = np.where(alike[np.arange(len(names)), order] < 0, -1, 1)
    for name, other in file.mirror.items():
        if strange := {name, other.removeprefix("-")} - set(names):
            raise InputError(f"mirror: {unknown('joint', strange.pop(), names)}")
        pair = [names.index(name), names.index(other.removeprefix("-"))]
        order[pair], sign[pair], misfit[pair] = pair[::-1], -1 if other.startswith("-") else 1, 0
    if len(set(order)) < len(order) or (order[:leg] != leg + np.arange(leg)).any():
        raise InputError("mirror must give each joint one counterpart, and a leg's joints those of the other leg.")
    for j in range(leg):
        if misfit[j, order[j]] > 0.05:
            raise InputError(
                f"In the pose of default_joint_pos, {names[j]} and {names[order[j]]} are not mirror images. Do joints "
                "above them need angles of opposite signs?"
            )
    return np.array([order, sign])


def _soles(body: Skeleton, file: RobotFile, origins: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The frames [2, 3, 3] of the soles, and in those each one's middle, length and width [2, 5]."""
    foot, name = body.leg - 1, body.model.body(body.feet[0]).name
    points = np.vstack([np.zeros((0, 3)), *body.surfaces(foot)]) - origins[foot]
    if not (len(points) or file.sole):
        raise InputError(f"feet: {name} has no geom to take a sole from. Are its mesh files there? Or state `sole`.")
    frame = shapes.sole_frame(points) if len(points) else np.eye(3)
    if (tilt := np.arccos(frame[2, 2])) > MAX_SOLE_TILT:
        raise InputError(f"default_joint_pos tilts the sole of {name} by {np.degrees(tilt):.0f} degrees. Level it.")
    if file.sole:
        sole = np.r_[(body.from_body(body.feet[0], np.array(file.sole[:3])) - origins[foot]) @ frame, file.sole[3:]]
    else:
        sole = shapes.sole_of(points @ frame, np.ptp(body.anchors[: body.leg, 2]) / 0.6)
    return np.array([frame, frame * np.outer(FLIP, FLIP)]), np.array([sole, sole * [*FLIP, 1, 1]])


def _knee(body: Skeleton) -> int:
    """The joint about y that is furthest from both ends of the leg."""
    anchors = body.anchors[: body.leg]
    from_ends = np.linalg.norm(anchors[:, None] - anchors[[0, -1]], axis=2).min(1) * (
        abs(body.axes[: body.leg, 1]) > 0.7
    )
    if not from_ends.any():
        raise InputError(f"feet: none of {', '.join(body.names[: body.leg])} is a knee, which turns about y.")
    return int(from_ends.argmax())


def _capsules(body: Skeleton, file: RobotFile, knee: int, size: float) -> dict[int, np.ndarray]:
    """By link, in the base's frame: the shins, the largest geoms above them, and whatever the file states."""
    leg, found = body.leg, dict[int, np.ndarray]()
    above = [j for j in range(BASE, len(body.ids)) if not (0 <= j < 2 * leg and j % leg >= knee)]
    fitted = [(j, shapes.capsule(points)) for j in above for points in body.surfaces(j)]
    fitted.sort(key=lambda pair: -(pair[1][0] ** 2) * (pair[1][0] + np.linalg.norm(pair[1][1:4] - pair[1][4:])))
    for j, capsule in fitted[:UPPER_SHAPES]:
        found[j] = np.vstack([found.get(j, np.zeros((0, 7))), capsule])
    for start in (0, leg):
        top, ankle = body.anchors[[start + knee, start + leg - 1]]
        found[start + knee] = np.array([[0.04 * size, *top, *(top + 0.75 * (ankle - top))]])
    bodies = {body.model.body(each).name: each for each in body.bodies}
    for name, rows in file.shapes.items():
        if name not in bodies:
            raise InputError(f"shapes: {unknown('body', name, bodies)}")
        if not rows or min(row[0] for row in rows) <= 0:
            raise InputError(f"shapes: {name} needs at least one capsule, and each a positive radius.")
        ends = body.from_body(bodies[name], np.array(rows)[:, 1:].reshape(-1, 3))
        found[body.link_of(bodies[name])] = np.column_stack([np.array(rows)[:, 0], ends.reshape(-1, 6)])
    return found


def _leg_actions(body: Skeleton, file: RobotFile, knee: int) -> tuple[np.ndarray, np.ndarray]:
    """The left leg's actions, which turn its thigh, shin and foot as the G1's do, and its lift pose."""
    leg, axes = body.leg, body.axes[: body.leg]
    pitching = [j for j in range(knee) if abs(axes[j, 1]) > 0.5] or [0]
    thigh, shin = np.diff(body.anchors[[pitching[-1], knee, leg - 1]] * [1, 0, 1], axis=0)
    lengths = np.linalg.norm([thigh, shin], axis=1)
    bent = np.cross(thigh, shin)[1] / lengths.prod()
    forwards = np.sign(bent if abs(bent) > 0.2 else (body.limits[knee].mean() - body.pose[knee]) * axes[knee, 1]) or 1

    def turning(hip: list[float], bend: float, ankle: list[float]) -> np.ndarray:
        """The joint angles nearest to these rotation vectors at the hip and the ankle, and this bend of the knee."""
        upper, lower = (np.linalg.pinv(part.T, rcond=0.2) for part in (axes[:knee], axes[knee + 1 :]))
        return np.r_[upper @ hip, bend * np.sign(axes[knee, 1]), lower @ ankle]

    share = lengths[1] / lengths.sum()
    lift = forwards * turning([0, -share, 0], 1, [0, share - 1, 0])
    actions = [
        turning([0, 0.4, 0], 0, [0, -0.2, 0]),
        turning([0.25, 0, 0], 0, [-0.12, 0, 0]),
        turning([0, 0, 0.25], 0, [0, 0, 0]),
        0.8 * lift,
        turning([0, 0, 0], 0, [0, 0.4, 0]),
        turning([0, 0, 0], 0, [0.2, 0, 0]),
    ]
    if leg == 5:  # it lacks the hip's yaw or the ankle's roll
        del actions[2 if knee == 2 else 5]
    if file.leg_actions is not None and [len(row) for row in file.leg_actions] != [leg] * leg:
        raise InputError(f"leg_actions must be {leg} rows of {leg} angles, for {', '.join(body.names[:leg])}.")
    return np.array(file.leg_actions or actions).round(4), lift.round(4)


def _filled(
    file: RobotFile, key: str, body: Skeleton, stated: np.ndarray, guess: float, notes: list[str]
) -> np.ndarray:
    """Each joint's value from the YAML file, or else the MJCF's, or else a guess."""
    values = file.by_joint(key, body.names)
    values = np.where(np.isnan(values), stated, values)
    if lacking := np.isinf(values).sum():
        notes.append(f"{lacking} joints have no {key} in either file, and take {guess:.3g}.")
    return np.where(np.isinf(values), guess, values)


def _motors(body: Skeleton, file: RobotFile, armature: np.ndarray, notes: list[str]) -> Motors:
    """The stated gains. A joint without any is held, by gains that stay stable when applied explicitly at 2 ms."""
    stiffness, damping = (file.by_joint(key, body.names) for key in ("stiffness", "damping"))
    for key, values in (("stiffness", stiffness), ("damping", damping)):
        if lacking := [name for name, x in zip(body.names[: 2 * body.leg], values, strict=False) if not x > 0]:
            raise InputError(f"{key} needs a positive value for each joint of the legs; it has none for {lacking[0]}.")
    if held := np.isnan(stiffness).sum():
        notes.append(f"{held} joints match no stiffness, and are held by gains that suit their inertia.")
    locked, free = body.inertias()
    locked = locked + armature - body.model.dof_armature[body.dofs]
    stiffness = np.where(np.isnan(stiffness), np.minimum(locked * HOLD_RATE**2, 500).round(2), stiffness)
    damping = np.where(np.isnan(damping), np.minimum(np.sqrt(stiffness * locked), 200 * free).round(3), damping)
    return Motors(body.pose, stiffness, damping, np.full(len(stiffness), 0.25))
