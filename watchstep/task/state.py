"""What passes between a host and the task, and what the task derives from it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from watchstep.frames import gravity_direction, heading, rotate
from watchstep.robot import g1
from watchstep.robot.kinematics import Legs
from watchstep.terrain.atlas import Atlas

CONTACT_FORCE = 10.0
"""A foot that carries more than this, in newtons, is on the ground."""
SOLE_POINTS = [g1.SOLE, *((g1.SOLE[0] + x, y, g1.SOLE[2]) for x in (-0.075, 0.075) for y in (-0.025, 0.025))]


class RobotState(NamedTuple):
    """N robots, as every host reports them: each in its own tile's frame, joints in motor order."""

    base_pos_w: Tensor  # [N, 3]
    base_quat: Tensor  # [N, 4], wxyz
    lin_vel_w: Tensor  # [N, 3]
    ang_vel_b: Tensor  # [N, 3]
    joint_pos: Tensor  # [N, 29]
    joint_vel: Tensor  # [N, 29]
    foot_force_w: Tensor  # [N, 2, 3], from the ground on the left and the right foot
    body_contacts: Tensor  # [N], how many other contacts there are

    def where(self, mask: Tensor, other: RobotState) -> RobotState:
        """This state for the robots in `mask` [N], and `other` for the rest."""
        pairs = zip(self, other, strict=True)
        return RobotState(*(torch.where(mask.view(-1, *[1] * (a.ndim - 1)), a, b) for a, b in pairs))


class Snapshot:
    """A `RobotState` with what follows from it: frames, feet, and the ground under them."""

    def __init__(self, state: RobotState, legs: Legs, atlas: Atlas, tile: Tensor) -> None:
        self.state, self.atlas, self.tile = state, atlas, tile
        self.cos, self.sin = heading(state.base_quat)
        rotation = _rotation(state.base_quat)
        self.gravity_b = torch.stack(gravity_direction(state.base_quat), dim=1)
        self.lin_vel_b = (rotation * state.lin_vel_w[:, :, None]).sum(1)
        self.velocity_h = torch.stack(rotate(state.lin_vel_w[:, 0], state.lin_vel_w[:, 1], self.cos, -self.sin), dim=1)
        soles_b = legs(state.joint_pos)  # [N, 2, 5, 3]
        soles_w = torch.baddbmm(state.base_pos_w[:, None], soles_b.flatten(1, 2), rotation.mT)
        self.soles_w = soles_w.unflatten(1, (2, -1))
        self.feet_b, self.feet_w = soles_b[:, :, 0], self.soles_w[:, :, 0]
        self.sole_gap = self.soles_w[..., 2] - self.ground(self.soles_w[..., 0], self.soles_w[..., 1])
        self.contact = state.foot_force_w.square().sum(-1) > CONTACT_FORCE**2
        self.lower_foot = self.feet_w[..., 2].amin(1)
        self.pelvis_height = state.base_pos_w[:, 2] - self.lower_foot

    def ground(self, x_w: Tensor, y_w: Tensor) -> Tensor:
        """The ground's height at points [N, ...]. Past the tile's edge there is none, so it is far below."""
        return self.atlas.height(self.tile, x_w.flatten(1), y_w.flatten(1)).nan_to_num_(-100.0).view(x_w.shape)

    def map_heights(self, x_h: Tensor, y_h: Tensor, drift: Tensor | None = None) -> Tensor:
        """Ground height minus base height at points [N, P] of the heading frame, as a map `drift` [N, 3] off."""
        base = (self.state.base_pos_w if drift is None else self.state.base_pos_w + drift)[:, :, None]
        cos, sin = self.cos[:, None], self.sin[:, None]
        x_w = (cos * x_h).add_(base[:, 0]).addcmul_(sin, y_h, value=-1)
        y_w = (sin * x_h).add_(base[:, 1]).addcmul_(cos, y_h)
        return self.atlas.height(self.tile, x_w, y_w).sub_(base[:, 2])


def _rotation(quat: Tensor) -> Tensor:
    """Base-to-world matrices [N, 3, 3]: R = I + 2 (w K + K K), where K is the cross product with xyz."""
    w, x, y, z = quat.unbind(1)
    zero = torch.zeros_like(w)
    cross = torch.stack([zero, -z, y, z, zero, -x, -y, x, zero], dim=1).view(-1, 3, 3)
    return torch.baddbmm(w[:, None, None] * cross, cross, cross).mul_(2).add_(torch.eye(3, device=quat.device))


class Dice:
    """The task's own random stream, apart from torch's global one."""

    def __init__(self, seed: int, device: str) -> None:
        self.generator, self.device = torch.Generator(device).manual_seed(seed), device

    def uniform(self, *shape: int, low: float = -1.0, high: float = 1.0) -> Tensor:
        return torch.empty(shape, device=self.device).uniform_(low, high, generator=self.generator)

    def share(self, *shape: int) -> Tensor:
        return self.uniform(*shape, low=0.0)

    def cells(self, robots: int, cells: int) -> Tensor:
        """Like `share`, from few draws: any two rows are one row of independent values, shifted modulo 1."""
        return (self.share(robots, 1) + self.share(cells)).frac_()


class Buffers(nn.Module):
    """Per-robot tensors that a checkpoint holds."""

    def add(self, robots: int, device: str, **shapes: Sequence[int]) -> None:
        for name, shape in shapes.items():
            self.register_buffer(name, torch.zeros(robots, *shape, device=device))

    def put(self, mask: Tensor, **values: Tensor | float) -> None:
        """Set the named buffers of the robots in `mask` [N]. Indices would make a GPU wait for the host."""
        for name, value in values.items():
            buffer = getattr(self, name)
            buffer.copy_(torch.where(mask.view(-1, *[1] * (buffer.ndim - 1)), value, buffer))
