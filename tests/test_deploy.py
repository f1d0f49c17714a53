"""The runtime and the controller, on a clock of the test's own. test_dds.py has the same over DDS."""

import copy
import logging
import math
import subprocess
import sys

import numpy as np
import onnx
import pytest
from scipy.spatial.transform import Rotation

from watchstep import FootholdData, InputError, make_tile
from watchstep.cli import main
from watchstep.config import NoiseConfig
from watchstep.deploy import ElevationMap, OnnxPolicy, Pose, Readings, Runtime
from watchstep.deploy.controller import L2, R2, REMOTE, UP, A, B, Controller, Mode
from watchstep.deploy.recorder import Recorder
from watchstep.deploy.runtime import Fault, with_checksum
from watchstep.rehearsal.robot import MockRobot, Script
from watchstep.robot import G1
from watchstep.sim.mujoco.playback import MapFaults, walk
from watchstep.sim.mujoco.simulated import SimulatedRobot
from watchstep.terrain.benchmarks import obstacle_course

TICK = 0.005


class Rig:
    """A controller and a robot on a gantry. `edit` may change each message, or drop it by returning False."""

    def __init__(self, exported):
        self.robot = SimulatedRobot(make_tile("flat"), NoiseConfig(lin_vel=0, ang_vel=0, gravity=0, joint_pos=0))
        self.robot.data.qpos[7:] += 0.1
        self.mock = MockRobot(self.robot, Script())
        self.controller, self.ticks, self.ground = Controller(Runtime(exported)), 0, self.robot.map()

    def run(self, seconds, buttons=0, sticks=(0, 0, 0), **edit):
        for _ in range(round(seconds / TICK)):
            self.ticks = self.mock.ticks = self.ticks + 1
            now = self.robot.data.time = self.ticks * TICK
            messages = {"state": self.mock.state()}
            messages["state"].wireless_remote = REMOTE.pack(buttons, *sticks)
            if self.ticks % 4 == 0:
                messages["odometry"] = self.mock.odometry()
            if self.ticks % 40 == 0:
                messages["map"] = ElevationMap(**vars(self.ground) | {"stamp": now})
            for name, message in messages.items():
                if name not in edit or edit[name](message) is not False:
                    getattr(self.controller, f"on_{name}")(message, now)
            motors = self.controller.tick(now)
            assert (motors.position >= G1.joint_limits[:, 0]).all() and (motors.position <= G1.joint_limits[:, 1]).all()
        return self.controller.mode

    def stand(self, **edit):
        self.run(0.02, **edit)
        self.run(0.02, L2 | UP, **edit)
        return self.run(2.0, **edit)


@pytest.fixture(scope="module")
def _walking(exported):
    rig = Rig(exported)
    assert (rig.stand(), rig.run(0.1, R2 | A)) == (Mode.STAND, Mode.WALK)
    return rig


@pytest.fixture
def rig(_walking):
    """Walking."""
    return copy.deepcopy(_walking, {id(_walking.controller.runtime.policy): _walking.controller.runtime.policy})


def put(holder, name, value):
    object.__setattr__(holder, name, value)


def test_the_runtime_reads_the_map_in_the_heading_frame(exported):
    runtime, cells = Runtime(exported), (np.arange(800) + 0.5) * 0.01
    ramp = ElevationMap((cells + 1)[:, None] + 10 * (cells - 3)[None], (1, -3), 0.01)  # x + 10 y
    readings = Readings(np.zeros(3), np.zeros(3), np.array([1, 0, 0, 0]), runtime.default_pos, np.zeros(29))
    runtime.step(readings, Pose(1.5, 2, 7, math.pi / 2), ramp, (0, 0, 0))
    ahead, left = runtime.points
    expected = np.where(1.5 - left >= 1, (1.5 - left) + 10 * (2 + ahead) - 7, np.nan)
    away_from_the_edge = abs(left[0] - 0.5) > 0.01
    np.testing.assert_allclose(
        runtime.inputs["heights"][0][:, away_from_the_edge], expected[:, away_from_the_edge], atol=0.06
    )
    for bad in (readings._replace(joint_vel=np.full(29, np.inf)), readings._replace(joint_pos=np.zeros(23))):
        with pytest.raises(Fault, match="29 finite numbers"):
            runtime.step(bad, Pose(0, 0, 0, 0), ramp, (0, 0, 0))


def test_the_export_folder_runs_with_neither_torch_nor_watchstep_installed(exported):
    script = """
import sys
sys.modules.update(dict.fromkeys("torch mujoco scipy yaml pandas cyclonedds rosbags".split()))
sys.path.insert(0, "watchstep.pyz")
import numpy as np, watchstep.deploy as deploy
assert "watchstep.pyz" in deploy.__file__
runtime = deploy.Runtime(".")
readings = deploy.Readings(np.zeros(3), np.zeros(3), [1, 0, 0, 0], runtime.default_pos, np.zeros(29))
print(len(runtime.step(readings, (0, 0, 0.77, 0), deploy.ElevationMap(np.zeros((80, 80)), (-2, -2), 0.05), (0, 0, 0))))
from watchstep.cli import main
print(main(["deploy", ".", "--interface", "lo"]))
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=exported.parent, capture_output=True, text=True)
    assert done.stdout == "29\n2\n" and "pip install cyclonedds" in done.stderr
    assert "--interface eth0" in exported.with_name("STEPS.md").read_text(encoding="utf-8")


def test_it_starts_passive_ramps_to_stand_and_only_then_walks(exported):
    rig = Rig(exported)
    controller, default = rig.controller, rig.controller.runtime.default_pos
    assert rig.run(0.3, L2 | UP) == rig.run(0.1, R2 | A) == Mode.PASSIVE  # the first were held from the start
    assert not controller.motors.stiffness.any() and (controller.motors.damping == 3).all()
    assert rig.run(1.0, L2 | UP) == Mode.STAND
    np.testing.assert_allclose(controller.motors.position, default + 0.05, atol=1e-3)
    assert rig.run(1.2, R2 | A) == Mode.STAND  # pressed too early, and held
    np.testing.assert_allclose(controller.motors.position, default)
    rig.run(0.02)
    steps = controller.steps
    assert rig.run(1.0, R2 | A, sticks=(0.5, -0.25, 1)) == Mode.WALK and controller.steps - steps in (50, 51)
    np.testing.assert_allclose(controller.runtime.inputs["command"], [[0.8, -0.2, 0.2]])
    assert rig.run(TICK, L2 | B) == Mode.PASSIVE


def heat(casing, winding):
    return {"state": lambda state: put(state.motor_state[9], "temperature", [casing, winding])}


DAMPED = {
    "No state has come": (0.07, {"state": lambda state: False}),
    "No state has come for": (0.075, {"state": lambda state: put(state, "tick", 0)}),
    "tilted by 50 degrees": (TICK, {"state": lambda s: put(s.imu_state, "quaternion", [0.9063, 0, 0.4226, 0])}),
    "unit length": (0.07, {"state": lambda state: put(state.imu_state, "quaternion", [0.0] * 4)}),
    "readings are not finite": (0.07, {"state": lambda state: put(state.motor_state[4], "dq", math.nan)}),
    "right_knee_joint is hot: 86 C": (0.025, heat(86, 30)),
    "121 C in its winding. That is past": (0.025, heat(30, 121)),
}
STOPPED = {
    "No odometry": (1.05, {"odometry": lambda odometry: False}),
    "No odometry has": (1.05, {"odometry": lambda odometry: vars(odometry.header.stamp).update(sec=2, nanosec=0)}),
    "No odometry has come": (1.05, {"odometry": lambda odometry: put(odometry.pose.pose.position, "z", math.inf)}),
    "jumped": (0.35, {"odometry": lambda odometry: put(odometry.pose.pose.position, "y", 0.2)}),
    "has jumped": (0.35, {"odometry": lambda odometry: vars(odometry.pose.pose.orientation).update(z=0.1, w=0.995)}),
    "odometry has jumped": (0.35, {"odometry": lambda odometry: vars(odometry.pose.pose.orientation).update(x=1, w=0)}),
    "No map": (1.25, {"map": lambda ground: False}),
    "No map has": (1.45, {"map": lambda ground: put(ground, "stamp", 2.2)}),
    "stamped": (1.25, {"map": lambda ground: put(ground, "stamp", ground.stamp - 2.1)}),
    "in the frame 'odom', but the map in 'map'": (1.25, {"map": lambda ground: put(ground, "frame", "map")}),
    "lost the ground": (1.25, {"map": lambda ground: put(ground, "heights", ground.heights * np.nan)}),
    "moved the ground": (1.25, {"map": lambda ground: put(ground, "heights", ground.heights + 0.3)}),
    "remote is lost": (0.025, {"state": lambda state: put(state, "wireless_remote", REMOTE.pack(0, math.nan, 0, 0))}),
    "The remote is lost": (3.05, {"state": lambda state: put(state, "wireless_remote", bytes(40))}),
    "85 C at its casing and 120 C in its winding. Let it cool": (0.025, heat(85, 120)),
    "error 0x4": (0.025, {"state": lambda state: put(state.motor_state[28], "motorstate", 4)}),
}
FORWARD = (0, 0, 1)


@pytest.mark.parametrize("cause", STOPPED)
def test_other_faults_stop_it_until_they_are_gone_and_there_is_a_new_press(rig, cause):
    (within, edit), controller = STOPPED[cause], rig.controller
    assert rig.run(within, 0, FORWARD, **edit) == Mode.WALK and cause in controller.stopped
    rig.run(0.02, R2, FORWARD, **edit)
    assert rig.run(0.7, 0, FORWARD) == Mode.WALK and not controller.runtime.inputs["command"].any()
    np.testing.assert_allclose(controller.pose(), [0, 0, 0.78, 0], atol=0.06)
    rig.run(0.1, R2 | A, FORWARD)
    np.testing.assert_allclose(controller.runtime.inputs["command"], [[0.8, 0, 0]])


def test_a_warm_motor_is_named_once_and_one_bad_message_of_any_kind_stops_nothing(rig, caplog):
    rig.run(0.5, 0, FORWARD, **heat(72, 30))
    assert caplog.text.count("right_knee_joint is hot") == 1
    rig.run(0.02, 0, FORWARD, **DAMPED["unit length"][1], **STOPPED["jumped"][1])
    rig.run(0.2, 0, FORWARD, **STOPPED["lost the ground"][1])
    assert rig.run(1.5, 0, FORWARD) == Mode.WALK and rig.controller.command[0] == 0.8


@pytest.mark.parametrize("map_follows", [False, True])
def test_after_a_jump_it_walks_on_only_if_the_map_has_jumped_along(exported, caplog, map_follows):
    rig = Rig(exported)
    rig.ground.heights[115:] += 0.15  # a step 0.6 m ahead
    rig.stand(), rig.run(0.1, R2 | A)
    jump = {"odometry": lambda odometry: put(odometry.pose.pose.position, "x", 0.3)}
    if map_follows:
        jump["map"] = lambda ground: put(ground, "corner", (ground.corner[0] + 0.3, ground.corner[1]))
    for seconds, buttons in ((1.0, 0), (0.1, R2 | A)):
        rig.run(seconds, buttons, FORWARD, **jump)
        ahead = rig.controller.runtime.inputs["heights"][0, [34, 38], 16]  # 0.5 and 0.7 m
        assert ahead[1] - ahead[0] == pytest.approx(0.15, abs=0.03)
    assert rig.controller.command.any() == map_follows == ("the map has not" not in caplog.text)


def test_another_controller_stops_a_walk_and_ends_a_passive_program(rig):
    rig.controller.on_rival_command(rig.robot.data.time)
    assert rig.run(0.1, 0, FORWARD) == Mode.WALK and "L2+R2" in rig.controller.stopped
    rig.run(TICK, L2 | B)
    with pytest.raises(InputError, match=r"L2\+R2"):
        rig.controller.on_rival_command(rig.robot.data.time)


@pytest.mark.parametrize("cause", DAMPED)
def test_the_worst_faults_end_in_damping_in_time_and_stays_there(rig, caplog, cause):
    within, edit = DAMPED[cause]
    rig.run(TICK, L2 | UP)
    with caplog.at_level(logging.WARNING):
        assert rig.run(within, L2 | UP, **edit) == Mode.PASSIVE
    assert cause in caplog.text
    assert rig.run(0.5, L2 | UP) == Mode.PASSIVE and not rig.controller.motors.stiffness.any()


@pytest.mark.parametrize(("seconds", "mode"), [(0.1, Mode.WALK), (0.3, Mode.PASSIVE)])
def test_only_a_long_stall_of_the_program_ends_in_damping(rig, seconds, mode):
    rig.ticks += round(seconds / TICK)
    assert rig.run(TICK) == mode


@pytest.mark.parametrize("target", [math.nan, 9.0])
def test_bad_targets_from_the_file_never_reach_the_motors(rig, monkeypatch, target):
    targets, *others = rig.controller.runtime.outputs
    monkeypatch.setattr(OnnxPolicy, "__call__", lambda self, inputs: [0 * targets + target, *others])
    assert rig.run(0.02) == Mode.PASSIVE


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        ({"map": lambda ground: False}, "No map has come yet"),
        ({"odometry": lambda odometry: put(odometry.pose.pose.position, "z", 1.25)}, "above the map"),
        ({"odometry": lambda odometry: vars(odometry.pose.pose.orientation).update(x=1, w=0)}, "which way is down"),
        (
            {
                "map": lambda ground: put(
                    ground,
                    "heights",
                    np.where(np.hypot(*ground.cell_centres()) < 1, np.nan, -0.15 * (ground.cell_centres()[0] > 0.7)),
                )
            },
            "not level",
        ),
        (heat(80, 30), "Let it cool"),
    ],
)
def test_a_robot_that_cannot_see_keeps_standing(exported, caplog, edit, cause):
    rig = Rig(exported)
    rig.ground.heights[:] = 0
    assert rig.stand(**edit) == rig.run(0.1, R2 | A, **edit) == Mode.STAND and cause in caplog.text


@pytest.mark.parametrize(
    ("machine", "cause"),
    [(4, "23 joints"), (10, "23 joints"), (6, "locked waist"), (16, "locked waist"), (0, "--mode-machine 0")],
)
def test_other_variants_are_refused_with_the_reason(rig, machine, cause):
    rig.controller.full_robot = machine or None  # vouching for a known variant does not help
    with pytest.raises(InputError, match=cause):
        rig.run(TICK, state=lambda state: put(state, "mode_machine", machine))


def test_a_file_for_other_joints_and_a_missing_interface_are_refused(exported, tmp_path, capsys):
    model = onnx.load(exported)
    names = next(entry for entry in model.metadata_props if entry.key == "joint_names")
    names.value = names.value.replace("left_knee", "left_elbow")
    del model.metadata_props[-1]
    (tmp_path / "policy.onnx").write_bytes(with_checksum(model.SerializeToString()))
    cases = {
        "29 joints in motor order": [tmp_path, "--rehearse"],
        "--interface eth0": [exported.parent],
        "Did you mean 'torso'": [exported.parent, "--rehearse", "--odometry-frame", "toros"],
        "A mounting is x, y, z": [exported.parent, "--rehearse", "--odometry-frame", 0, 0, 0.4],
        "for --rehearse only": [exported.parent, "--interface", "lo", "--fault", "rival"],
    }
    for cause, arguments in cases.items():
        assert main(["deploy", *map(str, arguments)]) == 2 and cause in capsys.readouterr().err


def test_the_log_holds_the_odometrys_yaw_and_survives_a_full_disk(rig, tmp_path, caplog):
    turn = Rotation.from_euler("ZYX", [2.0, 0.1, -0.2])
    rig.robot.data.qpos[3:7] = turn.as_quat(scalar_first=True)
    drifted = (Rotation.from_euler("z", -1.0) * turn).as_quat(scalar_first=True).tolist()
    rig.run(TICK, L2 | B)
    rig.stand(state=lambda state: put(state.imu_state, "quaternion", drifted))
    assert rig.run(0.1, R2 | A, state=lambda state: put(state.imu_state, "quaternion", drifted)) == Mode.WALK
    recorder = Recorder(tmp_path)
    for _ in range(60):
        rig.run(0.02, state=lambda state: put(state.imu_state, "quaternion", drifted))
        recorder.record(rig.controller, rig.robot.data.time)
    recorder.writer.submit(int).result()
    recorder.file.close()
    recorder.file = type("Full", (), {"write": lambda *_: (_ for _ in ()).throw(OSError("No space")), "close": int})()
    recorder.record(rig.controller, 9)
    recorder.close()
    assert "The log stops here: No space" in caplog.text
    data = FootholdData.load(recorder.path)
    np.testing.assert_allclose(data.heading[:, 0], [[math.cos(2), math.sin(2)]] * 60, atol=1e-4)
    np.testing.assert_allclose(data.inputs[0, 0, 6:9], turn.inv().apply([0, 0, -1]), atol=1e-4)


def test_map_faults_are_what_they_say(exported):
    tile, sections = obstacle_course(rise=0.1, gap=0.2, drop=0.3)
    robot = SimulatedRobot(tile, NoiseConfig(heights=0))
    along = robot.ground.height(np.array([0.9, 1.1, 2.0, 5.9, 6.1, 6.3, 7.6]), 0)
    np.testing.assert_allclose(along, [0, 0.1, 0.4, 0.4, -2, 0.4, 0.1], atol=1e-6)
    assert sections["gap"] == (6, 6.2)
    shifted = robot.map(MapFaults(offset=(0.2, 0, 0.05)))
    np.testing.assert_allclose(shifted.height(np.array([1.15, 1.25]), 0), [0.05, 0.15], atol=1e-6)
    assert np.isnan(robot.map(MapFaults(unknown=0.3)).heights[:, 80:120][60:].mean(1)).any()
    assert np.isnan(robot.map(MapFaults(unknown=0.3)).heights).mean() == pytest.approx(0.3, abs=0.03)
    late = walk(exported, tile, seconds=0.5, noise=NoiseConfig(heights=0), faults=MapFaults(delay=0.2))
    np.testing.assert_allclose(late.inputs[20]["heights"][0, 10, 16], -late.qpos[10, 2], atol=1e-6)
