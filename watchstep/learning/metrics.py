"""`metrics.csv` and TensorBoard, written so that a crash leaves no row missing or doubled."""

from __future__ import annotations

import math
import os
import socket
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from watchstep.errors import InputError
from watchstep.files import write_atomically


class MetricsLog:
    """Both files are written by the calling thread: `SummaryWriter`'s own thread hangs when the disk fills."""

    def __init__(self, folder: Path, columns: Sequence[str], iteration: int, events: bool = True) -> None:
        """Continue after `iteration`, dropping any rows that were written after its checkpoint."""
        path, self.columns = folder / "metrics.csv", list(columns)
        lines = [",".join(columns)]
        if iteration:
            lines = path.read_text(encoding="utf-8").splitlines() if path.exists() else []
            # After `isaaclab train --checkpoint`, a table starts part way.
            start = int(first) if len(lines) > 1 and (first := lines[1].partition(",")[0]).isdigit() else 1
            lines = lines[: iteration - start + 2]
            if not lines or not lines[-1].startswith(f"{iteration},"):
                raise InputError(f"{path} was changed: it should have a row for each iteration up to {iteration}.")
            self.columns = lines[0].split(",")
        write_atomically(path, "".join(line + "\n" for line in lines).encode())
        self.table = path.open("ab", buffering=0)
        name = f"events.out.tfevents.{time.time():.6f}.{socket.gethostname()}"
        self.events = (folder / name if events else Path(os.devnull)).open("wb", buffering=0)
        self._event(file_version="brain.Event:2")
        self._event(step=iteration + 1, session_log=SessionLog(status=SessionLog.START))  # hides the dropped rows

    def write(self, row: Mapping[str, float]) -> None:
        known = {name: value for name, value in row.items() if not math.isnan(value)}
        cells = (known.get(name, "") for name in self.columns)
        line = (",".join(f"{cell:.7g}" if isinstance(cell, float) else str(cell) for cell in cells) + "\n").encode()
        while line:  # an unbuffered write may be short; the next one then raises
            line = line[self.table.write(line) :]
        values = [Summary.Value(tag=name, simple_value=value) for name, value in known.items()]
        self._event(step=int(row["iteration"]), summary=Summary(value=values))

    def sync(self) -> None:
        """Call before a checkpoint, so that it is never ahead of the table."""
        os.fsync(self.table.fileno())

    def close(self) -> None:
        self.table.close()
        self.events.close()

    def _event(self, **fields: object) -> None:
        RecordWriter(self.events).write(Event(wall_time=time.time(), **fields).SerializeToString())
