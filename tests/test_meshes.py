"""Meshes as terrain, and holes: a staircase with a gap, whose heights are known."""

import numpy as np
import pytest
import trimesh
from helpers import TINY, calm_env, hold_still, place, stand

import watchstep
from watchstep import HeightMap, InputError
from watchstep.cli import main

BLOCKS = [(-2, 0.8, 0), (0.8, 1.2, 0.1), (1.6, 2, 0.2)]  # from x, to x, top. They are 3 m wide
X, Y = (np.arange(100) - 49.5) * 0.04, (np.arange(75) - 37) * 0.04
TRUE = np.select([X < 0.8, X < 1.2, X < 1.6], [0, 0.1, np.nan], 0.2)[:, None] + 0 * Y
METRES = {"mesh_scale": 1, "up": "z"}


def staircase(*more):
    bounds = [[[begin, -1.5, -0.5], [end, 1.5, top]] for begin, end, top in BLOCKS]
    return trimesh.util.concatenate([trimesh.creation.box(bounds=each) for each in (*bounds, *more)])


def saved(mesh, path):
    mesh.export(path)
    return path


@pytest.mark.parametrize("suffix", ["obj", "STL", "ply"])
def test_each_format_gives_the_heights_of_the_table(tmp_path, suffix):
    (tmp_path / "table.csv").write_text("\n".join(",".join(map(str, row)) for row in TRUE.T).replace("nan", ""))
    path = saved(staircase(), tmp_path / f"stairs.{suffix}")
    table = HeightMap.read(tmp_path / "table.csv", 0.04, 1, unknown="hole")
    for heights in (table.heights, HeightMap.read(path, **METRES).heights):
        np.testing.assert_allclose(heights, TRUE, atol=1e-6)
    filled = HeightMap.read(path, **METRES, unknown="fill").heights
    np.testing.assert_allclose(filled, HeightMap.read(tmp_path / "table.csv", 0.04, 1).heights, atol=1e-6)
    assert filled[[81, 88], 0] == pytest.approx([0.1, 0.2])


def test_scale_and_up_axis_keep_left_and_right_and_an_overhang_is_solid(tmp_path):
    mesh = staircase([[-1, 0.5, 1], [0, 1.5, 1.1]])  # a shelf, on the left
    mesh.vertices = 1000 * mesh.vertices[:, [0, 2, 1]] * [1, 1, -1]
    heights = HeightMap.read(saved(mesh, tmp_path / "y_up.obj"), mesh_scale=0.001, up="Y").heights
    np.testing.assert_allclose(heights, np.where((abs(X + 0.5) < 0.5)[:, None] & (Y > 0.5), 1.1, TRUE), atol=1e-5)


@pytest.mark.parametrize("seed", range(3))
def test_a_plane_of_random_triangles_has_no_cracks(tmp_path, seed):
    from scipy.spatial import Delaunay

    xy = np.vstack([np.random.default_rng(seed).uniform(-1, 1, (400, 2)), [[-1, -1], [-1, 1], [1, -1], [1, 1]]])
    mesh = trimesh.Trimesh(np.column_stack([xy, xy @ [0.3, -0.1]]), Delaunay(xy).simplices)
    axis = (np.arange(40) - 19.5) * 0.05
    heights = HeightMap.read(saved(mesh, tmp_path / "plane.ply"), 0.05, **METRES).heights
    np.testing.assert_allclose(heights, 0.3 * axis[:, None] - 0.1 * axis, atol=1e-5)


@pytest.mark.parametrize(("unknown", "falls"), [("auto", True), ("fill", False)])
def test_a_robot_put_over_the_gap_falls_in(tmp_path, unknown, falls):
    tile = HeightMap.read(saved(staircase(), tmp_path / "stairs.stl"), **METRES, unknown=unknown).tile()
    with calm_env([tile]) as env:
        state = stand(env, [[1.36, 0]])
        state.base_pos_w[:, 2] = 0.98
        place(env, state)
        hold_still(env, 20)
        assert (env.task.env.feet_pos_w[0, :, 2].max() < -0.3) == falls


def test_no_robot_starts_in_a_hole():
    heights = np.zeros((200, 200), np.float32)
    heights[95:110] = np.nan
    terrain = HeightMap(heights, 0.04)
    for tile in (terrain.tile(), *(terrain.terrain().build(10, 0.5, np.random.default_rng(k)) for k in range(3))):
        near = abs(tile.cell_centres()) <= tile.start_radius + 0.25
        assert tile.raster().min() == -2 and (tile.raster()[near][:, near] == 0).all() and tile.rim == 0


def test_a_run_on_a_mesh_resumes_without_it(tmp_path):
    path, changes = saved(staircase(), tmp_path / "stairs.obj"), {"kinds": "file", **METRES}
    watchstep.train(tmp_path / "run", TINY, terrain={"file": path, **changes}, stop_at=1, progress=False)
    watchstep.train(tmp_path / "run", resume=True, stop_at=1000, progress=False)
    path.unlink()
    assert watchstep.train(tmp_path / "run", resume=True, stop_at=2000, progress=False).iteration == 3


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("", "State its mesh_scale"),
        ("--mesh-scale 1 --up w", "terrain.up"),
        ("--mesh-scale 1000 --up z", "4000 by 3000 m"),
        ("--mesh-scale 0.001 --up z", "0.004 by 0.003 m"),
    ],
)
def test_a_wrong_scale_or_axis_is_named(tmp_path, capsys, options, cause):
    path = saved(staircase(), tmp_path / "stairs.obj")
    assert main(["evaluate", "pretrained", "--terrain", str(path), *options.split()]) == 2
    assert cause in capsys.readouterr().err


@pytest.mark.parametrize("suffix", ["obj", "stl", "ply"])
def test_a_truncated_mesh_or_a_cloud_of_points_is_refused(tmp_path, suffix):
    path = saved(staircase(), tmp_path / f"stairs.{suffix}")
    path.write_bytes(path.read_bytes()[:400])
    with pytest.raises(InputError, match="truncated"):
        HeightMap.read(path, **METRES)
    with pytest.raises(InputError, match="cloud of points"):
        HeightMap.read(saved(trimesh.PointCloud(staircase().vertices), tmp_path / "cloud.ply"), **METRES)
