import shutil
import struct
import zlib

import imagecodecs
import numpy as np
import pandas as pd
import pytest
import torch
from helpers import TINY, assert_same_run
from PIL import Image

import watchstep
from watchstep import HeightMap, InputError
from watchstep.terrain.tile_set import TileSet

GRID = np.array([[0.5, 0.25, 0.0, 1.25], [0.0, -0.125, 0.75, 1.0], [0.25, 0.0, 0.5, 0.375]])
CLEAN = "0.5,0.25,0,1.25\n0,-0.125,0.75,1\n0.25,0,0.5,0.375\n"


def read(tmp_path, content, name="heights.csv", **options):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return HeightMap.read(tmp_path / name, **{"cell_size": 0.5, "height_scale": 1, **options})


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace(",", ";").replace(".", ","),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", "   "),
        CLEAN.replace(",", ", "),
        "Stairs in hall 3, heights in m\n\n" + CLEAN,
        "Stairs,,,\nA,B,C,D\n" + CLEAN,
        "# made with numpy\n" + CLEAN,
        "0,1,2,3\n" + CLEAN,
        CLEAN.replace("\n", "\n,,,\n\n"),
        CLEAN.replace("\n", ",,\n"),
        "\n".join(",".join(f'"{cell}"'.replace(".", ",") for cell in line.split(",")) for line in CLEAN.split()),
    ],
)
def test_a_table_as_people_save_it(tmp_path, text):
    np.testing.assert_array_equal(read(tmp_path, text, "Heights.CSV").heights, GRID[::-1].T)


def test_random_tables_survive_every_separator(tmp_path):
    rng = np.random.default_rng(0)
    for _ in range(60):
        grid = rng.normal(size=rng.integers(2, 7, 2)).round(3)
        separator, mark = [(",", "."), (";", "."), (";", ","), ("\t", ","), (" ", "."), (" ", ",")][rng.integers(6)]
        text = "\n".join(separator.join(f"{v:.3f}".replace(".", mark) for v in row) for row in grid)
        np.testing.assert_allclose(read(tmp_path, text).heights, grid[::-1].T, atol=1e-6)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (CLEAN.replace("0.75", "o.75"), "line 2, column 3: 'o.75' is not a number"),
        (CLEAN.replace("0.25,0,1", "o.25,0,1"), "line 1, column 2"),
        (CLEAN[:-12], "line 3 has 2 cells"),
        ("".join(f"{i},{line}\n" for i, line in enumerate(CLEAN.split())), "first column .* looks like labels"),
        (CLEAN.replace("1.25", "-1234"), "leave unknown cells empty"),
        (CLEAN.replace("1.25", "inf"), "infinite"),
        (CLEAN.encode("utf-16"), "not UTF-8"),
        (b"0,1\n1,0\n0,2\n3,1\n2,2\nSurveyed in May\n", "line 6, column 1: 'Surveyed in May' is not a number"),
        ("", "no rows of numbers"),
    ],
)
def test_a_doubtful_table_is_refused_with_the_cause(tmp_path, content, cause):
    with pytest.raises(InputError, match=cause):
        read(tmp_path, content)


def test_gaps_take_the_nearest_height(tmp_path):
    assert read(tmp_path, "2,2,0\n2,,0\n2,2,\n2,2,0\n").heights[2, 1] in (0, 2)
    assert read(tmp_path, "2,2,2\n2,NaN,2\n2,2,2\n").heights[1, 1] == 2


X, Y = np.arange(7) * 0.5, np.arange(6)[::-1] * 0.5
ROUGH = pd.DataFrame(np.random.default_rng(0).uniform(0, 0.3, (6, 7)).round(3), index=Y, columns=X)
POINTS = ROUGH.rename_axis(index="y", columns="x").stack().rename("z").reset_index()[["x", "y", "z"]]
BARE = {"header": False, "index": False}
WITH_COORDINATES = {
    "x on top": ROUGH.to_csv(index=False),
    "falling x on top": ROUGH.iloc[:, ::-1].to_csv(index=False),
    "y on the left": ROUGH.to_csv(header=False),
    "rising y on the left": ROUGH[::-1].to_csv(header=False),
    "y under a header": ROUGH[::-1].add_prefix("x").to_csv(index_label="y"),
    "y on the right": ROUGH.add_prefix("x").assign(y=Y).to_csv(index=False),
    "both, and an empty corner": ROUGH.to_csv(),
    "both, and a zero in the corner": ROUGH.to_csv(index_label="0"),
    "both, and a named corner": ROUGH.to_csv(index_label="y/x"),
    "both in mm, far from the origin": ROUGH.set_axis(1000 * Y + 4e6).set_axis(1000 * X - 700, axis=1).to_csv(),
    "row and column numbers": pd.DataFrame(ROUGH.to_numpy()).to_csv(),
    "points": POINTS.to_csv(**BARE),
    "shuffled points": POINTS.sample(frac=1, random_state=0).to_csv(sep=" ", **BARE),
    "points with the height first": POINTS[["z", "x", "y"]].to_csv(**BARE),
    "points in three rows": POINTS.T.to_csv(**BARE),
    "points, twice": pd.concat([POINTS, POINTS]).to_csv(**BARE),
    "points with a header and an index": POINTS[["y", "z", "x"]].to_csv(header=["Y (m)", "Height [m]", "X (m)"]),
    "points under a comment": "# y x z\n" + POINTS[["y", "x", "z"]].to_csv(sep=" ", **BARE),
}


@pytest.mark.parametrize("how", WITH_COORDINATES)
def test_coordinates_place_the_heights(tmp_path, how):
    np.testing.assert_allclose(read(tmp_path, WITH_COORDINATES[how]).heights, ROUGH.to_numpy()[::-1].T, atol=1e-6)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (ROUGH.set_axis(X * 0.6, axis=1).to_csv(index=False), "not evenly spaced by the cell_size"),
        (ROUGH.drop(columns=1.5).to_csv(index=False), "skip or repeat"),
        (POINTS.assign(x=POINTS.x * 0.6).to_csv(**BARE), "not evenly spaced by the cell_size"),
        (pd.concat([POINTS, POINTS[:1].assign(z=1)]).to_csv(index=False), "same x and y"),
        (POINTS.to_csv(header=False), "list of points"),
        (pd.DataFrame(np.random.default_rng(0).uniform(0, [3, 3, 0.3], (50, 3))).to_csv(**BARE), "list of points"),
        (POINTS.to_csv(index=False, header=["x", "y", "z_mm"]), "height_scale must be 0.001"),
        (POINTS.to_csv(index=False).replace("\n", "\nm,m,mm\n", 1), "height_scale must be 0.001"),
        (ROUGH.assign(y=Y).to_csv(**BARE), "last column .* looks like labels"),
        ("Yard, heights in cm\n" + CLEAN, "height_scale must be 0.01"),
        (POINTS.assign(x=POINTS.x.mask(POINTS.index == 0, 1e7)).to_csv(index=False), "limit"),
    ],
    ids=lambda value: value[:30],
)
def test_doubtful_coordinates_and_units_are_refused(tmp_path, text, cause):
    with pytest.raises(InputError, match=cause):
        read(tmp_path, text)


@pytest.mark.parametrize("shape", [(12, 10), (40, 3), (3, 40), (6, 3), (3, 3), (2, 9)])
def test_regular_terrain_is_not_taken_for_coordinates(tmp_path, shape):
    y, x = np.indices(shape) * 0.1
    noise = np.random.default_rng(0).uniform(0, 0.3, shape)
    box = (x > 0.35) & (x < 0.55) & (y > 0.05)
    for grid in (x, y, -x, x + y, 0.3 * x - y, x * y, y // 0.3 * 0.15, x + y // 0.1 * 0.2, x + box, 0 * x, noise):
        heights = read(tmp_path, pd.DataFrame(grid).round(4).to_csv(**BARE), cell_size=0.1).heights
        np.testing.assert_allclose(heights, grid[::-1].T, atol=1e-4)


def test_coordinates_are_told_from_a_slope_beside_them(tmp_path):
    slope = pd.DataFrame(np.add.outer(0.2 * Y, 0.6 * X), index=Y, columns=X)
    for text in (slope.to_csv(), slope.to_csv(index=False), slope.to_csv(header=False)):
        np.testing.assert_allclose(read(tmp_path, text).heights, slope.to_numpy()[::-1].T, atol=1e-6)


@pytest.mark.parametrize("mark", [-9999, 9999, -999, -32768, 32767, 65535, -99999.9, -3.4028235e38, 9.97e36])
def test_no_data_marks_are_unknown(tmp_path, mark):
    millimetres = np.array([[20, 20, 20, 300], [20, mark, 20, 300], [20, 20, 20, 300]])
    np.save(tmp_path / "array.npy", millimetres.astype(np.float32))
    np.savetxt(tmp_path / "table.csv", millimetres, delimiter=",")
    for name in ("array.npy", "table.csv"):
        np.testing.assert_allclose(HeightMap.read(tmp_path / name, 0.1, 0.001).heights.T, [[0.02, 0.02, 0.02, 0.3]] * 3)


def test_999_among_its_like_is_a_height(tmp_path):
    assert read(tmp_path, "900,999\n950,700\n", height_scale=0.001).heights.max() == pytest.approx(0.999)


@pytest.mark.parametrize("unknown", [",,", "nan,nan,nan", '"","",""', "-9999,-9999,-9999"])
def test_rows_of_unknown_cells_keep_their_place(tmp_path, unknown):
    heights = read(tmp_path, f",,\n1,1,1\n1,1,1\n{unknown}\n{unknown}\n0,0,0\n,,\n").heights
    assert heights.tolist() == [[0, 0, 1, 1, 1]] * 3


def test_16_bits_survive_alpha_colour_and_transparency(tmp_path):
    grey = np.array([[1, 1, 1, 299], [1, 500, 1, 299], [1, 1, 1, 299]], dtype=np.uint16)
    alpha = np.where(grey == 500, 0, 65535).astype(np.uint16)

    def png(*channels, transparent=()):
        content = imagecodecs.png_encode(np.dstack(channels))
        chunk = b"tRNS" + struct.pack(f">{len(transparent)}H", *transparent)
        chunk = struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
        return content[:33] + chunk + content[33:] if transparent else content

    for content in (
        png(grey, alpha),
        png(grey, grey, grey, alpha),
        png(grey, transparent=[500]),
        png(grey, grey, grey, transparent=[500] * 3),
    ):
        heights = read(tmp_path, content, "deep.png", height_scale=65.535).heights
        np.testing.assert_allclose(heights.T, [[0.001, 0.001, 0.001, 0.299]] * 3, rtol=1e-5)
    with pytest.raises(InputError, match="in colour"):
        read(tmp_path, png(grey, 0 * grey, grey), "deep.png")


@pytest.mark.parametrize("mode", ["1", "P", "LA", "RGBA"])
def test_every_kind_of_shallow_image(tmp_path, mode):
    Image.fromarray(np.array([[0, 255], [0, 0]], dtype=np.uint8)).convert(mode).save(tmp_path / "shallow.png")
    assert HeightMap.read(tmp_path / "shallow.png", 0.1, 2).heights.tolist() == [[0, 0], [0, 2]]


def test_images_and_arrays_give_the_same_ground(tmp_path):
    grey = np.array([[0, 51, 255], [102, 204, 153]], dtype=np.uint8)
    Image.fromarray(grey).save(tmp_path / "grey.png")
    Image.fromarray(grey).convert("RGB").save(tmp_path / "rgb.png")
    Image.fromarray(grey.astype(np.uint16) * 257).save(tmp_path / "deep.png")
    np.save(tmp_path / "array.npy", grey / 255)
    for name in ("grey.png", "rgb.png", "deep.png", "array.npy"):
        np.testing.assert_allclose(
            HeightMap.read(tmp_path / name, 0.1, 2).heights, [[0.8, 0], [1.6, 0.4], [1.2, 2]], atol=1e-6
        )


def test_the_top_right_of_the_picture_is_ahead_and_to_the_left(tmp_path):
    tile = read(tmp_path, "0,0,30\n0,0,0\n0,0,0\n", cell_size=1.0, height_scale=0.01).tile()
    x, y = torch.tensor([[1.01, 1.01, -1.01, 4.0]]), torch.tensor([[1.01, -1.01, 1.01, 4.0]])
    np.testing.assert_allclose(TileSet([tile]).height(torch.tensor([0]), x, y), [[0.3, 0, 0, 0.3]], atol=1e-6)


def test_bad_images_and_arrays(tmp_path):
    Image.new("RGB", (4, 4), "red").save(tmp_path / "colour.png")
    Image.new("1", (5000, 5000)).save(tmp_path / "huge.png")
    np.save(tmp_path / "objects.npy", np.array([[{}, {}], [{}, {}]]), allow_pickle=True)
    np.save(tmp_path / "cut.npy", GRID)
    (tmp_path / "cut.npy").write_bytes((tmp_path / "cut.npy").read_bytes()[:-9])
    (tmp_path / "cut.png").write_bytes((tmp_path / "colour.png").read_bytes()[:45])
    causes = {
        "colour.png": "in colour",
        "huge.png": "limit",
        "objects.npy": "not an array of numbers",
        "cut.npy": "truncated",
        "cut.png": "truncated",
        "absent.png": "no terrain file",
    }
    for name, cause in causes.items():
        with pytest.raises(InputError, match=cause):
            HeightMap.read(tmp_path / name, 0.1, 1)
    with pytest.raises(InputError, match="State the scale"):
        HeightMap.read(tmp_path / "colour.png", 0, 0)


def test_a_real_staircase_image(outside):
    stairs = HeightMap.read(outside / "maps/real_stairs_125cm.png", 0.04, 1.25, black_is_unknown=True)
    assert sorted(stairs.size) == pytest.approx([2.84, 4.88])
    assert 0 < stairs.heights.min() < stairs.heights.max() <= 1.25


def test_train_resume_and_evaluate_on_own_terrain(tmp_path, pretrained):
    path = tmp_path / "bumps.npy"
    np.save(path, np.random.default_rng(0).uniform(size=(30, 40)))
    config = TINY.override(
        {"steps": 1500, "terrain": {"kinds": "file", "file": str(path), "cell_size": 0.3, "height_scale": 0.04}}
    )
    own = HeightMap.from_config(config.terrain)
    watchstep.train(tmp_path / "whole", config, progress=False)
    watchstep.train(tmp_path / "parts", config, steps=1, progress=False)
    shutil.move(path, tmp_path / "gone.npy")
    watchstep.train(tmp_path / "parts", resume=True, steps=1500, progress=False)
    assert_same_run(tmp_path / "whole", tmp_path / "parts")
    assert watchstep.evaluate(pretrained, episodes=4, terrain=own, threads=1)["all_falls"]["file"] > 70
