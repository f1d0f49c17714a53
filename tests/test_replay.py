"""Replaying the task's operations: the same bits as running them, and never of a user's code."""

import pytest
import torch
from helpers import TINY, assert_same_run

import watchstep
from watchstep import registry
from watchstep.task import replay
from watchstep.task.replay import Replayed
from watchstep.training import start_runner

PAPER = watchstep.Config.from_preset("paper").override(
    {key: TINY.model_dump()[key] for key in ("steps", "threads")}
    | {"ppo": {"robots": 32, "hidden": [16], "epochs": 1}, "fpm": {"refit_every": 4, "samples": 1500, "epochs": 1}}
    | {"terrain": {"kinds": ["flat"], "variants": 1}, "steps": 5 * 32 * 24}
)
LANES = TINY.override({"terrain.kinds": ["trenches", "floor"], "ppo.settle_by": 5000, "perception": "hm"})


@pytest.mark.parametrize("config", [TINY, LANES, PAPER], ids=["lab", "lanes", "paper"])
def test_a_run_is_the_same_bit_for_bit_through_refits_and_annealing(config, tmp_path, monkeypatch):
    for calls in (2, 10**9):
        monkeypatch.setattr(replay, "PLAIN_CALLS", calls)
        watchstep.train(tmp_path / str(calls), config, progress=False)
    assert_same_run(*tmp_path.iterdir())


def test_a_recording_does_not_keep_the_terrain_in_memory():
    with start_runner(TINY) as runner:
        for _ in range(4):  # a phase is recorded after some calls, and resets are rare
            runner.iterate()
        graphs = [phase.graph.graph for phase in runner.env.phases.values() if phase.graph]
    constants = [node.output().toIValue() for graph in graphs for node in graph.findAllNodes("prim::Constant")]
    assert len(graphs) >= 4 and max(x.numel() for x in constants if torch.is_tensor(x)) < 20_000


def test_slots_that_share_a_tensor_when_recorded_stay_apart(monkeypatch):
    monkeypatch.setattr(replay, "PLAIN_CALLS", 0)
    state, calls = dict.fromkeys("ab", torch.ones(2)), []

    def step(x):
        calls.append(1)
        state["a"], state["b"] = state["a"] + x, state["b"] * 10
        return {"sum": state["a"] + state["b"]}

    replayed = Replayed(step, [(state, "a"), (state, "b")])
    assert [replayed(torch.full((2,), x))["sum"][0].item() for x in (1.0, 2.0, 3.0)] == [12, 104, 1007]
    assert len(calls) == 1


def test_a_users_term_is_called_in_every_step_and_the_rest_is_replayed():
    before, calls = registry.snapshot(), []

    @watchstep.reward_term
    def counted(env):
        calls.append(1)
        return torch.full((env.num_envs,), float(len(calls)))

    try:
        with start_runner(TINY.override({"rewards.counted": 1})) as runner:
            rows = [runner.iterate() for _ in range(3)]
            assert runner.env.phases["observe"].graph is not None
    finally:
        registry.REWARDS.pop("counted")
        registry.restore(before)
    assert rows[2]["reward/counted"] - rows[1]["reward/counted"] == pytest.approx(24)
