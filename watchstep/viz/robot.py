"""A `RobotSpec` in words and in a picture, to check before training."""

from __future__ import annotations

import numpy as np
import pandas as pd
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure

from watchstep.config import Config
from watchstep.robot import RobotSpec
from watchstep.robot.gait_clock import scaled_period
from watchstep.viz.replay import capsules
from watchstep.viz.scene import capsule_outlines
from watchstep.viz.style import DARK, LIGHT, OUTLINE, PALETTE


def _centre_of_mass(robot: RobotSpec, pose: np.ndarray) -> np.ndarray:
    return np.average([robot.in_base(x, x.com, pose) for x in robot.links], 0, [x.mass for x in robot.links])


def robot_report(robot: RobotSpec) -> str:
    """What was read, worked out and assumed."""
    motors, leg, names = robot.motors["lab"], robot.leg_joints // 2, robot.joint_names
    sole = robot.soles_in_base(motors.default_pos)[0]
    ahead, period = _centre_of_mass(robot, motors.default_pos)[0] - sole[0], Config().observation.gait_period
    parts = np.repeat(["left leg", "right leg", "waist", "held"], [leg, leg, robot.waist_joints, robot.joints])
    joints = {
        "part": parts[: robot.joints],
        "default": motors.default_pos,
        "from": robot.joint_limits[:, 0],
        "to": robot.joint_limits[:, 1],
        "stiffness": motors.stiffness,
        "damping": motors.damping,
        "torque": robot.torque_limits,
        "mirror": ["-" * int(sign < 0) + names[other] for other, sign in robot.mirror.T],
    }
    length, width = 100 * np.ptp(robot.feet[0].shapes[:, 1:].reshape(-1, 3), axis=0)[:2]
    lines = [
        f"{robot.name}: {robot.mass:.1f} kg, {robot.joints} joints, {leg} in each leg. Knee: {names[robot.knee]}.",
        f"The base, {robot.links[0].name}, stands {-sole[2]:.3f} m over soles that are {2 * sole[1]:.3f} m apart.",
        f"Each sole bears on {length:.1f} x {width:.1f} cm; the centre of mass is {100 * ahead:+.1f} cm ahead.",
        f"Its legs are {robot.size:.2f} times the G1's, so two steps take {scaled_period(period, robot):.2f} s.",
        f"It collides with {sum(len(link.shapes) for link in robot.links)} shapes. {robot.torso} carries the camera.",
        *robot.notes,
        *(["It cannot stand still in this pose: see default_joint_pos."] if 100 * abs(ahead) > length / 2 else []),
        "",
        pd.DataFrame(joints, names).to_string(float_format="{:.4g}".format),
        "",
        "The left leg's actions, in radians per unit:",
        pd.DataFrame(robot.leg_actions + 0.0, columns=names[:leg]).to_string(float_format="{:.2f}".format),
    ]
    return "\n".join(lines)


def draw_robot(robot: RobotSpec) -> Figure:
    """The collision shapes, joints, soles and centre of mass in the default pose, from the side and the front."""
    pose = robot.motors["lab"].default_pos
    soles, torso = robot.soles_in_base(pose), robot.links[robot.index(robot.torso)]
    base = np.array([0, 0, -soles[:, 2].min()])
    (ends,), radii, dark = capsules(robot, np.r_[base, 1, 0, 0, 0, pose][None])
    marks = {
        "joints": ("o", [robot.in_base(link, np.zeros(3), pose) for link in robot.links[1:]]),
        "centre of mass": ("X", [_centre_of_mass(robot, pose)]),
        "middle of a sole": ("^", soles),
        "base": ("s", [np.zeros(3)]),
        "camera": ("D", [robot.in_base(torso, robot.camera, pose)]),
    }
    figure = Figure(figsize=(8, 5.5), layout="constrained")
    for axis, ax in enumerate(figure.subplots(1, 2, sharey=True)):
        outlines = list(capsule_outlines(ends[..., [axis, 2]], radii))
        fills = np.where(dark, DARK, LIGHT).tolist()
        ax.add_collection(PolyCollection(outlines, facecolors=fills, edgecolors=OUTLINE, alpha=0.5, linewidths=0.7))
        for colour, (label, (marker, points)) in zip(PALETTE, marks.items(), strict=False):
            ax.plot(*(base + points)[:, [axis, 2]].T, marker, color=colour, label=None if axis else label)
        ax.axhline(0, color=OUTLINE, lw=1)
        ax.set(xlabel=("forwards (m)", "to its left (m)")[axis], ylabel="" if axis else "up (m)")
        ax.set_aspect("equal", adjustable="box")
    figure.legend(loc="outside right center")
    figure.suptitle(robot.name, parse_math=False)
    return figure
