"""rsl-rl's PPO, extended to train the foothold model alongside the policy."""

from __future__ import annotations

from typing import Any

import torch
from rsl_rl.algorithms import PPO
from tensordict import TensorDict
from torch import Tensor

from watchstep.errors import InputError, TrainingError
from watchstep.learning import ranks
from watchstep.learning.refit import Refitter


class CoTrainingPPO(PPO):
    """rsl-rl's PPO with all its options, which also records the gait and refits a foothold model when that is due.

    It knows no task: whoever builds it sets the `refitter`.
    """

    iteration = 0
    refitter: Refitter | None = None

    @staticmethod
    def construct_algorithm(obs: TensorDict, env: Any, cfg: dict[str, Any], device: str) -> PPO:
        """Build it for rsl-rl's runner, on an env that has a `foothold_patches` term."""
        term = getattr(env.unwrapped, "foothold_term", None)
        if term is None or term.fixed:
            raise InputError("CoTrainingPPO needs a foothold_patches term without a fixed `fpm`. Otherwise, use PPO.")
        algorithm = PPO.construct_algorithm(obs, env, cfg, device)
        algorithm.refitter = Refitter(
            term.fpm, term.footstep_frame, env.num_envs, cfg["num_steps_per_env"], cfg["seed"]
        )
        return algorithm

    def process_env_step(self, obs: TensorDict, rewards: Tensor, dones: Tensor, extras: dict[str, Any]) -> None:
        super().process_env_step(obs, rewards, dones, extras)
        if self.refitter:
            self.refitter.record(self.iteration, self.storage.step)

    def update(self) -> dict[str, float]:
        """Return the losses and, after a refit, its figures."""
        losses = super().update()
        require_finite(
            {"action std": self.actor.output_std} | {f"{n} loss": torch.tensor(v) for n, v in losses.items()}
        )
        self.iteration += 1
        return losses | (self.refitter.refit_if_due(self.iteration) if self.refitter else {})

    def broadcast_parameters(self) -> None:
        super().broadcast_parameters()
        if self.refitter:
            ranks.share_weights(self.refitter.fpm)

    def save(self) -> dict[str, Any]:
        saved = super().save() | {"iteration": self.iteration}
        return saved | ({"fpm_state_dict": self.refitter.fpm.state_dict()} if self.refitter else {})

    def load(self, loaded_dict: dict[str, Any], load_cfg: dict[str, bool] | None = None, strict: bool = True) -> bool:
        # rsl-rl's runner reads `iter` next, and would repeat that iteration.
        self.iteration = loaded_dict["iter"] = loaded_dict["iteration"]
        loaded_dict.setdefault("infos", None)
        if self.refitter:
            self.refitter.fpm.load_state_dict(loaded_dict["fpm_state_dict"])
        return super().load(loaded_dict, load_cfg, strict)


def require_finite(named: dict[str, Tensor]) -> None:
    for name, values in named.items():
        if not values.isfinite().all():
            raise TrainingError(f"The {name} is not finite.")
