import os
import shutil
import subprocess
import sys
import time

import numpy as np
import pandas as pd
import pytest
from helpers import TINY, assert_same_run

import watchstep
from watchstep import InputError
from watchstep.evaluation.study import Study
from watchstep.learning import runs
from watchstep.perception.views import METHODS, Blind
from watchstep.tables import read_table, write_table


@pytest.mark.slow
def test_a_killed_sweep_ends_with_the_same_table_and_then_does_nothing(tmp_path, tiny_run):
    (tmp_path / "tiny.yaml").write_text(TINY.to_yaml())
    command = [sys.executable, "-m", "watchstep", "sweep", "--out", tmp_path / "killed",
               "--config", tmp_path / "tiny.yaml", "--methods", "fpm", "--seeds", "0",
               "--suites", "locomotion", "--episodes", "1"]  # fmt: skip
    folder = tmp_path / "killed/fpm_seed0"
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as parent:
        while parent.poll() is None and not ((folder / "metrics.csv").exists() and len(runs.read_metrics(folder))):
            time.sleep(0.01)
        parent.kill()
    assert not (tmp_path / "killed/scores.csv").exists()

    def sweep(name):
        watchstep.sweep(tmp_path / name, ["fpm"], [0], TINY, suite_names=["locomotion"], episodes=1, progress=False)
        return (tmp_path / name / "scores.csv").read_text()

    shutil.copytree(tiny_run.folder, tmp_path / "unbroken/fpm_seed0")
    assert sweep("killed") == sweep("unbroken")
    assert_same_run(folder, tiny_run.folder)
    touched = {path: path.stat().st_mtime_ns for path in folder.rglob("*")}
    assert "done" in sweep("killed")
    assert touched == {path: path.stat().st_mtime_ns for path in folder.rglob("*")}


@pytest.mark.slow
def test_a_crashed_seed_is_shown_and_a_method_from_a_notebook_reaches_the_workers(tmp_path, monkeypatch):
    class Fragile(Blind):
        def centres(self, body):
            if self.config.seed == 1:
                raise ZeroDivisionError("seed one is unlucky")
            return super().centres(body)

    monkeypatch.setitem(METHODS, "fragile", Fragile)
    table = watchstep.sweep(tmp_path, ["fragile"], [0, 1], TINY, suite_names=[], steps=1, progress=False)
    assert table.status.tolist() == ["done", "crashed"]
    assert table.error[1] == "ZeroDivisionError: seed one is unlucky"
    assert Study.load(tmp_path).table(["terrain_level"])[["seeds", "crashed"]].values.tolist() == [[1, 1]]


@pytest.mark.skipif(sys.platform == "win32", reason="Slurm's commands are mocked with shell scripts")
@pytest.mark.slow
def test_slurm_gets_one_array_with_the_options(tmp_path, monkeypatch):
    array = 'SLURM_JOB_ID=7$i SLURM_ARRAY_JOB_ID=7 SLURM_ARRAY_TASK_ID=$i SLURM_NTASKS=1 bash "$1"'
    scripts = {
        "sbatch": f'cp "$1" {tmp_path}/submitted; for i in 0 1; do {array} &>/dev/null & done; echo batch job 7',
        "srun": 'while [ "${1#--}" != "$1" ]; do case $1 in --output|--error) shift;; esac; shift; done; exec "$@"',
        "sacct": "echo 'JobID|State|NodeList'; echo '7_0|RUNNING|here'; echo '7_1|RUNNING|here'",
    }
    for name, script in scripts.items():
        (tmp_path / name).write_text(f"#!/bin/bash\n{script}\n")
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    options = {"suite_names": [], "steps": 1, "executor": "slurm", "progress": False}
    table = watchstep.sweep(tmp_path / "out", ["blind"], [0, 1], TINY, slurm={"partition": "short"}, **options)
    assert table.status.tolist() == ["done", "done"]
    assert {"#SBATCH --partition=short", "#SBATCH --array=0-1%2"} < set(
        (tmp_path / "submitted").read_text().split("\n")
    )
    with pytest.raises(InputError, match="partishun"):
        watchstep.sweep(tmp_path / "out", ["hm"], [0], TINY, slurm={"partishun": "short"}, **options)


@pytest.mark.slow
def test_adding_a_seed_keeps_the_earlier_ones_in_the_tables(tmp_path, tiny_run):
    shutil.copytree(tiny_run.folder, tmp_path / "fpm_seed0")
    added = watchstep.sweep(tmp_path, ["fpm"], [1], TINY, suite_names=[], steps=1, progress=False)
    assert added.seed.tolist() == [1] and read_table(tmp_path / "scores.csv").seed.tolist() == [0, 1]
    assert read_table(tmp_path / "curves.csv").groupby("seed").size().tolist() == [8, 1]


def test_a_misspelt_method_stops_the_sweep_before_any_work(tmp_path):
    with pytest.raises(InputError, match="Did you mean 'blind'"):
        watchstep.sweep(tmp_path / "out", ["fpm", "blnd"], [0], TINY)
    assert not (tmp_path / "out").exists()


def test_intervals_are_over_seeds():
    scores = pd.DataFrame({
        "method": ["fpm"] * 4 + ["mine"], "seed": [0, 1, 2, 3, 0], "status": ["done"] * 3 + ["crashed", "done"],
        "locomotion.train": [70, 80, 90, 5, 60],
    })  # fmt: skip
    table = Study(scores, *[pd.DataFrame()] * 3).table(["locomotion.train"]).drop(columns=["method", "score"])
    np.testing.assert_allclose(table, [[80, 4.303 * 10 / 3**0.5, 3, 1, 84.6], [60, np.nan, 1, 0, np.nan]], rtol=1e-3)


def test_catching_up_is_timed_between_the_two_points_around_the_rivals_final_score():
    rows = [
        ("hm", 0, 6, 300, 10, 10), ("hm", 0, 12, 600, 70, 50), ("hm", 1, 12, 800, 90, 70),  # 70 on average, in 700 s
        ("fpm", 0, 2, 50, 60, 60), ("fpm", 0, 4, 150, 110, 90), ("fpm", 0, 6, 200, 0, 0),  # a quarter of the way
        ("fpm", 1, 2, 100, 70, 80),  # at its first point already, which is all that is known
        ("fpm", 2, 12, 400, 69, 69),
    ]  # fmt: skip
    progress = pd.DataFrame(rows, columns=["method", "seed", "env_steps", "wall_s", "train", "ood"])
    table = Study(*[pd.DataFrame()] * 3, progress).catch_up("fpm", "hm")
    np.testing.assert_allclose(table, [[2.5, 75, 4.8, 700 / 75], [2, 100, 6, 7], [np.nan] * 4])


@pytest.mark.slow
def test_scoring_on_the_way_leaves_the_run_as_it_would_have_been(tmp_path, tiny_run):
    half = TINY.steps // 2
    watchstep.sweep(tmp_path, ["fpm"], [0], TINY, suite_names=[], score_every=half, progress=False)
    assert_same_run(tmp_path / "fpm_seed0", tiny_run.folder)
    assert read_table(tmp_path / "progress.csv").env_steps.tolist() == [half]


@pytest.mark.parametrize("name", ["=1+1", "@home", "-x", "'quoted", "<b>bold<b>", "NA", "007"])
def test_a_runs_name_stays_text(tmp_path, tiny_run, name):
    Study.load(shutil.copytree(tiny_run.folder, tmp_path / name)).save(tmp_path / "tables")
    assert (tmp_path / "tables/scores.csv").read_text().splitlines()[1][0] not in "=+-@"
    study = Study.load(tmp_path / "tables")
    assert study.scores.run.tolist() == [name]
    assert "<b>" not in study.scores._repr_html_()


def test_negative_numbers_stay_numbers(tmp_path):
    assert read_table(write_table(pd.DataFrame({"level": [-1.5]}), tmp_path / "t.csv")).level[0] == -1.5
