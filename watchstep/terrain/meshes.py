"""A triangle mesh as a grid of heights: its highest surface over each cell's centre."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from watchstep.errors import InputError
from watchstep.terrain.grids import MAX_CELLS

SUFFIXES = (".obj", ".stl", ".ply")
MAX_BYTES, MAX_PAIRS, CHUNK = 256 << 20, 400_000_000, 1_000_000
"""A pair is a triangle and a cell within its bounding rectangle. They are tested `CHUNK` at a time."""
TURNS = {"z": np.eye(3), "y": np.array([[1, 0, 0], [0, 0, 1], [0, -1, 0]]), "x": np.eye(3)[:, [1, 2, 0]]}
"""By the file's up axis: its points times this have z up."""


def read_mesh(path: Path, scale: float, up: str, cell_size: float) -> np.ndarray:
    """Heights [x, y] in metres over the mesh's bounding rectangle; NaN where it has no surface."""
    triangles = _triangles(path) @ (scale * TURNS[up])
    low, high = triangles.min((0, 1)), triangles.max((0, 1))
    cells = np.rint((high - low)[:2] / cell_size)
    if cells.min() < 2 or cells.prod() > MAX_CELLS:
        raise InputError(
            f"With this scale and {up} up, {path} is {high[0] - low[0]:.4g} by {high[1] - low[1]:.4g} m. It must cover "
            f"from 2 x 2 to 4096 x 4096 cells of {cell_size:g} m. Check mesh_scale (0.001 for millimetres) and up."
        )
    xy = (triangles[..., :2] - (low + high)[:2] / 2) / cell_size + (cells - 1) / 2
    return _top_surface(path, xy, triangles[..., 2], cells.astype(int))


def _triangles(path: Path) -> np.ndarray:
    import trimesh  # only here, so that training does not need it

    if path.stat().st_size > MAX_BYTES:
        raise InputError(f"{path} is over the {MAX_BYTES >> 20} MB limit for a mesh. Simplify it, or cut out a part.")
    try:
        mesh = trimesh.load_mesh(path, process=False, skip_materials=True)
        triangles = np.asarray(mesh.vertices, float)[mesh.faces].reshape(-1, 3, 3)
    except Exception as error:  # trimesh's parsers raise whatever they run into
        raise InputError(f"{path} is truncated, damaged or not a mesh: {error!r:.200}") from None
    if not len(triangles):
        raise InputError(f"{path} holds no triangles: it is truncated, or is a cloud of points that needs meshing.")
    if not np.isfinite(triangles).all():
        raise InputError(f"{path} has vertices that are not finite.")
    return triangles


def _top_surface(path: Path, xy: np.ndarray, z: np.ndarray, cells: np.ndarray) -> np.ndarray:
    """Rasterise triangles whose corners `xy` [T, 3, 2] are counted in cells."""
    edges = xy[:, 1:] - xy[:, :1]
    area = edges[:, 0, 0] * edges[:, 1, 1] - edges[:, 0, 1] * edges[:, 1, 0]
    first = np.ceil(xy.min(1) - 1e-4).clip(0).astype(int)
    spans = (np.floor(xy.max(1) + 1e-4).clip(max=cells - 1).astype(int) + 1 - first).clip(0)
    counts = spans.prod(1) * (abs(area) > 1e-12)  # a vertical face covers nothing
    ends, heights = counts.cumsum(), np.full(cells, -np.inf)
    if ends[-1] > MAX_PAIRS:
        raise InputError(f"{path} has too many large, overlapping triangles for this cell_size. Make it larger.")
    for start in range(0, ends[-1], CHUNK):
        pair = np.arange(start, min(start + CHUNK, ends[-1]))
        which = np.searchsorted(ends, pair, side="right")
        cell = first[which] + np.column_stack(np.divmod(pair - (ends - counts)[which], spans[which, 1]))
        (dx, dy), ((ax, ay), (bx, by)) = (cell - xy[which, 0]).T, edges[which].transpose(1, 2, 0)
        u, v = (dx * by - dy * bx) / area[which], (ax * dy - ay * dx) / area[which]
        weights = np.column_stack([1 - u - v, u, v])
        inside = weights.min(1) > -1e-5
        np.maximum.at(heights, tuple(cell[inside].T), (weights[inside] * z[which[inside]]).sum(1))
    return np.where(np.isinf(heights), np.nan, heights)
