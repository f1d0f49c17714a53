"""From the actor's output to joint targets, in time with the gait clock."""

from __future__ import annotations

import math

import numpy as np
import torch
from torch import Tensor, nn

from watchstep.config import STEP_DT, Config
from watchstep.robot import g1
from watchstep.robot.mirror import Mirror

STANDING = 0.1
"""A command whose norm is below this means: stand still."""
SWING = (0.1, 0.9)
"""The part of each half of the gait clock in which that half's foot is meant to be in the air."""
LIFT_POSE = [-0.5, 0, 0, 1, -0.5, 0]  # a bent leg that keeps its sole level and under the hip
LEG_ACTIONS = [  # radians of hip pitch, roll and yaw, knee, and ankle pitch and roll, per unit of each action
    [0.4, 0, 0, 0, -0.2, 0],  # swing the leg
    [0, 0.25, 0, 0, 0, -0.12],  # spread it
    [0, 0, 0.25, 0, 0, 0],
    [-0.4, 0, 0, 0.8, -0.4, 0],  # shorten it
    [0, 0, 0, 0, 0.4, 0],
    [0, 0, 0, 0, 0, 0.2],
]
MAX_PACE = 1.5


def moving(command: Tensor) -> Tensor:
    return command.square().sum(-1) >= STANDING**2


class Drive(nn.Module):
    """The caller keeps the clock, as `tick` [N], in control steps at its usual pace. It stays 0 if there is no clock.

    The left foot swings in the clock's first half. In the second, the actor works in a mirror, so that it only
    ever learns one step. While the command is to stand, the clock waits at the start of either half.
    """

    default_pos: Tensor
    action_matrix: Tensor
    limits: Tensor
    lift_pose: Tensor

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.actions = g1.driven_joints(config.robot)
        self.period = round(config.observation.gait_period / STEP_DT)
        self.half_period = max(self.period // 2, 1)
        self.pace, self.catch_speed = config.robot.pace * bool(self.period), config.robot.catch_speed
        self.outputs = self.actions + bool(self.pace)  # of the actor: the joints' actions, and then the pace
        self.mirror = Mirror((g1.MIRROR_ORDER[: self.actions], g1.MIRROR_SIGN[: self.actions]))
        motors, lift = g1.MOTORS[config.robot.motors], config.robot.step_lift * np.kron(np.eye(2), LIFT_POSE)
        matrix = np.diag(motors.action_scale)[: self.actions]
        if config.robot.actions == "leg":
            matrix[: g1.LEG_JOINTS, : g1.LEG_JOINTS] = np.kron(np.eye(2), LEG_ACTIONS)
        constants = {
            "default_pos": motors.default_pos,
            "action_matrix": matrix,
            "limits": (g1.JOINT_LIMITS * (1 - 1e-6)).T,  # so that rounding to float32 stays inside
            "lift_pose": np.pad(lift, [(0, 0), (0, g1.JOINTS - g1.LEG_JOINTS)]),
        }
        for name, value in constants.items():
            self.register_buffer(name, torch.tensor(value, dtype=torch.float32), persistent=False)

    def mirrored(self, tick: Tensor) -> Tensor:
        return tick >= self.half_period

    def haste(self, output: Tensor) -> Tensor:
        """The pace action [N] in the actor's output; 0 if it has none."""
        return output[:, -1].clamp(-MAX_PACE, MAX_PACE) * bool(self.pace)

    def advance(self, tick: Tensor, command: Tensor, output: Tensor, lin_vel: Tensor) -> Tensor:
        """The clock one control step later."""
        if not self.period:
            return tick
        later, stepping = tick + (self.pace * self.haste(output)).exp(), moving(command)
        if self.catch_speed:  # sideways it may be twice as fast, since it sways as it steps
            stepping = stepping | (lin_vel[:, 0].square() + lin_vel[:, 1].square() / 4 > self.catch_speed**2)
        next_half = (tick / self.half_period).ceil() * self.half_period
        return torch.where(stepping, later, torch.minimum(later, next_half)) % self.period

    def swing(self, tick: Tensor) -> Tensor:
        """How far [N, 2] each foot is through its swing by the clock, in (0, 1); 0 when it should be down."""
        halves = tick / self.half_period
        through = (torch.stack([halves, halves - 1], dim=1) - SWING[0]) / (SWING[1] - SWING[0])
        return through * ((through > 1e-3) & (through < 1 - 1e-3))

    def unmirror(self, output: Tensor, tick: Tensor) -> Tensor:
        """Turn the actor's output into the action of the real left and right joints."""
        action = output[:, : self.actions].clamp(-20, 20)
        return self.mirror(action, self.mirrored(tick)) if self.period else action

    def joint_targets(self, action: Tensor, tick: Tensor) -> Tensor:
        """Absolute targets [N, 29] within the joints' limits, for the step that ends at `tick`."""
        offsets = action @ self.action_matrix
        if self.period:  # one step early, since the motors lag
            offsets = offsets + (math.pi * self.swing(tick + 1)).sin() @ self.lift_pose
        return torch.minimum(torch.maximum(self.default_pos + offsets, self.limits[0]), self.limits[1])
