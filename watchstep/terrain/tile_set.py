"""Many tiles of one size, with their height grids stacked for lookups by a whole batch of environments."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from watchstep.errors import InputError
from watchstep.terrain.tile import RASTER, Tile

BOTTOMLESS = -100.0
"""The height read where a tile has no ground at all."""


class TileSet:
    """The tiles of a task. Each has its own world frame, so robots never meet and no coordinate grows large."""

    def __init__(self, tiles: Sequence[Tile]) -> None:
        self.tiles = list(tiles)
        self.extent = tiles[0].extent
        if any(tile.extent != self.extent for tile in tiles):
            raise ValueError("All the tiles of a set must have the same extent.")
        self.cells = len(tiles[0].cell_centres()) + 2  # with a border of NaN, where off-tile lookups land
        if len(tiles) * self.cells**2 >= 2**31:
            raise InputError("The tiles' height grids would take over 8 GB. Use fewer kinds, variants or episodes.")
        # numpy asks for huge pages, in which scattered lookups are quicker.
        self.grids = torch.from_numpy(np.full((len(tiles), self.cells, self.cells), np.nan, np.float32))
        for grid, tile in zip(self.grids, tiles, strict=True):
            grid[1:-1, 1:-1] = torch.from_numpy(tile.raster()).clamp(min=BOTTOMLESS)
        self.rim = torch.tensor([tile.rim for tile in tiles], dtype=torch.float32)
        self.start_radius = torch.tensor([tile.start_radius for tile in tiles], dtype=torch.float32)
        self.push_scale = torch.tensor([tile.push_scale for tile in tiles], dtype=torch.float32)
        self.lane = torch.tensor([tile.lane for tile in tiles])
        self.has_lanes = bool(self.lane.any())

    def to(self, device: str) -> None:
        vars(self).update({name: part.to(device) for name, part in vars(self).items() if isinstance(part, Tensor)})

    def height(self, tile: Tensor, x_w: Tensor, y_w: Tensor) -> Tensor:
        """The ground's height at points [N, P] on the tiles [N]; NaN beyond a tile's edge."""
        i, j = ((at / RASTER).add_(self.cells / 2).nan_to_num_().clamp_(0, self.cells - 1).int() for at in (x_w, y_w))
        index = j.add_(i.add_(tile.int()[:, None] * self.cells), alpha=self.cells)
        return self.grids.view(-1).index_select(0, index.flatten()).view(index.shape)  # three times as fast as `take`
