"""The action term: from the actor's output to joint targets."""

from __future__ import annotations

import math

import numpy as np
import torch
from scipy.linalg import block_diag
from torch import Tensor, nn

from watchstep.config import Config
from watchstep.robot import robot_of, symmetry
from watchstep.robot.gait_clock import GaitClock

MAX_ACTION, MAX_PACE = 20.0, 1.5


class ActionTerm(nn.Module):
    """Maps the actor's output [N, `outputs`] to position targets for all joints.

    The output holds an action for each driven joint and then, if the clock has a pace, one that sets it. In the
    clock's second half the output is for the mirrored robot, so that the actor only ever learns one step.
    """

    default_pos: Tensor
    action_matrix: Tensor
    limits: Tensor
    lift_pose: Tensor

    def __init__(self, config: Config) -> None:
        super().__init__()
        robot = robot_of(config.robot)
        self.clock, self.joints = GaitClock(config), robot.driven_joints(config.robot)
        self.outputs, self.smoothing = self.joints + bool(self.clock.pace), config.robot.smoothing
        self.mirror = symmetry.Mirror(symmetry.joints(robot, self.joints))
        motors, legs, sign = (
            robot.motors[config.robot.motors],
            robot.leg_joints,
            robot.mirror[1, : robot.leg_joints // 2],
        )
        lift = config.robot.step_lift * block_diag(robot.lift_pose, robot.lift_pose * sign)
        matrix = np.diag(motors.action_scale)[: self.joints]
        if config.robot.actions == "leg":
            matrix[:legs, :legs] = block_diag(robot.leg_actions, robot.leg_actions * np.outer(sign, sign))
        constants = {
            "default_pos": motors.default_pos,
            "action_matrix": matrix,
            "limits": (robot.joint_limits + abs(robot.joint_limits) * [1e-6, -1e-6]).T,  # inside, even as float32
            "lift_pose": np.pad(lift, [(0, 0), (0, robot.joints - legs)]),
        }
        for name, value in constants.items():
            self.register_buffer(name, torch.tensor(value, dtype=torch.float32), persistent=False)

    def joint_action(self, output: Tensor, tick: Tensor, last_action: Tensor) -> Tensor:
        """The action [N, joints] of the true left and right joints, low-pass filtered."""
        action = output[:, : self.joints].clamp(-MAX_ACTION, MAX_ACTION)
        action = self.mirror(action, self.clock.mirrored(tick)) if self.clock.period else action
        return action + self.smoothing * (last_action - action) if self.smoothing else action

    def pace_action(self, output: Tensor) -> Tensor:
        """The action [N] that sets the clock's pace; 0 if there is none."""
        return output[:, -1].clamp(-MAX_PACE, MAX_PACE) * bool(self.clock.pace)

    def joint_targets(self, action: Tensor, tick: Tensor) -> Tensor:
        """Absolute targets [N, joints] within the joints' limits, for the step that ends at `tick`."""
        return self.limited(self.unlimited_targets(action, tick))

    def limited(self, targets: Tensor) -> Tensor:
        return torch.minimum(torch.maximum(targets, self.limits[0]), self.limits[1])

    def unlimited_targets(self, action: Tensor, tick: Tensor) -> Tensor:
        offsets = action @ self.action_matrix
        if self.clock.period:  # one step early, since the motors lag
            offsets = offsets + (math.pi * self.clock.swing(tick + 1)).sin() @ self.lift_pose
        return self.default_pos + offsets
