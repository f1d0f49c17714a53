"""The runner: PPO's iterations on our task, with their checks and metrics, and the state needed to carry on."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any

import numpy as np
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
from watchstep.learning.workers import Workers
from watchstep.process import torch_threads
from watchstep.task.curriculum import Curriculum, annealing
from watchstep.task.task import Task

PROGRESS_COLUMNS = ["iteration", "env_steps", "wall_s", "mean_reward", "terrain_level", "episode_s", "fall_rate"]
PPO_COLUMNS = ["exploded", "action_std", "learning_rate", "refit", "loss/value", "loss/surrogate", "loss/entropy"]
AUXILIARY = "loss/auxiliary"


def new_policy(config: Config) -> Policy:
    """The untrained policy that the config's seed gives."""
    torch.default_generator.manual_seed(config.seed)
    return Policy(config)


def new_task(policy: Policy, terrain: Curriculum, device: str = "cpu", worker: int = 0) -> Task:
    """The task for `policy`. Its random stream differs from the global one, and from other processes'."""
    seed = policy.config.seed + 2**31 + (ranks.rank() + worker) * 2**20
    return Task(policy.config, policy.observer, terrain, seed, device)


class Runner:
    """Trains `policy` on `env`, an `iterate` at a time. Nothing is read back from the device before `update`.

    With several `workers`, each has a runner on its share of the environments: call their methods `everywhere`.
    """

    def __init__(self, env: Any, policy: Policy, device: str = "cpu", workers: Workers | None = None) -> None:
        self.env, self.policy, self.device, self.workers = env, policy, device, workers or Workers()
        self.task, self.config, self.terrain = env.task, env.task.config, env.task.terrain
        self.ppo = build_ppo(self.task, policy, env.get_observations(), device, self.workers)
        if self.workers.index:  # the same networks, but actions of its own
            self._reseed()
        self.env_steps, self.wall_s = 0, 0.0
        self.earlier_steps = 0  # of the run that this one began from; they count towards annealing
        self.reports: list[dict[str, Tensor]] = []
        self.spread_episodes()
        horizon = self.ppo.refitter.fpm.horizon if self.ppo.refitter else 0
        self.columns = [
            *PROGRESS_COLUMNS,
            *PPO_COLUMNS,
            *([AUXILIARY] if self.config.ppo.hint_loss or self.config.ppo.smoothness else []),
            *(f"fpm_error_cm/step_{k + 1}" for k in range(horizon)),
            *(f"level/{k}" for k in map(_column_name, self.terrain.kinds)),
            *(f"reward/{name}" for name in self.task.rewards),
        ]

    @property
    def iteration(self) -> int:
        return self.ppo.iteration

    def everywhere(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Call `function(runner, *arguments)` in every worker, and return the first one's result."""
        return self.workers.call(function, self, *arguments)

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
            self.policy.observer.predictor.fitted.fill_(True)
        self.env_steps += self.config.steps_per_iteration * ranks.count()
        figures = self._figures(steps)
        self.wall_s += time.perf_counter() - self.started
        return {
            "iteration": self.iteration,
            "env_steps": self.env_steps,
            "wall_s": self.wall_s,
            "action_std": self.ppo.actor.output_std[0].mean().item(),
            "learning_rate": self.ppo.learning_rate,
            **{f"loss/{name}": learnt[name] for name in ("value", "surrogate", "entropy")},
            **({AUXILIARY: learnt["symmetry"]} if AUXILIARY in self.columns else {}),
            **{name: value for name, value in learnt.items() if name.startswith(("refit", "fpm"))},
            **figures,
        }

    def _figures(self, steps: dict[str, Tensor]) -> dict[str, float]:
        """The metrics that are means over the environments of all workers."""
        count, level, episodes = self.task.num_envs, self.terrain.level, steps["done"].sum()
        ratios: dict[str, tuple[Any, Any]] = {
            "mean_reward": (steps["reward"].mean() * count, count * STEP_DT),
            "terrain_level": (level.sum(), count),
            "episode_s": (steps["lengths"].sum() * STEP_DT, episodes),
            "fall_rate": (steps["fell"].sum(), episodes),
            "exploded": (steps["exploded"].sum(), float(not self.workers.index)),
        }
        for index, name in enumerate(self.terrain.kinds):
            of_kind = self.terrain.kind == index
            ratios[f"level/{_column_name(name)}"] = (level * of_kind).sum(), of_kind.sum()
        for name, mean in zip(self.task.rewards, steps["reward_terms"].mean(0), strict=True):
            ratios[f"reward/{name}"] = mean * count, count
        sums = self.workers.sum(torch.tensor([float(part) for pair in ratios.values() for part in pair]))
        return dict(zip(ratios, (sums[::2] / sums[1::2]).tolist(), strict=True))

    def anneal(self) -> None:
        """Once the robot walks, noise in the gradient and in the actions holds it back, and so does recklessness.

        So the KL target falls to a tenth and the entropy bonus to nothing, while the horizon doubles and the reward
        term `fall_cost` comes in.
        """
        settings, ppo = self.config.ppo, self.ppo
        share = annealing(self.config, self.earlier_steps + self.env_steps)
        self.task.annealing.fill_(share)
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
        """The checkpoint. It holds every environment in order, however many workers there are."""
        height_map, refitter = self.terrain.height_map, self.ppo.refitter
        frames = refitter.frames if refitter else []
        envs = self.workers.merge({"env": self.env.state_dict(), "frames": frames, "skipped_steps": self.skipped_steps})
        return {
            **self.ppo.save(),
            **self.policy.weights(),
            **envs,
            "format_version": FORMAT_VERSION,
            "terrain_level": envs["env"]["task"]["terrain.level"].float().mean().item(),
            "height_map": torch.from_numpy(height_map.heights) if height_map else None,  # the user's file may go
            "config": self.config.model_dump(),
            "user_parts": user_parts.used_by(self.config),
            "env_steps": self.env_steps,
            "earlier_steps": self.earlier_steps,
            "wall_s": self.wall_s,
            "early_refit": bool(refitter and refitter.early),
            "random_states": self.workers.gather([stream.get_state() for stream in self._streams()]),
        }

    def load(self, saved: dict[str, Any]) -> None:
        """Carry on exactly, if these are the envs that were saved; otherwise start new episodes on their levels."""
        self.env_steps, self.earlier_steps, self.wall_s = saved["env_steps"], saved["earlier_steps"], saved["wall_s"]
        self.ppo.load(saved)
        self.policy.load_weights(saved)
        self._reseed()
        stored, here, refitter, states = saved["config"], self.config, self.ppo.refitter, saved["random_states"]
        same_envs = (stored["sim"], stored["seed"], stored["ppo"]["robots"]) == (here.sim, here.seed, here.ppo.robots)
        if refitter:
            refitter.early = saved["early_refit"]
        if ranks.rank() or not same_envs:
            self.restart_at(saved)
            self.spread_episodes()
            return
        self.env.load_state_dict(self.workers.share(saved["env"]))
        self.skipped_steps = self.workers.share(saved["skipped_steps"]).to(self.task.device)
        if refitter:
            frames = self.workers.share(saved["frames"])
            refitter.frames = [{key: x.to(self.task.device) for key, x in frame.items()} for frame in frames]
        if self.workers.index < len(states):
            for stream, state in zip(self._streams(), states[self.workers.index], strict=True):
                if len(state) == len(stream.get_state()):  # a CPU's state does not fit a GPU's stream
                    stream.set_state(state.cpu())

    def restart_at(self, saved: dict[str, Any]) -> None:
        """Start new episodes on the levels of a checkpoint, whose envs may be more or fewer, or on their mean."""
        envs, stored = torch.arange(self.config.ppo.robots), saved["config"]["terrain"]
        levels = (saved["terrain_level"] + (envs * 0.618) % 1).floor().long()
        if "env" in saved and tuple(stored["kinds"]) == self.config.terrain.kinds:  # envs are in order of their kind
            each = saved["env"]["task"]["terrain.level"]
            levels = each[((envs + 0.5) * len(each) / len(envs)).long()]
        self.terrain.level.copy_(self.workers.share(levels))
        self.env.restart()

    def _streams(self) -> list[torch.Generator]:
        """The random stream of the actions and the minibatches, and that of the task."""
        device = torch.device(self.device)
        ours = torch.cuda.default_generators[device.index or 0] if device.type == "cuda" else torch.default_generator
        return [ours, self.task.rng.generator]

    def _reseed(self) -> None:
        """Give this process streams that no other one has, and that it has not had at an earlier iteration."""
        place = [self.config.seed, ranks.rank(), self.workers.index, self.iteration]
        for stream, seed in zip(self._streams(), np.random.SeedSequence(place).generate_state(2), strict=True):
            stream.manual_seed(int(seed))


def _column_name(kind: str) -> str:
    """A terrain's name in a form that needs no quoting in a CSV header."""
    return "".join(letter if letter.isalnum() else "_" for letter in kind)
