"""Leg odometry: the base's velocity and path, from the joints and the IMU.

A Kalman filter holds the base's position and velocity and both feet's positions, with one covariance for x, y and z.
The joints measure each foot relative to the base. A foot rolls on its centre of pressure while it bears weight, and is
free while it swings or slips. The G1 has no force sensors, so the ground's forces are worked out from the torques.
"""

from __future__ import annotations

import numpy as np

from watchstep.deploy.kinematics import AXES, CROSS, FEET, SOLE, TORSO, link_poses, quat_rotation, rotation, transform
from watchstep.deploy.runtime import Readings

# Fitted to simulated walks over stairs, stones and gaps. Forces are in newtons as `_wrenches` gives them, which is
# short of the truth by the legs' own weight and by its damping.
WEIGHT, MASS, LIFTED, LOADED = np.array([0, 0, 215.0]), 41.0, 15.0, 60.0
ATTITUDE_LAG_S, LOAD_LAG_S, SLIP_LAG_S, LONGEST_FLIGHT_S = 0.1, 0.05, 0.015, 0.5
STILL_LAGS_S, STILL_M = np.array([0.05, 0.3])[:, None, None], 0.01
FORCE_LAG_S = 1.0
FOOT_VARIANCE = 0.006**2
VELOCITY_DRIFT, VELOCITY_DRIFT_WITH_IMU = 0.2, 0.04  # variances per second, as are the next three
STANCE_DRIFT, SLIP_DRIFT, SWING_DRIFT = 1e-5, 6e-5, 3.0
HALF_FOOT, GRAVITY = 0.09, np.array([0, 0, 9.81])
FEET_FROM_BASE = np.array([[-1.0, 0, 1, 0], [-1, 0, 0, 1]])
HISTORY, HISTORY_DT = 1200, 0.004


class LegOdometry:
    """Its frame is level, has the IMU's yaw, and drifts by a few centimetres per metre."""

    def __init__(self) -> None:
        self.time = self.supported_at = -np.inf
        self.attitude, self.covariance = np.eye(3), np.eye(4)
        self.state = np.zeros((4, 3))  # the base's position and velocity, the left foot, the right foot
        self.soles, self.toes = np.zeros((2, 3)), np.zeros((2, 3))  # where each is from the base, and where it points
        self.mean_soles = np.zeros((2, 2, 3))  # over a short time and a longer one
        self.load, self.moment = np.zeros(2), np.zeros(2)  # on each foot: upwards, and about its y axis
        self.residual = np.zeros((2, 3))  # how far each foot has lately been from where it should stay
        self.accelerometer, self.mean_up = np.zeros(3), 0.0
        self.mean_force = WEIGHT.copy()  # what the weight seems to be, which changes with the pose
        self.times = np.full(HISTORY, -np.inf)
        self.poses = np.tile(np.eye(4), (HISTORY, 2, 1, 1))  # of the pelvis and the torso, oldest first

    def update(
        self, readings: Readings, accelerometer: np.ndarray, torque: np.ndarray, now: float, balancing: bool
    ) -> None:
        """Take one sample. A robot that is not `balancing`, or whose feet bear no weight, is at rest on its gantry."""
        dt, self.time = min(max(now - self.time, 1e-4), LOAD_LAG_S), now
        turned = self.attitude @ rotation(readings.base_ang_vel * dt)
        self.attitude = turned + dt / ATTITUDE_LAG_S * (quat_rotation(readings.base_quat) - turned)
        links = link_poses(readings.joint_pos)
        soles = links[FEET, :3] @ SOLE
        forces, moments = _wrenches(links, soles, torque)
        forces, toes = forces @ self.attitude.T, links[FEET, :3, 0] @ self.attitude.T
        self.load += dt / LOAD_LAG_S * (forces[:, 2] - self.load)
        self.moment += dt / LOAD_LAG_S * ((moments * links[FEET, :3, 1]).sum(1) - self.moment)
        pressure_centre = (-self.moment / np.maximum(self.load, LOADED)).clip(-HALF_FOOT, HALF_FOOT)
        self.state[2:] -= pressure_centre[:, None] * (toes - self.toes)
        self.soles, self.toes = soles @ self.attitude.T, toes
        self.mean_soles += dt / STILL_LAGS_S * (self.soles - self.mean_soles)

        acceleration, drift = self._acceleration(accelerometer, forces, dt)
        if balancing and self.load.sum() > 2 * LOADED:
            self.supported_at = now
        if now - self.supported_at < LONGEST_FLIGHT_S:
            self._filter(acceleration, drift, dt)
        else:
            self.mean_force = WEIGHT.copy()
            self.state[1], self.state[2:] = 0, self.state[0] + self.soles
            self.covariance = np.diag([0, 0.01, FOOT_VARIANCE, FOOT_VARIANCE])

        if now - self.times[-2] > 1.5 * HISTORY_DT:
            self.times[:-1], self.poses[:-1] = self.times[1:], self.poses[1:]
        pelvis = transform(self.state[0], self.attitude)
        self.times[-1], self.poses[-1] = now, (pelvis, pelvis @ links[TORSO])

    def _acceleration(self, accelerometer: np.ndarray, forces: np.ndarray, dt: float) -> tuple[np.ndarray, float]:
        """The base's, and its drift: by the accelerometer if that changes and feels gravity, or else by the forces."""
        measured = self.attitude @ np.nan_to_num(accelerometer).clip(-160, 160)
        self.mean_up += dt * (measured[2] - self.mean_up)
        self.mean_force += dt / FORCE_LAG_S * (forces.sum(0) - self.mean_force)
        alive = (accelerometer != self.accelerometer).any() and abs(self.mean_up - GRAVITY[2]) < 3
        self.accelerometer = accelerometer
        if alive:
            return measured - GRAVITY, VELOCITY_DRIFT_WITH_IMU
        return (forces.sum(0) - self.mean_force) / MASS, VELOCITY_DRIFT

    def _filter(self, acceleration: np.ndarray, velocity_drift: float, dt: float) -> None:
        motion, share = np.eye(4), min(dt / SLIP_LAG_S, 1)
        motion[0, 1] = dt
        state = motion @ self.state
        swinging = np.interp(self.load, (LIFTED, LOADED), (1, 0))
        slipping = (
            np.square(self.residual).sum(1) / FOOT_VARIANCE * (2 - share) / share
        )  # noise gives the same at any dt
        feet_drift = STANCE_DRIFT + SWING_DRIFT * swinging**2 + SLIP_DRIFT * slipping**2
        if np.ptp(self.mean_soles, axis=0).max() > STILL_M:
            state[1] += acceleration * dt
        else:  # legs that do not move are standing or hanging, whatever the forces seem to be
            feet_drift[self.load.argmax()] = STANCE_DRIFT
        covariance = motion @ self.covariance @ motion.T + np.diag([0, velocity_drift, *feet_drift]) * dt

        shared, residual = FEET_FROM_BASE @ covariance, self.soles - FEET_FROM_BASE @ state
        gain = np.linalg.solve(shared @ FEET_FROM_BASE.T + FOOT_VARIANCE * np.eye(2), shared).T
        covariance -= gain @ shared
        self.state, self.covariance = state + gain @ residual, (covariance + covariance.T) / 2
        self.residual += share * (residual - self.residual)

    @property
    def velocity_b(self) -> np.ndarray:
        return self.state[1] @ self.attitude

    def poses_at(self, times: np.ndarray, on_torso: bool) -> np.ndarray:
        """The transforms [..., 4, 4] of the pelvis or the torso at `times` within the last few seconds."""
        index = np.searchsorted(self.times, times - HISTORY_DT / 2)
        return self.poses[np.minimum(index, HISTORY - 1), int(on_torso)]


def _wrenches(links: np.ndarray, soles: np.ndarray, torque: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The ground's forces and moments [2, 3] in the base frame: torque = -J^T wrench, by damped least squares."""
    axes = links[:12, :3, :3] @ AXES[:12, :, None]
    levers = soles.repeat(6, axis=0) - links[:12, :3, 3]
    linear = (axes[..., 0] @ CROSS).reshape(12, 3, 3) @ levers[..., None]
    transposed = np.concatenate([linear, axes], axis=1).reshape(2, 6, 6)
    jacobian = transposed.transpose(0, 2, 1)
    wrench = np.linalg.solve(jacobian @ transposed + 1e-3 * np.eye(6), jacobian @ -torque[:12].reshape(2, 6, 1))
    return wrench[:, :3, 0], wrench[:, 3:, 0]
