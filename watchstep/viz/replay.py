"""A walk as shapes in the world, which the 3D view, the moving picture and the still one all draw."""

from __future__ import annotations

from dataclasses import dataclass

import mujoco
import numpy as np
import torch

from watchstep.config import RobotConfig
from watchstep.deploy import ElevationMap
from watchstep.frames import heading, rotate
from watchstep.perception.sampler import PatchSampler
from watchstep.robot.mjcf import g1_spec, part_of
from watchstep.sim.mujoco.playback import Walk
from watchstep.terrain.tile import RASTER, Tile

HOLE_SHOWN = 0.35
"""Holes are drawn this deep, whatever their depth."""


@dataclass(frozen=True)
class Replay:
    """T frames of a robot of C capsules, and of its K patches of P points."""

    time: np.ndarray  # [T]
    base: np.ndarray  # [T, 3]
    ends: np.ndarray  # [T, C, 2, 3]
    radii: np.ndarray  # [C]
    dark: np.ndarray  # [C]
    points: np.ndarray  # [T, K, P, 3]. Over a hole, they hang level with its rim
    over_hole: np.ndarray  # [T, K, P]
    footholds: np.ndarray  # [T, K, 3]
    ground: ElevationMap
    rim: float

    @classmethod
    def of(cls, walk: Walk, tile: Tile, sampler: PatchSampler | None = None, every: int = 1) -> Replay:
        """`sampler` is that of the policy that walked: `run.policy.observer.sampler`. By default, 7 x 7 patches."""
        qpos, model = walk.qpos[::every], g1_spec(RobotConfig(body="full")).compile()
        data, ends = mujoco.MjData(model), []
        for data.qpos[:] in qpos:
            mujoco.mj_kinematics(model, data)
            half = data.geom_xmat[:, [2, 5, 8]] * model.geom_size[:, 1:2]
            ends.append(np.stack([data.geom_xpos - half, data.geom_xpos + half], axis=1))
        dark = [part_of(model.body(body).name) in ("ankle_roll", "pelvis", "wrist_yaw") for body in model.geom_bodyid]

        heights = np.maximum(tile.raster(), max(tile.rim - HOLE_SHOWN, -100))
        ground = ElevationMap(heights, (-tile.extent / 2, -tile.extent / 2), RASTER)
        predicted = np.concatenate([outputs[1][:, -2:] for outputs in walk.outputs[::every]])
        patches = (sampler or PatchSampler(map_cells=(49, 33)))(lambda x, y: x, torch.from_numpy(predicted))
        cells = np.concatenate([np.stack([patches.x, patches.y], axis=-1), predicted[:, :, None]], axis=2)
        cos, sin = heading(qpos[:, None, None, 3:7])
        x, y = np.add(rotate(cells[..., 0], cells[..., 1], cos, sin), qpos[:, :2].T[..., None, None])
        z = ground.height(x, y)
        over_hole = ~(z > tile.rim - 0.1)
        placed = np.stack([x, y, np.where(over_hole, tile.rim if np.isfinite(tile.rim) else 0, z)], axis=-1)
        return cls(
            walk.time[::every],
            qpos[:, :3],
            np.array(ends),
            model.geom_size[:, 0].copy(),
            np.array(dark),
            placed[:, :, :-1],
            over_hole[..., :-1],
            placed[:, :, -1],
            ground,
            tile.rim,
        )
