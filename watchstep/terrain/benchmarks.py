"""The terrains of the paper's two benchmarks, in groups. docs/benchmarks.md says what we had to choose ourselves."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

import numpy as np
from numpy.random import Generator

from watchstep.terrain import shapes
from watchstep.terrain.catalog import UNSEEN, tile_rng
from watchstep.terrain.tile import MARGIN, RASTER, THICKNESS, Tile, box, half_extents

Build = Callable[[float, Generator], Tile]
Range = tuple[float, float]
LOCOMOTION_SIZE, CORRIDOR_SIZE, CORRIDOR_WIDTH = 30.0, 8.0, 1.3
CORRIDOR_START, CORRIDOR_LENGTH = 0.5, 4.0
"""The x at which a corridor's level platform ends, and that at which the corridor is crossed."""
PIT_DEPTH, SHALLOW_PIT_DEPTH = 2.0, 1.0


def _unseen(name: str) -> Build:
    return lambda extent, rng: UNSEEN[name].build(extent, 0.5, rng)


def _pyramid(extent: float, rise: float) -> Tile:
    """Nine square steps, the last of them 3 m from the middle, and level ground beyond."""
    edges = np.append(np.linspace(0.8, 3.0, 9), extent / 2)
    steps = [shapes.ring(edges[k], edges[k + 1], rise * (k + 1), rise * (k + 1) - THICKNESS) for k in range(9)]
    return Tile(extent, np.concatenate([shapes.slab(2 * edges[0]), *steps]))


def _pallets(extent: float, rng: Generator) -> Tile:
    """Rows of plots 5 cm apart. Each holds a slightly smaller pallet, turned and shifted as far as the plot allows."""
    gap, platform, count = 0.05, 1.5, int(extent / 0.3)
    plot = np.stack(np.broadcast_arrays(rng.uniform(0.25, 0.375, (count, count)), rng.uniform(0.25, 0.375, (count, 1))))
    centre = np.stack([(plot[0] + gap).cumsum(1), (plot[1] + gap).cumsum(0)]) - plot / 2 - gap - extent / 2
    kept = (abs(centre) - plot / 2 > platform / 2 + gap).any(0) & (abs(centre) < extent / 2).all(0)
    plot, centre = plot[:, kept], centre[:, kept]
    size = plot * rng.uniform(0.85, 1, plot.shape[1])
    room = (np.arcsin(np.minimum(plot / np.hypot(*size), 1)) - np.arctan2(size, size[::-1])).min(0)
    pallets = box(
        centre[0], centre[1], size[0], size[1], rng.uniform(-0.05, 0.05, len(room)), 0, rng.uniform(-room, room)
    )
    pallets[:, :2] += rng.uniform(-1, 1, (len(room), 2)) * (plot.T / 2 - half_extents(pallets))
    return shapes.over_holes(extent, np.concatenate([shapes.slab(platform), pallets]), SHALLOW_PIT_DEPTH)


LOCOMOTION: dict[str, dict[str, Build]] = {
    "train": {
        "stairs_up": lambda extent, rng: _pyramid(extent, +0.175),
        "stairs_down": lambda extent, rng: _pyramid(extent, -0.175),
        "boxes": lambda extent, rng: shapes.boxes(extent, rng, 0.125),
        "rough": lambda extent, rng: shapes.noise(extent, rng, 0.02, 0.10),
        "slope_up": lambda extent, rng: shapes.slope(extent, +0.055),
        "slope_down": lambda extent, rng: shapes.slope(extent, -0.055),
        "stones": lambda extent, rng: shapes.stones(extent, rng, 0.4, 0.1, 0.0, PIT_DEPTH),
        "flat": lambda extent, rng: shapes.flat(extent),
    },
    "ood": {name: _unseen(name) for name in UNSEEN} | {"pallets": _pallets},
}


def _spans(rng: Generator, start: float, length: Range, gap: Range = (0, 0)) -> tuple[np.ndarray, np.ndarray]:
    """The middles and lengths of stretches laid one after another from `start`, to well past a corridor's end."""
    lengths, gaps = (rng.uniform(*limits, int(CORRIDOR_SIZE / (length[0] + gap[0]))) for limits in (length, gap))
    return start + (lengths + gaps).cumsum() - gaps - lengths / 2, lengths


def _platform(extent: float) -> np.ndarray:
    return shapes.crop(shapes.slab(extent), (-np.inf, -np.inf), (CORRIDOR_START, np.inf))


def _sparse(extent: float, ground: np.ndarray, depth: float = SHALLOW_PIT_DEPTH) -> Tile:
    ahead = shapes.crop(ground, (CORRIDOR_START, -np.inf), (extent / 2, np.inf))
    return shapes.over_holes(extent, np.concatenate([_platform(extent), ahead]), depth)


def _stone_floor(extent: float, rng: Generator) -> Tile:
    return _sparse(extent, box(*shapes.lattice(extent, 0.4), 0.2, 0.2, 0, 0), PIT_DEPTH)


def _gap_floor(extent: float, rng: Generator) -> Tile:
    x, length = _spans(rng, CORRIDOR_START, (0.3, 0.6), (0.35, 0.35))
    return _sparse(extent, box(x, 0, length, extent, rng.uniform(-0.05, 0.05, len(x)), 0))


def _pallet_floor(extent: float, rng: Generator) -> Tile:
    (x, length), (y, width) = (_spans(rng, 0, (0.25, 0.5), (0.05, 0.05)) for _ in "xy")
    left = box(x[:, None], y, length[:, None], width, rng.uniform(-0.05, 0.05, (len(x), len(y))), 0)
    return _sparse(extent, np.concatenate([left, left * [1, -1, 1, 1, 1, 1, 1]]))


def _obstacle_floor(extent: float, rng: Generator) -> Tile:
    x, length = _spans(rng, CORRIDOR_START, (0.5, 1.0), (1.0, 2.0))
    bars = box(x, 0, length, extent, rng.uniform(0.1, 0.2, len(x)), -THICKNESS)
    return Tile(extent, np.concatenate([shapes.slab(extent), bars[x < extent / 2]]))


def _block_floor(width: Range, height: Range) -> Build:
    """Touching blocks in rows, the same to the left and the right, as a height field of 2.5 cm cells."""

    def build(extent: float, rng: Generator) -> Tile:
        def numbers(at: np.ndarray) -> np.ndarray:
            middles, lengths = _spans(rng, -RASTER / 2, width)
            return np.searchsorted(middles + lengths / 2, abs(at))

        x = shapes.vertices(extent, RASTER)[0].ravel()
        tops = rng.uniform(*height, (len(x), len(x)))
        heights = np.stack([tops[row, numbers(x)] for row in range(len(x))])[numbers(x)]
        return Tile(extent, heights=heights * (x[:, None] > CORRIDOR_START))

    return build


def _faded(
    extent: float, height: Callable[[np.ndarray], np.ndarray | float], start: float, before: float
) -> np.ndarray:
    """A height field that is `before` up to x = `start` and then `height(x)`, fading to zero over the last metre."""
    x, y = shapes.vertices(extent, 0.05)
    return np.where(x > start + 1e-9, height(x) * np.clip(CORRIDOR_LENGTH - x, 0, 1), before) + 0 * y


def _smooth_floor(height: Callable[[np.ndarray], np.ndarray]) -> Build:
    return lambda extent, rng: Tile(extent, heights=_faded(extent, height, CORRIDOR_START, 0))


def _stair_floor(extent: float, rise: float) -> Tile:
    """Five steps, a landing, and a ramp back to zero. Before the ramp, its height field lies buried."""
    edges = np.append(CORRIDOR_START + 0.3 * np.arange(5), CORRIDOR_LENGTH - 1)
    steps = box((edges[:-1] + edges[1:]) / 2, 0, np.diff(edges), extent, rise * np.arange(1, 6), -THICKNESS)
    ramp = _faded(extent, lambda x: 5 * rise, edges[-1] - 0.01, -THICKNESS)
    return Tile(extent, np.concatenate([_platform(extent), steps]), ramp)


FLOORS: dict[str, dict[str, Build]] = {
    "sparse": {"stones": _stone_floor, "gaps": _gap_floor, "pallets": _pallet_floor},
    "stepped": {
        "stairs_up": lambda extent, rng: _stair_floor(extent, +0.115),
        "stairs_down": lambda extent, rng: _stair_floor(extent, -0.115),
        "boxes": _block_floor((0.1, 0.25), (0, 0.2)),
        "obstacles": _obstacle_floor,
    },
    "continuous": {
        "rough": _block_floor((RASTER, RASTER), (-0.06, 0.06)),
        "noise": _block_floor((0.1, 0.1), (-0.15, 0.15)),
        "slope_up": _smooth_floor(lambda x: +0.11 * (x - CORRIDOR_START)),
        "slope_down": _smooth_floor(lambda x: -0.11 * (x - CORRIDOR_START)),
        "waves": _smooth_floor(lambda x: 0.25 * np.sin(2 * np.pi * x / 7.5)),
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
    climbs = floor.startswith(("stairs", "slope", "waves"))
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
    heights = tile.heights
    if heights is not None:
        y = shapes.vertices(tile.extent, tile.extent / (len(heights) - 1))[1]
        heights = np.where(abs(y) < half + 1e-6, heights, -2 * PIT_DEPTH)
    return dataclasses.replace(tile, boxes=shapes.crop(tile.boxes, (-np.inf, -half), (np.inf, half)), heights=heights)
