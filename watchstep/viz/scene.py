"""The robot on its terrain with its patches, drawn by matplotlib alone: it needs no OpenGL."""

from __future__ import annotations

import mujoco
import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.patches import Polygon
from scipy.spatial import ConvexHull

from watchstep.config import RobotConfig
from watchstep.frames import heading, rotate
from watchstep.perception.sampler import PatchSampler
from watchstep.robot.mjcf import g1_spec, part_of
from watchstep.sim.mujoco.playback import Walk
from watchstep.terrain.tile import RASTER, Tile
from watchstep.viz.ground import GROUND
from watchstep.viz.style import FOOT_COLOURS, PREDICTED

_TURN, _TILT = np.radians(14), np.radians(30)
RIGHT = np.array([np.cos(_TURN), np.sin(_TURN), 0])
TOWARDS_EYE = np.array([np.sin(_TURN) * np.cos(_TILT), -np.cos(_TURN) * np.cos(_TILT), np.sin(_TILT)])
SCREEN = np.stack([RIGHT, np.cross(TOWARDS_EYE, RIGHT)], axis=1)
"""An orthographic camera on the robot's right, a little ahead and above: points @ SCREEN."""


def draw_scene(
    walk: Walk, frame: int, tile: Tile, sampler: PatchSampler, ax: Axes, ghosts: tuple[int, ...] = ()
) -> None:
    """Draw the robot at one `frame` of a walk along +x, with its patches, and faintly at the frames `ghosts`."""
    shown = walk.qpos[[frame, *ghosts]]
    _ground(
        tile, (shown[:, 0].min() - 0.7, shown[:, 0].max() + 1.3), (shown[:, 1].min() - 0.6, shown[:, 1].max() + 0.6), ax
    )
    model = g1_spec(RobotConfig(body="full")).compile()
    for ghost in ghosts:
        _robot(model, walk.qpos[ghost], ax, faint=True)
    _robot(model, walk.qpos[frame], ax, faint=False)

    base, heights = walk.qpos[frame], torch.from_numpy(walk.inputs[frame]["heights"])
    footholds = torch.from_numpy(walk.outputs[frame][1])[:, -2:]
    patches = sampler(heights, footholds)
    x, y = rotate(patches.x[0].numpy(), patches.y[0].numpy(), *heading(base[3:7]))
    x, y, centres = x + base[0], y + base[1], tile.cell_centres()
    i, j = (np.searchsorted(centres, at - RASTER / 2).clip(max=len(centres) - 1) for at in (x, y))
    points = np.stack([x, y, tile.raster()[i, j]], axis=-1)
    for patch, (side, colour) in zip(points, FOOT_COLOURS.items(), strict=False):
        hole = patch[:, 2] < tile.rim - 0.1
        patch[hole, 2] = tile.rim
        u, v = (patch @ SCREEN).T
        ax.scatter(u[~hole], v[~hole], s=9, color=colour, zorder=2, label=f"map cells read for the {side} foot")
        ax.scatter(u[hole], v[hole], s=7, facecolor="none", edgecolor=colour, lw=0.6, zorder=2)
    u, v = (points[:, points.shape[1] // 2] @ SCREEN).T
    ax.scatter(u, v, s=70, color=PREDICTED, zorder=2, label="predicted footholds")
    ax.set_aspect("equal")
    ax.autoscale_view()
    ax.set_axis_off()
    ax.legend(loc="upper left", bbox_to_anchor=(0.72, 0.95), fontsize=9)


def _ground(tile: Tile, along: tuple[float, float], across: tuple[float, float], ax: Axes) -> None:
    """Each cell is a column with a top and the two sides that face the eye, painted from far to near."""
    centres = tile.cell_centres()
    i, j = (np.flatnonzero((centres > low) & (centres < high)) for low, high in (along, across))
    z = np.maximum(tile.raster()[i][:, j], tile.rim - 0.3)[:, ::-1].ravel()
    x, y = (axis.ravel() for axis in np.meshgrid(centres[i], centres[j][::-1], indexing="ij"))
    half, low = RASTER / 2, np.full_like(z, z.min() - 0.08)
    faces = np.array([
        [(x - half, y - half, z), (x + half, y - half, z), (x + half, y - half, low), (x - half, y - half, low)],
        [(x + half, y - half, z), (x + half, y + half, z), (x + half, y + half, low), (x + half, y - half, low)],
        [(x - half, y - half, z), (x + half, y - half, z), (x + half, y + half, z), (x - half, y + half, z)],
    ]).transpose(3, 0, 1, 2)  # fmt: skip
    tops = GROUND(np.where(z < tile.rim - 0.01, -1, 0.65 + 0.3 * (z - z.min()) / max(np.ptp(z), 0.1)))[:, :3]
    colours = (tops[:, None] * np.array([0.62, 0.78, 1])[:, None]).reshape(-1, 3)
    polygons = faces.reshape(-1, 4, 3) @ SCREEN
    ax.add_collection(PolyCollection(list(polygons), color=colours, linewidths=0.3, zorder=1, rasterized=True))


def _robot(model: mujoco.MjModel, qpos: np.ndarray, ax: Axes, faint: bool) -> None:
    """Each capsule's outline, from far to near."""
    data = mujoco.MjData(model)
    data.qpos[:] = qpos
    mujoco.mj_kinematics(model, data)
    angles = np.linspace(0, 2 * np.pi, 24, endpoint=False)
    circle = np.stack([np.cos(angles), np.sin(angles)], axis=1)
    for geom in np.argsort(data.geom_xpos[:, :2] @ TOWARDS_EYE[:2]):
        (radius, half, _), axis = model.geom_size[geom], data.geom_xmat[geom].reshape(3, 3)[:, 2]
        outline = np.concatenate(
            [(data.geom_xpos[geom] + end * half * axis) @ SCREEN + radius * circle for end in (-1, 1)]
        )
        dark = part_of(model.body(model.geom_bodyid[geom]).name) in ("ankle_roll", "pelvis", "wrist_yaw")
        fill, edge = ("#eef0f3", "#b5bac2") if faint else ("#3c4048" if dark else "#c9ced6", "#22252a")
        ax.add_patch(Polygon(outline[ConvexHull(outline).vertices], facecolor=fill, edgecolor=edge, lw=0.8, zorder=3))
