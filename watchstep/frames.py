"""Frames and rotations, for numpy arrays and torch tensors alike.

A name's suffix gives its frame: `_w` the world (z up, origin at the start of the robot's tile), `_b` the
base (the pelvis), and `_h` the heading frame, which sits at the base and turns with its yaw only, x forward
and y left. Quaternions are wxyz. A yaw is carried as its (cos, sin) pair.
"""

from __future__ import annotations

import math
from typing import Any, TypeVar

Array = TypeVar("Array", bound=Any)


def heading(quat: Array) -> tuple[Array, Array]:
    """Return (cos, sin) of the yaw: the direction of the base's x axis, seen from above."""
    w, x, y, z = (quat[..., i] for i in range(4))
    cos, sin = w * w + x * x - y * y - z * z, 2 * (w * z + x * y)
    length = (cos * cos + sin * sin + 1e-12) ** 0.5
    return cos / length, sin / length


def gravity_direction(quat: Array) -> tuple[Array, Array, Array]:
    """Return the components of the world's -z axis in the base frame."""
    w, x, y, z = (quat[..., i] for i in range(4))
    return 2 * (w * y - x * z), -2 * (y * z + w * x), x * x + y * y - w * w - z * z


def rotate(x: Array, y: Array, cos: Any, sin: Any) -> tuple[Array, Array]:
    """Turn points about z: heading frame to world. Pass `-sin` for the way back."""
    return cos * x - sin * y, sin * x + cos * y


def wrap_angle(angle: Array) -> Array:
    """Return the same angle in [-pi, pi)."""
    return (angle + math.pi) % (2 * math.pi) - math.pi
