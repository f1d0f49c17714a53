import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from helpers import TINY

from watchstep import Config, InputError
from watchstep.cli import main


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("trian --out run", "Did you mean 'train'"),
        ("train --out run --stpes 5", "Did you mean '--steps'"),
        ("train --out run --ppo.robts 5", "Unknown setting 'ppo.robts'. Did you mean 'ppo.robots'"),
        ("train --out run --set gamma=0.9", "Did you mean 'ppo.gamma'"),
        ("train --out run --set ppo.gamma=1.5", "ppo.gamma must be between 0 and 1; got 1.5"),
        ("train --out run --set ppo.gamma", "Expected KEY=VALUE"),
        ("train --out run --steps many", "steps must be a whole number"),
        ("train --out run --steps -5", "steps must be between"),
        ("train --out run --ppo.robots=1e9", "ppo.robots must be between 1 and 16,384"),
        ("train --out run --ppo.robots 16000 --ppo.rollout_steps 1000", "ppo.robots x ppo.rollout_steps"),
        ("train --out run --observation.map_cells 5001,5001", "observation.map_cells must be between"),
        ("train --out run --ppo.hidden " + ",".join(["4096"] * 7), "limited to 100 million weights"),
        ("train --out run --observation.patch_cells 6,6", "must be odd"),
        ("train --out run --preset papr", "Did you mean 'paper'"),
        ("train --out run --perception fmp", "Did you mean 'fpm'"),
        ("train --out run --terrain.kinds stairs", "Did you mean 'stairs_up'"),
        ("train --out run --config absent.yaml", "no settings file at absent.yaml"),
        ("train --out run --terrain absent.png", "State the scale"),
        ("train", "--out"),
        ("evaluate pretrained --suite coridor", "Did you mean 'corridor'"),
        ("evaluate nowhere", "no run at nowhere"),
        ("export nowhere --out export", "no run at nowhere"),
        ("export pretrained --out policy.onnx", "must be a folder"),
        ("sweep --seeds 0 x", "seeds must be a whole number"),
        ("bench --only metods", "Did you mean 'methods'"),
    ],
)
def test_bad_input_gets_one_line_and_leaves_nothing(arguments, cause, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(arguments.split()) == 2
    printed = capsys.readouterr()
    assert cause in printed.err and printed.err.count("\n") == 1 and not printed.out
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("allocate", [np.empty, torch.empty])
def test_running_out_of_memory_gets_one_line(allocate, monkeypatch, capsys):
    monkeypatch.setattr("watchstep.training.train", lambda *_, **__: allocate(2**57))
    assert main(["train", "--out", "run"]) == 1
    assert capsys.readouterr().err.startswith("watchstep: out of memory.")


def test_train_with_overrides_then_resume_with_only_the_steps(tmp_path, capsys):
    (tmp_path / "tiny.yaml").write_text(TINY.to_yaml())
    start = ["train", "--out", str(tmp_path / "a run")]
    assert (
        main([*start, "--config", str(tmp_path / "tiny.yaml"), "--steps", "1", "--seed", "3", "--rewards.slip", "-0.7"])
        == 0
    )
    assert main(start) == 2 and "--resume" in capsys.readouterr().err
    assert main([*start, "--resume", "--steps", "1.5e3"]) == 0
    assert "1,536 steps" in capsys.readouterr().out
    assert Config.load(tmp_path / "a run/config.yaml") == TINY.override(
        {"steps": 1500, "seed": 3, "rewards.slip": -0.7}
    )


def test_evaluate_prints_json_and_keeps_the_episodes(tmp_path, tiny_run, capsys):
    folder = shutil.copytree(tiny_run.folder, tmp_path / "run")
    assert main(["evaluate", str(folder), "--suite", "locomotion", "--episodes", "1", "--threads", "1", "--json"]) == 0
    scores = json.loads(capsys.readouterr().out)
    assert scores["all_falls"]["falls_train"] == 100 and scores["train"] < 30
    (rows,) = (folder / "evaluation").iterdir()
    assert len(rows.read_text().splitlines()) == 1 + 13


def test_help_and_import_load_nothing_heavy():
    code = "import sys, watchstep.cli as c; c._parser(); print({'torch', 'mujoco', 'numpy'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


@pytest.mark.parametrize(
    "text",
    [
        "preset: paper\nsteps: 2000000\nppo:\n  learning_rate: 0.0003\n  hidden: [64, 32]\n",
        "\ufeff# my run\r\n\r\nPreset: PAPER\r\nSteps: 2e6\r\nppo.learning_rate: 3e-4\r\nppo.hidden: 64, 32\r\n",
        '{"preset": "paper", "steps": "2_000_000", "ppo": {"learning-rate": 3.0E-4, "hidden": [64.0, 32]}}',
        "---\npreset: paper\nppo:\n    learning_rate: .0003\nsteps: 2000000\nppo:\n  hidden:\n  - 64\n  - 32\nfpm:\n",
    ],
)
def test_a_settings_file_as_people_type_it(tmp_path, text):
    (tmp_path / "run.yaml").write_bytes(text.encode())
    changes = {"steps": 2_000_000, "ppo": {"learning_rate": 3e-4, "hidden": (64, 32)}}
    assert Config.load(tmp_path / "run.yaml") == Config.from_preset("paper").override(changes)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("steps: 1\nsteps: 2", "sets steps twice"),
        ("ppo:\n\tgamma: 0.9", "not valid YAML"),
        ("just words", "key: value"),
        ("", "key: value"),
        ("ppo:\n  gamma: 0,9", "ppo.gamma must be a number"),
        ("ppo:\n  gamma: .nan", "ppo.gamma must be a number"),
        ("ppo: 3", "Unknown setting 'ppo'"),
        ("seed: !!python/object/apply:os.getpid []", "seed must be a whole number"),
        ("a: &a {b: *a}", "nested too deeply"),
    ],
)
def test_a_doubtful_settings_file_names_the_cause(tmp_path, text, cause):
    (tmp_path / "run.yaml").write_text(text)
    with pytest.raises(InputError, match=cause):
        Config.load(tmp_path / "run.yaml")


@pytest.mark.parametrize("preset", ["lab", "paper"])
def test_a_config_survives_its_own_yaml(tmp_path, preset):
    (tmp_path / "config.yaml").write_text(Config.from_preset(preset).to_yaml())
    assert Config.load(tmp_path / "config.yaml") == Config.from_preset(preset)


def test_yamls_words_for_a_boolean(tmp_path):
    (tmp_path / "run.yaml").write_text("observation:\n  footing: off\nppo.clip_value: On\n")
    config = Config.load(tmp_path / "run.yaml")
    assert (config.observation.footing, config.ppo.clip_value) == (False, True)


NO_CLOCK = {"observation.gait_period": 0, "rewards.gait": 0, "rewards.clearance": 0}


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"randomisation.max_delay": 0.005}, "at least one physics step of 0.01 s"),
        ({"ppo.settle_by": 0, "ppo.fall_cost": 2}, "set ppo.fall_cost to 0"),
        *(({**NO_CLOCK, f"robot.{key}": 0.3}, f"set robot.{key} to 0") for key in ("pace", "step_lift", "catch_speed")),
    ],
)
def test_a_setting_that_would_have_no_effect_is_refused(changes, cause):
    with pytest.raises(InputError, match=cause):
        Config().override(changes)


def test_turning_off_the_clock_or_annealing_turns_off_what_needs_it():
    config = Config().override(NO_CLOCK | {"ppo.settle_by": "0"})
    assert config.robot.pace == config.robot.step_lift == config.robot.catch_speed == config.ppo.fall_cost == 0
