"""The terrains by name, and how each grows with difficulty.

Difficulty runs from 0 at the paper's level 0 to 1 at its level 9. The warm-up levels lie between -1 and 0.
"""

from __future__ import annotations

import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.random import Generator

from watchstep.config import TOP_LEVEL, TerrainConfig
from watchstep.errors import check_range, unknown
from watchstep.registry import TERRAINS
from watchstep.terrain import shapes
from watchstep.terrain.tile import MARGIN, Tile

TILE_SIZE = 8.0


@dataclass(frozen=True)
class Terrain:
    """`build(extent, difficulty, rng)` returns a tile; `share` weighs it against the others in a mix."""

    build: Callable[[float, float, Generator], Tile]
    share: float = 0.15


def ramp(difficulty: float, warmup: float, easy: float, hard: float) -> float:
    """A dimension that is `warmup` at difficulty -1, `easy` at 0 and `hard` at 1."""
    return float(np.interp(difficulty, [-1, 0, 1], [warmup, easy, hard]))


def _safety_floor(difficulty: float) -> float | None:
    """Warm-up gaps look like real ones but have a floor just below, so a misstep costs reward and not the episode."""
    return ramp(difficulty, 0.004, 0.09, 0.09) if difficulty < 0 else None


def _stairs(sign: int) -> Terrain:
    return Terrain(
        lambda extent, d, rng: shapes.stairs(extent, sign * ramp(d, 0.01, 0.1, 0.25), rng.uniform(0.25, 0.3))
    )


def _slope(sign: int) -> Terrain:
    return Terrain(lambda extent, d, rng: shapes.slope(extent, sign * ramp(d, 0, 0, 0.55)), 0.0625)


def _stones(extent: float, d: float, rng: Generator) -> Tile:
    # The paper's nominal 0.5 to 0.3 m stones and 0.1 to 0.2 m gaps, as its 0.1 m grid truncates them.
    width, height = (0.4, 0.0) if d < 0.5 else (0.3, 0.05 * d)
    depth = rng.uniform(0.3 if d >= 0 else 1.0, 3.0)
    return shapes.stones(extent, rng, width, 0.1, height, depth, _safety_floor(d))


def _moat(highest: float) -> Terrain:
    def build(extent: float, d: float, rng: Generator) -> Tile:
        step = np.sign(highest) * ramp(d, 0.01, 0.1, abs(highest))
        return shapes.moat(extent, step, ramp(d, 0.1, 0.1, 0.4), 2.0, _safety_floor(d))

    return Terrain(build, 0.025)


TRAINING = {
    "stairs_up": _stairs(+1),
    "stairs_down": _stairs(-1),
    "stones": Terrain(_stones, 0.3),
    "boxes": Terrain(lambda extent, d, rng: shapes.boxes(extent, rng, ramp(d, 0.005, 0.05, 0.3))),
    "slope_up": _slope(+1),
    "slope_down": _slope(-1),
    "rough": Terrain(lambda extent, d, rng: shapes.noise(extent, rng, 0, ramp(d, 0.002, 0.02, 0.1)), 0.05),
    "pit": _moat(+0.4),
    "platform": _moat(-0.6),
    "flat": Terrain(lambda extent, d, rng: shapes.flat(extent), 0.025),
}


def _spaced_stones(extent: float, d: float, rng: Generator) -> Tile:
    width, height = ramp(d, 0.45, 0.45, 0.3) + rng.uniform(0, 0.05), rng.uniform(0, 0.05) * (d > 0)
    return shapes.stones(extent, rng, width, ramp(d, 0.1, 0.1, 0.2), height, rng.uniform(1, 3), _safety_floor(d))


def _ditch(extent: float, d: float, rng: Generator) -> Tile:
    step = rng.uniform(-1, 1) * ramp(d, 0, 0.03, 0.1)
    return shapes.moat(extent, step, ramp(d, 0.1, 0.15, 0.55), 2.0, _safety_floor(d))


OURS = {  # the paper's stones at their nominal sizes, and the gap around its pit with little step and more width
    "spaced_stones": Terrain(_spaced_stones),
    "ditch": Terrain(_ditch),
}
LAB_SHARES = {
    "stairs_up": 0.19,
    "stairs_down": 0.21,
    "stones": 0.07,
    "boxes": 0.11,
    "slope_up": 0.02,
    "slope_down": 0.02,
    "rough": 0.04,
    "pit": 0.01,
    "platform": 0.02,
    "flat": 0.02,
    "spaced_stones": 0.2,
    "ditch": 0.09,
}


def _lane(build: Callable[[float, float, Generator], Tile]) -> Terrain:
    return Terrain(lambda extent, d, rng: replace(build(extent, d, rng), lane=True))


def _beam(extent: float, d: float, rng: Generator) -> Tile:
    return shapes.walkway(extent, [(0, extent / 2, ramp(d, 0.6, 0.5, 0.2), 0)], _safety_floor(d))


def _stone_row(extent: float, d: float, rng: Generator) -> Tile:
    length, gap, width = ramp(d, 0.45, 0.4, 0.2), ramp(d, 0.08, 0.1, 0.2), rng.uniform(ramp(d, 0.7, 0.55, 0.3), 0.7)
    pieces = [(gap * rng.uniform(0.7, 1.2), length * rng.uniform(1, 1.2), width, 0.0) for _ in range(16)]
    return shapes.walkway(extent, pieces, _safety_floor(d))


def _trenches(extent: float, d: float, rng: Generator) -> Tile:
    gap, step = ramp(d, 0.1, 0.2, 0.7), ramp(d, 0, 0, 0.05)
    pieces = [(gap * rng.uniform(0.8, 1), rng.uniform(0.9, 1.6), 2.0, rng.uniform(-step, step)) for _ in range(4)]
    return shapes.walkway(extent, pieces, _safety_floor(d))


def _ledges(extent: float, d: float, rng: Generator) -> Tile:
    drop, rise = ramp(d, 0.02, 0.2, 0.7), ramp(d, 0.01, 0.1, 0.35)
    tops = [-drop, rise - drop, rise - 2 * drop]
    return shapes.walkway(extent, [(0, rng.uniform(1.4, 1.7), 2.0, top) for top in tops], None)


def _drops(extent: float, d: float, rng: Generator) -> Tile:
    tops = -ramp(d, 0.05, 0.3, 0.72) * rng.uniform(0.9, 1, 3).cumsum()
    return shapes.walkway(extent, [(0, rng.uniform(1.6, 2.0), 2.0, top) for top in tops], None)


def _flight(sign: int) -> Terrain:
    return _lane(
        lambda extent, d, rng: shapes.stairs(extent, sign * ramp(d, 0.01, 0.11, 0.27), rng.uniform(0.26, 0.34))
    )


COURSES = {  # but for the last two, lanes: crossed forwards, as a robot with a head camera would
    "beam": _lane(_beam),
    "stone_row": _lane(_stone_row),
    "trenches": _lane(_trenches),
    "ledges": _lane(_ledges),
    "drops": _lane(_drops),  # in no mix: it is for a policy that walks already
    "flight_up": _flight(+1),
    "flight_down": _flight(-1),
    "hurdles": _lane(lambda extent, d, rng: shapes.hurdles(extent, rng, ramp(d, 0.01, 0.08, 0.25))),
    "rubble": Terrain(
        lambda extent, d, rng: shapes.boxes(extent, rng, ramp(d, 0.005, 0.03, 0.15), rng.uniform(0.22, 0.3))
    ),
    "floor": Terrain(lambda extent, d, rng: replace(shapes.flat(extent), push_scale=ramp(d, 1, 2, 6))),
}
COURSE_SHARES = {
    "beam": 0.06,
    "stone_row": 0.11,
    "trenches": 0.12,
    "ledges": 0.06,
    "flight_up": 0.1,
    "flight_down": 0.04,
    "hurdles": 0.04,
    "rubble": 0.05,
    "floor": 0.09,
}
MIXES = {"lab": LAB_SHARES, "courses": COURSE_SHARES}
UNSEEN = {  # at difficulty 0.5 these are the locomotion benchmark's
    "pallets": Terrain(
        lambda extent, d, rng: shapes.pallets(extent, rng, np.radians(ramp(d, 0, 10, 30)), ramp(d, 0, 0.02, 0.08))
    ),
    "waves": Terrain(lambda extent, d, rng: shapes.waves(extent, ramp(d, 0.01, 0.05, 0.25), (extent - 2 * MARGIN) / 4)),
    "obstacles": Terrain(lambda extent, d, rng: shapes.obstacles(extent, rng, ramp(d, 0.01, 0.05, 0.25))),
    "noise": Terrain(lambda extent, d, rng: shapes.noise(extent, rng, 0.05, ramp(d, 0.055, 0.1, 0.2))),
    "gaps": Terrain(
        lambda extent, d, rng: shapes.gaps(extent, rng, ramp(d, 0.05, 0.1, 0.3), 0.4, ramp(d, 0, 0.02, 0.08))
    ),
}
TERRAINS.update(TRAINING | OURS | COURSES | UNSEEN)  # add an entry to use a terrain of your own by name


def resolve(names: Sequence[str], file: Terrain | None = None) -> dict[str, Terrain]:
    """Look up terrains by name. `train` is the paper's mix, `lab` and `courses` are ours, and `file` the one given."""
    known = dict(TERRAINS) | ({"file": file} if file else {})
    found: dict[str, Terrain] = {}
    for name in names:
        key = TERRAINS.spelling(name, ["train", *MIXES, *(["file"] if file else [])])
        if key == "train":
            found |= {kind: known[kind] for kind in TRAINING}
        elif key in MIXES:
            found |= {kind: Terrain(known[kind].build, share) for kind, share in MIXES[key].items()}
        else:
            found[key] = known[key]
    return found


def has_met_unseen(config: TerrainConfig) -> bool:
    """Whether a run, or one that it started from, trained on a terrain that the benchmarks count as unseen."""
    return config.met_unseen or any(kind.strip().lower() in UNSEEN for kind in config.kinds)


def difficulty_of(level: float, warmup_levels: int) -> float:
    return level / (TOP_LEVEL if level >= 0 else warmup_levels)


def tile_rng(name: str, *numbers: int, training: bool = False) -> Generator:
    """A generator that depends on its arguments alone. Training's streams are apart from all others."""
    return np.random.default_rng([int(training), zlib.crc32(name.encode()), *numbers])


def make_tile(name: str, difficulty: float = 0.5, seed: int = 0, size: float = TILE_SIZE) -> Tile:
    """Build one tile that no training run has seen, `size` metres wide plus its margin."""
    check_range("difficulty", difficulty, -1, 1)
    check_range("size", size, 4, 60)
    if name.strip().lower() in ("train", *MIXES):  # a mix, not a terrain
        raise unknown("terrain", name, TERRAINS)
    ((key, terrain),) = resolve([name]).items()
    return terrain.build(size + 2 * MARGIN, difficulty, tile_rng(key, seed))
