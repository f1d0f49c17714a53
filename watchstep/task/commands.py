"""Velocity commands: vx, vy and a yaw rate that steers towards a heading.

A draw starts out uniform within the limits, and each of the `TERMS` then changes a share of it.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from watchstep.config import STEP_DT, CommandConfig
from watchstep.frames import wrap_angle
from watchstep.robot.gait_clock import moving
from watchstep.task.buffers import Buffers, RandomStream

PAUSE_S, LANE_GAIN = 2.5, 1.0


@dataclass
class Draw:
    """N new commands, while they are being drawn."""

    kind: Tensor  # [N], uniform in [0, 1): shared out among the kinds that exclude each other
    yaw: Tensor  # [N], which each robot has now
    velocity: Tensor  # [N, 3]
    heading: Tensor  # [N], to steer towards
    steers: Tensor  # [N], whether it does; if not, the yaw rate is that of `velocity`
    pause_at: Tensor  # [N], the share of the command's time that is left when a pause begins; 0 for none


def straight_ahead(draw: Draw, config: CommandConfig, rng: RandomStream) -> None:
    """Forwards, at 30% of the top speed or more, holding the present heading."""
    chosen = draw.kind >= 1 - config.forward
    speed = rng.uniform(len(chosen), low=0.3) * config.max_vx
    draw.velocity[:, 0] = torch.where(chosen, speed, draw.velocity[:, 0])
    draw.velocity[:, 1] *= ~chosen
    draw.heading = torch.where(chosen, draw.yaw, draw.heading)


def hurry(draw: Draw, config: CommandConfig, rng: RandomStream) -> None:
    """Slow commands, sped up to `hurry_speed`."""
    factor = (config.hurry_speed / draw.velocity[:, :2].norm(dim=1).clamp(min=1e-6)).clamp(min=1)
    draw.velocity[:, :2] *= torch.where(rng.unit(len(factor)) < config.hurry, factor, 1.0)[:, None]


def on_the_spot(draw: Draw, config: CommandConfig, rng: RandomStream) -> None:
    """Standing still, or turning without travel."""
    draw.steers = draw.kind >= config.stand + config.turn
    draw.velocity[:, :2] *= draw.steers[:, None]
    draw.velocity[:, 2] *= draw.kind >= config.stand


def pause(draw: Draw, config: CommandConfig, rng: RandomStream) -> None:
    """A short stand, somewhere in the middle."""
    count = len(draw.kind)
    draw.pause_at = rng.uniform(count, low=0.35, high=0.9) * (rng.unit(count) < config.pause)


TERMS = (straight_ahead, hurry, on_the_spot, pause)


class Commands(Buffers):
    """The command of each environment, redrawn every `hold_s`."""

    value: Tensor  # [N, 3], the command in force
    drawn: Tensor  # [N, 3]; its yaw rate is used when not steering
    heading: Tensor
    steers: Tensor
    steps_left: Tensor
    pause_at: Tensor  # the steps left when a pause begins; 0 for none

    def __init__(self, config: CommandConfig, num_envs: int, rng: RandomStream) -> None:
        super().__init__()
        self.config, self.rng = config, rng
        self.add(num_envs, rng.device, value=[3], drawn=[3], heading=[], steers=[], steps_left=[], pause_at=[])
        self.limits = torch.tensor([config.max_vx, config.max_vy, config.max_yaw_rate], device=rng.device)

    def resample(self, mask: Tensor, yaw: Tensor) -> None:
        """Give new commands to the environments in `mask` [N], whose robots face `yaw` [N]."""
        (kind, turns), steps = self.rng.unit(2, len(mask)), round(self.config.hold_s / STEP_DT)
        velocity = self.rng.uniform(len(mask), 3) * self.limits
        draw = Draw(kind, yaw, velocity, 2 * math.pi * turns, torch.ones_like(mask), torch.zeros_like(kind))
        for term in TERMS:
            term(draw, self.config, self.rng)
        drawn, pause_at = draw.velocity.clamp(-self.limits, self.limits), steps * draw.pause_at
        self.put(mask, drawn=drawn, heading=draw.heading, steers=draw.steers, steps_left=steps, pause_at=pause_at)

    def hold(self, command: Tensor) -> None:
        """Replace every command with a fixed one [N, 3], until the environment is reset."""
        self.drawn.copy_(command)
        self.steers.zero_()
        self.steps_left.fill_(torch.inf)

    def refresh(self, yaw: Tensor, lane: tuple[Tensor, Tensor] | None = None) -> None:
        """Redraw the commands that have run out, and work out those in force for robots that face `yaw`.

        `lane` says which robots [N] are on one, and their y. They go forwards, steered as an operator would.
        """
        self.resample(self.steps_left <= 0, yaw)
        limit = self.config.max_yaw_rate
        steering = (self.config.heading_gain * wrap_angle(self.heading - yaw)).clamp(-limit, limit)
        value = torch.cat([self.drawn[:, :2], torch.lerp(self.drawn[:, 2], steering, self.steers)[:, None]], dim=1)
        if lane is not None:
            on_lane, aside = lane[0] & (self.steers > 0), lane[1]
            speed = self.config.max_vx * 0.4 + 0.6 * value[:, 0].abs()
            steering = (LANE_GAIN * wrap_angle((-aside).clamp(-0.5, 0.5) - yaw)).clamp(-limit, limit)
            value = torch.where(on_lane[:, None], torch.stack([speed, 0 * speed, steering], dim=1), value)
        paused = (self.steps_left <= self.pause_at) & (self.steps_left > self.pause_at - PAUSE_S / STEP_DT)
        self.value = value * (moving(value) & ~paused)[:, None]
