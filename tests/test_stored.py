"""Files that earlier releases wrote. Add a folder for each new format version, and never rewrite an old one."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import assert_parity

import watchstep
from watchstep.deploy.runtime import EXPORT_FORMAT
from watchstep.learning import migrations, runs
from watchstep.perception import dataset
from watchstep.sim.mujoco.playback import OnnxPolicy

STORED = Path(__file__).with_name("stored")
VERSIONS, DATA_SETS = sorted(STORED.iterdir()), sorted(STORED.glob("*/footholds.npz"))


@pytest.mark.parametrize("stored", VERSIONS, ids=lambda path: path.name)
def test_a_stored_run_acts_as_its_stored_export_does_and_resumes(stored, tmp_path):
    run = watchstep.load(shutil.copytree(stored / "run", tmp_path / "run"))
    assert_parity(run, OnnxPolicy(stored / "policy.onnx"), seconds=1)
    resumed = watchstep.train(run.folder, resume=True, steps=run.env_steps + 1, progress=False)
    assert resumed.metrics.iteration.tolist() == list(range(1, run.iteration + 2))


def test_every_format_version_has_a_file():
    def versions(newest):
        return set(range(1, newest + 1))

    checkpoints = [runs.read_tensors(path) for path in STORED.glob("*/run/*.pt")]
    assert {content["format_version"] for content in checkpoints} == versions(migrations.FORMAT_VERSION)
    assert {OnnxPolicy(folder).meta["format_version"] for folder in VERSIONS} == versions(EXPORT_FORMAT)
    assert {int(np.load(path)["format_version"]) for path in DATA_SETS} == versions(dataset.FORMAT_VERSION)


@pytest.mark.parametrize("path", DATA_SETS, ids=lambda path: path.parent.name)
def test_a_stored_data_set_opens(path):
    data = watchstep.FootholdData.load(path)
    assert data.terrain == ("flat", "stones") and data.inputs.shape == (100, 2, 57)
    assert len(data.samples().inputs) > 100
    columns = data.layout.columns
    assert data.layout.terms[4] == "leg_joint_pos_lab" and (data.phase >= 0.5).any()
    np.testing.assert_allclose(data.inputs[..., columns("command")], data.command, atol=1e-6)  # true left and right
    np.testing.assert_array_equal(data.inputs[..., columns("gait_side")][..., 0] < 0, data.phase >= 0.5)
    leg_lengths = data.inputs[..., columns("feet_pos")].unflatten(-1, (2, 3)).norm(dim=-1)
    np.testing.assert_allclose(leg_lengths, (data.feet_pos - data.base_pos[:, :, None]).norm(dim=-1), atol=0.01)


@pytest.mark.parametrize("kept", [0, 3, 20])
def test_a_truncated_metrics_table_is_named(tmp_path, kept):
    folder = shutil.copytree(STORED / "v3/run", tmp_path / "run")
    (folder / "metrics.csv").write_bytes((folder / "metrics.csv").read_bytes()[:kept])
    with pytest.raises(watchstep.InputError, match=r"metrics\.csv is truncated"):
        _ = watchstep.load(folder).metrics


def test_the_changelog_gives_the_settings_of_the_earlier_lab_preset():
    text = (Path(__file__).parents[1] / "CHANGELOG.md").read_text()
    pairs = text.partition("preset of 0.4 is")[2].split("`")[1].split()[1:]
    given, stored = (
        watchstep.Config().override(dict(pair.split("=") for pair in pairs)),
        watchstep.load(STORED / "v4/run"),
    )
    differing = set(runs.changed_settings(given, stored.config)) - {"rewards.early_share", "rewards.uneven_share"}
    assert all(
        key.startswith(("fpm.", "ppo.", "terrain.", "episode.length_s")) for key in differing
    )  # it is a tiny run
