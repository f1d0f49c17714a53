import numpy as np
import pytest
import torch
from helpers import TINY, calm_env, hold_still, place, stand

from watchstep import Config, make_tile
from watchstep.config import NO_REWARDS, STEP_DT, CommandConfig
from watchstep.errors import TrainingError
from watchstep.evaluation.trials import Trials, run_trials
from watchstep.frames import rotate
from watchstep.learning.runner import new_policy, new_task
from watchstep.perception.observer import Observer
from watchstep.sim import open_env
from watchstep.sim.mujoco.batch import Loop
from watchstep.task.buffers import RandomStream
from watchstep.task.commands import Commands
from watchstep.task.curriculum import Curriculum, Episodes, TileAssignment
from watchstep.task.rewards import TERMS
from watchstep.task.task import Task
from watchstep.terrain import shapes
from watchstep.terrain.benchmarks import corridor_tile
from watchstep.terrain.catalog import TERRAINS
from watchstep.training import start_runner

FLAT = make_tile("flat")
PAPER = Config.from_preset("paper")


@pytest.mark.parametrize("robot", [{"body": "lab", "substeps": 2}, {"body": "full", "substeps": 4}])
def test_a_hard_landing_does_not_sink_tunnel_or_overflow(robot):
    tiles = [make_tile(name, 1.0) for name in TERRAINS]
    count, rng = 8 * len(tiles), np.random.default_rng(0)
    with calm_env(tiles, count, robot=robot) as env:
        state = stand(env, rng.uniform(1.5, 3, (count, 2)), rng.uniform(-3, 3, count))
        state.lin_vel_w[:, 2] = -3.5  # a drop of 0.6 m
        place(env, state)
        for _ in range(14):
            hold_still(env, 1)
            now, shifts = env.task.env, torch.linspace(-0.04, 0.04, 3)
            x, y, z = now.soles_pos_w.unbind(-1)
            lowest_near = torch.stack([now.terrain_height(x + dx, y + dy) for dx in shifts for dy in shifts]).amin(0)
            depth = (lowest_near - z).flatten(1).amax(1)
            assert depth.max() < 0.055  # contacts are soft, and the foot covers 7 cm in a control step
            assert not env.task.exploded.any()
        assert depth.max() < 0.025 and depth.median() < 0.005
        assert not env.physics.batch.warning.any()


def test_an_exploded_robot_is_reset_and_counted_and_many_stop_the_run():
    with start_runner(TINY) as runner:
        runner.env.physics.qvel[3, 7] = np.nan
        assert runner.iterate()["exploded"] == 1
        assert runner.ppo.storage.dones[0, 3] and runner.iterate()["exploded"] == 0
        runner.env.physics.qvel[:10, 7] = np.inf
        with pytest.raises(TrainingError, match="physics state of 10 of 32"):
            runner.iterate()


@pytest.mark.parametrize("config", [TINY, TINY.override({"perception": "naive"}), PAPER], ids=["lab", "naive", "paper"])
def test_the_tasks_phases_stay_on_their_device_and_read_nothing_back(config, monkeypatch):
    """Tensors on torch's meta device have no values: reading one, or mixing in one from the CPU, is an error."""
    monkeypatch.setattr(
        RandomStream, "__init__", lambda self, seed, device: vars(self).update(generator=None, device=device)
    )
    config = config.override({"ppo.robots": 8, "terrain.kinds": "flat", "rewards": {"slip": -1, "torque": -1}})
    task = Task(config, Observer(config), Curriculum(config), seed=0, device="meta")
    state = task.reset(task.nobody)
    task.observe(state)
    task.act(torch.zeros(8, task.actions.outputs, device="meta"))
    outputs = [*task.terminate(state), task.reward()[0], task.events.push(), *task.reset(task.nobody)]
    outputs += [*task.observe(state).values(), *task.footstep_frame().values()]
    assert {(output.device.type, len(output)) for output in outputs} == {("meta", 8)}


def test_rewards_and_observations_are_finite_over_a_gap_at_a_wall_and_off_the_tile():
    every_term = {"rewards": dict.fromkeys(NO_REWARDS, 1.0)}
    with calm_env([corridor_tile("gaps", "straight")], 3, **every_term) as env:
        state = stand(env)
        state.base_pos_w[:, :2] = torch.tensor([[1.15, 0], [0, 0.4], [30.0, 0]])
        assert all(values.isfinite().all() for values in place(env, state).values())
        assert env.step(torch.zeros(3, 13))[3]["report"]["reward_terms"].isfinite().all()


def test_on_stairs_the_rewards_ask_for_no_more_than_a_sensible_speed():
    tiles = [shapes.stairs(10, 0.2, 0.2), shapes.stairs(10, -0.2, 0.2), shapes.moat(10, 0, 1.2, 2), FLAT]
    with calm_env(tiles, 8) as env:
        state = stand(env, [[2.1, 0]] * 8)
        env.task.commands.hold(torch.tensor([[1.0, 0, 0]] * 4 + [[-1.0, 0, 0], [0.3, 0, 0]] * 2))
        env.task.observe(state)
        for _ in range(60):
            env.task.terminate(state)
    np.testing.assert_allclose(env.task.env.target_velocity_h[:6, 0], [0.56, 0.56, 1, 1, -0.28, 0.3], atol=1e-3)


def test_some_robots_get_a_real_mappers_faults_and_the_critic_none():
    with calm_env([make_tile("stairs_up", 0.5)], 400, noise={"faulty_every": 4}, perception="hm") as env:
        critic = place(env, stand(env, [[0.613, 0.21]] * 400))["critic"]
        heights = env.task.observation.patches.heights[:, 0]
    error = (heights - heights[1]).view(100, 4, -1)
    assert not error[:, 1:].any() and (critic == critic[0]).all()
    typical = error[:, 0].abs().nanmedian(1).values
    assert 0.005 < typical.nanmedian() < 0.025 and (error[:, 0].abs() > 0.12).any(1).float().mean() > 0.5
    assert 0.3 < (error[:, 0].isnan().float().mean(1) > 0.02).float().mean() < 0.6


def test_the_critics_footing_is_that_of_the_true_terrain():
    noise = {"faulty_every": 1, "heights": 0.05, "map_drift": 0.1}
    with calm_env([make_tile("stones", 0.5)], 64, noise=noise, observation={"footing": True}) as env:
        observed = place(env, stand(env, [[0.913, 0.21]] * 64))
    assert (observed["critic"] == observed["critic"][0]).all() and observed["policy"][:, 60:78].std(0).max() > 0.3


def test_the_assist_fades_from_half_the_weight_to_nothing_at_level_four():
    with calm_env([FLAT], config=PAPER, randomisation={"assist": 0.5}) as env:
        lift = [env.task.events.torso_force(torch.tensor(level))[0, 2].item() for level in (0.0, 2.0, 4.0)]
        assert lift == pytest.approx([163.5, 81.8, 0], abs=0.1)


def test_commands_cover_all_directions_turning_and_standing():
    commands = Commands(CommandConfig(), 4000, RandomStream(0, "cpu"))
    commands.refresh(torch.zeros(4000))
    vx, vy, yaw_rate = commands.value.T
    np.testing.assert_allclose(
        [commands.value.amin(0), commands.value.amax(0)], [[-1, -0.5, -1], [1, 0.5, 1]], atol=0.01
    )
    on_the_spot = (vx == 0) & (vy == 0)
    assert (on_the_spot & (yaw_rate == 0)).float().mean() == pytest.approx(0.046, abs=0.01)
    assert (on_the_spot & (yaw_rate != 0)).float().mean() == pytest.approx(0.054, abs=0.015)


@pytest.mark.parametrize("preset", ["lab", "paper"])
@pytest.mark.parametrize("commands", [{}, {"max_vx": 0.25, "max_vy": 0.15, "hurry": 0}])
def test_a_robot_that_tracks_perfectly_reaches_the_top_level(preset, commands):
    """A scripted simulator, in which every robot glides exactly as commanded. It skips 10 control steps at a time."""
    config = Config.from_preset(preset).override({"terrain.kinds": "flat", "ppo.robots": 16, "commands": commands})
    task = Task(config, Observer(config), Curriculum(config), seed=0, training=False)
    state, top = task.reset(torch.ones(16, dtype=torch.bool)), torch.zeros(16, dtype=torch.bool)
    task.observe(state)
    for _ in range(8000):
        yaw = torch.atan2(*task.env.heading[::-1]) + task.env.command[:, 2] * 10 * STEP_DT
        velocity = torch.stack([*rotate(*task.env.command.T[:2], yaw.cos(), yaw.sin()), 0 * yaw], dim=1)
        quat = torch.stack([(yaw / 2).cos(), 0 * yaw, 0 * yaw, (yaw / 2).sin()], dim=1)
        state = state._replace(
            base_pos_w=state.base_pos_w + velocity * 10 * STEP_DT, base_quat=quat, lin_vel_w=velocity
        )
        task.episode_steps += 9
        task.commands.steps_left -= 9
        for distance in (task.tracking.commanded, task.tracking.covered):
            distance += 9 * velocity.norm(dim=1) * STEP_DT
        fell, finished = task.terminate(state)
        assert not fell.any()
        if finished.any():
            before = task.terrain.level.clone()
            state = task.reset(finished).where(finished, state)
            assert (task.terrain.level >= before)[before < 9].all()
        task.observe(state)
        top |= task.terrain.level == 9
        if top.all():
            break
    assert top.all()


def test_falling_early_or_dawdling_moves_a_robot_down_and_standing_does_not():
    course = Curriculum(Config().override({"terrain.kinds": "flat", "ppo.robots": 4}))
    course.level[:] = 3
    reach, commanded = torch.tensor([3.0, 3.0, 1.0, 0.5]), torch.tensor([5.0, 8.0, 5.0, 0.0])
    episodes = Episodes(reach, reach, commanded, fell=torch.tensor([False, True, False, False]))
    course.advance(torch.ones(4, dtype=torch.bool), episodes, RandomStream(0, "cpu"))
    assert course.level.tolist() == [4, 2, 2, 3]


def test_steps_are_not_paid_for_while_the_command_is_to_stand():
    with calm_env([FLAT], 2) as env:
        state = stand(env)
        state.base_pos_w[:, 2] += 0.2
        place(env, state)
        env.task.commands.hold(torch.tensor([[0.5, 0, 0], [0, 0, 0]]))
        env.observe()
        env.task.tick[:] = 9
        env.step(torch.zeros(2, 13))
        assert TERMS["clearance"](env.task.env).tolist() == pytest.approx([1, 0], abs=0.01)
        assert TERMS["restless"](env.task.env).tolist() == [0, 1]


def test_a_share_of_the_commands_is_broken_by_one_short_stand():
    commands = Commands(
        Config().override({"commands": {"stand": 0, "turn": 0, "hurry": 1}}).commands, 1000, RandomStream(0, "cpu")
    )
    standing = []
    for _ in range(350):
        commands.refresh(torch.zeros(1000))
        commands.steps_left -= 1
        standing.append((commands.value == 0).all(1))
    steps = torch.stack(standing).sum(0)
    assert not standing[0].any() and (steps > 0).float().mean() == pytest.approx(0.3, abs=0.04)
    assert steps[steps > 0].min() >= 122 and steps.max() == 125


def test_the_loop_for_older_releases_steps_as_mujocos_batch_does_on_any_number_of_threads(monkeypatch):
    config, states = TINY.override({"randomisation.push_every_s": 0.2, "episode.length_s": 0.4}), []
    for threads in (1, 2, 3):
        if threads == 3:
            monkeypatch.setattr("watchstep.sim.mujoco.physics.make_batch", lambda model, count, _: Loop(model, count))
        with open_env(new_task(new_policy(config), Curriculum(config)), threads) as env, torch.no_grad():
            for action in torch.randn(25, 32, 13, generator=torch.Generator().manual_seed(0)):
                env.step(action)
            states.append(env.physics.qpos.copy())
    np.testing.assert_array_equal(states[0], states[1])
    assert np.median(abs(states[0] - states[2]).max(1)) < 1e-4


COMMANDS = np.array([[0, 0, 0], [0.8, 0, 0], [-0.5, 0, 0], [0, 0.4, 0], [0, -0.4, 0], [0, 0, 0.8]], dtype=float)


@pytest.fixture(scope="module")
def motion(pretrained):
    trials = Trials(TileAssignment.of({"flat": [make_tile("flat", size=20)]}, 6), np.zeros((6, 3)), COMMANDS, 6.0)
    return run_trials(pretrained, trials, threads=1, record=True)


def test_the_pretrained_policy_stands_without_marching_and_follows_every_direction(motion):
    assert np.isnan(motion.fell_at).all() and np.linalg.norm(motion.xy[-1, 0]) < 0.1
    assert not motion.data.touchdowns()[50:, 0].any()
    np.testing.assert_allclose(motion.data.velocity[100:].mean(0), COMMANDS[:, :2], atol=0.12)
    cos, sin = motion.data.heading[:, 5].T.numpy()
    assert np.unwrap(np.arctan2(sin, cos))[-1] / 6 == pytest.approx(0.8, abs=0.15)
