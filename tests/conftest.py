import os
import signal
import subprocess
import sys
import zipfile
from pathlib import Path

import matplotlib
import pytest
import torch
from helpers import TINY

import watchstep

matplotlib.use("Agg")
torch.set_num_threads(1)
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with Ctrl-C ignored


def pytest_addoption(parser):
    parser.addoption("--policy", help="an exported policy.onnx for test_transfer.py, in place of the pretrained one")


@pytest.fixture(scope="session")
def outside():
    """The folder of other people's files, which are not part of this repository."""
    if not os.environ.get("WATCHSTEP_OUTSIDE_DATA"):
        pytest.skip("WATCHSTEP_OUTSIDE_DATA is not set; see docs/development.md")
    return Path(os.environ["WATCHSTEP_OUTSIDE_DATA"])


@pytest.fixture(scope="session")
def pretrained():
    return watchstep.load("pretrained")


@pytest.fixture(scope="session")
def exported(pretrained, tmp_path_factory):
    return watchstep.export(pretrained, tmp_path_factory.mktemp("export"))


@pytest.fixture(scope="session")
def walking(pretrained):
    return watchstep.collect_footholds(pretrained, robots=120, seconds=8, terrains=["flat", "boxes"], difficulty=0)


@pytest.fixture(scope="session")
def tiny_run(tmp_path_factory):
    """Eight iterations with two refits. Copy it before changing it."""
    return watchstep.train(tmp_path_factory.mktemp("tiny") / "run", TINY, progress=False)


@pytest.fixture(scope="session")
def site(tmp_path_factory):
    """The package as its wheel installs it."""
    folder = tmp_path_factory.mktemp("site packages")
    build = [sys.executable, "-m", "hatchling", "build", "--target", "wheel", "--directory", folder]
    subprocess.run(build, cwd=Path(__file__).parents[1], check=True, capture_output=True)
    with zipfile.ZipFile(next(folder.glob("*.whl"))) as wheel:
        wheel.extractall(folder)
    return folder


@pytest.fixture
def handout(site, tmp_path, monkeypatch):
    """What `watchstep notebooks --solutions` writes from the installed wheel, which kernels now import too."""
    monkeypatch.setenv("PYTHONPATH", str(site))
    subprocess.run(
        [sys.executable, "-m", "watchstep", "notebooks", "my class", "--solutions"], cwd=tmp_path, check=True
    )
    return tmp_path / "my class"
