"""Terrain seen from above."""

from __future__ import annotations

from collections.abc import Mapping

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.figure import Figure

from watchstep.terrain.tile import RASTER, Tile

Window = tuple[float, float, float, float]
GROUND = LinearSegmentedColormap.from_list("ground", ["#8f8672", "#f7f3e8"]).with_extremes(
    under="#2b2b2b", over="#7a4b2a"
)


def draw_tile(
    tile: Tile, ax: Axes, window: Window | None = None, colorbar: bool = True, lane: float = np.inf
) -> tuple[float, float]:
    """Draw the heights within `window` (x0, x1, y0, y1). Holes are black.

    Returns the range of the walkable ground, which is that within `lane` of y = 0. Walls beyond it are brown.
    """
    centres = tile.cell_centres()
    x0, x1, y0, y1 = window or (-np.inf, np.inf, -np.inf, np.inf)
    along, across = (centres >= x0) & (centres <= x1), (centres >= y0) & (centres <= y1)
    grid = np.maximum(tile.raster()[along][:, across], -100)
    in_lane = abs(centres[across]) < lane
    walkable = grid[(grid >= tile.rim - 1e-3) & in_lane]
    low, high = (float(walkable.min()), float(walkable.max())) if walkable.size else (0.0, 0.0)
    grid[~in_lane & (grid > np.maximum(grid[:, in_lane].max(axis=1, keepdims=True), low) + 0.5)] = high + 100
    grid[~in_lane & (grid < low)] = -100
    pad = max(0.05 - (high - low) / 2, 1e-3)
    x, y, half = centres[along], centres[across], RASTER / 2
    image = ax.imshow(
        grid.T,
        origin="lower",
        extent=(x[0] - half, x[-1] + half, y[0] - half, y[-1] + half),
        cmap=GROUND,
        vmin=low - pad,
        vmax=high + pad,
    )
    ax.set(xlabel="x (m)", ylabel="y (m)")
    ax.grid(False)
    if colorbar:
        ax.figure.colorbar(image, ax=ax, label="height (m)", shrink=0.8)
    return low, high


def gallery(tiles: Mapping[str, Tile], window: Window | None = None, columns: int = 5, lane: float = np.inf) -> Figure:
    """Many tiles side by side, each titled with its name and the range of its walkable heights."""
    columns = min(columns, max(len(tiles), 3))
    rows = -(-len(tiles) // columns)
    shape = (window[3] - window[2]) / (window[1] - window[0]) if window else 1
    size = (12, rows * (12 / columns * shape + 0.4) + 0.3)
    figure, axes = plt.subplots(rows, columns, figsize=size, sharex=True, sharey=True, squeeze=False)
    for index, (ax, (name, tile)) in enumerate(zip(axes.flat, tiles.items(), strict=False)):
        low, high = draw_tile(tile, ax, window, colorbar=False, lane=lane)
        ax.set_title(f"{name}\n{low + 0:+.2f} to {high + 0:+.2f} m", fontsize=9)
        lowest = index + columns >= len(tiles)
        ax.set(xlabel="x (m)" if lowest else "", ylabel="" if index % columns else "y (m)")
        ax.tick_params(labelbottom=lowest)
        ax.locator_params(nbins=6, steps=[1, 2, 10])
    for ax in axes.flat[len(tiles) :]:
        ax.remove()
    return figure
