"""What we add to each of PPO's minibatches: its mirror image, and two auxiliary losses on the actor."""

from __future__ import annotations

from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor, nn

from watchstep.learning.networks import Network
from watchstep.perception import footing
from watchstep.robot.symmetry import Mirror
from watchstep.task.task import Task

HINT_BETA = 0.3
"""Where the hints' loss turns from squared to absolute."""
SMOOTHED_SHARE = 0.25
"""Of each minibatch, since that loss takes a second pass through the actor."""


class Auxiliary:
    """Takes the place of rsl-rl's `Symmetry`, whose two hooks are the only ones that its update has."""

    use_mirror_loss, mirror_loss_coeff = True, 1.0

    def __init__(self, task: Task, device: str) -> None:
        assert task.critic is not None
        self.settings, self.annealing = task.config.ppo, task.annealing
        if self.settings.mirror_augmentation:
            critic = task.critic.mirror(task.observer)
            self.mirrors = {"policy": task.observer.mirror().to(device), "critic": critic.to(device)}
            self.mirror_action = Mirror(task.actions.mirror.permutation).to(device)
        noisy, true = task.observer.terms.layout, task.critic.terms.layout
        self.shared = [(noisy.columns(name), true.columns(name)) for name in noisy.terms if name in true.terms]

    def augment_batch(self, batch: Any, size: int) -> None:
        """Double the minibatch with its mirror image, if the run has that."""
        if not self.settings.mirror_augmentation:
            return
        groups = {name: torch.cat([values, self.mirrors[name](values)]) for name, values in batch.observations.items()}
        batch.observations = TensorDict(groups, batch_size=[2 * size])
        batch.actions = torch.cat([batch.actions, self.mirror_action(batch.actions)])
        for name in ("old_actions_log_prob", "values", "advantages", "returns"):
            setattr(batch, name, getattr(batch, name).repeat(2, 1))

    def compute_loss(self, actor: Network, batch: Any, size: int) -> Tensor:
        """The weighted sum of both losses, after the actor's forward pass on `batch`."""
        features, actor.last_features, loss = actor.last_features, None, torch.zeros(())
        observed, truth = batch.observations["policy"], batch.observations["critic"]
        if self.settings.hint_loss:
            assert actor.hint_head is not None
            hints = truth[:, -footing.SIZE :].float()
            error = nn.functional.smooth_l1_loss(actor.hint_head(features), hints, beta=HINT_BETA)
            loss = loss + self.settings.hint_loss * error
        if weight := self.settings.smoothness * float(self.annealing):
            rows = max(round(size * SMOOTHED_SHARE), 1)
            noise_free = observed[:rows].clone()
            for noisy, true in self.shared:
                noise_free[:, noisy] = truth[:rows, true]
            loss = loss + weight * nn.functional.mse_loss(actor.mean(noise_free), actor.output_mean[:rows])
        return loss
