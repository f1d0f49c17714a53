import hashlib
import json
import shutil
import zipfile

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from helpers import TINY, assert_parity, assert_same_run, calm_env
from scipy.spatial.transform import Rotation

import watchstep
from watchstep import InputError, make_tile
from watchstep.deploy import Runtime
from watchstep.exporting import PACKAGE
from watchstep.frames import heading, rotate
from watchstep.graph import standing_inputs
from watchstep.perception.views import METHODS, View
from watchstep.robot import G1
from watchstep.sim.mujoco.playback import OnnxPolicy, walk

FOLDER = ["STEPS.md", "policy.onnx", "requirements.txt", "watchstep.pyz"]
SHAPES = {"base_lin_vel": [1, 3], "base_ang_vel": [1, 3], "base_quat": [1, 4], "command": [1, 3],
          "joint_pos": [1, 29], "joint_vel": [1, 29], "heights": [1, 49, 33], "state": [1, 16]}  # fmt: skip


@pytest.mark.parametrize("name", list(METHODS))
@pytest.mark.slow
def test_every_method_trains_resumes_exports_and_evaluates(name, tmp_path, monkeypatch):
    size = {"robots": 4, "rollout_steps": 10} if name == "ame2" else {"rollout_steps": 48 if "fpm" in name else 4}
    config = TINY.override({"perception": name, "terrain.kinds": "boxes", "ppo": size, "fpm.refit_every": 2})
    steps = 2 * config.steps_per_iteration
    run = watchstep.train(tmp_path / "whole", config, steps=steps, progress=False)
    watchstep.train(tmp_path / "parts", config, steps=1, progress=False)
    watchstep.train(tmp_path / "parts", resume=True, steps=steps, progress=False)
    assert_same_run(tmp_path / "whole", tmp_path / "parts")
    assert (run.metrics.refit.iloc[-1] == 1) == ("fpm" in name)

    policy = OnnxPolicy(watchstep.export(run, tmp_path / "export"))
    assert policy.shapes == SHAPES
    assert [port.name for port in policy.session.get_outputs()] == ["joint_targets", "footholds", "next_state"]
    assert_parity(run, policy, seconds=1)

    monkeypatch.setattr("watchstep.evaluation.suites.LOCOMOTION_S", 0.5)
    scores = watchstep.evaluate(run, episodes=2, terrain=watchstep.HeightMap(np.zeros((2, 2)), 1.0), threads=1)
    assert len(scores.episodes) == 2 and 0 <= scores["all_falls"]["file"] <= 100


def test_a_method_of_ones_own_on_the_paper_preset(tmp_path, monkeypatch):
    class Ahead(View):
        count = 1

        def centres(self, body):
            return 0.5 * body.command[:, None, :2]

    monkeypatch.setitem(METHODS, "ahead", Ahead)
    paper = watchstep.Config.from_preset("paper").override({"terrain.kinds": "flat", "ppo.robots": 4, "threads": 1})
    run = watchstep.train(tmp_path / "run", paper, perception="ahead", steps=1, progress=False)
    policy = OnnxPolicy(watchstep.export(run, tmp_path))
    assert policy.shapes == SHAPES | {"heights": [1, 33, 21], "state": [1, 30]}
    assert_parity(run, policy, seconds=1)


def test_the_pretrained_file_matches_torch_and_keeps_the_contract(pretrained, exported):
    policy = OnnxPolicy(exported)
    assert_parity(pretrained, policy, seconds=4)
    assert policy.meta["joint_names"][3] == "left_knee_joint" and len(policy.meta["joint_names"]) == 29
    assert (policy.meta["stiffness"][3], policy.meta["damping"][3], policy.meta["default_joint_pos"][3]) == (
        150,
        4,
        0.55,
    )
    assert [policy.meta[key] for key in ("format_version", "step_dt", "heights_origin", "heights_resolution")] == [
        1,
        0.02,
        [-1.2, -0.8],
        0.05,
    ]
    assert sorted(path.name for path in exported.parent.iterdir()) == FOLDER
    assert b".py" not in exported.read_bytes().replace(b"pytorch", b"")


@pytest.mark.parametrize("tick", [5, 31])
def test_a_tilted_and_turned_robot_gets_the_same_targets_in_training_and_from_the_file(pretrained, exported, tick):
    policy = OnnxPolicy(exported)
    with calm_env([make_tile("stones", 1.0)], config=pretrained.config) as env:
        task = env.task
        task.observer.load_state_dict(pretrained.policy.observer.state_dict())
        state = task.standing(torch.tensor([[0.713, 0.831]]), torch.zeros(1))
        state.base_quat[:] = torch.nn.functional.normalize(torch.tensor([[0.9, 0.1, -0.08, 0.4]]))
        state.lin_vel_w[:], state.ang_vel_b[:] = torch.tensor([0.4, 0.5, 0.1]), torch.tensor([0.2, -0.3, 0.4])
        state.joint_pos[0, :12] += torch.linspace(-0.15, 0.15, 12)
        env.physics.place(torch.ones_like(env.task.nobody), state)
        task.commands.hold(torch.tensor([[0.7, 0.1, 0.3]]))
        task.tick[:], task.action[:] = tick, torch.linspace(0.5, -0.5, 12)
        action = pretrained.policy.actor.mean(env.observe()["policy"])
        inputs = {"state": torch.cat([task.tick[:, None], task.action, torch.zeros(1, 3)], dim=1)}
        expected = task.act(action)

    quat, base = state.base_quat[0].numpy(), state.base_pos_w[0].numpy()
    x, y = rotate(*policy.map_points(), *heading(quat))
    grid = make_tile("stones", 1.0).raster()
    inputs |= {
        "base_lin_vel": Rotation.from_quat(quat, scalar_first=True).inv().apply(state.lin_vel_w.numpy()),
        "base_ang_vel": state.ang_vel_b, "base_quat": state.base_quat, "command": task.env.command,
        "joint_pos": state.joint_pos, "joint_vel": state.joint_vel,
        "heights": [grid[((x + base[0] + 5) / 0.025).astype(int), ((y + base[1] + 5) / 0.025).astype(int)] - base[2]],
    }  # fmt: skip
    targets = policy({name: np.asarray(value, dtype=np.float32) for name, value in inputs.items()})[0]
    np.testing.assert_allclose(targets, expected, atol=1e-4)


def test_exported_footholds_are_left_then_right_and_ahead(exported):
    episode = walk(exported, make_tile("flat"), seconds=3)
    footholds = np.array([outputs[1][0] for outputs in episode.outputs[50:]])
    assert (footholds[:, 0, 1] > footholds[:, 1, 1]).all()
    assert footholds[..., 0].mean() == pytest.approx(0.38, abs=0.12)  # 0.6 m/s x a mean wait of 0.4 s, + half a step


@pytest.mark.parametrize("name", list(SHAPES))
@pytest.mark.parametrize("value", [np.nan, np.inf, -1e6])
def test_targets_stay_within_the_joint_limits_whatever_is_read(pretrained, exported, name, value):
    inputs = {key: tensor.numpy() for key, tensor in standing_inputs(pretrained.policy).items()}
    inputs[name][:] = value
    targets = OnnxPolicy(exported)(inputs)[0][0]
    assert ((targets >= G1.joint_limits[:, 0]) & (targets <= G1.joint_limits[:, 1])).all()


def test_a_truncated_or_newer_file_names_its_cause(exported, tmp_path):
    (tmp_path / "cut.onnx").write_bytes(exported.read_bytes()[:5000])
    model = onnx.load(exported)
    onnx.helper.set_model_props(model, {"format_version": "99"})
    onnx.save(model, tmp_path / "new.onnx")
    for name, cause in (("cut.onnx", "truncated"), ("new.onnx", "newer than this release")):
        with pytest.raises(InputError, match=cause):
            OnnxPolicy(tmp_path / name)


def test_no_changed_byte_gets_past_the_checksum(exported, tmp_path):
    content, path, rng = exported.read_bytes(), tmp_path / "policy.onnx", np.random.default_rng(0)
    stated = onnxruntime.InferenceSession(exported).get_modelmeta().custom_metadata_map["watchstep_sha256"]
    assert json.loads(stated) == hashlib.sha256(content[:-88]).hexdigest()
    metadata = content.index(b"\x08checksum") - 3
    places = [*range(20), *range(metadata, metadata + 60), *range(len(content) - 100, len(content))]
    path.write_bytes(content)
    with path.open("r+b", buffering=0) as file:
        for place in [*places, *rng.integers(len(content), size=50)]:
            for flipped in (1, rng.integers(2, 256), 0):
                file.seek(place)
                file.write(bytes([content[place] ^ flipped]))
                if flipped:
                    with pytest.raises(InputError, match=r"checksum is wrong|newer than this release"):
                        Runtime(path)
    assert Runtime(path).step_dt == 0.02


@pytest.mark.slow
def test_exporting_again_keeps_and_names_whatever_is_not_ours_to_replace(
    pretrained, exported, tmp_path, caplog, monkeypatch
):
    def contents(folder):
        return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}

    def warned():
        return [record.message for record in caplog.records if record.name.startswith("watchstep")]

    folder, ours = tmp_path / "export", contents(exported.parent)
    earlier = shutil.copytree(PACKAGE, tmp_path / "watchstep")
    for name in ("STEPS.md", "requirements.txt", "driver.py"):
        (earlier / "deploy" / name).write_text(f"# another release's {name}")
    with monkeypatch.context() as patch:
        patch.setattr("watchstep.exporting.PACKAGE", earlier)
        watchstep.export(pretrained, folder)
    assert contents(folder)["STEPS.md"] != ours["STEPS.md"]
    watchstep.export(pretrained, folder)
    assert contents(folder) == ours and not warned()

    (folder / "STEPS.kept-1.md").write_text("older notes")
    (folder / "STEPS.md").write_bytes(ours["STEPS.md"] + b"my notes")
    (folder / "requirements.txt").write_text("flask")
    shutil.copy(PACKAGE.parent / "tests/stored/v1/policy.onnx", folder)
    with zipfile.ZipFile(folder / "watchstep.pyz", "a") as archive:
        archive.writestr("watchstep/mine.py", "")
    theirs = contents(folder)
    watchstep.export(pretrained, folder)
    kept = dict(
        zip(
            FOLDER,
            ["STEPS.kept-2.md", "policy.kept-1.onnx", "requirements.kept-1.txt", "watchstep.kept-1.pyz"],
            strict=True,
        )
    )
    assert contents(folder) == ours | {"STEPS.kept-1.md": b"older notes"} | {
        kept[name]: theirs[name] for name in FOLDER
    }
    assert all(any(name in line and kept[name] in line for line in warned()) for name in FOLDER)
