"""The controller in closed loop with the rehearsal's robot and its faults, in simulated time, on two models."""

import contextlib

import mujoco
import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from watchstep import InputError
from watchstep.deploy import ElevationMap, OnnxPolicy, Pose, Runtime
from watchstep.deploy.controller import Controller, Mode
from watchstep.deploy.kinematics import link_poses, origin
from watchstep.deploy.map_checks import check_path, check_underfoot, with_holes
from watchstep.deploy.runtime import Fault
from watchstep.rehearsal.robot import FAULTS, WALK_AT, MockRobot, Script
from watchstep.sim.mujoco.models import read_model
from watchstep.sim.mujoco.simulated import SimulatedRobot
from watchstep.terrain.tile import Tile, box

WALKS, STANDS, WAITS = "walks", "stands", "waits"
ROWS = [  # the fault, the course, what the robot must do, and what it must say
    ("zero-twist", "up", WALKS, ""),
    ("world-twist", "flat", WALKS, ""),
    ("odometry-stall", "down", WALKS, ""),
    ("odometry-dead", "up", STANDS, "No odometry"),
    ("odometry-jump", "down", STANDS, "jumped"),
    ("odometry-late", "down", WALKS, ""),
    ("lidar-odometry", "up", WALKS, ""),
    ("head-odometry", "down", WAITS, "above the map"),
    ("map-stall", "up", STANDS, "No map"),
    ("map-dead", "down", STANDS, "No map"),
    ("map-empty", "down", WAITS, "no ground"),
    ("map-turned", "down", WAITS, "No map"),
    ("sensor-dead", "cliff", STANDS, "no ground to step on"),
    ("accelerometer-dead", "gap", WALKS, ""),
    ("remote-lost", "flat", STANDS, "remote is lost"),
    ("rival", "flat", STANDS, "L2+R2"),
    ("motor-hot", "flat", STANDS, "is hot"),
    ("motor-error", "flat", STANDS, "error 0x200"),
]
ONSETS = {"sensor-dead": -0.5, "remote-lost": 0.5, "rival": 0.5, "motor-hot": 0.5, "motor-error": 0.5}


def course(name, start):
    """Ground along x, with holes that the map shows as unknown."""
    if name in ("up", "down"):
        edges, tops = (
            np.array([-5, *(start + 0.3 * np.arange(10)), 7]),
            np.arange(11) * (0.13 if name == "up" else -0.13),
        )
        begins, ends = edges[:-1], edges[1:]
    else:
        spans = {"flat": [(-5, 7)], "cliff": [(-5, 2.1)], "gap": [(-5, start + 0.5), (start + 0.8, 7)]}[name]
        (begins, ends), tops = np.transpose(spans), np.zeros(len(spans))
    return Tile(14, box((begins + ends) / 2, 0, ends - begins, 10, tops, tops - 2), rim=tops.min())


@pytest.fixture(scope="module")
def policy(exported):
    return OnnxPolicy(exported)


def test_every_fault_of_the_rehearsal_has_a_row():
    assert {row[0] for row in ROWS} == set(FAULTS)


@pytest.mark.parametrize(("fault", "ground", "outcome", "reason"), ROWS, ids=[row[0] for row in ROWS])
@pytest.mark.parametrize("seed", range(3))
def test_the_robot_never_falls(request, policy, caplog, seed, fault, ground, outcome, reason):
    """The first seed is on our own model, and the others on Unitree's where that is there."""
    spec = None
    if seed:
        with contextlib.suppress(pytest.skip.Exception):
            spec = read_model(request.getfixturevalue("outside") / "g1/g1_capsules.xml")
    body = SimulatedRobot(course(ground, start=1.25 + 0.07 * seed), seed=seed, spec=spec)
    onset = ONSETS.get(fault, 2.2 + 0.13 * seed if FAULTS[fault] else None)
    robot = MockRobot(body, Script(8, 0.8 + 0.1 * seed, fault, onset, odometry_period=(0.1, 0.1, 0.02)[seed]))
    controller, end, path = Controller(Runtime(policy)), WALK_AT + 0.5 if outcome == WAITS else robot.script.end, []
    while robot.now < end and not robot.fell and not (outcome == WALKS and robot.distance > 3):
        messages, now = robot.step(), robot.now + 1000 * seed  # on another clock than the stamps, but for seed 0
        controller.on_state(messages["state"], now)
        if "odometry" in messages:
            controller.on_odometry(messages["odometry"], now)
        if "map" in messages:
            with contextlib.suppress(InputError):
                controller.on_map(ElevationMap.from_message(messages["map"]), now)
        if robot.has("rival"):
            controller.on_rival_command(now)
        robot.command(*controller.tick(now))
        path.append(body.data.qpos[:2].copy())
        if controller.stopped and np.ptp(path[-250:], axis=0).max() < 0.08:
            break

    assert not robot.fell and reason in caplog.text
    assert controller.mode == (Mode.STAND if outcome == WAITS else Mode.WALK)
    assert (outcome != WALKS or robot.distance > 3) and bool(controller.stopped) == (outcome == STANDS)
    if outcome == STANDS:
        assert not controller.command.any() and robot.now < end  # it has been still for a second


@pytest.mark.parametrize("seed", range(5))
def test_the_links_are_where_mujoco_puts_them(seed):
    rng, body = np.random.default_rng(seed), SimulatedRobot(course("flat", 0))
    body.data.qpos[:3], body.data.qpos[7:] = 0, rng.uniform(-1, 1, 29)
    mujoco.mj_kinematics(body.model, body.data)
    poses = link_poses(body.data.qpos[7:])
    np.testing.assert_allclose(poses[:, :3, 3], body.data.xpos[2:17], atol=1e-9)
    np.testing.assert_allclose(poses[:, :3, :3].reshape(-1, 9), body.data.xmat[2:17], atol=1e-9)
    angles = rng.uniform(-3, 3, 3)
    np.testing.assert_allclose(
        origin(0, 0, 0, *angles)[:3, :3], Rotation.from_euler("xyz", angles).as_matrix(), atol=1e-8
    )


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("hole", [np.nan, -2])
@pytest.mark.parametrize(
    ("start", "width", "stops"), [(0.6, 0.55, False), (0.6, 0.9, True), (0.7, 9, True), (1.1, 9, False)]
)
def test_a_gap_is_crossed_in_any_direction_but_no_more_than_a_stride(seed, hole, start, width, stops):
    x, y, yaw, bearing = np.random.default_rng(seed).uniform(-3, 3, 4)
    ground = ElevationMap(np.zeros((300, 300)), (-6, -6), 0.04)
    cells = ground.cell_centres()
    along = (cells[0] - x) * np.cos(yaw + bearing) + (cells[1] - y) * np.sin(yaw + bearing)
    ground.heights[(along > start) & (along < start + width)] = hole
    with pytest.raises(Fault, match="no ground") if stops else contextlib.nullcontext():
        check_path(ground, Pose(x, y, 0.76, yaw), 0.6 * np.array([np.cos(bearing), np.sin(bearing), 0]))
    check_path(ground, Pose(x, y, 0.76, yaw), -0.6 * np.array([np.cos(bearing), np.sin(bearing), 0]))


@pytest.mark.parametrize(
    ("seen", "floor", "outcome"),
    [
        (lambda x, y: np.hypot(x, y) > 1, lambda x, y: 0, 1.1),  # by a lidar
        (lambda x, y: x > 0.32, lambda x, y: 0, 0.45),  # by a camera
        (lambda x, y: (x > 0.32) & (abs(x - 0.75) > 0.25), lambda x, y: 0, 0.45),  # with a gap from 0.5 m on
        (lambda x, y: x > 0.7, lambda x, y: 0, "not level"),  # across a gap at the toes
        (lambda x, y: x > 0.32, lambda x, y: 0.17 * (y > 0), "not level"),
        (lambda x, y: x > 0.32, lambda x, y: -0.2, "above the map"),
    ],
)
def test_a_start_on_unknown_ground_needs_a_level_rim(seen, floor, outcome):
    cells = ElevationMap(np.zeros((100, 100)), (-2, -2), 0.04).cell_centres()
    ground = ElevationMap(np.where(seen(*cells), floor(*cells), np.full((100, 100), np.nan)), (-2, -2), 0.04)
    with pytest.raises(Fault, match=outcome) if isinstance(outcome, str) else contextlib.nullcontext():
        assert check_underfoot(ground, np.array([[0, 0.1, 0], [0, -0.1, 0]])).radius == pytest.approx(outcome)


def test_a_wide_unknown_region_becomes_a_hole_and_dropouts_stay_unknown():
    heights = np.full((30, 20), 0.5)
    heights[10:15, 4:12] = heights[2:5, 3:6] = heights[25, :] = np.nan
    expected = heights.copy()
    expected[10:15, 4:12] = -1.5
    np.testing.assert_array_equal(with_holes(ElevationMap(heights, (0, 0), 0.04)).heights, expected)
