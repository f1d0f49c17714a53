"""The terrains of the paper's two benchmarks, in groups. docs/benchmarks.md says what we had to choose ourselves."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

import numpy as np
from numpy.random import Generator

from watchstep.terrain import shapes
from watchstep.terrain.catalog import UNSEEN, tile_rng
from watchstep.terrain.tile import MARGIN, Tile, box

Build = Callable[[float, Generator], Tile]
LOCOMOTION_SIZE, CORRIDOR_SIZE, CORRIDOR_WIDTH = 30.0, 12.0, 1.3
PIT_DEPTH = 2.0


def _unseen(name: str) -> Build:
    return lambda extent, rng: UNSEEN[name].build(extent, 0.5, rng)


LOCOMOTION: dict[str, dict[str, Build]] = {
    "train": {
        "stairs_up": lambda extent, rng: shapes.stairs(extent, +0.175, 0.275),
        "stairs_down": lambda extent, rng: shapes.stairs(extent, -0.175, 0.275),
        "boxes": lambda extent, rng: shapes.boxes(extent, rng, 0.125),
        "rough": lambda extent, rng: shapes.noise(extent, rng, 0.02, 0.10),
        "slope_up": lambda extent, rng: shapes.slope(extent, +0.055),
        "slope_down": lambda extent, rng: shapes.slope(extent, -0.055),
        "stones": lambda extent, rng: shapes.stones(extent, rng, 0.4, 0.1, 0.0, PIT_DEPTH),
        "flat": lambda extent, rng: shapes.flat(extent),
    },
    "ood": {name: _unseen(name) for name in UNSEEN},
}
FLOORS: dict[str, dict[str, Build]] = {
    "sparse": {
        "stones": lambda extent, rng: shapes.stones(extent, rng, 0.2, 0.2, 0.0, PIT_DEPTH),
        "gaps": lambda extent, rng: shapes.gaps(extent, rng, 0.35, 0.45, 0.0),
        "pallets": _unseen("pallets"),
    },
    "stepped": {
        "stairs_up": lambda extent, rng: shapes.stairs(extent, +0.115, 0.3),
        "stairs_down": lambda extent, rng: shapes.stairs(extent, -0.115, 0.3),
        "boxes": lambda extent, rng: shapes.boxes(extent, rng, 0.1),
        "obstacles": lambda extent, rng: shapes.obstacles(extent, rng, 0.15, count=5, lane=CORRIDOR_WIDTH / 2),
    },
    "continuous": {
        "rough": LOCOMOTION["train"]["rough"],
        "noise": _unseen("noise"),
        "slope_up": lambda extent, rng: shapes.slope(extent, +0.055, spacing=0.1),
        "slope_down": lambda extent, rng: shapes.slope(extent, -0.055, spacing=0.1),
        "waves": lambda extent, rng: shapes.waves(extent, 0.15, CORRIDOR_SIZE / 4, spacing=0.1),
        "flat": LOCOMOTION["train"]["flat"],
    },
}
WALLS = ("straight", "pillars", "blocks")


def group_of(groups: dict[str, dict[str, Build]]) -> dict[str, str]:
    """Map each terrain's name to its group's."""
    return {name: group for group, members in groups.items() for name in members}


def locomotion_tile(name: str, seed: int = 0) -> Tile:
    build = LOCOMOTION[group_of(LOCOMOTION)[name]][name]
    return build(LOCOMOTION_SIZE + 2 * MARGIN, tile_rng(f"locomotion/{name}", seed))


def corridor_tile(floor: str, wall: str, seed: int = 0) -> Tile:
    """A strip of `floor` along +x between two walls, with a pit beyond them."""
    rng, extent, half = tile_rng(f"corridor/{floor}/{wall}", seed), CORRIDOR_SIZE + 2 * MARGIN, CORRIDOR_WIDTH / 2
    tile = _strip(FLOORS[group_of(FLOORS)[floor]][floor](extent, rng), half)
    length, pitch, thickness = (0.2, 0.3, 0.2) if wall == "pillars" else (0.5, 0.5, 0.5)
    x = np.arange(-shapes.PLATFORM, extent / 2, pitch)
    centres = tile.cell_centres()
    lane = tile.raster()[:, abs(centres) < half]
    rim = max(float(lane.min()), tile.rim)
    climbs = floor.startswith(("stairs", "slope"))
    floor_height = np.interp(x, centres, lane[:, 0]) if climbs else np.zeros_like(x)
    heights = rng.uniform(1.0, 1.5, (2, len(x))) if wall == "blocks" else rng.uniform(1.5, 2.5)
    bottom = rim - PIT_DEPTH
    y = np.array([[-1], [1]]) * (half + thickness / 2)
    walls = box(x, y, length, thickness, floor_height + heights, bottom)
    pit = shapes.slab(extent, bottom)
    return dataclasses.replace(tile, boxes=np.concatenate([tile.boxes, walls, pit]), rim=rim)


def obstacle_course(
    rise: float = 0.15, gap: float = 0.25, drop: float = 0.3
) -> tuple[Tile, dict[str, tuple[float, float]]]:
    """The paper's Fig. 4 as a lane along +x: stairs, rough ground, a gap and a drop, with the x that each spans."""
    top, edge = 4 * rise, 6 + gap
    x, y = (axis.ravel() for axis in np.meshgrid(np.arange(3.125, 5, 0.25), np.arange(-1.375, 1.5, 0.25)))
    rough = box(x, y, 0.25, 0.25, top + tile_rng("course").uniform(-0.25, 0.25, len(x)) * rise, 0)
    ends = np.array([[-2, 1], [1, 1.3], [1.3, 1.6], [1.6, 1.9], [1.9, 3], [5, 6], [edge, 7.5], [7.5, 11]])
    level = box(ends.mean(axis=1), 0, np.diff(ends)[:, 0], 3, [*rise * np.arange(5), top, top, top - drop], 0)
    sections = {"stairs": (1.0, 1.9), "rough": (3.0, 5.0), "gap": (6.0, edge), "drop": (7.45, 7.55)}
    return shapes.over_holes(22, np.concatenate([level, rough]), PIT_DEPTH), sections


def _strip(tile: Tile, half: float) -> Tile:
    """Cut away all but |y| < `half`. A height field drops at the first vertex past that."""
    if tile.heights is not None:
        y = shapes.vertices(tile.extent, tile.extent / (len(tile.heights) - 1))[1]
        return dataclasses.replace(tile, heights=np.where(abs(y) < half + 0.06, tile.heights, -2 * PIT_DEPTH))
    square, turned = tile.boxes[tile.boxes[:, 6] == 0], tile.boxes[tile.boxes[:, 6] != 0]  # turned ones lie in lanes
    kept = [shapes.crop(square, (-np.inf, -half), (np.inf, half)), turned[abs(turned[:, 1]) < half]]
    return dataclasses.replace(tile, boxes=np.concatenate(kept))
