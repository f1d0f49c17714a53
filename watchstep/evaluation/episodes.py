"""The tables of episodes in a run's `evaluation/` folder, each named for the weights that earned it."""

from __future__ import annotations

import re
import zlib
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from watchstep.errors import InputError
from watchstep.files import is_users, set_aside, write_output
from watchstep.learning.runs import RunInfo
from watchstep.tables import read_table, table_bytes
from watchstep.terrain.height_map import HeightMap

BENCHMARK_TERRAINS = 13
PROTOCOL = 2
"""Of the benchmarks. Files that name none are of 1, which had course holding and easier terrain."""
LABELS = ["terrain", "group", "episode"]
"""The columns that every suite's rows have."""
NAME = re.compile(
    r"(?P<suite>\w+?)_(?P<steps>\d+)steps(_weights(?P<weights>[0-9a-f]{8}))?_(?P<episodes>\d+)episodes"
    r"_seed(?P<seed>\d+)(?P<terrain>_terrain[0-9a-f]{8})?(_(?P<sim>isaac))?"
    r"(_protocol(?P<protocol>\d+))?\.csv"
)


class SavedEpisodes(NamedTuple):
    """One evaluation on a suite's own terrains, with seed 0."""

    path: Path
    suite: str
    env_steps: int
    episodes: int  # per terrain
    sim: str
    weights_checksum: str | None  # releases up to 0.3.1 noted none

    def read(self) -> pd.DataFrame:
        """The rows, which must all be there."""
        rows = read_table(self.path, LABELS)
        sizes = rows.groupby(["terrain", "episode"]).size()
        if len(sizes) != BENCHMARK_TERRAINS * self.episodes or sizes.nunique() != 1:
            raise InputError(f"{self.path} does not hold {self.episodes} episodes of each terrain.")
        return rows

    def was_edited(self) -> bool:
        return self.weights_checksum is not None and is_users(self.path, self.path.parents[1])


def episodes_path(
    run: RunInfo, suite: str, episodes: int, seed: int = 0, terrain: HeightMap | None = None, sim: str = "mujoco"
) -> Path:
    """Where a run keeps an evaluation's rows. Evaluations that differ never share a name."""
    name = f"{suite}_{run.env_steps}steps_weights{run.weights_checksum}_{episodes}episodes_seed{seed}"
    if terrain:
        name += f"_terrain{zlib.crc32(terrain.heights.tobytes() + repr(terrain.cell_size).encode()):08x}"
    if sim != "mujoco":
        name += f"_{sim}"
    return run.folder / "evaluation" / f"{name}_protocol{PROTOCOL}.csv"


def save_episodes(rows: pd.DataFrame, path: Path) -> Path:
    """Write the rows to a path that `episodes_path` gave."""
    return write_output(path, table_bytes(rows), root=path.parents[1])


def saved_episodes(run: RunInfo, protocol: int = PROTOCOL) -> list[SavedEpisodes]:
    """The evaluations of the run's present weights, and of the earlier points of its training, by one protocol."""
    found = [
        SavedEpisodes(path, m["suite"], int(m["steps"]), int(m["episodes"]), m["sim"] or "mujoco", m["weights"])
        for path, m in _named(run.folder)
        if int(m["protocol"] or 1) == protocol
        if m["seed"] == "0" and not m["terrain"] and int(m["steps"]) <= run.env_steps
    ]
    present = {saved.weights_checksum for saved in found if saved.env_steps == run.env_steps}
    if present - {None, run.weights_checksum}:  # the checkpoint was replaced, so the history is not its own either
        return [saved for saved in found if saved.weights_checksum == run.weights_checksum]
    return found


def set_aside_after(folder: Path, env_steps: int) -> None:
    """Retire the evaluations beyond the point that training goes on from: other weights earned them."""
    for path, name in _named(folder):
        if int(name["steps"]) > env_steps:
            set_aside(path)


def _named(folder: Path) -> list[tuple[Path, re.Match[str]]]:
    return [(path, name) for path in sorted(folder.glob("evaluation/*.csv")) if (name := NAME.fullmatch(path.name))]
