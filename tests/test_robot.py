import mujoco
import numpy as np
import pytest
import torch

from watchstep import Config
from watchstep.config import RobotConfig
from watchstep.robot import G1
from watchstep.robot.actions import ActionTerm
from watchstep.robot.course_holding import hold_course
from watchstep.robot.gait_clock import GaitClock
from watchstep.robot.kinematics import Legs
from watchstep.robot.mjcf import build_model, without_meshes

FULL = RobotConfig(body="full")
FEET = ("left_ankle_roll_link", "right_ankle_roll_link")


def posed(model, joints, quat=(1, 0, 0, 0)):
    data = mujoco.MjData(model)
    data.qpos[:] = [0, 0, 0, *quat, *joints]
    mujoco.mj_forward(model, data)
    return data


def mass_matrix(model, data):
    columns = np.zeros((model.nv, model.nv))
    for column, unit in zip(columns, np.eye(model.nv), strict=True):
        mujoco.mj_mulM(model, data, column, unit)
    return columns - np.diag(model.dof_armature)


def soles(data):
    return np.array([data.body(foot).xpos + data.body(foot).xmat.reshape(3, 3) @ G1.soles[0] for foot in FEET])


def random_poses(count):
    return np.random.default_rng(0).uniform(*G1.joint_limits.T, (count, G1.joints))


def test_agrees_with_unitrees_file(outside):
    ours, theirs = build_model(G1, FULL).compile(), without_meshes(outside / "g1/g1_29dof_rev_1_0.xml").compile()
    assert [theirs.joint(i + 1).name for i in range(29)] == G1.joint_names
    assert [theirs.body(i).name for i in range(31)] == [ours.body(i).name for i in range(31)]
    np.testing.assert_allclose(ours.body_mass, theirs.body_mass)
    np.testing.assert_allclose(ours.jnt_range[1:], theirs.jnt_range[1:])
    limits = theirs.jnt_actfrcrange[1:].copy()
    limits[[4, 5, 10, 11, 13, 14]] = -35, 35  # the ankles and the waist's roll and pitch, as in Unitree's URDFs
    np.testing.assert_allclose(ours.actuator_forcerange, limits)
    for pose, quat in zip(random_poses(50), np.random.default_rng(1).normal(size=(50, 4)), strict=True):
        a, b = (posed(model, pose, quat / np.linalg.norm(quat)) for model in (ours, theirs))
        np.testing.assert_allclose(soles(a), soles(b), atol=1e-6)
        np.testing.assert_allclose(mass_matrix(ours, a), mass_matrix(theirs, b), atol=1e-5)


def test_lab_body_is_the_full_one_with_its_arms_held():
    lab, full = build_model(G1, RobotConfig()).compile(), build_model(G1, FULL).compile()
    assert (lab.nu, full.nu) == (15, 29)
    for pose in random_poses(10):
        pose[15:] = G1.motors["lab"].default_pos[15:]
        whole = mass_matrix(full, posed(full, pose))
        np.testing.assert_allclose(mass_matrix(lab, posed(lab, pose[:15])), whole[:21, :21], atol=1e-5)


def test_torch_kinematics_match_mujoco():
    model, poses = build_model(G1, FULL).compile(), random_poses(20)
    expected = [soles(posed(model, pose)) for pose in poses]
    np.testing.assert_allclose(Legs(G1)(torch.tensor(poses).float())[:, :, 0], expected, atol=1e-6)


def test_mirrored_joints_give_the_mirrored_pose():
    model = build_model(G1, FULL).compile()
    for pose in random_poses(10):
        a, b = posed(model, pose), posed(model, pose[G1.mirror[0]] * G1.mirror[1])
        for part in ("ankle_roll", "wrist_yaw"):
            left, right = a.body(f"left_{part}_link"), b.body(f"right_{part}_link")
            np.testing.assert_allclose(left.xipos * [1, -1, 1], right.xipos, atol=1e-3)


@pytest.mark.parametrize("motors", ["lab", "paper"])
def test_default_pose_does_not_touch_itself(motors):
    assert posed(build_model(G1, FULL).compile(), G1.motors[motors].default_pos).ncon == 0


def test_paper_gains():
    knee = G1.joint_names.index("right_knee_joint")
    assert G1.motors["paper"].stiffness[knee] == pytest.approx(99.1, abs=0.01)
    assert G1.motors["paper"].damping[knee] == pytest.approx(6.309, abs=0.001)


def test_the_clock_follows_the_pace_and_waits_at_a_stand_unless_the_robot_is_falling():
    clock, walk, rest = GaitClock(Config()), torch.tensor([[0.5, 0, 0]]), torch.zeros(1, 3)

    def later(tick, command, haste=0.0, velocity=rest):
        return clock.advance(torch.tensor([tick]), command, torch.tensor([haste]), velocity).item()

    assert [later(3.0, walk), later(3.0, walk, 1.0), later(39.5, walk)] == pytest.approx([4, 3 + np.e**0.5, 0.5])
    assert [later(19.5, rest), later(20.0, rest), later(39.5, rest), later(20.0, rest, velocity=walk)] == [
        20,
        20,
        0,
        21,
    ]


def test_shortening_a_leg_lifts_its_foot_straight_up():
    term, action = ActionTerm(Config()), torch.zeros(2, 12)
    action[1, 3] = 0.5
    before, after = Legs(G1)(term.joint_targets(action, torch.zeros(2)))[:, 0, 0]
    assert (after - before).tolist() == pytest.approx([0, 0, 0.045], abs=0.012)


def test_course_holding_brings_a_veering_robot_back_to_its_line_but_makes_up_no_lost_ground():
    command, strayed, position, yaw = torch.tensor([[0.8, 0, 0]]), torch.zeros(1, 3), np.zeros(2), 0.0
    followed = command
    for _ in range(500):  # it is too slow, slips to the left, and turns left
        (vx, vy, yaw_rate) = done = followed[0] * 0.8 + torch.tensor([0, 0.05, 0.05])
        position += 0.02 * np.array([vx * np.cos(yaw) - vy * np.sin(yaw), vx * np.sin(yaw) + vy * np.cos(yaw)])
        yaw += 0.02 * yaw_rate.item()
        followed, strayed = hold_course(command, done[None, :2], done[None, 2], strayed, gain=1.0)
    assert position[0] == pytest.approx(6.4, abs=0.05) and abs(position[1]) < 0.2  # left alone, it would be 2 m off
    assert not any(part.any() for part in hold_course(0 * command, done[None, :2], done[None, 2], strayed, gain=1.0))
