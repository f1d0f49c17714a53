"""Elevation maps as robots publish them: `grid_map_msgs/GridMap`, of ROS 1 or ROS 2."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from watchstep.errors import InputError, unknown
from watchstep.frames import rotate

MAX_CELLS = 4096 * 4096


@dataclass(frozen=True)
class ElevationMap:
    """Heights [x, y] in a fixed frame. Cell (i, j) is centred at `corner` + (i + 0.5, j + 0.5) x `resolution`."""

    heights: np.ndarray  # NaN is unknown
    corner: tuple[float, float]  # the least x and y that the map covers
    resolution: float
    frame: str = "odom"
    stamp: float = 0.0  # in seconds

    def height(self, x: Any, y: Any) -> np.ndarray:
        """The height of the cell that holds each point; NaN if it is unknown or off the map."""
        i, j = (np.floor((at - start) / self.resolution) for at, start in zip((x, y), self.corner, strict=True))
        inside = (i >= 0) & (i < self.heights.shape[0]) & (j >= 0) & (j < self.heights.shape[1])
        i, j = (np.where(inside, index, 0).astype(np.intp) for index in (i, j))
        return np.where(inside, self.heights[i, j], np.nan)

    def around(self, pose: Sequence[float], points: tuple[np.ndarray, np.ndarray]) -> np.ndarray:
        """The heights relative to a `pose` of x, y, z and yaw, at `points` x and y in its heading frame."""
        x, y = rotate(*points, math.cos(pose[3]), math.sin(pose[3]))
        return self.height(x + pose[0], y + pose[1]) - pose[2]

    def cell_centres(self) -> tuple[np.ndarray, np.ndarray]:
        """Their x as a column, and their y as a row."""
        x, y = ((np.arange(cells) + 0.5) * self.resolution for cells in self.heights.shape)
        return self.corner[0] + x[:, None], self.corner[1] + y[None]

    @property
    def bounds(self) -> tuple[float, float, float, float]:
        """x from and to, then y from and to."""
        (x, y), (rows, columns) = self.corner, self.heights.shape
        return x, x + rows * self.resolution, y, y + columns * self.resolution

    @classmethod
    def from_message(cls, message: Any, layer: str = "elevation") -> ElevationMap:
        """Decode a GridMap from rospy, rclpy, rosbags or DDS.

        It is a circular buffer whose rows run towards -x and whose columns run towards -y.
        """
        info, layers = message.info, list(message.layers)
        header = message.header if hasattr(message, "header") else info.header
        if layer not in layers[: len(message.data)]:
            raise unknown("layer", layer, layers[: len(message.data)])
        array = message.data[layers.index(layer)]
        labels, sizes = [dim.label for dim in array.layout.dim], [dim.size for dim in array.layout.dim]
        if sorted(labels) != ["column_index", "row_index"]:
            raise InputError(f"The map's dimensions are labelled {labels}, not column_index and row_index.")
        if math.prod(sizes) > MAX_CELLS:
            raise InputError(f"The map has {sizes[0]} x {sizes[1]} cells; the limit is 4096 x 4096.")
        values = np.asarray(array.data, np.float32)[array.layout.data_offset :]
        if not 0 < len(values) == math.prod(sizes):
            raise InputError(f"The map says that it has {sizes[0]} x {sizes[1]} cells, but holds {len(values)}.")
        buffer = values.reshape(sizes).T if labels[0] == "column_index" else values.reshape(sizes)
        centre, lengths = info.pose.position, np.array([info.length_x, info.length_y])
        fits = (abs(lengths - np.multiply(buffer.shape, info.resolution)) < info.resolution / 2).all()
        if not (fits and math.isfinite(centre.x + centre.y)):
            raise InputError(
                f"The map's {buffer.shape[0]} x {buffer.shape[1]} cells of {info.resolution} m do not make "
                f"{info.length_x} x {info.length_y} m at a finite place."
            )
        turn = info.pose.orientation
        if not math.hypot(turn.x, turn.y, turn.z) < 1e-3:
            raise InputError(
                f"The map's orientation (xyzw) is {turn.x:g}, {turn.y:g}, {turn.z:g}, {turn.w:g}, not the identity. "
                "Publish it along the axes of its frame."
            )
        start = int(message.outer_start_index), int(message.inner_start_index)
        heights = np.roll(buffer, np.negative(start), (0, 1))[::-1, ::-1]
        corner = centre.x - info.length_x / 2, centre.y - info.length_y / 2
        known = np.where(np.isfinite(heights), heights, np.nan)
        return cls(known, corner, info.resolution, header.frame_id.lstrip("/"), seconds(header.stamp))


def seconds(stamp: Any) -> float:
    """A ROS time, as ROS 2 or as rospy has it."""
    return stamp.sec + 1e-9 * stamp.nanosec if hasattr(stamp, "sec") else stamp.to_sec()
