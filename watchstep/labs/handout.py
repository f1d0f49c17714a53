"""The students' copy of a lab, and the settings that grade it."""

from __future__ import annotations

import re
from pathlib import Path

import nbformat

SOLUTION = re.compile(r"^( *)### BEGIN SOLUTION\n.*?### END SOLUTION$", re.MULTILINE | re.DOTALL)
HIDDEN = re.compile(r"\n* *### BEGIN HIDDEN TESTS\n.*?### END HIDDEN TESTS", re.DOTALL)
STUBS = {"code": r"\1# YOUR CODE HERE\n\1raise NotImplementedError()", "markdown": "YOUR ANSWER HERE"}
NBGRADER_CONFIG = b"""c = get_config()
c.Execute.timeout = 900  # seconds for a cell: an experiment with many trials takes minutes
c.OverwriteCells.add_missing_cells = True  # a check that was deleted is put back, and counts
"""


def student_copy(source: Path) -> bytes:
    """The notebook without its solutions, hidden tests and outputs. Its graded cells cannot be deleted."""
    notebook = nbformat.read(source, 4)
    notebook.metadata.pop("widgets", None)
    for cell in notebook.cells:
        cell.source = SOLUTION.sub(STUBS.get(cell.cell_type, ""), HIDDEN.sub("", cell.source))
        cell.metadata.pop("execution", None)
        if "nbgrader" in cell.metadata:
            cell.metadata.update(deletable=False, editable=not cell.metadata.nbgrader.get("locked"))
        if cell.cell_type == "code":
            cell.outputs, cell.execution_count = [], None
    return (nbformat.writes(notebook) + "\n").encode()
