"""The deploy log: the readings, commands and targets, a row per control step. docs/formats.md has the columns."""

from __future__ import annotations

import logging
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from watchstep.deploy.controller import Controller, Mode, log
from watchstep.deploy.kinematics import JOINT_NAMES
from watchstep.frames import heading, rotate

JOINTS = [name.removesuffix("_joint") for name in JOINT_NAMES]
GROUPS = {
    "time": ["time"],
    "mode": ["mode"],
    "base_pos": ["base_x", "base_y", "base_z"],
    "base_quat": ["base_qw", "base_qx", "base_qy", "base_qz"],
    "base_lin_vel": ["base_vx", "base_vy", "base_vz"],
    "base_ang_vel": ["base_wx", "base_wy", "base_wz"],
    "command": ["command_vx", "command_vy", "command_yaw_rate"],
    **{f"joint_{kind}": [f"{joint}_{kind}" for joint in JOINTS] for kind in ("pos", "vel", "target")},
    "map": ["map_stamp", "map_unknown"],
    "footholds": [f"{side}_foothold_{axis}" for side in ("left", "right") for axis in "xyz"],
}


class Recorder:
    """The log's writer. It has a thread of its own, so that a slow or full disk cannot make the robot fall."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.path = folder / f"{time.strftime('%Y-%m-%d_%H-%M-%S')}_{time.time_ns() // 10**6 % 1000:03}.csv"
        self.file, self.failed = self.path.open("xb", buffering=0), False
        self.file.write((",".join(name for names in GROUPS.values() for name in names) + "\n").encode())
        self.events = logging.FileHandler(self.path.with_suffix(".txt"), encoding="utf-8")
        self.events.setFormatter(logging.Formatter("%(asctime)s %(message)s"))
        log.addHandler(self.events)
        self.writer = ThreadPoolExecutor(1)

    def record(self, controller: Controller, elapsed: float) -> None:
        readings, pose, ground = controller.readings, controller.pose(), controller.perception.map
        cos, sin = np.cos(pose.yaw), np.sin(pose.yaw)
        # The IMU's tilt, turned to the odometry's yaw.
        imu_cos, imu_sin = heading(readings.base_quat)
        half = np.nan_to_num(pose.yaw - np.arctan2(imu_sin, imu_cos)) / 2
        w, z = rotate(readings.base_quat[0], readings.base_quat[3], np.cos(half), np.sin(half))
        quat = [w, *rotate(readings.base_quat[1], readings.base_quat[2], np.cos(half), np.sin(half)), z]
        predicted = np.full(8, np.nan)
        if controller.mode == Mode.WALK and ground:
            ahead, left = controller.runtime.outputs[1][0, -2:].T
            x, y = np.add(rotate(ahead, left, cos, sin), [[pose.x], [pose.y]])
            predicted[:2] = ground.stamp, np.isnan(ground.around(pose, controller.runtime.points)).mean()
            predicted[2 : 2 + 3 * len(x)] = np.column_stack([x, y, ground.height(x, y)]).ravel()
        measured = [*readings[:2], controller.command, *readings[3:], controller.motors.position]
        self.writer.submit(
            self._write, np.concatenate([[elapsed, controller.mode], pose[:3], quat, *measured, predicted])
        )

    def _write(self, row: np.ndarray) -> None:
        try:
            if not self.failed:
                self.file.write((",".join(map(repr, row.round(5).tolist())).replace("nan", "") + "\n").encode())
        except OSError as error:
            self.failed = True
            log.warning(f"The log stops here: {error}")

    def close(self) -> None:
        self.writer.shutdown()
        self.file.close()
        log.removeHandler(self.events)
        self.events.close()
