"""A batch of G1s stepped by `mujoco.rollout`. MuJoCo's conventions are converted here and nowhere else."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Sequence

import mujoco
import mujoco.rollout
import numpy as np
import torch
from torch import Tensor

from watchstep.config import STEP_DT, RobotConfig
from watchstep.robot import g1
from watchstep.robot.mjcf import LEG_SHAPES, SIDES, g1_spec, part_of
from watchstep.sim.host import Physics
from watchstep.sim.mujoco.ground import NearbyGround, Zone
from watchstep.task.randomisation import Variation
from watchstep.task.state import RobotState
from watchstep.terrain.tile import Tile

CTRL, FORCES = int(mujoco.mjtState.mjSTATE_CTRL), int(mujoco.mjtState.mjSTATE_XFRC_APPLIED)
INNER_SHAPES = ("left_ankle_roll_0", "left_knee_0"), ("right_ankle_roll_1", "right_knee_0")
NET_FORCE = 3  # a contact sensor's reduction


class MujocoPhysics(Physics):
    """Each robot has a model of its own, with its own masses, friction, gains and piece of ground."""

    def __init__(self, robot: RobotConfig, tiles: Sequence[Tile], variation: Variation, threads: int) -> None:
        spec = g1_spec(robot)
        self.ground = NearbyGround(spec, tiles, _zones(spec))
        model = _compile(spec, robot)
        self.substeps, self.joints, self.nq, self.torso = (
            robot.substeps,
            model.nu,
            model.nq,
            model.body("torso_link").id,
        )
        scratch = mujoco.MjData(model)
        self.models = [_varied(model, scratch, *row) for row in zip(*(v.cpu().numpy() for v in variation), strict=True)]
        self.ground.attach(self.models)
        self.datas = [mujoco.MjData(model) for _ in range(threads)]
        self.pool = mujoco.rollout.Rollout(nthread=threads if threads > 1 else 0)
        self.default_pos = torch.tensor(g1.MOTORS[robot.motors].default_pos, dtype=torch.float32)
        count, size = len(self.models), mujoco.mj_stateSize(model, mujoco.mjtState.mjSTATE_FULLPHYSICS)
        self.state = np.zeros((count, size))  # time, qpos, qvel
        self.sensors = np.zeros((count, model.nsensordata))
        self.targets = np.zeros((count, self.joints))
        self.awake = np.ones(count, dtype=bool)  # the others stay as they are, at no cost
        self._states = np.zeros((count, self.substeps, size))
        self._sensors = np.zeros((count, self.substeps, model.nsensordata))
        self._control = np.zeros((count, self.substeps, 0))

    def step(self, targets: Tensor, delay: Tensor, tile: Tensor, feet_w: Tensor, torso_force: Tensor | None) -> None:
        """Advance one control step. Each robot's new targets take effect `delay` physics steps into it."""
        base = self.state[:, 1:3]
        self.ground.update(tile.numpy(), np.concatenate([feet_w.numpy()[..., :2], base[:, None]], axis=1), base)
        control_spec = CTRL if torso_force is None else CTRL | FORCES
        width = mujoco.mj_stateSize(self.models[0], control_spec)
        if self._control.shape[2] != width:
            self._control = np.zeros((*self._control.shape[:2], width))
        previous, self.targets = self.targets, targets.numpy()[:, : self.joints].astype(float)
        late = np.arange(self.substeps) < delay.numpy()[:, None]
        self._control[..., : self.joints] = np.where(late[..., None], previous[:, None], self.targets[:, None])
        if torso_force is not None:
            start = self.joints + 6 * self.torso
            self._control[..., start : start + 3] = torso_force.numpy()[:, None]
        self.state[:, 0] = 0
        rows: slice | np.ndarray = slice(None) if self.awake.all() else np.flatnonzero(self.awake)
        models = list(itertools.compress(self.models, self.awake.tolist()))
        states, sensors = self._states[: len(models)], self._sensors[: len(models)]
        self.pool.rollout(
            models, self.datas, self.state[rows], self._control[rows], control_spec=control_spec, skip_checks=True,
            nstep=self.substeps, state=states, sensordata=sensors,
            chunk_size=max(len(models) // (32 * len(self.datas)), 1),
        )  # fmt: skip
        states[~(abs(states[:, -1, 0] - STEP_DT) < 1e-9)] = np.nan  # MuJoCo gave up on these part way
        self.state[rows], self.sensors[rows] = states[:, -1], sensors[:, -1]

    def read(self) -> RobotState:
        values, sensors = torch.from_numpy(self.state).float(), torch.from_numpy(self.sensors).float()
        qpos, qvel, count = values[:, 1 : 1 + self.nq], values[:, 1 + self.nq :], len(values)
        fused = self.default_pos[self.joints :].expand(count, -1)
        feet = sensors[:, :8].view(count, 2, 4)  # the number of contacts, then their net force
        return RobotState(
            qpos[:, :3], qpos[:, 3:7], qvel[:, :3], qvel[:, 3:6],
            torch.cat([qpos[:, 7:], fused], dim=1), torch.cat([qvel[:, 6:], torch.zeros_like(fused)], dim=1),
            feet[..., 1:], (sensors[:, 8] - feet[..., 0].sum(1)).clamp(min=0),
        )  # fmt: skip

    def place(self, mask: Tensor, state: RobotState) -> None:
        joints, rows = state.joint_pos[:, : self.joints], mask.numpy()
        parts = [*state[:2], joints, *state[2:4], state.joint_vel[:, : self.joints]]
        self.state[rows, 1:], self.sensors[rows] = torch.cat(parts, dim=1).numpy()[rows], 0
        self.targets[rows] = joints.numpy()[rows]

    def keep_awake(self, mask: Tensor) -> None:
        self.awake = mask.numpy()

    def push(self, velocity_w: Tensor) -> None:
        self.state[:, 1 + self.nq : 3 + self.nq] += velocity_w.numpy()

    def state_dict(self) -> dict[str, Tensor]:
        return {name: torch.tensor(getattr(self, name)) for name in ("state", "sensors", "targets")}

    def load_state_dict(self, saved: dict[str, Tensor]) -> None:
        for name, values in saved.items():
            getattr(self, name)[:] = values.numpy()

    def close(self) -> None:
        """Stop the threads."""
        self.pool.close()


def _zones(spec: mujoco.MjSpec) -> list[Zone]:
    """Each leg's shapes follow its foot; the rest, if there are any, follow the base."""
    parts = {geom.name: part_of(geom.parent.name) for geom in spec.geoms}
    legs = [[name for name, part in parts.items() if part in LEG_SHAPES and name.startswith(side)] for side in SIDES]
    upper = [name for name, part in parts.items() if part not in LEG_SHAPES]
    return [Zone(leg, 7, 0.28) for leg in legs] + ([Zone(upper, 16, 0.6)] if upper else [])


def _compile(spec: mujoco.MjSpec, robot: RobotConfig) -> mujoco.MjModel:
    sensor = {"type": mujoco.mjtSensor.mjSENS_CONTACT, "reftype": mujoco.mjtObj.mjOBJ_BODY}
    found, force = (1 << int(getattr(mujoco.mjtConDataField, f"mjCONDATA_{name}")) for name in ("FOUND", "FORCE"))
    for side in SIDES:
        spec.add_sensor(
            **sensor, refname=f"{side}_ankle_roll_link", objtype=mujoco.mjtObj.mjOBJ_BODY, objname="world",
            intprm=[found | force, NET_FORCE, 1],
        )  # fmt: skip
    spec.add_sensor(type=mujoco.mjtSensor.mjSENS_CONTACT, intprm=[found, 0, 1])
    if robot.body == "lab":  # with explicit pairs alone, MuJoCo skips its broad phase
        for geom in spec.geoms:
            geom.conaffinity = 0
        for left, right in itertools.product(*INNER_SHAPES) if robot.legs_collide else ():
            spec.add_pair(geomname1=left, geomname2=right)
    spec.memory = 4 << 20
    spec.option.iterations, spec.option.tolerance = 10, 1e-4
    # `rollout` cannot hand back a warm start, and starting from zero takes a fifth longer than having none.
    for flag in ("WARMSTART", "ISLAND", "AUTORESET"):
        spec.option.disableflags |= int(getattr(mujoco.mjtDisableBit, f"mjDSBL_{flag}"))
    model = spec.compile()
    model.vis.global_.bvactive = 0
    return model


def _varied(
    template: mujoco.MjModel, scratch: mujoco.MjData, friction: float, mass_scale: np.ndarray, torso_com: np.ndarray,
    gain_scale: np.ndarray,
) -> mujoco.MjModel:  # fmt: skip
    model, legs = copy.copy(template), slice(g1.LEG_JOINTS)
    model.pair_friction[:, :2] = friction
    model.body_mass[1:] *= mass_scale[: model.nbody - 1]
    model.body_inertia[1:] *= mass_scale[: model.nbody - 1, None]
    model.body_ipos[model.body("torso_link").id] += torso_com
    model.actuator_gainprm[legs, 0] *= gain_scale[0]
    model.actuator_biasprm[legs, 1:3] *= gain_scale.T
    mujoco.mj_setConst(model, scratch)
    return model
