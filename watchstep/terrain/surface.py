"""Tiles as triangles: corners [V, 3], and faces [F, 3] that index them."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import numpy as np

from watchstep.frames import rotate
from watchstep.terrain.shapes import vertices
from watchstep.terrain.tile import Tile

Mesh = tuple[np.ndarray, np.ndarray]
CUBE = np.array(list(itertools.product((-1, 1), repeat=3)))
CUBE_FACES = np.array(
    [
        [0, 1, 3],
        [0, 3, 2],
        [4, 6, 7],
        [4, 7, 5],
        [0, 4, 5],
        [0, 5, 1],
        [2, 3, 7],
        [2, 7, 6],
        [1, 5, 7],
        [1, 7, 3],
    ]
)
"""The four sides and the top, facing outwards. Nothing touches a box from below."""


def triangles(tile: Tile, origin: np.ndarray | float = 0.0) -> Mesh:
    """All of a tile that collides, with its centre at `origin`."""
    corners, faces = joined([_boxes(tile.solids), *([] if tile.heights is None else [_field(tile)])])
    return corners + origin, faces


def joined(meshes: Sequence[Mesh]) -> Mesh:
    corners, faces = zip(*meshes, strict=True)
    starts = np.cumsum([0, *map(len, corners[:-1])])
    return np.concatenate(corners), np.concatenate([part + start for part, start in zip(faces, starts, strict=True)])


def _boxes(boxes: np.ndarray) -> Mesh:
    x, y, length, width, top, bottom, yaw = boxes.T[..., None]
    dx, dy = rotate(CUBE[:, 0] * length / 2, CUBE[:, 1] * width / 2, np.cos(yaw), np.sin(yaw))
    corners = np.stack([x + dx, y + dy, np.where(CUBE[:, 2] > 0, top, bottom)], axis=-1)
    return corners.reshape(-1, 3), (CUBE_FACES + 8 * np.arange(len(boxes))[:, None, None]).reshape(-1, 3)


def _field(tile: Tile) -> Mesh:
    """Each square is split as in `Tile.raster`."""
    assert tile.heights is not None
    side = len(tile.heights)
    corners = np.stack(np.broadcast_arrays(*vertices(tile.extent, tile.extent / (side - 1)), tile.heights), axis=-1)
    first = np.arange(side * side).reshape(side, side)[:-1, :-1].reshape(-1, 1, 1)
    return corners.reshape(-1, 3), (first + np.array([[0, side, side + 1], [0, side + 1, 1]])).reshape(-1, 3)
