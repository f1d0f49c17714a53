"""Today's task and policies against what release 0.3.1 computed along one trajectory. See pinned/record.py."""

from pathlib import Path

import numpy as np
import pytest
import torch

import watchstep
from watchstep.evaluation.trials import trial_config
from watchstep.learning.policy import Policy
from watchstep.robot.symmetry import mirror_feet
from watchstep.task.curriculum import TileAssignment
from watchstep.task.rewards import TERMS
from watchstep.task.state import RobotState
from watchstep.task.task import Task

HERE = Path(__file__).parent
COMMANDS = torch.tensor([[0.7, 0, 0], [0.4, 0.3, -0.3], [-0.5, 0.1, 0.2], [0, 0, 0]])
STORED = ["v1", "v2", "v3", "pretrained"]
LAB_OF_0_4 = {  # those of the changelog's settings that bear on one trajectory
    "robot.smoothing": 0,
    "rewards": {"clearances": (0, 0.07), "overspeed": 1},
    "observation": {"encoding": "foot", "footing": True, "hints": False},
}
with np.load(HERE / "pinned/trajectory.npz") as file:
    STATES = [RobotState(*fields) for fields in zip(*map(torch.from_numpy, file.values()), strict=True)]


def policy_of(name):
    if name in STORED:
        return watchstep.load(
            HERE / "pinned/pretrained.pt" if name == "pretrained" else HERE / "stored" / name / "run"
        ).policy
    preset, method = name.split("-")
    config = watchstep.Config.from_preset(preset).override({"perception": method})
    return Policy(
        config.override(LAB_OF_0_4) if preset == "lab" else config.override({"rewards": LAB_OF_0_4["rewards"]})
    )


@pytest.mark.parametrize("name", [*STORED, "paper-fpm", "lab-hm", "lab-wild", "lab-naive"])
@torch.no_grad()
def test_observations_rewards_and_falls_are_as_they_were(name):
    pinned, policy = dict(np.load(HERE / f"pinned/{name}.npz")), policy_of(name)
    config = trial_config(policy.config, 1).override({"robot.ankle_torque": 50})
    tiles = {kind: [watchstep.make_tile(kind, 0.5)] for kind in ("stairs_up", "stones", "boxes", "ditch")}
    task = Task(config, policy.observer, TileAssignment.of(tiles, 4), seed=0)
    task.commands.hold(COMMANDS)
    task.tick[:] = torch.tensor([12.0, 33, 3, 17]) * bool(task.actions.clock.period)
    task.observe(STATES[0])
    for step, state in enumerate(STATES[1:]):
        now = {"targets": task.act(torch.from_numpy(pinned["action"][step])), "fell": task.terminate(state)[0]}
        now |= {key: TERMS[key.removeprefix("reward/")](task.env) for key in pinned if key.startswith("reward/")}
        now |= task.observe()
        now["footholds"] = mirror_feet(task.observation.centres, task.env.mirrored)
        for key, values in now.items():
            np.testing.assert_allclose(values, pinned[key][step], rtol=1e-5, atol=2e-5, err_msg=f"{key}, step {step}")


@pytest.mark.parametrize("name", STORED)
def test_the_exported_function_is_as_it_was(name):
    pinned, policy = np.load(HERE / f"pinned/{name}.npz"), policy_of(name)
    heights = torch.rand(4, *policy.observer.sampler.map_cells, generator=torch.Generator().manual_seed(0)) * 0.3 - 0.9
    memory, rows = torch.zeros(4, policy.state_size), []
    for s in STATES * 3:
        rows.append(policy(s.lin_vel_w, s.ang_vel_b, s.base_quat, COMMANDS, s.joint_pos, s.joint_vel, heights, memory))
        memory = rows[-1][2]
    for k, key in enumerate(("joint_targets", "footholds", "next_state")):
        np.testing.assert_allclose(torch.stack([row[k] for row in rows[::3]]), pinned[f"export/{key}"], atol=1e-4)
