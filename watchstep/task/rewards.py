"""The reward terms, each [N] and unweighted. `RewardConfig` has the weights, under the same names."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from watchstep.config import STEP_DT
from watchstep.frames import rotate
from watchstep.robot import g1

if TYPE_CHECKING:
    from watchstep.task.task import Task

TERMS: dict[str, Callable[[Task], Tensor]] = {}


def term(function: Callable[[Task], Tensor]) -> Callable[[Task], Tensor]:
    TERMS[function.__name__] = function
    return function


@term
def track_velocity(task: Task) -> Tensor:
    error = (task.goal - task.now.velocity_h).square().sum(1)
    return (-error / task.config.rewards.velocity_width).exp()


@term
def track_yaw_rate(task: Task) -> Tensor:
    error = (task.command[:, 2] - task.now.state.ang_vel_b[:, 2]).square()
    return (-error / task.config.rewards.yaw_rate_width).exp()


@term
def progress(task: Task) -> Tensor:
    """1 when the smoothed speed along the command is as asked, 0 at rest. Without this, marching on the spot pays."""
    asked = task.goal.square().sum(1)
    excess = (task.smooth_error[:, :2] * task.goal).sum(1) / asked.clamp(min=0.01)
    creep = task.smooth_error[:, :2].norm(dim=1) / 0.5
    return 1 - torch.where(asked < 0.01, creep, excess.abs()).clamp(max=2)


@term
def turning(task: Task) -> Tensor:
    """Smoothed yaw rate. The pelvis swings with every step, which hides a slow drift from `track_yaw_rate`."""
    return 0.5 - task.smooth_error[:, 2].abs().clamp(max=1)


@term
def stand_pose(task: Task) -> Tensor:
    return (-task.deviation.abs().sum(1) / 2).exp() * ~task.moving


@term
def restless(task: Task) -> Tensor:
    """1 while it takes a step though told to stand."""
    return ((task.tick % task.drive.half_period > 0) & ~task.moving).float()


@term
def upright(task: Task) -> Tensor:
    return (-((task.now.pelvis_height - 0.72) / 0.06).square()).exp()


@term
def gait(task: Task) -> Tensor:
    """+1 when both feet are up or down as the clock says, -1 when neither is."""
    return (task.now.contact != (task.swing > 0)).sum(1) - 1.0


@term
def clearance(task: Task) -> Tensor:
    """The swinging sole's height over the ground under it and, early in the swing, 14 cm ahead; 7 cm is enough."""
    now = task.now
    direction = torch.nn.functional.normalize(task.command[:, :2], dim=1)
    dx, dy = rotate(direction[:, 0], direction[:, 1], now.cos, now.sin)
    x, y, z = now.soles_w.unbind(-1)
    ahead = z - now.ground(x + 0.14 * dx[:, None, None], y + 0.14 * dy[:, None, None])
    gap = torch.where(task.swing[..., None] < 0.6, torch.minimum(now.sole_gap, ahead), now.sole_gap).amin(-1)
    return ((gap / 0.07).clamp(0, 1) * (math.pi * task.swing).sin()).sum(1)


@term
def tilt(task: Task) -> Tensor:
    return task.now.gravity_b[:, :2].square().sum(1)


@term
def roll_pitch_rate(task: Task) -> Tensor:
    return task.now.state.ang_vel_b[:, :2].square().sum(1)


@term
def vertical_velocity(task: Task) -> Tensor:
    return task.now.lin_vel_b[:, 2].square()


@term
def crouch(task: Task) -> Tensor:
    return (0.7 - task.now.pelvis_height).clamp(min=0).square()


def _hip_roll_and_yaw(task: Task) -> Tensor:
    return task.deviation[:, : g1.LEG_JOINTS].unflatten(1, (2, 6))[..., 1:3]


@term
def hip_twist(task: Task) -> Tensor:
    return _hip_roll_and_yaw(task).square().sum((1, 2))


@term
def hip_deviation(task: Task) -> Tensor:
    return _hip_roll_and_yaw(task).abs().sum((1, 2))


@term
def waist_deviation(task: Task) -> Tensor:
    return task.deviation[:, g1.WAIST].abs().sum(1)


@term
def arm_deviation(task: Task) -> Tensor:
    return task.deviation[:, g1.ARMS].abs().sum(1)


@term
def action_rate(task: Task) -> Tensor:
    return (task.action - task.previous_action).square().sum(1)


@term
def pace(task: Task) -> Tensor:
    return task.haste.square()


@term
def torque(task: Task) -> Tensor:
    stiffness, damping, limit = task.motor_constants
    state = task.now.state
    asked = stiffness * (task.targets - state.joint_pos) - damping * state.joint_vel
    return asked.clamp(-limit, limit).square().sum(1)


@term
def acceleration(task: Task) -> Tensor:
    return ((task.now.state.joint_vel - task.before.state.joint_vel) / STEP_DT).square().sum(1)


@term
def slip(task: Task) -> Tensor:
    speed = ((task.now.feet_w - task.before.feet_w)[..., :2] / STEP_DT).square().sum(-1)
    return (speed * task.now.contact).sum(1)


@term
def overhang(task: Task) -> Tensor:
    """The share of each loaded sole that has no ground close under it."""
    return ((task.now.sole_gap > 0.045).float().mean(-1) * task.now.contact).sum(1)


@term
def stumble(task: Task) -> Tensor:
    """Feet pushed more sideways than upwards: they have hit a riser."""
    force = task.now.state.foot_force_w
    return ((force[..., :2].norm(dim=-1) > 2 * force[..., 2].abs()) & task.now.contact).sum(1).float()


@term
def feet_close(task: Task) -> Tensor:
    """Metres short of 16 cm between the feet, sideways."""
    return (0.16 - (task.now.feet_b[:, 0, 1] - task.now.feet_b[:, 1, 1])).clamp(min=0)


@term
def body_contact(task: Task) -> Tensor:
    return task.now.state.body_contacts.clamp(max=4)


@term
def termination(task: Task) -> Tensor:
    return task.fell.float()
