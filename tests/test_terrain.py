"""Dimensions are measured on the generated height grids and collision shapes, not read back from arguments."""

import mujoco
import numpy as np
import pytest
import torch
from helpers import calm_env, cast_down
from scipy import ndimage

from watchstep import Config, InputError, make_tile
from watchstep.config import RobotConfig
from watchstep.robot import G1
from watchstep.robot.mjcf import build_model
from watchstep.sim.mujoco.ground import add_tile
from watchstep.task.curriculum import Curriculum
from watchstep.terrain import benchmarks
from watchstep.terrain.catalog import TERRAINS
from watchstep.terrain.tile import RASTER
from watchstep.terrain.tile_set import TileSet

FLOORS = benchmarks.group_of(benchmarks.FLOORS)


def ahead(tile, y=0.01, start=1.0):
    """The heights along +x from the platform's edge."""
    centres = tile.cell_centres()
    return tile.raster()[centres > start, np.searchsorted(centres, y)]


def stretches(profile):
    """Lengths and heights of the level stretches of a profile, without the two cut off at its ends."""
    edges = np.flatnonzero(abs(np.diff(profile)) > 1e-6) + 1
    return np.diff(edges) * RASTER, profile[edges[:-1]]


def ground_and_gaps(profile):
    lengths, heights = stretches(profile)
    return lengths[heights > -0.25], lengths[heights < -0.25], heights[heights > -0.25]


def stone_sizes(tile):
    """The side of the whole stones, and the gap between neighbours in a row."""
    grid = tile.raster()
    spans = [[s.stop - s.start for s in piece] for piece in ndimage.find_objects(ndimage.label(grid > -0.25)[0])]
    far = grid[tile.cell_centres() > 2]
    gaps = np.concatenate([ground_and_gaps(row)[1] for row in far[:40]])
    return np.median(spans) * RASTER, np.median(gaps)


ALL_TILES = [
    *((make_tile, name, difficulty) for name in TERRAINS for difficulty in (0.0, 1.0)),
    *((benchmarks.locomotion_tile, name, 0) for name in benchmarks.group_of(benchmarks.LOCOMOTION)),
    *((benchmarks.corridor_tile, floor, benchmarks.WALLS[i % 3]) for i, floor in enumerate(FLOORS)),
]


@pytest.mark.parametrize(("build", "name", "detail"), ALL_TILES)
def test_height_grid_agrees_with_rays_at_the_collision_shapes(build, name, detail):
    tile, spec = build(name, detail), mujoco.MjSpec()
    add_tile(spec, tile)
    model = spec.compile()
    data = mujoco.MjData(model)
    mujoco.mj_kinematics(model, data)
    rng, centres = np.random.default_rng(0), tile.cell_centres()
    x = rng.choice(centres, 150)
    y = rng.choice(centres[abs(centres) < (1.3 if build is benchmarks.corridor_tile else 99)], 150)
    read = TileSet([tile]).height(torch.tensor([0]), torch.tensor(x[None]), torch.tensor(y[None]))[0].numpy()
    # A cell's centre can lie exactly on an edge, where either side is right.
    rays = np.array([[cast_down(model, data, a + e, b + f) for a, b in zip(x, y, strict=True)]
                     for e, f in ((1e-6, 2e-6), (-1e-6, -2e-6), (1e-6, -2e-6), (-1e-6, 2e-6))])  # fmt: skip
    assert abs(np.maximum(rays, -100) - read).min(axis=0).max() < 1e-3


@pytest.mark.parametrize(("difficulty", "rise"), [(0, 0.10), (1, 0.25)])
@pytest.mark.parametrize(("name", "sign"), [("stairs_up", 1), ("stairs_down", -1)])
def test_training_stairs(name, sign, difficulty, rise):
    for seed in range(4):
        treads, heights = stretches(ahead(make_tile(name, difficulty, seed)))
        np.testing.assert_allclose(np.diff(heights), sign * rise, atol=1e-5)
        assert 0.245 <= treads.mean() <= 0.305


@pytest.mark.parametrize(("difficulty", "width", "height"), [(0, 0.4, 0), (1, 0.3, 0.05)])
def test_training_stones(difficulty, width, height):
    tile = make_tile("stones", difficulty)
    grid = tile.raster()
    assert stone_sizes(tile) == pytest.approx((width, 0.1))
    assert abs(grid[grid > -0.25]).max() == pytest.approx(height, abs=0.002)
    assert -3.05 <= grid.min() <= -0.3


@pytest.mark.parametrize(("difficulty", "box", "slope", "rough", "pit", "platform", "gap"),
                         [(0, 0.05, 0, 0.02, 0.1, 0.1, 0.1), (1, 0.3, 0.55, 0.1, 0.4, 0.6, 0.4)])  # fmt: skip
def test_other_training_terrains(difficulty, box, slope, rough, pit, platform, gap):
    boxes = make_tile("boxes", difficulty)
    assert abs(boxes.raster()).max() == pytest.approx(box, rel=0.02)
    assert np.median(stretches(ahead(boxes))[0]) == pytest.approx(0.45)
    for name, sign in (("slope_up", 1), ("slope_down", -1)):
        np.testing.assert_allclose(np.diff(ahead(make_tile(name, difficulty))) / RASTER, sign * slope, atol=1e-3)
    assert np.ptp(make_tile("rough", difficulty).raster()) == pytest.approx(rough, rel=0.1)
    for name, beyond in (("pit", pit), ("platform", -platform)):
        profile = ahead(make_tile(name, difficulty))
        assert (profile[-1], (profile < -1).sum() * RASTER) == pytest.approx((beyond, gap))


@pytest.mark.parametrize("name", sorted(set(TERRAINS) - {"waves"}))
def test_start_platform_is_level_and_two_metres_wide(name):
    tile = make_tile(name, 1.0)
    inside = abs(tile.cell_centres()) < 1
    assert not tile.raster()[inside][:, inside].any()


def test_training_mix_has_the_papers_shares():
    names = Curriculum(Config().override({"terrain.kinds": "train", "ppo.robots": 400, "terrain.variants": 1})).names
    shares = {"stairs": 30, "stones": 30, "boxes": 15, "slope": 12.5, "rough": 5, ("pit", "platform"): 5, "flat": 2.5}
    assert {kind: sum(name.startswith(kind) for name in names) / 4 for kind in shares} == shares


def test_warmup_gaps_are_holes_in_the_map_but_have_a_floor():
    tile = make_tile("stones", -1)
    assert tile.raster().min() <= -1
    assert tile.unmapped[0, 4] == pytest.approx(-0.004)


def test_locomotion_benchmark_dimensions():
    tiles = {name: benchmarks.locomotion_tile(name) for name in benchmarks.group_of(benchmarks.LOCOMOTION)}
    assert len(tiles) == 13
    assert all(tile.extent >= 30 for tile in tiles.values())
    for name, sign in (("up", 1), ("down", -1)):
        stairs = tiles[f"stairs_{name}"]
        np.testing.assert_allclose(stretches(ahead(stairs, start=0))[1], sign * 0.175 * np.arange(1, 9), atol=1e-5)
        np.testing.assert_allclose(ahead(stairs, start=3), sign * 0.175 * 9, atol=1e-5)
        np.testing.assert_allclose(np.diff(ahead(tiles[f"slope_{name}"])) / RASTER, sign * 0.055, atol=1e-3)
    assert abs(tiles["boxes"].raster()).max() == pytest.approx(0.125, abs=1e-3)
    assert stone_sizes(tiles["stones"]) == pytest.approx((0.4, 0.1))
    assert set(np.unique(tiles["stones"].raster())) == {0, -2}
    assert np.ptp(tiles["rough"].raster()) == pytest.approx(0.08, abs=0.004)
    assert np.ptp(tiles["noise"].raster()) == pytest.approx(0.10, abs=0.004)
    ground, gaps, heights = ground_and_gaps(ahead(tiles["gaps"]))
    np.testing.assert_allclose([ground.mean(), gaps.mean(), abs(heights).max()], [0.4, 0.2, 0.05], atol=0.008)
    waves = tiles["waves"].raster()[40:-40, 40:-40]
    assert abs(waves).max() == pytest.approx(0.15, abs=0.002)
    assert abs(np.fft.rfft(waves[:, 0] - waves[:, 0].mean())).argmax() == 4
    blocks = tiles["obstacles"].boxes[1:]
    assert (len(blocks), tiles["obstacles"].raster().max()) == pytest.approx((20, 0.15))
    assert 0.5 <= blocks[:, 2:4].min() < blocks[:, 2:4].max() <= 1


def test_pallets():
    tile = benchmarks.locomotion_tile("pallets")
    planks = tile.boxes[1:-1]
    assert (planks[:, 2:4].min(), planks[:, 2:4].max()) == pytest.approx((0.85 * 0.25, 0.375), abs=0.005)
    assert 8 < np.degrees(abs(planks[:, 6]).max()) < 20 and abs(planks[:, 4]).max() == pytest.approx(0.05, rel=0.01)
    grid = tile.raster()
    gaps = np.concatenate([ground_and_gaps(line)[1] for line in (*grid[::37], *grid.T[::37])])
    assert gaps.min() >= 0.05 - 1e-9


def test_corridor_floors():
    tiles = {floor: benchmarks.corridor_tile(floor, "straight") for floor in FLOORS}
    assert len(tiles) == 13
    assert (tiles["noise"].rim, tiles["stones"].rim, tiles["flat"].rim) == pytest.approx((-0.15, 0, 0), abs=0.005)
    ground, gaps, heights = ground_and_gaps(ahead(tiles["gaps"], start=0.6))
    assert gaps.mean() == pytest.approx(0.35) and 0.275 < ground.min() < ground.max() < 0.625
    assert 0.01 < np.ptp(heights) <= 0.1
    ground, gaps, _ = ground_and_gaps(ahead(tiles["pallets"]))
    assert gaps.mean() == pytest.approx(0.05) and 0.225 < ground.min() < ground.max() < 0.525
    grid, centres = tiles["stones"].raster(), tiles["stones"].cell_centres()
    rows = grid[centres > 1.5][:, abs(centres) < 0.65]
    for lines in (rows, rows.T):
        assert np.median(np.concatenate([ground_and_gaps(line)[0] for line in lines])) == pytest.approx(0.2)
    assert np.median(np.concatenate([ground_and_gaps(line)[1] for line in rows])) == pytest.approx(0.2)
    lanes = {name: tile.raster()[centres > 0.55][:, abs(centres) < 0.65] for name, tile in tiles.items()}
    x = centres[centres > 0.55]
    fading, steps = np.clip(4 - x, 0, 1), np.minimum((x - 0.5) // 0.3 + 1, 5)
    profiles = {"waves": 0.25 * np.sin(2 * np.pi * x / 7.5)}
    for name, sign in (("up", 1), ("down", -1)):
        profiles |= {f"stairs_{name}": sign * 0.115 * steps, f"slope_{name}": sign * 0.11 * (x - 0.5)}
    for name, profile in profiles.items():
        assert abs(lanes[name] - (profile * fading)[:, None]).max() < 1e-3
    for name, low, high in (("boxes", 0, 0.2), ("noise", -0.15, 0.15), ("rough", -0.06, 0.06)):
        assert (lanes[name].min(), lanes[name].max()) == pytest.approx((low, high), abs=0.005)
    for name, shortest, longest in (("boxes", 0.1, 0.25), ("noise", 0.1, 0.1), ("rough", 0.025, 0.025)):
        lengths = stretches(tiles[name].heights[221:, 200])[0]
        assert shortest - 1e-9 <= lengths.min() <= lengths.max() <= longest + 1e-9
    assert not np.ptp(lanes["obstacles"], axis=1).any() and 0.1 <= lanes["obstacles"].max() <= 0.2


@pytest.mark.parametrize(("wall", "low", "high"), [("straight", 1.5, 2.5), ("pillars", 1.5, 2.5), ("blocks", 1, 1.5)])
def test_corridor_walls(wall, low, high):
    tile = benchmarks.corridor_tile("flat", wall)
    assert (tile.raster()[200] == 0).sum() * RASTER == pytest.approx(1.3)
    for side in (-0.75, 0.75):
        profile = ahead(tile, side, start=-1)[:-20]
        assert low <= profile[profile > 0].min() <= profile.max() <= high
        if wall == "pillars":
            pillars, gaps, _ = ground_and_gaps(profile)
            assert (pillars.mean(), gaps.mean(), profile.min()) == pytest.approx((0.2, 0.1, -2))
        else:
            assert (len(np.unique(profile)) == 1) == (wall == "straight")


def test_training_never_sees_the_tiles_of_any_other_seed():
    trained = Curriculum(Config().override({"terrain.kinds": "boxes"})).tiles.tiles
    patterns = {np.sign(tile.boxes[:, 4]).tobytes() for tile in trained}
    assert len(patterns) == len(trained)
    assert not patterns & {np.sign(make_tile("boxes", 0, seed).boxes[:, 4]).tobytes() for seed in range(30)}


@pytest.mark.parametrize("tile", [make_tile("stones", 1), make_tile("stairs_up", 1), make_tile("pallets"),
                                  make_tile("rough", 1), benchmarks.corridor_tile("stones", "pillars")])  # fmt: skip
def test_nearby_ground_gives_the_contacts_of_the_whole_tile(tile):
    def depths(model, qpos):
        data = mujoco.MjData(model)
        data.qpos[:] = qpos
        mujoco.mj_fwdPosition(model, data)
        return np.sort(data.contact.dist)

    spec = build_model(G1, RobotConfig(body="full"))
    add_tile(spec, tile)
    whole, rng, touching = spec.compile(), np.random.default_rng(0), 0
    with calm_env([tile], robots=60) as env:
        xy, yaw = (
            torch.tensor(rng.uniform([0, -0.6], [3.5, 0.6], (60, 2))).float(),
            torch.tensor(rng.uniform(-3, 3, 60)),
        )
        start = env.task.standing(xy, yaw.float())
        start.base_pos_w[:, 2] = start.base_pos_w[:, 2].clamp(0.7, 3.0 if tile.extent == 10 else 0.8) - 0.06
        start.joint_pos[:, :12] += torch.tensor(rng.uniform(-0.25, 0.25, (60, 12)))
        env.physics.place(torch.ones_like(env.task.nobody), start)
        env.observe()
        anchors = torch.cat([env.task.env.feet_pos_w, start.base_pos_w[:, None]], dim=1).numpy()
        env.physics.terrain.update(np.zeros(60, int), anchors)
        for sim, qpos in enumerate(env.physics.qpos):
            near, expected = depths(env.physics.batch.get_model(sim), qpos), depths(whole, qpos)
            touching += len(expected) > 0
            if tile.heights is None:
                np.testing.assert_allclose(near, expected, atol=1e-6)
            else:  # an iterative solver finds these
                np.testing.assert_allclose(near[:1], expected[:1], atol=1e-3)
    assert touching > 20


def test_unknown_terrain_names_the_nearest():
    with pytest.raises(InputError, match="Did you mean 'stones'"):
        make_tile("stoens")
    with pytest.raises(InputError, match="size must be between"):
        make_tile("flat", size=1e5)
