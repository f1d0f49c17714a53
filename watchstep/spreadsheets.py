"""Users' tables of numbers, as spreadsheets and loggers save them."""

from __future__ import annotations

import csv
import re
from collections.abc import Callable
from itertools import zip_longest
from pathlib import Path
from typing import NamedTuple

import numpy as np

from watchstep.errors import InputError

MISSING = {"", "nan", "na", "n/a", "#n/a", "null", "none", "-"}
TRUTH = {"true": "1", "false": "0"}


class Table(NamedTuple):
    header: list[str]  # the last line of text above the numbers; empty if there is none
    values: np.ndarray  # [rows, columns]; NaN where a cell is empty


def read_numbers(path: Path, wanted: Callable[[str], bool] | None = None) -> Table:
    """Read numbers separated by commas, semicolons, tabs or spaces, below any title and header lines.

    Empty rows, empty columns at either side and `#` comments are passed over. Where commas do not separate the
    cells they are decimal marks. `wanted` picks columns by their headings: the others may hold text, and read as NaN.
    """
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as CSV UTF-8.") from None
    lines = {
        n: line
        for n, line in enumerate(text.splitlines(), 1)
        if line.strip(' \t,;|"') and line.lstrip('" ')[:2] != "# "
    }
    separator = _separator(list(lines.values()))
    header: list[str] = []
    keep: list[bool] = []
    last_line = max(lines, default=0)
    rows: dict[int, list[float]] = {}
    for number, line in lines.items():
        cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True)) if separator else line.split()
        if wanted and (not header or [cell.strip() for cell in cells] == header):
            if any(keep := [wanted(cell) for cell in cells] if not header else keep):
                header = [cell.strip() for cell in cells]
            continue
        if wanted:
            if len(cells) < len(header) and number == last_line and not text.endswith("\n"):
                continue  # whatever wrote the file was stopped in this line
            if any(map(str.strip, cells[len(header) :])) or len(cells) <= len(keep) - 1 - keep[::-1].index(True):
                raise InputError(f"{path}: line {number} has {len(cells)} cells, but the header has {len(header)}.")
            cells = [cell if kept else "nan" for cell, kept in zip_longest(cells[: len(keep)], keep)]
        values = _numbers(cells, decimal_comma=separator != ",")
        if wanted and not rows and all(value is None or value != value for value in values):
            continue  # a line of units
        if None not in values:
            rows[number] = [value for value in values if value is not None]
        elif rows or wanted or sum(value is not None and value == value for value in values) > len(values) / 2:
            column = values.index(None)
            raise InputError(f"{path}, line {number}, column {column + 1}: {cells[column][:40]!r} is not a number.")
        else:
            header = [cell.strip() for cell in cells]
    if wanted and not header:
        raise InputError(f"{path} has no header line with the columns that are needed. See docs/formats.md.")
    if not rows:
        raise InputError(f"{path} holds no rows of numbers.")
    widths = {number: len(row) for number, row in rows.items()}
    first = next(iter(widths))
    for number, width in widths.items():
        if width != widths[first]:
            raise InputError(f"{path}: line {number} has {width} cells, but line {first} has {widths[first]}.")
    table = np.array(list(rows.values()))
    used = np.flatnonzero(~np.isnan(table).all(axis=0))
    span = slice(used[0], used[-1] + 1) if len(used) else slice(None)
    return Table(header[span], table[:, span])


def _separator(lines: list[str]) -> str | None:
    """The separator of most of the lower rows, which are below any title; None for spaces."""
    sample = [re.sub(r'"[^"]*"', "0", line).strip(" ") for line in lines[len(lines) // 2 :][:20]]
    if sample and all(re.fullmatch(r"-?\d+(,\d+)?( +-?\d+(,\d+)?)+", line) for line in sample):
        return None
    return next((mark for mark in ";\t|," if sum(mark in line for line in sample) > len(sample) / 2), None)


def _numbers(cells: list[str], decimal_comma: bool) -> list[float | None]:
    try:
        return list(map(float, cells))
    except ValueError:
        return [_number(cell, decimal_comma) for cell in cells]


def _number(cell: str, decimal_comma: bool) -> float | None:
    text = cell.strip().lower().replace("\N{MINUS SIGN}", "-")
    if decimal_comma or not re.fullmatch(r"-?[1-9]\d{0,2},\d{3}", text):  # quoted, "1,250" could be either
        text = text.replace(",", ".")
    try:
        return np.nan if text in MISSING else float(TRUTH.get(text, text))
    except ValueError:
        return None
