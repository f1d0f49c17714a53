"""Users' tables of numbers, as spreadsheets and loggers save them.

Cells are separated by commas, semicolons, tabs, bars or spaces. Where commas do not separate them, they are decimal
marks. Title lines, blank lines and `#` comments are passed over.
"""

from __future__ import annotations

import csv
import re
from collections.abc import Callable, Iterator
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np

from watchstep.errors import InputError
from watchstep.units import LENGTH, symbol

MISSING = {"", "nan", "na", "n/a", "#n/a", "null", "none", "-"}
TRUTH = {"true": "1", "false": "0"}
CORNER = re.compile(r"\s*[xy]\b", re.IGNORECASE)
"""What stands where a row of coordinates meets a column of them, such as `y` or `y/x`."""


class Table(NamedTuple):
    """Numbers, and the headings above them."""

    header: list[str]  # empty if there is none
    values: np.ndarray  # [rows, columns]; NaN where a cell is empty


class _Line(NamedTuple):
    """A line of a file, split into cells."""

    number: int
    cells: list[str]
    comment: bool
    decimal_comma: bool
    unfinished: bool  # the file ends within it

    @property
    def empty(self) -> bool:
        return not any(self.cells)

    def values(self) -> list[float | None]:
        """Each cell's number: NaN if it is missing, and None if it is text."""
        try:
            return list(map(float, self.cells))
        except ValueError:
            return [_number(cell, self.decimal_comma) for cell in self.cells]

    def numbers(self, path: Path) -> np.ndarray:
        """Each cell's number. Text is refused."""
        values = self.values()
        if None in values:
            column = values.index(None)
            text = self.cells[column][:40]
            raise InputError(f"{path}, line {self.number}, column {column + 1}: {text!r} is not a number.")
        return np.array(values)


def read_grid(path: Path) -> Table:
    """Read a block of numbers. Its header is the last line of text above it, with any line of units added.

    Empty rows and columns around the block are dropped. Those within it are NaN, so that the rest keeps its place.
    """
    header: list[str] = []
    lines: list[_Line] = []
    for line in _lines(path):
        if lines:
            lines += [] if line.comment else [line]
        elif line.comment or _is_text(line):
            if len(line.cells) == len(header) and all(symbol(cell) in {"", *LENGTH} for cell in line.cells):
                header = _with_units(header, line.cells)
            elif not line.empty:
                header = line.cells
        elif not line.empty:
            lines.append(
                line._replace(cells=["nan" if CORNER.match(line.cells[0]) else line.cells[0], *line.cells[1:]])
            )
    filled = [line for line in lines if not line.empty]
    if not filled:
        raise InputError(f"{path} holds no rows of numbers.")
    first, width = filled[0].number, len(filled[0].cells)
    lines = [line for line in lines if line.number <= filled[-1].number]
    if len(filled) > 2 and all(line.empty or below.empty for line, below in pairwise(lines)):
        lines = filled  # double spacing
    values = np.full((len(lines), width), np.nan)
    for row, line in enumerate(lines):
        if not line.empty:
            numbers = line.numbers(path)
            if len(numbers) != width:
                raise InputError(f"{path}: line {line.number} has {len(numbers)} cells, but line {first} has {width}.")
            values[row] = numbers
    used = [column for column in range(width) if any(line.cells[column] for line in filled)]
    span = slice(used[0], used[-1] + 1)
    return Table(header[span] if len(header) == width else header, values[:, span])


def read_columns(path: Path, wanted: Callable[[str], bool]) -> Table:
    """Read the columns whose headings are `wanted`; the others may hold anything.

    The header is the first line with three such headings. A line of units below it is added to them, in brackets.
    """
    lines = (line for line in _lines(path) if not line.empty)
    header = next((line.cells for line in lines if _is_text(line) and sum(map(wanted, line.cells)) >= 3), None)
    if header is None:
        raise InputError(f"{path} has no header line with the columns that are needed. See docs/logs.md.")
    keep = [wanted(heading) for heading in header]
    columns = np.flatnonzero(keep)
    headings, units = header, None
    rows: list[np.ndarray] = []
    for line in lines:
        if line.comment or line.cells in (header, units) or (line.unfinished and len(line.cells) < len(header)):
            continue
        if len(line.cells) <= columns[-1] or any(line.cells[len(header) :]):
            raise InputError(
                f"{path}: line {line.number} has {len(line.cells)} cells, but the header has {len(header)}."
            )
        picked = line._replace(cells=[cell if kept else "nan" for cell, kept in zip(line.cells, keep, strict=False)])
        if not rows and not units and None in picked.values() and not _count_numbers(picked):
            units = line.cells
            headings = _with_units(header, units)
        else:
            rows.append(picked.numbers(path)[columns])
    if not rows:
        raise InputError(f"{path} holds no rows of numbers.")
    return Table([headings[column] for column in columns], np.array(rows))


def _with_units(header: list[str], units: list[str]) -> list[str]:
    return [f"{heading} [{unit.strip('[]()')}]" for heading, unit in zip(header, units, strict=False)]


def _lines(path: Path) -> Iterator[_Line]:
    """Every line that has a cell or a separator in it."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as CSV UTF-8.") from None
    lines = text.split("\n")
    separator = _separator([line for line in lines if line.strip(' \t,;|"') and not line.startswith("#")])
    for number, line in enumerate(lines, 1):
        body, comment = re.subn(r'^([" ]*)# ', r"\1", line)
        try:
            cells = next(csv.reader([body], delimiter=separator, skipinitialspace=True)) if separator else body.split()
        except csv.Error as error:
            raise InputError(f"{path}, line {number}: {error}.") from None
        cells = [cell.strip() for cell in cells]
        if len(cells) > 1 or any(cells):
            yield _Line(number, cells, bool(comment), separator != ",", unfinished=number == len(lines))


def _separator(lines: list[str]) -> str | None:
    """The separator of most of the lower rows, which are below any title; None for spaces."""
    sample = [re.sub(r'"[^"]*"', "0", line).strip(" ") for line in lines[len(lines) // 2 :][:20]]
    if sample and all(re.fullmatch(r"-?\d+(,\d+)?( +-?\d+(,\d+)?)+", line) for line in sample):
        return None
    return next((mark for mark in ";\t|," if sum(mark in line for line in sample) > len(sample) / 2), None)


def _is_text(line: _Line) -> bool:
    """Whether a line is a title or a header, rather than numbers with a slip among them."""
    return None in line.values() and _count_numbers(line) <= len(line.cells) / 2


def _count_numbers(line: _Line) -> int:
    return sum(value is not None and not np.isnan(value) for value in line.values())


def _number(cell: str, decimal_comma: bool) -> float | None:
    text = cell.lower().replace("\N{MINUS SIGN}", "-")
    if decimal_comma or not re.fullmatch(r"-?[1-9]\d{0,2},\d{3}", text):  # quoted, "1,250" could be either
        text = text.replace(",", ".")
    try:
        return np.nan if text in MISSING else float(TRUTH.get(text, text))
    except ValueError:
        return None
