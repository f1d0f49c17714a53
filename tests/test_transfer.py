"""An exported file on somebody else's model of the G1, in a loop that shares no code with the package."""

import json

import mujoco
import numpy as np
import onnxruntime
import pytest
from helpers import without_meshes
from scipy.spatial.transform import Rotation


def crosses_four_metres(path, xml, seed, speed):
    session, rng = onnxruntime.InferenceSession(str(path)), np.random.default_rng(seed)
    meta = {key: json.loads(text) for key, text in session.get_modelmeta().custom_metadata_map.items()}
    shapes = {port.name: port.shape for port in session.get_inputs()}
    spec = without_meshes(xml)
    spec.worldbody.add_geom(type=mujoco.mjtGeom.mjGEOM_PLANE, size=[0, 0, 1])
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

    while data.time < 6 / speed and data.qpos[2] > 0.5 and data.qpos[0] < 4:
        turn = Rotation.from_quat(data.qpos[3:7], scalar_first=True)
        readings = {
            "base_lin_vel": noisy(turn.inv().apply(data.qvel[:3]), 0.1),
            "base_ang_vel": noisy(data.qvel[3:6], 0.2),
            "base_quat": (turn * Rotation.from_rotvec(noisy(np.zeros(3), 0.03))).as_quat(scalar_first=True),
            "command": [speed, 0, 0],
            "joint_pos": noisy(data.qpos[q], 0.01),
            "joint_vel": noisy(data.qvel[v], 1.5),
            "heights": noisy(np.full(shapes["heights"][1:], -data.qpos[2]), 0.02),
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
