"""The obstacles, margins and gait suites, and the playback under them."""

import json

import mujoco
import numpy as np
import pandas as pd
import pytest
from scipy.spatial.transform import Rotation

import watchstep
from watchstep import InputError
from watchstep.cli import main
from watchstep.config import NoiseConfig
from watchstep.deploy import OnnxPolicy, Runtime
from watchstep.evaluation import gait, walks
from watchstep.robot import G1
from watchstep.sim.mujoco import camera
from watchstep.sim.mujoco.models import read_model
from watchstep.sim.mujoco.playback import Conditions, walk
from watchstep.sim.mujoco.simulated import SimulatedRobot
from watchstep.terrain import courses, shapes
from watchstep.terrain.tile import RASTER, Tile, box

CALM = NoiseConfig(lin_vel=0, ang_vel=0, gravity=0, joint_pos=0, joint_vel=0, heights=0)
FLAT, POSE = shapes.flat(8), G1.motors["lab"].default_pos


def hold(readings, pose, ground, command):
    return POSE


def looked(tile, noise=CALM):
    """A robot whose camera has taken one frame, and the camera's x and height."""
    robot = SimulatedRobot(tile, noise)
    mujoco.mj_kinematics(robot.model, robot.data)
    robot.camera.scan(robot.data)
    x, _, z = robot.data.body("torso_link").xpos
    return robot, x + 0.058, z + 0.43


def test_the_camera_maps_the_floor_in_its_view_and_not_the_robot():
    robot, x, z = looked(FLAT)
    ground = robot.map(kind="camera")
    known, (ahead, left) = np.isfinite(ground.heights), np.broadcast_arrays(*ground.cell_centres())
    assert abs(ground.heights[known]).max() < 1e-9
    assert ahead[known].min() == pytest.approx(x + z / np.tan(0.831 + np.radians(29)), abs=0.04)
    assert np.hypot(ahead - x, left)[known].max() == pytest.approx(np.sqrt(9 - z**2), abs=0.05)
    depth = (0.62 - x) * np.cos(0.831) + z * np.sin(0.831)
    assert left[known & np.isclose(ahead, 0.62)].max() == pytest.approx(depth * np.tan(np.radians(43.5)), abs=0.06)
    assert known[(abs(ahead - 0.8) < 0.3) & (abs(left) < 0.1)].all()


def test_the_camera_leaves_a_shadow_behind_a_drop_and_does_not_see_into_a_gap():
    robot, x, z = looked(Tile(8, box([-1.5, 2.5], 0, [5, 3], 8, [0, -0.4], -2)))
    along = np.arange(0.5, 1.6, 0.04)
    lower = robot.camera.map.height(along, 0) < -0.39
    assert along[lower].min() == pytest.approx(1 + (1 - x) * 0.4 / z, abs=0.05)
    heights = looked(Tile(8, box([-1.5, 2.75], 0, [5, 2.5], 8, 0, -2)))[0].camera.map.height(along, 0)
    assert np.isnan(heights[(along > 1.04) & (along < 1.46)]).all()


@pytest.mark.parametrize("name", ["stones", "stairs_down", "rough"])
def test_the_cameras_map_is_that_of_single_rays(name):
    robot, _, _ = looked(watchstep.make_tile(name, size=6))
    torso, expected, geom = robot.data.body("torso_link"), np.full((200, 200), np.nan), np.zeros(1, np.int32)
    origin = np.add(torso.xpos, [0.058, 0.018, 0.43])
    for ray in camera.RAYS:
        distance = mujoco.mj_ray(robot.model, robot.data, origin, ray, None, 1, torso.id, geom)
        if 0 <= distance <= 3 and robot.model.geom_bodyid[geom[0]] == 0:
            x, y, z = origin + distance * ray
            cell = int((x + 4) / 0.04), int((y + 4) / 0.04)
            expected[cell] = np.fmax(expected[cell], z)
    assert np.isclose(robot.camera.map.heights, expected, equal_nan=True).mean() > 0.998  # but for hits on an edge


def test_depth_noise_grows_with_the_distance():
    ground = looked(FLAT, NoiseConfig(heights=0.01))[0].camera.map
    far = np.nanstd(ground.height(np.arange(2.1, 2.4, 0.04)[:, None], np.arange(-0.5, 0.5, 0.04)))
    assert far == pytest.approx(0.01 * (2.55 / 2) ** 2 * 1.25 / 2.55, rel=0.25)


@pytest.mark.parametrize("delay", [0, 0.01, 0.02, 0.05])
def test_targets_arrive_after_the_delay(delay):
    seen = []
    walk(lambda *_: POSE + 0.1, FLAT, seconds=0.1, delay=delay, on_step=lambda robot: seen.append(robot.data.ctrl[0]))
    assert len(seen) == 50 and seen.count(POSE[0]) == round(delay / 0.002)


def test_conditions_and_a_callables_own_gains(outside):
    class Stiff:
        stiffness, damping, default_pos, resets = np.full(29, 200), np.full(29, 4), POSE / 2, 0

        def reset(self):
            self.resets += 1

        def __call__(self, readings, pose, ground, command):
            self.given = readings, pose, ground, command
            return self.default_pos

    policy, robots, mjcf = Stiff(), [], outside / "g1/g1_capsules.xml"
    conditions = Conditions(0.3, load=15, gain_share=0.5, imu_tilt=(0, 0.1), pushes=[(0, 0, 1.5)])
    options = {"map": "blank", "mjcf": mjcf, "conditions": conditions, "on_step": robots.append}
    walk(policy, FLAT, (0.1, 0.2, 0.3), 0.02, CALM, **options)
    (readings, pose, ground, command), model, data = policy.given, robots[0].model, robots[0].data
    assert policy.resets == 1 and command.tolist() == [0.1, 0.2, 0.3] and (readings.joint_pos == POSE / 2).all()
    assert Rotation.from_quat(readings.base_quat, scalar_first=True).as_rotvec() == pytest.approx([0, 0.1, 0])
    assert model.body_mass.sum() - read_model(mjcf).compile().body_mass.sum() == pytest.approx(15)
    assert set(model.actuator_gainprm[:, 0]) == {100} and set(model.actuator_biasprm[:, 2]) == {-2}
    assert set(data.contact.friction[:, 0]) == {0.3} and data.qpos[1] == pytest.approx(1.5 * 0.02, rel=0.1)
    assert np.ptp(ground.heights) == 0 and ground.height(0, 0) - pose.z == pytest.approx(-0.785, abs=0.01)


@pytest.mark.parametrize(
    ("name", "holes", "end", "width"),
    [
        ("stairs_up_22", [], 8 * 0.22, 14),
        ("stairs_down_17", [], -8 * 0.17, 14),
        ("step_45", [], 0.45, 14),
        ("drop_60", [], -0.6, 14),
        ("gap_55", [0.55], 0, 14),
        ("beam_20", [], 0, 0.2),
        ("stone_row_25", [0.15] * 7, 0, 0.4),
    ],
)
def test_courses_have_the_size_that_they_are_named_for(name, holes, end, width):
    tile = courses.course_tile(name, np.random.default_rng(0))
    grid, x = tile.raster(), tile.cell_centres()
    ground, middle = grid > tile.rim - 1, len(x) // 2
    edges = np.flatnonzero(np.diff(ground[:, middle]))
    assert (np.diff(edges)[::2] * RASTER)[:7] == pytest.approx(holes, abs=RASTER)
    assert grid[-1, middle] == pytest.approx(end) and not grid[x < 0.8].any()
    assert ground[(x > 2) & (x < 4)].sum(1).max() * RASTER == pytest.approx(width)


def test_the_measures_of_a_made_up_gait():
    time = np.arange(1, 8501) * 0.002
    trace = pd.DataFrame({"time": time, "power": np.where((time > 1) & (time < 5.1), 60, 5)})
    for side, offset in (("left", 0), ("right", 200)):  # up for 0.2 s at 0.4 m/s, down for 0.1 s at 0.8, and a stand
        phase = (np.arange(8500) + offset) % 400
        trace[f"{side}_height"] = np.interp(phase, [0, 100, 150], [0, 0.08, 0])
        trace[f"{side}_force"] = np.select([phase < 150, phase == 160, phase == 300], [0, 1.7, 3], 1)
    sway = 0.2 * np.sin(2 * np.pi * time / 0.8)
    trace["vx"], trace["vy"], _ = gait.script(time).T + np.array([[0.03], [0.04], [0]]) + sway
    targets = np.tile(POSE, (850, 1)) + 0.005 * (-1) ** np.arange(850)[:, None]
    targets[:, 12:] = 9
    xy = np.arange(850)[:, None] * [3e-4, 4e-4]
    expected = [8, 60, 0.8, 1.7, 20, 0, 0.05, 249 * 0.05]
    assert gait.measure(trace, targets, xy) == pytest.approx(dict(zip(gait.MEASURES, expected, strict=True)))
    targets[:13, 3] = -0.0872  # the knee's stop
    assert gait.measure(trace, targets, xy)["at_stop_percent"] == pytest.approx(2)


def test_a_standing_robots_feet_carry_its_weight():
    recorder = gait.GaitRecorder()
    trace = recorder.trace(walk(hold, FLAT, seconds=0.5, on_step=recorder))[-50:].mean()
    assert trace.left_force + trace.right_force == pytest.approx(1, abs=0.1) and abs(trace.left_height) < 0.005


@pytest.mark.parametrize("batch", [1, 4])
@pytest.mark.parametrize(
    ("falls", "margin", "most"),
    [
        (lambda value, episode: value > 4, 4, 14),
        (lambda value, episode: value > 6 or (value > 2 and episode == 0), 6, 46),  # one fall in ten is borne
        (lambda value, episode: value > 6 or (value > 3 and episode in (1, 2)), 3, 21),  # two are not
        (lambda value, episode: True, None, 5),
        (lambda value, episode: False, 8, 11),
    ],
)
def test_a_margin_is_the_worst_value_that_nine_walks_in_ten_bear(falls, margin, most, batch):
    def upright(value, episodes):
        return [not falls(value, episode) for episode in episodes]

    found, made = walks.search_margin(range(1, 9), upright, 10, batch)
    assert found == margin and sum(map(len, made.values())) <= most


def test_an_export_and_a_callable_around_it_score_alike_on_any_number_of_threads(exported):
    runtime = Runtime(policy := OnnxPolicy(exported))

    def wrapped(*inputs):
        return runtime.step(*inputs)

    vars(wrapped).update({name: getattr(runtime, name) for name in ("stiffness", "damping", "default_pos", "reset")})
    ours, theirs = (watchstep.evaluate(x, "obstacles", 2, only="step_5", threads=2) for x in (policy, wrapped))
    assert ours == {"step_5": 2, "tries": 2} and ours.episodes.speed.tolist() == [0.5, 0.8]
    pd.testing.assert_frame_equal(ours.episodes, theirs.episodes)


def test_a_policy_that_cannot_walk_scores_nothing():
    def limp(readings, pose, ground, command):
        return readings.joint_pos

    assert watchstep.evaluate(limp, "gait", 1) == dict.fromkeys(gait.MEASURES) | {"falls": 1, "tries": 1}
    assert watchstep.evaluate(limp, "margins", 1, only="load_kg") == {"load_kg": None, "tries": 1}
    assert watchstep.evaluate(limp, "obstacles", 1, only="gap_30", map="camera") == {"gap_30": 0, "tries": 1}


@pytest.mark.parametrize(
    ("options", "key"),
    [
        ("gait --map camera", "power_w"),
        ("margins --only friction", "friction"),
        ("obstacles --only gap_150", "gap_150"),
    ],
)
def test_the_command_prints_json_and_draws(exported, tmp_path, monkeypatch, capsys, options, key):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(walks.MARGINS, "friction", (0.001,))
    assert main(["evaluate", str(exported), *f"--episodes 1 --json --out rows.csv --suite {options}".split()]) == 0
    assert key in json.loads(capsys.readouterr().out) and len(pd.read_csv("rows.csv")) == 1
    assert len(list(tmp_path.glob("outputs/*.png"))) == 1


@pytest.mark.parametrize(
    ("policy", "options", "cause"),
    [
        (hold, {"suite": "obstacles", "only": "gap55"}, "Did you mean 'gap_55'"),
        (hold, {"suite": "obstacles", "only": "gap_0"}, "between 5 and 150"),
        (hold, {"suite": "margins", "only": ["delay"]}, "Did you mean 'delay_ms'"),
        (hold, {"suite": "gait", "only": "power_w"}, "runs whole"),
        (hold, {"suite": "gait", "map": "camra"}, "camera"),
        (hold, {"suite": "gait", "episodes": 0}, "episodes must be between"),
        (hold, {"suite": "gait", "terrain": "stones"}, "its own terrain"),
        (hold, {"suite": "gait", "mjcf": "nowhere.xml"}, "no MJCF file"),
        (hold, {"suite": "gait", "mjcf": __file__}, "not an MJCF file"),
        (hold, {"suite": "corridor"}, "takes a run"),
        ("pretrained", {"map": "camera"}, "takes a run"),
        ("nowhere.onnx", {"suite": "gait"}, "missing"),
        (7, {"suite": "gait"}, "got int"),
        (lambda *_: np.zeros(12), {"suite": "gait"}, "29 finite numbers"),
        (lambda inputs: POSE, {"suite": "gait"}, "readings, pose, ground, command"),
    ],
)
def test_bad_requests(policy, options, cause):
    with pytest.raises(InputError, match=cause):
        watchstep.evaluate(policy, **options)


def test_a_model_with_other_joints_is_refused(outside):
    with pytest.raises(InputError, match="29 joints"):
        read_model(outside / "g1/g1_23dof_rev_1_0.xml")
