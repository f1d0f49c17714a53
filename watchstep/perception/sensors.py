"""The sensors: all that the exported file is given, and so all that the actor's and the FPM's terms may read."""

from __future__ import annotations

from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from watchstep.config import Config
from watchstep.perception.sampler import HeightSource
from watchstep.robot import RobotSpec, robot_of, symmetry
from watchstep.robot.kinematics import Legs


@dataclass
class Sensors:
    """What N robots know of themselves and their map, in SI units and in their true left and right."""

    config: Config
    base_lin_vel_b: Tensor  # [N, 3]
    base_ang_vel_b: Tensor  # [N, 3]
    gravity_b: Tensor  # [N, 3], its direction
    command: Tensor  # [N, 3]: vx, vy and yaw rate; all zero to stand
    joint_pos: Tensor  # [N, joints], absolute, in the order of `robot.joint_names`
    joint_vel: Tensor  # [N, joints]
    feet_pos_b: Tensor  # [N, 2, 3], the middle of each sole; the left first
    last_action: Tensor  # [N, driven joints]
    step_phase: Tensor  # [N], of the gait clock since this step began, in [0, 0.5)
    mirrored: Tensor  # [N], whether this is the right foot's step
    height_map: HeightSource  # to be read at the centres of the map's cells; `heights` takes any point

    @property
    def num_envs(self) -> int:
        return self.command.shape[0]

    @property
    def robot(self) -> RobotSpec:
        return robot_of(self.config.robot)

    def heights(self, x_h: Tensor, y_h: Tensor) -> Tensor:
        """Terrain height minus base height in the map cells nearest to points [N, P]. NaN is unknown."""
        resolution, cells = self.config.observation.resolution, self.config.observation.map_cells
        x, y = (
            (at / resolution).round().clamp(-(count // 2), count // 2) * resolution
            for at, count in zip((x_h, y_h), cells, strict=True)
        )
        return self.height_map(x, y)

    def lower_foot_height(self) -> Tensor:
        """The height [N] of the lower sole, relative to the base."""
        return -(self.feet_pos_b * self._down()[:, None]).sum(-1).amax(1)

    def level(self, vectors_b: Tensor) -> Tensor:
        """The xy [N, P, 2] in the heading frame of vectors [N, P, 3] in the base frame."""
        return level(vectors_b, self._down())

    def _down(self) -> Tensor:
        return nn.functional.normalize(self.gravity_b, dim=-1)


def level(vectors_b: Tensor, down: Tensor) -> Tensor:
    """The xy in the heading frame of vectors [N, P, 3]. Its y axis is level and square to the base's x axis."""
    gx, gy, gz = down[:, None].unbind(-1)
    x, y, z = vectors_b.unbind(-1)
    cos_pitch = (gy * gy + gz * gz + 1e-9).sqrt()
    return torch.stack([x * cos_pitch - gx * (y * gy + z * gz) / cos_pitch, (z * gy - y * gz) / cos_pitch], dim=-1)


def standing_sensors(config: Config, count: int = 1) -> Sensors:
    """The sensors of robots at rest in the default pose, on level terrain."""
    robot = robot_of(config.robot)
    pose = torch.tensor(robot.motors[config.robot.motors].default_pos).float().repeat(count, 1)
    feet = Legs(robot)(pose)[:, :, 0]
    return Sensors(
        config,
        base_lin_vel_b=torch.zeros(count, 3),
        base_ang_vel_b=torch.zeros(count, 3),
        gravity_b=torch.tensor([0, 0, -1.0]).repeat(count, 1),
        command=torch.zeros(count, 3),
        joint_pos=pose,
        joint_vel=torch.zeros_like(pose),
        feet_pos_b=feet,
        last_action=torch.zeros(count, robot.driven_joints(config.robot)),
        step_phase=torch.zeros(count),
        mirrored=torch.zeros(count, dtype=torch.bool),
        height_map=lambda x, y: torch.full_like(x, float(feet[0, 0, 2])),
    )


def random_sensors(config: Config, seed: int = 0, count: int = 64) -> tuple[Sensors, Sensors]:
    """Robots in random states on a wavy map with unknown cells, and their mirror images: to try a user's code on."""
    rest, generator = standing_sensors(config, count), torch.Generator().manual_seed(seed)
    mirrors = {
        "base_lin_vel_b": symmetry.XYZ,
        "base_ang_vel_b": symmetry.ANGULAR,
        "gravity_b": symmetry.XYZ,
        "command": symmetry.COMMAND,
        "joint_pos": symmetry.joints(rest.robot, rest.robot.joints),
        "joint_vel": symmetry.joints(rest.robot, rest.robot.joints),
        "feet_pos_b": symmetry.pairs(2, symmetry.XYZ),
        "last_action": symmetry.joints(rest.robot, rest.last_action.shape[1]),
    }
    phase, half, wave = torch.rand(3, count, generator=generator)

    def height_map(x: Tensor, y: Tensor) -> Tensor:
        ripple = (7 * x + 11 * y + 6 * wave[: len(x), None]).sin()
        return torch.where(ripple > 0.9, torch.nan, 0.2 * ripple - 0.75)

    sensors = replace(rest, step_phase=phase / 2, mirrored=half > 0.5, height_map=height_map)
    image = replace(sensors, mirrored=half <= 0.5, height_map=lambda x, y: height_map(x, -y))
    for name, permutation in mirrors.items():
        values = getattr(rest, name) + 0.3 * torch.randn(getattr(rest, name).shape, generator=generator)
        setattr(sensors, name, values)
        setattr(image, name, symmetry.Mirror(permutation)(values.flatten(1)).view(values.shape))
    return sensors, image
