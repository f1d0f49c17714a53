"""Recorded walking, and the labelled samples drawn from it."""

from __future__ import annotations

import io
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import TensorDataset

from watchstep.config import Config, RobotConfig
from watchstep.errors import InputError, check_format
from watchstep.files import write_output
from watchstep.frames import rotate
from watchstep.perception import log_columns, logs
from watchstep.perception.groups import Layout, ObservationGroup
from watchstep.perception.labels import find_touchdowns, label_touchdowns
from watchstep.perception.sensors import standing_sensors
from watchstep.perception.terms import SIDE, default_fpm, paper_state
from watchstep.robot import G1, robot_of
from watchstep.robot.kinematics import Legs
from watchstep.terrain.catalog import make_tile
from watchstep.terrain.tile import Tile

FORMAT_VERSION = 2
MAX_FRAMES = 4_000_000
MAX_BYTES = 2 << 30


class Samples(NamedTuple):
    """M labelled frames, in the true left and right: slots alternate between the feet, and the left is first."""

    inputs: Tensor  # [M, D]
    footholds: Tensor  # [M, S, 2], in the heading frame
    observed: Tensor  # [M, S]
    step: Tensor  # [M, S], each slot's rank in time
    wait: Tensor  # [M, S], frames until the touchdown
    episode: Tensor  # [M]
    frame: Tensor  # [M]
    robot: Tensor  # [M]
    layout: Layout | None = None  # the terms of `inputs`

    def select(self, index: Tensor) -> Samples:
        return Samples._make([*(column[index] for column in self[:-1]), self.layout])

    def dataset(self) -> TensorDataset:
        """Inputs, footholds and `observed`, for a DataLoader."""
        return TensorDataset(self.inputs, self.footholds, self.observed)

    def split(self, held_out: float = 0.2, seed: int = 0, by_episode: bool = True) -> tuple[Samples, Samples]:
        """Return (kept, held out). A split by frame puts near-copies on both sides, which flatters the model."""
        group = self.episode.unique(return_inverse=True)[1] if by_episode else torch.arange(len(self.inputs))
        groups = len(group.unique())
        if groups < 2 or not 0 < held_out < 1:
            raise InputError(f"Cannot hold out {held_out:.0%} of {groups} labelled episode(s). Record more walking.")
        rank = torch.randperm(groups, generator=torch.Generator().manual_seed(seed))
        out = (rank < min(max(round(held_out * groups), 1), groups - 1))[group.cpu()]
        return self.select(~out), self.select(out)


@dataclass(frozen=True)
class FootholdData:
    """T frames, 20 ms apart, of N robots with F feet."""

    inputs: Tensor  # [T, N, D], what the foothold model reads
    base_pos: Tensor  # [T, N, 3], in the world
    heading: Tensor  # [T, N, 2], cos and sin of the yaw
    velocity: Tensor  # [T, N, 2], in the heading frame
    command: Tensor  # [T, N, 3]
    feet_pos: Tensor  # [T, N, F, 3], in the world
    contact: Tensor  # [T, N, F]
    phase: Tensor  # [T, N], of the gait clock, in [0, 1); 0 without a clock. The left foot swings first
    first: Tensor  # [T, N], whether the frame opens an episode
    terrain: tuple[str, ...] = ()  # each robot's, if known
    difficulty: float = 0.0  # with `seed`, what `make_tile` needs to build that terrain again
    seed: int = 0
    layout: Layout | None = None  # the terms of `inputs`

    @classmethod
    def from_frames(
        cls, frames: Sequence[Mapping[str, Tensor]], device: str | None = None, **details: Any
    ) -> FootholdData:
        stacked: dict[str, Any] = {key: torch.stack([frame[key] for frame in frames]).to(device) for key in frames[0]}
        return cls(**stacked, **details)

    def tile(self, robot: int) -> Tile | None:
        """The terrain that a robot walked on, if that is known."""
        return make_tile(self.terrain[robot], self.difficulty, self.seed) if self.terrain else None

    def touchdowns(self) -> Tensor:
        return find_touchdowns(self.contact, self.first)

    def samples(self, horizon: int = 2) -> Samples:
        """Label every frame, and keep those with at least one coming touchdown on record."""
        labels = label_touchdowns(self.contact, self.first, horizon)
        frame, robot = (labels.observed & (labels.step > 0)).any(-1).nonzero(as_tuple=True)
        feet, slots = self.contact.shape[-1], torch.arange(labels.frame.shape[-1], device=frame.device)
        when, step, observed = (column[frame, robot] for column in labels)
        offset = self.feet_pos[when, robot[:, None], slots % feet] - self.base_pos[frame, robot, None]
        cos, sin = self.heading[frame, robot, None].unbind(-1)
        footholds = torch.stack(rotate(offset[..., 0], offset[..., 1], cos, -sin), dim=-1) * observed[..., None]
        episode = robot * (len(self.first) + 1) + self.first.cumsum(0)[frame, robot]
        wait = when - frame[:, None]
        return Samples(self.inputs[frame, robot], footholds, observed, step, wait, episode, frame, robot, self.layout)

    def save(self, path: str | Path) -> Path:
        """Write an NPZ file with one array per field."""
        path, content = Path(path).expanduser(), io.BytesIO()
        arrays: dict[str, Any] = {name: np.asarray(value) for name, value in vars(self).items() if name != "layout"}
        arrays |= {f"input_{name}": value for name, value in (asdict(self.layout) if self.layout else {}).items()}
        np.savez(content, format_version=FORMAT_VERSION, **arrays)
        return write_output(path, content.getvalue())

    @classmethod
    def load(cls, path: str | Path, robot: str | Path | RobotConfig = "g1") -> FootholdData:
        """Read what `save` wrote, or a walking log as CSV or NPZ. Nothing in the file is run.

        `robot` says whose log it is: a value of `robot.model`, or a run's `config.robot`.
        """
        path = Path(path).expanduser()
        config = Config().override({"robot": robot} if isinstance(robot, RobotConfig) else {"robot.model": robot})
        if not path.is_file():
            raise InputError(f"There is no foothold data set at {path}.")
        if path.suffix.lower() in (".csv", ".tsv", ".txt"):
            return cls._from_log(path, log_columns.of_csv(path, robot_of(config.robot)), config)
        try:
            with zipfile.ZipFile(path) as archive:
                size = sum(member.file_size for member in archive.infolist())
            if size > MAX_BYTES:
                raise InputError(f"{path} unpacks to {size / 2**30:.1f} GB; the limit is {MAX_BYTES >> 30} GB.")
            with np.load(path, allow_pickle=False) as file:
                if "format_version" not in file and (columns := log_columns.of_npz(path, file, robot_of(config.robot))):
                    return cls._from_log(path, columns, config)
                version = file["format_version"].item() if "format_version" in file else None
                check_format(path, version, FORMAT_VERSION)
                named = [file[key].tolist() for part in fields(Layout) if (key := f"input_{part.name}") in file]
                layout = Layout(*named) if named else None
                tensors = {name: torch.from_numpy(file[name]) for name in _TENSORS}
                terrain, difficulty, seed = (file[name].tolist() for name in ("terrain", "difficulty", "seed"))
        except InputError:
            raise
        except (zipfile.BadZipFile, zlib.error, EOFError, KeyError, TypeError, ValueError) as error:
            raise InputError(f"{path} is truncated, damaged or not a foothold data set: {error}") from None
        for name, tensor in tensors.items():
            if tensor.shape[:2] != tensors["first"].shape or not tensor.isfinite().all():
                raise InputError(f"{path}: `{name}` has the wrong shape, or values that are not finite.")
        if version == 1:
            tensors["inputs"], layout = _from_version_1(tensors)
        if layout and not sum(layout.sizes) == len(layout.order) == len(layout.sign) == tensors["inputs"].shape[-1]:
            raise InputError(f"{path}: `input_sizes` does not add up to the width of `inputs`.")
        return cls(**tensors, terrain=tuple(terrain), difficulty=difficulty, seed=seed, layout=layout)

    @classmethod
    def _from_log(cls, path: Path, columns: Mapping[str, np.ndarray], config: Config) -> FootholdData:
        """A log's inputs are the paper's, of the joints that it has."""
        standing = standing_sensors(config)
        frames: dict[str, Any] = logs.frames_of_log(path, columns, standing.robot, MAX_FRAMES)
        read = {key.removeprefix("sensors."): frames.pop(key)[:, 0] for key in list(frames) if "." in key}
        sensors = replace(standing, **read)
        driven = "legs" if sensors.joint_pos.shape[1] == standing.robot.leg_joints else "all"
        terms = ObservationGroup(paper_state(driven, "paper"), standing)
        return cls(inputs=terms(sensors, sensors.command[:, :0])[0][:, None], **frames, layout=terms.layout)


def default_layout(config: Config) -> Layout:
    """The foothold model's default inputs under `config`."""
    return ObservationGroup(default_fpm(config), standing_sensors(config)).layout


def unmirrored(inputs: Tensor, phase: Tensor, layout: Layout) -> Tensor:
    """Migrate inputs that were stored in the mirror from `phase` 0.5 on, and that did not say whose step it was."""
    if SIDE not in layout.terms:
        return inputs
    return layout.mirror()(torch.cat([inputs, torch.ones_like(phase)[..., None]], dim=-1), phase >= 0.5)


def _from_version_1(tensors: Mapping[str, Tensor]) -> tuple[Tensor, Layout | None]:
    """Version 1 does not name its inputs. Their width tells the terms, and the legs' lengths tell the default pose."""
    shapes = {36: ("legs", 0), 70: ("all", 0), 56: ("legs", 0.8), 107: ("all", 0.8)}
    if (width := tensors["inputs"].shape[-1]) not in shapes:
        return tensors["inputs"], None
    (driven, period), found = shapes[width], []
    lengths = (tensors["feet_pos"] - tensors["base_pos"][:, :, None]).norm(dim=-1).flatten(0, 1)[:1000]
    for motors, table in G1.motors.items():
        changes = {"robot": {"motors": motors, "driven": driven}, "observation.gait_period": period}
        layout = default_layout(Config.from_preset("paper").override(changes | {"ppo.mirror_augmentation": False}))
        inputs = unmirrored(tensors["inputs"], tensors["phase"], layout)
        offsets = inputs.flatten(0, 1)[:1000, layout.columns(layout.terms[4])]
        feet = Legs(G1)(offsets + offsets.new_tensor(table.default_pos[: offsets.shape[1]]))[:, :, 0]
        found.append((float((feet.norm(dim=-1) - lengths).abs().mean()), inputs, layout))
    return min(found, key=lambda each: each[0])[1:]


_TENSORS = [field.name for field in fields(FootholdData) if field.type == "Tensor"]
