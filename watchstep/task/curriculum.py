"""Which tile each robot walks on. A robot keeps its kind of terrain and moves between levels."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from watchstep.config import TOP_LEVEL, Config
from watchstep.errors import InputError
from watchstep.task.state import Buffers, Dice
from watchstep.terrain import catalog
from watchstep.terrain.atlas import Atlas
from watchstep.terrain.height_map import HeightMap
from watchstep.terrain.tile import MARGIN, Tile

MAX_TILES = 2000


class Course(Buffers):
    """Fixed tiles, for evaluation: each robot stays on the one it was given."""

    tile: Tensor

    def __init__(self, tiles: Sequence[Tile], tile: Tensor, names: Sequence[str]) -> None:
        """`tile` indexes `tiles` for each robot, and `names` names each robot's terrain."""
        super().__init__()
        self.atlas, self.names = Atlas(tiles), list(names)
        self.register_buffer("tile", tile)

    @classmethod
    def of(cls, tiles: Mapping[str, Sequence[Tile]], robots: int) -> Course:
        """Deal `robots` robots out evenly over the named terrains, and within each over its tiles."""
        names, groups = list(tiles), list(tiles.values())
        starts = np.cumsum([0] + [len(group) for group in groups])
        turns = [divmod(robot, len(groups)) for robot in range(robots)]
        tile = torch.tensor([starts[kind] + turn % len(groups[kind]) for turn, kind in turns])
        return cls([each for group in groups for each in group], tile, [names[kind] for _, kind in turns])

    def mean_level(self) -> Tensor:
        return torch.full((), float(TOP_LEVEL), device=self.tile.device)

    def advance(
        self, done: Tensor, reach: Tensor, covered: Tensor, commanded: Tensor, fell: Tensor, dice: Dice
    ) -> None:
        """Choose the next tile of the robots that are `done` [N], from how their episodes went.

        Args:
            reach: how far from the tile's centre each came.
            covered: its distance along the command.
            commanded: the distance that perfect tracking gives; after a fall, up to the episode's full length.
        """


class Curriculum(Course):
    level: Tensor  # on the paper's scale; warm-up levels are negative
    kind: Tensor
    lowest_tile: Tensor

    def __init__(self, config: Config, height_map: HeightMap | None = None) -> None:
        """`height_map` is what `terrain.file` holds."""
        terrain, robots = config.terrain, config.ppo.robots
        kinds = catalog.resolve(terrain.kinds, height_map.terrain() if height_map else None)
        levels = range(-terrain.warmup_levels, TOP_LEVEL + 1)
        if len(kinds) * len(levels) * terrain.variants > MAX_TILES:
            raise InputError(f"terrain.kinds x levels x terrain.variants is over the limit of {MAX_TILES:,} tiles.")
        tiles = [
            kind.build(
                catalog.TILE_SIZE + 2 * MARGIN,
                catalog.difficulty_of(level, terrain.warmup_levels),
                catalog.tile_rng(name, config.seed, level - levels[0], variant, training=True),
            )
            for name, kind in kinds.items()
            for level in levels
            for variant in range(terrain.variants)
        ]
        shares = np.cumsum([kind.share for kind in kinds.values()])
        kind = torch.from_numpy(np.searchsorted(shares / shares[-1], (np.arange(robots) + 0.5) / robots))
        super().__init__(tiles, kind * len(levels) * terrain.variants, [list(kinds)[k] for k in kind])
        self.config, self.height_map = terrain, height_map
        self.kinds = list(kinds)
        self.register_buffer("kind", kind, persistent=False)
        self.register_buffer("lowest_tile", self.tile.clone(), persistent=False)
        self.register_buffer("level", torch.full((robots,), levels[0]))

    def mean_level(self) -> Tensor:
        return self.level.float().mean()

    def level_by_kind(self) -> dict[str, float]:
        return {name: self.level[self.kind == k].float().mean().item() for k, name in enumerate(self.kinds)}

    def advance(
        self, done: Tensor, reach: Tensor, covered: Tensor, commanded: Tensor, fell: Tensor, dice: Dice
    ) -> None:
        config = self.config
        # A slow command cannot go as far, so there it is enough to go most of the commanded distance.
        asked = commanded > 0.5
        up = (reach >= config.promote_distance) | (asked & (torch.minimum(reach, covered) >= 0.8 * commanded))
        up &= ~fell | config.promote_after_fall
        down = ~up & asked & (covered < 0.5 * commanded)
        level = (self.level + up.long() - down.long()).clamp(min=-config.warmup_levels)
        anywhere, variant = dice.share(2, len(done))
        level = torch.where(level > TOP_LEVEL, (anywhere * (TOP_LEVEL + 1)).long(), level)
        row = (level + config.warmup_levels) * config.variants
        self.put(done, level=level, tile=self.lowest_tile + row + (variant * config.variants).long())
