"""The reward terms, each [N] and unweighted. `RewardConfig` has the weights, under the same names."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from watchstep.config import STEP_DT, Config, RewardConfig, RobotConfig
from watchstep.errors import InputError
from watchstep.frames import rotate
from watchstep.registry import REWARDS as TERMS
from watchstep.robot import robot_of
from watchstep.task.state import EnvState

Term = Callable[[EnvState], Tensor]
FALL_PENALTIES = ("termination", "fall_cost")
"""These are added after `rewards.floor_at_zero`, which would take them away."""
GENTLE_GAIT = ("action_acc", "power", "landing", "high_step")
"""The terms whose weights `gentleness` scales."""
DIMENSIONS = {  # powers of a robot's size and weight. Times go as the root of the size, and so do speeds
    **dict.fromkeys(["high_step", "landing", "slip", "feet_close", "vertical_velocity"], (1, 0)),
    "crouch": (2, 0),
    "power": (0.5, 1),
    "torque": (2, 2),
}
"""How some terms grow with the robot. Their weights are divided by that. Lengths below are for the G1 too."""


def reward_term(function: Term) -> Term:
    """Register `f(env) -> [env.num_envs]`. Its weight is `rewards.<f's name>`, 0 by default, and is per second."""
    name = function.__name__
    if function.__module__ != __name__ and (name in RewardConfig.model_fields or hasattr(RewardConfig, name)):
        raise InputError(f"rewards.{name} is ours. Give your term another name; to replace ours, set its weight to 0.")
    TERMS.define(name, function, function.__module__)
    return function


def weights(config: Config) -> dict[str, float]:
    """The weight of each term that a run uses."""
    named = {TERMS.spelling(name): weight for name, weight in config.rewards.weights().items()}
    robot = robot_of(config.robot)
    for name in named.keys() & DIMENSIONS.keys():
        named[name] /= robot.size ** DIMENSIONS[name][0] * robot.weight ** DIMENSIONS[name][1]
    return named | ({"fall_cost": -config.ppo.fall_cost / STEP_DT} if config.ppo.fall_cost else {})


def gentleness(env: EnvState) -> Tensor:
    """A factor [N] on the `GENTLE_GAIT` terms. In full, they keep a beginner from trying a step, or a high one."""
    settings, direction = env.config.rewards, torch.nn.functional.normalize(env.command[:, :2], dim=1)
    along = torch.linspace(-0.3, 0.6, 8, device=direction.device)
    heights = env.height_map(direction[:, :1] * along, direction[:, 1:] * along)
    factor = torch.where(heights.amax(1) - heights.amin(1) > 0.04, settings.uneven_share, 1.0)
    return factor * (1 - (1 - settings.early_share) * (1 - env.annealing)) if env.config.ppo.settle_by else factor


@reward_term
def track_velocity(env: EnvState) -> Tensor:
    """A Gaussian of the error in the horizontal velocity."""
    error = (env.target_velocity_h - env.base_lin_vel_h).square().sum(1)
    return (-error / env.config.rewards.velocity_width).exp()


@reward_term
def track_yaw_rate(env: EnvState) -> Tensor:
    """A Gaussian of the error in the yaw rate."""
    error = (env.command[:, 2] - env.base_ang_vel_b[:, 2]).square()
    return (-error / env.config.rewards.yaw_rate_width).exp()


@reward_term
def progress(env: EnvState) -> Tensor:
    """1 when the smoothed speed along the command is as asked, 0 at rest. Without this, marching on the spot pays."""
    asked = env.target_velocity_h.square().sum(1)
    excess = (env.tracking_error[:, :2] * env.target_velocity_h).sum(1) / asked.clamp(min=0.01)
    creep = env.tracking_error[:, :2].norm(dim=1) / 0.5
    return 1 - torch.where(asked < 0.01, creep, torch.maximum(-excess, env.config.rewards.overspeed * excess)).clamp(
        max=2
    )


@reward_term
def turning(env: EnvState) -> Tensor:
    """0.5 less the smoothed error in yaw rate. The pelvis's swing hides a slow drift from `track_yaw_rate`."""
    return 0.5 - env.tracking_error[:, 2].abs().clamp(max=1)


@reward_term
def stand_pose(env: EnvState) -> Tensor:
    """Nearness to the default pose, while the command is to stand."""
    return (-_deviation(env).abs().sum(1) / 2).exp() * ~env.moving


@reward_term
def restless(env: EnvState) -> Tensor:
    """1 while it takes a step though told to stand."""
    return ((env.step_phase > 0) & ~env.moving).float()


@reward_term
def upright(env: EnvState) -> Tensor:
    """A Gaussian of the base's height over the lower foot, around 0.72 m."""
    return (-((env.base_height - 0.72 * env.robot.stature) / (0.06 * env.robot.size)).square()).exp()


@reward_term
def gait(env: EnvState) -> Tensor:
    """+1 when both feet are up or down as the clock says, -1 when neither is."""
    return (env.foot_contact != (env.swing_phase > 0)).sum(1) - 1.0


@reward_term
def clearance(env: EnvState) -> Tensor:
    """The swinging sole's height over the terrain under it and, early in the swing, 14 cm ahead.

    It counts within `rewards.clearances`, and is 1 at the upper one. Below 0, the foot is heading for a riser.
    """
    direction = torch.nn.functional.normalize(env.command[:, :2], dim=1)
    dx, dy = rotate(direction[:, 0], direction[:, 1], *env.heading)
    x, y, z = env.soles_pos_w.unbind(-1)
    size = env.robot.size
    ahead = z - env.terrain_height(x + 0.14 * size * dx[:, None, None], y + 0.14 * size * dy[:, None, None])
    early = env.swing_phase[..., None] < 0.6
    height = torch.where(early, torch.minimum(env.sole_clearance, ahead), env.sole_clearance).amin(-1)
    least, enough = (metres * size for metres in env.config.rewards.clearances)
    return ((height / enough).clamp(least / enough, 1) * (math.pi * env.swing_phase).sin()).sum(1)


@reward_term
def high_step(env: EnvState) -> Tensor:
    """Metres by which each foot is over 7 cm above the highest terrain within 35 cm of it, along the command."""
    direction = torch.nn.functional.normalize(env.command[:, :2], dim=1)
    dx, dy = (part[:, None, None] for part in rotate(direction[:, 0], direction[:, 1], *env.heading))
    size = env.robot.size
    along, (x, y, z) = (
        torch.linspace(-0.35 * size, 0.35 * size, 5, device=dx.device),
        env.feet_pos_w[..., None].unbind(2),
    )
    highest = env.terrain_height(x + along * dx, y + along * dy).amax(2).maximum(z.amin(1))
    return (z[..., 0] - highest - 0.07 * size).clamp(min=0).sum(1)


@reward_term
def landing(env: EnvState) -> Tensor:
    """The squared downward speed of the feet that are within 3 cm of the terrain."""
    return (env.feet_vel_w[..., 2].clamp(max=0).square() * (env.sole_clearance.amin(2) < 0.03)).sum(1)


@reward_term
def tilt(env: EnvState) -> Tensor:
    """The squared sine of the base's tilt."""
    return env.gravity_b[:, :2].square().sum(1)


@reward_term
def roll_pitch_rate(env: EnvState) -> Tensor:
    """The base's squared rates of roll and pitch."""
    return env.base_ang_vel_b[:, :2].square().sum(1)


@reward_term
def vertical_velocity(env: EnvState) -> Tensor:
    """The base's squared velocity along its own z axis."""
    return env.base_lin_vel_b[:, 2].square()


@reward_term
def crouch(env: EnvState) -> Tensor:
    """The square of how far the base is under 0.7 m over the lower foot."""
    return (0.7 * env.robot.stature - env.base_height).clamp(min=0).square()


@reward_term
def hip_twist(env: EnvState) -> Tensor:
    """The squared roll and yaw of the hips."""
    return _hip_roll_and_yaw(env).square().sum((1, 2))


@reward_term
def hip_deviation(env: EnvState) -> Tensor:
    """The absolute roll and yaw of the hips."""
    return _hip_roll_and_yaw(env).abs().sum((1, 2))


@reward_term
def waist_deviation(env: EnvState) -> Tensor:
    """The waist's absolute distance from the default pose."""
    return _deviation(env)[:, env.robot.waist].abs().sum(1)


@reward_term
def arm_deviation(env: EnvState) -> Tensor:
    """The absolute distance from the default pose of the arms, and of a head."""
    return _deviation(env)[:, env.robot.waist.stop :].abs().sum(1)


@reward_term
def action_rate(env: EnvState) -> Tensor:
    """The squared change of the action in one step."""
    return (env.last_action - env.previous_action).square().sum(1)


@reward_term
def action_acc(env: EnvState) -> Tensor:
    """The squared second difference of the action: jitter."""
    return env.action_acc.square().sum(1)


@reward_term
def near_stop(env: EnvState) -> Tensor:
    """For each target within 0.1 rad of its joint's stop, the share of that margin which it has used."""
    lower, upper = motor_constants(env.config.robot, env.joint_pos.device)[3:]
    return (1 - torch.minimum(env.joint_targets - lower, upper - env.joint_targets) / 0.1).clamp(min=0).sum(1)


@reward_term
def past_stop(env: EnvState) -> Tensor:
    """Radians by which the action asks for targets beyond the stops. Out there, `near_stop` shows no way back."""
    return env.target_excess.abs().sum(1)


@reward_term
def pace(env: EnvState) -> Tensor:
    """The square of the action that hurries or slows the gait clock."""
    return env.pace_action.square()


@reward_term
def torque(env: EnvState) -> Tensor:
    """The squared torques that the nominal motors give for the present targets."""
    return _torques(env).square().sum(1)


@reward_term
def power(env: EnvState) -> Tensor:
    """The watts that those torques put in or take out, summed over the joints."""
    return (_torques(env) * env.joint_vel).abs().sum(1)


@reward_term
def acceleration(env: EnvState) -> Tensor:
    """The joints' squared accelerations."""
    return env.joint_acc.square().sum(1)


@reward_term
def slip(env: EnvState) -> Tensor:
    """The squared horizontal speed of the feet that are down."""
    return (env.feet_vel_w[..., :2].square().sum(-1) * env.foot_contact).sum(1)


@reward_term
def overhang(env: EnvState) -> Tensor:
    """The share of each loaded sole that has no terrain close under it."""
    return ((env.sole_clearance > 0.045).float().mean(-1) * env.foot_contact).sum(1)


@reward_term
def stumble(env: EnvState) -> Tensor:
    """How many feet are pushed twice as hard sideways as upwards: they have hit a riser."""
    sideways, upwards = env.foot_force_w[..., :2].norm(dim=-1), env.foot_force_w[..., 2].abs()
    return ((sideways > 2 * upwards) & env.foot_contact).sum(1).float()


@reward_term
def feet_close(env: EnvState) -> Tensor:
    """Metres short of 16 cm between the feet, sideways."""
    least = min(0.16 * env.robot.size, 1.6 * env.robot.stance[1])
    return (float(least) - (env.feet_pos_b[:, 0, 1] - env.feet_pos_b[:, 1, 1])).clamp(min=0)


@reward_term
def body_contact(env: EnvState) -> Tensor:
    """How many links other than the feet touch anything, up to four."""
    return env.body_contacts.clamp(max=4)


@reward_term
def termination(env: EnvState) -> Tensor:
    """1 in the step of a fall."""
    return env.terminated.float()


@reward_term
def fall_cost(env: EnvState) -> Tensor:
    """In the step of a fall, how far training has annealed. `ppo.fall_cost` weighs it per fall, not per second."""
    return env.terminated * env.annealing


@functools.cache
def motor_constants(config: RobotConfig, device: torch.device) -> Tensor:
    """The stiffness, damping, torque limit, and lower and upper stop [5, joints] of each motor."""
    robot = robot_of(config)
    table = robot.motors[config.motors]
    rows = np.stack([table.stiffness, table.damping, robot.torque_limits, *robot.joint_limits.T])
    with torch.inference_mode(False):
        return torch.tensor(rows, device=device).float()


def _torques(env: EnvState) -> Tensor:
    stiffness, damping, limit = motor_constants(env.config.robot, env.joint_pos.device)[:3]
    return (stiffness * (env.joint_targets - env.joint_pos) - damping * env.joint_vel).clamp(-limit, limit)


def _deviation(env: EnvState) -> Tensor:
    return env.joint_pos - env.default_joint_pos


def _hip_roll_and_yaw(env: EnvState) -> Tensor:
    robot = env.robot
    legs = _deviation(env)[:, : robot.leg_joints].unflatten(1, (2, -1))
    return torch.stack([legs[..., j] for j in range(robot.knee) if abs(robot.links[1 + j].axis[1]) < 0.7], dim=2)
