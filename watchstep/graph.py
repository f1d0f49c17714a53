"""The policy as an ONNX graph, and the check that the graph computes what torch does."""

from __future__ import annotations

import contextlib
import copy
import io
import logging
import tempfile
import warnings
from pathlib import Path

import numpy as np
import onnx
import torch

from watchstep.deploy import OnnxPolicy
from watchstep.errors import InputError
from watchstep.learning.policy import Policy
from watchstep.sim.mujoco.playback import walk
from watchstep.terrain.catalog import make_tile

OUTPUTS = ["joint_targets", "footholds", "next_state"]
TOLERANCE = 1e-4
STRAY_STEPS = 1
"""In so many steps the two may differ more: a foothold on the very edge of a cell can round either way."""


def standing_inputs(policy: Policy) -> dict[str, torch.Tensor]:
    """The graph's inputs for a robot at rest on level terrain."""
    observer = policy.observer
    return {
        "base_lin_vel": torch.zeros(1, 3),
        "base_ang_vel": torch.zeros(1, 3),
        "base_quat": torch.tensor([[1.0, 0, 0, 0]]),
        "command": torch.zeros(1, 3),
        "joint_pos": observer.actions.default_pos[None].clone(),
        "joint_vel": torch.zeros_like(observer.actions.default_pos[None]),
        "heights": torch.full((1, *observer.sampler.map_cells), -0.77),
        "state": torch.zeros(1, policy.state_size),
    }


def to_graph(policy: Policy) -> onnx.ModelProto:
    """Trace a copy of `policy`, so that tracing leaves nothing behind in a user's code."""
    policy = copy.deepcopy(policy).eval()
    inputs, log = standing_inputs(policy), logging.getLogger("torch.onnx")
    level = log.level
    try:
        log.setLevel(logging.ERROR)
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            program = torch.onnx.export(
                policy,
                tuple(inputs.values()),
                input_names=list(inputs),
                output_names=OUTPUTS,
                opset_version=18,
                dynamo=True,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        raise InputError(
            f"The policy cannot be exported to ONNX: {str(cause).strip().splitlines()[0]} Your terms, view and "
            "foothold model must be plain torch, with no numpy, .item() or `if` on a tensor."
        ) from error
    finally:
        log.setLevel(level)
    assert program is not None
    model = program.model_proto
    graph = model.graph
    for part in (graph, *graph.node, *graph.input, *graph.output, *graph.value_info, *graph.initializer):
        part.ClearField("metadata_props")  # stack traces, with the paths of whoever exported
    return model


def check_parity(policy: Policy, graph: bytes) -> None:
    """Let the `graph` walk a simulated robot, and refuse it unless `policy` gives the same from the same inputs."""
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder) / "policy.onnx").write_bytes(graph)
        episode = walk(OnnxPolicy(path), make_tile("boxes", 0, size=4), (0.6, 0.1, 0.2), seconds=1.2)
    differences = []
    with torch.no_grad():
        for inputs, outputs in zip(episode.inputs, episode.outputs, strict=True):
            expected = policy(**{name: torch.from_numpy(values) for name, values in inputs.items()})
            differences.append([np.abs(got - want.numpy()).max() for got, want in zip(outputs, expected, strict=True)])
    worst = np.sort(differences, axis=0)[max(len(differences) - 1 - STRAY_STEPS, 0)]
    for name, difference in zip(OUTPUTS, worst, strict=True):
        if not difference <= TOLERANCE:
            raise InputError(
                f"The policy cannot be exported: the graph's {name} differ from torch's by {difference:.2g}. Your "
                "terms, view and foothold model must use torch alone, not numpy, and keep no state."
            )
