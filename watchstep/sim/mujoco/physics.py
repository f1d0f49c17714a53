"""A batch of robots stepped by MuJoCo. MuJoCo's conventions are converted here and nowhere else."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import mujoco
import numpy as np
import torch
from torch import Tensor

from watchstep.config import STEP_DT, RobotConfig
from watchstep.robot import RobotSpec, robot_of
from watchstep.robot.mjcf import build_model, joint_addresses
from watchstep.sim.env import Physics
from watchstep.sim.mujoco.batch import STATE, make_batch
from watchstep.sim.mujoco.ground import NearbyTerrain, Zone
from watchstep.task.events import Variation
from watchstep.task.state import RobotState
from watchstep.terrain.tile import Tile

NET_FORCE = 3  # a contact sensor's reduction


class MujocoPhysics(Physics):
    """One model, of which each simulation has its own masses, friction, gains and piece of terrain."""

    def __init__(self, config: RobotConfig, tiles: Sequence[Tile], variation: Variation, threads: int) -> None:
        robot, count = robot_of(config), len(variation.friction)
        spec = build_model(robot, config)
        self.terrain = NearbyTerrain(spec, tiles, _zones(spec, robot))
        self.model = _compile(spec, robot, config)
        self.substeps, self.joints, self.torso = config.substeps, self.model.nu, self.model.body(robot.torso).id
        self.addresses = joint_addresses(self.model)
        self.batch = make_batch(self.model, count, threads)
        _vary(self.batch, robot, *(values.cpu().numpy() for values in variation))
        self.terrain.attach(self.batch)
        self.time, self.qpos, self.qvel, self.forces = map(self.batch.bind, STATE)
        self.sensed = self.batch.bind("sensordata")
        self.sensors, self.targets = np.zeros(self.sensed.shape, np.float32), np.zeros((count, self.joints))
        self.fused_pos = torch.tensor(robot.motors[config.motors].default_pos[self.joints :]).float().expand(count, -1)
        self.awake = np.arange(count)  # the others stay as they are, at no cost

    def step(self, targets: Tensor, delay: Tensor, tile: Tensor, feet_w: Tensor, torso_force: Tensor | None) -> None:
        """Advance one control step. Each robot's new targets take effect `delay` physics steps into it."""
        previous, self.targets = self.targets, targets.numpy()[:, : self.joints].astype(float)
        late, awake = np.arange(self.substeps) < delay.numpy()[:, None], self.awake
        control = np.where(late[..., None], previous[:, None], self.targets[:, None])
        self.forces[:, self.torso, :3] = 0 if torso_force is None else torso_force.numpy()
        self.terrain.update(tile.numpy(), np.concatenate([feet_w.numpy(), self.qpos[:, None, :3]], axis=1))
        self.time[:] = 0
        try:
            self.batch.rollout(self.substeps, control[awake], ids=awake, record=())
        except RuntimeError as error:
            if not hasattr(error, "ids"):  # with them, only those simulations failed, and their time stands still
                raise
        self.sensors[awake] = self.sensed[awake]
        self.qpos[awake[~(abs(self.time[awake] - STEP_DT) < 1e-9)]] = np.nan  # MuJoCo gave up on these part way

    def read(self) -> RobotState:
        qpos, qvel, sensors = (torch.from_numpy(x.astype(np.float32)) for x in (self.qpos, self.qvel, self.sensors))
        addresses = torch.from_numpy(self.addresses)
        return RobotState(
            base_pos_w=qpos[:, :3],
            base_quat=qpos[:, 3:7],
            lin_vel_w=qvel[:, :3],
            ang_vel_b=qvel[:, 3:6],
            joint_pos=torch.cat([qpos.index_select(1, addresses), self.fused_pos], dim=1),
            joint_vel=torch.nn.functional.pad(qvel.index_select(1, addresses - 1), (0, self.fused_pos.shape[1])),
            foot_force_w=sensors[:, :6].view(-1, 2, 3),
            body_contacts=sensors[:, 6:].clamp(max=1).sum(1),
        )

    def place(self, mask: Tensor, state: RobotState) -> None:
        rows = mask.numpy()
        position, quat, lin_vel, ang_vel, joint_pos, joint_vel = (values.numpy()[rows] for values in state[:6])
        self.targets[rows] = joint_pos[:, : self.joints]
        order = self.addresses.argsort()
        self.qpos[rows] = np.hstack([position, quat, joint_pos[:, order]])
        self.qvel[rows] = np.hstack([lin_vel, ang_vel, joint_vel[:, order]])
        self.sensors[rows] = 0

    def keep_awake(self, mask: Tensor) -> None:
        self.awake = np.flatnonzero(mask.numpy())

    def push(self, velocity_w: Tensor) -> None:
        self.qvel[:, :2] += velocity_w.numpy()

    def state_dict(self) -> dict[str, Tensor]:
        return {name: torch.tensor(getattr(self, name)) for name in ("qpos", "qvel", "sensors", "targets")}

    def load_state_dict(self, saved: dict[str, Tensor]) -> None:
        for name, values in saved.items():  # a migrated checkpoint has only the feet's sensors
            getattr(self, name)[:, : values.shape[1]] = values.numpy()

    def close(self) -> None:
        """Let go of the batch and of every view into it, which stops its threads."""
        vars(self).clear()


def _zones(spec: mujoco.MjSpec, robot: RobotSpec) -> list[Zone]:
    """Each leg's shapes follow its foot; the rest, if there are any, follow the base."""
    lower = [(shin.name, foot.name) for shin, foot in zip(robot.shins, robot.feet, strict=True)]
    legs = [[geom.name for geom in spec.geoms if geom.parent.name in links] for links in lower]
    upper, size = [geom.name for geom in spec.geoms if geom.name not in legs[0] + legs[1]], max(robot.size, 1)
    zones = [Zone(leg, 7, 0.28 * size, 0.2) for leg in legs]
    return zones + ([Zone(upper, 16, 0.6 * size, max(robot.stature, 1))] if upper else [])


def _compile(spec: mujoco.MjSpec, robot: RobotSpec, config: RobotConfig) -> mujoco.MjModel:
    sensor = {"type": mujoco.mjtSensor.mjSENS_CONTACT, "reftype": mujoco.mjtObj.mjOBJ_BODY}
    found, force = (1 << int(getattr(mujoco.mjtConDataField, f"mjCONDATA_{name}")) for name in ("FOUND", "FORCE"))
    for foot in robot.feet:
        spec.add_sensor(
            **sensor,
            refname=foot.name,
            objtype=mujoco.mjtObj.mjOBJ_BODY,
            objname="world",
            intprm=[force, NET_FORCE, 1],
        )
    for link in dict.fromkeys(geom.parent.name for geom in spec.geoms):
        if link not in ("world", *(foot.name for foot in robot.feet)):
            spec.add_sensor(**sensor, refname=link, intprm=[found, 0, 1])
    if config.body == "lab":  # with explicit pairs alone, MuJoCo skips its broad phase
        for geom in spec.geoms:
            geom.conaffinity = 0
        inner = [
            (f"{foot.name}_{(side * foot.shapes[:, 2]).argmin()}", f"{shin.name}_0")
            for side, foot, shin in zip((1, -1), robot.feet, robot.shins, strict=True)
        ]
        for left, right in itertools.product(*inner) if config.legs_collide else ():
            spec.add_pair(geomname1=left, geomname2=right)
    spec.memory = 4 << 20
    spec.option.iterations, spec.option.tolerance = 10, 1e-4
    for flag in ("ISLAND", "AUTORESET", "WARMSTART"):  # at this step, trying a warm start costs more than it saves
        spec.option.disableflags |= int(getattr(mujoco.mjtDisableBit, f"mjDSBL_{flag}"))
    model = spec.compile()
    model.vis.global_.bvactive = 0
    return model


def _vary(
    batch: Any,
    robot: RobotSpec,
    friction: np.ndarray,
    mass_scale: np.ndarray,
    torso_com: np.ndarray,
    gain_scale: np.ndarray,
) -> None:
    links = [robot.index(batch.model.body(body).name) for body in range(1, batch.model.nbody)]
    legs, mass_scale = slice(robot.leg_joints), mass_scale[:, links]
    batch.expand("pair_friction")[..., :2] = friction[:, None, None]
    batch.expand("body_mass")[:, 1:] *= mass_scale
    batch.expand("body_inertia")[:, 1:] *= mass_scale[..., None]
    batch.expand("body_ipos")[:, batch.model.body(robot.torso).id] += torso_com
    batch.expand("actuator_gainprm")[:, legs, 0] *= gain_scale[:, 0]
    batch.expand("actuator_biasprm")[:, legs, 1:3] *= gain_scale.transpose(0, 2, 1)
    batch.set_const()
