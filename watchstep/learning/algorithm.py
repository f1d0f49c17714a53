"""Building PPO for our task: its critic, storage, optimiser and auxiliary losses, as the config names them."""

from __future__ import annotations

import copy
from collections.abc import Iterator

import torch
from rsl_rl.storage import RolloutStorage
from tensordict import TensorDict

from watchstep.errors import TrainingError
from watchstep.learning import ranks
from watchstep.learning.auxiliary import Auxiliary
from watchstep.learning.muon import MuonAdam
from watchstep.learning.networks import Network, has_bfloat16
from watchstep.learning.policy import Policy
from watchstep.learning.ppo import CoTrainingPPO, require_finite
from watchstep.learning.refit import Refitter
from watchstep.learning.workers import Workers
from watchstep.task.task import Task


def build_ppo(task: Task, policy: Policy, observations: TensorDict, device: str, workers: Workers) -> CoTrainingPPO:
    config, outputs = task.config, task.actions.outputs
    settings, actor = config.ppo, policy.actor
    critic = Network("critic", observations["critic"].shape[1], 1, config)
    actor.bfloat16 = critic.bfloat16 = settings.bfloat16 and has_bfloat16(device)
    dtype = torch.bfloat16 if actor.bfloat16 else torch.float32
    ppo = CoTrainingPPO(
        actor,
        critic,
        _Storage("rl", task.num_envs, settings.rollout_steps, observations.to(dtype), [outputs], device),
        num_learning_epochs=settings.epochs,
        num_mini_batches=settings.minibatches,
        clip_param=settings.clip,
        gamma=settings.gamma,
        lam=settings.lam,
        entropy_coef=settings.entropy,
        learning_rate=settings.learning_rate,
        desired_kl=settings.desired_kl,
        use_clipped_value_loss=settings.clip_value,
        device=device,
        multi_gpu_cfg={"global_rank": ranks.rank(), "world_size": ranks.count()} if ranks.count() > 1 else None,
    )
    matrices = actor.hidden_matrices() + critic.hidden_matrices() if settings.optimizer == "muon" else []
    others = [p for p in (*actor.parameters(), *critic.parameters()) if not any(p is m for m in matrices)]
    ppo.optimizer = MuonAdam(matrices, others, settings.learning_rate, dtype, workers)
    actor.workers = workers
    ppo.optimizer.register_step_pre_hook(lambda *_: _join_gradients(actor, critic, workers))
    ppo.symmetry = Auxiliary(task, device)
    if (fpm := policy.observer.predictor.fpm) is not None and not config.fpm.file:
        ppo.refitter = Refitter(fpm, task.footstep_frame, settings.robots, settings.rollout_steps, config.seed)
        ppo.refitter.workers = workers
    return ppo


def _join_gradients(actor: Network, critic: Network, workers: Workers) -> None:
    """Average the gradients over the workers, and stop before a bad one reaches the weights."""
    weights = [p for p in (*actor.parameters(), *critic.parameters()) if p.grad is not None]
    joined = workers.sum(torch.cat([p.grad.reshape(-1) for p in weights if p.grad is not None])).div_(workers.count)
    for weight, gradient in zip(weights, joined.split([p.numel() for p in weights]), strict=True):
        weight.grad = gradient.view_as(weight)
    if joined.sum().isfinite():
        return
    require_finite({"action std": actor.output_std})
    in_actor = not all(p.grad is None or p.grad.isfinite().all() for p in actor.parameters())
    name, loss = ("actor", "surrogate") if in_actor else ("critic", "value")
    raise TrainingError(f"The {name}'s gradient, from the {loss} loss, is not finite.")


class _Storage(RolloutStorage):
    def mini_batch_generator(self, num_mini_batches: int, num_epochs: int = 8) -> Iterator[RolloutStorage.Batch]:
        """rsl-rl uses the same minibatches in every epoch, so gather them once."""
        batches = list(super().mini_batch_generator(num_mini_batches, 1))
        return (copy.copy(batch) for _ in range(num_epochs) for batch in batches)
