"""The sensors as training gives them: with noise for every environment, and for some with a real mapper's faults."""

from __future__ import annotations

import torch
from torch import Tensor

from watchstep.config import Config
from watchstep.frames import rotate
from watchstep.perception.encoding import HOLE_DEPTH
from watchstep.perception.sensors import Sensors
from watchstep.robot import robot_of
from watchstep.robot.kinematics import Legs
from watchstep.task.buffers import RandomStream
from watchstep.task.events import Events
from watchstep.task.state import EnvState, TrueMap

SHIFT, CELL_NOISE = 0.015, 0.02
"""On top of `noise.map_drift` and `noise.heights`, in metres: with the defaults, 3 cm each."""
TILT, YAW, LATE_S, GROWTH = 0.03, 0.05, 0.06, 0.04
OUTLIERS, OUTLIER_SIZE, BLIND_SPOT = 0.01, 0.3, 0.9
CAMERA, NEAREST, WALL = 0.47, 0.35, 0.5
"""A head camera's height over the base, the nearest ground that it sees, and how far down a gap's far wall it may."""


class SensorNoise:
    """Draws one step's noise, once for all the terms that read it."""

    def __init__(self, config: Config, events: Events, rng: RandomStream) -> None:
        noise, self.events, self.rng = config.noise, events, rng
        robot = robot_of(config.robot)
        self.legs, self.sizes = Legs(robot).to(rng.device), [3, 3, 3, robot.joints, robot.joints]
        widths = torch.tensor([noise.lin_vel, noise.ang_vel, noise.gravity, noise.joint_pos, noise.joint_vel])
        self.widths = widths.repeat_interleave(torch.tensor(self.sizes)).to(rng.device)

    def __call__(self, env: EnvState) -> Sensors:
        true = torch.cat([env.base_lin_vel_b, env.base_ang_vel_b, env.gravity_b, env.joint_pos, env.joint_vel], dim=1)
        noisy = true.addcmul(self.rng.uniform(*true.shape), self.widths)
        lin_vel, ang_vel, gravity, joint_pos, joint_vel = noisy.split(self.sizes, dim=1)
        return Sensors(
            env.config,
            base_lin_vel_b=lin_vel,
            base_ang_vel_b=ang_vel,
            gravity_b=gravity,
            command=env.command,
            joint_pos=joint_pos,
            joint_vel=joint_vel,
            feet_pos_b=self.legs(joint_pos)[:, :, 0],
            last_action=env.last_action,
            step_phase=env.step_phase,
            mirrored=env.mirrored,
            height_map=NoisyMap(env, self.events, self.rng),
        )


class NoisyMap:
    """One step's map. Only the cells that are read get worked out, and a cell read twice has the same value.

    A cell's draw is its own plus its environment's, modulo 1: uniform and independent within a map, from few draws.
    """

    def __init__(self, env: EnvState, events: Events, rng: RandomStream) -> None:
        self.env, self.events = env, events
        self.true_map = TrueMap(env.tiles, env.tile, env.base_pos_w + events.map_drift, env.heading)
        rows, columns = env.config.observation.map_cells
        self.by_env, self.by_cell = rng.unit(env.num_envs, 1), rng.unit(rows * columns)

    def __call__(self, x_h: Tensor, y_h: Tensor) -> Tensor:
        noise, settings, cells = self.env.config.noise, self.env.config.observation, len(self.by_cell)
        cell = y_h.add(x_h, alpha=settings.map_cells[1]).div_(settings.resolution).add_(cells / 2)
        cell = cell.nan_to_num_().int().flatten()
        draw = self.by_cell.index_select(0, cell).view(x_h.shape).add_(self.by_env).frac_()
        heights = self.true_map(x_h, y_h)
        if noise.faulty_every:
            rows = slice(None, None, noise.faulty_every)
            heights[rows] = self._faulty(rows, x_h[rows], y_h[rows], (64 * draw[rows]).frac_().mul_(2).sub_(1))
        heights.add_(draw, alpha=2 * noise.heights).sub_(noise.heights)
        if noise.unknown_cells:
            known = draw.ge_(self.events.unknown_share[:, None])
            heights.mul_(known).div_(known)  # 0 / 0 is NaN, and far quicker than a mask
        return heights

    def _faulty(self, rows: slice, x_h: Tensor, y_h: Tensor, draw: Tensor) -> Tensor:
        """The map of the environments in `rows`: shifted, late, turned, tilted, with grown edges and outliers."""
        env, sizes = self.env, self.events.map_faults[rows, :, None]
        roll, pitch, yaw, late, grow_x, grow_y, noisy, spot_x, spot_y, spot, shadows = sizes[:, 3:].unbind(1)
        base = self.true_map.base_pos_w[rows, :, None] + SHIFT * sizes[:, :3]
        base = base - LATE_S * late.clamp(min=0)[:, None] * env.base_lin_vel_w[rows, :, None]
        x, y = rotate(x_h, y_h, *rotate(env.heading[0][rows, None], env.heading[1][rows, None], 1, YAW * yaw))
        x, y = x + base[:, 0], y + base[:, 1]
        here, beside = (env.tiles.height(env.tile[rows], x + k * grow_x, y + k * grow_y) for k in (0, GROWTH))
        highest = torch.maximum(here, beside)
        if env.config.noise.camera:
            highest = self._from_camera(rows, highest, x, y, x_h, draw, shadows)
        heights = highest - base[:, 2]
        heights.addcmul_(TILT * roll, y_h).addcmul_(TILT * pitch, x_h).addcmul_(CELL_NOISE * noisy.abs(), draw)
        heights.addcmul_(draw, draw.abs().gt_(1 - OUTLIERS * noisy), value=OUTLIER_SIZE)
        # A mapper has not seen the terrain where the robot starts, and may see nothing down a hole.
        known = x.sub_(spot_x / 2).square_().add_(y.sub_(spot_y / 2).square_()).ge_(BLIND_SPOT**2 * spot * spot.abs())
        known *= heights.clone().ge_(torch.where(shadows > 0, -0.8 * env.robot.stature - HOLE_DEPTH, -torch.inf))
        return heights.mul_(known).div_(known)

    def _from_camera(
        self, rows: slice, true: Tensor, x_w: Tensor, y_w: Tensor, x_h: Tensor, draw: Tensor, walls: Tensor
    ) -> Tensor:
        """The `true` heights as a head camera leaves them, having come from behind; NaN where it has seen nothing."""
        env = self.env
        cos, sin = env.heading[0][rows, None], env.heading[1][rows, None]
        above = env.base_pos_w[rows, 2:] + CAMERA * env.robot.size

        def ahead(distance: Tensor | float) -> Tensor:
            return env.tiles.height(env.tile[rows], x_w + distance * cos, y_w + distance * sin)

        # A ray passes over the terrain at these shares of its length from the end.
        reach, fall = x_h.clamp(min=NEAREST), above - true
        hidden = (ahead(-0.12 * reach) - true > 0.12 * fall) | (ahead(-0.3 * reach) - true > 0.3 * fall)
        hidden |= true < env.hole_rim[rows, None] - 0.2
        # Unless it walks forwards it has not seen the ground around it. That is left out only where it is harmless.
        level = (true - env.feet_pos_w[rows, :, 2].amin(1, keepdim=True)).abs() < 0.05
        aimless = (env.command[rows, :1] < 0.15) & env.hole_rim[rows, None].isinf() & (walls < 0.5)
        hidden |= level & aimless & (x_h < NEAREST)
        beyond = ahead(0.04)
        on_wall = hidden & (beyond > true + 0.1) & (draw < walls - 0.6)  # in up to 70% of the cells of most episodes
        return torch.where(on_wall, beyond - WALL * (draw * 8).frac().square(), torch.where(hidden, torch.nan, true))
