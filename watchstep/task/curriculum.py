"""The curriculum: the terrain level of each environment, the assist force, and annealing."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from watchstep.config import TOP_LEVEL, Config, TerrainConfig
from watchstep.errors import InputError
from watchstep.robot import robot_of
from watchstep.task.buffers import Buffers, RandomStream
from watchstep.terrain import catalog
from watchstep.terrain.height_map import HeightMap
from watchstep.terrain.tile import MARGIN, Tile
from watchstep.terrain.tile_set import TileSet

MAX_TILES = 2000
ASSIST_GONE_AT_LEVEL = 4
MIN_COMMANDED = 0.5
"""An episode that asks for less distance than this says nothing about the level."""


class Episodes(NamedTuple):
    """How the present episode of each environment has gone: [N], in metres."""

    reach: Tensor  # the furthest from the tile's centre
    covered: Tensor  # along the command
    commanded: Tensor  # what perfect tracking gives; after a fall, up to the episode's full length
    fell: Tensor


def promoted(episodes: Episodes, config: TerrainConfig) -> Tensor:
    """Up a level: it went `promote_distance` or, since a slow command cannot, most of the commanded distance."""
    tracked = torch.minimum(episodes.reach, episodes.covered) >= 0.8 * episodes.commanded
    far_enough = (episodes.reach >= config.promote_distance) | (tracked & (episodes.commanded > MIN_COMMANDED))
    return far_enough if config.promote_after_fall else far_enough & ~episodes.fell


def demoted(episodes: Episodes) -> Tensor:
    """Down a level: it covered under half of the commanded distance."""
    return (episodes.covered < 0.5 * episodes.commanded) & (episodes.commanded > MIN_COMMANDED)


def assist_force(config: Config, mean_level: Tensor) -> Tensor:
    """The upward force on the torso, which fades as the mean level rises."""
    lift = config.randomisation.assist * robot_of(config.robot).mass * 9.81
    return lift * (1 - mean_level / ASSIST_GONE_AT_LEVEL).clamp(0, 1)


def annealing(config: Config, env_steps: int) -> float:
    """How far training has annealed: 0 up to a fifth of `ppo.settle_by`, and from there evenly to 1."""
    return min(max((env_steps / config.ppo.settle_by - 0.2) / 0.8, 0.0), 1.0) if config.ppo.settle_by else 0.0


class TileAssignment(Buffers):
    """The tile of each environment. These stay fixed, as in evaluation."""

    tile: Tensor

    def __init__(self, tiles: Sequence[Tile], tile: Tensor, names: Sequence[str]) -> None:
        """`tile` indexes `tiles` for each environment, and `names` names each one's terrain."""
        super().__init__()
        self.tiles, self.names = TileSet(tiles), list(names)
        self.register_buffer("tile", tile)

    @classmethod
    def of(cls, tiles: Mapping[str, Sequence[Tile]], num_envs: int) -> TileAssignment:
        """Deal the environments out evenly over the named terrains, and within each over its tiles."""
        names, groups = list(tiles), list(tiles.values())
        starts = np.cumsum([0] + [len(group) for group in groups])
        turns = [divmod(env, len(groups)) for env in range(num_envs)]
        tile = torch.tensor([starts[kind] + turn % len(groups[kind]) for turn, kind in turns])
        return cls([each for group in groups for each in group], tile, [names[kind] for _, kind in turns])

    def mean_level(self) -> Tensor:
        return torch.full((), float(TOP_LEVEL), device=self.tile.device)

    def advance(self, done: Tensor, episodes: Episodes, rng: RandomStream) -> None:
        """Choose the next tile of the environments that are `done` [N]."""


class Curriculum(TileAssignment):
    """Each environment keeps its kind of terrain, and moves between levels. Past the top it goes to a random one."""

    level: Tensor  # on the paper's scale; warm-up levels are negative
    kind: Tensor
    lowest_tile: Tensor

    def __init__(self, config: Config, height_map: HeightMap | None = None) -> None:
        """`height_map` is what `terrain.file` holds."""
        terrain, num_envs = config.terrain, config.ppo.robots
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
        kind = torch.from_numpy(np.searchsorted(shares / shares[-1], (np.arange(num_envs) + 0.5) / num_envs))
        super().__init__(tiles, kind * len(levels) * terrain.variants, [list(kinds)[k] for k in kind])
        self.config, self.height_map = terrain, height_map
        self.kinds = list(kinds)
        self.register_buffer("kind", kind, persistent=False)
        self.register_buffer("lowest_tile", self.tile.clone(), persistent=False)
        self.register_buffer("level", torch.full((num_envs,), levels[0]))

    def mean_level(self) -> Tensor:
        return self.level.float().mean()

    def keep(self, envs: slice) -> None:
        """Leave out all environments but these: one worker's share."""
        self.names = self.names[envs]
        for name, buffer in list(self.named_buffers()):
            setattr(self, name, buffer[envs].clone())

    def advance(self, done: Tensor, episodes: Episodes, rng: RandomStream) -> None:
        config = self.config
        change = torch.where(promoted(episodes, config), 1, -demoted(episodes).long())
        level = (self.level + change).clamp(min=-config.warmup_levels)
        anywhere, variant = rng.unit(2, len(done))
        level = torch.where(level > TOP_LEVEL, (anywhere * (TOP_LEVEL + 1)).long(), level)
        row = (level + config.warmup_levels) * config.variants
        self.put(done, level=level, tile=self.lowest_tile + row + (variant * config.variants).long())
