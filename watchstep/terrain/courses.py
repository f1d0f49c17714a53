"""Obstacle courses: one obstacle on a lane along +x, named for its kind and its size in centimetres, as in `gap_55`."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from numpy.random import Generator

from watchstep.errors import check_range, unknown
from watchstep.terrain import shapes
from watchstep.terrain.tile import Tile, box

EXTENT, DEPTH = 14.0, 2.0
GOAL, LANDING = 4.0, 4.5
"""The x at which a course is crossed, and that at which stones and beams end."""
STEPS, TREAD = 8, 0.3
ROW_WIDTH, ROW_GAP = 0.4, 0.15


def _lane(begin: np.ndarray | float, end: np.ndarray | float, top: object = 0.0, width: float = EXTENT) -> np.ndarray:
    return box((begin + end) / 2, 0, end - begin, width, top, 0)


def _stairs(start: float, rise: float, steps: int) -> np.ndarray:
    edges = np.append(start + TREAD * np.arange(steps), EXTENT / 2)
    return _lane(edges[:-1], edges[1:], rise * np.arange(1, steps + 1))


def _bridge(boxes: np.ndarray) -> np.ndarray:
    return np.concatenate([boxes, _lane(LANDING, EXTENT / 2)])


def _stones(start: float, side: float, rng: Generator) -> np.ndarray:
    """Square stones, in rows that are shifted at random against each other. Smaller stones lie further apart."""
    pitch = side + np.interp(side, [0.2, 0.36], [0.2, 0.14])
    x = np.arange(start + pitch - side / 2, LANDING, pitch)[:, None]
    y = np.arange(-1.5, 1.2, pitch) + rng.uniform(0, pitch, x.shape)
    return _bridge(box(x, y, side, side, 0, 0))


def _stone_row(start: float, length: float, rng: Generator) -> np.ndarray:
    begin = np.arange(start + ROW_GAP, LANDING, length + ROW_GAP)
    return _bridge(_lane(begin, begin + length, width=ROW_WIDTH))


KINDS: dict[str, Callable[[float, float, Generator], np.ndarray]] = {  # the boxes from x = start on, for a size
    "stairs_up": lambda start, rise, rng: _stairs(start, rise, STEPS),
    "stairs_down": lambda start, rise, rng: _stairs(start, -rise, STEPS),
    "stones": _stones,
    "stone_row": _stone_row,
    "beam": lambda start, width, rng: _bridge(_lane(start, LANDING, width=width)),
    "gap": lambda start, length, rng: _lane(start + length, EXTENT / 2),
    "step": lambda start, height, rng: _stairs(start, height, 1),
    "drop": lambda start, height, rng: _stairs(start, -height, 1),
}
COURSES = (
    *("stairs_up_17", "stairs_down_17", "stairs_up_22", "stairs_down_22"),
    *("stones_36", "stones_20", "stone_row_25", "beam_30", "beam_20"),
    *("gap_30", "gap_55", "gap_70", "step_30", "step_45", "drop_40", "drop_60"),
)
"""Those of the obstacles suite."""


def kind_and_size(name: str) -> tuple[str, float]:
    """Split a course's name. The size is in metres."""
    kind, _, size = name.rpartition("_")
    if kind not in KINDS or not size.isdecimal():
        raise unknown("obstacle", name, COURSES)
    check_range(f"The size of {name}, in centimetres,", int(size), 5, 150)
    return kind, int(size) / 100


def course_tile(name: str, rng: Generator) -> Tile:
    """Level ground, and then the obstacle, which begins 0.8 to 1.2 m ahead of the middle."""
    (kind, size), start = kind_and_size(name), rng.uniform(0.8, 1.2)
    return shapes.over_holes(EXTENT, np.concatenate([_lane(-EXTENT / 2, start), KINDS[kind](start, size, rng)]), DEPTH)
