"""The method for a manager-based task of your own: an observation term, and the PPO that co-trains it."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch
from isaaclab.envs import ManagerBasedRLEnv
from isaaclab.managers import ManagerTermBase, ObservationTermCfg, SceneEntityCfg
from torch import Tensor

from watchstep.config import Config, FpmConfig
from watchstep.errors import InputError
from watchstep.frames import heading, rotate
from watchstep.learning import runs
from watchstep.learning.ppo import CoTrainingPPO
from watchstep.perception.model import FootholdModel, model_class
from watchstep.perception.sampler import PatchSampler
from watchstep.registry import OBSERVATIONS
from watchstep.task.state import CONTACT_FORCE

__all__ = ["CoTrainingPPO", "foothold_patches"]
ROBOT = SceneEntityCfg("robot")


class foothold_patches(ManagerTermBase):
    """`height_scan`, read only around each foot's predicted touchdown: [N, feet x (2 + cells)].

    For each foot it gives the prediction's xy, in the scanner's frame, and then the patch, in `height_scan`'s
    units. A ray that hits nothing reads as deep as `height_scan` clips to. The terms of all groups share one model.

    Args:
        sensor_cfg: a ray caster with a grid of odd size, aligned by yaw.
        contact_cfg: a contact sensor, with the feet as its `body_names`.
        command_name: the velocity command.
        fpm: a checkpoint whose foothold model is used and never refitted. By default the patches start under the
            standing feet, and `CoTrainingPPO` moves them.
        fpm_settings: changes to the paper's `fpm` settings, such as `{"refit_every": 100}`.
    """

    def __init__(self, cfg: ObservationTermCfg, env: ManagerBasedRLEnv) -> None:
        super().__init__(cfg, env)
        params = cfg.params
        self.robot, self.joints = env.scene[params["asset_cfg"].name], params["asset_cfg"].joint_ids
        self.scanner, self.contacts = env.scene[params["sensor_cfg"].name], env.scene[params["contact_cfg"].name]
        feet = params["contact_cfg"].body_names
        if not feet:
            raise InputError("foothold_patches needs the feet: give contact_cfg their body_names.")
        sensed, names = self.contacts.find_sensors(feet, preserve_order=params["contact_cfg"].preserve_order)
        self.sensed = torch.tensor(sensed, device=env.device)
        self.feet = torch.tensor([self.robot.body_names.index(name) for name in names], device=env.device)
        grid = self.scanner.cfg.pattern_cfg
        self.cells = tuple(round(side / grid.resolution) + 1 for side in grid.size)
        if self.scanner.cfg.ray_alignment != "yaw" or not all(cells % 2 for cells in self.cells):
            raise InputError(f"foothold_patches needs ray_alignment='yaw' and a grid of odd size; got {self.cells}.")
        self.sampler = PatchSampler(tuple(params["patch_cells"]), self.cells, grid.resolution).to(env.device)
        self.centre = torch.tensor(self.scanner.cfg.offset.pos[:2], device=env.device)
        if not hasattr(env, "foothold_term"):
            env.foothold_term, self.fixed, self.fpm = self, bool(params["fpm"]), self._model()
        self.fpm = env.foothold_term.fpm

    def _model(self) -> FootholdModel:
        params, inputs, feet = self.cfg.params, self._inputs().shape[1], len(self.feet)
        settings: FpmConfig = Config.from_preset("paper").override({"fpm": params["fpm_settings"] or {}}).fpm
        model = model_class(settings)(inputs, params["horizon"] or feet, feet, settings).requires_grad_(False).eval()
        if not params["fpm"]:
            frame = self.footstep_frame()
            x, y, _ = (frame["feet_pos"][0] - frame["base_pos"][0]).T
            stance = torch.stack(rotate(x, y, frame["heading"][0, 0], -frame["heading"][0, 1]), dim=1)
            return model.fix((stance - self.centre).tolist()).to(self.device)
        saved = runs.read_tensors(Path(params["fpm"]).expanduser())
        try:
            model.load_state_dict(saved.get("fpm_state_dict") or saved["state_dict"])
        except (KeyError, RuntimeError):
            raise InputError(f"{params['fpm']} holds no foothold model for {inputs} inputs and {feet} feet.") from None
        return model.to(self.device)

    def _inputs(self) -> Tensor:
        """The paper's: velocities, gravity, the command and the joints, without noise."""
        data = self.robot.data
        values = {
            "base_lin_vel": data.root_lin_vel_b.torch,
            "base_ang_vel": data.root_ang_vel_b.torch,
            "gravity": data.projected_gravity_b.torch,
            "command": self._command(),
            "joint_pos_paper": (data.joint_pos.torch - data.default_joint_pos.torch)[:, self.joints],
            "joint_vel": data.joint_vel.torch[:, self.joints],
        }
        return torch.cat([OBSERVATIONS[name].scale * part for name, part in values.items()], dim=1)

    def _command(self) -> Tensor:
        return self._env.command_manager.get_command(self.cfg.params["command_name"])

    def footstep_frame(self) -> dict[str, Tensor]:
        """What `FootholdData` keeps of this moment. Its base is the middle of the scanner's grid."""
        scanner = self.scanner.data
        cos, sin = heading(scanner.quat_w.torch.roll(1, 1))
        centre = torch.stack([*rotate(self.centre[0], self.centre[1], cos, sin), 0 * cos], dim=1)
        forces = self.contacts.data.net_normal_forces_w.torch.index_select(1, self.sensed)
        return {
            "inputs": self._inputs(),
            "base_pos": scanner.pos_w.torch + centre,
            "heading": torch.stack([cos, sin], dim=1),
            "velocity": self.robot.data.root_lin_vel_b.torch[:, :2].clone(),
            "command": self._command().clone(),
            "feet_pos": self.robot.data.body_pos_w.torch.index_select(1, self.feet),
            "contact": forces.norm(dim=-1) > CONTACT_FORCE,
            "phase": torch.zeros_like(cos),
            "first": self._env.episode_length_buf == 0,
        }

    def __call__(
        self,
        env: ManagerBasedRLEnv,
        sensor_cfg: SceneEntityCfg,
        contact_cfg: SceneEntityCfg,
        command_name: str = "base_velocity",
        asset_cfg: SceneEntityCfg = ROBOT,
        patch_cells: tuple[int, int] = (7, 7),
        horizon: int = 0,
        offset: float = 0.5,
        fpm: str = "",
        fpm_settings: dict[str, Any] | None = None,
    ) -> Tensor:
        scanner, (rows, columns) = self.scanner.data, self.cells
        scan = scanner.pos_w.torch[:, 2:] - scanner.ray_hits_w.torch[..., 2] - offset
        scan = torch.where(scan.isfinite(), scan, 1.0)
        by_rows = self.scanner.cfg.pattern_cfg.ordering == "yx"
        maps = scan.view(-1, rows, columns) if by_rows else scan.view(-1, columns, rows).mT
        footholds = self.fpm(self._inputs())[:, -len(self.feet) :]
        return torch.cat([footholds, self.sampler(maps, footholds).heights], dim=2).flatten(1)
