"""Walking one 29-joint G1 with an exported file and nothing else: no torch, and none of the training code."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import mujoco
import numpy as np
import onnxruntime

from watchstep.config import NoiseConfig, RobotConfig
from watchstep.errors import InputError, check_format, check_range
from watchstep.frames import gravity_direction, heading, rotate
from watchstep.robot.mjcf import g1_spec
from watchstep.sim.mujoco.ground import add_tile
from watchstep.terrain.tile import RASTER, Tile

EXPORT_FORMAT = 1
SUBSTEPS = 10


class OnnxPolicy:
    """An exported policy on one thread, with its metadata decoded."""

    def __init__(self, path: str | Path) -> None:
        path = Path(path) / "policy.onnx" if Path(path).is_dir() else Path(path)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        try:
            self.session = onnxruntime.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])
            self.meta = {
                key: json.loads(text) for key, text in self.session.get_modelmeta().custom_metadata_map.items()
            }
        except Exception as error:  # onnxruntime's errors share no base class
            raise InputError(f"{path} is missing, truncated or not an exported policy: {error}") from None
        check_format(path, self.meta.get("format_version"), EXPORT_FORMAT)
        self.shapes = {port.name: port.shape for port in self.session.get_inputs()}

    def __call__(self, inputs: dict[str, np.ndarray]) -> list[np.ndarray]:
        """Return joint targets, footholds and the next state, each with a leading batch of 1."""
        return self.session.run(None, inputs)

    def map_points(self) -> tuple[np.ndarray, np.ndarray]:
        """The x and y of the cells of `heights`, as a column and a row."""
        origin, step = self.meta["heights_origin"], self.meta["heights_resolution"]
        x, y = (
            start + step * np.arange(cells) for start, cells in zip(origin, self.shapes["heights"][1:], strict=True)
        )
        return x[:, None], y[None, :]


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
    policy: str | Path | OnnxPolicy, tile: Tile, command: Sequence[float] = (0.6, 0, 0), seconds: float = 8.0,
    noise: NoiseConfig | None = None, delay: float = 0.01, seed: int = 0,
) -> Walk:  # fmt: skip
    """Walk from the middle of `tile` at a 2 ms physics step, until a fall, the tile's edge or the time is up.

    Readings get `noise` (by default the `lab` preset's), and targets take effect `delay` seconds late.
    """
    check_range("delay", delay, 0, 0.02)
    policy = policy if isinstance(policy, OnnxPolicy) else OnnxPolicy(policy)
    noise, rng, grid = noise or NoiseConfig(), np.random.default_rng(seed), tile.raster()
    spec = g1_spec(RobotConfig(body="full", substeps=SUBSTEPS))
    add_tile(spec, tile)
    model = spec.compile()
    model.actuator_gainprm[:, 0] = policy.meta["stiffness"]
    model.actuator_biasprm[:, 1:3] = -np.array([policy.meta["stiffness"], policy.meta["damping"]]).T
    data, late = mujoco.MjData(model), round(delay / model.opt.timestep)
    data.qpos[2], data.qpos[7:] = grid[len(grid) // 2, len(grid) // 2] + 0.78, policy.meta["default_joint_pos"]
    data.ctrl[:] = data.qpos[7:]

    def jitter(values: np.ndarray, width: float) -> np.ndarray:
        return values + rng.uniform(-width, width, np.shape(values))

    state, frames, fell = np.zeros(policy.shapes["state"][1:]), [], False
    while data.time < seconds - 1e-6 and not fell and abs(data.qpos[:2]).max() < tile.extent / 2 - 0.5:
        position, quat, lin_vel = data.qpos[:3], data.qpos[3:7], np.zeros(3)
        mujoco.mju_rotVecQuat(lin_vel, data.qvel[:3], quat * [1, -1, -1, -1])
        points = rotate(*policy.map_points(), *heading(quat))
        i, j = (
            ((at + base) / RASTER + len(grid) / 2).astype(int) for at, base in zip(points, position[:2], strict=True)
        )
        on_tile = (np.minimum(i, j) >= 0) & (np.maximum(i, j) < len(grid))
        ground = np.where(on_tile, grid[i * on_tile, j * on_tile], np.nan)
        readings = {
            "base_lin_vel": jitter(lin_vel, noise.lin_vel),
            "base_ang_vel": jitter(data.qvel[3:6], noise.ang_vel),
            "base_quat": jitter(quat, noise.gravity / 2),
            "command": command,
            "joint_pos": jitter(data.qpos[7:], noise.joint_pos),
            "joint_vel": jitter(data.qvel[6:], noise.joint_vel),
            "heights": jitter(ground - position[2], noise.heights),
            "state": state,
        }
        inputs = {name: np.array([value], dtype=np.float32) for name, value in readings.items()}
        outputs = policy(inputs)
        frames.append((data.time, data.qpos.copy(), [*lin_vel[:2], data.qvel[5]], inputs, outputs))
        state = outputs[2][0]
        for substep in range(SUBSTEPS + 1):
            if substep == late:
                data.ctrl[:] = outputs[0][0]
            if substep < SUBSTEPS:
                mujoco.mj_step(model, data)
        fell = bool(gravity_direction(data.qpos[3:7])[2] > -np.cos(0.7) or data.qpos[2] < tile.rim + 0.2)
    time, qpos, velocity, given, returned = zip(*frames, strict=True)
    return Walk(np.array(time), np.array(qpos), np.array(velocity), list(given), list(returned), fell)
