import functools
import linecache
import os
import re
import subprocess
import sys
import textwrap

import matplotlib.pyplot as plt
import nbformat
import numpy as np
import pandas as pd
import pytest
from lab_answers import PLAIN, RIGHT, WRONG

import watchstep
from watchstep.cli import main
from watchstep.labs import NotYet, check, repeat, student_copy
from watchstep.labs.handout import SOLUTION
from watchstep.notebook import execute, lab_sources

LABS = {source.name[3]: source for source in lab_sources()}


def grade_id(cell):
    return cell.metadata.get("nbgrader", {}).get("grade_id", "")


def code(lab, student=False):
    notebook = nbformat.reads((student_copy(LABS[lab]) if student else LABS[lab].read_bytes()).decode(), 4)
    return [cell for cell in notebook.cells if cell.cell_type == "code"]


LAB_OF = {grade_id(cell): lab for lab in LABS for cell in code(lab)}


def run(cells, namespace=None):
    """Run cells as a kernel would, and return its variables and what each failing cell says."""
    namespace, said = namespace or {"__name__": "__main__"}, {}
    for index, cell in enumerate(cells):
        name = f"<cell {id(cell)}>"
        linecache.cache[name] = (0, None, cell.source.splitlines(), name)
        try:
            exec(compile(cell.source, name, "exec"), namespace)
        except NotYet as failure:
            said[grade_id(cell).removesuffix("_check") or index] = str(failure)
    plt.close("all")
    return namespace, said


def exercises(cells):
    return [cell for cell in cells if grade_id(cell) or cell.metadata.get("tags") == ["setup"]]


def answered(lab, variant):
    cells = code(lab)
    for cell in cells:
        if grade_id(cell) in RIGHT:
            body = RIGHT[grade_id(cell)][variant]
            cell.source = SOLUTION.sub(lambda stub, body=body: textwrap.indent(body, stub[1]), cell.source)
        cell.source = re.sub(r"^trials = \d+", "trials = 1", cell.source).replace("epochs=80", "epochs=1")
    return cells


@pytest.mark.parametrize("variant", [0, 1])
@pytest.mark.parametrize("lab", LABS)
def test_a_right_answer_in_other_words_is_correct(lab, variant, capsys):
    assert run(exercises(answered(lab, variant)))[1] == {}
    assert capsys.readouterr().out == "Correct.\n" * 4


@pytest.mark.slow
@pytest.mark.parametrize("variant", [0, 1])
@pytest.mark.parametrize("lab", LABS)
def test_a_right_answer_in_other_words_gets_through_the_experiment(lab, variant, capsys, monkeypatch):
    monkeypatch.setattr("watchstep.registry.METHODS.data", dict(watchstep.registry.METHODS))
    assert run(answered(lab, variant))[1] == {}
    if lab == "4":
        assert ("write it with torch" if variant == 0 else "Run(ahead") in capsys.readouterr().out


@pytest.mark.parametrize(("exercise", "right", "wrong", "message"), WRONG)
def test_a_wrong_answer_gets_a_hint_only_if_it_is_that_slip(exercise, right, wrong, message, capsys):
    setup, *cells = exercises(code(LAB_OF[exercise]))
    index = [grade_id(cell) for cell in cells].index(exercise)
    assert right in cells[index].source
    cells[index].source = cells[index].source.replace(right, wrong)
    said = run([setup, *cells[:index:2], *cells[index : index + 2]])[1][exercise]
    assert message in said and (message != PLAIN or "Hint" not in said)
    assert len(said.splitlines()) < 30 and not capsys.readouterr().out


def test_every_exercise_has_three_wrong_answers_above():
    assert len(RIGHT) == 20 and all(sum(case[0] == name for case in WRONG) >= 3 for name in RIGHT)


def test_a_wrong_earlier_exercise_is_named_and_not_the_one_that_uses_it():
    cells = exercises(code("3"))
    cells[3].source = cells[3].source.replace(".astype(int)", "")
    assert run(cells)[1]["patch"].startswith("This cell needs `cell_of`. The values are right, but")


@pytest.mark.parametrize("lab", LABS)
def test_after_a_restart_every_cell_works_or_says_which_to_run(lab):
    setup, *cells = code(lab)
    for cell in cells:
        alone = list(run([cell])[1].values())
        if "globals()" in cell.source:
            assert "first code cell" in alone[0] and "Run All Above" in alone[0]
    assert "the cell of exercise 2 has not run" in str(run([setup, exercises(cells)[3]])[1])


@pytest.mark.parametrize("lab", LABS)
def test_a_students_copy_holds_no_answer_and_every_check_gives_a_hint(lab):
    source, text = nbformat.read(LABS[lab], 4), student_copy(LABS[lab]).decode()
    student = nbformat.reads(text, 4)
    nbformat.validate(student)
    visible = "\n".join(cell.source for cell in student.cells)
    secrets = [block for cell in source.cells for block in re.findall(r"### BEGIN.*?\n(.*?)### END", cell.source, re.S)]
    assert len(secrets) == 7 and "### BEGIN" not in text and '"output_type"' not in text
    assert not [line for block in secrets for line in block.splitlines() if len(line) > 30 and line in visible]
    said = run(exercises(code(lab, student=True)))[1]
    assert len(said) == 4 and all("raise NotImplementedError" in hint and "Hint: " in hint for hint in said.values())
    for cell in filter(grade_id, student.cells):
        assert (cell.metadata.deletable, cell.metadata.editable) == (False, not grade_id(cell).endswith("_check"))
    assert LABS[lab].stat().st_size < 2e6


def test_a_teachers_own_check_is_brief_and_hints_at_the_slip(capsys):
    check(lambda: [1, 2], (1, 2), "Count.")
    assert capsys.readouterr().out == "Correct.\n"
    with pytest.raises(NotYet, match="Hint: From one"):
        check(lambda: [0, 1], (1, 2), "Count.", ((0, 1), "From one."))
    with pytest.raises(NotYet, match="Hint: Count") as failure:
        check(lambda: list(np.zeros((500, 49))), np.ones((500, 49)), "Count.")
    assert len(str(failure.value).splitlines()) < 15


def test_an_interrupt_keeps_the_trials_so_far(capsys):
    def trial(seed):
        if seed == 2:
            raise KeyboardInterrupt
        return seed

    assert repeat(trial, 30) == [0, 1] and "2 of 30 trials" in capsys.readouterr().out


def test_solutions_are_handed_out_only_when_asked_for(tmp_path):
    assert main(["notebooks", str(tmp_path)]) == 0
    assert not any("BEGIN SOLUTION" in path.read_text(encoding="utf-8") for path in tmp_path.rglob("*.ipynb"))
    assert main(["notebooks", str(tmp_path), "--solutions"]) == 0
    assert [path.read_bytes() for path in sorted(tmp_path.glob("solutions/*"))] == [
        x.read_bytes() for x in LABS.values()
    ]


@pytest.mark.slow
def test_a_lab_runs_from_the_installed_wheel(handout):
    assert execute(handout / "solutions" / LABS["3"].name, handout, {}).read_text("utf-8").count("Correct.") == 5


@pytest.mark.slow
def test_nbgrader_marks_a_right_a_half_right_and_an_untouched_submission(tmp_path, monkeypatch):
    """By the steps of docs/teaching.md. The half-right student has also deleted a check that they pass."""
    assert main(["notebooks", str(tmp_path), "--solutions"]) == 0
    monkeypatch.setenv("PATH", os.path.dirname(sys.executable), prepend=os.pathsep)  # nbgrader calls alembic
    name = LABS["3"].name
    (tmp_path / "source/lab3").mkdir(parents=True)
    (tmp_path / "solutions" / name).rename(tmp_path / "source/lab3" / name)
    nbgrader = [sys.executable, "-m", "nbgrader"]
    subprocess.run([*nbgrader, "generate_assignment", "lab3"], cwd=tmp_path, check=True)
    for student, solved in {"right": list(RIGHT), "half": ["to_world", "encode"], "untouched": []}.items():
        notebook = nbformat.read(tmp_path / "labs" / name, 4)
        for cell in (cell for cell in notebook.cells if grade_id(cell) in solved):
            cell.source = cell.source.replace(
                "    raise NotImplementedError()", textwrap.indent(RIGHT[grade_id(cell)][0], "    ")
            )
        notebook.cells = [cell for cell in notebook.cells if (student, grade_id(cell)) != ("half", "encode_check")]
        (folder := tmp_path / "submitted" / student / "lab3").mkdir(parents=True)
        nbformat.write(notebook, folder / name)
    subprocess.run([*nbgrader, "autograde", "lab3"], cwd=tmp_path, check=True)
    subprocess.run([*nbgrader, "export"], cwd=tmp_path, check=True)
    assert pd.read_csv(tmp_path / "grades.csv").set_index("student_id").score.to_dict() == {
        "right": 10,
        "half": 5,
        "untouched": 0,
    }


@functools.cache
def solved(lab):
    namespace, said = run(code(lab))
    assert not said
    return namespace


@pytest.mark.slow
class TestTheModelAnswers:
    def test_lab_1(self):
        lab = solved("1")
        ahead, when = lab["labels"][:, 0], lab["when"]
        change, switches = np.diff(ahead), np.diff(when) != 0
        assert np.nanmedian(change[~switches]) < 0 and np.nanmedian(change[switches]) > 0.2  # slides, and jumps
        foot, frames = lab["foot"], np.flatnonzero(when >= 0)
        stand_ins = [lab["to_heading_frame"](foot[frames + n], lab["base"][frames], lab["yaw"][frames]) for n in (0, 5)]
        assert all(np.mean(each[:, 0]) < np.mean(ahead[frames]) - 0.05 for each in stand_ins)

    def test_lab_2(self):
        lab = solved("2")
        rule, squared, huber, flattered = (each.mean() for each in lab["errors"].values())
        guesses = [
            lab["raibert"](lab["velocity"], lab["command"], lab["wait"], stance, k)
            for stance in np.arange(-0.2, 0.8, 0.04)
            for k in np.arange(-0.4, 0.2, 0.02)
        ]
        tuned = min(100 * np.linalg.norm(guess - lab["truth"], axis=1)[lab["by_episode"]].mean() for guess in guesses)
        assert flattered < huber < tuned < rule and abs(squared - huber) < 1.5 < rule - huber
        steps = np.array([0.28, 0.29, 0.3, 0.31, -0.38])
        assert lab["best_constant"](steps, np.square) == pytest.approx(0.16, abs=1e-3)
        assert lab["best_constant"](steps, lambda e: lab["huber"](e, 0.01)) == pytest.approx(0.29, abs=1e-3)

    def test_lab_3(self):
        lab, points = solved("3"), np.random.default_rng(0).uniform(-0.5, 0.5, (4000, 2))
        off = lab["cell_of"](points) - np.floor((points - lab["ORIGIN"]) / 0.05)
        assert set(off.flat) == {0, 1} and 5 * off.mean() == pytest.approx(2.5, abs=0.1)
        assert lab["encode"](np.array([[0, np.nan]]))[1].tolist() == [[0, -1]]

    def test_lab_4(self):
        lab = solved("4")
        wilson, made_it = lab["wilson"], lab["made_it"].sum().to_dict()
        assert wilson(6, 6)[0] > wilson(1, 6)[1] and wilson(6, 6)[0] < wilson(2, 6)[1]
        assert wilson(45, 50)[0] < wilson(35, 50)[1] and wilson(63, 70)[0] > wilson(49, 70)[1]
        assert made_it["spaced_stones", "blindfolded"] <= 1 and made_it["spaced_stones", "as trained"] >= 5
        assert lab["scores"]["your view"]["ood"] < lab["scores"]["foothold model"]["ood"]

    def test_lab_5(self):
        lab = solved("5")
        assert min(lab["by_drift"][:2]) >= 80 and lab["by_drift"][-1] < lab["by_drift"][0] and lab["by_delay"][-1] < 50
        upright = lab["upright_s"]
        assert upright["arms exchanged"] == upright["right"] > 4.9 > upright["legs exchanged"]
        pose = lab["Faulty"]().meta["default_joint_pos"]
        assert lab["reorder"](pose, lab["JOINT_NAMES"], lab["mix_ups"]["legs exchanged"]).tolist() == pose
