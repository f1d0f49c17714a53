"""Kinds of ground, by their dimensions in metres. Each has a level platform at the centre, at height zero."""

from __future__ import annotations

import numpy as np
from numpy.random import Generator

from watchstep.terrain.tile import MARGIN, THICKNESS, Tile, box

PLATFORM = 2.0


def slab(side: float, top: float = 0.0, bottom: float | None = None) -> np.ndarray:
    return box(0, 0, side, side, top, top - THICKNESS if bottom is None else bottom)


def ring(inner: float, outer: float, top: float, bottom: float) -> np.ndarray:
    """Four boxes that fill the square frame between two half-widths."""
    middle, width = (inner + outer) / 2, outer - inner
    sides = np.array([-middle, middle])
    return np.concatenate([box(sides, 0, width, 2 * outer, top, bottom), box(0, sides, 2 * inner, width, top, bottom)])


def lattice(extent: float, pitch: float) -> tuple[np.ndarray, np.ndarray]:
    """The x and y of a square grid with a point at the origin, covering the tile."""
    count = np.ceil(extent / 2 / pitch - 0.5)
    x, y = np.meshgrid(*[np.arange(-count, count + 1) * pitch] * 2, indexing="ij")
    return x.ravel(), y.ravel()


def crop(boxes: np.ndarray, low: tuple[float, float], high: tuple[float, float]) -> np.ndarray:
    """The parts of axis-aligned boxes that lie between two corners."""
    first, last = np.maximum(boxes[:, :2] - boxes[:, 2:4] / 2, low), np.minimum(boxes[:, :2] + boxes[:, 2:4] / 2, high)
    return np.column_stack([(first + last) / 2, last - first, boxes[:, 4:]])[(last - first > 0.02).all(axis=1)]


def clear_platform(boxes: np.ndarray) -> np.ndarray:
    """Cut the platform's square out of axis-aligned boxes."""
    edge, far = PLATFORM / 2, np.inf
    on_it = (abs(boxes[:, :2]) - boxes[:, 2:4] / 2 < edge).all(axis=1)
    around = [
        ((edge, -far), (far, far)),
        ((-far, -far), (-edge, far)),
        ((-edge, edge), (edge, far)),
        ((-edge, -far), (edge, -edge)),
    ]
    return np.concatenate([boxes[~on_it], *(crop(boxes[on_it], low, high) for low, high in around)])


def over_holes(extent: float, ground: np.ndarray, depth: float, safety_floor: float | None = None) -> Tile:
    """Stand `ground` in a pit `depth` below its lowest top. A safety floor, that far down, is felt but not seen."""
    lowest = float(ground[:, 4].min())
    ground = ground.copy()
    ground[:, 5] = lowest - depth
    boxes = np.concatenate([ground, slab(extent, lowest - depth)])
    unmapped = boxes[:0] if safety_floor is None else slab(extent, lowest - safety_floor)
    return Tile(extent, boxes, unmapped=unmapped, rim=lowest)


def flat(extent: float) -> Tile:
    return Tile(extent, slab(extent))


def stairs(extent: float, rise: float, tread: float) -> Tile:
    """Square steps leading away from the platform: up for a positive rise, down for a negative one."""
    edges = np.append(np.arange(PLATFORM / 2, extent / 2 - 1e-6, tread), extent / 2)
    tops = rise * np.arange(1, len(edges))
    steps = [ring(a, b, top, top - THICKNESS) for a, b, top in zip(edges, edges[1:], tops, strict=False)]
    return Tile(extent, np.concatenate([slab(PLATFORM), *steps]))


def stones(
    extent: float,
    rng: Generator,
    width: float,
    gap: float,
    height: float,
    depth: float,
    safety_floor: float | None = None,
) -> Tile:
    """Square stones at heights within +-`height`, in rows that are shifted at random against each other."""
    pitch = width + gap
    x, y = lattice(extent + 2 * pitch, pitch)
    rows = np.unique(x, return_inverse=True)[1]
    x, y = x + rng.uniform(-0.5, 0.5) * pitch, y + rng.uniform(-0.5, 0.5, rows.max() + 1)[rows] * pitch
    field = clear_platform(box(x, y, width, width, rng.uniform(-height, height, len(x)), 0))
    return over_holes(extent, np.concatenate([slab(PLATFORM), field]), depth, safety_floor)


def boxes(extent: float, rng: Generator, height: float, width: float = 0.45) -> Tile:
    """A grid of touching boxes at heights within +-`height`."""
    x, y = lattice(extent, width)
    bottom = -height - THICKNESS
    field = clear_platform(box(x, y, width, width, rng.uniform(-height, height, len(x)), bottom))
    return Tile(extent, np.concatenate([slab(PLATFORM, 0, bottom), field]))


def moat(extent: float, step: float, gap: float, depth: float, safety_floor: float | None = None) -> Tile:
    """A gap around the platform, and beyond it ground `step` higher (a pit) or lower (a raised platform)."""
    ground = np.concatenate([slab(PLATFORM), ring(PLATFORM / 2 + gap, extent / 2, step, 0)])
    return over_holes(extent, ground, depth, safety_floor)


def gaps(extent: float, rng: Generator, gap: float, width: float, height: float, depth: float = 2.0) -> Tile:
    """Square rings of ground, `width` wide and `gap` apart, at heights within +-`height`."""
    inner = np.arange(PLATFORM / 2 + gap, extent / 2, gap + width)
    rings = [ring(edge, edge + width, rng.uniform(-height, height), 0) for edge in inner]
    return over_holes(extent, np.concatenate([slab(PLATFORM), *rings]), depth)


def walkway(extent: float, pieces: list[tuple[float, float, float, float]], safety_floor: float | None) -> Tile:
    """Boxes along +x from the platform's edge, over a pit. Each piece is (gap before it, length, width, height)."""
    gap, length, width, top = np.array(pieces).T
    x = PLATFORM / 2 + (gap + length).cumsum() - length / 2
    ground = box(x, 0, length, width, top, 0)[x - length / 2 < extent / 2]
    return over_holes(extent, np.concatenate([slab(PLATFORM), ground]), 2.0, safety_floor)


def hurdles(extent: float, rng: Generator, height: float) -> Tile:
    """Thin square rings on level ground, about a metre apart and up to `height` high."""
    edges = np.arange(PLATFORM / 2 + 0.1, extent / 2, 1.1)
    rings = [ring(edge, edge + rng.uniform(0.06, 0.16), height * rng.uniform(0.6, 1), -0.1) for edge in edges]
    return Tile(extent, np.concatenate([slab(extent), *rings]))


def pallets(extent: float, rng: Generator, turn: float, height: float, depth: float = 2.0) -> Tile:
    """Planks 0.25 to 0.375 wide, each turned by up to `turn` radians, laid in lanes with gaps of 5 cm or more."""
    lane, gap = 0.65, 0.05
    lanes = (np.arange(-np.ceil(extent / 2 / lane), np.ceil(extent / 2 / lane)) + 0.5)[:, None] * lane
    shape = (2, len(lanes), int(extent / 2 / 0.3))  # forwards and backwards from the middle of each lane
    width, yaw = rng.uniform(0.25, 0.375, shape), rng.uniform(-turn, turn, shape)
    length = (lane - gap - width * abs(np.sin(yaw))) / np.cos(yaw)
    room = width * np.cos(yaw) + length * abs(np.sin(yaw)) + gap
    x = np.where(abs(lanes) < 2 * lane, PLATFORM / 2 + gap / 2, 0) + room.cumsum(-1) - room / 2
    x[1] *= -1
    planks = box(x, lanes, width, length, rng.uniform(-height, height, shape), 0, yaw)
    platform = box(0, 0, PLATFORM, 4 * lane - gap, 0, 0)
    return over_holes(extent, np.concatenate([platform, planks[abs(planks[:, 0]) < extent / 2 + 0.3]]), depth)


def obstacles(extent: float, rng: Generator, height: float, count: int = 20, lane: float | None = None) -> Tile:
    """Blocks 0.5 to 1 wide on level ground, clear of the platform. With `lane`, all lie ahead within +-`lane`."""
    far, clear = extent / 2 - MARGIN, PLATFORM / 2 + 0.5
    if lane is None:
        spots = rng.uniform(-far, far, (50 * count, 2))
        x, y = spots[abs(spots).max(axis=1) >= clear][:count].T
    else:
        x, y = rng.uniform(clear, far, count), rng.uniform(-lane, lane, count)
    length, width = rng.uniform(0.5, 1.0, (2, len(x)))
    blocks = box(x, y, length, width, height, -THICKNESS)
    return Tile(extent, np.concatenate([slab(extent), blocks]))


def vertices(extent: float, spacing: float) -> tuple[np.ndarray, np.ndarray]:
    """The x and y of a height field's vertices, as a column and a row."""
    axis = np.linspace(-extent / 2, extent / 2, round(extent / spacing) + 1)
    return axis[:, None], axis[None, :]


def slope(extent: float, gradient: float, spacing: float = 0.5) -> Tile:
    """Four faces that rise from the platform at `gradient`, or fall if it is negative."""
    x, y = vertices(extent, spacing)
    return Tile(extent, heights=gradient * np.maximum(np.maximum(abs(x), abs(y)) - PLATFORM / 2, 0))


def noise(extent: float, rng: Generator, low: float, high: float) -> Tile:
    """Uniform random heights between `low` and `high` on a 0.1 m grid, measured here from their mean."""
    x, y = vertices(extent, 0.1)
    heights = rng.uniform(low, high, (x.size, y.size)) - (low + high) / 2
    return Tile(extent, heights=heights * (np.maximum(abs(x), abs(y)) > PLATFORM / 2 + 1e-9))


def waves(extent: float, amplitude: float, wavelength: float, spacing: float = 0.25) -> Tile:
    """Waves along x and along y, which add up to +-`amplitude`."""
    x, y = (2 * np.pi / wavelength * axis for axis in vertices(extent, spacing))
    return Tile(extent, heights=amplitude / 2 * (np.sin(x) + np.sin(y)))
