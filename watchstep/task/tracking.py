"""Tracking: the velocity that the rewards ask for, the filtered error from it, and each episode's distances."""

from __future__ import annotations

import torch
from torch import Tensor

from watchstep.config import STEP_DT
from watchstep.task.buffers import Buffers
from watchstep.task.curriculum import Episodes
from watchstep.task.state import EnvState

SPAN = (-0.2, 0.4)
"""The slope along the command is taken between these distances from the base."""
SMOOTHING = (0.1, 0.1, 0.04)
"""The share of each step's error in vx, vy and yaw rate that enters the filter."""


class Tracking(Buffers):
    """How each robot follows its command. The buffers are changed in place, and are zero after a reset."""

    target: Tensor  # [N, 2]
    error: Tensor  # [N, 3]
    steepness: Tensor  # the slope along the command, low-pass filtered
    reach: Tensor  # these three are as in `Episodes`
    covered: Tensor
    commanded: Tensor

    def __init__(self, num_envs: int, device: str) -> None:
        super().__init__()
        self.add(num_envs, device, error=[3], steepness=[], reach=[], covered=[], commanded=[])
        self.add(num_envs, device, False, target=[2])
        self.span, self.smoothing = self.error.new_tensor(SPAN), self.error.new_tensor(SMOOTHING)

    def update(self, env: EnvState) -> None:
        """Take in one control step."""
        speed = env.command[:, :2].norm(dim=1, keepdim=True)
        direction = env.command[:, :2] / speed.clamp(min=1e-6)
        if env.config.rewards.steep_speed:
            speed = torch.minimum(speed, self._speed_limit(env, direction))
        self.target.copy_(direction * speed)
        yaw_rate = -(env.base_ang_vel_b * env.gravity_b).sum(1, keepdim=True)
        self.error.lerp_(
            torch.cat([env.base_lin_vel_h - self.target, yaw_rate - env.command[:, 2:]], 1), self.smoothing
        )
        self.commanded.add_(speed[:, 0], alpha=STEP_DT)
        self.covered.add_((env.base_lin_vel_h * direction).sum(1), alpha=STEP_DT)
        self.reach.clamp_(min=env.base_pos_w[:, :2].norm(dim=1))

    def _speed_limit(self, env: EnvState, direction: Tensor) -> Tensor:
        """The most speed [N, 1] that the rewards ask for. Hurrying on stairs pays for a moment, and ends in a fall."""
        along = env.height_map(direction[:, :1] * self.span, direction[:, 1:] * self.span) + env.base_pos_w[:, 2:]
        heights = along.nan_to_num().maximum(env.hole_rim[:, None])  # a hole is not a slope
        self.steepness.lerp_((heights[:, 1] - heights[:, 0]).abs() / (SPAN[1] - SPAN[0]), 0.1)
        on_stairs = env.config.rewards.steep_speed * (0.75 + 0.25 * direction[:, :1])
        return on_stairs * ((self.steepness[:, None] - 0.1) / 0.5).clamp(1e-3, 1).rsqrt()

    def episodes(self, env: EnvState, max_steps: int, counts: Tensor) -> Episodes:
        """How the episodes have gone. Nothing was commanded in one that does not count."""
        unwalked = (max_steps - env.episode_steps) * STEP_DT * env.command[:, :2].norm(dim=1)
        return Episodes(self.reach, self.covered, (self.commanded + env.terminated * unwalked) * counts, env.terminated)
