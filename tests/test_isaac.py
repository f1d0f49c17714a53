"""Against the real Isaac Lab, on the CPU. test_simulators.py has what both simulators must do."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import nbformat
import numpy as np
import onnxruntime
import pytest
import torch
from helpers import TINY, assert_parity, calm_env, needs_isaac
from torch.utils._python_dispatch import TorchDispatchMode

import watchstep
from watchstep import Config, InputError, cli, make_tile
from watchstep.learning import runs
from watchstep.notebook import execute
from watchstep.sim.mujoco.playback import OnnxPolicy

pytestmark = [needs_isaac, pytest.mark.isaac]
ENVIRONMENT = os.environ | {"PYTHONPATH": str(Path(__file__).parent), "PYTHONUNBUFFERED": "1", "OMP_NUM_THREADS": "1"}


def isaaclab(folder, *arguments, until=None):
    """Run an `isaaclab` command to its end, or stop it a moment after it prints `until`."""
    command = [sys.executable, "-m", "isaaclab", *map(str, arguments), "--device", "cpu", "agent.device=cpu"]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "start_new_session": True}
    with subprocess.Popen(command, cwd=folder, env=ENVIRONMENT, **options) as child:
        output = ""
        for line in child.stdout:
            output += line
            if until and until in line:
                with pytest.raises(subprocess.TimeoutExpired):
                    child.wait(3)
                os.killpg(child.pid, signal.SIGKILL)  # in a background job, Ctrl-C is ignored
    assert "Traceback" not in output and (until in output if until else child.returncode == 0), output[-4000:]
    return output


def newest_run(folder):
    return max(path.parent for path in folder.glob("logs/rsl_rl/*/*/model_*.pt"))


def test_isaaclab_trains_through_a_refit_resumes_and_plays_and_we_evaluate_and_export(tmp_path, capsys):
    small = ["terrain.kinds=[flat,boxes]", "terrain.variants=1", "ppo.rollout_steps=50", "fpm.refit_every=4",
             "fpm.samples=3000", "fpm.epochs=2", "perception=fpm-cnn"]  # fmt: skip
    task = ["--task", "WatchStep-G1-Lab", "--num_envs", 32, *(f"env.watchstep.{setting}" for setting in small)]
    start = watchstep.train(tmp_path / "start", Config().override(dict(s.split("=") for s in small)), steps=1,
                            ppo={"robots": 8}, threads=1, progress=False)  # fmt: skip
    isaaclab(tmp_path, "train", *task, "--max_iterations", 3, "--checkpoint", start.checkpoint)
    run = watchstep.load(newest_run(tmp_path))
    assert run.metrics.iteration.tolist() == [2, 3, 4] and run.env_steps == 8 * 50 + 3 * 32 * 50
    assert (run.config.sim, run.config.ppo.robots, run.config.perception) == ("isaac", 32, "fpm-cnn")
    assert run.metrics.refit.iloc[-1] == 1 and run.fpm.head.weight.any()

    isaaclab(tmp_path, "play", *task[:2], "--num_envs", 2, "--checkpoint", run.checkpoint, until="playback is running")
    seen = torch.randn(1, run.policy.observer.size)
    alone = onnxruntime.InferenceSession(run.folder / "exported/policy.onnx").run(None, {"obs": seen.numpy()})[0]
    for actions in (alone, torch.jit.load(run.folder / "exported/policy.pt")(seen).detach()):
        np.testing.assert_allclose(actions, run.policy.actor.mean(seen), atol=1e-5)

    assert cli.main(["export", str(run.folder), "--out", str(tmp_path / "export")]) == 0
    assert_parity(run, OnnxPolicy(tmp_path / "export"), seconds=1)
    capsys.readouterr()
    assert cli.main(["evaluate", str(run.folder), "--episodes", "1", "--threads", "1", "--json"]) == 0
    assert 0 <= json.loads(capsys.readouterr().out)["train"] <= 100


def test_the_papers_task_is_registered_and_trains(tmp_path):
    isaaclab(tmp_path, "train", "--task", "WatchStep-G1", "--num_envs", 4, "--max_iterations", 1, "--seed", 3,
             "env.watchstep.terrain.kinds=[stairs_up]")  # fmt: skip
    run = watchstep.load(newest_run(tmp_path))
    assert (run.env_steps, run.config.seed, run.policy.observer.size) == (4 * 24, 3, 201)
    assert watchstep.train(run.folder, resume=True, steps=97, progress=False).metrics.iteration.tolist() == [1, 2]


def test_train_switches_simulators_refits_and_resumes_on_its_levels(tmp_path):
    config = TINY.override({"sim": "isaac", "ppo.robots": 20, "ppo.rollout_steps": 30, "fpm.refit_every": 3})
    first = watchstep.train(tmp_path, config, steps=2 * 600, progress=False)
    saved = runs.read_checkpoint(first.checkpoint)
    saved["env"]["task"]["terrain.level"][:] = 5
    runs.save_checkpoint(tmp_path, saved)
    metrics = watchstep.train(tmp_path, resume=True, steps=3 * 600, progress=False).metrics
    assert metrics.iteration.tolist() == [1, 2, 3] and metrics.terrain_level.iloc[-1] > 3.5
    assert metrics.refit.notna().tolist() == [False, False, True]


class Waits(TorchDispatchMode):
    """Notes the operations that, on a GPU, would wait for it or copy from the host."""

    NAMES = ("_local_scalar_dense", "nonzero", "masked_select", "lift_fresh", "unique", "equal")

    def __init__(self):
        super().__init__()
        self.found, self.calls = [], 0

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        indices = arguments[1] if "index" in str(operation) and isinstance(arguments[1], list | tuple) else []
        by_mask = any(index is not None and index.dtype == torch.bool for index in indices)
        self.calls += 1
        if by_mask or any(name in str(operation) for name in self.NAMES):
            self.found.append(str(operation))
        return operation(*arguments, **(keywords or {}))


@pytest.mark.parametrize("preset", ["lab", "paper"])
def test_a_step_with_resets_never_waits_for_the_device(preset):
    config = Config.from_preset(preset)
    changes = {"sim": "isaac", "randomisation": config.randomisation, "noise": config.noise}
    with calm_env([make_tile("flat")], 4, config, **changes) as env:
        actions = torch.zeros(4, env.num_actions)
        env.step(actions)
        env.task.episode_steps[0] = env.task.max_steps
        with Waits() as waits:
            done = env.step(actions)[2]
    assert done.tolist() == [True, False, False, False] and waits.calls > 500 and not waits.found


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_without_a_gpu_the_default_device_is_refused_with_the_option_to_add():
    from watchstep.sim.isaac.env import G1Env, LabEnvCfg

    cfg = LabEnvCfg()
    cfg.sim.device = "cuda:0"
    with pytest.raises(InputError, match="--device cpu"):
        G1Env(cfg)


def test_the_number_of_environments_is_isaac_labs_to_set():
    from watchstep.sim.isaac.env import G1Env, LabEnvCfg

    cfg = LabEnvCfg()
    cfg.sim.device, cfg.watchstep["ppo"]["robots"] = "cpu", 64
    with pytest.raises(InputError, match=r"use --num_envs in place of env\.watchstep\.ppo\.robots"):
        G1Env(cfg)


def test_a_reset_with_the_same_seed_gives_the_same_start():
    with calm_env([make_tile("flat")], 4, sim="isaac") as host:
        first, other, again = (host.env.reset(seed=seed)[0]["policy"].clone() for seed in (1, 2, 1))
    assert torch.allclose(first, again, atol=1e-5) and not torch.allclose(first, other, atol=1e-2)


def test_the_environment_cell_runs_twice_in_one_kernel(tmp_path):
    docs = (Path(__file__).parents[1] / "docs/isaac-lab.md").read_text(encoding="utf-8")
    cell = next(block for block in docs.split("```") if "G1Env(cfg)" in block).removeprefix("python")
    cells = [cell, cell, "assert reward.shape == (16,) and reward.isfinite().all()"]
    kernel = {"kernelspec": {"name": "python3", "display_name": "Python", "language": "python"}}
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)), metadata=kernel)
    nbformat.write(notebook, tmp_path / "twice.ipynb")
    done = nbformat.read(execute(tmp_path / "twice.ipynb", tmp_path / "out", {}), 4)
    assert [cell.execution_count for cell in done.cells] == [1, 2, 3]


def test_the_term_is_co_trained_in_a_stock_task_and_then_used_as_a_fixed_model(tmp_path):
    from isaaclab.envs import ManagerBasedRLEnv, mdp
    from isaaclab.managers import SceneEntityCfg
    from own_tasks import BipedCfg

    isaaclab(tmp_path, "train", "--rl_library", "rsl_rl", "--task", "Own", "--external_callback", "own_tasks.register",
             "--num_envs", 16, "--max_iterations", 2)  # fmt: skip
    before, after = (runs.read_tensors(newest_run(tmp_path) / f"model_{i}.pt")["fpm_state_dict"] for i in (0, 1))
    assert after["head.weight"].any() and not before["head.weight"].any()

    cfg = BipedCfg(seed=0)
    cfg.scene.num_envs, cfg.sim.device = 4, "cpu"
    cfg.observations.policy.height_scan.params |= {
        "fpm": str(newest_run(tmp_path) / "model_1.pt"),
        "patch_cells": (3, 3),
    }
    env = ManagerBasedRLEnv(cfg)
    try:
        env.reset()
        pose = torch.cat([env.scene.env_origins, torch.zeros(4, 4)], 1) + torch.tensor([2, 0.7, 2, 0, 0, 0.6, 0.8])
        env.scene["robot"].write_root_link_pose_to_sim_index(root_pose=pose)
        seen = env.step(torch.zeros(4, 29))[0]["policy"][:, -22:].view(4, 2, 11)
        torch.testing.assert_close(env.foothold_term.fpm.state_dict(), after)
        scan, starts = mdp.height_scan(env, SceneEntityCfg("height_scanner")), env.scene["height_scanner"].ray_starts
        for robot, foot in np.ndindex(4, 2):
            cells = (seen[robot, foot, :2] * 10).round() / 10 + torch.cartesian_prod(
                *[torch.tensor([-0.1, 0, 0.1])] * 2
            )
            nearest = torch.cdist(cells, starts.torch[robot, :, :2]).argmin(1)
            torch.testing.assert_close(seen[robot, foot, 2:], scan[robot, nearest])
        assert seen[..., 2:].std(-1).max() > 0.01
    finally:
        env.close()


def test_the_term_starts_under_a_quadrupeds_feet_and_refuses_a_bipeds_model(tmp_path):
    from isaaclab.envs import ManagerBasedRLEnv
    from own_tasks import quadruped_cfg

    cfg = quadruped_cfg(tmp_path)
    cfg.seed, cfg.scene.num_envs, cfg.sim.device = 0, 2, "cpu"
    env = ManagerBasedRLEnv(cfg)
    try:
        env.reset()
        seen = env.step(torch.zeros(2, 4))[0]["policy"][:, -4 * 51 :].view(2, 4, 51)
        np.testing.assert_allclose(seen[0, :, :2], [[0.3, 0.2], [0.3, -0.2], [-0.3, 0.2], [-0.3, -0.2]], atol=1e-3)
        assert env.foothold_term.footstep_frame()["contact"].shape == (2, 4)
        env.foothold_term.cfg.params["fpm"] = watchstep.load("pretrained").checkpoint
        with pytest.raises(InputError, match="no foothold model for 20 inputs and 4 feet"):
            env.foothold_term._model()
    finally:
        env.close()
