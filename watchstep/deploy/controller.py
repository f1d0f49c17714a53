"""The state machine between the robot's messages and its motors: passive, stand and walk.

Damping is a fall, so it is only for a lost state, a tilt, L2+B and a motor past Unitree's limits. On any other fault
the robot does not start, or stops and keeps balancing until R2+A is pressed anew.
"""

from __future__ import annotations

import enum
import logging
import math
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from watchstep.deploy.kinematics import G1_MOTORS, JOINT_NAMES, LOWER, UPPER
from watchstep.deploy.maps import ElevationMap
from watchstep.deploy.perception import Perception, check_fresh
from watchstep.deploy.runtime import Fault, Pose, Readings, Runtime
from watchstep.errors import InputError, check_range
from watchstep.frames import gravity_direction

log = logging.getLogger("watchstep.deploy")

STATE_TIMEOUT, STALL_TIMEOUT, REMOTE_TIMEOUT, RIVAL_TIMEOUT = 0.06, 0.25, 3.0, 1.0
MAX_TILT, RAMP_S = 0.8, 2.0
DECELERATION = 1.3
"""Of the command after a fault, per second. A dead stop at the edge of a gap or a stair is likelier to be a fall."""
WARM, HOT, TOO_HOT = (70, 100), (80, 110), (85, 120)
"""Degrees Celsius at a motor's casing and in its winding: to warn from, to stop from, and Unitree's limits."""
JOINTS = len(JOINT_NAMES)
MODE_MACHINES = {"g1": (5, 11, 13, 15), "g1-locked-waist": (6, 12, 14, 16), "g1-23": (4, 10)}
DESCRIPTIONS = {"g1": "29 free joints", "g1-locked-waist": "a locked waist", "g1-23": "23 joints"}
R2, L2, A, B, UP = (1 << bit for bit in (4, 5, 8, 9, 12))
REMOTE = struct.Struct("<2xHff8xf16x")
"""The remote's 40 bytes: the buttons, the left stick's x, the right stick's x and the left stick's y."""
RIVAL = (
    "Another controller is writing rt/lowcmd. To release the built-in one, hang the robot, press L2+B, and then L2+R2 "
    "for debug mode. Close any other program that drives the motors."
)


class Mode(enum.IntEnum):
    PASSIVE = 0
    STAND = 1
    WALK = 2  # the policy runs, and balances even when the robot is stopped


class MotorCommand(NamedTuple):
    """Each of the 29 motors applies stiffness (position - q) - damping dq. A variant's missing ones get no gains."""

    position: np.ndarray
    stiffness: np.ndarray
    damping: np.ndarray


DAMPING = MotorCommand(np.zeros(JOINTS), np.zeros(JOINTS), np.full(JOINTS, 3.0))


class Controller:
    """Hand it each message as it comes, and call `tick` several times per control period, with any clock in seconds.

    Args:
        runtime: the exported policy.
        max_speed: in m/s and rad/s, at full stick.
        full_robot: a `mode_machine` that we do not know, and that the user says is the variant that the policy is for.
        odometry_frame: what the odometry tracks, if not its `child_frame_id`: a name, or a mounting on the torso.
    """

    def __init__(
        self,
        runtime: Runtime,
        max_speed: float = 0.8,
        full_robot: int | None = None,
        odometry_frame: str | Sequence[float] | None = None,
    ) -> None:
        check_range("max_speed", max_speed, 0.1, 1)
        if runtime.variant is None:
            raise InputError(f"{runtime.policy.path} is for another robot. This driver is for Unitree's G1 alone.")
        self.variant, self.present = runtime.variant, G1_MOTORS[runtime.variant]
        self.runtime, self.max_speed, self.full_robot = runtime, max_speed, full_robot
        self.perception = Perception(odometry_frame)
        self.mode, self.motors, self.steps = Mode.PASSIVE, DAMPING, 0
        self.stopped = ""  # why the sticks are ignored
        self.state: Any = None
        self.state_fault = ""  # why the newest state was passed over
        self.state_at = self.remote_at = self.rival_at = self.warned_at = -math.inf
        self.buttons, self.pressed = 0xFFFF, 0  # so that a button held from the start does nothing
        self.sticks, self.command = np.zeros(3), np.zeros(3)
        self.since, self.due, self.ticked = 0.0, 0.0, math.inf

    def on_state(self, state: Any, now: float) -> None:
        """A LowState. One that repeats the last `tick`, or whose readings are impossible, is not news."""
        self._check_variant(state.mode_machine)
        if self.state is not None and state.tick == self.state.tick:
            return
        imu, motors = state.imu_state, [state.motor_state[motor] for motor in self.present]
        gyro, quat = np.array(imu.gyroscope, float), np.array(imu.quaternion, float)
        joint_pos, joint_vel = self._spread([motor.q for motor in motors]), self._spread([motor.dq for motor in motors])
        if not (abs(np.concatenate([gyro, joint_pos, joint_vel])).max() < 1e3 and abs(quat @ quat - 1) < 0.2):
            self.state_fault = "The robot's readings are not finite, or the IMU's quaternion is not of unit length."
            return
        self.state, self.state_at, self.state_fault = state, now, ""
        measured, legs = Readings(np.zeros(3), gyro, quat, joint_pos, joint_vel), self.perception.legs
        position, stiffness, damping = self.motors
        torque = stiffness * (position - joint_pos) - damping * joint_vel
        legs.update(
            measured, np.array(getattr(imu, "accelerometer", (0, 0, 0)), float), torque, now, self.mode == Mode.WALK
        )
        self.readings = measured._replace(base_lin_vel=legs.velocity_b)

        remote = bytes(state.wireless_remote)
        buttons, left_x, right_x, left_y = REMOTE.unpack(remote)
        self.buttons, self.pressed = buttons, self.pressed | (buttons & ~self.buttons)
        self.sticks = np.array([left_y, -left_x, -right_x]).clip(-1, 1) * [1, 0.5, 1] * self.max_speed
        if any(remote):
            self.remote_at = now

    def on_odometry(self, odometry: Any, now: float) -> None:
        """An Odometry: the pose of its `child_frame_id`, in the map's frame."""
        if self.state is not None:
            self.perception.on_odometry(odometry, now)

    def on_map(self, ground: ElevationMap, now: float) -> None:
        self.perception.on_map(ground, now)

    def on_rival_command(self, now: float) -> None:
        """A LowCmd that another program wrote. While the robot is passive, this raises `InputError`."""
        self.rival_at = now
        if self.mode == Mode.PASSIVE:
            raise InputError(RIVAL)

    def tick(self, now: float) -> MotorCommand:
        """What the motors are to do now."""
        pressed, self.pressed = self.pressed, 0
        paused, self.ticked = now - self.ticked, now

        def asked(combination: int) -> bool:
            return self.buttons & combination == combination and bool(pressed & combination)

        try:
            if self.mode and paused > STALL_TIMEOUT:
                raise Fault(f"This program stalled, and lost the robot's state for {1e3 * paused:.0f} ms.")
            if self.mode == Mode.PASSIVE and asked(L2 | UP):
                self.mode, self.since, self.due = Mode.STAND, now, now
                self.start_pos = np.clip(self.readings.joint_pos, LOWER, UPPER)[self.present]
                log.info("Standing. Press R2+A to walk.")
            if self.mode:
                self._check_state(now)
            if asked(R2 | A) and (self.mode == Mode.STAND or self.stopped):
                self._start_walking(now)
            self._act(now)
        except Fault as fault:
            self.mode, self.motors, self.stopped = Mode.PASSIVE, DAMPING, ""
            self.perception.tracking = False
            log.warning(f"Passive: {fault}")
        return self.motors

    def pose(self) -> Pose:
        """The pelvis's, in the map's frame. NaN until there has been odometry."""
        return self.perception.pose()

    def _start_walking(self, now: float) -> None:
        try:
            if now - self.since < RAMP_S:
                raise Fault("It has not reached the standing pose yet.")
            self._check_hardware(now)
            self.perception.start(now)
        except Fault as fault:
            log.warning(f"Not walking: {fault}")
            return
        if self.mode == Mode.STAND:
            self.runtime.reset()
            self.mode, self.due = Mode.WALK, now
        self.stopped = ""
        log.info("Walking. L2+B makes it passive.")

    def _act(self, now: float) -> None:
        runtime = self.runtime
        if self.mode == Mode.STAND:
            share = min((now - self.since) / RAMP_S, 1)
            self._hold(self.start_pos + share * (runtime.default_pos - self.start_pos))
        if self.state is None or now < self.due - runtime.step_dt / 8:
            return
        self.due = max(self.due + runtime.step_dt, now + runtime.step_dt / 2)
        self.steps += 1
        if now - self.warned_at > 10 and (warm := self._hot_motor(WARM)):
            self.warned_at = now
            log.warning(warm)
        if self.mode and (too_hot := self._hot_motor((TOO_HOT[0] + 1, TOO_HOT[1] + 1))):  # in whole degrees
            raise Fault(f"{too_hot} That is past Unitree's limits.")
        if self.mode == Mode.WALK:
            self._step_policy(now)
        else:
            self.command = np.zeros(3)

    def _step_policy(self, now: float) -> None:
        runtime, ground = self.runtime, self.perception.policy_map
        self.perception.correct_height(runtime.step_dt)
        pose = self.pose()
        if not self.stopped:
            try:
                self._check_hardware(now)
                self.perception.check(now, self.sticks)
            except Fault as fault:
                self.stopped = str(fault)
                log.warning(f"Stopped: {fault} It keeps its balance; press R2+A to walk on.")
        if self.stopped or self.remote_at < self.state_at:
            change = DECELERATION * runtime.step_dt
            self.command = self.command - self.command.clip(-change, change)
        else:
            self.command = self.sticks
        readings = Readings(*self.readings[:3], *(values[self.present] for values in self.readings[3:]))
        self._hold(runtime.step(readings, pose, ground, self.command.tolist()))

    def _hold(self, targets: np.ndarray) -> None:
        self.motors = MotorCommand(*map(self._spread, (targets, self.runtime.stiffness, self.runtime.damping)))

    def _spread(self, values: Sequence[float] | np.ndarray) -> np.ndarray:
        """The values of the motors that this variant has, in their places among the 29."""
        spread = np.zeros(JOINTS)
        spread[self.present] = values
        return spread

    def _motor_states(self) -> list[tuple[str, Any]]:
        return [(JOINT_NAMES[motor], self.state.motor_state[motor]) for motor in self.present]

    def _check_state(self, now: float) -> None:
        """The faults that end in damping."""
        if self.buttons & (L2 | B) == L2 | B:
            raise Fault("L2+B was pressed.")
        if self.state_fault and now - self.state_at > STATE_TIMEOUT:
            raise Fault(self.state_fault)
        check_fresh("state", now - self.state_at, STATE_TIMEOUT)
        if (upright := -gravity_direction(self.readings.base_quat)[2]) < math.cos(MAX_TILT):
            raise Fault(f"The robot is tilted by {math.degrees(math.acos(max(float(upright), -1))):.0f} degrees.")

    def _check_hardware(self, now: float) -> None:
        """The faults of the robot itself that it can stand through."""
        if now - self.rival_at < RIVAL_TIMEOUT:
            raise Fault(RIVAL)
        if now - self.remote_at > REMOTE_TIMEOUT or np.isnan(self.sticks).any():
            raise Fault("The remote is lost.")
        if hot := self._hot_motor(HOT):
            raise Fault(f"{hot} Let it cool.")
        for name, motor in self._motor_states():
            if motor.motorstate:
                raise Fault(f"The motor of {name} reports the error {motor.motorstate:#x}.")

    def _hot_motor(self, limits: tuple[int, int]) -> str:
        """A sentence on the first motor that has reached either of `limits`, if there is one."""
        for name, motor in self._motor_states():
            casing, winding = motor.temperature
            if casing >= limits[0] or winding >= limits[1]:
                return f"The motor of {name} is hot: {casing} C at its casing and {winding} C in its winding."
        return ""

    def _check_variant(self, mode_machine: int) -> None:
        for variant, known in MODE_MACHINES.items():
            if mode_machine in known and variant != self.variant:
                raise InputError(
                    f"This G1 has {DESCRIPTIONS[variant]} (mode_machine {mode_machine}), but the policy was made for "
                    f"{DESCRIPTIONS[self.variant]}. Fine-tune it with --robot.model {variant}."
                )
        if mode_machine not in (*MODE_MACHINES[self.variant], self.full_robot):
            raise InputError(
                f"mode_machine {mode_machine} is not a G1 that we know. If it has {DESCRIPTIONS[self.variant]}, add "
                f"--mode-machine {mode_machine}."
            )
