"""The robot on its terrain with its patches, drawn by matplotlib alone: it needs no OpenGL."""

from __future__ import annotations

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection

from watchstep.perception.sampler import PatchSampler
from watchstep.sim.mujoco.playback import Walk
from watchstep.terrain.tile import RASTER, Tile
from watchstep.viz.ground import GROUND
from watchstep.viz.replay import Replay
from watchstep.viz.style import DARK, FOOT_COLOURS, LIGHT, OUTLINE, PREDICTED

_TURN, _TILT = np.radians(14), np.radians(30)
RIGHT = np.array([np.cos(_TURN), np.sin(_TURN), 0])
TOWARDS_EYE = np.array([np.sin(_TURN) * np.cos(_TILT), -np.cos(_TURN) * np.cos(_TILT), np.sin(_TILT)])
SCREEN = np.stack([RIGHT, np.cross(TOWARDS_EYE, RIGHT)], axis=1)
"""An orthographic camera on the robot's right, a little ahead and above: points @ SCREEN."""


def draw_scene(
    walk: Walk, frame: int, tile: Tile, sampler: PatchSampler, ax: Axes, ghosts: tuple[int, ...] = ()
) -> None:
    """Draw the robot at one `frame` of a walk along +x, with its patches, and faintly at the frames `ghosts`."""
    replay, shown = Replay.of(walk, tile, sampler), walk.qpos[[frame, *ghosts]]
    low, high = shown[:, :2].min(axis=0), shown[:, :2].max(axis=0)
    _ground(tile, (low[0] - 0.7, high[0] + 1.3), (low[1] - 0.6, high[1] + 0.6), ax)
    for each in (*ghosts, frame):
        _robot(replay, each, ax, faint=each != frame)
    for patch, hole, (side, colour) in zip(
        replay.points[frame], replay.over_hole[frame], FOOT_COLOURS.items(), strict=False
    ):
        u, v = (patch @ SCREEN).T
        ax.scatter(u[~hole], v[~hole], s=9, color=colour, zorder=2, label=f"map cells read for the {side} foot")
        ax.scatter(u[hole], v[hole], s=7, facecolor="none", edgecolor=colour, lw=0.6, zorder=2)
    u, v = (replay.footholds[frame] @ SCREEN).T
    ax.scatter(u, v, s=70, color=PREDICTED, zorder=2, label="predicted footholds" if len(u) else "no map is read")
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
    faces = np.array(
        [
            [(x - half, y - half, z), (x + half, y - half, z), (x + half, y - half, low), (x - half, y - half, low)],
            [(x + half, y - half, z), (x + half, y + half, z), (x + half, y + half, low), (x + half, y - half, low)],
            [(x - half, y - half, z), (x + half, y - half, z), (x + half, y + half, z), (x - half, y + half, z)],
        ]
    ).transpose(3, 0, 1, 2)
    tops = GROUND(np.where(z < tile.rim - 0.01, -1, 0.65 + 0.3 * (z - z.min()) / max(np.ptp(z), 0.1)))[:, :3]
    colours = (tops[:, None] * np.array([0.62, 0.78, 1])[:, None]).reshape(-1, 3)
    polygons = faces.reshape(-1, 4, 3) @ SCREEN
    ax.add_collection(PolyCollection(list(polygons), color=colours, linewidths=0.3, zorder=1, rasterized=True))


def _robot(replay: Replay, frame: int, ax: Axes, faint: bool) -> None:
    ends = replay.ends[frame]
    order = np.argsort(ends.mean(axis=1)[:, :2] @ TOWARDS_EYE[:2])
    fill, edge = ("#eef0f3", "#b5bac2") if faint else (np.where(replay.dark[order], DARK, LIGHT).tolist(), OUTLINE)
    shapes = capsule_outlines(ends @ SCREEN, replay.radii)[order]
    ax.add_collection(PolyCollection(list(shapes), facecolors=fill, edgecolors=edge, linewidths=0.8, zorder=3))


def capsule_outlines(ends: np.ndarray, radii: np.ndarray) -> np.ndarray:
    """Polygons [C, 24, 2] around the segments [C, 2, 2]: half a circle at each end."""
    dx, dy = (ends[:, 1] - ends[:, 0]).T
    angles = np.arctan2(dy, dx)[:, None, None] + np.linspace(0.5, 1.5, 12) * np.pi + [[0], [np.pi]]
    arcs = ends[:, :, None] + radii[:, None, None, None] * np.stack([np.cos(angles), np.sin(angles)], axis=-1)
    return arcs.reshape(len(ends), -1, 2)
