"""Run folders: `config.yaml`, `model_<iteration>.pt` checkpoints, `metrics.csv` and TensorBoard events."""

from __future__ import annotations

import io
import pickle
import re
import zipfile
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd
import torch

from watchstep.config import Config
from watchstep.errors import InputError
from watchstep.files import write_atomically
from watchstep.learning.migrations import PROGRESS, DamagedCheckpoint, upgrade
from watchstep.learning.networks import Policy
from watchstep.perception.model import FootholdModel
from watchstep.tables import read_table
from watchstep.terrain.catalog import difficulty_of

PRETRAINED = Path(__file__).parents[1] / "pretrained"
KEEP_CHECKPOINTS = 3
MAX_BYTES = 4 << 30
MAY_CHANGE_ON_RESUME = ("steps", "threads", "device", "checkpoint_every_s")
POLICY_KEYS = ("format_version", "config", *PROGRESS, "actor_state_dict", "fpm_state_dict")


def folder_of(run: str | Path) -> Path:
    return PRETRAINED if run == "pretrained" else Path(run).expanduser()


def checkpoints(folder: Path) -> list[Path]:
    """The folder's checkpoints, oldest first."""
    found = [path for path in folder.glob("model_*.pt") if re.fullmatch(r"model_\d+", path.stem)]
    return sorted(found, key=lambda path: int(path.stem.removeprefix("model_")))


def save_checkpoint(folder: Path, content: dict[str, Any]) -> None:
    """Write a checkpoint and, only once it is safe on disk, drop all but the newest few."""
    buffer = io.BytesIO()
    torch.save(content, buffer)
    write_atomically(folder / f"model_{content['iteration']}.pt", buffer.getbuffer())
    for old in (*filter(_is_ours, checkpoints(folder)[:-KEEP_CHECKPOINTS]), *folder.glob(".model_*.partial")):
        old.unlink()


def _is_ours(path: Path) -> bool:
    """Whether `save_checkpoint` wrote it, and not `isaaclab train`: torch notes the name of a file that it opens."""
    with path.open("rb") as file:
        return b"archive/" in file.read(64)


def read_tensors(path: Path) -> Any:
    """Read tensors and plain values. Nothing in the file is run."""
    try:
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_BYTES:
                raise DamagedCheckpoint(f"{path} unpacks to more than the limit of {MAX_BYTES >> 30} GB.")
            if archive.testzip() is not None:
                raise zipfile.BadZipFile
        return torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise DamagedCheckpoint(
            f"{path} holds objects other than tensors, which could run code. It was not loaded."
        ) from None
    except (zipfile.BadZipFile, RuntimeError, EOFError):
        hint = " Move it away to use the one before it." if len(checkpoints(path.parent)) > 1 else ""
        raise DamagedCheckpoint(f"{path} is truncated, damaged or not a checkpoint.{hint}") from None


def read_checkpoint(path: Path) -> dict[str, Any]:
    return upgrade(read_tensors(path), path)


def check_resumable(
    saved: dict[str, Any], config: Config, where: object = "The checkpoint", also_free: Collection[str] = ()
) -> None:
    """Refuse to continue a run with other settings than it has."""
    if "env" not in saved:
        raise InputError(f"{where} holds a published policy, without the state that --resume needs.")
    before = Config().override(saved["config"]).flat()
    for key, value in config.flat().items():
        if value != before[key] and key not in (*MAY_CHANGE_ON_RESUME, *also_free):
            raise InputError(
                f"{where} has {key} = {before[key]}, and cannot resume with {value}. "
                "Choose another folder for other settings."
            )


@dataclass(frozen=True)
class RunInfo:
    """A run's settings and progress at one checkpoint."""

    checkpoint: Path
    config: Config
    iteration: int
    env_steps: int
    terrain_level: float  # the mean that training had reached

    @property
    def folder(self) -> Path:
        return self.checkpoint.parent

    @property
    def difficulty(self) -> float:
        """The difficulty, from -1 to 1, of the terrain that training had reached."""
        return difficulty_of(self.terrain_level, self.config.terrain.warmup_levels)

    @property
    def metrics(self) -> pd.DataFrame:
        """`metrics.csv`, up to this checkpoint."""
        return read_metrics(self.folder, self.iteration) if self.iteration else pd.DataFrame()


@dataclass(frozen=True)
class Run(RunInfo):
    """A trained policy with its settings. `load` makes one."""

    policy: Policy

    def __repr__(self) -> str:
        return f"Run({self.config.perception}, seed {self.config.seed}, {self.env_steps:,} steps)"

    @property
    def fpm(self) -> FootholdModel:
        """The co-trained foothold model."""
        if self.policy.observer.view.fpm is None:
            raise InputError(f"The method {self.config.perception!r} has no foothold model.")
        return self.policy.observer.view.fpm

    def publish(self, folder: str | Path) -> Path:
        """Write a small copy that loads, evaluates and exports like the run, but cannot be resumed."""
        folder = Path(folder)
        if checkpoints(folder):
            raise InputError(f"{folder} already holds a run. Choose another folder.")
        content = read_checkpoint(self.checkpoint)
        write_atomically(folder / "config.yaml", self.config.to_yaml().encode())
        write_atomically(folder / "metrics.csv", self.metrics.to_csv(index=False, float_format="%.4g").encode())
        save_checkpoint(folder, {key: content[key] for key in POLICY_KEYS if key in content})
        return folder


def read_metrics(folder: Path, iterations: int | None = None) -> pd.DataFrame:
    table = read_table(folder / "metrics.csv", PROGRESS, iterations)
    return table if iterations is None else table[table.iteration <= iterations]


def inspect(run: str | Path) -> tuple[RunInfo, dict[str, Any]]:
    """Read a run's newest checkpoint without building its networks, so its method need not be registered."""
    path = folder_of(run)
    found = [path] if path.is_file() else checkpoints(path)
    if not found:
        raise InputError(f"There is no run at {run}. Give a folder made by `watchstep train`, or the word pretrained.")
    content = read_checkpoint(found[-1])
    return RunInfo(found[-1], Config().override(content["config"]), *(content[key] for key in PROGRESS)), content


def load(run: str | Path | Run = "pretrained") -> Run:
    """Open a run folder's newest checkpoint, one checkpoint file, or the `pretrained` run in the package."""
    if isinstance(run, Run):
        return run
    info, content = inspect(run)
    with torch.random.fork_rng(devices=[]):
        policy = Policy(info.config)
    try:
        policy.actor.load_state_dict(content["actor_state_dict"])
        if policy.observer.view.fpm is not None:
            policy.observer.view.fpm.load_state_dict(content["fpm_state_dict"])
    except (KeyError, RuntimeError, TypeError):
        raise DamagedCheckpoint(f"{run} does not hold the networks that its settings describe.") from None
    return Run(**vars(info), policy=policy.requires_grad_(False).eval())
