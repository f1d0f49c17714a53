import math

import numpy as np
import pytest
import torch
from helpers import calm_env

from watchstep import Config, make_tile
from watchstep.config import STEP_DT, CommandConfig
from watchstep.errors import TrainingError
from watchstep.evaluation.trials import Trials, run_trials
from watchstep.frames import rotate
from watchstep.perception.observer import Observer
from watchstep.robot import g1
from watchstep.task.commands import Commands
from watchstep.task.curriculum import Course, Curriculum
from watchstep.task.rewards import TERMS
from watchstep.task.state import Dice, RobotState
from watchstep.task.task import Task
from watchstep.terrain.benchmarks import corridor_tile
from watchstep.terrain.catalog import TERRAINS

FLAT = make_tile("flat")
PAPER = Config.from_preset("paper")


def hold_still(env, steps):
    for _ in range(steps):
        env.advance(torch.zeros(env.num_envs, env.num_actions))


@pytest.mark.parametrize(("config", "body"), [(Config(), "lab"), (Config(), "full"), (PAPER, "full")])
def test_an_action_moves_the_joint_of_its_name(config, body):
    joints = g1.driven_joints(config.robot)
    with calm_env([FLAT], joints + 1, config, robot={"body": body, "step_lift": 0}) as env:
        state = env.task.standing(torch.arange(joints + 1), torch.zeros(joints + 1, 2), torch.zeros(joints + 1))
        state.base_pos_w[:, 2] = 5
        env.physics.place(torch.arange(joints + 1), state)
        for _ in range(8):
            env.advance(0.4 * torch.eye(joints + 1, joints))
        model = env.physics.models[0]
        by_name = [1 + model.joint(name).qposadr[0] for name in g1.JOINT_NAMES[:joints]]
        moved = env.physics.state[:joints, by_name] - env.physics.state[joints, by_name]
    assert moved.argmax(axis=1).tolist() == list(range(joints))
    assert moved.diagonal().min() > 0.04


def test_the_feet_carry_the_weight_and_a_shin_counts_as_a_body_contact():
    with calm_env([FLAT], 2) as env:
        state = env.task.standing(torch.arange(2), torch.zeros(2, 2), torch.zeros(2))
        state.base_pos_w[1, 2], state.joint_pos[1, [3, 9]] = 0.44, 1.9
        env.physics.place(torch.arange(2), state)
        env.task.commands.hold(torch.zeros(2, 3))
        env.observe()
        hold_still(env, 1)
        assert env.task.now.state.body_contacts.gt(0).tolist() == [False, True]
        hold_still(env, 19)
        np.testing.assert_allclose(env.task.now.state.foot_force_w[0, :, 2], g1.MASS * 9.81 / 2, rtol=0.1)
        assert env.task.now.sole_gap[0].abs().max() < 0.005


@pytest.mark.parametrize("robot", [{"body": "lab", "substeps": 2}, {"body": "full", "substeps": 4}])
def test_a_hard_landing_does_not_sink_tunnel_or_overflow(robot):
    tiles = [make_tile(name, 1.0) for name in TERRAINS]
    count, rng = 8 * len(tiles), np.random.default_rng(0)
    with calm_env(tiles, count, robot=robot) as env:
        everyone, xy = torch.arange(count), torch.tensor(rng.uniform(1.5, 3, (count, 2))).float()
        state = env.task.standing(everyone, xy, torch.tensor(rng.uniform(-3, 3, count)).float())
        state.lin_vel_w[:, 2] = -3.5  # a drop of 0.6 m
        env.physics.place(everyone, state)
        env.task.commands.hold(torch.zeros(count, 3))
        env.observe()
        for _ in range(14):
            hold_still(env, 1)
            now, shifts = env.task.now, torch.linspace(-0.04, 0.04, 3)
            x, y, z = now.soles_w.unbind(-1)
            lowest_near = torch.stack([now.ground(x + dx, y + dy) for dx in shifts for dy in shifts]).amin(0)
            depth = (lowest_near - z).flatten(1).amax(1)
            assert depth.max() < 0.055  # contacts are soft, and the foot covers 7 cm in a control step
            assert not env.task.exploded.any()
        assert depth.max() < 0.025 and depth.median() < 0.005
        assert not any(data.warning.number.any() for data in env.physics.datas)


def test_an_exploded_robot_is_reset_and_counted_and_many_stop_the_run():
    with calm_env([FLAT], 20) as env:
        env.physics.state[3, 40] = np.nan
        observations, reward, done, extras = env.step(torch.zeros(20, 12))
        assert (extras["exploded"], done.nonzero()[:, 0].tolist()) == (1, [3])
        assert all(values.isfinite().all() for values in (reward, *observations.values()))
        assert env.step(torch.zeros(20, 12))[3]["exploded"] == 0
        env.physics.state[:10, 40] = np.inf
        with pytest.raises(TrainingError, match="physics state of 10 of 20"):
            env.step(torch.zeros(20, 12))


def test_rewards_and_observations_are_finite_over_a_gap_at_a_wall_and_off_the_tile():
    every_term = {"rewards": dict.fromkeys(TERMS, 1.0)}
    with calm_env([corridor_tile("gaps", "straight")], 3, **every_term) as env:
        state = env.task.standing(torch.arange(3), torch.zeros(3, 2), torch.zeros(3))
        state.base_pos_w[:, :2] = torch.tensor([[1.15, 0], [0, 0.4], [30.0, 0]])
        env.physics.place(torch.arange(3), state)
        assert all(values.isfinite().all() for values in env.observe().values())
        assert env.step(torch.zeros(3, 12))[3]["reward_terms"].isfinite().all()


def test_the_papers_rewards_by_hand():
    with calm_env([FLAT], config=PAPER) as env:
        task = env.task
        state = task.standing(torch.tensor([0]), torch.zeros(1, 2), torch.tensor([math.pi / 2]))
        task.commands.hold(torch.tensor([[0.8, 0, 0.5]]))
        task.observe(state)
        task.act(torch.full((1, 29), 0.1))
        joints = state.joint_pos.clone()
        joints[0, [12, 15]] += torch.tensor([0.1, -0.3])
        task.judge(state._replace(lin_vel_w=torch.tensor([[0, 0.3, 0.2]]), joint_pos=joints))
        total, terms = task.reward()
    terms = dict(zip(task.terms, terms.tolist(), strict=True))
    expected = {"track_velocity": math.exp(-1), "track_yaw_rate": math.exp(-1), "vertical_velocity": -0.02,
                "action_rate": -0.0029, "waist_deviation": -0.1, "arm_deviation": -0.03, "stand_pose": 0}  # fmt: skip
    assert {name: terms[name] for name in expected} == pytest.approx(expected, abs=1e-6)
    assert total.item() == pytest.approx(sum(terms.values()) * 0.02, abs=1e-6)


def test_the_assist_fades_from_half_the_weight_to_nothing_at_level_four():
    with calm_env([FLAT], config=PAPER, randomisation={"assist": 0.5}) as env:
        lift = [env.task.disturbances.torso_force(torch.tensor(level))[0, 2].item() for level in (0.0, 2.0, 4.0)]
        assert lift == pytest.approx([163.5, 81.8, 0], abs=0.1)
        env.physics.state[0, 3] = 5
        env.task.course.mean_level = lambda: torch.tensor(0.0)
        hold_still(env, 10)
        assert env.task.now.state.lin_vel_w[0, 2].item() == pytest.approx(-9.81 / 2 * 0.2, rel=0.05)


def test_delay_holds_the_old_target_for_its_physics_steps():
    with calm_env([FLAT], 3, robot={"step_lift": 0}) as env:
        env.physics.place(torch.arange(3), env.task.standing(torch.arange(3), torch.zeros(3, 2), torch.zeros(3)))
        env.physics.state[:, 3] = 5
        env.task.disturbances.delay[:] = torch.tensor([0, 2, 4])
        env.advance(torch.ones(3, 12))
        speed = env.task.now.state.joint_vel[:, 3]
    assert speed[0] > speed[1] > 0.5 and abs(speed[2]) < 1e-4


def test_commands_cover_all_directions_turning_and_standing():
    commands = Commands(CommandConfig(), 4000, Dice(0, "cpu"))
    commands.draw(torch.arange(4000), torch.zeros(4000))
    commands.refresh(torch.zeros(4000))
    vx, vy, yaw_rate = commands.value.T
    np.testing.assert_allclose(
        [commands.value.amin(0), commands.value.amax(0)], [[-1, -0.5, -1], [1, 0.5, 1]], atol=0.01
    )
    on_the_spot = (vx == 0) & (vy == 0)
    assert (on_the_spot & (yaw_rate == 0)).float().mean() == pytest.approx(0.086, abs=0.015)
    assert (on_the_spot & (yaw_rate != 0)).float().mean() == pytest.approx(0.054, abs=0.015)


@pytest.mark.parametrize("preset", ["lab", "paper"])
@pytest.mark.parametrize("commands", [{}, {"max_vx": 0.25, "max_vy": 0.15, "hurry": 0}])
def test_a_robot_that_tracks_perfectly_reaches_the_top_level(preset, commands):
    """A scripted host, in which every robot glides exactly as commanded. It skips 10 control steps at a time."""
    config = Config.from_preset(preset).override({"terrain.kinds": "flat", "ppo.robots": 16, "commands": commands})
    task = Task(config, Observer(config), Curriculum(config), seed=0)
    state, top = task.reset(torch.arange(16)), torch.zeros(16, dtype=torch.bool)
    task.observe(state, critic=False)
    for _ in range(8000):
        yaw = torch.atan2(task.now.sin, task.now.cos) + task.command[:, 2] * 10 * STEP_DT
        velocity = torch.stack([*rotate(*task.command.T[:2], yaw.cos(), yaw.sin()), 0 * yaw], dim=1)
        quat = torch.stack([(yaw / 2).cos(), 0 * yaw, 0 * yaw, (yaw / 2).sin()], dim=1)
        state = state._replace(
            base_pos_w=state.base_pos_w + velocity * 10 * STEP_DT, base_quat=quat, lin_vel_w=velocity
        )
        task.age += 9
        task.commands.steps_left -= 9
        for distance in (task.commanded, task.covered):
            distance += 9 * velocity.norm(dim=1) * STEP_DT
        fell, finished = task.judge(state)
        assert not fell.any()
        if len(ids := finished.nonzero()[:, 0]):
            before = task.course.level.clone()
            state = RobotState(*(old.index_copy(0, ids, new) for old, new in zip(state, task.reset(ids), strict=True)))
            assert (task.course.level >= before)[before < 9].all()
        task.observe(state, critic=False)
        top |= task.course.level == 9
        if top.all():
            break
    assert top.all()


def test_falling_early_or_dawdling_moves_a_robot_down_and_standing_does_not():
    course = Curriculum(Config().override({"terrain.kinds": "flat", "ppo.robots": 4}))
    course.level[:] = 3
    reach, commanded = torch.tensor([3.0, 3.0, 1.0, 0.5]), torch.tensor([5.0, 8.0, 5.0, 0.0])
    course.advance(torch.arange(4), reach, reach, commanded, torch.tensor([False, True, False, False]), Dice(0, "cpu"))
    assert course.level.tolist() == [4, 2, 2, 3]


def test_the_pretrained_policy_stands_without_marching_and_follows_every_direction(pretrained):
    command = np.array([[0, 0, 0], [0.8, 0, 0], [-0.5, 0, 0], [0, 0.4, 0], [0, -0.4, 0], [0, 0, 0.8]], dtype=float)
    trials = Trials(Course.of({"flat": [make_tile("flat", size=20)]}, 6), np.zeros((6, 3)), command, 6.0)
    motion = run_trials(pretrained, trials, threads=1, record=True)
    assert np.isnan(motion.fell_at).all()
    assert not motion.data.touchdowns()[50:, 0].any()
    np.testing.assert_allclose(motion.data.velocity[100:].mean(0), command[:, :2], atol=0.12)
    cos, sin = motion.data.heading[:, 5].T.numpy()
    assert np.unwrap(np.arctan2(sin, cos))[-1] / 6 == pytest.approx(0.8, abs=0.15)
