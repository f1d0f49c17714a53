"""A simulated G1 that speaks the real one's wire, on loopback and in real time, with an operator at its remote."""

from __future__ import annotations

import json
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from watchstep.deploy import ElevationMap
from watchstep.deploy.controller import DAMPING, FULL_ROBOTS, L2, R2, RAMP_S, REMOTE, UP, A, B, Controller
from watchstep.deploy.driver import drive
from watchstep.deploy.messages import UNITREE
from watchstep.deploy.wire import LOOPBACK, Bus, Network, crc, messages, newest
from watchstep.errors import InputError
from watchstep.robot import g1
from watchstep.sim.mujoco.playback import MAP_PERIOD, SimulatedG1
from watchstep.terrain.catalog import make_tile

DOMAIN = 77
"""Never the robot's own, which is 0."""
STATE_PERIOD, ODOMETRY_PERIOD = 0.004, 0.02
STAND_AT, WALK_AT = 0.3, 0.8 + RAMP_S


@dataclass(frozen=True)
class Script:
    """The operator stands the robot, starts the policy, walks for `seconds`, lets go of the stick, and presses L2+B."""

    terrain: str = "boxes"
    difficulty: float = 0.0
    seconds: float = 6.0
    stick: float = 0.75

    @property
    def end(self) -> float:
        return WALK_AT + 1 + self.seconds + 2

    def remote(self, now: float, robot: SimulatedG1) -> bytes:
        buttons = (L2 | UP) * (STAND_AT < now < STAND_AT + 0.2) | (R2 | A) * (WALK_AT < now < WALK_AT + 0.2)
        walking = 0 < now - WALK_AT - 1 < self.seconds
        return REMOTE.pack(buttons | (L2 | B) * (now > self.end), 0, -robot.steering() * walking, self.stick * walking)


def simulate(network: Network, script: Script) -> dict[str, Any]:
    """Be the robot, from the first command that comes until the script ends, and return how it went.

    A gantry holds the pelvis until the policy starts. A command with a wrong CRC or `mode_machine` is ignored.
    """
    if network.interface not in LOOPBACK:
        raise InputError("The simulated robot runs on the loopback interface only.")
    robot, bus = SimulatedG1(make_tile(script.terrain, script.difficulty, size=16)), Bus(network)
    commands, states = bus.reader("rt/lowcmd", UNITREE.LowCmd), bus.writer("rt/lowstate", UNITREE.LowState)
    odometry, maps = (
        bus.writer(network.odometry_topic, messages.Odometry),
        bus.writer(network.map_topic, messages.GridMap),
    )
    data, hung = robot.data, robot.data.qpos[:7].copy()
    report = {"commands": 0, "refused": 0, "fell": False, "distance_m": 0.0, "final_speed": 0.0, "damped": False}
    robot.command(*DAMPING)
    tick, now, clock, begun = 0, 0.0, time.monotonic(), time.monotonic()
    while now < script.end + 0.3 and (report["commands"] or time.monotonic() < begun + 60):
        if command := newest(commands):
            sound = command.crc == crc(command) and command.mode_machine == FULL_ROBOTS[0]
            report["commands" if sound else "refused"] += 1
            if sound:
                motors = np.array([[m.q, m.kp * m.mode, m.kd * m.mode] for m in command.motor_cmd[: g1.JOINTS]])
                robot.command(*motors.T)
                report["damped"] = not motors[:, 1].any()
        if now < WALK_AT + 0.1:
            data.qpos[:7], data.qvel[:6] = hung, 0
        robot.advance(round(STATE_PERIOD / robot.model.opt.timestep))
        states.write(low_state(robot, tick, script.remote(now, robot)))
        if tick % round(ODOMETRY_PERIOD / STATE_PERIOD) == 0:
            odometry.write(odometry_message(robot))
        if tick % round(MAP_PERIOD / STATE_PERIOD) == 0:
            maps.write(map_message(robot.map(), network.layer))
        if now < script.end:
            report["final_speed"] = round(float(np.linalg.norm(data.qvel[:2])), 3)
            report |= {"fell": report["fell"] or robot.fallen(), "distance_m": round(float(data.qpos[0]), 2)}
        if not now:
            started = time.monotonic()
        tick, now = tick + 1, now + STATE_PERIOD * bool(report["commands"])
        clock = max(clock + STATE_PERIOD, time.monotonic() - 0.02)  # after a stall it does not race to catch up
        time.sleep(max(clock - time.monotonic(), 0))
    return report | {"real_time_factor": round(now / (time.monotonic() - started), 2)}


def low_state(robot: SimulatedG1, tick: int, remote: bytes) -> Any:
    readings = robot.readings()
    joints = np.pad(np.transpose(readings[3:]), [(0, messages.MOTOR_SLOTS - g1.JOINTS), (0, 0)]).tolist()
    motors = [UNITREE.MotorState(1, q, dq, 0.0, 0.0, [30, 30], 48.0, [0, 0], 0, [0] * 4) for q, dq in joints]
    imu = UNITREE.ImuState(readings.base_quat.tolist(), readings.base_ang_vel.tolist(), [0.0] * 3, [0.0] * 3, 30)
    return UNITREE.LowState([0, 0], 0, FULL_ROBOTS[0], tick, imu, motors, remote, [0] * 4, 0)


def odometry_message(robot: SimulatedG1) -> Any:
    (x, y, z, w, *axis), readings = robot.data.qpos[:7].tolist(), robot.readings()
    pose = messages.Pose(messages.Point(x, y, z), messages.Quaternion(*axis, w))
    twist = messages.Twist(*(messages.Vector3(*velocity.tolist()) for velocity in readings[:2]))
    return messages.Odometry(
        _header(robot.data.time), "pelvis", messages.PoseWithCovariance(pose, [0.0] * 36),
        messages.TwistWithCovariance(twist, [0.0] * 36),
    )  # fmt: skip


def map_message(ground: ElevationMap, layer: str = "elevation") -> Any:
    """As a mapper sends it: the buffer's start has moved along with the map."""
    (rows, columns), (x0, x1, y0, y1) = ground.heights.shape, ground.bounds
    start = -round(x0 / ground.resolution) % rows, -round(y0 / ground.resolution) % columns
    dimensions = [
        messages.Dimension("column_index", columns, rows * columns),
        messages.Dimension("row_index", rows, rows),
    ]
    cells = np.roll(ground.heights[::-1, ::-1], start, (0, 1)).T.ravel().tolist()
    centre = messages.Pose(messages.Point((x0 + x1) / 2, (y0 + y1) / 2, 0.0), messages.Quaternion(0.0, 0.0, 0.0, 1.0))
    return messages.GridMap(
        _header(ground.stamp), messages.GridMapInfo(ground.resolution, x1 - x0, y1 - y0, centre), [layer], [layer],
        [messages.Floats(messages.Layout(dimensions, 0), cells)], *start,
    )  # fmt: skip


def _header(stamp: float) -> Any:
    return messages.Header(messages.Time(int(stamp), int(stamp % 1 * 1e9)), "odom")


def rehearse(controller: Controller, network: Network, logs: str | Path, script: Script) -> dict[str, Any]:
    """Start the simulated robot in a process of its own, drive it as if it were real, and return its report."""
    if network.interface not in LOOPBACK:
        raise InputError("A rehearsal runs on the loopback interface only. Leave --interface out.")
    make_tile(script.terrain, script.difficulty)  # refuse bad input here, and not in the other process
    command = [sys.executable, "-m", __name__, json.dumps([vars(network), vars(script)])]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, start_new_session=True) as robot:
        try:
            path = drive(controller, network, logs, stop=lambda: robot.poll() is not None)
        finally:
            interrupted = robot.poll() is None
            robot.kill()
        if interrupted:
            raise KeyboardInterrupt
        if robot.returncode:
            raise OSError("The simulated robot stopped with an error.")
        return json.loads(robot.communicate()[0]) | {"log": str(path)}


if __name__ == "__main__":
    where, what = json.loads(sys.argv[1])
    print(json.dumps(simulate(Network(**where), Script(**what))))
