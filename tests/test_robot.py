import mujoco
import numpy as np
import pytest
import torch
from helpers import without_meshes

from watchstep.config import RobotConfig
from watchstep.robot import g1
from watchstep.robot.kinematics import Legs
from watchstep.robot.mjcf import g1_spec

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
    return np.array([data.body(foot).xpos + data.body(foot).xmat.reshape(3, 3) @ g1.SOLE for foot in FEET])


def random_poses(count):
    return np.random.default_rng(0).uniform(*g1.JOINT_LIMITS.T, (count, g1.JOINTS))


def test_agrees_with_unitrees_file(outside):
    ours, theirs = g1_spec(FULL).compile(), without_meshes(outside / "g1/g1_29dof_rev_1_0.xml").compile()
    assert [theirs.joint(i + 1).name for i in range(29)] == g1.JOINT_NAMES
    assert [theirs.body(i).name for i in range(31)] == [ours.body(i).name for i in range(31)]
    np.testing.assert_allclose(ours.body_mass, theirs.body_mass)
    np.testing.assert_allclose(ours.jnt_range[1:], theirs.jnt_range[1:])
    np.testing.assert_allclose(ours.actuator_forcerange, theirs.jnt_actfrcrange[1:])
    for pose, quat in zip(random_poses(50), np.random.default_rng(1).normal(size=(50, 4)), strict=True):
        a, b = (posed(model, pose, quat / np.linalg.norm(quat)) for model in (ours, theirs))
        np.testing.assert_allclose(soles(a), soles(b), atol=1e-6)
        np.testing.assert_allclose(mass_matrix(ours, a), mass_matrix(theirs, b), atol=1e-5)


def test_lab_body_is_the_full_one_with_its_arms_held():
    lab, full = g1_spec(RobotConfig()).compile(), g1_spec(FULL).compile()
    assert (lab.nu, full.nu) == (15, 29)
    for pose in random_poses(10):
        pose[g1.ARMS] = g1.MOTORS["lab"].default_pos[g1.ARMS]
        whole = mass_matrix(full, posed(full, pose))
        np.testing.assert_allclose(mass_matrix(lab, posed(lab, pose[:15])), whole[:21, :21], atol=1e-5)


def test_torch_kinematics_match_mujoco():
    model, poses = g1_spec(FULL).compile(), random_poses(20)
    expected = [soles(posed(model, pose)) for pose in poses]
    np.testing.assert_allclose(Legs()(torch.tensor(poses).float())[:, :, 0], expected, atol=1e-6)


def test_mirrored_joints_give_the_mirrored_pose():
    model = g1_spec(FULL).compile()
    for pose in random_poses(10):
        a, b = posed(model, pose), posed(model, pose[g1.MIRROR_ORDER] * g1.MIRROR_SIGN)
        for part in ("ankle_roll", "wrist_yaw"):
            left, right = a.body(f"left_{part}_link"), b.body(f"right_{part}_link")
            np.testing.assert_allclose(left.xipos * [1, -1, 1], right.xipos, atol=1e-3)


@pytest.mark.parametrize("motors", ["lab", "paper"])
def test_default_pose_does_not_touch_itself(motors):
    assert posed(g1_spec(FULL).compile(), g1.MOTORS[motors].default_pos).ncon == 0


def test_paper_gains():
    knee = g1.JOINT_NAMES.index("right_knee_joint")
    assert g1.MOTORS["paper"].stiffness[knee] == pytest.approx(99.1, abs=0.01)
    assert g1.MOTORS["paper"].damping[knee] == pytest.approx(6.309, abs=0.001)
