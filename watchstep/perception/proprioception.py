"""What the robot feels, scaled and, in the second half of the gait clock, mirrored."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from watchstep.robot.drive import Drive, moving
from watchstep.robot.kinematics import Legs
from watchstep.robot.mirror import Mirror, mirror_points


class Readings(NamedTuple):
    """Raw SI readings of N robots. Vectors are in the base frame."""

    lin_vel: Tensor
    ang_vel: Tensor
    gravity: Tensor  # its direction
    command: Tensor  # vx, vy, yaw rate
    joint_pos: Tensor  # [N, driven joints or more]
    joint_vel: Tensor


class Body(NamedTuple):
    """Proprioception as the networks get it."""

    state: Tensor  # [N, D], what the foothold model reads
    proprio: Tensor  # what the actor reads: `state` rescaled or, without a clock, with the last action
    feet_b: Tensor  # [N, 2, 3]
    phase: Tensor  # [N], of the clock after mirroring: in [0, 0.5)

    @property
    def command(self) -> Tensor:
        return self.state[:, 9:12]

    def lower_foot_height(self) -> Tensor:
        """The height [N] of the lower sole, relative to the base."""
        return -(self.feet_b * self._down()[:, None]).sum(-1).amax(1)

    def feet_h(self) -> Tensor:
        """The xy [N, 2, 2] of the feet in the heading frame."""
        return level(self.feet_b, self._down())

    def velocity_h(self) -> Tensor:
        """The base's velocity [N, 2] in the heading frame."""
        return level(self.state[:, None, :3], self._down())[:, 0]

    def _down(self) -> Tensor:
        return nn.functional.normalize(self.state[:, 6:9], dim=-1)


def level(vectors_b: Tensor, down: Tensor) -> Tensor:
    """The xy in the heading frame of vectors [N, P, 3]. Its y axis is level and square to the base's x axis."""
    gx, gy, gz = down[:, None].unbind(-1)
    x, y, z = vectors_b.unbind(-1)
    cos_pitch = (gy * gy + gz * gz + 1e-9).sqrt()
    return torch.stack([x * cos_pitch - gx * (y * gy + z * gz) / cos_pitch, (z * gy - y * gz) / cos_pitch], dim=-1)


class Proprioception(nn.Module):
    """Builds `Body` from readings.

    Without a gait clock the state is the paper's: velocities, gravity, command and joints, 70 values on 29 joints.
    With one, it also holds the last action, the feet's positions and the clock.
    """

    scale: Tensor
    shift: Tensor

    def __init__(self, drive: Drive) -> None:
        super().__init__()
        self.drive, self.legs, n = drive, Legs(), drive.actions
        self.size = 12 + 3 * n + (8 if drive.period else 0)
        self.state_size = self.size if drive.period else 12 + 2 * n
        vector, spin, command = ((range(3), signs) for signs in ([1, -1, 1], [-1, 1, -1], [1, -1, -1]))
        self.mirror_unclocked = Mirror(vector, spin, vector, command, *[drive.mirror.part] * 3)
        self.mirror_with_feet = Mirror(self.mirror_unclocked.part, mirror_points(2, [1, -1, 1]))
        # With a clock the actor gets each value centred on standing, and scaled to a spread of about one.
        scale = np.repeat([2, 3, 5, 2, 4, 5, 1, 8, 2], [3, 3, 3, 3, n, n, n, 6, 2])
        standing = np.concatenate(
            [[0] * 8, [-1], [0] * (3 + 3 * n), self.legs(drive.default_pos[None]).flatten(), [0.6, 0]]
        )
        self.register_buffer("scale", torch.tensor(scale, dtype=torch.float32), persistent=False)
        self.register_buffer("shift", torch.tensor(-standing * scale, dtype=torch.float32), persistent=False)

    def forward(self, readings: Readings, tick: Tensor, last_action: Tensor, feet_b: Tensor | None = None) -> Body:
        """`feet_b` saves the kinematics, for a caller who has done them."""
        drive, n = self.drive, self.drive.actions
        feet_b = self.legs(readings.joint_pos)[:, :, 0] if feet_b is None else feet_b
        on_the_move = moving(readings.command)[:, None]
        parts = [
            readings.lin_vel, 0.2 * readings.ang_vel, readings.gravity, readings.command * on_the_move,
            readings.joint_pos[:, :n] - drive.default_pos[:n], 0.05 * readings.joint_vel[:, :n],
            last_action, feet_b.flatten(1),
        ]  # fmt: skip
        values = torch.cat(parts, dim=1)
        if not drive.period:
            return Body(values[:, : self.state_size], values[:, :-6], feet_b, torch.zeros_like(tick))
        values = self.mirror_with_feet(values, drive.mirrored(tick))
        phase = tick % drive.half_period / drive.period
        angle = 2 * math.pi * phase[:, None]
        state = torch.cat([values, angle.sin(), angle.cos() * (on_the_move | (angle > 0))], dim=1)
        return Body(state, torch.addcmul(self.shift, state, self.scale), values[:, -6:].reshape(-1, 2, 3), phase)
