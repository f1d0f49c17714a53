"""A robot's elevation map, drawn so that its orientation can be checked."""

from __future__ import annotations

import matplotlib as mpl
from matplotlib.figure import Figure

from watchstep.deploy.maps import ElevationMap


def draw_map(ground: ElevationMap) -> Figure:
    """From above, with x to the right and y up. Unknown cells are light grey."""
    figure = Figure(figsize=(6.5, 5.5), layout="constrained")
    ax, colours = figure.subplots(), mpl.colormaps["viridis"].with_extremes(bad="0.88")
    image = ax.imshow(ground.heights.T, origin="lower", extent=ground.bounds, cmap=colours, interpolation="nearest")
    ax.set_title(f"frame {ground.frame}; {100 * ground.resolution:g} cm cells; grey is unknown", parse_math=False)
    ax.set(xlabel="x (m)", ylabel="y (m)")
    ax.grid(False)
    figure.colorbar(image, label="height (m)")
    return figure
