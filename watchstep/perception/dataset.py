"""Recorded walking, and the labelled samples drawn from it."""

from __future__ import annotations

import io
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from watchstep.errors import InputError, check_format
from watchstep.files import write_atomically
from watchstep.frames import rotate
from watchstep.perception import logs
from watchstep.perception.labels import find_touchdowns, label_touchdowns
from watchstep.terrain.catalog import make_tile
from watchstep.terrain.tile import Tile

FORMAT_VERSION = 1
MAX_FRAMES = 4_000_000
MAX_BYTES = 2 << 30


class Samples(NamedTuple):
    """M labelled frames. Where a frame is mirrored, its inputs and footholds both are."""

    inputs: Tensor  # [M, D]
    footholds: Tensor  # [M, S, 2], in the heading frame
    observed: Tensor  # [M, S]
    step: Tensor  # [M, S], each slot's rank in time
    wait: Tensor  # [M, S], frames until the touchdown
    episode: Tensor  # [M]
    frame: Tensor  # [M]
    robot: Tensor  # [M]

    def select(self, index: Tensor) -> Samples:
        return Samples(*(column[index] for column in self))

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
    phase: Tensor  # [T, N], of the gait clock, in [0, 1); 0 without a clock. From 0.5 on, `inputs` is mirrored
    first: Tensor  # [T, N], whether the frame opens an episode
    terrain: tuple[str, ...] = ()  # each robot's, if known
    difficulty: float = 0.0  # with `seed`, what `make_tile` needs to build that terrain again
    seed: int = 0

    @classmethod
    def from_frames(
        cls, frames: Sequence[Mapping[str, Tensor]], device: str | None = None, **ground: Any
    ) -> FootholdData:
        stacked: dict[str, Any] = {key: torch.stack([frame[key] for frame in frames]).to(device) for key in frames[0]}
        return cls(**stacked, **ground)

    def tile(self, robot: int) -> Tile | None:
        """The ground that a robot walked on, if that is known."""
        return make_tile(self.terrain[robot], self.difficulty, self.seed) if self.terrain else None

    def touchdowns(self) -> Tensor:
        return find_touchdowns(self.contact, self.first)

    def samples(self, horizon: int = 2) -> Samples:
        """Label every frame, and keep those with at least one coming touchdown on record."""
        labels = label_touchdowns(self.contact, self.first, horizon)
        frame, robot = (labels.observed & (labels.step > 0)).any(-1).nonzero(as_tuple=True)
        feet, slots = self.contact.shape[-1], torch.arange(labels.frame.shape[-1], device=frame.device)
        mirrored = self.phase[frame, robot, None] >= 0.5
        slots = torch.where(mirrored, slots ^ 1, slots)  # left and right change places
        when, step, observed = (column[frame, robot].gather(1, slots) for column in labels)
        offset = self.feet_pos[when, robot[:, None], slots % feet] - self.base_pos[frame, robot, None]
        cos, sin = self.heading[frame, robot, None].unbind(-1)
        x, y = rotate(offset[..., 0], offset[..., 1], cos, -sin)
        footholds = torch.stack([x, torch.where(mirrored, -y, y)], dim=-1) * observed[..., None]
        episode = robot * (len(self.first) + 1) + self.first.cumsum(0)[frame, robot]
        wait = when - frame[:, None]
        return Samples(self.inputs[frame, robot], footholds, observed, step, wait, episode, frame, robot)

    def save(self, path: str | Path) -> Path:
        """Write an NPZ file with one array per field."""
        path, content = Path(path).expanduser(), io.BytesIO()
        arrays: dict[str, Any] = {name: np.asarray(value) for name, value in vars(self).items()}
        np.savez(content, format_version=FORMAT_VERSION, **arrays)
        write_atomically(path, content.getbuffer())
        return path

    @classmethod
    def load(cls, path: str | Path) -> FootholdData:
        """Read what `save` wrote, or a robot's walking log as CSV or NPZ. Nothing in the file is run."""
        path = Path(path).expanduser()
        if not path.is_file():
            raise InputError(f"There is no foothold data set at {path}.")
        if path.suffix.lower() in (".csv", ".tsv", ".txt"):
            return cls._from_log(path, logs.read_csv_columns(path))
        try:
            with zipfile.ZipFile(path) as archive:
                size = sum(member.file_size for member in archive.infolist())
            if size > MAX_BYTES:
                raise InputError(f"{path} unpacks to {size / 2**30:.1f} GB; the limit is {MAX_BYTES >> 30} GB.")
            with np.load(path, allow_pickle=False) as file:
                if "format_version" not in file and (columns := logs.npz_columns(path, file)):
                    return cls._from_log(path, columns)
                check_format(path, file["format_version"].item() if "format_version" in file else None, FORMAT_VERSION)
                tensors = {name: torch.from_numpy(file[name]) for name in _TENSORS}
                terrain, difficulty, seed = (file[name].tolist() for name in ("terrain", "difficulty", "seed"))
        except InputError:
            raise
        except (zipfile.BadZipFile, zlib.error, EOFError, KeyError, TypeError, ValueError) as error:
            raise InputError(f"{path} is truncated, damaged or not a foothold data set: {error}") from None
        for name, tensor in tensors.items():
            if tensor.shape[:2] != tensors["first"].shape or not tensor.isfinite().all():
                raise InputError(f"{path}: `{name}` has the wrong shape, or values that are not finite.")
        return cls(**tensors, terrain=tuple(terrain), difficulty=difficulty, seed=seed)

    @classmethod
    def _from_log(cls, path: Path, columns: Mapping[str, np.ndarray]) -> FootholdData:
        frames: dict[str, Any] = logs.frames_of_log(path, columns, MAX_FRAMES)
        return cls(**frames)


_TENSORS = [field.name for field in fields(FootholdData) if field.type == "Tensor"]
