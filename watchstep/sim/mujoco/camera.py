"""The depth camera in the robot's head, and the elevation map that its rays build."""

from __future__ import annotations

import math
from typing import Any

import mujoco
import numpy as np
from scipy.spatial.transform import Rotation

from watchstep.deploy import ElevationMap

PITCH = 0.831
"""How far the G1's camera looks down, in radians."""
FIELD_OF_VIEW, PIXELS = np.radians([87, 58]), (96, 64)
"""Across, and from top to bottom."""
RANGE, FRAME_PERIOD, RESOLUTION = 3.0, 0.1, 0.04


def _rays() -> np.ndarray:
    """The unit direction [pixels, 3] of each pixel of a pinhole camera, in a level frame."""
    left, up = np.meshgrid(*map(np.linspace, -np.tan(FIELD_OF_VIEW / 2), np.tan(FIELD_OF_VIEW / 2), PIXELS))
    rays = np.column_stack([np.ones(left.size), left.ravel(), up.ravel()])
    return Rotation.from_euler("y", PITCH).apply(rays / np.linalg.norm(rays, axis=1, keepdims=True))


RAYS = _rays()


class DepthCamera:
    """Keeps in `map` the highest point that it has seen in each cell of a tile. A cell that no ray has hit is NaN.

    The robot's limbs hide the terrain behind them, and leave no cells. The noise along a ray is normal, and grows
    with the square of the distance, as a stereo camera's does: `noise` is its standard deviation at 2 m.
    """

    def __init__(
        self,
        model: mujoco.MjModel,
        torso: Any,
        position: np.ndarray,
        extent: float,
        noise: float,
        rng: np.random.Generator,
    ) -> None:
        """Mount it on `torso`, a body of `MjData`, at a `position` in the world, while the robot stands facing x."""
        self.model, self.noise, self.rng, self.torso = model, noise, rng, torso.id
        self.mount, self.rays = (vectors @ torso.xmat.reshape(3, 3) for vectors in (position - torso.xpos, RAYS))
        half = math.ceil(extent / 2 / RESOLUTION)
        self.map = ElevationMap(np.full((2 * half,) * 2, np.nan), (-half * RESOLUTION,) * 2, RESOLUTION)

    def scan(self, data: mujoco.MjData, pixels: slice = slice(None)) -> None:
        """Add a frame to the map, or only some of its `pixels`. The poses in `data` must be up to date."""
        turn = data.xmat[self.torso].reshape(3, 3)
        origin, rays = data.xpos[self.torso] + turn @ self.mount, self.rays[pixels] @ turn.T
        geoms, distance = np.empty(len(rays), np.int32), np.empty(len(rays))
        mujoco.mj_multiRay(
            self.model, data, origin, rays.ravel(), None, True, self.torso, geoms, distance, None, len(rays), RANGE
        )
        hit = (geoms >= 0) & (self.model.geom_bodyid[geoms] == 0) & (distance <= RANGE)
        measured = self.rng.normal(distance[hit], self.noise * np.square(distance[hit] / 2))
        points = origin + rays[hit] * measured[:, None]
        cells = np.floor((points[:, :2] - self.map.corner) / RESOLUTION).astype(int)
        inside = ((cells >= 0) & (cells < len(self.map.heights))).all(axis=1)
        np.fmax.at(self.map.heights, (cells[inside, 0], cells[inside, 1]), points[inside, 2])
