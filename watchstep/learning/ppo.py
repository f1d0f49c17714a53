"""rsl-rl's PPO, extended to train the foothold model alongside the policy."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from typing import Any

import torch
from rsl_rl.algorithms import PPO
from rsl_rl.storage import RolloutStorage
from tensordict import TensorDict
from torch import Tensor

from watchstep.errors import TrainingError
from watchstep.learning import ranks
from watchstep.learning.muon import MuonAdam
from watchstep.learning.networks import Network, Policy, has_bfloat16
from watchstep.learning.refit import Refitter
from watchstep.robot.mirror import Mirror
from watchstep.task.task import Task


class CoTrainingPPO(PPO):
    """Records the gait in `process_env_step`, and refits the foothold model in `update` when that is due.

    Whoever builds it sets `refitter` and `footstep_frame`, which returns what `FootholdData` keeps of this moment.
    """

    iteration = 0
    refitter: Refitter | None = None
    footstep_frame: Callable[[], dict[str, Tensor]]

    def process_env_step(self, obs: TensorDict, rewards: Tensor, dones: Tensor, extras: dict[str, Any]) -> None:
        super().process_env_step(obs, rewards, dones, extras)
        if self.refitter and self.refitter.wants_frame(self.iteration, self.storage.step):
            self.refitter.frames.append(self.footstep_frame())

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


class TaskPPO(CoTrainingPPO):
    """Co-training on our task, with the networks and the optimiser that its config names."""

    def __init__(self, task: Task, policy: Policy, observations: TensorDict, device: str = "cpu") -> None:
        config, actions = task.config, task.drive.outputs
        ppo, actor = config.ppo, policy.actor
        critic = Network("critic", observations["critic"].shape[1], 1, config)
        actor.bfloat16 = critic.bfloat16 = ppo.bfloat16 and has_bfloat16(device)
        dtype = torch.bfloat16 if actor.bfloat16 else torch.float32
        super().__init__(
            actor, critic, _Storage("rl", task.robots, ppo.rollout_steps, observations.to(dtype), [actions], device),
            num_learning_epochs=ppo.epochs, num_mini_batches=ppo.minibatches, clip_param=ppo.clip, gamma=ppo.gamma,
            lam=ppo.lam, entropy_coef=ppo.entropy, learning_rate=ppo.learning_rate, desired_kl=ppo.desired_kl,
            use_clipped_value_loss=ppo.clip_value, device=device,
            multi_gpu_cfg={"global_rank": ranks.rank(), "world_size": ranks.count()} if ranks.count() > 1 else None,
        )  # fmt: skip
        matrices = actor.hidden_matrices() + critic.hidden_matrices() if ppo.optimizer == "muon" else []
        others = [p for p in (*actor.parameters(), *critic.parameters()) if not any(p is m for m in matrices)]
        self.optimizer = MuonAdam(matrices, others, ppo.learning_rate, dtype)
        self.optimizer.register_step_pre_hook(lambda *_: _check_gradients(actor, critic))
        if ppo.mirror_augmentation:
            self.symmetry = _MirrorAugmentation(task, device)
        self.task, self.config, self.footstep_frame = task, config, task.footstep_frame
        if (fpm := policy.observer.view.fpm) is not None:
            self.refitter = Refitter(fpm, config.fpm, task.robots, ppo.rollout_steps, config.seed)


def _check_gradients(actor: Network, critic: Network) -> None:
    """Stop before a bad gradient reaches the weights."""
    for name, loss, network in (("actor", "surrogate", actor), ("critic", "value", critic)):
        gradients = [p.grad for p in network.parameters() if p.grad is not None]
        if not torch.nn.utils.get_total_norm(gradients).isfinite():
            require_finite({"action std": actor.output_std})
            raise TrainingError(f"The {name}'s gradient, from the {loss} loss, is not finite.")


def require_finite(named: dict[str, Tensor]) -> None:
    for name, values in named.items():
        if not values.isfinite().all():
            raise TrainingError(f"The {name} is not finite.")


class _Storage(RolloutStorage):
    def mini_batch_generator(self, num_mini_batches: int, num_epochs: int = 8) -> Iterator[RolloutStorage.Batch]:
        """rsl-rl uses the same minibatches in every epoch, so gather them once."""
        batches = list(super().mini_batch_generator(num_mini_batches, 1))
        return (copy.copy(batch) for _ in range(num_epochs) for batch in batches)


class _MirrorAugmentation:
    """Doubles each minibatch with its mirror image. rsl-rl's own would also run the actor again, for a log."""

    use_mirror_loss = False

    def __init__(self, task: Task, device: str) -> None:
        self.mirrors = {"policy": task.observer.mirror().to(device), "critic": task.senses.critic_mirror().to(device)}
        self.mirror_action = Mirror(task.drive.mirror.part).to(device)

    def augment_batch(self, batch: Any, size: int) -> None:
        groups = {name: torch.cat([values, self.mirrors[name](values)]) for name, values in batch.observations.items()}
        batch.observations = TensorDict(groups, batch_size=[2 * size])
        batch.actions = torch.cat([batch.actions, self.mirror_action(batch.actions)])
        for name in ("old_actions_log_prob", "values", "advantages", "returns"):
            setattr(batch, name, getattr(batch, name).repeat(2, 1))

    def compute_loss(self, *unused: Any) -> Tensor:
        return torch.zeros(())
