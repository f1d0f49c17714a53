"""One whole robot in MuJoCo, with the sensors and the mapper of a real one."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

import mujoco
import numpy as np
from scipy.spatial.transform import Rotation

from watchstep.config import STEP_DT, NoiseConfig, RobotConfig
from watchstep.deploy import ElevationMap, Pose, Readings
from watchstep.frames import gravity_direction, heading, wrap_angle
from watchstep.robot import G1, RobotSpec
from watchstep.robot.mjcf import build_model, joint_addresses
from watchstep.sim.mujoco.camera import DepthCamera
from watchstep.sim.mujoco.ground import add_tile
from watchstep.terrain.tile import RASTER, Tile

SUBSTEPS = 10
PHYSICS_DT = STEP_DT / SUBSTEPS
MAP_CELLS, MAP_RESOLUTION, MAP_PERIOD = 200, 0.04, 0.2
MapKind = Literal["true", "camera", "blank"]
"""Every cell of the terrain; only what the head's camera has seen; or level ground at the lower foot."""


@dataclass(frozen=True)
class MapFaults:
    """What is wrong with the map, beyond the noise on its cells."""

    offset: tuple[float, float, float] = (0, 0, 0)  # the map shows everything this far from where it is
    delay: float = 0.0  # seconds by which both the map and the pose in it are late
    unknown: float = 0.0  # the share of cells that are lost, in squares of 12 cm


@dataclass(frozen=True)
class Conditions:
    """How a robot and its surroundings differ from the model."""

    friction: float | None = None  # of every contact; by default the model's own
    load: float = 0.0  # kilograms at the torso's centre of mass
    gain_share: float = 1.0  # of the stiffness and the damping that are asked for
    imu_tilt: Sequence[float] = (0, 0)  # radians by which the IMU is turned about the base's x and y
    pushes: Sequence[Sequence[float]] = ()  # for each: the time, and the vx and vy that it adds in the world's frame


class SimulatedRobot:
    """At a 2 ms physics step, with noisy sensors and an 8 m map of 4 cm cells, as a common mapper makes it."""

    def __init__(
        self,
        tile: Tile,
        noise: NoiseConfig | None = None,
        seed: int = 0,
        spec: mujoco.MjSpec | None = None,
        conditions: Conditions | None = None,
        robot: RobotSpec = G1,
    ) -> None:
        """`spec` is another model of the `robot`, with a position actuator on each joint, as `read_model` gives it."""
        spec = spec or build_model(robot, RobotConfig(body="full", substeps=SUBSTEPS))
        spec.option.timestep, self.conditions = PHYSICS_DT, conditions or Conditions()
        spec.body(robot.torso).mass += self.conditions.load
        add_tile(spec, tile)
        self.model, self.tile, self.robot = spec.compile(), tile, robot
        self.data, self.noise, self.rng = mujoco.MjData(self.model), noise or NoiseConfig(), np.random.default_rng(seed)
        self.ground = ElevationMap(np.maximum(tile.raster(), -100), (-tile.extent / 2, -tile.extent / 2), RASTER)
        self.addresses, pose, data = joint_addresses(self.model), robot.motors["lab"].default_pos, self.data
        data.qpos[:7] = 0, 0, self.ground.height(0, 0) + 0.78 * robot.stature, 1, 0, 0, 0
        self.set_joints(pose)
        # Another model's bodies may have other frames than our links, so points are carried over by way of the base.
        self.feet, torso = [self.model.body(foot.name).id for foot in robot.feet], self.model.body(robot.torso).id
        soles = robot.soles_in_base(pose) + data.qpos[:3] - data.xpos[self.feet]
        self.sole_offsets = data.xmat[self.feet].reshape(2, 3, 3).transpose(0, 2, 1) @ soles[..., None]
        camera = robot.in_base(robot.links[robot.index(robot.torso)], robot.camera, pose) + data.qpos[:3]
        self.camera = DepthCamera(self.model, data.body(torso), camera, tile.extent, self.noise.heights, self.rng)
        self.imu = Rotation.from_rotvec([*self.conditions.imu_tilt, 0]).as_quat(scalar_first=True)
        if self.conditions.friction is not None:
            self.model.geom_friction[:, 0] = self.conditions.friction

    def set_joints(self, joint_pos: np.ndarray) -> None:
        self.data.qpos[self.addresses] = joint_pos
        mujoco.mj_kinematics(self.model, self.data)

    def command(self, position: np.ndarray, stiffness: np.ndarray, damping: np.ndarray) -> None:
        stiffness, damping = (self.conditions.gain_share * gain for gain in (stiffness, damping))
        self.data.ctrl[:], self.model.actuator_gainprm[:, 0] = position, stiffness
        self.model.actuator_biasprm[:, 1], self.model.actuator_biasprm[:, 2] = -stiffness, -damping

    def advance(self, steps: int = 1, on_step: Callable[[SimulatedRobot], None] | None = None) -> None:
        if on_step is None:
            mujoco.mj_step(self.model, self.data, steps)
            return
        for _ in range(steps):
            mujoco.mj_step(self.model, self.data)
            on_step(self)

    def soles(self) -> np.ndarray:
        """The middle [2, 3] of each sole, in the world."""
        return self.data.xpos[self.feet] + (self.data.xmat[self.feet].reshape(2, 3, 3) @ self.sole_offsets)[..., 0]

    def velocity(self) -> np.ndarray:
        """The true linear velocity, in the base frame."""
        velocity = np.zeros(3)
        mujoco.mju_rotVecQuat(velocity, self.data.qvel[:3], self.data.qpos[3:7] * [1, -1, -1, -1])
        return velocity

    def readings(self) -> Readings:
        qpos, qvel, noise = self.data.qpos, self.data.qvel, self.noise
        gyro, quat = np.zeros(3), np.zeros(4)
        mujoco.mju_rotVecQuat(gyro, qvel[3:6], self.imu * [1, -1, -1, -1])
        mujoco.mju_mulQuat(quat, qpos[3:7], self.imu)
        true = self.velocity(), gyro, quat, qpos[self.addresses], qvel[self.addresses - 1]
        widths = noise.lin_vel, noise.ang_vel, noise.gravity / 2, noise.joint_pos, noise.joint_vel
        return Readings(*(x + self.rng.uniform(-width, width, len(x)) for x, width in zip(true, widths, strict=True)))

    def pose(self) -> Pose:
        cos, sin = heading(self.data.qpos[3:7])
        return Pose(*self.data.qpos[:3].tolist(), float(np.arctan2(sin, cos)))  # type: ignore[call-arg]

    def map(self, faults: MapFaults | None = None, kind: MapKind = "true") -> ElevationMap:
        """The map around the robot now; its cells keep their places in the world. `camera.scan` fills the camera's."""
        faults, cells = faults or MapFaults(), np.arange(MAP_CELLS)
        corner = (np.rint(self.data.qpos[:2] / MAP_RESOLUTION) - MAP_CELLS // 2) * MAP_RESOLUTION
        x, y = corner[:, None] + (cells + 0.5) * MAP_RESOLUTION - np.array(faults.offset)[:2, None]
        if kind == "blank":
            heights = np.full((MAP_CELLS,) * 2, self.soles()[:, 2].min())
        else:
            heights = (self.ground if kind == "true" else self.camera.map).height(x[:, None], y[None])
        heights = heights + faults.offset[2]
        if kind == "true":
            heights += self.rng.uniform(-self.noise.heights, self.noise.heights, heights.shape)
        if faults.unknown:
            heights[(self.rng.random((MAP_CELLS // 3 + 1,) * 2) < faults.unknown)[cells[:, None] // 3, cells // 3]] = (
                np.nan
            )
        return ElevationMap(heights, (corner[0], corner[1]), MAP_RESOLUTION, stamp=self.data.time)

    def fallen(self) -> bool:
        """Tilted, sunk into a hole, or thrown back to the start by physics that blew up."""
        qpos, exploded = self.data.qpos, self.data.warning[mujoco.mjtWarning.mjWARN_BADQACC].number
        sunk = qpos[2] < self.tile.rim + 0.2 * self.robot.stature
        return bool(exploded or gravity_direction(qpos[3:7])[2] > -np.cos(0.7) or sunk)

    def at_edge(self) -> bool:
        return bool(abs(self.data.qpos[:2]).max() > self.tile.extent / 2 - 0.5)

    def steering(self) -> float:
        """The yaw rate with which an operator would keep the robot on the x axis."""
        pose = self.pose()
        return float(np.clip(1.5 * wrap_angle(np.clip(-pose.y, -0.5, 0.5) - pose.yaw), -0.6, 0.6))
