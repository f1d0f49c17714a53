"""A batch of G1s stepped by `mujoco.rollout`. MuJoCo's conventions are converted here and nowhere else."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import mujoco
import mujoco.rollout
import numpy as np
import torch
from torch import Tensor

from watchstep.config import STEP_DT, RobotConfig
from watchstep.robot import g1
from watchstep.robot.mjcf import LEG_SHAPES, SIDES, g1_spec, part_of
from watchstep.sim.env import Physics
from watchstep.sim.mujoco.ground import NearbyGround, Zone
from watchstep.task.events import Variation
from watchstep.task.state import RobotState
from watchstep.terrain.tile import Tile

CTRL, FORCES = int(mujoco.mjtState.mjSTATE_CTRL), int(mujoco.mjtState.mjSTATE_XFRC_APPLIED)
INNER_SHAPES = ("left_ankle_roll_0", "left_knee_0"), ("right_ankle_roll_1", "right_knee_0")
NET_FORCE = 3  # a contact sensor's reduction


class _HeadStart(NamedTuple):
    robots: np.ndarray  # [N], a mask
    began_at: np.ndarray  # their states
    result: Future[tuple[np.ndarray, np.ndarray]]


class MujocoPhysics(Physics):
    """Each robot has a model of its own, with its own masses, friction, gains and piece of ground."""

    def __init__(self, robot: RobotConfig, tiles: Sequence[Tile], variation: Variation, threads: int) -> None:
        spec = g1_spec(robot)
        self.ground = NearbyGround(spec, tiles, _zones(spec))
        model = _compile(spec, robot)
        self.substeps, self.joints, self.nq = robot.substeps, model.nu, model.nq
        self.torso = model.body("torso_link").id
        scratch = mujoco.MjData(model)
        self.models = [_varied(model, scratch, *row) for row in zip(*(v.cpu().numpy() for v in variation), strict=True)]
        self.ground.attach(self.models)
        self.pool, self.spare = _Pool(model, threads), _Pool(model, threads - 1) if threads > 1 else None
        self.background = ThreadPoolExecutor(1)
        self._ahead: _HeadStart | None = None
        self.default_pos = torch.tensor(g1.MOTORS[robot.motors].default_pos, dtype=torch.float32)
        count, size = len(self.models), mujoco.mj_stateSize(model, mujoco.mjtState.mjSTATE_FULLPHYSICS)
        self.state = np.zeros((count, size))  # time, qpos, qvel
        self.sensors = np.zeros((count, model.nsensordata))
        self.targets = np.zeros((count, self.joints))
        self.awake = np.ones(count, dtype=bool)  # the others stay as they are, at no cost

    def head_start(self, delay: Tensor, tile: Tensor, feet_w: Tensor) -> None:
        """Begin the next `step` on the cores that idle while the policy thinks. It changes no result.

        A robot that acts late takes its first physics step with the targets that it has already.
        """
        late = (delay.numpy() > 0) & self.awake
        if self.spare and late.any():
            self._follow(tile, feet_w)
            models, state = self._models(late), self.state[late]
            work = self.background.submit(self.spare.run, models, state, self.targets[late, None], CTRL)
            self._ahead = _HeadStart(late, state, work)

    def step(self, targets: Tensor, delay: Tensor, tile: Tensor, feet_w: Tensor, torso_force: Tensor | None) -> None:
        """Advance one control step. Each robot's new targets take effect `delay` physics steps into it."""
        control_spec = CTRL if torso_force is None else CTRL | FORCES
        control = np.zeros((len(self.models), self.substeps, mujoco.mj_stateSize(self.models[0], control_spec)))
        previous, self.targets = self.targets, targets.numpy()[:, : self.joints].astype(float)
        late = np.arange(self.substeps) < delay.numpy()[:, None]
        control[..., : self.joints] = np.where(late[..., None], previous[:, None], self.targets[:, None])
        if torso_force is not None:
            start = self.joints + 6 * self.torso
            control[..., start : start + 3] = torso_force.numpy()[:, None]
        begun = np.zeros_like(self.awake)
        if ahead := self._end_head_start():
            begun[ahead.robots] = unpushed = (self.state[ahead.robots] == ahead.began_at).all(axis=1)
            self.state[begun] = ahead.result.result()[0][unpushed]
        else:
            self._follow(tile, feet_w)
        for first, rows in enumerate([self.awake & ~begun, begun]):
            if rows.any():
                state, sensors = self.pool.run(
                    self._models(rows), self.state[rows], control[rows, first:], control_spec
                )
                state[~(abs(state[:, 0] - STEP_DT) < 1e-9)] = np.nan  # MuJoCo gave up on these part way
                self.state[rows], self.sensors[rows] = state, sensors

    def _follow(self, tile: Tensor, feet_w: Tensor) -> None:
        base, self.state[:, 0] = self.state[:, 1:3], 0
        self.ground.update(tile.numpy(), np.concatenate([feet_w.numpy()[..., :2], base[:, None]], axis=1), base)

    def _models(self, rows: np.ndarray) -> list[mujoco.MjModel]:
        return list(itertools.compress(self.models, rows.tolist()))

    def _end_head_start(self) -> _HeadStart | None:
        ahead, self._ahead = self._ahead, None
        if ahead:
            ahead.result.result()
        return ahead

    def read(self) -> RobotState:
        values, sensors = torch.from_numpy(self.state).float(), torch.from_numpy(self.sensors).float()
        qpos, qvel, count = values[:, 1 : 1 + self.nq], values[:, 1 + self.nq :], len(values)
        fused = self.default_pos[self.joints :].expand(count, -1)
        return RobotState(
            qpos[:, :3], qpos[:, 3:7], qvel[:, :3], qvel[:, 3:6],
            torch.cat([qpos[:, 7:], fused], dim=1), torch.cat([qvel[:, 6:], torch.zeros_like(fused)], dim=1),
            sensors[:, :6].view(count, 2, 3), (sensors[:, 6:] > 0).sum(1).float(),
        )  # fmt: skip

    def place(self, mask: Tensor, state: RobotState) -> None:
        self._end_head_start()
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
        self._end_head_start()
        for name, values in saved.items():
            columns = getattr(self, name)[:, : values.shape[1]]  # a migrated checkpoint has only the feet's sensors
            columns[:] = values.numpy()

    def close(self) -> None:
        """Stop the threads."""
        self.background.shutdown()
        for pool in filter(None, (self.pool, self.spare)):
            pool.rollout.close()


class _Pool:
    def __init__(self, model: mujoco.MjModel, threads: int) -> None:
        self.datas = [mujoco.MjData(model) for _ in range(threads)]
        self.rollout = mujoco.rollout.Rollout(nthread=threads if threads > 1 else 0)

    def run(
        self, models: list[mujoco.MjModel], state: np.ndarray, control: np.ndarray, control_spec: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """The states and the sensors after a physics step for each column of `control` [N, steps, width]."""
        states, sensors = (np.empty((*control.shape[:2], size)) for size in (state.shape[1], models[0].nsensordata))
        self.rollout.rollout(
            models, self.datas, state, np.ascontiguousarray(control), control_spec=control_spec, skip_checks=True,
            nstep=control.shape[1], state=states, sensordata=sensors,
            chunk_size=max(len(models) // (32 * len(self.datas)), 1),
        )  # fmt: skip
        return states[:, -1], sensors[:, -1]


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
            intprm=[force, NET_FORCE, 1],
        )  # fmt: skip
    for link in dict.fromkeys(geom.parent.name for geom in spec.geoms):
        if part_of(link) not in ("ankle_roll", "world"):
            spec.add_sensor(**sensor, refname=link, intprm=[found, 0, 1])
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
    try:
        model, legs = copy.copy(template), slice(g1.LEG_JOINTS)
    except RuntimeError as error:  # MuJoCo gives no reason
        raise MemoryError("There is no room for another robot's model.") from error
    model.pair_friction[:, :2] = friction
    model.body_mass[1:] *= mass_scale[: model.nbody - 1]
    model.body_inertia[1:] *= mass_scale[: model.nbody - 1, None]
    model.body_ipos[model.body("torso_link").id] += torso_com
    model.actuator_gainprm[legs, 0] *= gain_scale[0]
    model.actuator_biasprm[legs, 1:3] *= gain_scale.T
    mujoco.mj_setConst(model, scratch)
    return model
