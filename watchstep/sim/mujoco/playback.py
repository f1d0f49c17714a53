"""One 29-joint G1, walked by an exported file through the robot's runtime: no torch, and no training code."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import mujoco
import numpy as np

from watchstep.config import STEP_DT, NoiseConfig, RobotConfig
from watchstep.deploy import ElevationMap, OnnxPolicy, Pose, Readings, Runtime
from watchstep.errors import check_range
from watchstep.frames import gravity_direction, heading, wrap_angle
from watchstep.robot import g1
from watchstep.robot.mjcf import g1_spec
from watchstep.sim.mujoco.ground import add_tile
from watchstep.terrain.tile import RASTER, Tile

__all__ = ["MapFaults", "OnnxPolicy", "SimulatedG1", "Walk", "walk"]
SUBSTEPS = 10
MAP_CELLS, MAP_RESOLUTION, MAP_PERIOD = 200, 0.04, 0.2


@dataclass(frozen=True)
class MapFaults:
    """What is wrong with the map, beyond the noise on its cells."""

    offset: tuple[float, float, float] = (0, 0, 0)  # the map shows everything this far from where it is
    delay: float = 0.0  # seconds by which both the map and the pose in it are late
    unknown: float = 0.0  # the share of cells that are lost, in squares of 12 cm


class SimulatedG1:
    """At a 2 ms physics step, with noisy sensors and an 8 m map of 4 cm cells, as a common mapper makes it."""

    def __init__(
        self, tile: Tile, noise: NoiseConfig | None = None, seed: int = 0, spec: mujoco.MjSpec | None = None
    ) -> None:
        """`spec` is another model of the G1, with the same physics step and a position actuator on each joint."""
        spec = spec or g1_spec(RobotConfig(body="full", substeps=SUBSTEPS))
        add_tile(spec, tile)
        self.model, self.tile = spec.compile(), tile
        self.data, self.noise, self.rng = mujoco.MjData(self.model), noise or NoiseConfig(), np.random.default_rng(seed)
        self.ground = ElevationMap(np.maximum(tile.raster(), -100), (-tile.extent / 2, -tile.extent / 2), RASTER)
        self.data.qpos[2], self.data.qpos[7:] = self.ground.height(0, 0) + 0.78, g1.MOTORS["lab"].default_pos

    def command(self, position: np.ndarray, stiffness: np.ndarray, damping: np.ndarray) -> None:
        self.data.ctrl[:], self.model.actuator_gainprm[:, 0] = position, stiffness
        self.model.actuator_biasprm[:, 1], self.model.actuator_biasprm[:, 2] = -stiffness, -damping

    def advance(self, steps: int = 1) -> None:
        for _ in range(steps):
            mujoco.mj_step(self.model, self.data)

    def velocity(self) -> np.ndarray:
        """The true linear velocity, in the base frame."""
        velocity = np.zeros(3)
        mujoco.mju_rotVecQuat(velocity, self.data.qvel[:3], self.data.qpos[3:7] * [1, -1, -1, -1])
        return velocity

    def readings(self) -> Readings:
        qpos, qvel, noise = self.data.qpos, self.data.qvel, self.noise
        true = self.velocity(), qvel[3:6], qpos[3:7], qpos[7:], qvel[6:]
        widths = noise.lin_vel, noise.ang_vel, noise.gravity / 2, noise.joint_pos, noise.joint_vel
        return Readings(*(x + self.rng.uniform(-width, width, len(x)) for x, width in zip(true, widths, strict=True)))

    def pose(self) -> Pose:
        cos, sin = heading(self.data.qpos[3:7])
        return Pose(*self.data.qpos[:3].tolist(), float(np.arctan2(sin, cos)))  # type: ignore[call-arg]

    def map(self, faults: MapFaults | None = None) -> ElevationMap:
        """The map around the robot now. Its cells keep their places in the world as it moves."""
        faults, cells = faults or MapFaults(), np.arange(MAP_CELLS)
        corner = (np.rint(self.data.qpos[:2] / MAP_RESOLUTION) - MAP_CELLS // 2) * MAP_RESOLUTION
        x, y = corner[:, None] + (cells + 0.5) * MAP_RESOLUTION - np.array(faults.offset)[:2, None]
        heights = self.ground.height(x[:, None], y[None]) + faults.offset[2]
        heights += self.rng.uniform(-self.noise.heights, self.noise.heights, heights.shape)
        if faults.unknown:
            heights[(self.rng.random((MAP_CELLS // 3 + 1,) * 2) < faults.unknown)[cells[:, None] // 3, cells // 3]] = (
                np.nan
            )
        return ElevationMap(heights, (corner[0], corner[1]), MAP_RESOLUTION, stamp=self.data.time)

    def fallen(self) -> bool:
        qpos = self.data.qpos
        return bool(gravity_direction(qpos[3:7])[2] > -np.cos(0.7) or qpos[2] < self.tile.rim + 0.2)

    def steering(self) -> float:
        """The yaw rate with which an operator would keep the robot on the x axis."""
        pose = self.pose()
        return float(np.clip(1.5 * wrap_angle(np.clip(-pose.y, -0.5, 0.5) - pose.yaw), -0.6, 0.6))


@dataclass(frozen=True)
class Walk:
    """One frame per control step."""

    time: np.ndarray
    qpos: np.ndarray  # [T, 36]: base position, quaternion, joints
    velocity: np.ndarray  # [T, 3]: vx, vy and yaw rate in the base frame, without noise
    inputs: list[dict[str, np.ndarray]]  # as the file was given them
    outputs: list[list[np.ndarray]]
    fell: bool


def walk(
    policy: str | Path | OnnxPolicy,
    tile: Tile,
    command: Sequence[float] | Callable[[float], Sequence[float]] = (0.6, 0, 0),
    seconds: float = 8.0,
    noise: NoiseConfig | None = None,
    delay: float = 0.01,
    seed: int = 0,
    faults: MapFaults | None = None,
    steer: bool = False,
    goal: float = np.inf,
) -> Walk:
    """Walk from the middle of `tile`, with a new map five times a second, until a fall or the end.

    Args:
        policy: an exported file, or its folder.
        tile: the ground.
        command: vx, vy and yaw rate, or a function from the time to those.
        seconds: the longest that the walk may last.
        noise: on the readings and on the map's cells; by default the `lab` preset's.
        delay: how late targets take effect, in seconds.
        seed: of the noise.
        faults: what else is wrong with the map.
        steer: whether to replace the yaw rate with one that keeps the robot on the x axis.
        goal: the x at which the walk ends. So does the tile's edge.
    """
    check_range("delay", delay, 0, STEP_DT)
    runtime, robot, faults = Runtime(policy), SimulatedG1(tile, noise, seed), faults or MapFaults()
    data, late = robot.data, round(delay / STEP_DT * SUBSTEPS)
    data.qpos[7:] = runtime.default_pos
    robot.command(runtime.default_pos, runtime.stiffness, runtime.damping)
    perceived: deque[tuple[Pose, ElevationMap]] = deque(maxlen=round(faults.delay / STEP_DT) + 1)
    frames: list[tuple] = []
    for step in range(round(seconds / STEP_DT)):
        ground = perceived[-1][1] if step % round(MAP_PERIOD / STEP_DT) else robot.map(faults)
        perceived.append((robot.pose(), ground))
        vx, vy, yaw_rate = command(data.time) if callable(command) else command
        targets = runtime.step(robot.readings(), *perceived[0], (vx, vy, robot.steering() if steer else yaw_rate))
        frames.append(
            (data.time, data.qpos.copy(), [*robot.velocity()[:2], data.qvel[5]], runtime.inputs, runtime.outputs)
        )
        robot.advance(late)
        data.ctrl[:] = targets
        robot.advance(SUBSTEPS - late)
        if robot.fallen() or data.qpos[0] > goal or abs(data.qpos[:2]).max() > tile.extent / 2 - 0.5:
            break
    time, qpos, velocity, given, returned = zip(*frames, strict=True)
    return Walk(np.array(time), np.array(qpos), np.array(velocity), list(given), list(returned), robot.fallen())
