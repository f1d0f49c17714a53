"""Reading the elevation map in patches."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

HeightSource = Callable[[Tensor, Tensor], Tensor]
"""Maps x and y [N, P] in the heading frame to ground height minus base height; NaN is unknown."""


def grid_offsets(rows: int, columns: int) -> Tensor:
    """The cells [rows x columns, 2] of a centred rectangle, back to front and, within a row, right to left."""
    return torch.cartesian_prod(torch.arange(rows) - rows // 2, torch.arange(columns) - columns // 2).float()


class Patches(NamedTuple):
    """K patches of P cells, in the heading frame."""

    centres: Tensor  # [N, K, 2], of the middle cells
    x: Tensor  # [N, K, P], where each height was read
    y: Tensor
    heights: Tensor  # [N, K, P]
    off_map: Tensor  # [N, K, P], True for a cell beyond the map, which holds the height at the map's edge


class PatchSampler(nn.Module):
    """Snaps any number of points to the nearest map cell and reads a patch around each. It holds no state.

    The map is centred on the base and turns with its yaw; cell (i, j) lies at `origin + (i, j) * resolution`.

    Args:
        patch: rows (along x) and columns of a patch, or any pattern of whole-cell offsets [P, 2].
        map_cells: rows and columns of the map, both odd.
        resolution: the side of a cell, in metres.
    """

    offsets: Tensor

    def __init__(
        self, patch: tuple[int, int] | Tensor = (7, 7), map_cells: tuple[int, int] = (33, 21), resolution: float = 0.05
    ) -> None:
        super().__init__()
        if not all(cells % 2 for cells in (*map_cells, *(() if isinstance(patch, Tensor) else patch))):
            raise ValueError("A map and a patch need an odd number of rows and of columns, to have a centre.")
        self.map_cells, self.resolution = tuple(map_cells), resolution
        self.reach = (map_cells[0] // 2, map_cells[1] // 2)
        self.origin = (-self.reach[0] * resolution, -self.reach[1] * resolution)
        offsets = patch if isinstance(patch, Tensor) else grid_offsets(*patch)
        self.register_buffer("offsets", offsets.T.contiguous(), persistent=False)

    def forward(self, heights: Tensor | HeightSource, centres: Tensor) -> Patches:
        """Read patches around `centres` [N, K, 2], from a map [N, X, Y] or straight from a source."""
        source = self.source(heights) if isinstance(heights, Tensor) else heights
        middle = (centres / self.resolution).round()
        x, y = self.points(middle)
        beyond = [(middle[..., k, None] + self.offsets[k]).abs_().gt_(self.reach[k]) for k in range(2)]
        values = source(x.flatten(1), y.flatten(1)).reshape(x.shape)
        return Patches(middle * self.resolution, x, y, values, torch.maximum(*beyond).bool())

    def points(self, middle: Tensor) -> list[Tensor]:
        """The x and the y [N, K, P] that are read for patches around the cells `middle` [N, K, 2]."""
        cells = [middle[..., k, None] + self.offsets[k] for k in range(2)]
        return [at.clamp_(-reach, reach).mul_(self.resolution) for at, reach in zip(cells, self.reach, strict=True)]

    def source(self, heights: Tensor) -> HeightSource:
        """Wrap a map [N, X, Y] as a function of position."""
        if tuple(heights.shape[1:]) != self.map_cells:
            raise ValueError(f"Expected maps of {self.map_cells} cells; got {tuple(heights.shape[1:])}.")

        def read(x: Tensor, y: Tensor) -> Tensor:
            i, j = ((at / self.resolution).round() + reach for at, reach in zip((x, y), self.reach, strict=True))
            return heights.flatten(1).gather(1, (i * self.map_cells[1] + j).nan_to_num().long())

        return read
