"""One suite for both simulators. What is expected comes from a plain MuJoCo model, or from the hand."""

import contextlib

import mujoco
import numpy as np
import pytest
import torch
from helpers import SIMS, calm_env, cast_down, hold_still, place, stand
from scipy.spatial.transform import Rotation

import watchstep
from watchstep import Config, make_tile
from watchstep.config import RobotConfig
from watchstep.evaluation.trials import Trials, run_trials
from watchstep.robot import G1
from watchstep.robot.mjcf import build_model
from watchstep.sim.mujoco.ground import add_tile
from watchstep.task.curriculum import TileAssignment

PAPER = Config.from_preset("paper")
TILES = [make_tile(name, 0.8) for name in ("stairs_up", "stones", "rough", "pallets", "boxes")]
ROBOTS = 30


@contextlib.contextmanager
def ray_caster_added():
    """Isaac Lab's own height scanner, on the pelvis of the next scene."""
    from isaaclab.sensors import RayCasterCfg, patterns

    from watchstep.sim.isaac import env

    def furnish(cfg, task, furnish=env._furnish):
        furnish(cfg, task)
        cfg.scene.scanner = RayCasterCfg(
            prim_path="{ENV_REGEX_NS}/Robot/Geometry/pelvis", offset=RayCasterCfg.OffsetCfg(pos=(0, 0, 20.0)),
            ray_alignment="yaw", mesh_prim_paths=["/World/ground"], global_world_only=True,
            pattern_cfg=patterns.GridPatternCfg(resolution=0.1, size=(1.6, 1.0), ordering="yx"),
        )  # fmt: skip

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(env, "_furnish", furnish)
        yield


@pytest.fixture(scope="class", params=SIMS)
def env(request):
    """The paper's 29-joint robot. A delay is allowed for, but none is set."""
    changes = {"sim": request.param, "randomisation": {"max_delay": 0.02}}
    with (
        ray_caster_added() if request.param == "isaac" else contextlib.nullcontext(),
        calm_env(TILES, ROBOTS, PAPER, **changes) as env,
    ):
        env.task.events.config = env.task.config.override({"randomisation.max_delay": 0})
        env.restart()
        yield env


def in_the_air(env):
    state = stand(env)
    state.base_pos_w[:, 2] = 5
    return state


def tilted(env, seed=0):
    """Somewhere on the terrain, turned, tilted, moving and with bent joints."""
    rng = np.random.default_rng(seed)
    state = stand(env, rng.uniform(-3, 3, (ROBOTS, 2)))
    turn = Rotation.from_euler("ZYX", rng.uniform(-1, 1, (ROBOTS, 3)) * [3, 0.4, 0.4])
    state.base_quat[:] = torch.tensor(turn.as_quat(scalar_first=True))
    state.base_pos_w[:, 2] += 0.3
    for values, width in ((state.lin_vel_w, 1), (state.ang_vel_b, 1), (state.joint_pos, 0.1), (state.joint_vel, 1)):
        values += torch.tensor(rng.uniform(-width, width, values.shape))
    return state, turn


class TestTheFullRobot:
    def test_an_action_moves_the_joint_of_its_name(self, env):
        place(env, in_the_air(env))
        for _ in range(8):
            env.advance(0.4 * torch.eye(ROBOTS, 29))
        if env.cfg.sim == "isaac":
            robot = env.physics.robot
            angles = robot.data.joint_pos.torch[:, [robot.joint_names.index(name) for name in G1.joint_names]].numpy()
        else:
            angles = env.physics.qpos[:, [env.physics.model.joint(n).qposadr[0] for n in G1.joint_names]]
        moved = angles[:29] - angles[29]
        assert moved.argmax(axis=1).tolist() == list(range(29)) and moved.diagonal().min() > 0.04
        np.testing.assert_allclose(env.task.state.joint_pos, angles, atol=1e-6)

    def test_a_tilted_robot_is_read_back_and_observed_as_it_was_placed(self, env):
        state, turn = tilted(env)
        seen = place(env, state)["policy"]
        torch.testing.assert_close(env.physics.read(), state, atol=2e-5, rtol=0)
        by_hand = [turn.inv().apply(state.lin_vel_w), 0.2 * state.ang_vel_b, turn.inv().apply([0, 0, -1])]
        np.testing.assert_allclose(seen[:, :9], np.hstack(by_hand), atol=2e-5)

    def test_a_tilted_robot_moves_as_its_velocities_say(self, env):
        state, turn = tilted(env)
        state.joint_pos[:], state.joint_vel[:], state.base_pos_w[:, 2] = env.task.actions.default_pos, 0, 5
        place(env, state)
        hold_still(env, 1)
        after = env.task.state
        np.testing.assert_allclose(
            (after.base_pos_w - state.base_pos_w)[:, :2] / 0.02, state.lin_vel_w[:, :2], atol=0.03
        )
        turned = turn.inv() * Rotation.from_quat(after.base_quat, scalar_first=True)
        np.testing.assert_allclose(turned.as_rotvec() / 0.02, state.ang_vel_b, atol=0.08)

    def test_the_feet_are_right_and_unloaded_straight_after_a_reset(self, env):
        place(env, stand(env))
        hold_still(env, 5)
        env.task.episode_steps[::2] = env.task.max_steps
        done = env.step(torch.zeros(ROBOTS, 29))[2]
        now, model = env.task.env, build_model(G1, RobotConfig(body="full")).compile()
        assert done.tolist() == [True, False] * 15 and (now.foot_contact.any(1) == ~done).all()
        data = mujoco.MjData(model)
        for robot in range(ROBOTS):
            data.qpos[:] = torch.cat([now.base_pos_w, now.base_quat, now.joint_pos], 1)[robot]
            mujoco.mj_kinematics(model, data)
            feet = [data.body(f"{side}_ankle_roll_link") for side in ("left", "right")]
            np.testing.assert_allclose(
                now.feet_pos_w[robot], [f.xpos + f.xmat.reshape(3, 3) @ G1.soles[0] for f in feet], atol=1e-4
            )
        assert now.sole_clearance[done].abs().max() < 0.04 and now.base_pos_w[done, :2].abs().max() > 0.3

    def test_the_feet_carry_the_weight_and_a_shin_counts_as_a_body_contact(self, env):
        state = stand(env)
        state.base_pos_w[1, 2], state.joint_pos[1, [3, 9]] = 0.5, 1.9
        place(env, state)
        touched, kneel = torch.zeros(ROBOTS), (state.joint_pos - env.task.actions.default_pos) / 0.25
        for _ in range(15):
            env.advance(kneel)
            touched += env.task.state.body_contacts
        assert touched.nonzero().tolist() == [[1]]
        np.testing.assert_allclose(env.task.state.foot_force_w[0, :, 2], G1.mass * 9.81 / 2, rtol=0.2)
        assert env.task.env.sole_clearance[0].abs().max() < 0.005

    def test_a_link_counts_once_however_it_touches_and_feet_that_touch_each_other_carry_nothing(self, env):
        state = in_the_air(env)
        state.joint_pos[0, [1, 7]] = torch.tensor([-0.135, 0.135])  # the feet pressed together
        place(env, state)
        for _ in range(10):
            env.advance((state.joint_pos - env.task.actions.default_pos) / 0.25 * 1.5)
            assert not env.task.env.foot_force_w.any()
        feet = env.task.env.feet_pos_b[0, :, 1]
        assert 0.04 < feet[0] - feet[1] < 0.09  # unhindered, they would cross
        state = stand(env)
        state.base_pos_w[:, 2], state.base_quat[:] = 0.1, torch.tensor([0.5**0.5, 0, -(0.5**0.5), 0])  # on its back
        place(env, state)
        hold_still(env, 15)
        assert 1 <= env.task.env.body_contacts.min() <= env.task.env.body_contacts.max() <= 12

    def test_heights_match_the_simulators_own_ray_caster(self, env):
        state, turn = tilted(env, seed=1)
        place(env, state)
        x, y = torch.cartesian_prod(torch.linspace(-0.8, 0.8, 17), torch.linspace(-0.5, 0.5, 11)).T
        if env.cfg.sim == "isaac":
            hold_still(env, 1)
            scan = env.env.scene["scanner"].data
            rays = (scan.ray_hits_w.torch[..., 2] - scan.pos_w.torch[:, 2:]).numpy()
        else:
            rays = np.zeros((ROBOTS, len(x)))
            for robot, (base, yaw) in enumerate(zip(state.base_pos_w.numpy(), turn.as_euler("ZYX")[:, 0], strict=True)):
                add_tile(spec := mujoco.MjSpec(), TILES[env.task.terrain.tile[robot]])
                mujoco.mj_forward(model := spec.compile(), data := mujoco.MjData(model))
                points = base + Rotation.from_euler("z", yaw).apply(np.column_stack([x, y, 0 * x]))
                rays[robot] = [cast_down(model, data, *point[:2]) - base[2] for point in points]
        # Our grid has 2.5 cm cells, so each ray must lie between the heights that it gives within one cell.
        shifts = torch.cartesian_prod(*[torch.linspace(-0.03, 0.03, 5)] * 2)
        near = torch.stack([env.task.env.height_map(x[None] + dx, y[None] + dy) for dx, dy in shifts]).numpy()
        inside = (rays > near.min(0) - 0.01) & (rays < near.max(0) + 0.01)
        assert inside.mean() > 0.999 and np.median(abs(rays - near[12])) < 1e-4 and rays.std() > 0.3

    def test_a_hard_landing_does_not_sink_or_tunnel(self, env):
        rng = np.random.default_rng(0)
        state = stand(env, rng.uniform(1.5, 3, (ROBOTS, 2)), rng.uniform(-3, 3, ROBOTS))
        state.lin_vel_w[:, 2] = -3.5  # a drop of 0.6 m
        place(env, state)
        hold_still(env, 8)
        (x, y, z), shifts = env.task.env.soles_pos_w.unbind(-1), torch.linspace(-0.04, 0.04, 3)
        lowest_near = torch.stack([env.task.env.terrain_height(x + dx, y + dy) for dx in shifts for dy in shifts]).amin(
            0
        )
        assert (lowest_near - z).max() < 0.03 and not env.task.exploded.any()

    def test_delay_holds_the_old_target_for_its_physics_steps(self, env):
        place(env, in_the_air(env))
        env.task.events.delay[:3] = torch.tensor([0, 2, 4])
        env.advance(torch.ones(ROBOTS, 29))
        env.task.events.delay[:] = 0
        moved = (env.task.state.joint_pos - env.task.actions.default_pos)[:, 3]
        assert moved[0] > 1.5 * moved[1] > 0.01 and abs(moved[2]) < 1e-5

    def test_a_push_and_a_force_on_the_torso_act_in_the_worlds_frame(self, env, monkeypatch):
        state = stand(env, yaw=np.linspace(-3, 3, ROBOTS))
        state.base_pos_w[:, 2] = 5
        place(env, state)
        env.physics.push(torch.tensor([[0.3, -0.2]] * ROBOTS))
        half_the_weight = torch.tensor([[0, 0, G1.mass * 9.81 / 2]] * ROBOTS)
        monkeypatch.setattr(env.task.events, "torso_force", lambda level: half_the_weight)
        hold_still(env, 10)
        np.testing.assert_allclose(env.task.state.lin_vel_w, [[0.3, -0.2, -9.81 / 2 * 0.2]] * ROBOTS, atol=0.06)


@pytest.mark.parametrize("sim", SIMS)
def test_each_lab_robot_has_its_own_mass_and_its_arms_fused(sim):
    changes = {"sim": sim, "robot": {"body": "lab", "substeps": 2}, "randomisation.torso_mass": 0.5}
    with calm_env([make_tile("flat")], 4, **changes) as env:
        place(env, stand(env))
        hold_still(env, 20)
        torso = sum(link.mass for link in G1.links[15:])
        weight = 9.81 * (G1.mass + torso * (env.task.events.variation.mass_scale[:, 15] - 1))
        assert weight.std() > 20
        np.testing.assert_allclose(env.task.state.foot_force_w[..., 2].sum(1), weight, rtol=0.06)
        assert not env.task.state.joint_vel[:, 15:].any()


@pytest.mark.parametrize("sim", SIMS)
def test_a_users_terms_run_alike(sim):
    @watchstep.reward_term
    def over_the_terrain(env):
        return env.base_pos_w[:, 2] - env.terrain_height(*env.base_pos_w[:, :2].T)

    @watchstep.observation_term(history=2)
    def base_pitch(sensors):
        return sensors.gravity_b[:, 0]

    changes = {"sim": sim, "rewards.over_the_terrain": 2, "observation.actor": ["base_pitch", "default"]}
    with calm_env([make_tile("flat")], 2, **changes) as env:
        place(env, stand(env))
        first, (second, _, _, extras) = env.step(torch.zeros(2, 13))[0]["policy"], env.step(torch.zeros(2, 13))
        logged = dict(zip(env.task.rewards, extras["report"]["reward_terms"].tolist(), strict=True))
        assert logged["over_the_terrain"] == pytest.approx(2 * 0.77, abs=0.03)
        assert torch.equal(second["policy"][:, :2], torch.stack([first[:, 1], env.task.env.gravity_b[:, 0]], dim=1))


@pytest.mark.parametrize("sim", SIMS)
def test_the_pretrained_policy_walks_on_flat_ground_and_low_boxes(sim, pretrained):
    course = TileAssignment.of({name: [make_tile(name, 0.0)] for name in ("flat", "boxes")}, 4)
    start = np.array([[0, 0, yaw] for yaw in (0, 1, 2, 3)], dtype=float)
    motion = run_trials(pretrained, Trials(course, start, np.tile([0.7, 0, 0], (4, 1)), 5.0), threads=1, sim=sim)
    assert np.isnan(motion.fell_at).all()
    assert np.linalg.norm(motion.xy[-1], axis=1).min() > 2.8
