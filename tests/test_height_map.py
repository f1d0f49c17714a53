import shutil

import numpy as np
import pytest
import torch
from helpers import TINY, assert_same_run
from PIL import Image

import watchstep
from watchstep import HeightMap, InputError
from watchstep.terrain.atlas import Atlas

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
        ("0,1,2,3\n" + CLEAN, "first row .* looks like labels"),
        ("".join(f"{i},{line}\n" for i, line in enumerate(CLEAN.split())), "first column .* looks like labels"),
        (CLEAN.replace("1.25", "-9999"), "leave unknown cells empty"),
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
    np.testing.assert_allclose(Atlas([tile]).height(torch.tensor([0]), x, y), [[0.3, 0, 0, 0.3]], atol=1e-6)


def test_bad_images_and_arrays(tmp_path):
    Image.new("RGB", (4, 4), "red").save(tmp_path / "colour.png")
    Image.new("1", (5000, 5000)).save(tmp_path / "huge.png")
    np.save(tmp_path / "objects.npy", np.array([[{}, {}], [{}, {}]]), allow_pickle=True)
    np.save(tmp_path / "cut.npy", GRID)
    (tmp_path / "cut.npy").write_bytes((tmp_path / "cut.npy").read_bytes()[:-9])
    (tmp_path / "cut.png").write_bytes((tmp_path / "colour.png").read_bytes()[:45])
    causes = {"colour.png": "in colour", "huge.png": "limit", "objects.npy": "not an array of numbers",
              "cut.npy": "truncated", "cut.png": "truncated", "absent.png": "no terrain file"}  # fmt: skip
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
