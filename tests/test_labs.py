import re

import nbformat
import pytest

from watchstep.cli import main
from watchstep.labs import NotYet, student_copy
from watchstep.notebook import execute, lab_sources

LABS = {source.name[3]: source for source in lab_sources()}
SLIPS = [  # lab, exercise, a piece of the solution, what a student might write there, and a piece of the hint for it
    ("1", "runs", "np.diff(np.r_[starts, len(signal)])", "np.r_[starts[1:], len(signal)]", "not where it ends"),
    ("1", "steady", "((False, 4), (True, 3))", "((True, 3), (False, 4))", "order matters"),
    ("1", "steady", "length < shortest", "length <= shortest", "not shorter than four"),
    ("1", "steady", "signal.copy()", "signal", "on a copy"),
    ("1", "next_touchdown", 'side="right"', 'side="left"', "already the one after"),
    ("1", "next_touchdown", "landings, -1)", "landings, landings[-1])", "mask with -1"),
    ("1", "next_touchdown", "steady(signal)", "signal", "use `steady`"),
    ("1", "to_heading_frame", "np.sin(yaw)", "np.sin(-yaw)", "other way"),
    ("2", "raibert", "velocity - command", "command - velocity", "Check the sign"),
    ("2", "raibert", "stance / 2", "stance", "Only half"),
    ("2", "raibert", "wait[:, None]", "wait", "its own wait"),
    ("2", "huber", "abs(error) <=", "error <=", "negative error"),
    ("2", "huber", " - delta / 2", "", "must meet"),
    ("2", "best_constant", "loss(values", "np.square(values", "that you are given"),
    ("2", "hold_out_episodes", ", replace=False", "", "without replacement"),
    ("2", "hold_out_episodes", "return np.isin", "return rng.random(len(episode)) < share; np.isin", "both sides"),
    ("3", "to_world", "np.sin(yaw)", "np.sin(-yaw)", "turned by -yaw"),
    ("3", "cell_of", "np.rint", "np.floor", "take the nearest"),
    ("3", "patch", ".clip(0, cells - 1)", ".clip(max=cells - 1)", "far side"),
    ("3", "patch", "np.ix_(rows, columns)", "rows, columns", "diagonal"),
    ("3", "encode", "clipped[ground]", "cells[ground]", "after clipping"),
    ("3", "encode", " if ground.any() else 0.0", "", "mean of nothing"),
    ("4", "blindfold", "nanmedian", "median", "spoils"),
    ("4", "blindfold", "nanmedian", "nanmean", "drags a mean"),
    ("4", "shift", "- cells", "+ cells", "nearer than they are"),
    ("4", "shift", "return np.where", "return np.roll(heights, cells, 0); np.where", "far edge"),
    ("4", "wilson", "z**2 / trials", "0", "claims certainty"),
    ("4", "view", "[:, None, :2]", "[:, :2]", "another robot's"),
    ("5", "lookup_error", "turn @", "turn.T @", "anticlockwise"),
    ("5", "delay", "> self.steps", ">= self.steps", "one step, not two"),
    ("5", "reorder", "names.index(name) for name in wanted", "wanted.index(name) for name in names", "inverse"),
    ("5", "must_stop", "tilt <= 0.8", "not tilt > 0.8", "whether all is well"),
    ("5", "must_stop", ".all()", ".any()", "One bad target"),
]


def hints(notebook):
    """Run the set-up, the exercises and their checks, and return what each failing check says."""
    namespace, said = {}, {}
    for cell in notebook.cells:
        if cell.cell_type == "code" and ("nbgrader" in cell.metadata or cell.metadata.get("tags") == ["setup"]):
            try:
                exec(cell.source, namespace)
            except NotYet as failure:
                said[cell.metadata.nbgrader.grade_id.removesuffix("_check")] = str(failure)
    return said


@pytest.mark.parametrize("lab", LABS)
def test_a_solution_runs_and_passes_its_checks(handout, lab):
    done = nbformat.read(
        execute(handout / "solutions" / LABS[lab].name, handout, {"trials": 1} if lab in "45" else {}), 4
    )
    outputs = [output for cell in done.cells for output in cell.get("outputs", [])]
    assert sum(output.get("text", "").count("Correct.") for output in outputs) >= 8
    assert any("image/png" in output.get("data", {}) for output in outputs) and LABS[lab].stat().st_size < 2e6


@pytest.mark.parametrize("lab", LABS)
def test_a_students_copy_holds_no_answer_and_every_check_gives_a_hint(lab):
    source, text = nbformat.read(LABS[lab], 4), student_copy(LABS[lab]).decode()
    student = nbformat.reads(text, 4)
    nbformat.validate(student)
    visible = "\n".join(cell.source for cell in student.cells)
    secrets = [block for cell in source.cells for block in re.findall(r"### BEGIN.*?\n(.*?)### END", cell.source, re.S)]
    assert len(secrets) == 11 and "### BEGIN" not in text and '"output_type"' not in text
    assert not [line for block in secrets for line in block.splitlines() if len(line) > 30 and line in visible]
    said = hints(student)
    assert len(said) == 4 and all("raise NotImplementedError" in hint and "Hint: " in hint for hint in said.values())
    assert sum(cell.metadata.get("nbgrader", {}).get("points", 0) for cell in student.cells) in (15, 16)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(("lab", "exercise", "right", "wrong", "hint"), SLIPS)
def test_a_plausible_wrong_answer_is_caught_with_its_own_hint(lab, exercise, right, wrong, hint):
    notebook = nbformat.read(LABS[lab], 4)
    (cell,) = (cell for cell in notebook.cells if cell.metadata.get("nbgrader", {}).get("grade_id") == exercise)
    assert right in cell.source
    cell.source = cell.source.replace(right, wrong)
    assert hint in hints(notebook)[exercise]


def test_solutions_are_handed_out_only_when_asked_for(tmp_path):
    assert main(["notebooks", str(tmp_path)]) == 0
    assert not any("BEGIN SOLUTION" in path.read_text(encoding="utf-8") for path in tmp_path.rglob("*.ipynb"))
    assert main(["notebooks", str(tmp_path), "--solutions"]) == 0
    assert [path.read_bytes() for path in sorted(tmp_path.glob("solutions/*"))] == [
        x.read_bytes() for x in LABS.values()
    ]
