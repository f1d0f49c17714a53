"""The G1 with a locked waist and with 23 joints: against Unitree's files, and from `pretrained` to the driver."""

import numpy as np
import pytest
from test_own_robot import joint_inertias, posed

import watchstep
from watchstep import InputError, make_tile, read_robot
from watchstep.config import RobotConfig
from watchstep.deploy import ElevationMap, Runtime
from watchstep.deploy.controller import DAMPING, Controller
from watchstep.deploy.kinematics import G1_MOTORS, JOINT_NAMES
from watchstep.rehearsal.robot import MockRobot, Script
from watchstep.robot.mjcf import build_model, without_meshes
from watchstep.sim.mujoco.simulated import SimulatedRobot

VARIANTS = {  # Unitree's file, the motors that are missing, and a mode_machine
    "g1-locked-waist": ("g1_29dof_lock_waist_rev_1_0.xml", [13, 14], 6),
    "g1-23": ("g1_23dof_rev_1_0.xml", [13, 14, 20, 21, 27, 28], 4),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_agrees_with_unitrees_file(outside, name):
    robot, theirs = read_robot(name, ankle_torque=50), without_meshes(outside / "g1" / VARIANTS[name][0]).compile()
    ours, names = build_model(robot, RobotConfig(body="full")).compile(), robot.joint_names
    assert names == [theirs.joint(j).name for j in range(1, theirs.njnt)] == [JOINT_NAMES[m] for m in G1_MOTORS[name]]
    assert robot.mass == pytest.approx(theirs.body_mass.sum(), abs=1e-5)
    np.testing.assert_allclose(robot.joint_limits, theirs.jnt_range[1:])
    np.testing.assert_allclose(ours.actuator_forcerange, theirs.jnt_actfrcrange[1:])
    for angles in np.random.default_rng(0).uniform(*robot.joint_limits.T, (10, robot.joints)):
        a, b = posed(ours, names, angles), posed(theirs, names, angles)
        np.testing.assert_allclose(a.subtree_com[1] - a.xpos[1], b.subtree_com[1] - b.xpos[1], atol=1e-5)
        np.testing.assert_allclose(joint_inertias(ours, a, names), joint_inertias(theirs, b, names), atol=1e-5)
    assert posed(ours, names, robot.motors["lab"].default_pos).ncon == 0


@pytest.mark.parametrize("name", VARIANTS)
@pytest.mark.slow
def test_pretrained_walks_it_through_the_driver_which_refuses_any_other(exported, tmp_path, name):
    (_, missing, mode_machine), small = VARIANTS[name], {"terrain.kinds": "flat", "ppo.robots": 64, "threads": 1}
    run = watchstep.train(tmp_path / "run", init="pretrained", steps=1, progress=False, robot={"model": name}, **small)
    runtime = Runtime(watchstep.export(run, tmp_path / "export"))
    robot = MockRobot(SimulatedRobot(make_tile("boxes", 0.0, size=12), robot=read_robot(name)), Script(5))
    for wrong, machine in ((Controller(Runtime(exported)), mode_machine), (Controller(runtime), 5)):
        state = robot.state()
        state.mode_machine = machine
        with pytest.raises(InputError, match="but the policy was made for"):
            wrong.on_state(state, 0)
        assert wrong.state is None and wrong.motors is DAMPING

    controller = Controller(runtime)
    while robot.now < robot.script.end - 0.1:
        messages = robot.step()
        for motor in missing:  # whatever an empty slot holds is passed over
            vars(messages["state"].motor_state[motor]).update(q=np.nan, motorstate=1, temperature=[127, 127])
        controller.on_state(messages["state"], robot.now)
        if "odometry" in messages:
            controller.on_odometry(messages["odometry"], robot.now)
        if "map" in messages:
            controller.on_map(ElevationMap.from_message(messages["map"]), robot.now)
        robot.command(*controller.tick(robot.now))
    assert not robot.fell and robot.distance > 2 and robot.mode_machine == mode_machine
    assert np.flatnonzero(controller.motors.stiffness == 0).tolist() == missing
