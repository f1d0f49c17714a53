"""What the actor sees, and what only trains it: hints, lanes, the camera's map and the filter on the actions."""

import numpy as np
import pytest
import torch
from helpers import TINY, calm_env, place, stand

import watchstep
from watchstep import Config, make_tile
from watchstep.deploy import OnnxPolicy
from watchstep.graph import standing_inputs
from watchstep.perception.views import METHODS
from watchstep.robot.actions import ActionTerm
from watchstep.task.noise import NoisyMap
from watchstep.terrain import catalog, shapes
from watchstep.training import start_runner


def test_only_the_cells_of_two_patches_can_change_the_exported_targets(pretrained, exported):
    policy, rng = OnnxPolicy(exported), np.random.default_rng(0)
    inputs = {name: values.numpy() for name, values in standing_inputs(pretrained.policy).items()}
    inputs["command"][0, 0], inputs["base_lin_vel"][0, 0], inputs["state"][0, 0] = 0.7, 0.7, 8
    inputs["heights"] += rng.uniform(-0.05, 0.05, inputs["heights"].shape)
    targets, footholds, _ = policy(inputs)
    matter = set()
    for cell in np.ndindex(inputs["heights"].shape[1:]):
        heights = inputs["heights"].copy()
        heights[(0, *cell)] = -2
        if (policy(inputs | {"heights": heights})[0] != targets).any():
            matter.add(cell)
    middles = np.rint((footholds[0] - policy.meta["heights_origin"]) / 0.05).astype(int)
    assert matter == {(i + a, j + b) for i, j in middles for a in range(-3, 4) for b in range(-3, 4)}


def test_every_method_has_the_same_critic_and_hints():
    tile, seen = make_tile("stones", 1), {}
    for name in ("fpm", "fpm1", "hm", "wild", "blind", "glad"):
        with calm_env([tile], config=Config(perception=name)) as env:
            seen[name] = place(env, stand(env, [[0.9, 0.3]]))["critic"]
    assert len(METHODS) == 12 and seen["fpm"][0, -18:].abs().sum() > 0
    for critic in seen.values():
        torch.testing.assert_close(critic, seen["fpm"])


def test_a_method_without_footholds_gets_its_hints_from_a_model_that_is_refitted_and_stored(tmp_path):
    run = watchstep.train(tmp_path / "run", TINY, perception="hm", progress=False)
    background = watchstep.load(run.publish(tmp_path / "published")).policy.observer.background
    assert run.metrics.refit.sum() == 2 and background.fitted and background.fpm.head.weight.any()
    with pytest.raises(watchstep.InputError, match="no foothold model"):
        _ = run.fpm


def test_the_hints_head_learns_and_is_no_part_of_the_action():
    with start_runner(TINY) as runner:
        losses = [runner.iterate()["loss/auxiliary"] for _ in range(3)]
        actor, observed = runner.policy.actor, runner.env.get_observations()["policy"].clone()
        before, actor.hint_head = actor.mean(observed), None
        assert losses[2] < 0.9 * losses[0] and torch.equal(actor.mean(observed), before)


def test_the_filter_keeps_its_share_of_the_last_action():
    actions = ActionTerm(Config().override({"robot.smoothing": 0.25}))
    assert actions.joint_action(torch.ones(1, 13), torch.zeros(1), -torch.ones(1, 12)).tolist() == [[0.5] * 12]


def test_on_a_lane_robots_start_along_it_and_are_steered_to_its_middle():
    with calm_env([make_tile("beam")], 200, **{"commands": {"stand": 0, "turn": 0, "pause": 0}}) as env:
        task = env.task
        assert task.env.heading[0].min() > 0.95 and task.env.base_pos_w[:, 1].abs().max() <= 0.06
        task.observe(stand(env, [[0, 0.2]] * 200))
    vx, vy, yaw_rate = task.env.command.T
    assert 0.4 <= vx.min() < vx.max() <= 1 and not vy.any() and yaw_rate.tolist() == pytest.approx([-0.2] * 200)


def test_the_camera_sees_no_hole_and_nothing_just_behind_an_edge():
    tile = shapes.walkway(10, [(0.3, 0.7, 2, 0), (0, 3, 2, -0.6)], None)  # a gap from x = 1 to 1.3, a drop at 2
    with calm_env([tile], 2, noise={"faulty_every": 1, "camera": True}) as env:
        task = env.task
        task.commands.hold(torch.tensor([[0.5, 0, 0]] * 2))
        task.observe(stand(env, [[0.5, 0], [1.5, 0]]))
        task.events.map_faults.zero_()
        x = torch.tensor([[0.45, 0.6, 0.7, 0.85], [0.45, 0.55, 0.6, 0.9]])
        heights = NoisyMap(task.env, task.events, task.rng)(x, torch.zeros_like(x)) + task.env.base_pos_w[:, 2:]
    # From 1.25 m up and 0.5 m before it, an edge 0.6 m high hides the next 0.24 m.
    np.testing.assert_allclose(heights, [[0, np.nan, np.nan, 0], [0, np.nan, np.nan, -0.6]], atol=1e-5)


def test_the_default_mix_has_none_of_the_unseen_kinds():
    assert not catalog.resolve(Config().terrain.kinds).keys() & catalog.UNSEEN.keys()
