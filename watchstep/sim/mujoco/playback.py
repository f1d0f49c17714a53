"""One 29-joint G1, walked by an exported file through the robot's runtime: no torch, and no training code."""

from __future__ import annotations

import contextlib
import inspect
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import mujoco
import numpy as np
from scipy.spatial.transform import Rotation

from watchstep.config import STEP_DT, NoiseConfig, RobotConfig
from watchstep.deploy import ElevationMap, OnnxPolicy, Pose, Readings, Runtime
from watchstep.errors import InputError, check_range
from watchstep.frames import gravity_direction, heading, wrap_angle
from watchstep.robot import g1
from watchstep.robot.mjcf import g1_spec
from watchstep.settings import convert
from watchstep.sim.mujoco.camera import FRAME_PERIOD, DepthCamera
from watchstep.sim.mujoco.ground import add_tile
from watchstep.sim.mujoco.models import FEET, read_g1
from watchstep.terrain.tile import RASTER, Tile

__all__ = ["Conditions", "MapFaults", "OnnxPolicy", "SimulatedG1", "Walk", "walk"]
SUBSTEPS = 10
PHYSICS_DT = STEP_DT / SUBSTEPS
MAX_DELAY = 1.0
MAP_CELLS, MAP_RESOLUTION, MAP_PERIOD = 200, 0.04, 0.2
MapKind = Literal["true", "camera", "blank"]
"""Every cell of the terrain; only what the head's camera has seen; or level ground at the lower foot."""
MAP_PERIODS = {"true": MAP_PERIOD, "camera": FRAME_PERIOD, "blank": STEP_DT}
CallablePolicy = Callable[[Readings, Pose, ElevationMap, np.ndarray], Any]
"""Takes what `Runtime.step` does, and returns the 29 joint targets. See `CallableRuntime`."""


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


class CallableRuntime:
    """A callable policy with the interface of `Runtime`.

    The callable may have `stiffness`, `damping` and `default_pos`, 29 numbers each, which are otherwise the `lab`
    preset's. Its `reset()`, if it has one, is called before each walk.
    """

    def __init__(self, policy: CallablePolicy) -> None:
        self.policy = policy
        try:
            with contextlib.suppress(ValueError):  # a compiled function has no signature
                inspect.signature(policy).bind(*range(4))
        except TypeError:
            raise InputError("A callable policy must take (readings, pose, ground, command).") from None
        self.stiffness, self.damping, self.default_pos = (
            _per_joint(name, getattr(policy, name, getattr(g1.MOTORS["lab"], name)))
            for name in ("stiffness", "damping", "default_pos")
        )
        if min(*self.stiffness, *self.damping) < 0:
            raise InputError("The policy's stiffness and damping must not be negative.")
        if hasattr(policy, "reset"):
            policy.reset()

    def step(self, readings: Readings, pose: Pose, ground: ElevationMap, command: Sequence[float]) -> np.ndarray:
        targets = _per_joint("joint targets", self.policy(readings, pose, ground, np.array(command, float)))
        self.inputs, self.outputs = readings._asdict(), [targets[None]]
        return targets


def _per_joint(name: str, values: Any) -> np.ndarray:
    with contextlib.suppress(TypeError, ValueError):
        if np.isfinite(numbers := np.asarray(values).astype(float).reshape(g1.JOINTS)).all():
            return numbers
    raise InputError(f"The policy's {name} must be {g1.JOINTS} finite numbers, in motor order; got {values!r:.200}.")


class SimulatedG1:
    """At a 2 ms physics step, with noisy sensors and an 8 m map of 4 cm cells, as a common mapper makes it."""

    def __init__(
        self,
        tile: Tile,
        noise: NoiseConfig | None = None,
        seed: int = 0,
        spec: mujoco.MjSpec | None = None,
        conditions: Conditions | None = None,
    ) -> None:
        """`spec` is another model of the G1, with a position actuator on each joint, as `read_g1` gives it."""
        spec = spec or g1_spec(RobotConfig(body="full", substeps=SUBSTEPS))
        spec.option.timestep, self.conditions = PHYSICS_DT, conditions or Conditions()
        spec.body("torso_link").mass += self.conditions.load
        add_tile(spec, tile)
        self.model, self.tile = spec.compile(), tile
        self.data, self.noise, self.rng = mujoco.MjData(self.model), noise or NoiseConfig(), np.random.default_rng(seed)
        self.ground = ElevationMap(np.maximum(tile.raster(), -100), (-tile.extent / 2, -tile.extent / 2), RASTER)
        self.data.qpos[2], self.data.qpos[7:] = self.ground.height(0, 0) + 0.78, g1.MOTORS["lab"].default_pos
        self.camera = DepthCamera(self.model, tile.extent, self.noise.heights, self.rng)
        self.feet = [self.model.body(name).id for name in FEET]
        self.imu = Rotation.from_rotvec([*self.conditions.imu_tilt, 0]).as_quat(scalar_first=True)
        if self.conditions.friction is not None:
            self.model.geom_friction[:, 0] = self.conditions.friction

    def command(self, position: np.ndarray, stiffness: np.ndarray, damping: np.ndarray) -> None:
        stiffness, damping = (self.conditions.gain_share * gain for gain in (stiffness, damping))
        self.data.ctrl[:], self.model.actuator_gainprm[:, 0] = position, stiffness
        self.model.actuator_biasprm[:, 1], self.model.actuator_biasprm[:, 2] = -stiffness, -damping

    def advance(self, steps: int = 1, on_step: Callable[[SimulatedG1], None] | None = None) -> None:
        if on_step is None:
            mujoco.mj_step(self.model, self.data, steps)
            return
        for _ in range(steps):
            mujoco.mj_step(self.model, self.data)
            on_step(self)

    def soles(self) -> np.ndarray:
        """The middle [2, 3] of each sole, in the world."""
        return self.data.xpos[self.feet] + self.data.xmat[self.feet].reshape(2, 3, 3) @ g1.SOLE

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
        true = self.velocity(), gyro, quat, qpos[7:], qvel[6:]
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
        return bool(exploded or gravity_direction(qpos[3:7])[2] > -np.cos(0.7) or qpos[2] < self.tile.rim + 0.2)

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
    reached: bool = False  # the goal, upright


def walk(
    policy: str | Path | OnnxPolicy | CallablePolicy,
    tile: Tile,
    command: Sequence[float] | Callable[[float], Sequence[float]] = (0.6, 0, 0),
    seconds: float = 8.0,
    noise: NoiseConfig | None = None,
    delay: float = 0.01,
    seed: int = 0,
    faults: MapFaults | None = None,
    steer: bool = False,
    goal: float = np.inf,
    map: MapKind = "true",
    mjcf: str | Path | None = None,
    conditions: Conditions | None = None,
    on_step: Callable[[SimulatedG1], None] | None = None,
) -> Walk:
    """Walk from the middle of `tile`, until a fall or the end.

    Args:
        policy: an exported file, its folder, or a callable as `CallableRuntime` describes it.
        tile: the ground.
        command: vx, vy and yaw rate, or a function from the time to those.
        seconds: the longest that the walk may last.
        noise: on the readings and on the map's cells; by default the `lab` preset's.
        delay: how late targets take effect, in seconds.
        seed: of the noise.
        faults: what else is wrong with the map.
        steer: whether to replace the yaw rate with one that keeps the robot on the x axis.
        goal: the x at which the walk ends. So does the tile's edge.
        map: `true`, five times a second; the `camera`'s, ten times; or `blank`: level ground at the lower foot.
        mjcf: another model of the 29-joint G1.
        conditions: its friction, load, gains, IMU and pushes.
        on_step: called with the robot after each physics step.
    """
    check_range("delay", delay, 0, MAX_DELAY)
    map, faults = convert("map", map, MapKind), faults or MapFaults()
    runtime = Runtime(policy) if isinstance(policy, str | Path | OnnxPolicy) else CallableRuntime(policy)
    robot = SimulatedG1(tile, noise, seed, read_g1(mjcf) if mjcf else None, conditions)
    data, (late_steps, late_substeps) = robot.data, divmod(round(delay / PHYSICS_DT), SUBSTEPS)
    data.qpos[7:] = runtime.default_pos
    robot.command(runtime.default_pos, runtime.stiffness, runtime.damping)
    mujoco.mj_kinematics(robot.model, data)
    pushes = {round(time / STEP_DT): velocity for time, *velocity in robot.conditions.pushes}
    perceived: deque[tuple[Pose, ElevationMap]] = deque(maxlen=round(faults.delay / STEP_DT) + 1)
    pending = deque([runtime.default_pos] * late_steps)
    frames: list[tuple] = []
    for step in range(round(seconds / STEP_DT)):
        if step % round(MAP_PERIODS[map] / STEP_DT) == 0:
            if map == "camera":
                robot.camera.scan(data)
            ground = robot.map(faults, map)
        perceived.append((robot.pose(), ground))
        vx, vy, yaw_rate = command(data.time) if callable(command) else command
        targets = runtime.step(robot.readings(), *perceived[0], (vx, vy, robot.steering() if steer else yaw_rate))
        frames.append(
            (data.time, data.qpos.copy(), [*robot.velocity()[:2], data.qvel[5]], runtime.inputs, runtime.outputs)
        )
        pending.append(targets)
        data.qvel[:2] += pushes.get(step, 0)
        robot.advance(late_substeps, on_step)
        data.ctrl[:] = pending.popleft()
        robot.advance(SUBSTEPS - late_substeps, on_step)
        if robot.fallen() or data.qpos[0] > goal or abs(data.qpos[:2]).max() > tile.extent / 2 - 0.5:
            break
    time, qpos, velocity, given, returned = zip(*frames, strict=True)
    fell, reached = robot.fallen(), bool(data.qpos[0] > goal)
    return Walk(np.array(time), np.array(qpos), np.array(velocity), [*given], [*returned], fell, reached and not fell)
