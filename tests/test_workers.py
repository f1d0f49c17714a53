"""One run shared out over forked workers."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from helpers import TINY, assert_same_run, final_state

import watchstep
from watchstep.errors import TrainingError
from watchstep.learning.runner import Runner
from watchstep.learning.workers import CHUNK, Workers, worker_count
from watchstep.training import start_runner

SHARED = TINY.override({"threads": 3, "ppo.robots": 100, "ppo.rollout_steps": 16, "steps": 5 * 1600})
pytestmark = pytest.mark.skipif(worker_count(SHARED, 3) == 1, reason="workers are forked only on Linux without CUDA")


def train(folder, config=SHARED, **options):
    return watchstep.train(folder, config, progress=False, **options)


def children(pid):
    return Path(f"/proc/{pid}/task/{pid}/children").read_text().split()


def add_up(workers):
    total = workers.sum(torch.arange(CHUNK + 5.0) * (workers.index + 1))
    return workers.gather(total[[1, -1]].tolist()), workers.merge({"rows": [workers.share(torch.arange(8))]})


def test_sums_reach_every_worker_and_shares_merge_back():
    workers = Workers(3)
    with workers.forked():
        if workers.index:
            workers.serve(workers)
        totals, merged = workers.call(add_up, workers)
    assert totals == [[6, 6 * (CHUNK + 4)]] * 3 and merged["rows"][0].tolist() == list(range(8))


def weights_and_places(runner):
    weights = [runner.policy.weights(), runner.ppo.critic.state_dict(), runner.ppo.learning_rate]
    return runner.workers.gather((weights, runner.task.num_envs, runner.ppo.storage.actions[0, 0]))


def test_workers_act_apart_and_keep_the_same_weights_through_a_refit():
    with start_runner(SHARED, fork=True) as runner:
        rows = [runner.everywhere(Runner.iterate) for _ in range(4)]
        weights, envs, actions = zip(*runner.everywhere(weights_and_places), strict=True)
    assert envs == (34, 33, 33) and rows[-1]["refit"] == 1 and rows[-1]["env_steps"] == 4 * 1600
    torch.testing.assert_close(weights[1:], weights[:1] * 2, rtol=0, atol=0)
    assert (actions[1] - actions[2]).abs().mean() > 0.2 and rows[0]["terrain_level"] == -1


def test_a_shared_run_resumes_exactly_and_with_fewer_workers_too(tmp_path):
    before = children(os.getpid())
    whole = train(tmp_path / "whole")
    train(tmp_path / "parts", stop_at=3 * 1600)
    assert_same_run(whole.folder, train(tmp_path / "parts", resume=True).folder)
    assert children(os.getpid()) == before
    saved = final_state(whole.folder)
    with start_runner(SHARED.override({"threads": 2}), fork=True) as runner:
        runner.everywhere(Runner.load, saved | {"config": SHARED.model_dump(), "wall_s": 0})
        torch.testing.assert_close(runner.everywhere(Runner.save)["env"], saved["env"], rtol=0, atol=0)


@pytest.mark.parametrize(
    ("failure", "message"),
    [
        (lambda values: values * torch.nan, "reward term `slip` is not finite"),
        (lambda values: 1 / 0, "(?s)A worker failed.*ZeroDivisionError"),
        (lambda values: os.kill(os.getpid(), signal.SIGKILL), "was killed"),
    ],
)
def test_a_failure_in_another_worker_is_named_and_the_checkpoint_is_intact(tmp_path, monkeypatch, failure, message):
    iterate = Runner.iterate

    def failing(runner):
        if runner.workers.index == 2 and runner.iteration == 1:
            runner.task.rewards["slip"] = lambda env: failure(env.episode_steps)
        return iterate(runner)

    failing.__module__, failing.__qualname__ = iterate.__module__, iterate.__qualname__
    monkeypatch.setattr(Runner, "iterate", failing)
    with pytest.raises(TrainingError, match=message):
        train(tmp_path, checkpoint_every_s=0)
    assert watchstep.load(tmp_path).iteration == 1


@pytest.mark.parametrize("how", ["Ctrl-C", "kill"])
@pytest.mark.slow
def test_no_worker_outlives_the_command(tmp_path, how):
    (tmp_path / "run.yaml").write_text(SHARED.override({"steps": 1e9}).to_yaml())
    command = [sys.executable, "-m", "watchstep", "train", "--out", "run", "--config", "run.yaml"]
    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE, start_new_session=True) as first:
        table = tmp_path / "run/metrics.csv"
        while first.poll() is None and not (table.exists() and table.read_text().count("\n") > 1):
            time.sleep(0.05)
        assert len(children(first.pid)) == 2
        os.killpg(first.pid, signal.SIGINT) if how == "Ctrl-C" else first.kill()
        printed = first.communicate(timeout=60)[1]  # returns once every worker has let go of the pipe
    assert b"Traceback" not in printed
    assert how == "kill" or (first.returncode, watchstep.load(tmp_path / "run").iteration > 0) == (130, True)
