"""`watchstep deploy --rehearse`: the mock robot in a process of its own, in real time, over DDS on loopback."""

from __future__ import annotations

import json
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np

from watchstep.deploy.controller import DAMPING, JOINTS, Controller
from watchstep.deploy.dds import LOOPBACK, Bus, Network, crc, low_command, messages, newest
from watchstep.deploy.driver import drive
from watchstep.errors import InputError
from watchstep.rehearsal.robot import STATE_PERIOD, MockRobot, Script
from watchstep.robot import read_robot
from watchstep.sim.mujoco.simulated import SimulatedRobot
from watchstep.terrain.catalog import make_tile

DOMAIN = 77
"""Never the robot's own, which is 0."""


def simulate(network: Network, script: Script, terrain: str, difficulty: float, variant: str = "g1") -> dict[str, Any]:
    """Be the robot, from the first command that comes until the script ends, and return how it went.

    A command with a wrong CRC or `mode_machine` is ignored.
    """
    if network.interface not in LOOPBACK:
        raise InputError("The simulated robot runs on the loopback interface only.")
    body = SimulatedRobot(make_tile(terrain, difficulty, size=16), robot=read_robot(variant))
    robot = MockRobot(body, script, network.layer)
    bus, types = Bus(network), messages.UNITREE
    commands = bus.reader("rt/lowcmd", types.LowCmd)
    topics = {
        "state": ("rt/lowstate", types.LowState),
        "odometry": (network.odometry_topic, messages.Odometry),
        "map": (network.map_topic, messages.GridMap),
    }
    writers = {name: bus.writer(*topic) for name, topic in topics.items()}
    rival = bus.writer("rt/lowcmd", types.LowCmd)
    report = {"commands": 0, "refused": 0, "damped": False}
    clock = started = time.monotonic()
    give_up = started + 60
    while robot.now < script.end + 0.3 and (report["commands"] or clock < give_up):
        if command := newest(commands):
            sound = command.crc == crc(command) and command.mode_machine == robot.mode_machine
            report["commands" if sound else "refused"] += 1
            if sound:
                motors = np.array([[m.q, m.kp * m.mode, m.kd * m.mode] for m in command.motor_cmd[:JOINTS]])
                robot.command(*motors.T)
                report["damped"] = not motors[:, 1].any()
        if not report["commands"]:
            started = time.monotonic()
        robot.epoch = time.time() - robot.body.data.time - STATE_PERIOD
        for name, message in robot.step(running=report["commands"] > 0).items():
            writers[name].write(topics[name][1](**vars(message)))
        if robot.has("rival"):
            rival.write(low_command(DAMPING._replace(damping=DAMPING.damping * 2), robot.mode_machine))
        clock = max(clock + STATE_PERIOD, time.monotonic() - 0.02)  # after a stall it does not race to catch up
        time.sleep(max(clock - time.monotonic(), 0))
    return report | {
        "fell": robot.fell,
        "distance_m": round(robot.distance, 2),
        "final_speed": round(robot.speed, 3),
        "real_time_factor": round(robot.now / (time.monotonic() - started), 2),
    }


def rehearse(
    controller: Controller, network: Network, logs: str | Path, script: Script, terrain: str, difficulty: float
) -> dict[str, Any]:
    """Start the simulated robot, drive it as if it were real, and return its report."""
    if network.interface not in LOOPBACK:
        raise InputError("A rehearsal runs on the loopback interface only. Leave --interface out.")
    make_tile(terrain, difficulty)  # refuse bad input here, and not in the other process
    arguments = [vars(network), vars(script), terrain, difficulty, controller.variant]
    command = [sys.executable, "-m", __name__, json.dumps(arguments)]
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
    where, what, *ground = json.loads(sys.argv[1])
    print(json.dumps(simulate(Network(**where), Script(**what), *ground)))
