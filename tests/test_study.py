"""Runs that differ stay apart, and a score belongs to the weights that earned it."""

import shutil

import numpy as np
import pandas as pd
import pytest
from helpers import TINY

import watchstep
from watchstep import InputError, sweeps, viz
from watchstep.cli import main
from watchstep.evaluation import suites
from watchstep.evaluation.episodes import episodes_path, save_episodes
from watchstep.evaluation.study import Study
from watchstep.evaluation.variants import labels
from watchstep.learning import runs
from watchstep.terrain import benchmarks

ITERATION = TINY.steps_per_iteration


def episodes(success, count=1):
    """Rows of the locomotion suite in which every robot does equally well."""
    groups = benchmarks.group_of(benchmarks.LOCOMOTION)
    rows = [(name, group, episode) for episode in range(count) for name, group in groups.items()]
    labelled = pd.DataFrame(rows, columns=["terrain", "group", "episode"])
    return labelled.assign(speed=0.5, success=success, fell=False, fell_at=np.nan)


def rewrite(folder, change):
    content = runs.read_checkpoint(runs.checkpoints(folder)[-1])
    change(content)
    runs.save_checkpoint(folder, content)


@pytest.fixture
def scored_run(tiny_run, tmp_path):
    """Make a copy of the tiny run that claims other settings, and scores `success`."""

    def make(name, success, env_steps=TINY.steps, **changes):
        folder = shutil.copytree(tiny_run.folder, tmp_path / name)
        rewrite(folder, lambda saved: saved.update(config=TINY.override(changes).model_dump(), env_steps=env_steps))
        save_episodes(episodes(success), episodes_path(runs.inspect(folder)[0], "locomotion", 1))
        return folder

    return make


@pytest.fixture
def scoring(monkeypatch):
    """Run a sweep's jobs in this process, with a benchmark that notes its simulator and scores 70%."""
    calls = []

    def evaluate(run, suite, count, threads, sim):
        calls.append(sim)
        scores = suites.Scores()
        scores.episodes = episodes(0.7, count)
        return scores

    monkeypatch.setattr(suites, "evaluate", evaluate)
    monkeypatch.setattr(sweeps, "_run_locally", lambda jobs, *_: [job() for job in jobs])
    return calls


def sweep(folder, suite_names=("locomotion",), **options):
    return watchstep.sweep(folder, ["fpm"], [0], TINY, suite_names=suite_names, episodes=1, progress=False, **options)


@pytest.mark.parametrize("through_tables", [False, True])
def test_runs_of_other_settings_or_steps_are_not_seeds(scored_run, tmp_path, through_tables):
    scored_run("a/fpm_seed0", 0.2)
    scored_run("a/fpm_seed1", 0.4, seed=1, threads=2)
    scored_run("a/fpm_seed2", 0.5, seed=2, env_steps=ITERATION)
    scored_run("b/fpm_seed0", 0.9, **{"rewards.slip": -1e-7})
    sources = [tmp_path / "a", tmp_path / "b"]
    if through_tables:
        for folder in sources:
            Study.load(folder).save(folder.with_suffix(".tables"))
        sources = [folder.with_suffix(".tables") for folder in sources]
    study = Study.load(sources)
    table = study.table(["locomotion.train"])
    assert list(table)[:4] == ["method", "steps", "rewards.slip", "score"]
    assert table[["steps", "rewards.slip", "mean", "seeds"]].values.tolist() == [
        [6144, -0.3, 30, 2],
        [768, -0.3, 50, 1],
        [6144, -1e-7, 90, 1],
    ]
    names = [f"fpm (steps={steps}, rewards.slip={slip})" for steps, slip in ((6144, -0.3), (768, -0.3), (6144, -1e-7))]
    assert labels(study.curves_over("env_steps")).value_counts(sort=False).to_dict() == dict(
        zip(names, (200, 100, 100), strict=True)
    )
    assert [name for name, source in viz.score_table(table).index if source != "the paper"] == names
    assert [tick.get_text() for tick in viz.score_plot(study, ["locomotion.train"]).axes[0].get_yticklabels()] == names
    assert study.catch_up(names[2], names[1]).times_fewer_steps.tolist() == [768 / 6144]
    assert len(study.catch_up("fpm", names[1])) == 4


def test_tables_that_recorded_no_settings_stay_apart_by_their_folder(scored_run, tmp_path):
    for name, success in (("a", 0.2), ("b", 0.6)):
        Study.load(scored_run(name, success)).save(tmp_path / "old" / name)
        (tmp_path / "old" / name / "settings.csv").unlink()
    table = Study.load([tmp_path / "old/a", tmp_path / "old/b"]).table(["locomotion.train"])
    assert table[["tables_from", "mean"]].values.tolist() == [["old/a", 20], ["old/b", 60]]


def test_an_old_sweeps_folder_loads_with_each_run_once(scored_run, tmp_path):
    folder = scored_run("old/fpm_seed0", 0.2)
    next(folder.glob("evaluation/*")).rename(folder / "evaluation/locomotion_6144steps_1episodes_seed0.csv")
    Study.load(folder).save(folder.parent)
    (folder.parent / "settings.csv").unlink()
    assert labels(Study.load(folder.parent).scores).tolist() == ["fpm"]
    assert Study.load(folder.parent).scores["locomotion.train"].tolist() == [20]


@pytest.mark.parametrize("through_tables", [False, True])
def test_scores_of_the_earlier_protocol_stay_apart_until_they_are_made_again(
    scored_run, tmp_path, scoring, through_tables
):
    path = next(scored_run("old/fpm_seed0", 0.2).glob("evaluation/*"))
    path.rename(path.with_name(path.name.replace("_protocol2", "")))
    scored_run("new/fpm_seed1", 0.4, seed=1)
    old = tmp_path / "old"
    if through_tables:
        Study.load(old).save(old := tmp_path / "tables")
        pd.read_csv(old / "settings.csv").drop(columns="protocol").to_csv(old / "settings.csv", index=False)
    table = Study.load([old, tmp_path / "new"]).table(["locomotion.train"])
    assert table[["protocol", "mean"]].values.tolist() == [[1, 20], [2, 40]]
    assert sweep(tmp_path / "old")["locomotion.train"].tolist() == [70]


def test_a_sweep_varies_a_setting(tmp_path, scoring, capsys):
    (tmp_path / "tiny.yaml").write_text(TINY.to_yaml())
    command = f"sweep --out {tmp_path} --config {tmp_path}/tiny.yaml --steps 1 --methods fpm --seeds 0"
    command += " --suites locomotion --episodes 1 --vary observation.patch_cells 5,5 9,9 --vary rewards.slip -1e-5"
    assert main(command.split()) == 0
    printed = capsys.readouterr().out
    assert "[9, 9]" in printed and "locomotion.all_falls.train" in printed
    table = Study.load(tmp_path).table(["locomotion.train"])
    assert table[["observation.patch_cells", "mean"]].values.tolist() == [["[5, 5]", 70], ["[9, 9]", 70]]
    assert "observation.patch_cells" in pd.read_csv(tmp_path / "curves.csv")
    run = watchstep.load(tmp_path / "fpm,observation.patch_cells=9+9,rewards.slip=-1e-05_seed0")
    assert (run.config.observation.patch_cells, run.config.rewards.slip) == ((9, 9), -1e-5)
    same = {"rewards.slip": [-0.00001], "observation.patch_cells": [(5, 5), (9, 9), "9,9"]}
    assert len(sweep(tmp_path, vary=same, steps=1)) == len(scoring) == 2


@pytest.mark.parametrize(
    ("vary", "cause"),
    [
        ({"ppo.gama": [0.9]}, "Did you mean 'ppo.gamma'"),
        ({"ppo.gamma": [0.9, 2]}, "must be between"),
        ({"ppo.gamma": 0.9}, "needs a list"),
        ({"ppo.gamma": []}, "needs a list"),
        ({"seed": [0, 1]}, "cannot be varied"),
        ({"steps": [1, 2]}, "both set and varied"),
        ({"ppo.gamma": np.linspace(0, 1, 40), "ppo.lam": np.linspace(0, 1, 40)}, "over the limit"),
    ],
)
def test_a_bad_grid_is_refused_before_any_work(tmp_path, vary, cause):
    with pytest.raises(InputError, match=cause):
        sweep(tmp_path / "out", vary=vary, steps=1)
    assert not (tmp_path / "out").exists()


def test_a_score_lasts_as_long_as_its_weights_and_no_longer(scored_run, tmp_path, scoring):
    folder = scored_run("fpm_seed0", 0.2)
    assert sweep(tmp_path)["locomotion.train"].tolist() == sweep(tmp_path, [])["locomotion.train"].tolist() == [20]
    rewrite(folder, lambda saved: next(iter(saved["actor_state_dict"].values())).add_(1))
    assert "locomotion.train" not in Study.load(tmp_path).scores
    assert sweep(tmp_path)["locomotion.train"].tolist() == [70]


def test_a_run_trained_anew_inherits_no_scores(scored_run, tmp_path, scoring):
    folder = scored_run("fpm_seed0", 0.2, env_steps=ITERATION)
    for path in (*folder.glob("*.pt"), folder / "config.yaml", folder / "metrics.csv"):
        path.unlink()
    sweep(tmp_path, steps=2 * ITERATION)
    assert Study.load(tmp_path).progress[["env_steps", "train"]].values.tolist() == [[2 * ITERATION, 70]]


@pytest.mark.parametrize(("edit", "score"), [(lambda rows: rows[::-1], 20), (lambda rows: rows[1:], None)])
def test_edited_episodes_count_only_if_whole_and_are_made_again(scored_run, tmp_path, scoring, edit, score):
    path = next(scored_run("fpm_seed0", 0.2).glob("evaluation/*"))
    edit(pd.read_csv(path)).to_csv(path, sep=";", decimal=",", index=False, encoding="utf-8-sig")
    edited = path.read_bytes()
    assert Study.load(tmp_path).scores.iloc[0].get("locomotion.train") == score
    assert sweep(tmp_path)["locomotion.train"].tolist() == [70]
    assert path.with_stem(path.stem + ".kept-1").read_bytes() == edited


def test_a_run_interrupted_while_it_is_scored_on_the_way_is_unfinished(tmp_path, scoring, monkeypatch):
    def interrupt(*_, **__):
        raise KeyboardInterrupt

    monkeypatch.setattr(suites, "evaluate", interrupt)
    with pytest.raises(KeyboardInterrupt):
        sweep(tmp_path, score_every=ITERATION)
    assert Study.load(tmp_path).scores[["status", "env_steps"]].values.tolist() == [["unfinished", ITERATION]]
    assert watchstep.load(tmp_path / "fpm_seed0").config.steps == TINY.steps


def test_a_sweep_scores_on_the_simulator_that_it_trains_on(scored_run, tmp_path, scoring, monkeypatch):
    scored_run("fpm_seed0", 0.2, sim="isaac")
    assert Study.load(tmp_path).settings.scored_on.tolist() == ["mujoco"]
    monkeypatch.setattr("watchstep.training.require_sim", lambda sim: None)
    assert sweep(tmp_path, sim="isaac")["locomotion.train"].tolist() == [70] and scoring == ["isaac"]


def test_a_run_trained_on_an_unseen_terrain_has_no_ood_score(scored_run):
    folder = scored_run("run", 0.2, **{"terrain.kinds": ["lab", "Gaps"]})
    row = Study.load(folder).scores.iloc[0]
    assert row["locomotion.train"] == 20 and row.filter(like="ood").isna().tolist() == [True] * 4
    scores = watchstep.evaluate(folder, episodes=1, threads=1)
    assert scores["ood"] is scores["all_falls"]["ood"] is None and scores["train"] is not None


def test_wild_is_not_scored_as_a_prediction(tmp_path):
    run = watchstep.train(tmp_path, TINY, perception="wild", steps=1, progress=False)
    with pytest.raises(InputError, match="predicts no footholds"):
        watchstep.evaluate(run, "footholds")
    assert set(Study.load().errors.method) == {"fpm", "fpm1", "fpm3", "naive"}


def test_saved_tables_as_a_spreadsheet_leaves_them(scored_run, tmp_path):
    Study.load(scored_run("runs/fpm_seed0", 0.255)).save(folder := tmp_path / "tables")
    header, row = (folder / "scores.csv").read_text().replace(",", ";").splitlines()
    row = row.replace(".", ",").replace("fpm;", "fpm ;")
    (folder / "scores.csv").write_text(f"My study\n{header}\n;;;\n{row}\nTotal;;0\n", encoding="utf-8-sig")
    table = Study.load(folder).table(["locomotion.train"])
    assert table[["method", "mean", "seeds"]].values.tolist() == [["fpm", 25.5, 1]]
    (folder / "scores.csv").write_text(f"{header}\n{row.replace('6144', '6 144')}\n")
    with pytest.raises(InputError, match="text in its column env_steps"):
        Study.load(folder)


def test_an_edited_table_adds_no_second_row_for_a_run_that_is_there(scored_run, tmp_path):
    Study.load(scored_run("fpm_seed0", 0.2)).save(tmp_path)
    (tmp_path / "settings.csv").write_text((tmp_path / "settings.csv").read_text().replace("true", "WAHR"))
    assert labels(Study.load(tmp_path).scores).tolist() == ["fpm"]
