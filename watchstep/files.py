"""Finding the files that ship with the package, and writing files without losing anyone's work.

A folder's ledger lists the checksum of each output written there, which tells our files from those that a user made
or edited.
"""

from __future__ import annotations

import hashlib
import itertools
import logging
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

LEDGER = ".watchstep-outputs"

logger = logging.getLogger(__name__)


def write_atomically(path: Path, content: bytes | memoryview) -> None:
    """Replace `path` with `content` in one step. On failure the old file stays."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_output(path: Path, content: bytes, root: Path | None = None) -> Path:
    """Write `path`. A file there that a user made or edited is kept under another name, and they are told.

    `root` is the folder that holds the ledger; by default, the file's own.
    """
    if not (path.is_file() and path.read_bytes() == content) and is_users(path, root):
        set_aside(path)
    _record(path, content, root)  # first, so that a crash cannot leave our own file unlisted
    write_atomically(path, content)
    return path


def remove_output(path: Path) -> None:
    """Delete `path` if it is as we wrote it, and otherwise keep it under another name."""
    if is_users(path):
        set_aside(path)
    path.unlink(missing_ok=True)


def is_users(path: Path, root: Path | None = None) -> bool:
    """Whether there is something at `path` other than a file as `write_output` wrote it."""
    if not path.is_file():
        return path.exists()
    ledger = (root or path.parent) / LEDGER
    return not ledger.is_file() or _entry(path, path.read_bytes()) not in ledger.read_bytes()


def set_aside(path: Path) -> None:
    """Rename `name.csv` to `name.kept-1.csv`, or the next free number, and say so."""
    _report_kept(path, path.rename(_spare_name(path)))


@contextmanager
def guarded_outputs(folder: Path, *patterns: str) -> Iterator[None]:
    """Give the guarantee of `write_output` to the files matching `patterns` that other code writes in the block."""

    def contents() -> dict[Path, bytes]:
        return {path: path.read_bytes() for pattern in patterns for path in folder.glob(pattern) if path.is_file()}

    before = contents()
    copies = {path: shutil.copy2(path, _spare_name(path)) for path in before if is_users(path)}
    try:
        yield
    finally:
        after = contents()
        for path, copy in copies.items():
            if after.get(path) == before[path]:
                Path(copy).unlink()
            else:
                _report_kept(path, Path(copy))
        for path, content in after.items():
            if content != before.get(path) and path not in copies.values():
                _record(path, content)


def _entry(path: Path, content: bytes) -> bytes:
    return hashlib.sha256(content).hexdigest().encode() + b"  " + os.fsencode(path.name) + b"\n"


def _record(path: Path, content: bytes, root: Path | None = None) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with ((root or path.parent) / LEDGER).open("ab") as ledger:
        ledger.write(_entry(path, content))


def _spare_name(path: Path) -> Path:
    names = (path.with_stem(f"{path.stem}.kept-{number}") for number in itertools.count(1))
    return next(name for name in names if not name.exists())


def _report_kept(path: Path, copy: Path) -> None:
    logger.warning("Replacing %s. The earlier one is kept as %s.", path, copy.name)


def bundled(name: str) -> Path:
    """The `notebooks` or `data` folder: inside an installed package, or beside it in a checkout."""
    package = Path(__file__).parent
    return package / name if (package / name).is_dir() else package.parent / name
