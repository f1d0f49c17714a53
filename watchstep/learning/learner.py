"""Co-training on any host: its checks, its metrics, and the state needed to carry on from it."""

from __future__ import annotations

import dataclasses
import time
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor

from watchstep.config import STEP_DT, Config
from watchstep.errors import TrainingError
from watchstep.learning import ranks
from watchstep.learning.migrations import FORMAT_VERSION
from watchstep.learning.networks import Policy
from watchstep.learning.ppo import TaskPPO, require_finite
from watchstep.process import torch_threads
from watchstep.task.curriculum import Curriculum
from watchstep.task.task import Task
from watchstep.terrain.height_map import HeightMap

COLUMNS = [
    "iteration", "env_steps", "wall_s", "mean_reward", "terrain_level", "episode_s", "fall_rate", "exploded",
    "action_std", "learning_rate", "refit", "loss/value", "loss/surrogate", "loss/entropy",
]  # fmt: skip


def new_training(config: Config, height_map: HeightMap | None, device: str) -> tuple[Policy, Task]:
    """An untrained policy, and the task on the curriculum's first level."""
    torch.default_generator.manual_seed(config.seed)
    policy = Policy(config)
    # The task's stream must differ from the global one, which draws the actions, and from other processes'.
    seed = config.seed + 2**31 + ranks.rank() * 2**20
    return policy, Task(config, policy.observer, Curriculum(config, height_map), seed, device)


class Learner(TaskPPO):
    """`iterate` runs an iteration; rsl-rl's runner can do so instead. Nothing is read back before `update`."""

    def __init__(self, env: Any, policy: Policy, device: str = "cpu") -> None:
        """`env` is a host of the task."""
        super().__init__(env.task, policy, env.get_observations(), device)
        self.env, self.course = env, env.task.course
        self.env_steps, self.wall_s = 0, 0.0
        self.reports: list[dict[str, Tensor]] = []
        self._spread_episodes()
        horizon = self.refitter.fpm.horizon if self.refitter else 0
        self.columns = [
            *COLUMNS,
            *(f"fpm_error_cm/step_{k + 1}" for k in range(horizon)),
            *(f"level/{k}" for k in self._levels()),
            *(f"reward/{name}" for name in self.task.terms),
        ]

    def _spread_episodes(self) -> None:
        """Cut the first episodes short at random, or every robot would be reset in the same step for ever after."""
        self.task.age += (self.task.dice.share(self.task.robots) * self.task.max_age).floor()
        self.head_start = self.task.age.clone()

    def iterate(self) -> dict[str, float]:
        """Collect one rollout, update, and return the iteration's row of metrics."""
        self.collect()
        with torch.enable_grad():
            return self.update()

    def collect(self) -> None:
        # Between physics steps torch has only small tensors, and its idle threads would spin on the physics' cores.
        with torch.inference_mode(), torch_threads(1):
            observations = self.env.get_observations().to(self.device)
            for _ in range(self.config.ppo.rollout_steps):
                observations, reward, done, extras = self.env.step(self.act(observations).to(self.env.device))
                observations = observations.to(self.device)
                self.process_env_step(observations, reward.to(self.device), done.to(self.device), extras)
            self.compute_returns(observations)

    def act(self, obs: TensorDict) -> Tensor:
        if not self.reports:
            self.started = time.perf_counter()
            self._settle()
        return super().act(obs)

    def process_env_step(self, obs: TensorDict, rewards: Tensor, dones: Tensor, extras: dict[str, Any]) -> None:
        report, done = extras["report"], dones.bool().to(self.head_start.device)
        seen = torch.stack([obs["policy"].sum(), obs["critic"].sum()])
        lengths = (report["age"] - self.head_start) * done
        self.reports.append(report | {"reward": rewards.mean(), "done": done, "lengths": lengths, "seen": seen})
        self.head_start = self.head_start * ~done
        super().process_env_step(obs, rewards - self.fall_cost * report["fell"].to(rewards), dones, extras)

    def update(self) -> dict[str, float]:
        """Check the rollout, learn from it, and return the iteration's row of metrics."""
        steps = {name: torch.stack([report[name] for report in self.reports]) for name in self.reports[0]}
        self.reports = []
        self._check(steps)
        learnt = super().update()
        self.env_steps += self.config.steps_per_iteration * ranks.count()
        self.wall_s += time.perf_counter() - self.started
        episodes = steps["done"].sum()
        return {
            "iteration": self.iteration,
            "env_steps": self.env_steps,
            "wall_s": self.wall_s,
            "mean_reward": steps["reward"].mean().item() / STEP_DT,
            "terrain_level": self.course.mean_level().item(),
            "episode_s": (steps["lengths"].sum() / episodes).item() * STEP_DT,
            "fall_rate": (steps["fell"].sum() / episodes).item(),
            "exploded": int(steps["exploded"].sum()),
            "action_std": self.actor.output_std[0].mean().item(),
            "learning_rate": self.learning_rate,
            **{f"loss/{name}": learnt[name] for name in ("value", "surrogate", "entropy")},
            **{name: value for name, value in learnt.items() if name.startswith(("refit", "fpm"))},
            **{f"level/{name}": level for name, level in self._levels().items()},
            **{f"reward/{n}": v for n, v in zip(self.task.terms, steps["reward_terms"].mean(0).tolist(), strict=True)},
        }

    def _settle(self) -> None:
        """Once the robot walks, noise in the gradient and in the actions holds it back, and so does recklessness.

        So from a fifth of `ppo.settle_by` until then, the KL target falls to a tenth and the entropy bonus to nothing,
        while the horizon doubles and a fall comes to cost `ppo.fall_cost`.
        """
        ppo = self.config.ppo
        settled = min(max((self.env_steps / ppo.settle_by - 0.2) / 0.8, 0), 1) if ppo.settle_by else 0
        self.desired_kl, self.entropy_coef = ppo.desired_kl * 0.1**settled, ppo.entropy * (1 - settled)
        self.gamma, self.fall_cost = ppo.gamma + (1 - ppo.gamma) * (1 - 0.5**settled), ppo.fall_cost * settled

    def _check(self, steps: dict[str, Tensor]) -> None:
        """Name the first thing that went wrong in a rollout: all that came after it only follows from it."""
        actions, exploded = self.storage.actions.sum((1, 2)), steps["exploded"].sum(1).tolist()
        many = max(self.task.robots // 10, 1)  # a few explosions are bad luck; more mean that something is broken
        if max(exploded) <= many and all(x.isfinite().all() for x in (actions, steps["reward_terms"], steps["seen"])):
            return
        for step, count in enumerate(exploded):
            require_finite({"action std": self.actor.output_std, "action": actions[step]})
            if count > many:
                raise TrainingError(
                    f"The physics state of {count} of {self.task.robots} robots stopped being finite at once."
                )
            names = [
                *(f"reward term `{name}`" for name in self.task.terms),
                "`policy` observation",
                "`critic` observation",
            ]
            require_finite(dict(zip(names, [*steps["reward_terms"][step], *steps["seen"][step]], strict=True)))

    def save(self) -> dict[str, Any]:
        height_map = self.course.height_map  # kept, so that resuming does not depend on the user's file
        return super().save() | {
            "format_version": FORMAT_VERSION,
            "terrain_level": self.course.mean_level().item(),
            "height_map": torch.from_numpy(height_map.heights) if height_map else None,
            "config": dataclasses.asdict(self.config),
            "env_steps": self.env_steps,
            "wall_s": self.wall_s,
            "env": self.env.state_dict(),
            "frames": self.refitter.frames if self.refitter else [],
            "head_start": self.head_start,
            "random_state": self._random().get_state(),
        }

    def load(self, loaded_dict: dict[str, Any], load_cfg: dict[str, bool] | None = None, strict: bool = True) -> bool:
        """Carry on exactly, if these are the robots that were saved; otherwise start new episodes on their levels."""
        saved = loaded_dict
        self.env_steps, self.wall_s = saved["env_steps"], saved["wall_s"]
        carries_on = super().load(saved, load_cfg, strict)
        same_devices = len(saved["random_state"]) == len(self._random().get_state())
        stored, here = saved["config"], self.config
        same_robots = (stored["sim"], stored["seed"], stored["ppo"]["robots"]) == (here.sim, here.seed, here.ppo.robots)
        if ranks.rank() == 0 and same_devices and same_robots:
            self.env.load_state_dict(saved["env"])
            self.head_start = saved["head_start"].to(self.task.device)
            self._random().set_state(saved["random_state"].cpu())
            if self.refitter:
                frames = saved["frames"]
                self.refitter.frames = [{key: x.to(self.task.device) for key, x in frame.items()} for frame in frames]
        else:
            self.task.dice.generator.manual_seed(self.task.dice.generator.initial_seed() + self.iteration)
            self._random().manual_seed(self.config.seed + ranks.rank() * 2**20 + self.iteration)
            self.restart_at(saved["env"]["task"]["course.level"])
            self._spread_episodes()
        return carries_on

    def restart_at(self, levels: Tensor) -> None:
        """Start new episodes on the `levels` of any number of robots, which are in order of their kind of terrain."""
        robots = self.task.robots
        self.course.level.copy_(levels[((torch.arange(robots) + 0.5) * len(levels) / robots).long()])
        self.env.restart()

    def _random(self) -> torch.Generator:
        """The stream from which actions and minibatches are drawn."""
        device = torch.device(self.device)
        return torch.cuda.default_generators[device.index or 0] if device.type == "cuda" else torch.default_generator

    def _levels(self) -> dict[str, float]:
        """Mean level by kind of terrain, under names that need no quoting in a CSV header."""
        levels = self.course.level_by_kind().items()
        return {"".join(c if c.isalnum() else "_" for c in name): level for name, level in levels}
