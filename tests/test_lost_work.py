"""No output replaces what a user made or edited in silence, and no side file blocks or damages a run."""

import shutil
import signal
import subprocess
import sys
import time

import nbformat
import numpy as np
import pandas as pd
import pytest
from helpers import TINY, assert_same_run

import watchstep
from watchstep import InputError, notebook
from watchstep.cli import main
from watchstep.evaluation.study import Study
from watchstep.files import bundled, write_output
from watchstep.learning import runs

ITERATION = TINY.steps_per_iteration


def train(folder, config=None, **options):
    return watchstep.train(folder, config, progress=False, **options)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


@pytest.fixture(scope="module")
def two_iterations(tmp_path_factory):
    return train(tmp_path_factory.mktemp("short") / "run", TINY, steps=2 * ITERATION)


@pytest.fixture
def short(two_iterations, tmp_path):
    return shutil.copytree(two_iterations.folder, tmp_path / "run")


def test_an_output_replaces_our_own_file_and_keeps_a_users(tmp_path, caplog):
    path = tmp_path / "table.csv"
    write_output(path, b"first")
    write_output(path, b"second")
    assert not caplog.text
    for edit in (b"mine", b"mine again"):
        path.write_bytes(edit)
        write_output(path, b"third")
    kept = {file.name: file.read_bytes() for file in tmp_path.glob("*.csv")}
    assert kept == {"table.csv": b"third", "table.kept-1.csv": b"mine", "table.kept-2.csv": b"mine again"}
    assert "kept as table.kept-2.csv" in caplog.text


def reversed_rows(text):
    header, *rows = text.splitlines(keepends=True)
    return "".join([header, *reversed(rows)])


SAVED_AS = {
    "bom": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "sorted": lambda text: reversed_rows(text).encode(),
    "semicolons": lambda text: text.replace(",", ";").replace(".", ",").encode(),
    "title": lambda text: ("My run\n\n" + text.replace(",", "\t").upper() + "\t\t\nmean\t3\n").encode(),
    "utf-16": lambda text: text.encode("utf-16"),
    "a row removed": lambda text: "".join(text.splitlines(keepends=True)[::2]).encode(),
    "notes": lambda text: b"my notes",
}


@pytest.mark.parametrize("form", [*SAVED_AS, "removed"])
def test_a_run_resumes_whatever_became_of_its_metrics(short, tiny_run, form):
    path = short / "metrics.csv"
    text = path.read_text()
    path.unlink()
    if form in SAVED_AS:
        path.write_bytes(SAVED_AS[form](text))
    if form in ("bom", "sorted", "semicolons", "title"):  # these need no second copy of the rows
        next(short.glob("events*")).unlink()
    train(short, resume=True, steps=3 * ITERATION)
    written, expected = (table.drop(columns="wall_s") for table in (pd.read_csv(path), tiny_run.metrics[:3]))
    pd.testing.assert_frame_equal(written, expected, check_dtype=False, rtol=1e-5)
    kept = [file.read_bytes() for file in short.glob("*.kept-*")]
    assert kept == ([SAVED_AS[form](text)] if form in SAVED_AS else [])


def test_a_run_resumes_with_no_record_of_its_metrics_at_all(short):
    for path in (short / "metrics.csv", *short.glob("events*")):
        path.unlink()
    assert train(short, resume=True, steps=3 * ITERATION).metrics.iteration.tolist() == [3]


@pytest.mark.parametrize("edit", [b"\xff\x00 not yaml", b"ppo:\n  gamma: 0.5\n", b"# my notes\nsteps: 9\n"])
def test_an_edited_config_is_kept_and_changes_no_fixed_setting(short, edit):
    (short / "config.yaml").write_bytes(edit)
    assert train(short, resume=True, steps=3 * ITERATION).config == TINY.override({"steps": 3 * ITERATION})
    assert (short / "config.kept-1.yaml").read_bytes() == edit


def test_resuming_with_a_file_that_names_only_the_steps(short, tiny_run, tmp_path, capsys):
    command = ["train", "--out", str(short), "--resume", "--config", str(tmp_path / "f.yaml")]
    (tmp_path / "f.yaml").write_text("preset: paper")
    assert main(command) == 2 and "cannot resume" in capsys.readouterr().err
    (tmp_path / "f.yaml").write_text(f"steps: {TINY.steps}")
    assert main(command) == 0 and "starting a new" not in capsys.readouterr().out
    assert_same_run(short, tiny_run.folder)


def test_resuming_a_mistyped_folder_says_that_it_starts_anew(tmp_path, capsys):
    watchstep.train(tmp_path / "rnu", TINY, resume=True, steps=1)
    assert "rnu: starting a new one" in capsys.readouterr().out


def test_the_word_pretrained_never_means_two_runs(short, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(["train", "--out", "pretrained", "--resume"]) == 2 and "packaged run" in capsys.readouterr().err
    assert not (tmp_path / "pretrained").exists()
    short.rename("pretrained")
    assert main(["export", "pretrained", "--out", "export"]) == 2 and "./pretrained" in capsys.readouterr().err
    assert watchstep.load("./pretrained").iteration == 2


def test_a_changed_terrain_file_is_refused_and_a_missing_one_is_not(tmp_path):
    np.save(file := tmp_path / "yard.npy", np.eye(9) / 50)
    terrain = {"kinds": "file", "file": str(file), "cell_size": 1, "height_scale": 1}
    train(tmp_path / "run", TINY, steps=1, terrain=terrain)
    assert train(tmp_path / "run", resume=True).iteration == 1
    np.save(file, np.eye(9) / 25)
    with pytest.raises(InputError, match=r"yard\.npy has changed"):
        train(tmp_path / "run", resume=True, steps=2 * ITERATION)
    file.unlink()
    resumed = train(tmp_path / "run", resume=True, steps=2 * ITERATION)
    assert runs.read_checkpoint(resumed.checkpoint)["height_map"].max() == pytest.approx(0.02)


def test_stray_checkpoints_are_neither_taken_for_the_run_nor_deleted(short):
    old = (short / "model_0.pt").read_bytes()
    for number in (1, 4, 9997, 9998, 9999):
        (short / f"model_{number}.pt").write_bytes(old)
    assert watchstep.load(short).iteration == 2
    assert train(short, resume=True, steps=6 * ITERATION, checkpoint_every_s=0).iteration == 6
    copies = {name for name, content in contents(short).items() if content == old}
    assert copies == {"model_1.pt", "model_4.kept-1.pt", "model_9997.pt", "model_9998.pt", "model_9999.pt"}


def test_a_checkpoint_of_another_run_is_named(short, pretrained):
    shutil.copy(pretrained.checkpoint, short)
    with pytest.raises(InputError, match="belong to different runs"):
        watchstep.load(short)


@pytest.mark.parametrize("name", ["yard.csv", "model_2.pt", "metrics.csv", "config.yaml"])
def test_evaluate_writes_over_nothing_but_episodes(short, name, capsys):
    (short / "yard.csv").write_text("0,0\n0,0\n")
    before = contents(short)
    assert main(["evaluate", str(short), "--out", str(short / name)]) == 2
    assert "not a table of episodes" in capsys.readouterr().err and contents(short) == before


def test_evaluate_runs_again_and_keeps_edited_episodes(short, tmp_path):
    out = tmp_path / "episodes.csv"
    command = ["evaluate", str(short), "--episodes", "1", "--threads", "1", "--out", str(out)]
    assert main(command) == 0
    ours = out.read_text()
    out.write_text(reversed_rows(ours))
    assert main(command) == 0
    assert (out.read_text(), (tmp_path / "episodes.kept-1.csv").read_text()) == (ours, reversed_rows(ours))


@pytest.mark.parametrize("name", ["config.yaml", "metrics.csv", "model_2.pt"])
def test_publishing_twice_works_and_replaces_nothing_else(two_iterations, tmp_path, name):
    two_iterations.publish(two_iterations.publish(tmp_path))
    (tmp_path / name).write_text("mine")
    before = contents(tmp_path)
    with pytest.raises(InputError, match="already holds"):
        two_iterations.publish(tmp_path)
    assert contents(tmp_path) == before


def test_saving_a_study_twice_works_and_replaces_no_other_runs_tables(short, tmp_path):
    study = Study.load(short)
    study.save(tmp_path / "ours")
    study.save(tmp_path / "ours")
    assert len(list(tmp_path.glob("ours/*.csv"))) == 5
    copied = shutil.copytree(bundled("data") / "study", tmp_path / "copied")
    with pytest.raises(InputError, match=r"scores\.csv exists"):
        study.save(copied)
    assert contents(copied) == contents(bundled("data") / "study")


def test_sweeping_into_copied_tables_adds_to_them(short, tmp_path):
    folder = shutil.copytree(bundled("data") / "study", tmp_path / "sweep")
    short.rename(folder / "fpm_seed0")  # a name that the tables have too
    for _ in range(2):
        ours = watchstep.sweep(folder, ["fpm"], [0], TINY, steps=2 * ITERATION, suite_names=[], progress=False)
        assert ours.env_steps.tolist() == [2 * ITERATION]
        assert [len(pd.read_csv(folder / f"{name}.csv")) for name in ("scores", "curves")] == [26, 2502]
    table = Study.load(folder).table(["locomotion.train"]).query("method == 'fpm'")
    assert table[["steps", "seeds"]].values.tolist() == [[2 * ITERATION, 0], [12_001_280, 5]]
    assert table["mean"].iloc[1] == pytest.approx(79.5, abs=0.05)


def test_one_runs_side_files_cost_no_other_run_its_rows(short, tmp_path):
    folder = tmp_path / "sweep"
    sound, spoilt = (shutil.copytree(short, folder / name) for name in ("sound", "spoilt"))
    (spoilt / "evaluation").mkdir()
    evaluation = spoilt / f"evaluation/locomotion_{2 * ITERATION}steps_1episodes_seed0.csv"
    for path in (spoilt / "metrics.csv", *spoilt.glob("events*"), evaluation, folder / "scores.csv"):
        path.write_bytes("my notes".encode("utf-16"))
    for run in (folder, sound, spoilt):
        (run / "error.txt").write_bytes("my notes".encode("utf-16"))
    study = Study.load(folder)
    assert study.scores[["run", "status"]].values.tolist() == [["sound", "done"], ["spoilt", "done"]]
    assert study.curves.run.tolist() == ["sound"] * 2


def test_the_demo_refuses_a_folder_of_edited_handouts(tmp_path, capsys):
    main(["notebooks", str(tmp_path)])
    path = tmp_path / "04_prediction_error.ipynb"
    path.write_bytes(path.read_bytes().replace(b"error", b"my error", 1))
    before = contents(tmp_path)
    assert main(["demo", "--out", str(tmp_path)]) == 2 and path.name in capsys.readouterr().err
    assert contents(tmp_path) == before


def one_cell_notebook(path, source):
    kernel = {"name": "python3", "display_name": "Python", "language": "python"}
    cells = [nbformat.v4.new_code_cell(source, metadata={"tags": ["parameters"]})]
    nbformat.write(nbformat.v4.new_notebook(cells=cells, metadata={"kernelspec": kernel}), path)
    return path


def test_the_demo_runs_again_over_its_own_output_and_keeps_what_was_edited(tmp_path, monkeypatch):
    draw = "import os, pathlib\nfrom watchstep.files import write_output\n"  # as `viz.save` does
    draw += "write_output(pathlib.Path('figures/01_a.png'), str(os.getpid()).encode())"
    source = one_cell_notebook(tmp_path / "01_draw.ipynb", draw)
    monkeypatch.setattr(notebook, "sources", lambda: [source])
    folder = tmp_path / "demo"
    notebook.demo(folder)
    notebook.demo(folder)
    assert not list(folder.rglob("*.kept-*"))
    edited = (folder / source.name).read_text().replace("import os", "import mine, os")
    for name, text in ((source.name, edited), ("figures/01_a.png", "retouched"), ("figures/01_mine.png", "mine")):
        (folder / name).write_text(text)
    notebook.demo(folder)
    assert {path.read_text() for path in folder.rglob("*.kept-*")} == {edited, "retouched"}
    assert (folder / "figures/01_mine.png").read_text() == "mine"


@pytest.mark.skipif(sys.platform == "win32", reason="there is no SIGINT to send")
def test_ctrl_c_in_the_demo_lets_the_cell_save_and_prints_no_traceback(tmp_path):
    cell = """
import pathlib, time
from watchstep.process import deferred_interrupt
with deferred_interrupt() as interrupt:
    pathlib.Path("started").touch()
    interrupt.wait(60)
    time.sleep(1)
    pathlib.Path("saved").write_text(str(interrupt.is_set()))
"""
    source = one_cell_notebook(tmp_path / "01_wait.ipynb", cell)
    program = f"""
import pathlib, sys, watchstep.cli, watchstep.notebook
watchstep.notebook.sources = lambda: [pathlib.Path({str(source)!r})]
sys.exit(watchstep.cli.main(["demo", "--out", {str(tmp_path / "demo")!r}]))
"""
    with subprocess.Popen([sys.executable, "-c", program], stderr=subprocess.PIPE, text=True) as child:
        while child.poll() is None and not (tmp_path / "demo/started").exists():
            time.sleep(0.05)
        child.send_signal(signal.SIGINT)
        printed = child.communicate()[1]
    assert child.returncode == 130 and "interrupted" in printed and "Traceback" not in printed
    assert (tmp_path / "demo/saved").read_text() == "True"
