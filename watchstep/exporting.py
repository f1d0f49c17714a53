"""`export`: one ONNX file from raw readings to joint targets. docs/formats.md has its contract."""

from __future__ import annotations

import io
import json
import logging
import warnings
import zipfile
from pathlib import Path

import numpy as np
import onnx
import torch

from watchstep.config import STEP_DT
from watchstep.deploy.runtime import EXPORT_FORMAT
from watchstep.errors import InputError
from watchstep.files import write_atomically
from watchstep.learning.runs import Run, load
from watchstep.robot import g1

OUTPUTS = ["joint_targets", "footholds", "next_state"]
REQUIREMENTS = b"numpy\nonnxruntime>=1.20\n"
PACKAGE = Path(__file__).parent
DRIVER = ("__init__.py", "cli/*.py", "errors.py", "frames.py", "deploy/*.py", "robot/g1_links.csv")


def standing_inputs(run: Run) -> dict[str, torch.Tensor]:
    """The graph's inputs for a robot at rest on level ground."""
    observer = run.policy.observer
    return {
        "base_lin_vel": torch.zeros(1, 3),
        "base_ang_vel": torch.zeros(1, 3),
        "base_quat": torch.tensor([[1.0, 0, 0, 0]]),
        "command": torch.zeros(1, 3),
        "joint_pos": observer.drive.default_pos[None].clone(),
        "joint_vel": torch.zeros(1, g1.JOINTS),
        "heights": torch.full((1, *observer.sampler.map_cells), -0.77),
        "state": torch.zeros(1, run.policy.state_size),
    }


def export(run: str | Path | Run, out: str | Path) -> Path:
    """Write `policy.onnx` into the folder `out`, with what the robot's computer needs, and return its path."""
    run, folder = load(run), Path(out).expanduser()
    if folder.is_file() or folder.suffix.lower() == ".onnx":
        raise InputError(f"{folder} must be a folder; policy.onnx is written inside it.")
    model, motors, sampler = _graph(run), g1.MOTORS[run.config.robot.motors], run.policy.observer.sampler
    metadata = {
        "format_version": EXPORT_FORMAT,
        "joint_names": g1.JOINT_NAMES,
        "stiffness": motors.stiffness.tolist(),
        "damping": motors.damping.tolist(),
        "default_joint_pos": motors.default_pos.tolist(),
        "step_dt": STEP_DT,
        "heights_origin": np.round(sampler.origin, 9).tolist(),
        "heights_resolution": sampler.resolution,
        "perception": run.config.perception,
        "env_steps": run.env_steps,
    }
    onnx.helper.set_model_props(model, {key: json.dumps(value) for key, value in metadata.items()})
    write_atomically(folder / "policy.onnx", model.SerializeToString())
    write_atomically(folder / "watchstep.pyz", _driver())
    for name, text in (("requirements.txt", REQUIREMENTS), ("STEPS.md", (PACKAGE / "deploy/STEPS.md").read_bytes())):
        if not (folder / name).exists():  # it may be the user's own
            write_atomically(folder / name, text)
    return folder / "policy.onnx"


def _driver() -> bytes:
    """The command line with the part of the package that drives the robot, as one file that Python can run."""
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        archive.writestr(zipfile.ZipInfo("__main__.py"), (PACKAGE / "__main__.py").read_bytes())
        for path in sorted(path for pattern in DRIVER for path in PACKAGE.glob(pattern)):
            archive.writestr(zipfile.ZipInfo(path.relative_to(PACKAGE.parent).as_posix()), path.read_bytes())
    return content.getvalue()


def _graph(run: Run) -> onnx.ModelProto:
    inputs, log = standing_inputs(run), logging.getLogger("torch.onnx")
    level = log.level
    try:
        log.setLevel(logging.ERROR)
        with warnings.catch_warnings(action="ignore"):
            program = torch.onnx.export(
                run.policy, tuple(inputs.values()), input_names=list(inputs), output_names=OUTPUTS, opset_version=18,
                dynamo=True, verbose=False,
            )  # fmt: skip
    finally:
        log.setLevel(level)
    assert program is not None
    model = program.model_proto
    graph = model.graph
    for part in (graph, *graph.node, *graph.input, *graph.output, *graph.value_info, *graph.initializer):
        part.ClearField("metadata_props")  # stack traces, with the paths of whoever exported
    return model
