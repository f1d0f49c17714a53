"""The task on Isaac Lab."""

from __future__ import annotations

import contextlib
import io
import math
import warnings
import weakref
from pathlib import Path
from typing import Any, ClassVar

import torch
import warp as wp
from isaaclab.envs import DirectRLEnv, mdp
from isaaclab.managers import EventTermCfg, SceneEntityCfg
from isaaclab.sensors import ContactSensorCfg
from tensordict import TensorDict
from torch import Tensor

from watchstep.config import STEP_DT, Config
from watchstep.errors import InputError
from watchstep.learning import runs, warm_start
from watchstep.learning.runner import new_policy, new_task
from watchstep.robot.mjcf import SIDES
from watchstep.sim.env import Env
from watchstep.sim.isaac import assets
from watchstep.sim.isaac.configs import LabEnvCfg
from watchstep.sim.isaac.physics import IsaacPhysics
from watchstep.task.curriculum import Curriculum
from watchstep.task.task import Task
from watchstep.terrain.height_map import HeightMap


class G1Env(DirectRLEnv):
    """Isaac Lab holds one simulation per process, so a new `G1Env` closes the one before it."""

    cfg: LabEnvCfg
    _open: ClassVar[weakref.WeakSet[G1Env]] = weakref.WeakSet()

    def __init__(
        self,
        cfg: LabEnvCfg,
        render_mode: str | None = None,
        task: Task | None = None,
        **more: Any,
    ) -> None:
        """Without a `task`, that which `cfg.watchstep` describes is built, with an untrained `policy`."""
        if "cuda" in cfg.sim.device and not torch.cuda.is_available():
            raise InputError("Isaac Lab was told to use a GPU, as `isaaclab` does by default. Add --device cpu.")
        for earlier in list(self._open):
            earlier.close()
        if task is None:
            config, height_map = _settings(cfg)
            self.policy = new_policy(config)
            task = new_task(self.policy, Curriculum(config, height_map), cfg.sim.device)
        self.task, self.resets = task, True
        everyone = torch.ones_like(task.nobody)
        start = task.reset(everyone)
        sizes = {group: values.shape[1] for group, values in task.observe(start).items()}
        cfg.observation_space, cfg.state_space, cfg.action_space = (
            sizes["policy"],
            sizes.get("critic", 0),
            task.actions.outputs,
        )
        _furnish(cfg, task)
        super().__init__(cfg, render_mode, **more)
        self._open.add(self)
        self.physics = IsaacPhysics(self.scene, task)
        self.physics.place(everyone, start)

    def reset(self, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        if seed is not None:  # Isaac Lab seeds only the global streams
            self.task.rng.generator.manual_seed(self.seed(seed) + 2**31)
        return super().reset(options=options)

    def _pre_physics_step(self, actions: Tensor) -> None:
        task, self.substep = self.task, 0
        self.physics.start_step(task.act(actions), task.events.torso_force(task.terrain.mean_level()))
        self.physics.push(task.push())

    def _apply_action(self) -> None:
        self.physics.drive(late=self.task.events.delay > self.substep)
        self.substep += 1

    def _get_dones(self) -> tuple[Tensor, Tensor]:
        return self.task.terminate(self.physics.read())

    def _get_rewards(self) -> Tensor:
        if not self.task.critic:
            return torch.zeros_like(self.task.episode_steps)
        reward, report = self.task.reward()
        log = {f"reward/{name}": mean for name, mean in zip(self.task.rewards, report["reward_terms"], strict=True)}
        self.extras = {"report": report, "log": log | {"curriculum/terrain_level": self.task.terrain.mean_level()}}
        return reward

    def _reset_envs_from_buffer(self) -> None:
        """By mask: Isaac Lab's own asks the GPU who is done, in every step."""
        if self.resets:
            self._reset_mask(self.reset_buf)

    def _reset_idx(self, env_ids: Tensor) -> None:
        self._reset_mask(torch.zeros_like(self.reset_buf).index_fill(0, env_ids.long(), True))

    def _reset_mask(self, done: Tensor) -> None:
        self.physics.place(done, self.task.reset(done))
        self.episode_length_buf.masked_fill_(done, 0)

    def _get_observations(self) -> dict[str, Tensor]:
        return self.task.observe(self.physics.read()) if self.resets else {}


def _settings(cfg: LabEnvCfg) -> tuple[Config, HeightMap | None]:
    """The task's settings with Isaac Lab's options applied. In `isaaclab play`, those of the run being played."""
    config, preset = Config().override(cfg.watchstep), Config().override(type(cfg)().watchstep).flat()
    taken = {
        "ppo.robots": ("--num_envs", cfg.scene.num_envs),
        "seed": ("--seed", cfg.seed),
        "steps": ("--max_iterations", 0),
    }
    for key, (option, value) in taken.items():
        if value is not None and config.flat()[key] not in (preset[key], value):
            raise InputError(f"Under Isaac Lab's own commands, use {option} in place of env.watchstep.{key}.")
    if cfg.playing and cfg.log_dir and runs.checkpoints(Path(cfg.log_dir)):
        info, saved = runs.inspect(cfg.log_dir)
        config = info.config.override({"ppo.rollout_steps": 16, "ppo.minibatches": 1})
        if saved.get("height_map") is not None:
            config = config.override({"sim": "isaac", "ppo.robots": cfg.scene.num_envs})
            return config, HeightMap.stored(saved["height_map"].numpy(), config.terrain)
    seed = config.seed if cfg.seed is None else cfg.seed
    config = config.override({"sim": "isaac", "ppo.robots": cfg.scene.num_envs, "seed": seed})
    config = warm_start.with_inherited_settings(config, None)
    return config, HeightMap.from_config(config.terrain) if config.terrain.file else None


def _furnish(cfg: LabEnvCfg, task: Task) -> None:
    """Set the time step, and add the robot and the ground."""
    config, friction = task.config, sorted(task.config.randomisation.friction)
    cfg.decimation = cfg.sim.render_interval = config.robot.substeps
    cfg.sim.dt, cfg.episode_length_s = STEP_DT / cfg.decimation, config.episode.length_s
    if hasattr(cfg.sim.physics, "num_substeps"):  # Newton's
        cfg.sim.physics.num_substeps = math.ceil(cfg.sim.dt / assets.LONGEST_STEP - 1e-6)
    cfg.sim.use_newton_actuators = not config.randomisation.max_delay  # these take one target for a whole control step
    cfg.scene.num_envs, cfg.scene.robot = task.num_envs, assets.g1_cfg(config.robot)
    cfg.scene.contacts = ContactSensorCfg(prim_path="{ENV_REGEX_NS}/Robot/Geometry/pelvis(/.*_link)?")
    # Newton picks the terrain out by its shape. PhysX does so by its path, and only for a sensor of one link.
    by = "filter_shape_prim_expr" if hasattr(cfg.sim.physics, "num_substeps") else "filter_prim_paths_expr"
    for side in SIDES:
        foot = f"{{ENV_REGEX_NS}}/Robot/Geometry/pelvis/.*/{side}_ankle_roll_link"
        setattr(cfg.scene, f"{side}_foot", ContactSensorCfg(prim_path=foot, **{by: ["/World/ground/mesh"]}))
    cfg.scene.ground = assets.ground_cfg(task.terrain.tiles.tiles, friction[0])
    ranges = {"static_friction_range": tuple(friction), "dynamic_friction_range": tuple(friction)}
    others = {"asset_cfg": SceneEntityCfg("robot"), "restitution_range": (0.0, 0.0), "num_buckets": 64}
    cfg.events = {
        "friction": EventTermCfg(func=mdp.randomize_rigid_body_material, mode="startup", params=ranges | others)
    }


class IsaacEnv(Env):
    """A `G1Env` behind the interface that training and evaluation use."""

    def __init__(self, env: G1Env) -> None:
        self.env = env
        super().__init__(env.task, env.physics)

    @classmethod
    def of(cls, task: Task) -> IsaacEnv:
        """Start Isaac Lab for `task`, on Newton, without its start-up messages."""
        cfg = LabEnvCfg(seed=task.config.seed)
        cfg.sim.device, cfg.sim.save_logs_to_file, wp.config.log_level = task.device, False, wp.LOG_WARNING
        with contextlib.redirect_stdout(io.StringIO()), warnings.catch_warnings(action="ignore"):
            return cls(G1Env(cfg, task=task))

    def advance(self, actions: Tensor) -> tuple[Tensor, Tensor]:
        self.env.resets = False
        _, _, fell, timed_out, _ = self.env.step(actions)
        self.env.resets = True
        return fell.clone(), timed_out.clone()

    def step(self, actions: Tensor) -> tuple[TensorDict, Tensor, Tensor, dict[str, Any]]:
        _, reward, fell, timed_out, extras = self.env.step(actions)
        return self.get_observations(), reward, fell | timed_out, extras | {"time_outs": timed_out.clone()}

    def get_observations(self) -> TensorDict:
        return TensorDict(self.env.obs_buf, batch_size=[self.num_envs])

    def _keep(self, groups: dict[str, Tensor]) -> TensorDict:
        self.env.obs_buf = groups  # where Isaac Lab's own wrapper looks too
        return self.get_observations()

    def close(self) -> None:
        self.env.close()
