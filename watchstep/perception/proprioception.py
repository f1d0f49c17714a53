"""What the robot feels, scaled and, in the second half of the gait clock, mirrored."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from watchstep.config import STEP_DT, Config
from watchstep.robot import g1
from watchstep.robot.kinematics import Legs

STANDING = 0.1
"""A command whose norm is below this means: stand still."""
SWING = (0.1, 0.9)
"""The part of each half of the gait clock in which that half's foot is meant to be in the air."""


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
        return self._level(self.feet_b)

    def velocity_h(self) -> Tensor:
        """The base's velocity [N, 2] in the heading frame."""
        return self._level(self.state[:, None, :3])[:, 0]

    def _down(self) -> Tensor:
        return nn.functional.normalize(self.state[:, 6:9], dim=-1)

    def _level(self, vectors_b: Tensor) -> Tensor:
        """Undo roll and pitch. The heading frame's y axis is level and square to the base's x axis."""
        gx, gy, gz = self._down()[:, None].unbind(-1)
        x, y, z = vectors_b.unbind(-1)
        cos_pitch = (gy * gy + gz * gz + 1e-9).sqrt()
        return torch.stack([x * cos_pitch - gx * (y * gy + z * gz) / cos_pitch, (z * gy - y * gz) / cos_pitch], dim=-1)


class Mirror(nn.Module):
    """Exchanges left and right in the last axis of a tensor: a permutation with changes of sign."""

    order: Tensor
    sign: Tensor

    def __init__(self, *parts: tuple[object, object]) -> None:
        """Join the (order, sign) of consecutive parts of a vector."""
        super().__init__()
        orders, signs = [np.asarray(order) for order, _ in parts], [np.asarray(sign) for _, sign in parts]
        starts = np.cumsum([0] + [len(order) for order in orders])
        order = np.concatenate([order + start for order, start in zip(orders, starts, strict=False)])
        sign = np.concatenate([np.broadcast_to(sign, len(order)) for order, sign in zip(orders, signs, strict=True)])
        self.register_buffer("order", torch.tensor(order, dtype=torch.long), persistent=False)
        self.register_buffer("sign", torch.tensor(sign, dtype=torch.float32), persistent=False)

    def forward(self, values: Tensor, where: Tensor | None = None) -> Tensor:
        """Mirror every row, or those for which `where` [N] is true."""
        mirrored = values.gather(1, self.order.expand(values.shape[0], -1)) * self.sign.to(values.dtype)
        return mirrored if where is None else torch.lerp(values, mirrored, where[:, None].float())

    @property
    def part(self) -> tuple[Tensor, Tensor]:
        return self.order.cpu(), self.sign.cpu()


def mirror_points(points: int, signs: list[int]) -> tuple[np.ndarray, np.ndarray]:
    """The `Mirror` part for the coordinates of `points` points that come in left and right pairs."""
    partners = np.minimum(np.arange(points) ^ 1, points - 1)
    return (partners[:, None] * len(signs) + np.arange(len(signs))).ravel(), np.tile(signs, points)


class Proprioception(nn.Module):
    """Builds `Body` from readings, runs the gait clock, and turns actions into joint targets.

    Without a clock the state is the paper's: velocities, gravity, command and joints, 70 values on 29 joints.
    With one, it also holds the last action, the feet's positions and the clock. The clock counts control steps,
    and waits at the start of either half while the command is to stand.
    """

    default_pos: Tensor
    action_scale: Tensor
    limits: Tensor
    scale: Tensor
    shift: Tensor
    lift_pose: Tensor

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.actions = n = g1.driven_joints(config.robot)
        self.period = round(config.observation.gait_period / STEP_DT)
        self.legs = Legs()
        motors = g1.MOTORS[config.robot.motors]
        constants = {"default_pos": motors.default_pos, "action_scale": motors.action_scale[:n], "limits": g1.JOINT_LIMITS.T}
        # With a clock the actor gets each value centred on standing, and scaled to a spread of about one.
        feet = self.legs(torch.tensor(motors.default_pos[None], dtype=torch.float32)).flatten()
        scale = np.repeat([2, 3, 5, 2, 4, 5, 1, 8, 2], [3, 3, 3, 3, n, n, n, 6, 2])
        standing = np.concatenate([[0] * 8, [-1], [0] * (3 + 3 * n), feet, [0.6, 0]])
        constants |= {"scale": scale, "shift": -standing * scale}
        self.lift = config.robot.step_lift
        constants["lift_pose"] = np.pad(np.kron(np.eye(2), [-0.5, 0, 0, 1, -0.5, 0]), [(0, 0), (0, g1.JOINTS - 12)]) * self.lift
        for name, value in constants.items():
            self.register_buffer(name, torch.tensor(value, dtype=torch.float32), persistent=False)
        joints, xyz = (g1.MIRROR_ORDER[:n], g1.MIRROR_SIGN[:n]), range(3)
        vector, spin, command = (xyz, [1, -1, 1]), (xyz, [-1, 1, -1]), (xyz, [1, -1, -1])
        self.mirror_action = Mirror(joints)
        self._mirror_all = Mirror(vector, spin, vector, command, joints, joints, joints, mirror_points(2, [1, -1, 1]))
        self.mirror_unclocked = Mirror(vector, spin, vector, command, joints, joints, joints)
        self.size = 12 + 3 * n + (8 if self.period else 0)
        self.state_size = self.size if self.period else 12 + 2 * n

    def forward(self, readings: Readings, tick: Tensor, last_action: Tensor, feet_b: Tensor | None = None) -> Body:
        """`feet_b` saves the kinematics, for a caller who has done them."""
        n = self.actions
        feet_b = self.legs(readings.joint_pos)[:, :, 0] if feet_b is None else feet_b
        moving = self.moving(readings.command)[:, None]
        parts = [
            readings.lin_vel, 0.2 * readings.ang_vel, readings.gravity, readings.command * moving,
            readings.joint_pos[:, :n] - self.default_pos[:n], 0.05 * readings.joint_vel[:, :n],
            last_action, feet_b.flatten(1),
        ]  # fmt: skip
        values = torch.cat(parts, dim=1)
        if not self.period:
            return Body(values[:, : self.state_size], values[:, :-6], feet_b, torch.zeros_like(tick))
        values = self._mirror_all(values, self.mirrored(tick))
        phase = tick % (self.period // 2) / self.period
        angle = 2 * math.pi * phase[:, None]
        running = moving | (angle > 0)
        feet_b = values[:, -6:].reshape(-1, 2, 3)
        state = torch.cat([values, angle.sin(), angle.cos() * running], dim=1)
        return Body(state, torch.addcmul(self.shift, state, self.scale), feet_b, phase)

    def moving(self, command: Tensor) -> Tensor:
        return command.square().sum(-1) >= STANDING**2

    def mirrored(self, tick: Tensor) -> Tensor:
        return tick >= max(self.period // 2, 1)

    def advance(self, tick: Tensor, command: Tensor) -> Tensor:
        """The clock one control step later."""
        if not self.period:
            return tick
        return (tick + (self.moving(command) | (tick % (self.period // 2) > 0))) % self.period

    def unmirror(self, action: Tensor, tick: Tensor) -> Tensor:
        """Turn the actor's output into the action of the real left and right joints."""
        action = action.clamp(-20, 20)
        return self.mirror_action(action, self.mirrored(tick)) if self.period else action

    def swing(self, tick: Tensor) -> Tensor:
        """How far [N, 2] each foot is through its swing by the clock, in (0, 1); 0 when it should be down."""
        halves = 2 * tick / max(self.period, 1)
        through = (torch.stack([halves, halves - 1], dim=1) - SWING[0]) / (SWING[1] - SWING[0])
        return through * ((through > 1e-3) & (through < 1 - 1e-3))

    def joint_targets(self, action: Tensor, tick: Tensor) -> Tensor:
        """Absolute targets [N, 29] within the joints' limits, for the step that ends at `tick`."""
        offsets = nn.functional.pad(action * self.action_scale, (0, g1.JOINTS - self.actions))
        if self.lift:
            offsets = offsets + (math.pi * self.swing(tick + 1)).sin() @ self.lift_pose
        return torch.minimum(torch.maximum(self.default_pos + offsets, self.limits[0]), self.limits[1])
