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
from watchstep.robot import RobotSpec
from watchstep.robot.mjcf import build_model, joint_addresses
from watchstep.sim.mujoco.playback import Walk
from watchstep.terrain.tile import RASTER, Tile

HOLE_SHOWN = 0.35
"""Holes are drawn this deep, whatever their depth."""


def capsules(robot: RobotSpec, qpos: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The ends [T, C, 2, 3] of a robot's shapes in the poses of a `Walk`, their radii, and which are drawn dark."""
    model = build_model(robot, RobotConfig(body="full")).compile()
    data, ends = mujoco.MjData(model), []
    for data.qpos[np.r_[:7, joint_addresses(model)]] in qpos:
        mujoco.mj_kinematics(model, data)
        half = data.geom_xmat[:, [2, 5, 8]] * model.geom_size[:, 1:2]
        ends.append(np.stack([data.geom_xpos - half, data.geom_xpos + half], axis=1))
    return np.array(ends), model.geom_size[:, 0].copy(), drawn_dark(model)


def drawn_dark(model: mujoco.MjModel) -> np.ndarray:
    """Which geoms are those of the base, the hands and the feet."""
    return (model.geom_bodyid == 1) | ~np.isin(model.geom_bodyid, model.body_parentid)


def in_world(x_h: np.ndarray, y_h: np.ndarray, qpos: np.ndarray) -> np.ndarray:
    """The x and y [2, T, A, B] of points in the heading frames of the poses `qpos` [T, 7 or more]."""
    return np.add(rotate(x_h, y_h, *heading(qpos[:, None, None, 3:7])), qpos[:, :2].T[..., None, None])


def place_patches(
    predicted: np.ndarray, qpos: np.ndarray, sampler: PatchSampler | None, ground: ElevationMap, rim: float
) -> tuple[np.ndarray, np.ndarray]:
    """Each patch's points and then its foothold [T, K, P + 1, 3], on the ground; and which are over a hole."""
    patches = (sampler or PatchSampler(map_cells=(49, 33)))(lambda x, y: x, torch.from_numpy(predicted))
    cells = np.concatenate([np.stack([patches.x, patches.y], axis=-1), predicted[:, :, None]], axis=2)
    x, y = in_world(cells[..., 0], cells[..., 1], qpos)
    z = ground.height(x, y)
    over_hole = ~(z > rim - 0.1)
    return np.stack([x, y, np.where(over_hole, rim if np.isfinite(rim) else 0, z)], axis=-1), over_hole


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
        qpos = walk.qpos[::every]
        heights = np.maximum(tile.raster(), max(tile.rim - HOLE_SHOWN, -100))
        ground = ElevationMap(heights, (-tile.extent / 2, -tile.extent / 2), RASTER)
        predicted = np.concatenate([outputs[1][:, -2:] for outputs in walk.outputs[::every]])
        patches = place_patches(predicted, qpos, sampler, ground, tile.rim)
        placed, over_hole = (part[:, : 0 if walk.blind else None] for part in patches)
        return cls(
            walk.time[::every],
            qpos[:, :3],
            *capsules(walk.robot, qpos),
            placed[:, :, :-1],
            over_hole[..., :-1],
            placed[:, :, -1],
            ground,
            tile.rim,
        )
