"""Whether an elevation map can be walked on: it must agree with the feet and the last map, and show ground ahead."""

from __future__ import annotations

import dataclasses
import math
from typing import NamedTuple

import numpy as np

from watchstep.deploy.maps import ElevationMap
from watchstep.deploy.runtime import Fault, Pose

STRIDE, DEEPEST_STEP = 0.7, 0.65
"""The widest stretch without ground that the robot is let cross, and the furthest down that counts as ground."""
BLIND_RADIUS, FEET_TOLERANCE = 1.5, 0.15
CAMERA_BLIND_RADIUS, CAMERA_SECTOR = 0.55, 1 / 8
"""A camera sees one side only. It must show ground this near, on this share of the bearings."""
SPACING, HOLE_WIDTH = 0.05, 0.16


def _points(x_from: float, x_to: float, half_width: float) -> tuple[np.ndarray, np.ndarray]:
    x, y = np.arange(x_from, x_to + 1e-6, SPACING), np.arange(-half_width, half_width + 1e-6, SPACING)
    return x[:, None], y[None]


UNDERFOOT, NEARBY, PATH = _points(-0.05, 0.05, 0.05), _points(-0.6, 1.0, 0.6), _points(0, 2.1, 0.275)
RADII, BEARINGS = np.arange(0, BLIND_RADIUS + 1e-6, SPACING), np.radians(np.arange(0, 360, 5))[:, None]


class BlindSpot(NamedTuple):
    """The circle around a robot that has not moved yet, in which a lidar or a camera on its head sees no ground."""

    x: float
    y: float
    radius: float
    height: float

    def filled(self, ground: ElevationMap) -> ElevationMap:
        """The map, with level ground in the unknown cells of this circle."""
        x, y = ground.cell_centres()
        inside = np.square(x - self.x) + np.square(y - self.y) < self.radius**2
        heights = np.where(inside & np.isnan(ground.heights), self.height, ground.heights)
        return dataclasses.replace(ground, heights=heights)


def with_holes(ground: ElevationMap) -> ElevationMap:
    """The map, with a deep hole wherever a square `HOLE_WIDTH` across is all unknown.

    A policy learns that unknown cells are dropouts with ground beneath. But a sensor does not see into a gap either.
    """
    holes, shifts = np.isnan(ground.heights), range(max(round(HOLE_WIDTH / ground.resolution), 2))
    for combine, sign in ((np.logical_and, 1), (np.logical_or, -1)):  # erode, and grow back
        for axis in (0, 1):
            holes = combine.reduce([np.roll(holes, sign * shift, axis) for shift in shifts])
    return dataclasses.replace(
        ground, heights=np.where(holes, np.fmin.reduce(ground.heights, None) - 2, ground.heights)
    )


def sole_clearance(ground: ElevationMap, sole: np.ndarray) -> float:
    """How far a sole is above the cell beneath it that is nearest in height; NaN if none is known."""
    gaps = -ground.around([*sole, 0], UNDERFOOT).ravel()
    return float(gaps[np.nan_to_num(abs(gaps), nan=np.inf).argmin()])


def find_blind_spot(ground: ElevationMap, x: float, y: float) -> BlindSpot:
    """The unknown circle around a point, or `Fault` unless the ground on its rim is level.

    A lidar shows the whole rim. A camera shows one side, so its circle is kept small: it may not reach over a gap.
    """
    rays = ground.height(x + RADII * np.cos(BEARINGS), y + RADII * np.sin(BEARINGS))
    if np.isnan(rays).all():
        raise Fault(f"The map shows no ground within {BLIND_RADIUS} m of the robot.")
    first = np.isfinite(rays).argmax(1)
    rim, radius = rays[np.arange(len(rays)), first], RADII[first].max() + SPACING
    near = np.isfinite(rim) & (RADII[first] <= CAMERA_BLIND_RADIUS + 1e-6)
    if np.isfinite(rim).mean() < 0.92 and near.mean() >= CAMERA_SECTOR:
        rim, radius = rim[near], RADII[first[near]].min() + 2 * SPACING
    spot = BlindSpot(x, y, radius, float(np.nanmedian(rim)))
    if np.mean(abs(rim - spot.height) < 0.08) < 0.92:
        raise Fault("The ground underfoot is unknown, and the rest is not level all around. Start on open floor.")
    return spot


def check_underfoot(ground: ElevationMap, soles: np.ndarray) -> BlindSpot | None:
    """Raise `Fault` unless the feet stand on the map, or in a blind spot whose rim is level with them."""
    spot, clearance = None, sole_clearance(ground, soles[soles[:, 2].argmin()])
    if math.isnan(clearance):
        spot = find_blind_spot(ground, *soles[:, :2].mean(0))
        clearance = soles[:, 2].min() - spot.height
    if abs(clearance) > FEET_TOLERANCE:
        raise Fault(
            f"By the odometry, the feet are {abs(clearance):.2f} m {'above' if clearance > 0 else 'below'} the map. "
            "If its child_frame_id is not the frame that it tracks, give --odometry-frame."
        )
    return spot


def check_successor(ground: ElevationMap, last: ElevationMap, pose: Pose) -> None:
    """Raise `Fault` if a new map has lost or moved the terrain near the robot."""
    new, old = ground.around(pose, NEARBY), last.around(pose, NEARBY)
    if np.isfinite(new).sum() < np.isfinite(old).sum() / 2:
        raise Fault("The newest map has lost the ground near the robot.")
    if difference(new, old) > 0.5:
        raise Fault("The newest map has moved the ground near the robot.")


def difference(heights: np.ndarray, others: np.ndarray) -> float:
    """Of the cells that two patches both know, the share that differ by more than noise."""
    apart = abs(heights - others)
    return float((apart > 0.09).sum() / max(np.isfinite(apart).sum(), 1))


def check_path(ground: ElevationMap, pose: Pose, command: np.ndarray) -> None:
    """Raise `Fault` if, within the distance needed to stop, either foot's lane has no ground for a stride."""
    if (speed := math.hypot(command[0], command[1])) < 0.02:
        return
    heights = ground.around(pose._replace(yaw=pose.yaw + math.atan2(command[1], command[0])), PATH)
    for lane in np.split(np.nan_to_num(heights, nan=-np.inf), 2, axis=1):
        edge, level = 0.0, -0.8  # how far ahead the last ground is, and its height from the pelvis
        for ahead, height in zip(PATH[0].ravel().tolist(), np.sort(lane)[:, -2].tolist(), strict=True):
            if height > level - DEEPEST_STEP:
                edge, level = ahead, min(height, level + 0.1)  # an outlier must not make a cliff of what follows it
            elif ahead - edge > STRIDE + SPACING and edge < 0.45 + 0.8 * speed:
                raise Fault(f"The map shows no ground to step on from {edge:.1f} m ahead.")
