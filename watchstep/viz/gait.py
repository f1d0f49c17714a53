"""One robot's steps: in time, on the ground, and under its patches."""

from __future__ import annotations

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.patches import Rectangle
from torch import Tensor

from watchstep.config import STEP_DT
from watchstep.frames import rotate
from watchstep.perception.dataset import FootholdData, Samples
from watchstep.perception.sampler import PatchSampler
from watchstep.terrain.tile import Tile
from watchstep.viz.ground import Window, draw_tile
from watchstep.viz.style import FOOT_COLOURS, PREDICTED, REAL

FOOT_SIZE = (0.2, 0.075)


def gait_diagram(data: FootholdData, robot: int, ax: Axes, seconds: float = 4.0) -> None:
    """Raw contacts as bars, and the touchdowns found in them as triangles."""
    frames = slice(round(seconds / STEP_DT))
    contact, touchdown = data.contact[frames, robot].numpy(), data.touchdowns()[frames, robot].numpy()
    time = np.arange(len(contact)) * STEP_DT
    for foot, colour in enumerate(FOOT_COLOURS.values()):
        row, landed = 1 - foot, time[touchdown[:, foot]]
        ax.fill_between(time, row - 0.25, row - 0.25 + 0.5 * contact[:, foot], step="post", color=colour, lw=0)
        ax.plot(landed, np.full(len(landed), row + 0.36), "kv", label=None if foot else "touchdown")
    ax.set(
        xlabel="time (s)", yticks=[1, 0], yticklabels=[f"{side} foot down" for side in FOOT_COLOURS], ylim=(-0.4, 1.9)
    )
    ax.legend(loc="upper right")


def footprints(data: FootholdData, robot: int, tile: Tile | None, ax: Axes) -> None:
    """The base's path and each touchdown of the robot's first episode, with an arrow where it faced."""
    frames = (data.first[:, robot].cumsum(0) <= 1).numpy()
    path, touchdown = data.base_pos[frames, robot, :2].numpy(), data.touchdowns()[frames, robot]
    middle, half = (path.min(0) + path.max(0)) / 2, np.ptp(path, axis=0).max() / 2 + 0.6
    _ground(tile, ax, (middle[0] - half, middle[0] + half, middle[1] - half, middle[1] + half))
    ax.plot(*path.T, color="#D55E00", lw=1, label="base")
    ax.plot(*path[0], "o", color="#D55E00", label="start")
    for foot, (side, colour) in enumerate(FOOT_COLOURS.items()):
        for count, frame in enumerate(touchdown[:, foot].nonzero()[:, 0].tolist()):
            _foot(ax, data, frame, robot, foot, color=colour, label=None if count else f"{side} foot")
            facing = 0.06 * data.heading[frame, robot].numpy()
            x, y = data.feet_pos[frame, robot, foot, :2].numpy() - facing
            ax.arrow(
                x, y, 2 * facing[0], 2 * facing[1], color="white", head_width=0.04, length_includes_head=True, lw=0.5
            )
    ax.legend(frameon=True, fontsize=8)


def patches_on_map(
    data: FootholdData,
    samples: Samples,
    predicted: Tensor,
    row: int,
    tile: Tile | None,
    ax: Axes,
    sampler: PatchSampler | None = None,
) -> None:
    """For one sample: the feet now, the `predicted` [M, slots, 2] footholds with their patches, and the real ones."""
    frame, robot = int(samples.frame[row]), int(samples.robot[row])
    base, (cos, sin) = data.base_pos[frame, robot], data.heading[frame, robot]

    def to_world(x: Tensor, y: Tensor) -> tuple[np.ndarray, np.ndarray]:
        x, y = rotate(x, y, cos, sin)
        return (x + base[0]).detach().numpy(), (y + base[1]).detach().numpy()

    sampler = sampler or PatchSampler(map_cells=(49, 33))
    patches = sampler(lambda x, y: torch.zeros_like(x), predicted[row, None, -2:])
    x, y = (float(values) for values in to_world(*predicted[row].mean(0) / 2))
    _ground(tile, ax, (x - 0.8, x + 0.8, y - 0.8, y + 0.8), colorbar=False)
    for foot, (side, colour) in enumerate(FOOT_COLOURS.items()):
        _foot(ax, data, frame, robot, foot, facecolor="white", edgecolor=colour, lw=2, label=f"{side} foot now")
        ax.scatter(
            *to_world(patches.x[0, foot], patches.y[0, foot]), s=7, color=colour, label=f"{side} patch", zorder=3
        )
    ax.scatter(*to_world(*predicted[row].T), s=70, color=PREDICTED, label="predicted", zorder=4)
    real = samples.footholds[row][samples.observed[row]]
    ax.scatter(*to_world(*real.T), s=70, marker="X", color=REAL, edgecolor="k", label="real", zorder=5)


def _ground(tile: Tile | None, ax: Axes, window: Window, colorbar: bool = True) -> None:
    """A robot's own log does not say what it walked on."""
    if tile:
        draw_tile(tile, ax, window, colorbar)
    ax.set(xlim=window[:2], ylim=window[2:], xlabel="x (m)", ylabel="y (m)", aspect="equal")


def _foot(ax: Axes, data: FootholdData, frame: int, robot: int, foot: int, **style: object) -> None:
    """A sole, drawn along the base's heading: a data set does not hold the foot's own yaw."""
    (x, y), (cos, sin) = data.feet_pos[frame, robot, foot, :2].tolist(), data.heading[frame, robot].tolist()
    corner, angle = (x - FOOT_SIZE[0] / 2, y - FOOT_SIZE[1] / 2), np.degrees(np.arctan2(sin, cos))
    ax.add_patch(Rectangle(corner, *FOOT_SIZE, angle=angle, rotation_point="center", **style))  # type: ignore[arg-type]
