"""Every reward and termination term against a value worked out by hand."""

import math

import pytest
import torch
from helpers import calm_env, stand

from watchstep import Config, make_tile
from watchstep.config import NO_REWARDS
from watchstep.registry import TERMINATIONS
from watchstep.robot import G1
from watchstep.task.rewards import TERMS, gentleness
from watchstep.terrain.tile import Tile, box

KERB = Tile(10.0, box([0, 3.25], 0, [10, 6], 10, [0, 0.05], -1), rim=0.0)  # 5 cm high, from x = 0.25 on
WALK = {"command": [0.5, 0, 0.2]}


def joints(**offsets):
    values = [0.0] * 29
    for name, value in offsets.items():
        values[G1.joint_names.index(f"{name}_joint")] = value
    return values


def bent(**offsets):
    return {"joint_pos": (G1.motors["lab"].default_pos + joints(**offsets)).tolist()}


def soles(x, z):
    return {"soles_pos_w": [[[x, 0, z]] * 5] * 2, "sole_clearance": [[z] * 5] * 2}


CASES = [
    ("track_velocity", {"target_velocity_h": [0.8, 0], "base_lin_vel_h": [0.4, 0.2]}, math.exp(-1)),
    ("track_yaw_rate", {**WALK, "base_ang_vel_b": [9, 9, -0.2]}, math.exp(-0.2)),
    ("progress", {"target_velocity_h": [0.5, 0], "tracking_error": [-0.5, 0.3, 0]}, 0),
    ("progress", {"target_velocity_h": [0.5, 0], "tracking_error": [0.1, 0, 0]}, 1 - 0.3 * 0.2),
    ("progress", {"tracking_error": [0.15, 0.2, 0]}, 0.5),
    ("turning", {"tracking_error": [9, 9, -0.2]}, 0.3),
    ("turning", {"tracking_error": [0, 0, 3]}, -0.5),
    ("stand_pose", bent(left_knee=0.6, right_elbow=-0.4), math.exp(-0.5)),
    ("stand_pose", WALK, 0),
    ("restless", {"step_phase": 0.1}, 1),
    ("restless", {"step_phase": 0.1, **WALK}, 0),
    ("restless", {}, 0),
    ("upright", {"base_height": 0.6}, math.exp(-4)),
    ("gait", {"swing_phase": [0.5, 0], "foot_contact": [False, True]}, 1),
    ("gait", {"swing_phase": [0.5, 0], "foot_contact": [True, True]}, 0),
    ("gait", {"swing_phase": [0.5, 0], "foot_contact": [True, False]}, -1),
    ("clearance", {**WALK, **soles(0, 0.035), "swing_phase": [0.5, 0]}, 0.5),
    ("clearance", {**WALK, **soles(0.15, 0.064), "swing_phase": [0, 1 / 6]}, 0.2 * 0.5),  # the kerb is just ahead
    ("clearance", {**WALK, **soles(0.15, 0.084), "swing_phase": [5 / 6, 0]}, 0.5),  # late, only what is under it counts
    ("clearance", {**WALK, **soles(0.15, 0.015), "swing_phase": [0.5, 0]}, -0.5),
    ("tilt", {"gravity_b": [0.36, 0.48, -0.8]}, 0.36),
    ("roll_pitch_rate", {"base_ang_vel_b": [1, -2, 9]}, 5),
    ("vertical_velocity", {"base_lin_vel_b": [9, 9, -0.3]}, 0.09),
    ("crouch", {"base_height": 0.5}, 0.04),
    ("crouch", {"base_height": 0.75}, 0),
    ("hip_twist", bent(left_hip_roll=0.3, right_hip_yaw=-0.4, left_hip_pitch=1), 0.25),
    ("hip_deviation", bent(left_hip_roll=0.3, right_hip_yaw=-0.4, right_knee=1), 0.7),
    ("waist_deviation", bent(waist_yaw=0.1, waist_pitch=-0.2, left_elbow=1), 0.3),
    ("arm_deviation", bent(left_shoulder_pitch=-0.3, right_wrist_yaw=0.1, waist_pitch=1), 0.4),
    ("action_rate", {"last_action": [0.3] * 12, "previous_action": [-0.2] * 12}, 3),
    ("pace", {"pace_action": -0.4}, 0.16),
    # The knee: 150 x 0.1 - 4 x 1 = 11 N m. The ankle would need 40 x 2, and has 35.
    ("torque", {**bent(left_knee=-0.1, left_ankle_roll=-2), "joint_vel": joints(left_knee=1)}, 11**2 + 35**2),
    ("power", {**bent(left_knee=-0.1), "joint_vel": joints(left_knee=1, right_knee=-2)}, 11 * 1 + 8 * 2),
    ("action_acc", {"action_acc": [0.5] * 12}, 3),
    ("past_stop", {"target_excess": joints(left_ankle_roll=0.2, right_knee=-0.1)}, 0.3),
    ("near_stop", {"joint_targets": joints(left_ankle_roll=0.2218, left_knee=1, right_knee=-0.087267)}, 0.6 + 1),
    ("landing", {"feet_vel_w": [[9, 9, -0.5], [0, 0, -9]], "sole_clearance": [[0.02] + [1] * 4, [0.04] * 5]}, 0.25),
    ("landing", {"feet_vel_w": [[0, 0, 1]] * 2, "sole_clearance": [[0] * 5] * 2}, 0),
    ("high_step", {**WALK, "feet_pos_w": [[-1, 0, 0.1], [-1, 0, 0]]}, 0.03),
    ("high_step", {**WALK, "feet_pos_w": [[0, 0, 0.14], [0, 0, 0]]}, 0.02),  # the kerb is within reach
    ("acceleration", {"joint_acc": joints(left_knee=3, waist_yaw=-4)}, 25),
    ("slip", {"feet_vel_w": [[0.3, 0.4, 9], [9, 9, 9]], "foot_contact": [True, False]}, 0.25),
    ("overhang", {"sole_clearance": [[0, 0.04, 0.05, 2, 0], [1] * 5], "foot_contact": [True, False]}, 0.4),
    ("stumble", {"foot_force_w": [[30, 40, 24], [30, 40, 26]], "foot_contact": [True, True]}, 1),
    ("feet_close", {"feet_pos_b": [[0, 0.04, 0], [0, -0.06, 0]]}, 0.06),
    ("feet_close", {"feet_pos_b": [[0, 0.1, 0], [0, -0.1, 0]]}, 0),
    ("body_contact", {"body_contacts": 2}, 2),
    ("body_contact", {"body_contacts": 7}, 4),
    ("termination", {"terminated": True}, 1),
    ("termination", {}, 0),
    ("fall_cost", {"terminated": True, "annealing": 0.25}, 0.25),
]
ENDINGS = [  # with the benchmarks' limits
    ("tilted", "gravity_b", [math.sin(0.69), 0, -math.cos(0.69)], [0, math.sin(0.71), -math.cos(0.71)]),
    ("collapsed", "base_height", 0.26, 0.24),
    ("in_hole", "feet_pos_w", [[0, 0, 0], [0, 0, -0.59]], [[0, 0, 0], [0, 0, -0.61]]),
    ("left_tile", "base_pos_w", [3.9, -3.9, 1], [0, -4.1, 1]),
    ("out_of_time", "episode_steps", 179_999, 180_000),
]


@pytest.fixture(scope="module")
def at_rest():
    with calm_env([KERB]) as env:
        env.task.commands.hold(torch.zeros(1, 3))
        env.task.observe(stand(env))
        yield env.task.env


def changed(env, fields):
    values = {name: value if name == "annealing" else torch.tensor([value]) for name, value in fields.items()}
    floats = {name: x.float() for name, x in values.items() if torch.is_tensor(x) and x.dtype == torch.long}
    return type(env)(**vars(env) | values | floats)


@pytest.mark.parametrize(("name", "fields", "expected"), CASES, ids=[case[0] for case in CASES])
def test_a_reward_by_hand(at_rest, name, fields, expected):
    assert TERMS[name](changed(at_rest, fields)).tolist() == pytest.approx([expected], rel=1e-5, abs=1e-6)


@pytest.mark.parametrize(("name", "field", "within", "past"), ENDINGS, ids=[case[0] for case in ENDINGS])
def test_a_termination_by_hand(at_rest, name, field, within, past):
    assert [TERMINATIONS[name].function(changed(at_rest, {field: x})).item() for x in (within, past)] == [False, True]


def test_a_gentle_gait_counts_less_early_in_training_and_before_a_kerb(at_rest):
    cases = [
        ([0, 0.5, 0], 1.0),
        ([0, 0.5, 0], 0.0),
        ([0.5, 0, 0], 1.0),
        ([0.5, 0, 0], 0.5),
    ]  # beside it, and towards it
    factors = [gentleness(changed(at_rest, {"command": way, "annealing": share})) for way, share in cases]
    assert torch.cat(factors).tolist() == pytest.approx([1, 0.1, 0.1, 0.1 * 0.55])


def test_every_term_has_a_case():
    for registry, cases in ((TERMS, CASES), (TERMINATIONS, ENDINGS)):
        assert {name for name in registry if not registry.source(name)} == {case[0] for case in cases}


def test_the_differences_over_a_step_and_the_weighted_sum():
    weights = NO_REWARDS | {
        "vertical_velocity": -0.5,
        "acceleration": -1e-3,
        "track_yaw_rate": 1,
        "floor_at_zero": False,
    }
    with calm_env([make_tile("flat")], rewards=weights) as env:
        task, state = env.task, stand(env)
        task.commands.hold(torch.zeros(1, 3))
        task.observe(state)
        moved = {"base_pos_w": state.base_pos_w + torch.tensor([0.01, 0, 0]), "lin_vel_w": torch.tensor([[0, 0, 0.2]])}
        task.terminate(state._replace(**moved, joint_vel=torch.tensor([joints(left_knee=0.4)])))
        assert task.env.feet_vel_w[0, :, 0].tolist() == pytest.approx([0.5, 0.5], abs=1e-4)
        assert task.reward()[0].item() == pytest.approx((1 - 0.5 * 0.04 - 1e-3 * 20**2) * 0.02)


def test_the_floor_takes_away_no_fall_penalty_and_both_are_logged():
    weights = NO_REWARDS | {"tilt": -4, "termination": -20}
    with calm_env([make_tile("flat")], config=Config(), rewards=weights) as env:
        task, state = env.task, stand(env)
        task.annealing.fill_(0.5)
        task.terminate(state._replace(base_quat=torch.tensor([[0.5**0.5, 0.5**0.5, 0, 0]])))
        total, report = task.reward()
    logged = dict(zip(task.rewards, report["reward_terms"].tolist(), strict=True))
    assert logged == pytest.approx({"tilt": -4, "termination": -20, "fall_cost": -100})
    assert total.item() == pytest.approx(-20 * 0.02 - 4 * 0.5)
