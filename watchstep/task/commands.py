"""Velocity commands: vx, vy and a yaw rate that steers towards a heading."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from watchstep.config import STEP_DT, CommandConfig
from watchstep.frames import wrap_angle
from watchstep.robot.drive import moving
from watchstep.task.state import Buffers, Dice

PAUSE_S = 2.5


class Commands(Buffers):
    value: Tensor  # [N, 3], the command in force
    drawn: Tensor  # [N, 3]; its yaw rate is used when not steering
    heading: Tensor
    steers: Tensor
    steps_left: Tensor
    pause_at: Tensor  # the steps left when a pause begins; 0 for none

    def __init__(self, config: CommandConfig, robots: int, dice: Dice) -> None:
        super().__init__()
        self.config, self.dice = config, dice
        self.add(robots, dice.device, value=[3], drawn=[3], heading=[], steers=[], steps_left=[], pause_at=[])
        self.limits = torch.tensor([config.max_vx, config.max_vy, config.max_yaw_rate], device=dice.device)

    def draw(self, mask: Tensor, yaw: Tensor) -> None:
        """Give new commands to the robots in `mask` [N], which face `yaw` [N]."""
        config, count = self.config, len(mask)
        drawn = self.dice.uniform(count, 3) * self.limits
        kind, hurry, pace, heading, pause, when = self.dice.share(6, count)
        stand, on_spot = kind < config.stand, kind < config.stand + config.turn
        forward = kind >= 1 - config.forward
        drawn[:, 0] = torch.where(forward, (0.3 + 0.7 * pace) * config.max_vx, drawn[:, 0])
        drawn[:, 1] *= ~forward
        speed = drawn[:, :2].norm(dim=1).clamp(min=1e-6)
        faster = torch.where(hurry < config.hurry, (config.hurry_speed / speed).clamp(min=1), 1.0)
        drawn[:, :2] *= (faster * ~on_spot)[:, None]
        drawn[:, 2] *= ~stand
        drawn, heading = drawn.clamp(-self.limits, self.limits), torch.where(forward, yaw, 2 * math.pi * heading)
        steps = round(config.hold_s / STEP_DT)
        pause_at = steps * (0.35 + 0.55 * when) * (pause < config.pause)
        self.put(mask, drawn=drawn, heading=heading, steers=~on_spot, steps_left=steps, pause_at=pause_at)

    def hold(self, command: Tensor) -> None:
        """Replace every command with a fixed one [N, 3], until the robot is reset."""
        self.drawn.copy_(command)
        self.steers.zero_()
        self.steps_left.fill_(torch.inf)

    def refresh(self, yaw: Tensor) -> None:
        """Redraw the commands that have run out, and work out those in force for robots that face `yaw`."""
        self.draw(self.steps_left <= 0, yaw)
        limit = self.config.max_yaw_rate
        steering = (self.config.heading_gain * wrap_angle(self.heading - yaw)).clamp(-limit, limit)
        value = torch.cat([self.drawn[:, :2], torch.lerp(self.drawn[:, 2], steering, self.steers)[:, None]], dim=1)
        paused = (self.steps_left <= self.pause_at) & (self.steps_left > self.pause_at - PAUSE_S / STEP_DT)
        self.value = value * (moving(value) & ~paused)[:, None]
