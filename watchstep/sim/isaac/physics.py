"""Our G1s in an Isaac Lab scene: xyzw, one world, and joints and links in the backend's own order."""

from __future__ import annotations

import torch
import warp as wp
from isaaclab.scene import InteractiveScene
from torch import Tensor

from watchstep.robot.mjcf import SIDES
from watchstep.sim.env import Physics
from watchstep.sim.isaac.assets import tile_origins
from watchstep.task.rewards import motor_constants
from watchstep.task.state import RobotState
from watchstep.task.task import Task

TOUCHING = 1.0
"""A link counts as being in contact above this force, in newtons."""


class IsaacPhysics(Physics):
    def __init__(self, scene: InteractiveScene, task: Task) -> None:
        self.robot, self.contacts, self.task = scene["robot"], scene["contacts"], task
        self.soles = [scene[f"{side}_foot"] for side in SIDES]

        def indices(names: list[str], among: list[str]) -> Tensor:
            return torch.tensor([among.index(name) for name in names], device=task.device)

        self.motor = indices(self.robot.joint_names, task.robot.joint_names)  # of each of the backend's joints
        self.feet = indices([f"{side}_ankle_roll_link" for side in SIDES], self.contacts.sensor_names)
        self.torso = indices(["torso_link"], self.robot.body_names).int()
        self.origins = task.tick.new_tensor(tile_origins(task.terrain.tiles.tiles))
        self.placed = torch.ones_like(task.nobody)  # these have not been simulated since, so their sensors are stale
        self.targets = self.previous_targets = task.actions.default_pos.repeat(task.num_envs, 1)
        self._vary(indices(self.robot.body_names, [link.name for link in task.robot.links]))

    def _vary(self, link: Tensor) -> None:
        """Friction is left to Isaac Lab's own event, since each backend stores it in its own way."""
        robot, spec, variation = self.robot, self.task.robot, self.task.events.variation
        scale = variation.mass_scale[:, link]
        robot.set_masses_index(masses=robot.data.body_mass.torch * scale)
        robot.set_inertias_index(inertias=robot.data.body_inertia.torch * scale[..., None])
        centres = robot.data.body_com_pose_b.torch[:, self.torso].clone()
        centres[:, 0, :3] += variation.torso_com
        robot.set_coms_index(coms=centres, body_ids=self.torso)
        gains = torch.nn.functional.pad(variation.gain_scale, (0, spec.joints - spec.leg_joints), value=1.0)
        stiffness, damping = (
            (gains * motor_constants(self.task.config.robot, gains.device)[:2])[..., self.motor]
            .transpose(0, 1)
            .contiguous()
        )
        robot.write_joint_stiffness_to_sim_index(stiffness=stiffness)
        robot.write_joint_damping_to_sim_index(damping=damping)

    def drive(self, late: Tensor) -> None:
        """Set the targets of one physics step. The robots that are `late` [N] keep their previous ones."""
        targets = torch.where(late[:, None], self.previous_targets, self.targets)
        self.robot.actuators.target_command.set_position_mask(value=targets.index_select(1, self.motor))

    def start_step(self, targets: Tensor, torso_force: Tensor | None) -> None:
        self.previous_targets, self.targets, self.placed = self.targets, targets, torch.zeros_like(self.placed)
        if torso_force is not None:
            self.robot.permanent_wrench_composer.set_forces_and_torques_index(
                forces=torso_force[:, None], body_ids=self.torso, is_global=True
            )

    def read(self) -> RobotState:
        data, rest = self.robot.data, self.task.actions.default_pos.expand(self.task.num_envs, -1)
        pose, forces = data.root_link_pose_w.torch, self.contacts.data.net_forces_w.torch * ~self.placed[:, None, None]
        touching = (forces.norm(dim=-1) > TOUCHING).index_fill(1, self.feet, False)
        on_soles = [sensor.data.force_matrix_w.torch.sum(2) for sensor in self.soles]
        return RobotState(
            pose[:, :3] - self.origins[self.task.terrain.tile],
            pose[:, 3:].roll(1, 1),
            data.root_link_lin_vel_w.torch.clone(),
            data.root_link_ang_vel_b.torch.clone(),
            rest.index_copy(1, self.motor, data.joint_pos.torch),
            torch.zeros_like(rest).index_copy(1, self.motor, data.joint_vel.torch),
            torch.cat(on_soles, dim=1) * ~self.placed[:, None, None],
            touching.sum(1).float(),
        )

    def place(self, mask: Tensor, state: RobotState) -> None:
        robot, chosen, quat = self.robot, wp.from_torch(mask), state.base_quat.roll(-1, 1)
        pose = torch.cat([state.base_pos_w + self.origins[self.task.terrain.tile], quat], dim=1)
        turn = 2 * torch.linalg.cross(quat[:, :3], state.ang_vel_b)
        spin_w = state.ang_vel_b + quat[:, 3:] * turn + torch.linalg.cross(quat[:, :3], turn)
        position, velocity = (values.index_select(1, self.motor) for values in (state.joint_pos, state.joint_vel))
        robot.write_root_link_pose_to_sim_mask(root_pose=pose, env_mask=chosen)
        robot.write_root_link_velocity_to_sim_mask(
            root_velocity=torch.cat([state.lin_vel_w, spin_w], 1), env_mask=chosen
        )
        robot.write_joint_state_to_sim_mask(position=position, velocity=velocity, env_mask=chosen)
        self.placed, self.targets = self.placed | mask, torch.where(mask[:, None], state.joint_pos, self.targets)

    def push(self, velocity_w: Tensor) -> None:
        velocity = self.robot.data.root_com_vel_w.torch + torch.nn.functional.pad(velocity_w, (0, 4))
        self.robot.write_root_com_velocity_to_sim_mask(root_velocity=velocity)

    def state_dict(self) -> dict[str, Tensor]:
        return self.read()._asdict()

    def load_state_dict(self, saved: dict[str, Tensor]) -> None:
        state = RobotState(**{name: values.to(self.task.device) for name, values in saved.items()})
        self.place(torch.ones_like(self.placed), state)
