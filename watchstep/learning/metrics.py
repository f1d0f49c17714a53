"""`metrics.csv` and TensorBoard's events: the same rows twice, so that either one can fill the other's gaps."""

from __future__ import annotations

import contextlib
import math
import os
import re
import socket
import time
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import pandas as pd
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from watchstep.errors import InputError
from watchstep.files import set_aside, write_atomically
from watchstep.tables import read_table

COUNTERS = ["iteration", "env_steps"]


def read_metrics(folder: Path, iterations: int | None = None) -> pd.DataFrame:
    """A row for each iteration, in order. Those up to `iterations` that `metrics.csv` lacks come from the events."""
    problem = None
    try:
        table = _sound_rows(read_table(folder / "metrics.csv", [*COUNTERS, "terrain_level"]), iterations)
    except InputError as error:
        table, problem = pd.DataFrame(), error
    if len(table) < (iterations or 0) and len(events := _read_events(folder)):
        return _sound_rows(pd.concat([table, events]), iterations)
    if problem:
        raise problem
    return table


def _sound_rows(table: pd.DataFrame, iterations: int | None) -> pd.DataFrame:
    """The first whole row of each iteration, as numbers."""
    table = table.apply(pd.to_numeric, errors="coerce")
    whole = (table[COUNTERS] % 1 == 0).all(axis=1) & table.terrain_level.notna()
    table = table[whole & table.iteration.between(1, iterations or math.inf)].drop_duplicates("iteration")
    return table.astype(dict.fromkeys(COUNTERS, int)).sort_values("iteration", ignore_index=True)


def _read_events(folder: Path) -> pd.DataFrame:
    from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

    rows = {}
    for path in sorted(folder.glob("events.out.tfevents.*")):  # oldest first, so a repeated iteration's last row wins
        for event in LegacyEventFileLoader(str(path)).Load():
            row = {value.tag: value.simple_value for value in event.summary.value}
            if "iteration" in row:
                rows[event.step] = row
    return pd.DataFrame(rows.values())


def _line(cells: Iterable[float]) -> bytes:
    def text(cell: float) -> str:
        if math.isnan(cell):
            return ""
        return str(int(cell)) if cell % 1 == 0 else f"{cell:.7g}"

    return ",".join(map(text, cells)).encode() + b"\n"


def _was_edited(path: Path, lines: Sequence[bytes], iteration: int) -> bool:
    """Whether the file holds anything but the first of `lines`, and the rows logged after `iteration`."""
    if not path.is_file():
        return path.exists()

    def is_later_row(line: bytes) -> bool:
        row = re.fullmatch(rb"(\d+)(,[-+.,\de]*)?\n?", line)
        return row is not None and int(row[1]) > iteration

    found = [line for line in path.read_bytes().splitlines(keepends=True) if not is_later_row(line)]
    return found != lines[: len(found)]


class MetricsLog:
    """The writer of both files. It uses the calling thread: `SummaryWriter`'s own hangs when the disk fills."""

    def __init__(self, folder: Path, columns: Sequence[str], iteration: int, events: bool = True) -> None:
        """Continue after `iteration`, dropping any rows that were written after its checkpoint."""
        path, earlier = folder / "metrics.csv", pd.DataFrame()
        if iteration:
            with contextlib.suppress(InputError):  # the table then starts part way
                earlier = read_metrics(folder, iteration)
        retired = [name for name in earlier.dropna(axis=1, how="all") if re.fullmatch(r"[\w/]+", name)]
        self.columns = list(dict.fromkeys([*columns, *retired]))
        rows = earlier.reindex(columns=self.columns).to_numpy(float)
        lines = [",".join(self.columns).encode() + b"\n", *map(_line, rows.tolist())]
        if _was_edited(path, lines, iteration):
            set_aside(path)
        write_atomically(path, b"".join(lines))
        self.table = path.open("ab", buffering=0)
        name = f"events.out.tfevents.{time.time():.6f}.{socket.gethostname()}"
        self.events = (folder / name if events else Path(os.devnull)).open("wb", buffering=0)
        self._event(file_version="brain.Event:2")
        self._event(step=iteration + 1, session_log=SessionLog(status=SessionLog.START))  # hides the dropped rows

    def write(self, row: Mapping[str, float]) -> None:
        line = _line(row.get(name, math.nan) for name in self.columns)
        while line:  # an unbuffered write may be short; the next one then raises
            line = line[self.table.write(line) :]
        values = [Summary.Value(tag=name, simple_value=value) for name, value in row.items() if not math.isnan(value)]
        self._event(step=int(row["iteration"]), summary=Summary(value=values))

    def sync(self) -> None:
        """Call before a checkpoint, so that it is never ahead of the table."""
        os.fsync(self.table.fileno())

    def close(self) -> None:
        self.table.close()
        self.events.close()

    def _event(self, **fields: object) -> None:
        RecordWriter(self.events).write(Event(wall_time=time.time(), **fields).SerializeToString())
