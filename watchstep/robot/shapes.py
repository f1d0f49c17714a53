"""Simple collision shapes, fitted to a maker's meshes and primitives. Points are [P, 3], in metres."""

from __future__ import annotations

import itertools

import mujoco
import numpy as np
from scipy.spatial import ConvexHull
from scipy.spatial.transform import Rotation

CUBE = np.array([point for point in itertools.product((-1.0, 0, 1), repeat=3) if any(point)])
BALL = CUBE / np.linalg.norm(CUBE, axis=1, keepdims=True)
CYLINDER = np.array([(np.cos(a), np.sin(a), z) for a in np.arange(16) * np.pi / 8 for z in (-1, 1)])
MAX_TILT = 0.6
"""A face of a foot that is steeper than this, in radians, is not its sole."""


def surface(model: mujoco.MjModel, data: mujoco.MjData, geom: int) -> np.ndarray:
    """Points in the world whose convex hull is close to the geom's."""
    size, turn, kind = model.geom_size[geom], data.geom_xmat[geom].reshape(3, 3), mujoco.mjtGeom(model.geom_type[geom])
    match kind.name.removeprefix("mjGEOM_"):
        case "MESH":
            mesh = model.geom_dataid[geom]
            local = model.mesh_vert[model.mesh_vertadr[mesh] :][: model.mesh_vertnum[mesh]]
        case "SPHERE" | "CAPSULE":
            local = np.concatenate([size[0] * BALL @ turn + [0, 0, end] for end in (-size[1], size[1])])
        case "CYLINDER":
            local = CYLINDER * size[[0, 0, 1]]
        case "ELLIPSOID":
            local = BALL * size
        case _:
            local = CUBE * size
    return local @ turn.T + data.geom_xpos[geom]


def capsule(points: np.ndarray) -> np.ndarray:
    """The radius and two ends of a capsule along the points' longest axis, a little slimmer than they are."""
    axes = np.linalg.eigh(np.cov(points.T))[1]
    low, high = (points @ axes).min(0), (points @ axes).max(0)
    half, middle = (high - low) / 2, axes @ (low + high) / 2
    radius = max(0.85 * np.sort(half)[:2].mean(), 0.005)
    along = axes[:, half.argmax()] * max(half.max() - radius, 1e-3)
    return np.array([radius, *(middle - along), *(middle + along)])


def sole_frame(points: np.ndarray) -> np.ndarray:
    """The rotation matrix of a foot's sole, from the longest lower edges of its outline from the side and the front."""
    slopes = []
    for axis in (0, 1):
        hull = ConvexHull(points[:, [axis, 2]])
        normals, lengths = hull.equations[:, :2], np.linalg.norm(np.diff(hull.points[hull.simplices], axis=1), axis=2)
        angles = np.arctan2(normals[:, 0], -normals[:, 1])
        flat = (abs(angles[:, None] - angles) < 0.02) @ lengths[:, 0] * (abs(angles) < MAX_TILT)
        is_face = flat.max() > 0.5 * np.ptp(points[:, axis])  # a round foot has none
        slopes.append(angles[flat.argmax()] if is_face else 0.0)
    return Rotation.from_euler("yx", [-slopes[0], slopes[1]]).as_matrix()


def sole_of(points: np.ndarray, size: float) -> np.ndarray:
    """The xyz of the middle of a level foot's sole, its length and its width."""
    bottom = points[points[:, 2] < points[:, 2].min() + 0.006 * size]
    low, high = bottom.min(0), bottom.max(0)
    return np.array([*(low + high)[:2] / 2, low[2], *(high - low)[:2]])


def foot_shapes(sole: np.ndarray, size: float) -> np.ndarray:
    """Two capsules along a sole, and three spheres just above, as the G1 has."""
    x, y, z, length, width = sole
    along, across = max(length / 2 - 0.008 * size, 0.002), max(width / 2 - 0.012 * size, 0.002)
    rail, ball = 0.018 * size, 0.022 * size
    rails = [[rail, x - along, y + side, z + rail, x + along, y + side, z + rail] for side in (-across, across)]
    return np.array(rails + [[ball, *[x + 0.93 * at, y, z + 0.03 * size] * 2] for at in (-along, 0, along)])
