"""Readings, a pose and the latest map in; joint targets out."""

from __future__ import annotations

import hashlib
import json
import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnxruntime

from watchstep.deploy.kinematics import G1_MOTORS, JOINT_NAMES, LOWER, UPPER
from watchstep.deploy.maps import ElevationMap
from watchstep.errors import InputError, check_format

EXPORT_FORMAT = 1
CHECKSUM_KEY = "watchstep_sha256"


class Fault(InputError):
    """Going on would not be safe. The message says why."""


class Readings(NamedTuple):
    """What the robot feels, in SI units. The base is the pelvis, and joints are those of `joint_names`."""

    base_lin_vel: np.ndarray  # [3], in the base frame
    base_ang_vel: np.ndarray  # [3], in the base frame
    base_quat: np.ndarray  # [4], wxyz. Only its tilt is used, so the IMU's yaw may drift
    joint_pos: np.ndarray
    joint_vel: np.ndarray


class Pose(NamedTuple):
    """Where the base is in the map's frame."""

    x: float
    y: float
    z: float
    yaw: float


def with_checksum(model: bytes) -> bytes:
    """A serialised ONNX model, with one more metadata entry at its end: the SHA-256 of every byte before that entry."""
    key, value = CHECKSUM_KEY.encode(), json.dumps(hashlib.sha256(model).hexdigest()).encode()
    entry = bytes([0x0A, len(key)]) + key + bytes([0x12, len(value)]) + value  # protobuf's fields 1 and 2
    return model + bytes([0x72, len(entry)]) + entry  # field 14, `metadata_props`


def read_verified(path: Path) -> bytes:
    """The bytes of an exported file, unless they differ from those that were written.

    The checksum's key is in the file twice, the other time as the value of `checksum`. So one changed byte cannot make
    it pass for a file of 0.3.1, which has no checksum.
    """
    content = path.read_bytes()
    if version := re.search(rb"\x0eformat_version\x12.(\d{1,9})", content):
        check_format(path, int(version[1]), EXPORT_FORMAT)  # a later format may be summed in another way
    if CHECKSUM_KEY.encode() in content and content != with_checksum(content[: -len(with_checksum(b""))]):
        raise InputError(f"{path} is damaged, truncated or edited: its checksum is wrong. Copy or export it again.")
    return content


class OnnxPolicy:
    """An exported policy on one thread, with its metadata decoded."""

    def __init__(self, path: str | Path) -> None:
        self.path = path = Path(path) / "policy.onnx" if Path(path).is_dir() else Path(path)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        try:
            content = read_verified(path)
            self.session = onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])
            self.meta = {
                key: json.loads(text) for key, text in self.session.get_modelmeta().custom_metadata_map.items()
            }
        except InputError:
            raise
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


class Runtime:
    """Call `step` every `step_dt` seconds, and have each motor apply stiffness (target - q) - damping dq.

    After a step, `inputs` and `outputs` hold what the file was given and what it returned.
    """

    def __init__(self, policy: str | Path | OnnxPolicy) -> None:
        self.policy = policy if isinstance(policy, OnnxPolicy) else OnnxPolicy(policy)
        meta = self.policy.meta
        self.variant = variant if isinstance(variant := meta.get("robot", "g1"), str) else None  # of the G1
        motors = G1_MOTORS.get(self.variant or "", [])
        if self.variant and meta.get("joint_names") != [JOINT_NAMES[motor] for motor in motors]:
            raise InputError(f"{self.policy.path} is not for the G1's {len(motors)} joints in motor order.")
        self.limits = (LOWER[motors], UPPER[motors]) if self.variant else np.transpose(meta["joint_limits"])
        self.stiffness, self.damping, self.default_pos = (
            np.array(meta[key], dtype=float) for key in ("stiffness", "damping", "default_joint_pos")
        )
        gains = np.concatenate([self.stiffness, self.damping])
        if not (((gains >= 0) & (gains <= (1e3 if self.variant else 1e6))).all() and self._allowed(self.default_pos)):
            raise InputError(f"{self.policy.path} is damaged: its gains or its default pose are out of range.")
        self.step_dt: float = meta["step_dt"]
        self.points = self.policy.map_points()
        self.reset()

    def reset(self) -> None:
        """Forget the gait. Call this before each start from standing."""
        self.state = np.zeros(self.policy.shapes["state"], np.float32)

    def step(self, readings: Readings, pose: Pose, ground: ElevationMap, command: Sequence[float]) -> np.ndarray:
        """Return the joint targets for a `command` of vx, vy and yaw rate, or raise `Fault`."""
        inputs = {
            name: np.array(value, np.float32, ndmin=2) for name, value in zip(Readings._fields, readings, strict=True)
        }
        inputs["command"] = np.array(command, np.float32, ndmin=2)
        for name, value in inputs.items():
            if list(value.shape) != self.policy.shapes[name] or not math.isfinite(value.sum()):
                raise Fault(f"{name} must be {self.policy.shapes[name][1]} finite numbers; got {value[0]}.")
        if not math.isfinite(sum(pose)):
            raise Fault(f"The pose is not finite: {pose}.")
        heights = ground.around(pose, self.points).astype(np.float32, copy=False)
        self.inputs = inputs | {"heights": heights[None], "state": self.state}
        self.outputs = self.policy(self.inputs)
        if not self._allowed(self.outputs[0]):
            raise Fault("The policy returned targets outside the joints' limits.")
        self.state = self.outputs[2]
        return self.outputs[0][0]

    def _allowed(self, joint_pos: np.ndarray) -> bool:
        """Whether these are within the joints' limits. NaN is not."""
        return bool(((joint_pos >= self.limits[0]) & (joint_pos <= self.limits[1])).all())
