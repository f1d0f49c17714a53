"""Passive, stand, walk, and back to passive on any fault. It has no clock and no wire of its own."""

from __future__ import annotations

import enum
import logging
import math
import struct
from typing import Any, NamedTuple

import numpy as np

from watchstep.deploy.maps import ElevationMap, seconds
from watchstep.deploy.runtime import JOINT_NAMES, LOWER, UPPER, Fault, Pose, Readings, Runtime
from watchstep.errors import InputError, check_range
from watchstep.frames import gravity_direction, heading, rotate

log = logging.getLogger("watchstep.deploy")

TIMEOUTS = {"state": 0.06, "odometry": 0.25, "map": 1.0}
MAX_TILT, RAMP_S = 0.8, 2.0
JOINTS = len(JOINT_NAMES)
FULL_ROBOTS = (5, 11, 13, 15)
VARIANTS = dict.fromkeys((6, 12, 14, 16), "a locked waist") | dict.fromkeys((4, 10), "23 joints")
R2, L2, A, B, UP = (1 << bit for bit in (4, 5, 8, 9, 12))
REMOTE = struct.Struct("<2xHff8xf16x")
"""The remote's 40 bytes: the buttons, the left stick's x, the right stick's x and the left stick's y."""


class Mode(enum.IntEnum):
    PASSIVE = 0
    STAND = 1
    WALK = 2


class Motors(NamedTuple):
    position: np.ndarray
    stiffness: np.ndarray
    damping: np.ndarray


DAMPING = Motors(np.zeros(JOINTS), np.zeros(JOINTS), np.full(JOINTS, 3.0))


class Controller:
    """Hand it each message as it comes, and call `tick` several times per control period. Times are in seconds."""

    def __init__(self, runtime: Runtime, max_speed: float = 0.8, full_robot: int | None = None) -> None:
        """`full_robot` is a `mode_machine` that we do not know, and that the user says is a 29-joint G1."""
        check_range("max_speed", max_speed, 0.1, 1)
        self.runtime, self.max_speed, self.full_robot = runtime, max_speed, full_robot
        self.mode, self.motors, self.steps = Mode.PASSIVE, DAMPING, 0
        self.heard = dict.fromkeys(TIMEOUTS, -math.inf)
        self.state: Any = None
        self.odometry: Any = None
        self.map: ElevationMap | None = None
        self.buttons, self.pressed = 0xFFFF, 0  # so that a button held from the start does nothing
        self.command, self.since, self.due, self.ticked = np.zeros(3), 0.0, 0.0, math.inf

    def on_state(self, state: Any, now: float) -> None:
        """A LowState. One that repeats the last `tick` is not news."""
        if state.mode_machine in VARIANTS:
            raise InputError(
                f"This G1 has {VARIANTS[state.mode_machine]} (mode_machine {state.mode_machine}), but the policy "
                "was made for 29 free joints."
            )
        if state.mode_machine not in (*FULL_ROBOTS, self.full_robot):
            raise InputError(
                f"mode_machine {state.mode_machine} is not a G1 that we know. If it has 29 free joints, add "
                f"--mode-machine {state.mode_machine}."
            )
        if self.state is None or state.tick != self.state.tick:
            self.state, self.heard["state"] = state, now
            buttons, left_x, right_x, left_y = REMOTE.unpack(bytes(state.wireless_remote))
            self.buttons, self.pressed = buttons, self.pressed | (buttons & ~self.buttons)
            self.command = np.clip([left_y, -left_x, -right_x], -1, 1) * [1, 0.5, 1] * self.max_speed

    def on_odometry(self, odometry: Any, now: float) -> None:
        """An Odometry of the pelvis. One that repeats the last stamp is not news."""
        stamp = seconds(odometry.header.stamp)
        if not (stamp and self.odometry and stamp == seconds(self.odometry.header.stamp)):
            self.odometry, self.heard["odometry"] = odometry, now

    def on_map(self, ground: ElevationMap, now: float) -> None:
        if not (ground.stamp and self.map and ground.stamp == self.map.stamp):
            self.map, self.heard["map"] = ground, now

    def tick(self, now: float) -> Motors:
        """What the motors are to do now."""
        pressed, self.pressed, paused, self.ticked = self.pressed, 0, now - self.ticked, now

        def asked(combination: int) -> bool:
            return self.buttons & combination == combination and bool(pressed & combination)

        try:
            if self.mode and self.buttons & (L2 | B) == L2 | B:
                raise Fault("L2+B was pressed.")
            if self.mode and paused > TIMEOUTS["state"]:
                raise Fault(f"This program stalled for {1e3 * paused:.0f} ms.")
            if self.mode == Mode.PASSIVE and asked(L2 | UP):
                self._enter(Mode.STAND, now)
                self.start_pos = np.clip(self.readings().joint_pos, LOWER, UPPER)
            if self.mode:
                self._check_state(now)
            if self.mode == Mode.STAND and asked(R2 | A):
                self._start_walking(now)
            self._act(now)
        except Fault as fault:
            self.mode, self.motors = Mode.PASSIVE, DAMPING
            log.warning(f"Passive: {fault}")
        return self.motors

    def _enter(self, mode: Mode, now: float) -> None:
        self.mode, self.since, self.due = mode, now, now
        log.info("Standing. Press R2+A to walk." if mode == Mode.STAND else "Walking. L2+B stops it.")

    def _start_walking(self, now: float) -> None:
        """A robot that cannot walk yet keeps standing."""
        try:
            if now - self.since < RAMP_S:
                raise Fault("It has not reached the standing pose yet.")
            self._check_perception(now)
            assert self.map is not None
            pose = self.pose(now)
            if abs((clearance := pose.z - float(self.map.height(pose.x, pose.y))) - 0.76) > 0.2:  # False if unknown
                raise Fault(f"The odometry is {clearance:.2f} m above the map, where the pelvis would be 0.76 m.")
        except Fault as fault:
            log.warning(f"Not walking: {fault}")
            return
        self.runtime.reset()
        self._enter(Mode.WALK, now)

    def _act(self, now: float) -> None:
        runtime = self.runtime
        if self.mode == Mode.STAND:
            share = min((now - self.since) / RAMP_S, 1)
            position = self.start_pos + share * (runtime.default_pos - self.start_pos)
            self.motors = Motors(position, runtime.stiffness, runtime.damping)
        if self.mode == Mode.WALK:
            self._check_perception(now)
        if now >= self.due - runtime.step_dt / 8:
            self.due, self.steps = max(self.due + runtime.step_dt, now + runtime.step_dt / 2), self.steps + 1
            if self.mode == Mode.WALK and self.map:
                targets = runtime.step(self.readings(), self.pose(now), self.map, self.command.tolist())
                self.motors = Motors(targets, runtime.stiffness, runtime.damping)

    def _check_fresh(self, name: str, now: float) -> None:
        if (age := now - self.heard[name]) > TIMEOUTS[name]:
            raise Fault(f"No {name} has come" + (f" for {age:.2f} s." if age < math.inf else " yet."))

    def _check_state(self, now: float) -> None:
        self._check_fresh("state", now)
        readings = self.readings()
        if not np.isfinite(np.concatenate([*readings[1:], self.command])).all():
            raise Fault("The robot's state is not finite.")
        if abs(np.linalg.norm(readings.base_quat) - 1) > 0.1:
            raise Fault("The IMU's quaternion is not of unit length.")
        if (tilt := math.acos(np.clip(-gravity_direction(readings.base_quat)[2], -1, 1))) > MAX_TILT:
            raise Fault(f"The robot is tilted by {math.degrees(tilt):.0f} degrees.")

    def _check_perception(self, now: float) -> None:
        self._check_fresh("odometry", now)
        self._check_fresh("map", now)
        assert self.map is not None
        header = self.odometry.header
        if header.frame_id.lstrip("/") != self.map.frame:
            raise Fault(f"The odometry is in the frame {header.frame_id!r}, but the map in {self.map.frame!r}.")
        if self.map.stamp and (late := seconds(header.stamp) - self.map.stamp) > 2 * TIMEOUTS["map"]:
            raise Fault(f"The map is stamped {late:.1f} s before the odometry.")
        if not np.dot(gravity_direction(self._odometry_quat()), gravity_direction(self.readings().base_quat)) > 0.9:
            raise Fault("The odometry and the IMU disagree about which way is down. It must be that of the pelvis.")

    def _odometry_quat(self) -> np.ndarray:
        turn = self.odometry.pose.pose.orientation
        return np.array([turn.w, turn.x, turn.y, turn.z])

    def readings(self) -> Readings:
        """Until there is odometry, the linear velocity is NaN."""
        imu, motors = self.state.imu_state, self.state.motor_state[:JOINTS]
        linear = self.odometry.twist.twist.linear if self.odometry else None
        return Readings(
            np.array([linear.x, linear.y, linear.z] if linear else [np.nan] * 3), np.array(imu.gyroscope),
            np.array(imu.quaternion), np.array([m.q for m in motors]), np.array([m.dq for m in motors]),
        )  # fmt: skip

    def pose(self, now: float) -> Pose:
        """The odometry's, carried forward for the time since it came."""
        if not self.odometry:
            return Pose(*[math.nan] * 4)
        at, twist, age = self.odometry.pose.pose.position, self.odometry.twist.twist, now - self.heard["odometry"]
        cos, sin = (float(value) for value in heading(self._odometry_quat()))
        dx, dy = rotate(twist.linear.x * age, twist.linear.y * age, cos, sin)
        return Pose(at.x + dx, at.y + dy, at.z, math.atan2(sin, cos) + self.state.imu_state.gyroscope[2] * age)
