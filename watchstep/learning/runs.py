"""Run folders: `config.yaml`, `model_<iteration>.pt` checkpoints, `metrics.csv` and TensorBoard events."""

from __future__ import annotations

import contextlib
import io
import pickle
import re
import zipfile
import zlib
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pandas as pd
import torch

from watchstep.config import Config
from watchstep.errors import InputError
from watchstep.files import set_aside, write_atomically
from watchstep.learning import user_parts
from watchstep.learning.metrics import read_metrics
from watchstep.learning.migrations import PROGRESS, DamagedCheckpoint, upgrade
from watchstep.learning.policy import Policy
from watchstep.perception.model import FootholdModel
from watchstep.terrain.catalog import difficulty_of

PRETRAINED = Path(__file__).parents[1] / "pretrained"
KEEP_CHECKPOINTS = 3
MAX_BYTES = 4 << 30
MAY_CHANGE_ON_RESUME = ("steps", "threads", "device", "checkpoint_every_s")
NETWORKS = ("actor_state_dict", "fpm_state_dict", "view_state_dict")
POLICY_KEYS = ("format_version", "config", "user_parts", "earlier_steps", *PROGRESS, *NETWORKS)
FOR_FINE_TUNING = ("critic_state_dict", "background_state_dict")


def folder_of(run: str | Path) -> Path:
    """The folder that `run` names: the packaged one, for the word `pretrained`."""
    if run != "pretrained":
        return Path(run).expanduser()
    if checkpoints(Path(run)) and not PRETRAINED.samefile(run):
        raise InputError(
            f"The word pretrained is ambiguous here. Write ./pretrained for your run, or {PRETRAINED} for the packaged."
        )
    return PRETRAINED


def checkpoints(folder: Path) -> list[Path]:
    """The folder's files named `model_<number>.pt`, by number."""
    return sorted((path for path in folder.glob("model_*.pt") if re.fullmatch(r"model_\d+", path.stem)), key=_number)


def _number(path: Path) -> int:
    return int(path.stem.removeprefix("model_"))


def newest_checkpoint(folder: Path) -> Path | None:
    """The checkpoint that the folder's run has reached. A copy under another number is passed over."""
    found = checkpoints(folder)
    if len(found) < 2:
        return found[0] if found else None
    copies = {}
    while found:
        path = found.pop()
        content = read_checkpoint(path)
        if abs(content["iteration"] - _number(path)) <= 1:  # rsl-rl's runner numbers them from 0
            _check_one_run(path, content, found[-1:])
            return path
        copies[path] = content["iteration"]
    return max(copies, key=copies.__getitem__)


def _check_one_run(path: Path, content: dict[str, Any], earlier: Iterable[Path]) -> None:
    """Refuse a checkpoint that has other settings than an earlier one, and lies past the end of that one's run."""
    for other in filter(_is_ours, earlier):
        before, after = (Config(**saved["config"]) for saved in (read_checkpoint(other), content))
        if content["env_steps"] >= before.steps + before.steps_per_iteration and changed_settings(before, after):
            raise DamagedCheckpoint(f"{path} and {other.name} belong to different runs. Move one of them away.")


def save_checkpoint(folder: Path, content: dict[str, Any]) -> None:
    """Write a checkpoint and, only once it is safe on disk, drop all but the newest few."""
    path = folder / f"model_{content['iteration']}.pt"
    if path.exists() and not _is_ours(path):
        set_aside(path)
    write_atomically(path, _serialised(content))
    so_far = [other for other in checkpoints(folder) if _number(other) <= _number(path)]
    for old in (*filter(_is_ours, so_far[:-KEEP_CHECKPOINTS]), *folder.glob(".model_*.partial")):
        old.unlink()


def _serialised(content: dict[str, Any]) -> bytes:
    buffer = io.BytesIO()
    torch.save(content, buffer)
    return buffer.getvalue()


def _is_ours(path: Path) -> bool:
    """Whether `save_checkpoint` wrote it under this name. `isaaclab train` does not: torch notes the file's name."""
    with contextlib.suppress(InputError), path.open("rb") as file:
        return b"archive/" in file.read(64) and path.name == f"model_{read_checkpoint(path)['iteration']}.pt"
    return False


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
    for key, (before, after) in changed_settings(Config(**saved["config"]), config).items():
        if key not in also_free:
            raise InputError(
                f"{where} has {key} = {before}, and cannot resume with {after}. "
                "Choose another folder for other settings."
            )


def changed_settings(before: Config, after: Config) -> dict[str, tuple[Any, Any]]:
    """The two values of each setting that makes these different runs. A reward term that one lacks weighs 0."""
    old, new = before.flat(), after.flat()
    pairs = {key: (old.get(key, 0), new.get(key, 0)) for key in old | new if key not in MAY_CHANGE_ON_RESUME}
    return {key: pair for key, pair in pairs.items() if pair[0] != pair[1]}


def holds_another(folder: Path, config: Config) -> bool:
    """Whether the folder has a run with other settings."""
    return bool(checkpoints(folder) and changed_settings(inspect(folder)[0].config, config))


def checksum(tensors: Iterable[torch.Tensor]) -> str:
    """Eight hexadecimal digits that tell these values from others."""
    value = 0
    for tensor in tensors:
        value = zlib.crc32(tensor.double().numpy(force=True).tobytes(), value)
    return f"{value:08x}"


@dataclass(frozen=True)
class RunInfo:
    """A run's settings and progress at one checkpoint."""

    checkpoint: Path
    config: Config
    iteration: int
    env_steps: int
    terrain_level: float  # the mean that training had reached
    weights_checksum: str = field(default="", kw_only=True)  # of the networks, as the checkpoint stores them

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
        """Write a small copy that loads, evaluates, exports and fine-tunes like the run, but cannot be resumed."""
        folder, content = Path(folder).expanduser(), read_checkpoint(self.checkpoint)
        content["config"]["init"] = ""  # a folder that whoever gets the copy does not have
        files = {folder / "config.yaml": Config(**content["config"]).to_yaml().encode()}
        with contextlib.suppress(InputError):  # a run that has lost its metrics is published without them
            files[folder / "metrics.csv"] = self.metrics.to_csv(index=False, float_format="%.4g").encode()
        policy = {key: content[key] for key in (*POLICY_KEYS, *FOR_FINE_TUNING) if key in content}
        files[folder / f"model_{self.iteration}.pt"] = _serialised(policy)
        for path in (*checkpoints(folder), *files):
            if path.exists() and path.read_bytes() != files.get(path):
                what = "a run" if path.suffix == ".pt" else f"a {path.name}"
                raise InputError(f"{folder} already holds {what}. Choose another folder.")
        for path, data in files.items():
            write_atomically(path, data)
        return folder


def inspect(run: str | Path) -> tuple[RunInfo, dict[str, Any]]:
    """Read a run's newest checkpoint without building its networks, so its method need not be registered."""
    source = folder_of(run)
    path = source if source.is_file() else newest_checkpoint(source)
    if path is None:
        raise InputError(f"There is no run at {run}. Give a folder made by `watchstep train`, or the word pretrained.")
    content = read_tensors(path)
    weights = checksum(_stored_weights(content))  # before any migration, which may reorder them
    content = upgrade(content, path)
    iteration, env_steps, level = (content[key] for key in PROGRESS)
    config = Config(**content["config"])
    return RunInfo(path, config, iteration, env_steps, level, weights_checksum=weights), content


def _stored_weights(content: Any) -> list[torch.Tensor]:
    networks = [content.get(key) for key in NETWORKS] if isinstance(content, dict) else []
    values = [value for network in networks if isinstance(network, dict) for value in network.values()]
    return list(filter(torch.is_tensor, values))


def load(run: str | Path | Run = "pretrained") -> Run:
    """Open a run folder's newest checkpoint, one checkpoint file, or the `pretrained` run in the package."""
    if isinstance(run, Run):
        return run
    info, content = inspect(run)
    user_parts.require(content, f"The run {run}")
    with torch.random.fork_rng(devices=[]):
        policy = Policy(info.config)
    try:
        policy.load_weights(content)
    except (KeyError, RuntimeError, TypeError):
        hint = " Your method or foothold model may have changed since." if content.get("user_parts") else ""
        raise DamagedCheckpoint(f"{run} does not hold the networks that its settings describe.{hint}") from None
    return Run(**vars(info), policy=policy.requires_grad_(False).eval())
