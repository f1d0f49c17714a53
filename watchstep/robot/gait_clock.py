"""The gait clock, which says which foot should swing."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from watchstep.config import STEP_DT, Config
from watchstep.robot import RobotSpec, robot_of

STANDING = 0.1
"""A command whose norm is below this means: stand still."""
SWING = (0.1, 0.9)
"""The part of each half of the gait clock in which that half's foot is meant to be in the air."""


def moving(command: Tensor) -> Tensor:
    """Whether each command [..., 3] is to move, and not to stand."""
    return command.square().sum(-1) >= STANDING**2


def scaled_period(period: float, robot: RobotSpec) -> float:
    """The G1's `period` for another robot, in whole steps. A longer leg swings more slowly, as a pendulum does."""
    return period if robot.size == 1 else 2 * STEP_DT * math.ceil(period * robot.size**0.5 / (2 * STEP_DT) - 0.5)


def gait_period(config: Config) -> float:
    """The seconds of a run's two steps."""
    return scaled_period(config.observation.gait_period, robot_of(config.robot))


class GaitClock:
    """A cycle of two steps, of which the left foot takes the first. It waits between steps while told to stand.

    Its state is `tick` [N], in control steps at the usual pace, and stays 0 in a run without a clock.
    """

    def __init__(self, config: Config) -> None:
        self.period = round(gait_period(config) / STEP_DT)
        self.half_period = max(self.period // 2, 1)
        self.pace, self.catch_speed = config.robot.pace, config.robot.catch_speed

    def mirrored(self, tick: Tensor) -> Tensor:
        """Whether [N] the clock is in its second half, which the actor and the critic see in the mirror."""
        return tick >= self.half_period

    def step_phase(self, tick: Tensor) -> Tensor:
        """The share [N] of a cycle since the present step began, in [0, 0.5)."""
        return tick % self.half_period / max(self.period, 1)

    def advance(self, tick: Tensor, command: Tensor, pace_action: Tensor, lin_vel_b: Tensor) -> Tensor:
        """The clock one control step later."""
        if not self.period:
            return tick
        later, stepping = tick + (self.pace * pace_action).exp(), moving(command)
        if self.catch_speed:  # sideways it may be twice as fast, since it sways as it steps
            stepping = stepping | (lin_vel_b[:, 0].square() + lin_vel_b[:, 1].square() / 4 > self.catch_speed**2)
        next_half = (tick / self.half_period).ceil() * self.half_period
        return torch.where(stepping, later, torch.minimum(later, next_half)) % self.period

    def swing(self, tick: Tensor) -> Tensor:
        """How far [N, 2] each foot is through its swing by the clock, in (0, 1); 0 when it should be down."""
        halves = tick / self.half_period
        through = (torch.stack([halves, halves - 1], dim=1) - SWING[0]) / (SWING[1] - SWING[0])
        return through * ((through > 1e-3) & (through < 1 - 1e-3))
