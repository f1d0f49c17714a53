"""One robot, walked by an exported file through the robot's runtime: no torch, and no training code."""

from __future__ import annotations

import contextlib
import inspect
import json
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from watchstep.config import STEP_DT, NoiseConfig
from watchstep.deploy import ElevationMap, OnnxPolicy, Pose, Readings, Runtime
from watchstep.errors import InputError, check_range
from watchstep.robot import G1, RobotSpec, read_robot
from watchstep.settings import convert
from watchstep.sim.mujoco.camera import FRAME_PERIOD
from watchstep.sim.mujoco.models import read_model
from watchstep.sim.mujoco.simulated import (
    MAP_PERIOD,
    PHYSICS_DT,
    SUBSTEPS,
    Conditions,
    MapFaults,
    MapKind,
    SimulatedRobot,
)
from watchstep.terrain.tile import Tile

__all__ = ["Conditions", "MapFaults", "OnnxPolicy", "SimulatedRobot", "Walk", "walk"]
MAX_DELAY = 1.0
MAP_PERIODS = {"true": MAP_PERIOD, "camera": FRAME_PERIOD, "blank": STEP_DT}
CallablePolicy = Callable[[Readings, Pose, ElevationMap, np.ndarray], Any]
"""Takes what `Runtime.step` does, and returns the G1's 29 joint targets. See `CallableRuntime`."""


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
            _per_joint(name, getattr(policy, name, getattr(G1.motors["lab"], name)))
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
        if np.isfinite(numbers := np.asarray(values).astype(float).reshape(G1.joints)).all():
            return numbers
    raise InputError(f"The policy's {name} must be {G1.joints} finite numbers, in motor order; got {values!r:.200}.")


@dataclass(frozen=True)
class Walk:
    """One frame per control step."""

    time: np.ndarray
    qpos: np.ndarray  # [T, 7 + joints]: base position, quaternion, joints
    velocity: np.ndarray  # [T, 3]: vx, vy and yaw rate in the base frame, without noise
    inputs: list[dict[str, np.ndarray]]  # as the file was given them
    outputs: list[list[np.ndarray]]
    fell: bool
    reached: bool = False  # the goal, upright
    robot: RobotSpec = G1
    blind: bool = False  # whether the policy reads no map, so that it has no patches to draw

    @classmethod
    def of(cls, frames: Sequence[tuple], playback: Playback, reached: bool = False) -> Walk:
        """From what `Playback.step` returned."""
        (time, qpos, velocity, given, returned), fell = zip(*frames, strict=True), playback.body.fallen()
        motion = np.array(time), np.array(qpos), np.array(velocity)
        return cls(*motion, [*given], [*returned], fell, reached and not fell, playback.body.robot, playback.blind)


def robot_of_policy(policy: OnnxPolicy | CallablePolicy) -> RobotSpec:
    """The robot that an export was made for. A callable's is the G1."""
    named = policy.meta.get("robot", "g1") if isinstance(policy, OnnxPolicy) else "g1"
    return read_robot(named) if isinstance(named, str) else RobotSpec.from_json(json.dumps(named))


class Playback:
    """A policy and its robot, a control step at a time. The arguments are those of `walk`."""

    def __init__(
        self,
        policy: str | Path | OnnxPolicy | CallablePolicy,
        tile: Tile,
        noise: NoiseConfig | None = None,
        delay: float = 0.01,
        seed: int = 0,
        faults: MapFaults | None = None,
        map: MapKind = "true",
        mjcf: str | Path | None = None,
        conditions: Conditions | None = None,
    ) -> None:
        check_range("delay", delay, 0, MAX_DELAY)
        self.map, self.faults, self.steps = convert("map", map, MapKind), faults or MapFaults(), 0
        self.runtime = runtime = (
            Runtime(policy) if isinstance(policy, str | Path | OnnxPolicy) else CallableRuntime(policy)
        )
        robot = robot_of_policy(runtime.policy)
        self.blind = isinstance(runtime.policy, OnnxPolicy) and runtime.policy.meta.get("perception") == "blind"
        self.body = SimulatedRobot(tile, noise, seed, read_model(mjcf, robot) if mjcf else None, conditions, robot)
        self.body.set_joints(runtime.default_pos)
        self.body.command(runtime.default_pos, runtime.stiffness, runtime.damping)
        late_steps, self.late_substeps = divmod(round(delay / PHYSICS_DT), SUBSTEPS)
        self.pushes = {round(time / STEP_DT): velocity for time, *velocity in self.body.conditions.pushes}
        self.perceived: deque[tuple[Pose, ElevationMap]] = deque(maxlen=round(self.faults.delay / STEP_DT) + 1)
        self.pending = deque([runtime.default_pos] * late_steps)

    def step(self, command: Sequence[float], on_step: Callable[[SimulatedRobot], None] | None = None) -> tuple:
        """Advance by 20 ms, and return the frame from which it began."""
        body, data, runtime = self.body, self.body.data, self.runtime
        if self.steps % round(MAP_PERIODS[self.map] / STEP_DT) == 0:
            if self.map == "camera":
                body.camera.scan(data)
            self.ground = body.map(self.faults, self.map)
        self.perceived.append((body.pose(), self.ground))
        self.pending.append(runtime.step(body.readings(), *self.perceived[0], command))
        qpos, velocity = np.r_[data.qpos[:7], data.qpos[body.addresses]], [*body.velocity()[:2], data.qvel[5]]
        frame = data.time, qpos, velocity, runtime.inputs, runtime.outputs
        data.qvel[:2] += self.pushes.get(self.steps, 0)
        body.advance(self.late_substeps, on_step)
        data.ctrl[:] = self.pending.popleft()
        body.advance(SUBSTEPS - self.late_substeps, on_step)
        self.steps += 1
        return frame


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
    on_step: Callable[[SimulatedRobot], None] | None = None,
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
        mjcf: another model of the robot.
        conditions: its friction, load, gains, IMU and pushes.
        on_step: called with the robot after each physics step.
    """
    playback, frames = Playback(policy, tile, noise, delay, seed, faults, map, mjcf, conditions), []
    body = playback.body
    for _ in range(round(seconds / STEP_DT)):
        vx, vy, yaw_rate = command(body.data.time) if callable(command) else command
        frames.append(playback.step((vx, vy, body.steering() if steer else yaw_rate), on_step))
        if body.fallen() or body.data.qpos[0] > goal or body.at_edge():
            break
    return Walk.of(frames, playback, reached=bool(body.data.qpos[0] > goal))
