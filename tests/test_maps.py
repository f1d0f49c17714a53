import shutil

import numpy as np
import pytest
from PIL import Image
from rosbags import rosbag1, rosbag2
from rosbags.typesys import Stores, get_types_from_msg, get_typestore

from watchstep import HeightMap, InputError
from watchstep.cli import main
from watchstep.deploy import ElevationMap
from watchstep.deploy.bags import DEFINITIONS, GRID_MAP, read_maps
from watchstep.sim.mujoco.playback import walk

ROS1 = {
    "grid_map_msgs/msg/GridMapInfo": "std_msgs/Header header\n" + DEFINITIONS["grid_map_msgs/msg/GridMapInfo"],
    GRID_MAP: DEFINITIONS[GRID_MAP].removeprefix("std_msgs/Header header\n"),
}


def typestore(ros1=False):
    store = get_typestore(Stores.ROS1_NOETIC if ros1 else Stores.ROS2_HUMBLE)
    for name, text in (ROS1 if ros1 else DEFINITIONS).items():
        store.register(get_types_from_msg(text, name))
    return store


ROS2_TYPES = typestore()


def ground(x, y):
    return np.where((x * y) % 0.7 < 0.1, np.nan, x + 10 * y)


def grid_map(rows=7, columns=4, resolution=0.1, centre=(2.0, -1.0), start=(0, 0), store=ROS2_TYPES, lift=0.0):
    """A message of `ground`, filled cell by cell as grid_map defines it, and the centres of its cells."""

    def make(name, *values):
        return store.types[name.replace("/", "/msg/")](*values)

    cells, centres = np.zeros(rows * columns, np.float32), []
    for i, j in np.ndindex(rows, columns):
        x = centre[0] + rows * resolution / 2 - (i + 0.5) * resolution
        y = centre[1] + columns * resolution / 2 - (j + 0.5) * resolution
        cells[(j + start[1]) % columns * rows + (i + start[0]) % rows] = ground(x, y) + lift
        centres.append((x, y))
    dims = [
        make("std_msgs/MultiArrayDimension", *dim) for dim in (("column_index", columns, 0), ("row_index", rows, 0))
    ]
    layers = [
        make("std_msgs/Float32MultiArray", make("std_msgs/MultiArrayLayout", dims, 0), x) for x in (0 * cells, cells)
    ]
    pose = make(
        "geometry_msgs/Pose", make("geometry_msgs/Point", *centre, 9), make("geometry_msgs/Quaternion", 0, 0, 0, 1)
    )
    info, stamp = (
        (resolution, rows * resolution, columns * resolution, pose),
        make("builtin_interfaces/Time", 3, 5 * 10**8),
    )
    if store is ROS2_TYPES:
        head = make("std_msgs/Header", stamp, "odom"), make("grid_map_msgs/GridMapInfo", *info)
    else:
        head = (make("grid_map_msgs/GridMapInfo", make("std_msgs/Header", 0, stamp, "/odom"), *info),)
    return make("grid_map_msgs/GridMap", *head, ["variance", "elevation"], [], layers, *start), np.array(centres)


def write_bag(path, kind, topics=("/map",)):
    store = typestore(ros1=True) if kind == "ros1" else ROS2_TYPES
    plugin = rosbag2.StoragePlugin.MCAP if kind == "mcap" else rosbag2.StoragePlugin.SQLITE3
    with rosbag1.Writer(path) if kind == "ros1" else rosbag2.Writer(path, version=9, storage_plugin=plugin) as bag:
        for topic in topics:
            connection = bag.add_connection(topic, GRID_MAP, typestore=store)
            for time, lift in enumerate((100, 0)):
                message = grid_map(start=(5, 1), store=store, lift=lift)[0]
                serialise = store.serialize_ros1 if kind == "ros1" else store.serialize_cdr
                bag.write(connection, time + 1, serialise(message, GRID_MAP))
    return path


@pytest.mark.parametrize("seed", range(10))
def test_a_map_that_is_not_square_not_centred_and_wrapped_decodes_to_the_right_place(seed):
    rng = np.random.default_rng(seed)
    shape, resolution = rng.integers(2, 30, 2), rng.uniform(0.01, 0.3)
    message, centres = grid_map(*shape, resolution, rng.uniform(-50, 50, 2), rng.integers(0, shape))
    decoded = ElevationMap.from_message(message)
    within_the_cell = centres + rng.uniform(-0.49, 0.49, centres.shape) * resolution
    np.testing.assert_allclose(decoded.height(*within_the_cell.T), ground(*centres.T), atol=1e-4)
    beyond = [centres.max(0) + np.array([0.51 * resolution, 0]), centres.min(0) - [0, 0.51 * resolution], [np.nan, 0]]
    assert np.isnan(decoded.height(*np.transpose(beyond))).all()
    assert (decoded.frame, decoded.stamp) == ("odom", 3.5)


def test_a_row_major_map_and_infinite_heights():
    message, centres = grid_map(start=(2, 3))
    layer = message.data[1]
    layer.data = np.nan_to_num(layer.data, nan=np.inf).reshape(4, 7).T.ravel()
    layer.layout.dim.reverse()
    np.testing.assert_allclose(ElevationMap.from_message(message).height(*centres.T), ground(*centres.T), atol=1e-5)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda m: m.layers.__setitem__(1, "elevation_raw"), "Did you mean 'elevation_raw'"),
        (lambda m: setattr(m.data[1], "data", m.data[1].data[:-1]), "holds 27"),
        (lambda m: setattr(m.info, "length_x", 0.4), "do not make"),
        (lambda m: setattr(m.info, "resolution", 0.0), "do not make"),
        (lambda m: vars(m.info.pose.orientation).update(z=0.1, w=0.995), "not the identity"),
        (lambda m: m.data[1].layout.dim.clear(), "labelled"),
        (lambda m: setattr(m.data[1].layout.dim[0], "size", 10**8), "limit is 4096"),
    ],
)
def test_a_bad_map_names_its_cause(damage, cause):
    damage(message := grid_map()[0])
    with pytest.raises(InputError, match=cause):
        ElevationMap.from_message(message)


@pytest.mark.parametrize(("kind", "name"), [("ros1", "a.bag"), ("sqlite", "a"), ("mcap", "a")])
def test_the_command_probes_and_draws_the_last_map_of_a_bag(tmp_path, capsys, kind, name):
    bag = write_bag(tmp_path / name, kind)
    assert len(list(read_maps(bag))) == 2
    for path in (bag, *bag.glob("*")):
        for x, y, printed in ((2.2, -1.15, "-9.3"), (9, 0, "nan")):
            assert main(["map", str(path), "--at", str(x), str(y)]) == 0
            assert capsys.readouterr().out == printed + "\n"
    assert main(["map", str(bag), "--out", str(tmp_path / "map.png")]) == 0
    assert "x from 1.65 to 2.35 m, y from -1.20 to -0.80" in capsys.readouterr().out
    assert np.asarray(Image.open(tmp_path / "map.png")).std() > 10


@pytest.mark.parametrize(("kind", "name"), [("ros1", "a.bag"), ("sqlite", "a"), ("mcap", "a")])
def test_a_truncated_bag_and_one_with_two_maps_name_their_cause(tmp_path, capsys, kind, name):
    bag = write_bag(tmp_path / name, kind, topics=("/raw", "/smooth"))
    assert main(["map", str(bag), "--at", "0", "0"]) == 2 and "--topic: raw, smooth" in capsys.readouterr().err
    assert main(["map", str(bag), "--at", "0", "0", "--topic", "/raw"]) == 0
    file = max([bag, *bag.glob("*")], key=lambda path: path.is_file() and path.stat().st_size)
    file.write_bytes(file.read_bytes()[: file.stat().st_size // 2])
    assert main(["map", str(bag), "--topic", "raw"]) == 2 and "truncated" in capsys.readouterr().err


def test_grid_maps_own_two_bags_decode_to_the_same_outline(outside, tmp_path):
    (old,) = read_maps(outside / "maps/grid_map.bag")
    new = list(read_maps(shutil.copytree(outside / "maps/grid_map_bag", tmp_path / "bag")))
    assert len(new) == 4 and (old.frame, old.resolution, old.heights.shape) == ("map", 0.03, (40, 120))
    assert old.bounds == pytest.approx((-0.6, 0.6, -1.8, 1.8)) and 0.5 < np.isnan(old.heights).mean() < 1
    np.testing.assert_array_equal(np.isnan(new[-1].heights), np.isnan(old.heights))  # one logo, at other heights


def test_the_pretrained_policy_on_a_real_staircase(outside, exported):
    stairs = HeightMap.read(outside / "maps/real_stairs_125cm.png", 0.04, 1.25, black_is_unknown=True)
    upwards = HeightMap(stairs.heights[::-1], stairs.cell_size).tile()  # three 18 cm steps lie ahead of its middle
    tries = [walk(exported, upwards, (0.6, 0, 0), seconds=6, seed=seed, steer=True, goal=1.9) for seed in range(10)]
    climbed = sum(not each.fell and each.qpos[-1, 2] > 1.15 for each in tries)
    print(f"{climbed} of 10 climbed")
    assert climbed >= 5
