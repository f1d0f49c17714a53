"""An exported file on somebody else's model of the G1, in a loop that shares only its loader with the package."""

import json

import mujoco
import numpy as np
import onnxruntime
import pytest
from scipy.spatial.transform import Rotation

from watchstep.robot.mjcf import without_meshes


def blocks_of(ground, rng):
    """Rows of x from, x to, y from, y to and the top, for a lane along x. Around them is a pit."""
    start = rng.uniform(0.8, 1.2)
    if ground == "flat":
        return [(-9, 9, -9, 9, 0)]
    if ground.endswith(("gap", "drop")):
        size = int(ground.split()[0]) / 100
        return [(-9, start, -9, 9, 0), (start + size, 9, -9, 9, 0) if "gap" in ground else (start, 9, -9, 9, -size)]
    if ground == "stones":
        rows = [(start + 0.1 + 0.5 * i, rng.uniform(0, 0.5)) for i in range(8)]
        stones = [(x, x + 0.4, y + 0.5 * j, y + 0.5 * j + 0.4, 0) for x, y in rows for j in range(-5, 4)]
        return [(-9, start, -9, 9, 0), *stones]
    rise, edges = 0.17 if ground == "stairs up" else -0.17, [-9, *(start + 0.3 * np.arange(8)), 9]
    return [(edges[k], edges[k + 1], -9, 9, k * rise) for k in range(9)]


def crosses_four_metres(path, xml, seed, speed, ground="flat"):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session, rng = onnxruntime.InferenceSession(str(path), options), np.random.default_rng(seed)
    meta = {key: json.loads(text) for key, text in session.get_modelmeta().custom_metadata_map.items()}
    shapes = {port.name: port.shape for port in session.get_inputs()}
    spec = without_meshes(xml)
    blocks = np.array(blocks_of(ground, rng))
    for x0, x1, y0, y1, top in blocks:
        size, middle = [(x1 - x0) / 2, (y1 - y0) / 2, 1], [(x0 + x1) / 2, (y0 + y1) / 2, top - 1]
        spec.worldbody.add_geom(type=mujoco.mjtGeom.mjGEOM_BOX, size=size, pos=middle)
    cells = np.stack(np.indices(shapes["heights"][1:]), -1) * meta["heights_resolution"] + meta["heights_origin"]
    model = spec.compile()
    model.opt.timestep, model.dof_armature[6:] = 0.002, 0.01
    data = mujoco.MjData(model)
    q, v = (
        [getattr(model.joint(name), address)[0] for name in meta["joint_names"]] for address in ("qposadr", "dofadr")
    )
    data.qpos[2], data.qpos[q] = 0.78, meta["default_joint_pos"]
    targets, state = np.array(meta["default_joint_pos"]), np.zeros(shapes["state"][1])

    def noisy(values, width):
        return values + rng.uniform(-width, width, np.shape(values))

    while data.time < 6.5 / speed and data.qpos[0] < 4:
        turn = Rotation.from_quat(data.qpos[3:7], scalar_first=True)
        if turn.apply([0, 0, 1])[2] < 0.7 or data.qpos[2] < blocks[:, 4].min() + 0.4:
            break
        yaw = turn.as_euler("ZYX")[0]
        x, y = np.moveaxis(cells @ [[np.cos(yaw), np.sin(yaw)], [-np.sin(yaw), np.cos(yaw)]] + data.qpos[:2], -1, 0)
        x0, x1, y0, y1, top = blocks.T[..., None, None]
        heights = np.where((x >= x0) & (x < x1) & (y >= y0) & (y < y1), top, -3).max(0)
        readings = {
            "base_lin_vel": noisy(turn.inv().apply(data.qvel[:3]), 0.1),
            "base_ang_vel": noisy(data.qvel[3:6], 0.2),
            "base_quat": (turn * Rotation.from_rotvec(noisy(np.zeros(3), 0.03))).as_quat(scalar_first=True),
            "command": [speed, 0, 0],
            "joint_pos": noisy(data.qpos[q], 0.01),
            "joint_vel": noisy(data.qvel[v], 1.5),
            "heights": noisy(heights - data.qpos[2], 0.02),
            "state": state,
        }
        (new_targets,), _, (state,) = session.run(
            None, {k: np.array([x], dtype=np.float32) for k, x in readings.items()}
        )
        for substep in range(10):
            targets = new_targets if substep == 5 else targets
            torque = meta["stiffness"] * (targets - data.qpos[q]) - meta["damping"] * data.qvel[v]
            data.qfrc_applied[v] = torque.clip(-88, 88)
            mujoco.mj_step(model, data)
    return data.qpos[0] >= 4


@pytest.mark.parametrize("speed", [0.5, 0.8])
def test_crosses_flat_ground_at_2_ms_with_noise_and_10_ms_of_delay(outside, request, speed):
    path = request.config.getoption("--policy") or request.getfixturevalue("exported")
    crossed = sum(crosses_four_metres(path, outside / "g1/g1_capsules.xml", seed, speed) for seed in range(10))
    print(f"{crossed} of 10 at {speed} m/s")
    assert crossed >= 9


@pytest.mark.parametrize(
    ("ground", "needed"),
    [
        ("stairs up", 8), ("stairs down", 8), ("stones", 8), ("30 cm gap", 7), ("55 cm gap", 7),
        ("60 cm drop", 7),
    ],
)  # fmt: skip
def test_the_pretrained_policy_crosses_hard_ground_there_too(outside, request, ground, needed):
    path = request.config.getoption("--policy") or request.getfixturevalue("exported")
    xml, speeds = outside / "g1/g1_capsules.xml", np.linspace(0.5, 0.8, 10)
    crossed = sum(crosses_four_metres(path, xml, seed, speed, ground) for seed, speed in enumerate(speeds))
    print(f"{crossed} of 10: {ground}")
    assert crossed >= needed
