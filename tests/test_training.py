import errno
import logging
import os
import pickle
import shutil
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import TINY, assert_same_run, final_state
from rsl_rl.algorithms import PPO
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import watchstep
from watchstep import Config, InputError
from watchstep.errors import TrainingError
from watchstep.learning import ranks, runs
from watchstep.learning.muon import MuonAdam, orthogonalise
from watchstep.learning.refit import Refitter
from watchstep.learning.runner import Runner
from watchstep.training import start_runner

ITERATION = TINY.steps_per_iteration


def train(folder, config=TINY, **options):
    return watchstep.train(folder, config, progress=False, **options)


def test_a_run_folder(tiny_run):
    metrics = tiny_run.metrics
    assert metrics.iteration.tolist() == list(range(1, 9))
    assert metrics.env_steps.tolist() == [ITERATION * i for i in range(1, 9)]
    assert metrics[["wall_s", "mean_reward", "terrain_level"]].notna().all().all()
    assert metrics.terrain_level[0] == -1
    assert metrics.refit.dropna().to_dict() == {3: 1, 7: 1}
    assert Config.load(tiny_run.folder / "config.yaml") == TINY
    events = EventAccumulator(str(tiny_run.folder)).Reload().Scalars("mean_reward")
    np.testing.assert_allclose([event.value for event in events], metrics.mean_reward, rtol=1e-5)


def test_footholds_are_fixed_until_the_first_refit_which_changes_only_the_weights():
    with start_runner(TINY) as runner:
        assert isinstance(runner.ppo, PPO)
        for _ in range(3):
            runner.iterate()
        runner.collect()
        np.testing.assert_allclose(runner.task.observation.centres, [[[0, 0.1], [0, -0.1]]] * 32)
        refitter, random_state = runner.ppo.refitter, torch.get_rng_state()
        assert refitter.refit_if_due(4)["refit"] == 1
        assert torch.equal(torch.get_rng_state(), random_state)
        assert refitter.fpm(runner.task.observation.fpm_inputs).std(0).min() > 1e-3
        assert not refitter.frames and not refitter.fpm.head.weight.requires_grad


@pytest.mark.parametrize("gait", ["standing", "airborne", "chattering"])
def test_too_few_steps_keep_the_previous_model_and_say_so(gait, walking, pretrained, caplog):
    fpm = watchstep.FootholdModel(walking.inputs.shape[-1], config=pretrained.config.fpm).fix()
    refitter = Refitter(fpm, dict, 120, 16, seed=0)
    for t in range(150):
        down = {"standing": True, "airborne": False, "chattering": t % 5 < 3}[gait]
        frame = {name: values[t] for name, values in vars(walking).items() if torch.is_tensor(values)}
        refitter.frames.append(frame | {"contact": torch.full_like(frame["contact"], down)})
    with caplog.at_level(logging.WARNING):
        assert refitter.refit_if_due(pretrained.config.fpm.refit_every) == {"refit": 0}
    assert "Keeping the previous foothold model" in caplog.text
    assert not fpm.head.weight.any()


@pytest.mark.parametrize("stop", [2, 4, 7])
def test_a_resumed_run_is_bit_identical(tmp_path, tiny_run, stop):
    train(tmp_path, steps=stop * ITERATION)
    torch.manual_seed(stop)
    train(tmp_path, None, resume=True, steps=TINY.steps)
    assert_same_run(tmp_path, tiny_run.folder)


def test_the_paper_preset_resumes_exactly_too(tmp_path):
    paper = Config.from_preset("paper").override(
        {"threads": 2, "steps": 3 * 16 * 24, "terrain.kinds": "rough", "ppo": {"robots": 16, "epochs": 1}}
    )
    train(tmp_path / "whole", paper)
    train(tmp_path / "parts", paper, steps=1)
    train(tmp_path / "parts", paper, resume=True)
    assert_same_run(tmp_path / "whole", tmp_path / "parts")


@pytest.mark.slow
def test_killed_at_random_moments_under_other_hash_seeds_it_ends_the_same(tmp_path, tiny_run):
    (tmp_path / "tiny.yaml").write_text(TINY.override({"checkpoint_every_s": 0.1}).to_yaml())
    folder = tmp_path / "run"
    command = [
        sys.executable,
        "-m",
        "watchstep",
        "train",
        "--out",
        folder,
        "--config",
        tmp_path / "tiny.yaml",
        "--resume",
    ]
    for hash_seed, rows in (("1", 3), ("2", 6)):
        with subprocess.Popen(
            command, env=os.environ | {"PYTHONHASHSEED": hash_seed}, stderr=subprocess.DEVNULL
        ) as child:
            while child.poll() is None and not (
                (folder / "metrics.csv").exists() and len(runs.read_metrics(folder)) >= rows
            ):
                time.sleep(0.01)
            child.kill()
        assert watchstep.load(folder).iteration <= 8
    with (folder / "metrics.csv").open("a") as table:
        table.write("7,53")  # half a row
    train(folder, resume=True)
    assert_same_run(folder, tiny_run.folder)
    assert [e.step for e in EventAccumulator(str(folder)).Reload().Scalars("mean_reward")] == list(range(1, 9))


def test_a_full_disk_leaves_the_last_checkpoint_and_resumes(tmp_path, tiny_run, monkeypatch):
    def fill_the_disk(row):
        def no_space(descriptor):
            if os.fstat(descriptor).st_size > 50_000:
                os.ftruncate(descriptor, 1000)
                raise OSError(errno.ENOSPC, "No space left on device")

        if row["iteration"] == 3:
            monkeypatch.setattr(os, "fsync", no_space)

    with pytest.raises(OSError, match="No space"):
        train(tmp_path, checkpoint_every_s=0, on_iteration=fill_the_disk)
    monkeypatch.undo()
    assert watchstep.load(tmp_path).iteration == 3
    assert not list(tmp_path.glob("*.partial"))
    train(tmp_path, resume=True)
    assert_same_run(tmp_path, tiny_run.folder)


def test_an_interrupted_cell_saves_its_work_and_leaks_nothing(tmp_path, tiny_run):
    def threads():
        return len(os.listdir("/proc/self/task")) if os.path.isdir("/proc/self/task") else threading.active_count()

    def interrupt(row):
        signal.raise_signal(signal.SIGINT)

    handler, random_state, counts = signal.getsignal(signal.SIGINT), torch.get_rng_state(), []
    for iteration in range(1, 6):  # the fourth has a refit
        with pytest.raises(KeyboardInterrupt):
            train(tmp_path, resume=True, threads=2, on_iteration=interrupt)
        assert watchstep.load(tmp_path).iteration == iteration
        counts.append(threads())
    assert counts[-1] <= counts[0]
    assert signal.getsignal(signal.SIGINT) is handler
    assert torch.equal(torch.get_rng_state(), random_state) and torch.get_num_threads() == 1


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_in_the_middle_of_a_refit_lets_it_finish(tmp_path, tiny_run, monkeypatch, number):
    loss = watchstep.FootholdModel.loss
    monkeypatch.setattr(watchstep.FootholdModel, "loss", lambda *args: signal.raise_signal(number) or loss(*args))
    before = signal.signal(number, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        train(tmp_path)
    signal.signal(number, before)
    monkeypatch.undo()
    assert watchstep.load(tmp_path).iteration == 4
    train(tmp_path, resume=True)
    assert_same_run(tmp_path, tiny_run.folder)


@pytest.mark.slow
def test_two_processes_end_a_refit_with_the_same_weights_and_can_resume(tmp_path):
    script = """
import os, pathlib, sys, torch, watchstep
from watchstep.learning.runner import Runner
from helpers import TINY
folder, rank = pathlib.Path(sys.argv[1]), int(os.environ["RANK"])

def update(runner, update=Runner.update):
    row = update(runner)
    weights = [runner.ppo.refitter.fpm.state_dict(), runner.ppo.actor.state_dict(), runner.task.state.base_pos_w]
    torch.save(weights, folder / f"{rank}_{runner.iteration}.pt")
    return row

Runner.update = update
torch.distributed.init_process_group("gloo", (folder / "meeting").as_uri(), world_size=2, rank=rank)
for iterations in (2, 4):
    steps = 2 * iterations * TINY.steps_per_iteration
    assert watchstep.train(folder / "run", TINY, steps=steps, resume=True, progress=False).iteration == iterations
"""
    shared = os.environ | {"WORLD_SIZE": "2", "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    children = [
        subprocess.Popen(
            [sys.executable, "-c", script, tmp_path], env=shared | {"RANK": rank}, cwd=Path(__file__).parent
        )
        for rank in "01"
    ]
    assert [child.wait(120) for child in children] == [0, 0]
    before, first, second = (torch.load(tmp_path / f"{name}.pt") for name in ("1_3", "0_4", "1_4"))
    torch.testing.assert_close(first[:2], second[:2], rtol=0, atol=0)
    assert second[0]["head.weight"].any() and not before[0]["head.weight"].any()
    assert not torch.equal(first[2], second[2])
    assert watchstep.load(tmp_path / "run").metrics.env_steps.tolist() == [2 * ITERATION * i for i in range(1, 5)]


@pytest.mark.parametrize(("gpus", "backend"), [(0, "gloo"), (1, "gloo"), (2, "cpu:gloo,cuda:nccl")])
def test_two_processes_use_nccl_only_with_a_gpu_each(gpus, backend, monkeypatch):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: gpus > 0)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    assert ranks.backend() == backend


def test_a_missing_gpu_or_isaac_lab_is_refused_before_any_work(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    for change, message in (({"device": "cuda"}, "finds no GPU"), ({"sim": "isaac"}, r'pip install "\.\[isaac\]"')):
        with pytest.raises(InputError, match=message):
            train(tmp_path / "run", **change)
    assert not (tmp_path / "run").exists()


def test_training_anneals_between_a_fifth_of_the_way_and_the_end():
    with start_runner(TINY.override({"ppo.settle_by": 1000})) as runner:
        schedule = []
        for runner.env_steps in (200, 600, 5000):
            runner.anneal()
            schedule.append(
                [runner.ppo.desired_kl, runner.ppo.entropy_coef, runner.ppo.gamma, 4 * runner.task.annealing]
            )
    half_way = [0.03 / 10**0.5, 0.0025, 1 - 0.02 / 2**0.5, 2]
    np.testing.assert_allclose(schedule, [[0.03, 0.005, 0.98, 0], half_way, [0.003, 0, 0.99, 4]])


def poison_reward(runner, monkeypatch):
    runner.task.rewards["slip"] = lambda env: torch.full((env.num_envs,), torch.nan)
    runner.env.phases["reward"] = runner.task.replayed(runner.task.reward)  # as at the start, with a user's term


def poison_std(runner, monkeypatch):
    runner.ppo.actor.distribution.log_std_param.data[2] = torch.nan


def poison_gradient(runner, monkeypatch):
    runner.ppo.actor.mlp[0].weight.register_hook(lambda gradient: gradient * torch.inf)


def poison_loss(runner, monkeypatch):
    runner.ppo.value_loss_coef = float("nan")


def poison_observation(runner, monkeypatch):
    runner.task.noise.widths[0] = torch.inf


@pytest.mark.parametrize(
    ("poison", "named"),
    [(poison_reward, "reward term `slip`"), (poison_std, "action std"), (poison_gradient, "actor's gradient"),
     (poison_loss, "value loss"), (poison_observation, "`policy` observation")],
)  # fmt: skip
def test_a_nan_stops_the_run_by_name_with_the_checkpoint_intact(tmp_path, monkeypatch, poison, named):
    iterate = Runner.iterate

    def poisoned(runner):
        if runner.iteration == 2:
            poison(runner, monkeypatch)
        return iterate(runner)

    monkeypatch.setattr(Runner, "iterate", poisoned)
    with pytest.raises(TrainingError, match=named):
        train(tmp_path, checkpoint_every_s=0)
    run = watchstep.load(tmp_path)
    assert run.iteration == 2 and all(weight.isfinite().all() for weight in run.policy.parameters())


def test_an_existing_run_is_never_overwritten(tmp_path, tiny_run):
    folder = shutil.copytree(tiny_run.folder, tmp_path / "run")
    before = {path.name: path.read_bytes() for path in folder.iterdir() if path.name != ".lock"}
    with pytest.raises(InputError, match="--resume"):
        train(folder)
    with pytest.raises(InputError, match="has seed = 0, and cannot resume with 1"):
        train(folder, resume=True, seed=1)
    assert train(folder, None, resume=True).iteration == 8
    assert {path.name: path.read_bytes() for path in folder.iterdir() if path.name != ".lock"} == before


def test_checkpoints_that_isaac_lab_saved_are_not_pruned(tmp_path, tiny_run):
    folder = shutil.copytree(tiny_run.folder, tmp_path / "run")
    torch.save(final_state(folder), folder / "model_1.pt")
    train(folder, resume=True, steps=12 * ITERATION, checkpoint_every_s=0)
    assert [path.stem for path in runs.checkpoints(folder)] == ["model_1", "model_10", "model_11", "model_12"]


def test_two_trainings_cannot_share_a_folder(tmp_path):
    def intrude(row):
        with pytest.raises(InputError, match="Another process is training"):
            train(tmp_path, resume=True)

    assert train(tmp_path, steps=1, on_iteration=intrude).iteration == 1


def test_another_seed_is_another_run(tmp_path, tiny_run):
    assert train(tmp_path, seed=1, steps=1).metrics.mean_reward[0] != tiny_run.metrics.mean_reward[0]


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return (open, (str(self.path), "w"))


def test_foreign_truncated_and_newer_checkpoints_name_their_cause_and_run_nothing(tmp_path, tiny_run):
    good, path = runs.checkpoints(tiny_run.folder)[-1].read_bytes(), tmp_path / "model_1.pt"
    writers = [
        ("could run code", lambda: torch.save({"config": Trap(tmp_path / "sprung")}, path)),
        ("not a checkpoint", lambda: path.write_bytes(pickle.dumps(Trap(tmp_path / "sprung")))),
        ("truncated", lambda: path.write_bytes(good[: len(good) // 2])),
        ("damaged", lambda: path.write_bytes(good[:30_000] + b"x" * 2000 + good[32_000:])),
        ("no format version", lambda: torch.save({"model_state_dict": {}}, path)),
        ("newer than this release", lambda: torch.save({"format_version": 99}, path)),
        ("does not hold the networks", lambda: torch.save(final_state(tiny_run.folder) | {"config": {}}, path)),
    ]
    for cause, write in writers:
        write()
        with pytest.raises(InputError, match=cause):
            watchstep.load(tmp_path)
    assert not (tmp_path / "sprung").exists()


def test_a_published_run_is_small_and_acts_the_same(tmp_path, tiny_run):
    copy = watchstep.load(tiny_run.publish(tmp_path / "small"))
    torch.testing.assert_close(copy.policy.state_dict(), tiny_run.policy.state_dict(), rtol=0, atol=0)
    with pytest.raises(InputError, match="without the state that --resume needs"):
        train(tmp_path / "small", resume=True)
    assert sum(path.stat().st_size for path in runs.PRETRAINED.iterdir()) < 3e6


def test_muon_steps_along_the_polar_factor():
    gradient = torch.randn(12, 30, generator=torch.Generator().manual_seed(0))
    u, _, v = torch.linalg.svd(gradient, full_matrices=False)
    assert torch.cosine_similarity(orthogonalise(gradient, torch.float32).flatten(), (u @ v).flatten(), dim=0) > 0.97
    ours, theirs = torch.zeros(12, 30, requires_grad=True), torch.zeros(12, 30, requires_grad=True)
    optimizers = (
        MuonAdam([ours], [], 0.01, torch.float32),
        torch.optim.Muon(
            [theirs], 0.01, 0, ns_coefficients=(1.875, -1.25, 0.375), ns_steps=8, adjust_lr_fn="match_rms_adamw"
        ),
    )
    for step in range(3):
        ours.grad, theirs.grad = gradient.roll(step), gradient.roll(step)
        for optimizer in optimizers:
            optimizer.step()
    assert (ours - theirs).norm() < 0.11 * theirs.norm()  # with those coefficients, torch's converges to the factor
