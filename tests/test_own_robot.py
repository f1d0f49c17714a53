"""A robot from a YAML file, against MuJoCo's own figures for its MJCF. That is written as awkwardly as makers do."""

import json

import mujoco
import numpy as np
import pytest
import torch
import yaml
from helpers import TINY, assert_parity
from scipy.spatial.transform import Rotation

import watchstep
from watchstep import Config, FootholdData, InputError, RobotSpec, read_robot, viz
from watchstep.cli import main
from watchstep.config import RobotConfig
from watchstep.deploy import OnnxPolicy, Runtime
from watchstep.deploy.controller import Controller
from watchstep.robot.actions import ActionTerm
from watchstep.robot.kinematics import Legs
from watchstep.robot.mjcf import build_model, joint_addresses
from watchstep.sim.mujoco.playback import walk
from watchstep.task.rewards import weights

SOLE = np.array([0.04, 0, -0.05])  # in a foot's body, before that is turned
KEYS = {
    "mjcf": "biped.xml",
    "base": "trunk",
    "feet": ["foot_L", "foot_R"],
    "default_joint_pos": {".*hip_pitch.*": -0.3, "knee_L": 0.6, "knee_R": -0.6, ".*ankle_pitch.*": -0.3},
    "stiffness": {".*(hip|knee|ankle).*": 150, ".*ankle.*": 40},
    "damping": {".*(hip|knee|ankle).*": 3},
}


def write_biped(folder, joints=6, seed=0, **changes):
    """Its legs hang from a waist, a hip is three joints in one body, one knee is reversed, and frames are askew."""
    spec, rng = mujoco.MjSpec(), np.random.default_rng(seed)
    spec.compiler.degree = False
    spec.worldbody.add_geom(type=mujoco.mjtGeom.mjGEOM_PLANE, size=[5, 5, 1])
    corners = [(x, y, z) for x in (-0.11, 0.11) for y in (-0.04, 0.04) for z in (0, 0.03)]
    spec.add_mesh(name="foot", uservert=np.ravel(corners))
    turns = {"world": Rotation.identity()}

    def add(parent, name, position, hinges, mass, middle=(0, 0, 0), askew=True):
        above, turn = turns[parent.name], Rotation.random(random_state=rng) if askew else Rotation.identity()
        body, turns[name] = parent.add_body(name=name, pos=above.inv().apply(position)), turn
        body.quat = (above.inv() * turn).as_quat(scalar_first=True)
        for joint, axis in hinges.items():
            body.add_joint(name=joint, axis=turn.inv().apply(axis), range=[-1.5, 1.5], actfrcrange=[-90, 90])
        shape = {"type": mujoco.mjtGeom.mjGEOM_BOX, "size": [0.04, 0.05, 0.1]}
        shape = {"type": mujoco.mjtGeom.mjGEOM_MESH, "meshname": "foot"} if name.startswith("foot") else shape
        body.add_geom(pos=turn.inv().apply(middle), quat=turn.inv().as_quat(scalar_first=True), mass=mass, **shape)
        return body

    x, y, z = np.eye(3)
    trunk = add(spec.worldbody, "trunk", [1, 2, 1], {}, 12, [0, 0, 0.15], askew=False)
    add(add(trunk, "head", [0, 0, 0.35], {"neck": y}, 1), "hat", [0, 0, 0.1], {}, 0.2)
    pelvis = add(trunk, "pelvis", [0, 0, -0.1], {"waist": z}, 3)
    for side, sign in (("R", -1), ("L", 1)):
        hip = {f"hip_yaw_{side}": z, f"hip_roll_{side}": x, f"hip_pitch_{side}": y}
        thigh = add(pelvis, f"thigh_{side}", [0, 0.11 * sign, -0.05], hip, 3, [0, 0, -0.2])
        shin = add(thigh, f"shin_{side}", [0, 0, -0.4], {f"knee_{side}": sign * y}, 2, [0, 0, -0.2])
        ankle = dict(list({f"ankle_pitch_{side}": y, f"ankle_roll_{side}": x}.items())[: joints - 4])
        add(shin, f"foot_{side}", [0, 0, -0.4], ankle, 0.6, SOLE)
    spec.compile()
    (folder / "biped.xml").write_text(spec.to_xml())
    keys = {key: value for key, value in (KEYS | changes).items() if value is not None}
    (folder / "biped.yaml").write_text(yaml.safe_dump(keys))
    return folder / "biped.yaml", {side: turns[f"foot_{side}"].inv().apply(SOLE) for side in "LR"}


def posed(model, names, angles):
    data = mujoco.MjData(model)
    data.qpos[[model.joint(name).qposadr[0] for name in names]] = angles
    mujoco.mj_forward(model, data)
    return data


def joint_inertias(model, data, names):
    columns, dofs = np.zeros((model.nv, model.nv)), [model.joint(name).dofadr[0] for name in names]
    for column, unit in zip(columns, np.eye(model.nv), strict=True):
        mujoco.mj_mulM(model, data, column, unit)
    return (columns - np.diag(model.dof_armature))[np.ix_(dofs, dofs)]


@pytest.mark.parametrize(("joints", "seed"), [(6, 0), (6, 1), (5, 2), (5, 3)])
def test_it_moves_and_weighs_as_its_mjcf_does(tmp_path, joints, seed):
    path, soles = write_biped(tmp_path, joints, seed)
    robot, theirs = (
        RobotSpec.from_json(read_robot(path).to_json()),
        mujoco.MjModel.from_xml_path(f"{tmp_path}/biped.xml"),
    )
    ours, names = build_model(robot, RobotConfig(body="full")).compile(), robot.joint_names
    assert (robot.leg_joints, robot.knee, names[3], names[2 * joints :]) == (2 * joints, 3, "knee_L", ["waist", "neck"])
    assert robot.mass == pytest.approx(27.4, abs=0.01) and (robot.torque_limits == 90).all()
    assert robot.size == pytest.approx((0.8 * np.cos(0.3) + 0.05) / 0.666, abs=0.002)
    assert robot.sole_reach == pytest.approx(0.4 * np.array([0.22, 0.08]), abs=1e-3)
    assert robot.motors["lab"].stiffness[:5].tolist() == [150, 150, 150, 150, 40]
    for angles in np.random.default_rng(seed).uniform(-1, 1, (10, robot.joints)):
        data = posed(theirs, names, angles)
        feet = [data.body(f"foot_{s}").xpos + data.body(f"foot_{s}").xmat.reshape(3, 3) @ soles[s] for s in "LR"]
        np.testing.assert_allclose(robot.soles_in_base(angles), np.subtract(feet, [1, 2, 1]), atol=1e-4)
        np.testing.assert_allclose(
            Legs(robot)(torch.tensor(angles[None]).float())[0, :, 0] + torch.tensor([1, 2, 1]), feet, atol=1e-4
        )
        mirrored = robot.soles_in_base(angles[robot.mirror[0]] * robot.mirror[1])
        np.testing.assert_allclose(mirrored[::-1] * [1, -1, 1], robot.soles_in_base(angles), atol=1e-4)
        inertias = [joint_inertias(model, posed(model, names, angles), names) for model in (ours, theirs)]
        np.testing.assert_allclose(*inertias, atol=1e-3)
    assert [ours.joint(ours.actuator_trnid[k, 0]).name for k in range(ours.nu)] == names != sorted(names)
    assert joint_addresses(ours).tolist() != sorted(joint_addresses(ours))


def test_its_actions_do_what_the_g1s_do_on_both_legs_and_its_settings_are_scaled(tmp_path):
    config = Config().override({"robot.model": write_biped(tmp_path)[0], "robot.smoothing": 0})
    term, robot = ActionTerm(config), read_robot(config.robot.model)

    def moved(action, tick):
        joint_action = term.joint_action(torch.eye(13)[[action]] * 0.2, torch.tensor([tick]), torch.zeros(1, 12))
        after = robot.soles_in_base((term.default_pos + joint_action @ term.action_matrix)[0].numpy())
        return after - robot.soles_in_base(term.default_pos.numpy())

    assert term.clock.period == 44  # 40 steps, times the root of 1.22
    for foot, tick in enumerate((0.0, 22.0)):
        x, y, z = moved(3, tick)[foot]
        assert z == pytest.approx(0.8 * (np.cos(0.3) - np.cos(0.38)), abs=1e-3) and np.hypot(x, y) < 1e-3
        assert moved(0, tick)[foot, 0] < -0.05 and moved(1, tick)[foot, 1] * (1 - 2 * foot) > 0.03
    assert weights(config)["crouch"] == pytest.approx(-20 / 1.223**2, rel=1e-2)


def test_what_was_worked_out_can_be_overridden_and_the_feet_may_come_in_either_order(tmp_path):
    stated = {
        "size": 1.5,
        "torque_limit": {"knee.*": 200},
        "leg_actions": np.eye(6).tolist(),
        "mirror": {"neck": "-neck"},
    }
    shapes = {"trunk": [[0.1, 0, 0, 0, 0, 0, 0.2]]}
    robot = read_robot(write_biped(tmp_path, feet=["foot_R", "foot_L"], shapes=shapes, **stated)[0])
    assert (robot.size, robot.torque_limits[3], robot.feet[0].name, robot.mirror[1, -1]) == (1.5, 200, "foot_L", -1)
    assert robot.links[0].shapes.tolist() == shapes["trunk"] and (robot.leg_actions == np.eye(6)).all()


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"mjcf": "gone.xml"}, "no MJCF file at .*gone.xml"),
        ({"mjcf": "biped.yaml"}, "not an MJCF file"),
        ({"base": "trunkk"}, "base: Unknown body 'trunkk'. Did you mean 'trunk'"),
        ({"base": "pelvis"}, "base must be the top body, trunk"),
        ({"feet": ["foot_L"]}, "feet must be a list of 2"),
        ({"feet": ["foot_L", "foot_L"]}, "feet: both legs need five joints"),
        ({"feet": ["shin_L", "shin_R"]}, "That of shin_L has hip_yaw_L"),
        ({"damping": None}, "lacks the key damping"),
        ({"stifness": {}}, "Did you mean 'stiffness'"),
        ({"stiffness": {".*hip.*": 100}}, "stiffness needs .* none for knee_L"),
        ({"stiffness": {".*": "stiff"}}, r"stiffness: the entry '\.\*'"),
        ({"damping": {".*": -1}}, "damping must not be negative"),
        ({"damping": {"*knee": 1}}, r"damping: '\*knee' is not a regular expression"),
        ({"damping": {".*": 1, "knee": 1}}, "damping: 'knee' matches no joint"),
        ({"damping": {".*": 1, "knee_.": 2, "knee.*": 3}}, "damping gives the joint knee_. two values"),
        ({"default_joint_pos": {"neck": 30}}, "puts neck at 30"),
        ({"default_joint_pos": {"knee.*": 0.6}}, "are not mirror images"),
        ({"default_joint_pos": {"ankle_pitch.*": 0.4}}, "tilts the sole of foot_L by 23 degrees"),
        ({"leg_actions": [[1]]}, "leg_actions must be 6 rows"),
    ],
)
def test_a_bad_file_names_the_key_joint_or_body(tmp_path, changes, cause):
    with pytest.raises(InputError, match=cause):
        watchstep.train(tmp_path / "run", TINY, robot={"model": write_biped(tmp_path, **changes)[0]})
    assert not (tmp_path / "run").exists()


def test_the_command_reports_and_draws_and_isaac_lab_is_refused(tmp_path, capsys):
    path = write_biped(tmp_path)[0]
    assert main(["robot", str(path), "--out", f"{tmp_path}/biped.png"]) == 0 and (tmp_path / "biped.png").exists()
    assert "27.4 kg, 14 joints, 6 in each leg" in capsys.readouterr().out
    assert main(["train", "--out", f"{tmp_path}/run", "--robot.model", str(path), "--sim", "isaac"]) == 2
    assert "Isaac Lab runs only the 29-joint G1" in capsys.readouterr().err


def test_a_run_needs_none_of_its_robots_files_but_refuses_changed_ones(tmp_path):
    (files := tmp_path / "files").mkdir()
    path, folder = write_biped(files, joints=5)[0], tmp_path / "run"
    watchstep.train(folder, TINY, robot={"model": path}, stop_at=TINY.steps // 2, progress=False)
    write_biped(files, joints=5, size=2)
    with pytest.raises(InputError, match="has changed since"):
        watchstep.train(folder, resume=True)
    files = files.rename(tmp_path / "moved")
    run = watchstep.train(folder, resume=True, robot={"model": path}, progress=False)
    assert run.env_steps == TINY.steps and "description" not in (folder / "config.yaml").read_text()
    assert watchstep.train(tmp_path / "tuned", init=folder, steps=1, threads=1, progress=False).env_steps

    policy = OnnxPolicy(watchstep.export(run, tmp_path / "export"))
    assert policy.shapes["joint_pos"] == [1, 12] and str(tmp_path) not in json.dumps(policy.meta)
    assert_parity(run, policy, seconds=0.4)
    assert watchstep.collect_footholds(run, robots=2, seconds=0.2, terrains="flat").inputs.shape == (10, 2, 51)
    assert len(watchstep.evaluate(run, episodes=2, terrain="flat", threads=1).episodes) == 2
    tile = watchstep.make_tile("flat")
    ours, theirs = (walk(policy, tile, seconds=0.3, map="camera", mjcf=xml) for xml in (None, files / "biped.xml"))
    np.testing.assert_allclose(ours.qpos[-1], theirs.qpos[-1], atol=0.05)
    assert viz.View3D(ours, tile).html and np.isfinite(theirs.inputs[-1]["heights"]).mean() > 0.1
    with pytest.raises(InputError, match="for another robot"):
        Controller(Runtime(policy))


def test_a_log_is_read_by_its_robots_joints(tmp_path):
    path, time = write_biped(tmp_path)[0], np.arange(150) * 0.02
    robot = read_robot(path)
    pose = robot.motors["lab"].default_pos
    columns = {f"{name}_pos": np.full(150, angle) for name, angle in zip(robot.joint_names[:12], pose, strict=False)}
    still = {"base_pos": np.zeros((150, 3)), "base_quat": np.eye(4)[[0] * 150], "command": np.zeros((150, 3))}
    np.savez(tmp_path / "log.npz", time=time, **still, **columns)
    data = FootholdData.load(tmp_path / "log.npz", robot=path)
    assert data.feet_pos[9, 0, 0].tolist() == pytest.approx([0.04, 0.11, -0.2 - 0.8 * np.cos(0.3)], abs=1e-3)
    with pytest.raises(InputError, match="no values for left_hip_pitch_pos"):
        FootholdData.load(tmp_path / "log.npz")
