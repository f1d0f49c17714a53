"""Files that earlier releases wrote. Add a folder for each new format version, and never rewrite an old one."""

import shutil
from pathlib import Path

import pytest
from helpers import assert_parity

import watchstep
from watchstep.sim.mujoco.playback import OnnxPolicy

VERSIONS = sorted(Path(__file__).with_name("stored").iterdir())


@pytest.mark.parametrize("stored", VERSIONS, ids=lambda path: path.name)
def test_a_stored_run_acts_as_its_stored_export_does_and_resumes(stored, tmp_path):
    run = watchstep.load(shutil.copytree(stored / "run", tmp_path / "run"))
    assert_parity(run, OnnxPolicy(stored / "policy.onnx"), seconds=1)
    resumed = watchstep.train(run.folder, resume=True, steps=run.env_steps + 1, progress=False)
    assert resumed.metrics.iteration.tolist() == list(range(1, run.iteration + 2))


@pytest.mark.parametrize("stored", VERSIONS, ids=lambda path: path.name)
def test_a_stored_data_set_opens(stored):
    data = watchstep.FootholdData.load(stored / "footholds.npz")
    assert data.terrain == ("flat", "stones") and data.inputs.shape == (100, 2, 56)
    assert len(data.samples().inputs) > 100
