"""The CSV files that watchstep writes, safe to open in a spreadsheet."""

from __future__ import annotations

import io
import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from watchstep.errors import InputError
from watchstep.files import write_output

if TYPE_CHECKING:
    import pandas as pd

FORMULA_START = re.compile(r"^(?=[=+\-@\t\r'])")


def table_bytes(frame: pd.DataFrame) -> bytes:
    """A table as CSV. Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    safe = frame.copy()
    for column in frame.select_dtypes(exclude=["number", "bool"]):
        safe[column] = frame[column].map(lambda cell: FORMULA_START.sub("'", cell) if isinstance(cell, str) else cell)
    return safe.to_csv(index=False, float_format="%.10g", lineterminator="\n").encode()


def write_table(frame: pd.DataFrame, path: Path) -> Path:
    """Write a CSV file. One there that a user made or edited is kept under another name."""
    return write_output(path, table_bytes(frame))


def read_table(path: Path, needed: Sequence[str] = ()) -> pd.DataFrame:
    """Read what `write_table` wrote, as it is or as a spreadsheet saved it. It must have the `needed` columns."""
    import pandas as pd

    try:
        text, separator = _from_header(path.read_text(encoding="utf-8-sig"), needed)
        frame = pd.read_csv(
            io.StringIO(text),
            sep=separator,
            decimal="," if separator != "," and re.search(r"\d,\d", text) else ".",
            skipinitialspace=True,
            index_col=False,
            keep_default_na=False,
            na_values=[""],
            dtype={"run": str, "method": str},
            low_memory=False,
        )
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as CSV UTF-8.") from None
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from None
    except ValueError as error:
        raise InputError(f"{path} is truncated, or not as watchstep wrote it: {error}") from None
    frame = frame.loc[:, ~frame.columns.str.startswith("Unnamed: ")]
    for column in frame.select_dtypes(exclude=["number", "bool"]):
        frame[column] = frame[column].map(lambda cell: cell.removeprefix("'") if isinstance(cell, str) else cell)
    return frame


def _from_header(text: str, needed: Sequence[str]) -> tuple[str, str]:
    """The text from the line that names the `needed` columns, below any title, and that line's separator."""
    lines = [line for line in text.split("\n") if line.strip(" ,;\t|")]
    for number, line in enumerate(lines[:20]):
        for separator in sorted(",;\t|", key=line.count, reverse=True):
            cells = [cell.strip(' "') for cell in line.split(separator)]
            for names in (cells, [cell.lower() for cell in cells]):
                if set(needed) <= set(names):
                    return "\n".join([separator.join(names), *lines[number + 1 :]]), separator
    raise ValueError(f"it has no header with the columns {', '.join(needed)}.")
