"""The CSV files that watchstep writes, safe to open in a spreadsheet."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from watchstep.errors import InputError
from watchstep.files import write_atomically

if TYPE_CHECKING:
    import pandas as pd

FORMULA_START = re.compile(r"^(?=[=+\-@\t\r'])")


def write_table(frame: pd.DataFrame, path: Path) -> Path:
    """Write a CSV file. Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    safe = frame.copy()
    for column in frame.select_dtypes(exclude=["number", "bool"]):
        safe[column] = frame[column].map(lambda cell: FORMULA_START.sub("'", cell) if isinstance(cell, str) else cell)
    write_atomically(path, safe.to_csv(index=False, float_format="%.6g", lineterminator="\n").encode())
    return path


def read_table(path: Path, needed: Sequence[str] = (), rows: int | None = None) -> pd.DataFrame:
    """Read what `write_table` wrote, or its first `rows`. It must have the columns that are `needed`."""
    import pandas as pd

    try:
        frame = pd.read_csv(
            path, encoding="utf-8-sig", keep_default_na=False, na_values=[""], dtype={"run": str}, nrows=rows
        )
        if missing := [column for column in needed if column not in frame]:
            raise ValueError(f"it has no column {missing[0]}")
    except ValueError as error:
        raise InputError(f"{path} is truncated, or not as watchstep wrote it: {error}") from None
    for column in frame.select_dtypes(exclude=["number", "bool"]):
        frame[column] = frame[column].map(lambda cell: cell.removeprefix("'") if isinstance(cell, str) else cell)
    return frame
