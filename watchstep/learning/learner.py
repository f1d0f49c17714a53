"""One iteration of co-training, on any host, and the state needed to carry on from it."""

from __future__ import annotations

import dataclasses
import time
from typing import Any

import torch

from watchstep.config import STEP_DT
from watchstep.learning.networks import Policy
from watchstep.learning.ppo import CoTrainingPPO, require_finite
from watchstep.process import torch_threads

COLUMNS = [
    "iteration", "env_steps", "wall_s", "mean_reward", "terrain_level", "episode_s", "fall_rate", "exploded",
    "action_std", "learning_rate", "refit", "loss/value", "loss/surrogate", "loss/entropy",
]  # fmt: skip


class Learner:
    def __init__(self, env: Any, policy: Policy) -> None:
        """`env` is an rsl-rl environment with a `task`, a `state_dict` and a `load_state_dict`."""
        self.env, self.task, self.config = env, env.task, env.task.config
        self.ppo = CoTrainingPPO(self.task, policy, env.get_observations())
        self.wall_s = 0.0
        # Spread the first episodes' ends, or every robot would be reset in the same step for ever after.
        self.task.age += (self.task.dice.share(env.num_envs) * self.task.max_age).floor()
        self.head_start = self.task.age.clone()
        horizon = self.ppo.refitter.fpm.horizon if self.ppo.refitter else 0
        self.columns = [
            *COLUMNS,
            *(f"fpm_error_cm/step_{k + 1}" for k in range(horizon)),
            *(f"level/{k}" for k in self._levels()),
            *(f"reward/{name}" for name in self.task.terms),
        ]

    @property
    def env_steps(self) -> int:
        return self.ppo.iteration * self.config.steps_per_iteration

    def iterate(self) -> dict[str, float]:
        """Collect one rollout, update, and return the iteration's row of metrics."""
        started, ppo = time.perf_counter(), self.ppo
        row = self.collect()
        with torch.enable_grad():
            row |= ppo.update()
        self.wall_s += time.perf_counter() - started
        return row | {
            "iteration": ppo.iteration,
            "env_steps": self.env_steps,
            "wall_s": self.wall_s,
            "action_std": ppo.actor.output_std[0].mean().item(),
            "learning_rate": ppo.learning_rate,
        }

    def collect(self) -> dict[str, float]:
        """Fill PPO's storage with one rollout, and return what happened in it."""
        env, ppo = self.env, self.ppo
        rewards, terms, lengths, falls, exploded = [], [], [], 0, 0
        # Between physics steps torch has only small tensors, and its idle threads would spin on the physics' cores.
        with torch.no_grad(), torch_threads(1):
            observations = env.get_observations()
            for _ in range(self.config.ppo.rollout_steps):
                actions = ppo.act(observations)
                if not actions.sum().isfinite():
                    require_finite({"action std": ppo.actor.output_std, "action": actions})
                observations, reward, done, extras = env.step(actions)
                ppo.process_env_step(observations, reward, done, extras)
                rewards.append(reward)
                terms.append(extras["reward_terms"])
                lengths.append(extras["episode_steps"] - self.head_start[done])
                self.head_start.masked_fill_(done, 0)
                falls += int(self.task.fell.sum())
                exploded += extras["exploded"]
            ppo.compute_returns(observations)
        episodes = torch.cat(lengths)
        return {
            "mean_reward": torch.stack(rewards).mean().item() / STEP_DT,
            "terrain_level": self.task.course.mean_level().item(),
            "episode_s": episodes.mean().item() * STEP_DT,
            "fall_rate": falls / len(episodes) if len(episodes) else float("nan"),
            "exploded": exploded,
            **{f"level/{name}": level for name, level in self._levels().items()},
            **{f"reward/{n}": v for n, v in zip(self.task.terms, torch.stack(terms).mean(0).tolist(), strict=True)},
        }

    def state_dict(self) -> dict[str, Any]:
        height_map = self.task.course.height_map  # kept, so that resuming does not depend on the user's file
        return self.ppo.save() | {
            "terrain_level": self.task.course.mean_level().item(),
            "height_map": torch.from_numpy(height_map.heights) if height_map else None,
            "config": dataclasses.asdict(self.config),
            "env_steps": self.env_steps,
            "wall_s": self.wall_s,
            "env": self.env.state_dict(),
            "head_start": self.head_start,
            "random_state": torch.get_rng_state(),
        }

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self.ppo.load(saved)
        self.env.load_state_dict(saved["env"])
        self.wall_s, self.head_start = saved["wall_s"], saved["head_start"]
        torch.set_rng_state(saved["random_state"])

    def _levels(self) -> dict[str, float]:
        """Mean level by kind of terrain, under names that need no quoting in a CSV header."""
        levels = self.task.course.level_by_kind().items()
        return {"".join(c if c.isalnum() else "_" for c in name): level for name, level in levels}
