"""What the labs need: self-checks that give hints, and students' copies made from the teacher's source."""

from __future__ import annotations

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import nbformat
import numpy as np

SOLUTION = re.compile(r"^( *)### BEGIN SOLUTION\n.*?### END SOLUTION$", re.MULTILINE | re.DOTALL)
HIDDEN = re.compile(r"\n* *### BEGIN HIDDEN TESTS\n.*?### END HIDDEN TESTS", re.DOTALL)
STUBS = {"code": r"\1# YOUR CODE HERE\n\1raise NotImplementedError()", "markdown": "YOUR ANSWER HERE"}


class NotYet(AssertionError):
    """A self-check failed. Jupyter shows the hint in place of a traceback."""

    def _render_traceback_(self) -> list[str]:
        return [f"Not yet. {self}"]


def check(
    attempt: Callable[[], Any], expected: Any, hint: str, *mistakes: tuple[Any, str], within: float = 1e-6
) -> None:
    """Compare what `attempt()` returns with `expected`.

    Each of the `mistakes` is a result that a common slip gives, and the hint for that slip.
    """
    try:
        result = attempt()
    except NotImplementedError:
        raise NotYet(f"Replace `raise NotImplementedError()` with your code. Hint: {hint}") from None
    except Exception as error:
        raise NotYet(f"Your code raised {type(error).__name__}: {error}\nHint: {hint}") from error
    if not _same(result, expected, within):
        fitting = next((text for wrong, text in mistakes if _same(result, wrong, within)), hint)
        raise NotYet(f"Expected\n{np.asarray(expected)}\nbut got\n{result}\nHint: {fitting}")
    print("Correct.")


def _same(result: Any, expected: Any, within: float) -> bool:
    try:
        got, wanted = np.asarray(result, dtype=float), np.asarray(expected, dtype=float)
    except (TypeError, ValueError):
        return False
    return result is not None and got.shape == wanted.shape and np.allclose(got, wanted, 0, within, equal_nan=True)


def student_copy(source: Path) -> bytes:
    """The notebook without its solutions, hidden tests and outputs, by nbgrader's markers."""
    notebook = nbformat.read(source, 4)
    notebook.metadata.pop("widgets", None)
    for cell in notebook.cells:
        cell.source = SOLUTION.sub(STUBS.get(cell.cell_type, ""), HIDDEN.sub("", cell.source))
        cell.metadata.pop("execution", None)
        if cell.cell_type == "code":
            cell.outputs, cell.execution_count = [], None
    return (nbformat.writes(notebook) + "\n").encode()
