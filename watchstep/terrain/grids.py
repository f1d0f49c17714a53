"""The heights in a table of numbers, told from its coordinates and its no-data marks."""

from __future__ import annotations

from itertools import combinations
from pathlib import Path

import numpy as np

from watchstep.errors import InputError
from watchstep.spreadsheets import Table
from watchstep.units import LENGTH, parse_heading, symbol

MAX_CELLS = 4096 * 4096
NO_DATA = [999, 8888, 9999, 99999, 999999, 9999999, 32767, 32768, 65535, 2**31 - 1, 2**31, 2**32 - 1]
"""What programs write for an unknown cell, with either sign and any decimals. Anything past 1e10 counts too."""
AXES = {
    "x": {"x", "east", "easting", "lon", "longitude"},
    "y": {"y", "north", "northing", "lat", "latitude"},
    "z": {"z", "h", "height", "elevation", "elev", "altitude", "alt"},
}


def check_shape(path: Path, shape: tuple[int, ...]) -> None:
    """Refuse anything but a grid within the size limit."""
    if len(shape) != 2 or min(shape) < 2:
        raise InputError(f"{path} must be a grid of at least 2 x 2 heights; its shape is {shape}.")
    if shape[0] * shape[1] > MAX_CELLS:
        raise InputError(f"{path} has {shape[0]} x {shape[1]} cells; the limit is 4096 x 4096.")


def grid_of_heights(path: Path, table: Table, cell_size: float, height_scale: float) -> np.ndarray:
    """A table's heights in its own unit, as a picture from above, with NaN for unknown cells.

    The table is a grid, with or without coordinates along its top and left edges, or a list of x, y, z points.
    """
    check_shape(path, table.values.shape)
    if np.isinf(table.values).any():
        raise InputError(f"{path} holds an infinite height.")
    axes = [_axis(heading) for heading in table.header]
    for heading, axis in zip(table.header, axes, strict=True):
        if axis not in ("x", "y"):
            _check_unit(path, heading, height_scale)
    points = _points(path, table.values, axes)
    if points is not None:
        return _without_no_data(_rasterise(path, points, cell_size), height_scale)
    values, has_y = table.values, "y" in axes and len(axes) == table.values.shape[1]
    if has_y:
        values = np.column_stack([values[:, axes.index("y")], np.delete(values, axes.index("y"), axis=1)])
    heights = _without_labels(path, values, cell_size, first_is_y=has_y)
    for name, grid in (("row", heights), ("column", heights.T)):
        if len(grid) > 2 and grid.shape[1] > 4 and _are_labels(grid[::-1], cell_size):
            raise InputError(f"The last {name} of {path} looks like labels or coordinates. Save the heights alone.")
    return _without_no_data(heights, height_scale)


def _axis(heading: str) -> str | None:
    """The axis that a heading such as `X [m]` or `pos_x` names."""
    last_word = parse_heading(heading).name.rpartition("_")[2]
    return next((axis for axis, names in AXES.items() if last_word in names), None)


def _check_unit(path: Path, heading: str, height_scale: float) -> None:
    name, units, _ = parse_heading(heading)
    if name.rpartition("_")[2].isdigit() and not name.startswith(("z", "h")):
        return  # a length, as in "cells of 10 cm"
    for unit in units:
        metres = LENGTH.get(symbol(unit), height_scale)
        if not np.isclose(metres, height_scale):
            raise InputError(
                f"{path} gives its unit as {unit} in {heading!r}, so height_scale must be {metres:g}, "
                f"not {height_scale:g}."
            )


def _without_no_data(heights: np.ndarray, height_scale: float) -> np.ndarray:
    """A no-data number is unknown where it lies far from the other heights: 999 mm may well be a height."""
    marked = np.isin(np.trunc(abs(heights)), NO_DATA) | (abs(heights) > 1e10)
    others = heights[~marked & ~np.isnan(heights)]
    if others.size:
        margin = max(np.ptp(others), 0.5 / height_scale)
        marked &= (heights < others.min() - margin) | (heights > others.max() + margin)
    return np.where(marked, np.nan, heights)


def _points(path: Path, values: np.ndarray, axes: list[str | None]) -> np.ndarray | None:
    """The table as points [N, 3] if it is a list of them, going by its header or else by its numbers."""
    if len(axes) == values.shape[1] and "x" in axes and "y" in axes:
        others = [column for column, axis in enumerate(axes) if axis not in ("x", "y")]
        if "z" not in axes and len(others) != 1:
            raise InputError(f"{path} lists points by their x and y coordinates, but no column is headed z.")
        return values[:, [axes.index("x"), axes.index("y"), axes.index("z") if "z" in axes else others[0]]]
    columns = values if len(values) < values.shape[1] else values.T
    if len(columns) not in range(3, 8) or columns.shape[1] < 6:
        return None
    pair = next((pair for pair in combinations(range(len(columns)), 2) if _is_lattice(columns[list(pair)])), None)
    if pair and len(columns) == 3:
        return columns[[*pair, 3 - sum(pair)]].T
    if pair or _is_scatter(*columns[:3]):
        raise InputError(
            f"{path} looks like a list of points with their coordinates, not a grid of heights. "
            "Points must lie on a regular grid, in columns headed x, y and z."
        )
    return None


def _is_lattice(xy: np.ndarray) -> bool:
    """Whether two columns [2, N] go through most combinations of their values, once each."""
    nx, ny = (len(np.unique(column)) for column in xy)
    if min(nx, ny) < 2 or nx * ny > 2 * xy.shape[1] - 1:
        return False
    distinct = np.unique(xy, axis=1).shape[1]
    # In a long list, points may be repeated; in a short table, few values meet in every combination by chance.
    return distinct == xy.shape[1] or (min(nx, ny) > 4 and distinct >= xy.shape[1] / 2 and distinct > 0.9 * nx * ny)


def _is_scatter(x: np.ndarray, y: np.ndarray, z: np.ndarray) -> bool:
    """Whether two columns range widely and independently, beside a third that does not."""
    return len(x) >= 20 and min(x.std(), y.std()) > 2 * z.std() > 0 and abs(np.corrcoef(x, y)[0, 1]) < 0.5


def _rasterise(path: Path, points: np.ndarray, cell_size: float) -> np.ndarray:
    points = points[~np.isnan(points[:, :2]).any(axis=1)]
    column, row = (_cell_indices(path, points[:, axis], cell_size) for axis in (0, 1))
    shape = (int(row.max()) + 1, int(column.max()) + 1)
    check_shape(path, shape)
    heights = np.full(shape, np.nan)
    heights[row, column] = points[:, 2]
    if not np.array_equal(heights[row, column], points[:, 2], equal_nan=True):
        raise InputError(f"{path} lists two points with the same x and y coordinates, and different heights.")
    return heights[::-1]


def _cell_indices(path: Path, coordinates: np.ndarray, cell_size: float) -> np.ndarray:
    """The cell of each coordinate along one axis, from 0 at the lowest."""
    steps = np.diff(np.unique(coordinates))
    steps = steps[steps > 1e-3 * cell_size]
    if spacing := len(steps) and _spacing(np.median(steps), cell_size):
        cells = (coordinates - coordinates.min()) / spacing
        if abs(cells - cells.round()).max() < 0.25:
            return cells.round().astype(int)
    raise InputError(
        f"{path} holds coordinates that are not evenly spaced by the cell_size of {cell_size:g} m. "
        "Correct cell_size, or save a regular grid of the heights alone."
    )


def _spacing(step: float, cell_size: float) -> float | None:
    """The size of a cell in m, cm, mm or cells, whichever `step` is."""
    sizes = (cell_size, 100 * cell_size, 1000 * cell_size, 1)
    return next((size for size in sizes if np.isclose(abs(step), size, rtol=0.05)), None)


def _without_labels(path: Path, values: np.ndarray, cell_size: float, first_is_y: bool) -> np.ndarray:
    """Drop a first row of x and a first column of y, and turn the grid as they say."""
    top, left = (_are_labels(grid[:, 1:], cell_size) for grid in (values, values.T))
    if np.isnan(values[0, 0]) and (top or left):  # an empty corner: the other edge only has to count
        top, left = _step(values[0, 1:]) != 0, _step(values[1:, 0]) != 0
    if not (top and left):
        top, left = (_are_labels(grid, cell_size) for grid in (values, values.T))
    left |= first_is_y
    heights = values[int(top) :, int(left) :]
    edges = [("row", top, values[0, int(left) :], 1), ("column", left, values[int(top) :, 0], 0)]
    for name, labelled, labels, axis in edges:
        if not labelled:
            continue
        if np.isnan(labels).any() or (len(labels) < 4 and not (first_is_y or (top and left))):
            raise InputError(f"The first {name} of {path} looks like labels or coordinates. Save the heights alone.")
        cells = _cell_indices(path, labels, cell_size)
        if (abs(np.diff(cells)) != 1).any():
            raise InputError(f"The coordinates in the first {name} of {path} skip or repeat a cell.")
        numbered = labels[0] in (0, 1) and labels[1] == labels[0] + 1 and not first_is_y
        rising = cells[0] == 0
        if not numbered and rising == (name == "column"):
            heights = np.flip(heights, axis)
    return heights


def _step(edge: np.ndarray) -> float:
    """What a line of numbers counts in, if it runs one way and mostly in equal steps; or else 0."""
    steps = np.diff(edge[~np.isnan(edge)])
    if len(steps) < 2 or not ((steps > 0).all() or (steps < 0).all()):
        return 0
    step = np.median(steps)
    return step if np.isclose(steps, step, rtol=0.05).mean() > 0.7 else 0


def _are_labels(grid: np.ndarray, cell_size: float) -> bool:
    """Whether a grid's first row counts evenly, and is not just the edge of a slope that the next rows continue."""
    step = _step(grid[0])
    if not step or (grid.shape[1] < 5 and not _spacing(step, cell_size)):
        return False
    known = grid[1:][~np.isnan(grid[1:]).all(axis=1)]
    edge, *below = np.diff([grid[0], *known[:2]], axis=1)
    if len(below) == 2:
        below[1] = 2 * below[0] - below[1]  # on a twisted slope, the steps change steadily from row to row
    for steps in below:
        errors = abs(steps - edge)
        if (errors < 0.1 * abs(step)).sum() >= np.isfinite(errors).sum() / 2:
            return False
    return True
