"""The simulator's truth: what a simulator reports, and the `env` that terms read."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from watchstep.frames import gravity_direction, heading, rotate
from watchstep.perception.sensors import Sensors
from watchstep.robot import RobotSpec
from watchstep.robot.gait_clock import moving
from watchstep.robot.kinematics import Legs
from watchstep.terrain.tile_set import BOTTOMLESS, TileSet

CONTACT_FORCE = 10.0
"""A foot that carries more than this, in newtons on a robot of the G1's weight, is on the ground."""


class RobotState(NamedTuple):
    """N robots, as every simulator reports them: each in its own tile's frame, joints in the `RobotSpec`'s order."""

    base_pos_w: Tensor  # [N, 3]
    base_quat: Tensor  # [N, 4], wxyz
    lin_vel_w: Tensor  # [N, 3]
    ang_vel_b: Tensor  # [N, 3]
    joint_pos: Tensor  # [N, joints]
    joint_vel: Tensor  # [N, joints]
    foot_force_w: Tensor  # [N, 2, 3], from the terrain on the left and the right foot
    body_contacts: Tensor  # [N], how many of the other links touch anything

    def where(self, mask: Tensor, other: RobotState) -> RobotState:
        """This state for the environments in `mask` [N], and `other` for the rest."""
        pairs = zip(self, other, strict=True)
        return RobotState(*(torch.where(mask.view(-1, *[1] * (a.ndim - 1)), a, b) for a, b in pairs))


@dataclass
class EnvState(Sensors):
    """The `env` of rewards, terminations and the critic's terms: the sensors without noise, and all that follows."""

    base_pos_w: Tensor  # [N, 3]; the origin is the middle of the environment's tile
    base_quat: Tensor  # [N, 4], wxyz
    base_lin_vel_w: Tensor  # [N, 3]
    base_lin_vel_h: Tensor  # [N, 2]
    heading: tuple[Tensor, Tensor]  # the cosine and the sine [N] of the yaw
    base_height: Tensor  # [N], over the lower sole
    default_joint_pos: Tensor  # [joints]
    joint_targets: Tensor  # [N, joints]
    target_excess: Tensor  # [N, joints], what the joints' limits cut off them
    joint_acc: Tensor  # [N, joints], over the last control step
    previous_action: Tensor  # [N, driven joints], the one before `last_action`
    action_acc: Tensor  # [N, driven joints], the second difference of the last three actions
    pace_action: Tensor  # [N], which sets the gait clock's pace
    swing_phase: Tensor  # [N, 2], how far each foot should be through its swing; 0 when it should be down
    feet_pos_w: Tensor  # [N, 2, 3]
    feet_vel_w: Tensor  # [N, 2, 3], over the last control step
    soles_pos_w: Tensor  # [N, 2, 5, 3]: each sole's middle, and four points towards its corners
    sole_clearance: Tensor  # [N, 2, 5], their heights over the terrain
    foot_force_w: Tensor  # [N, 2, 3], from the terrain
    foot_contact: Tensor  # [N, 2], whether that is over 10 N
    body_contacts: Tensor  # [N], how many of the other links touch anything
    target_velocity_h: Tensor  # [N, 2], what the rewards ask for: the command, or less on stairs
    tracking_error: Tensor  # [N, 3], vx, vy and yaw rate less their targets, low-pass filtered
    episode_steps: Tensor  # [N], control steps since the reset
    terminated: Tensor  # [N], whether this step ended in a fall; False until the termination terms have run
    annealing: Tensor  # [], how far training has annealed, from 0 to 1
    tile: Tensor  # [N], each environment's index in `tiles`
    tiles: TileSet

    @property
    def moving(self) -> Tensor:
        """Whether [N] the command is to move."""
        return moving(self.command)

    @property
    def hole_rim(self) -> Tensor:
        """The height [N] of the lowest terrain that is meant for walking on; -inf on a tile without holes."""
        return self.tiles.rim[self.tile]

    def terrain_height(self, x_w: Tensor, y_w: Tensor) -> Tensor:
        """The terrain's height at any points [N, ...]. Past the tile's edge there is none, so it is far below."""
        return terrain_height(self.tiles, self.tile, x_w, y_w)


def terrain_height(tiles: TileSet, tile: Tensor, x_w: Tensor, y_w: Tensor) -> Tensor:
    heights = tiles.height(tile, x_w.reshape(len(tile), -1), y_w.reshape(len(tile), -1))
    return heights.nan_to_num_(BOTTOMLESS).view(x_w.shape)


@dataclass
class TrueMap:
    """The terrain's height minus the base's, at points [N, P] of the heading frame. NaN is past the tile's edge."""

    tiles: TileSet
    tile: Tensor
    base_pos_w: Tensor
    heading: tuple[Tensor, Tensor]

    def __call__(self, x_h: Tensor, y_h: Tensor) -> Tensor:
        base, cos, sin = self.base_pos_w[:, :, None], self.heading[0][:, None], self.heading[1][:, None]
        x_w = torch.addcmul(base[:, 0], cos, x_h).addcmul_(sin, y_h, value=-1)
        y_w = torch.addcmul(base[:, 1], sin, x_h).addcmul_(cos, y_h)
        return self.tiles.height(self.tile, x_w, y_w).sub_(base[:, 2])


def sole_points(robot: RobotSpec) -> Legs:
    """The kinematics of each sole's middle, and of four points towards its corners."""
    along, across = robot.sole_reach
    return Legs(robot, [(0, 0, 0), *((x, y, 0) for x in (-along, along) for y in (-across, across))])


def geometry(state: RobotState, robot: RobotSpec, legs: Legs, tiles: TileSet, tile: Tensor) -> dict[str, Any]:
    """The fields of `EnvState` that follow from the simulator's state alone."""
    cos, sin = heading(state.base_quat)
    rotation, soles_b = _rotation(state.base_quat), legs(state.joint_pos)  # [N, 3, 3] and [N, 2, 5, 3]
    soles_w = torch.baddbmm(state.base_pos_w[:, None], soles_b.flatten(1, 2), rotation.mT).unflatten(1, (2, -1))
    return {
        "base_pos_w": state.base_pos_w,
        "base_quat": state.base_quat,
        "base_lin_vel_w": state.lin_vel_w,
        "base_lin_vel_b": (rotation * state.lin_vel_w[:, :, None]).sum(1),
        "base_lin_vel_h": torch.stack(rotate(state.lin_vel_w[:, 0], state.lin_vel_w[:, 1], cos, -sin), dim=1),
        "base_ang_vel_b": state.ang_vel_b,
        "gravity_b": torch.stack(gravity_direction(state.base_quat), dim=1),
        "heading": (cos, sin),
        "base_height": state.base_pos_w[:, 2] - soles_w[:, :, 0, 2].amin(1),
        "joint_pos": state.joint_pos,
        "joint_vel": state.joint_vel,
        "feet_pos_b": soles_b[:, :, 0],
        "feet_pos_w": soles_w[:, :, 0],
        "soles_pos_w": soles_w,
        "sole_clearance": soles_w[..., 2] - terrain_height(tiles, tile, soles_w[..., 0], soles_w[..., 1]),
        "foot_force_w": state.foot_force_w,
        "foot_contact": state.foot_force_w.square().sum(-1) > (CONTACT_FORCE * robot.weight) ** 2,
        "body_contacts": state.body_contacts,
        "height_map": TrueMap(tiles, tile, state.base_pos_w, (cos, sin)),
        "tile": tile,
        "tiles": tiles,
    }


def _rotation(quat: Tensor) -> Tensor:
    """Base-to-world matrices [N, 3, 3]: R = I + 2 (w K + K K), where K is the cross product with xyz."""
    w, x, y, z = quat.unbind(1)
    zero = torch.zeros_like(w)
    cross = torch.stack([zero, -z, y, z, zero, -x, -y, x, zero], dim=1).view(-1, 3, 3)
    return 2 * torch.baddbmm(w[:, None, None] * cross, cross, cross) + torch.eye(3, device=quat.device)
