"""The runner: PPO's iterations on our task, with their checks and metrics, and the state needed to carry on."""

from __future__ import annotations

import time
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor

from watchstep.config import STEP_DT, Config
from watchstep.errors import TrainingError
from watchstep.learning import ranks, user_parts
from watchstep.learning.algorithm import build_ppo
from watchstep.learning.migrations import FORMAT_VERSION
from watchstep.learning.policy import Policy
from watchstep.learning.ppo import require_finite
from watchstep.process import torch_threads
from watchstep.task.curriculum import Curriculum, annealing
from watchstep.task.task import Task
from watchstep.terrain.height_map import HeightMap

PROGRESS_COLUMNS = ["iteration", "env_steps", "wall_s", "mean_reward", "terrain_level", "episode_s", "fall_rate"]
PPO_COLUMNS = ["exploded", "action_std", "learning_rate", "refit", "loss/value", "loss/surrogate", "loss/entropy"]


def new_training(config: Config, height_map: HeightMap | None, device: str) -> tuple[Policy, Task]:
    """An untrained policy, and the task on the curriculum's first level."""
    torch.default_generator.manual_seed(config.seed)
    policy = Policy(config)
    # The task's stream must differ from the global one, which draws the actions, and from other processes'.
    seed = config.seed + 2**31 + ranks.rank() * 2**20
    return policy, Task(config, policy.observer, Curriculum(config, height_map), seed, device)


class Runner:
    """Trains `policy` on `env`, an `iterate` at a time. Nothing is read back from the device before `update`."""

    def __init__(self, env: Any, policy: Policy, device: str = "cpu") -> None:
        self.env, self.policy, self.device = env, policy, device
        self.task, self.config, self.terrain = env.task, env.task.config, env.task.terrain
        self.ppo = build_ppo(self.task, policy, env.get_observations(), device)
        self.env_steps, self.wall_s = 0, 0.0
        self.earlier_steps = 0  # of the run that this one began from; they count towards annealing
        self.reports: list[dict[str, Tensor]] = []
        self.spread_episodes()
        horizon = self.ppo.refitter.fpm.horizon if self.ppo.refitter else 0
        self.columns = [
            *PROGRESS_COLUMNS,
            *PPO_COLUMNS,
            *(f"fpm_error_cm/step_{k + 1}" for k in range(horizon)),
            *(f"level/{k}" for k in self._levels()),
            *(f"reward/{name}" for name in self.task.rewards),
        ]

    @property
    def iteration(self) -> int:
        return self.ppo.iteration

    def spread_episodes(self) -> None:
        """Cut the first episodes short at random, or every env would be reset in the same step for ever after."""
        self.task.episode_steps += (self.task.rng.unit(self.task.num_envs) * self.task.max_steps).floor()
        self.skipped_steps = self.task.episode_steps.clone()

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
            self.ppo.compute_returns(observations)

    def act(self, obs: TensorDict) -> Tensor:
        if not self.reports:
            self.started = time.perf_counter()
            self.anneal()
        return self.ppo.act(obs)

    def process_env_step(self, obs: TensorDict, rewards: Tensor, dones: Tensor, extras: dict[str, Any]) -> None:
        report, done = extras["report"], dones.bool().to(self.skipped_steps.device)
        sums = torch.stack([obs["policy"].sum(), obs["critic"].sum()])
        lengths = (report["episode_steps"] - self.skipped_steps) * done
        self.reports.append(report | {"reward": rewards.mean(), "done": done, "lengths": lengths, "observed": sums})
        self.skipped_steps = self.skipped_steps * ~done
        self.ppo.process_env_step(obs, rewards, dones, extras)

    def update(self) -> dict[str, float]:
        """Check the rollout, learn from it, and return the iteration's row of metrics."""
        steps = {name: torch.stack([report[name] for report in self.reports]) for name in self.reports[0]}
        self.reports = []
        self._check(steps)
        learnt = self.ppo.update()
        if learnt.get("refit"):
            self.policy.observer.view.fitted.fill_(True)
        self.env_steps += self.config.steps_per_iteration * ranks.count()
        self.wall_s += time.perf_counter() - self.started
        episodes, terms = steps["done"].sum(), steps["reward_terms"].mean(0).tolist()
        return {
            "iteration": self.iteration,
            "env_steps": self.env_steps,
            "wall_s": self.wall_s,
            "mean_reward": steps["reward"].mean().item() / STEP_DT,
            "terrain_level": self.terrain.mean_level().item(),
            "episode_s": (steps["lengths"].sum() / episodes).item() * STEP_DT,
            "fall_rate": (steps["fell"].sum() / episodes).item(),
            "exploded": int(steps["exploded"].sum()),
            "action_std": self.ppo.actor.output_std[0].mean().item(),
            "learning_rate": self.ppo.learning_rate,
            **{f"loss/{name}": learnt[name] for name in ("value", "surrogate", "entropy")},
            **{name: value for name, value in learnt.items() if name.startswith(("refit", "fpm"))},
            **{f"level/{name}": level for name, level in self._levels().items()},
            **{f"reward/{name}": value for name, value in zip(self.task.rewards, terms, strict=True)},
        }

    def anneal(self) -> None:
        """Once the robot walks, noise in the gradient and in the actions holds it back, and so does recklessness.

        So the KL target falls to a tenth and the entropy bonus to nothing, while the horizon doubles and the reward
        term `fall_cost` comes in.
        """
        settings, ppo = self.config.ppo, self.ppo
        share = self.task.annealing = annealing(self.config, self.earlier_steps + self.env_steps)
        ppo.desired_kl, ppo.entropy_coef = settings.desired_kl * 0.1**share, settings.entropy * (1 - share)
        ppo.gamma = settings.gamma + (1 - settings.gamma) * (1 - 0.5**share)

    def _check(self, steps: dict[str, Tensor]) -> None:
        """Name the first thing that went wrong in a rollout: all that came after it only follows from it."""
        actions, exploded = self.ppo.storage.actions.sum((1, 2)), steps["exploded"].sum(1).tolist()
        many = max(self.task.num_envs // 10, 1)  # a few explosions are bad luck; more mean that something is broken
        sums = torch.cat([steps["reward_terms"], steps["observed"]], dim=1)
        if max(exploded) <= many and actions.isfinite().all() and sums.isfinite().all():
            return
        names = [
            *(f"reward term `{name}`" for name in self.task.rewards),
            "`policy` observation",
            "`critic` observation",
        ]
        for step, count in enumerate(exploded):
            require_finite({"action std": self.ppo.actor.output_std, "action": actions[step]})
            if count > many:
                raise TrainingError(
                    f"The physics state of {count} of {self.task.num_envs} robots stopped being finite at once."
                )
            require_finite(dict(zip(names, sums[step], strict=True)))

    def save(self) -> dict[str, Any]:
        height_map = self.terrain.height_map  # kept, so that resuming does not depend on the user's file
        return {
            **self.ppo.save(),
            **self.policy.weights(),
            "format_version": FORMAT_VERSION,
            "terrain_level": self.terrain.mean_level().item(),
            "height_map": torch.from_numpy(height_map.heights) if height_map else None,
            "config": self.config.model_dump(),
            "user_parts": user_parts.used_by(self.config),
            "env_steps": self.env_steps,
            "earlier_steps": self.earlier_steps,
            "wall_s": self.wall_s,
            "env": self.env.state_dict(),
            "frames": self.ppo.refitter.frames if self.ppo.refitter else [],
            "early_refit": bool(self.ppo.refitter and self.ppo.refitter.early),
            "skipped_steps": self.skipped_steps,
            "random_state": self._random().get_state(),
        }

    def load(self, saved: dict[str, Any]) -> None:
        """Carry on exactly, if these are the envs that were saved; otherwise start new episodes on their levels."""
        self.env_steps, self.earlier_steps, self.wall_s = saved["env_steps"], saved["earlier_steps"], saved["wall_s"]
        self.ppo.load(saved)
        self.policy.load_weights(saved)
        same_devices = len(saved["random_state"]) == len(self._random().get_state())
        stored, here, refitter = saved["config"], self.config, self.ppo.refitter
        same_envs = (stored["sim"], stored["seed"], stored["ppo"]["robots"]) == (here.sim, here.seed, here.ppo.robots)
        if refitter:
            refitter.early = saved["early_refit"]
        if ranks.rank() == 0 and same_devices and same_envs:
            self.env.load_state_dict(saved["env"])
            self.skipped_steps = saved["skipped_steps"].to(self.task.device)
            self._random().set_state(saved["random_state"].cpu())
            if refitter:
                refitter.frames = [{key: x.to(self.task.device) for key, x in each.items()} for each in saved["frames"]]
        else:
            self.task.rng.generator.manual_seed(self.task.rng.generator.initial_seed() + self.iteration)
            self._random().manual_seed(self.config.seed + ranks.rank() * 2**20 + self.iteration)
            self.restart_at(saved)
            self.spread_episodes()

    def restart_at(self, saved: dict[str, Any]) -> None:
        """Start new episodes on the levels of a checkpoint, whose envs may be more or fewer, or on their mean."""
        count, stored = self.task.num_envs, saved["config"]["terrain"]
        levels = (saved["terrain_level"] + (torch.arange(count) * 0.618) % 1).floor().long()
        if "env" in saved and tuple(stored["kinds"]) == self.config.terrain.kinds:  # envs are in order of their kind
            each = saved["env"]["task"]["terrain.level"]
            levels = each[((torch.arange(count) + 0.5) * len(each) / count).long()]
        self.terrain.level.copy_(levels)
        self.env.restart()

    def _random(self) -> torch.Generator:
        """The stream from which actions and minibatches are drawn."""
        device = torch.device(self.device)
        return torch.cuda.default_generators[device.index or 0] if device.type == "cuda" else torch.default_generator

    def _levels(self) -> dict[str, float]:
        """Mean level by kind of terrain, under names that need no quoting in a CSV header."""
        levels = self.terrain.level_by_kind().items()
        return {"".join(c if c.isalnum() else "_" for c in name): level for name, level in levels}
