"""The pelvis's pose in the map: leg odometry, corrected by the owner's odometry for as long as the two agree."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from watchstep.deploy.kinematics import origin, quat_rotation, transform, yaw_of
from watchstep.deploy.leg_odometry import LegOdometry
from watchstep.deploy.maps import seconds
from watchstep.deploy.runtime import Pose
from watchstep.errors import InputError

DELAYS = np.arange(0, 1.5, 0.01)
"""The ages, in seconds, that a message may have when it comes."""
CORRECTION_LAG_S = 0.15
JUMP_M, JUMP_RAD, JUMP_S = 0.07, 0.12, 0.15
"""A jump is a disagreement with the legs of this much beyond the usual, for this long."""


class Mounting(NamedTuple):
    """Where a frame is fixed to the robot."""

    on_torso: bool  # or else on the pelvis
    transform: np.ndarray


PELVIS, TORSO = Mounting(False, origin()), Mounting(True, origin())
MID_360 = [Mounting(True, origin(0.0003, 0, 0.428, roll, 0.051)) for roll in (math.pi, 0)]
"""Upside down, as it hangs; and upright, as older URDFs and some set-ups of its driver have it."""


def mountings(frame: str | Sequence[float]) -> list[Mounting]:
    """What a frame may be, the likeliest first. It is a name, or x, y, z, roll, pitch and yaw on `torso_link`."""
    if not isinstance(frame, str):
        if len(frame) != 6 or not all(abs(value) < 7 for value in frame):
            raise InputError(f"A mounting is x, y, z, roll, pitch and yaw, in metres and radians; got {frame}.")
        return [Mounting(True, origin(*frame))]
    if any(word in frame.lower() for word in ("body", "aft_mapped", "mid360", "livox", "lidar", "head")):
        return [*MID_360, PELVIS]
    return [TORSO if "torso" in frame.lower() else PELVIS]


class Localizer:
    """Keeps the turn and the shift that take the legs' frame to the map's. A message's twist is never read."""

    def __init__(self, legs: LegOdometry, frame: str | Sequence[float] | None = None) -> None:
        self.legs, self.stated = legs, None if frame is None else mountings(frame)
        self.candidates, self.mounting, self.frame = [PELVIS], PELVIS, ""
        self.yaw, self.shift = math.nan, np.full(3, math.nan)
        self.stamp, self.measured = -math.inf, np.full((4, 4), math.nan)  # of the newest message
        self.clock_offset = 0.0  # a stamp plus this is when the pose held, on our clock
        self.track: deque[list[float]] = deque(maxlen=25)  # stamp, x, y and z, ten times a second
        self.agreed_at, self.doubted_at, self.usual_error = -math.inf, math.inf, 0.02
        self.jumps, self.undo_jump = 0, np.eye(4)  # from the odometry's frame after a jump to that before it

    def receive(self, odometry: Any, now: float) -> bool:
        """Take an Odometry message, and return whether it is news: sound, newer than the last, and not stuck."""
        at, turn = odometry.pose.pose.position, odometry.pose.pose.orientation
        position, quat = np.array([at.x, at.y, at.z]), np.array([turn.w, turn.x, turn.y, turn.z])
        stamp = seconds(odometry.header.stamp) or now
        if not (abs(position).max() < 1e7 and abs(quat @ quat - 1) < 0.2) or 0 <= self.stamp - stamp < DELAYS[-1]:
            return False
        measured = transform(position, quat_rotation(quat))
        if (measured == self.measured).all() and np.linalg.norm(self.legs.state[1, :2]) > 0.25:
            return False
        self.stamp, self.measured, self.frame = stamp, measured, odometry.header.frame_id.lstrip("/")
        self.candidates = self.stated or mountings(odometry.child_frame_id)
        if abs(now - stamp - self.clock_offset) > DELAYS[-1]:  # it is stamped by another clock
            self.clock_offset = now - stamp
            self.track.clear()
        self.clock_offset = min(self.clock_offset, now - stamp)
        return True

    def upright(self) -> list[Mounting]:
        """The candidates with which the odometry and the IMU agree on which way is down."""
        return [each for each in self.candidates if self.measured[2, :3] @ self._expected(each)[2, :3] > 0.9]

    def align(self, mounting: Mounting) -> None:
        """Take the newest message at its word."""
        self.mounting, self.doubted_at = mounting, math.inf
        self.jumps, self.undo_jump = 0, np.eye(4)
        self.agreed_at = self.stamp + self.clock_offset
        self.track.clear()
        expected = self._expected(mounting)
        self._place(expected, self.measured[:3, 3], yaw_of(self.measured[:3, :3] @ expected[:3, :3].T))

    def correct(self, now: float) -> None:
        """Move towards the newest message, unless the legs contradict it.

        After one jump its moves still count, in the frame from before the jump. After two, only the legs do.
        """
        if self.jumps > 1:
            return
        measured = self.undo_jump @ self.measured
        if not self.track or self.stamp - self.track[-1][0] > 0.09:
            self.track.append([self.stamp, *measured[:3, 3]])
            self._estimate_delay(now)
        expected, then = self._expected(self.mounting), self.stamp + self.clock_offset
        predicted = self._to_map(expected[:3, 3])
        error, turn = measured[:3, 3] - predicted, measured[:3, :3] @ (_turn(self.yaw) @ expected[:3, :3]).T
        distance, alone_s = float(np.linalg.norm(error)), min(max(then - self.agreed_at, 0.01), 1)
        if distance > JUMP_M + 2 * self.usual_error + 0.1 * alone_s or abs(yaw_of(turn)) > JUMP_RAD or turn[2, 2] < 0.9:
            self.doubted_at = min(self.doubted_at, now)
            if now - self.doubted_at > JUMP_S:
                back = _turn(-yaw_of(turn))
                self.undo_jump = transform(predicted - back @ measured[:3, 3], back)
                self.jumps, self.doubted_at = self.jumps + 1, math.inf
                self.track.clear()
            return
        gain = 1 - math.exp(-alone_s / CORRECTION_LAG_S)
        self.usual_error += min(alone_s, 0.1) / 2 * (distance - self.usual_error)
        self.agreed_at, self.doubted_at = then, math.inf
        self._place(expected, predicted + gain * error, self.yaw + gain * yaw_of(turn))

    def _estimate_delay(self, now: float) -> None:
        """Stamps may be another computer's, or untrue. Find the delay at which the moves best match the legs'."""
        track, offsets = np.array(self.track), np.append(self.clock_offset, now - self.stamp - DELAYS)
        poses = self.legs.poses_at(offsets[:, None] + track[:, 0], self.mounting.on_torso)
        apart = track[:, 1:] - self._to_map(poses[..., :3, :] @ self.mounting.transform[:, 3])  # [offset, message, 3]
        cost = np.square(apart[:, 2:] - apart[:, :-2]).sum(2).clip(max=0.08**2).sum(1)
        cost[1:] += 0.002 + 0.005 * abs(offsets[1:] - self.clock_offset)  # a change must be worth it
        self.clock_offset = float(offsets[cost.argmin()])

    def _expected(self, mounting: Mounting) -> np.ndarray:
        """The frame's pose by the legs, at the time of the newest message."""
        return self.legs.poses_at(np.array(self.stamp + self.clock_offset), mounting.on_torso) @ mounting.transform

    def _place(self, expected: np.ndarray, position: np.ndarray, yaw: float) -> None:
        self.yaw, self.shift = yaw, position - _turn(yaw) @ expected[:3, 3]

    def _to_map(self, points: np.ndarray) -> np.ndarray:
        return points @ _turn(self.yaw).T + self.shift

    def pose(self) -> Pose:
        """NaN until there has been odometry."""
        x, y, z = self._to_map(self.legs.state[0]).tolist()
        return Pose(x, y, z, self.yaw + yaw_of(self.legs.attitude))

    def soles(self) -> np.ndarray:
        """The middles [2, 3] of the soles, in the map's frame."""
        return self._to_map(self.legs.state[0] + self.legs.soles)


def _turn(yaw: float) -> np.ndarray:
    cos, sin = math.cos(yaw), math.sin(yaw)
    return np.array([[cos, -sin, 0], [sin, cos, 0], [0, 0, 1]])
