"""A square piece of ground, centred on where the robot starts."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from watchstep.frames import rotate

RASTER = 0.025
"""The cell size of the height grid, in metres."""
MARGIN = 1.0
"""The ground runs on this far past a tile's nominal edge, so that a robot leaving it sees no cliff."""
THICKNESS = 1.0
"""How far boxes reach below the lowest ground beside them."""


def box(
    x: object, y: object, length: object, width: object, top: object, bottom: object, yaw: object = 0.0
) -> np.ndarray:
    """Return rows [x, y, length, width, top, bottom, yaw] of upright boxes; the arguments broadcast."""
    columns = [np.asarray(column, dtype=float) for column in (x, y, length, width, top, bottom, yaw)]
    return np.stack(np.broadcast_arrays(*columns), axis=-1).reshape(-1, 7)


def _no_boxes() -> np.ndarray:
    return np.zeros((0, 7))


@dataclass(frozen=True)
class Tile:
    """Upright boxes, a height field, or both.

    Attributes:
        extent: the side of the square, in metres.
        boxes: rows made by `box`.
        heights: [n, n] heights at evenly spaced vertices from edge to edge, indexed [x, y].
        unmapped: boxes that collide but are not in the height grid: the safety floor of warm-up gaps.
        rim: the lowest ground meant for walking on, if the tile has holes.
        start_radius: the robot may start this far from the centre, in x and in y.
        lane: whether it is to be crossed along +x. Training then starts robots facing that way, and steers them.
        push_scale: a factor on training's pushes, for terrain with room to stagger.
    """

    extent: float
    boxes: np.ndarray = field(default_factory=_no_boxes)
    heights: np.ndarray | None = None
    unmapped: np.ndarray = field(default_factory=_no_boxes)
    rim: float = -np.inf
    start_radius: float = 0.6
    lane: bool = False
    push_scale: float = 1.0

    @property
    def solids(self) -> np.ndarray:
        """Every box that collides."""
        return np.concatenate([self.boxes, self.unmapped])

    def cell_centres(self) -> np.ndarray:
        """The coordinates of the height grid's cells, along x and along y."""
        cells = round(self.extent / RASTER)
        return (np.arange(cells) + 0.5 - cells / 2) * RASTER

    def raster(self) -> np.ndarray:
        """The height of the top surface at each cell's centre, indexed [x, y]; -inf where there is no ground."""
        centres = self.cell_centres()
        if self.heights is None:
            grid = np.full((len(centres),) * 2, -np.inf, dtype=np.float32)
        else:
            grid = _triangulated(self.heights, (centres / self.extent + 0.5) * (len(self.heights) - 1))
        reach = half_extents(self.boxes)
        first = np.searchsorted(centres, self.boxes[:, :2] - reach - 1e-9).tolist()
        last = np.searchsorted(centres, self.boxes[:, :2] + reach + 1e-9).tolist()
        for (x, y, length, width, top, _, yaw), (i0, j0), (i1, j1) in zip(
            self.boxes.tolist(), first, last, strict=True
        ):
            window, inside = grid[i0:i1, j0:j1], np.True_
            if yaw:
                dx, dy = centres[i0:i1, None] - x, centres[None, j0:j1] - y
                along, across = rotate(dx, dy, np.cos(yaw), -np.sin(yaw))
                inside = (abs(along) <= length / 2) & (abs(across) <= width / 2)
            np.maximum(window, top, out=window, where=inside)
        return grid


def half_extents(boxes: np.ndarray) -> np.ndarray:
    """Half the size, in x and y, of the axis-aligned rectangle around each box."""
    cos, sin = abs(np.cos(boxes[:, 6:])), abs(np.sin(boxes[:, 6:]))
    return (cos * boxes[:, [2, 3]] + sin * boxes[:, [3, 2]]) / 2


def _triangulated(heights: np.ndarray, at: np.ndarray) -> np.ndarray:
    """Interpolate at fractional indices, each square split from (i, j) to (i + 1, j + 1) as MuJoCo splits it."""
    index = np.minimum(at.astype(int), len(heights) - 2)
    fraction = (at - index).astype(np.float32)
    u, v = fraction[:, None], fraction[None, :]
    near, far = heights[index].astype(np.float32), heights[index + 1].astype(np.float32)
    corner = np.where(u > v, far[:, index], near[:, index + 1])
    return near[:, index] * (1 - np.maximum(u, v)) + corner * abs(u - v) + far[:, index + 1] * np.minimum(u, v)
