"""Real processes, in real time, over DDS on loopback and on domains other than the robot's."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

pytest.importorskip("cyclonedds", reason="cyclonedds is not installed; docs/hardware.md says how to build it")

from watchstep import FootholdData, make_tile
from watchstep.cli import main
from watchstep.deploy import Runtime
from watchstep.deploy.controller import L2, REMOTE, UP, MotorCommand
from watchstep.deploy.dds import LOOPBACK, Bus, Network, crc, low_command, messages, newest
from watchstep.rehearsal import realtime
from watchstep.rehearsal.robot import MockRobot, Script
from watchstep.robot import G1
from watchstep.sim.mujoco.simulated import SimulatedRobot

pytestmark = pytest.mark.realtime
LOCAL = LOOPBACK[sys.platform == "darwin"]
DOMAIN = 78
DOMAINS = {"0.10": DOMAIN, "11": DOMAIN + 3}  # apart, since a case's writer may outlive it


def test_one_command_rehearses_standing_walking_over_boxes_and_stopping(exported, tmp_path):
    command = [sys.executable, "-m", "watchstep", "deploy", exported.parent, "--rehearse", "--logs", tmp_path]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    report = json.loads(done.stdout)
    assert (report["fell"], report["refused"], report["damped"]) == (False, 0, True), done.stderr
    assert report["distance_m"] > 2.5 and report["final_speed"] < 0.3  # it sways, and may take a step to balance
    assert [line.split()[2] for line in Path(report["log"]).with_suffix(".txt").read_text().splitlines()] == [
        "Passive.",
        "A",
        "Standing.",
        "Walking.",
        "Passive:",
        "Stopped,",
    ]
    walk = FootholdData.load(report["log"])  # 1 s of standing, 6 of walking, 2 of standing
    assert (walk.base_pos[-1] - walk.base_pos[-51]).norm() < 0.15
    touchdowns = walk.touchdowns()
    assert 12 <= touchdowns[50:350].sum() <= 18 and touchdowns[-50:].sum() <= 1


def test_each_joint_has_its_own_slot_and_the_crc_is_the_bitwise_one(exported):
    runtime = Runtime(exported)
    motors = MotorCommand(np.arange(29) / 100, runtime.stiffness, runtime.damping)
    command = low_command(motors, 11)
    assert [m.mode for m in command.motor_cmd] == [1] * 29 + [0] * 6 and (command.mode_pr, command.mode_machine) == (
        0,
        11,
    )
    knee, elbow = command.motor_cmd[9], command.motor_cmd[18]  # the right one and the left one
    assert (knee.q, knee.kp, elbow.q, elbow.kp) == (0.09, 150, 0.18, 40)
    assert (G1.joint_names[9], G1.joint_names[18]) == ("right_knee_joint", "left_elbow_joint")
    words, register = [11 << 8], 0xFFFFFFFF
    for m in command.motor_cmd:
        words += [m.mode, *np.float32([m.q, m.dq, m.tau, m.kp, m.kd]).view(np.uint32).tolist(), 0]
    for word in [*words, 0, 0, 0, 0]:
        for bit in reversed(range(32)):
            register = (register << 1 & 0xFFFFFFFF) ^ (0x04C11DB7 * (register >> 31 ^ word >> bit & 1))
    assert command.crc == crc(command) == register


def test_the_driver_refuses_to_share_the_motors_and_sends_nothing(exported, tmp_path):
    command = [sys.executable, "-m", "watchstep", "deploy", exported.parent, "--rehearse", "--fault", "rival"]
    done = subprocess.run([*command, "--logs", tmp_path], capture_output=True, text=True, timeout=120)
    assert done.returncode == 2 and "L2+R2" in done.stderr and "A G1 is there" not in done.stderr


def test_wrong_names_are_refused(exported, capsys):
    cases = {
        "Unknown network interface 'nonesuch0'": ["--interface", "nonesuch0"],
        "Did you mean 'boxes'": ["--rehearse", "boxs"],
        "Did you mean 'map-dead'": ["--rehearse", "--fault", "map_dead"],
    }
    for cause, arguments in cases.items():
        assert main(["deploy", str(exported.parent), *arguments]) == 2 and cause in capsys.readouterr().err


@pytest.fixture(scope="module")
def buses():
    return {dialect: Bus(Network(LOCAL, domain)) for dialect, domain in DOMAINS.items()}


@pytest.mark.parametrize(
    ("end", "dialect"),
    [
        ("state cut", "0.10"),
        ("SIGTERM", "0.10"),
        ("SIGINT", "11"),
        ("SIGKILL", "11"),
        ("SIGSTOP", "0.10"),
        ("23 joints", "0.10"),
    ],
)
def test_the_exported_driver_damps_the_motors_whatever_ends_it(exported, tmp_path, buses, end, dialect):
    bus = buses[dialect]
    types, robot = messages.DIALECTS[dialect], MockRobot(SimulatedRobot(make_tile("flat")), Script())
    states, commands = bus.writer("rt/lowstate", types.LowState), bus.reader("rt/lowcmd", types.LowCmd)
    command = [sys.executable, "watchstep.pyz", "deploy", ".", "--interface", LOCAL, "--domain", str(DOMAINS[dialect])]
    driver = subprocess.Popen([*command, "--logs", tmp_path], cwd=exported.parent, start_new_session=True)

    def wait_for(stiff, send=True, machine=5):
        for tick in range(1, 10_000):
            state = robot.state()
            state.tick, state.mode_machine = time.time_ns() // 10**6 % 2**32, machine
            state.wireless_remote = REMOTE.pack((L2 | UP) * (tick // 10 % 2), 0, 0, 0)
            if send:
                states.write(types.LowState(**vars(state)))
            if (heard := newest(commands)) and any(m.kp for m in heard.motor_cmd) == stiff:
                return heard
            time.sleep(0.002)
        raise TimeoutError

    try:
        wait_for(stiff=False)
        wait_for(stiff=True)
        if end.startswith("SIG"):
            os.killpg(driver.pid, getattr(signal, end))
        ended = time.monotonic()
        heard = wait_for(stiff=False, send=end != "state cut", machine=4 if end == "23 joints" else 5)
        print(f"{end}: damping after {1e3 * (time.monotonic() - ended):.0f} ms")
        assert [m.kd for m in heard.motor_cmd[:29]] == [3] * 29 and heard.mode_machine == 5
        if end in ("SIGTERM", "SIGINT", "23 joints"):
            assert driver.wait(10) == (2 if end == "23 joints" else 0)
    finally:
        driver.kill()
        driver.wait()
        time.sleep(0.4)  # for the guard's last commands


def test_the_simulated_robot_ignores_commands_with_a_wrong_crc(monkeypatch):
    good = low_command(MotorCommand(np.zeros(29), np.zeros(29), np.ones(29)), 5)
    bad = low_command(MotorCommand(np.zeros(29), np.ones(29), np.ones(29)), 5)
    bad.crc ^= 1
    heard = iter([good, bad, bad])
    monkeypatch.setattr(realtime, "newest", lambda reader: next(heard, None))
    monkeypatch.setattr(Script, "end", 0.1)
    report = realtime.simulate(Network(LOCAL, DOMAIN + 1), Script(), "flat", 0)
    assert (report["commands"], report["refused"], report["damped"]) == (1, 2, True)


@pytest.mark.skipif("WATCHSTEP_UNITREE_PYTHON" not in os.environ, reason="no Python with Unitree's SDK is named")
def test_unitrees_own_sdk_accepts_our_commands_and_we_read_its_messages():
    bus, rng = Bus(Network(LOCAL, DOMAIN + 2)), np.random.default_rng(0)
    odometry, answers = bus.reader("rt/odom", messages.Odometry), {}
    peer = [os.environ["WATCHSTEP_UNITREE_PYTHON"], Path(__file__).with_name("unitree_peer.py"), LOCAL, str(DOMAIN + 2)]
    with subprocess.Popen(peer) as sdk, contextlib.ExitStack() as stack:
        stack.callback(sdk.kill)
        sent, deadline = {}, time.monotonic() + 30
        types = messages.DIALECTS[bus.find_robot(lambda: time.monotonic() > deadline)]
        commands, states = bus.writer("rt/lowcmd", types.LowCmd), bus.reader("rt/lowstate", types.LowState)
        while len(answers) < 200 and time.monotonic() < deadline:
            command = low_command(MotorCommand(*rng.uniform(-3, 200, (3, 29))), int(rng.integers(256)), types)
            commands.write(sent.setdefault(command.crc, command))
            time.sleep(0.01)
            if state := newest(states):
                answers[state.tick] = state
    assert len(answers) == 200
    for checksum, state in answers.items():  # the peer answers with the SDK's CRC of each command, and its contents
        command = sent[checksum]
        assert state.mode_machine == command.mode_machine and REMOTE.unpack(bytes(state.wireless_remote))[0] == L2 | UP
        echoed = [[m.q, m.dq, m.tau_est] for m in state.motor_state]
        np.testing.assert_array_equal(echoed, np.float32([[m.q, m.kp, m.kd] for m in command.motor_cmd]))
        assert state.imu_state.quaternion == [1, 2, 3, 4] and state.imu_state.gyroscope == [5, 6, 7]
    moved = newest(odometry)
    assert (moved.header.frame_id, moved.pose.pose.orientation.w, moved.twist.twist.linear.y) == ("odom", 4, 6)
