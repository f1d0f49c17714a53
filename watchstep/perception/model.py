"""The foothold prediction model (FPM): a small blind network that says where the feet will land."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import pytorch_lightning as pl
import torch
from torch import Tensor, nn

from watchstep.config import Config, FpmConfig, Horizon
from watchstep.perception.labels import slot_count
from watchstep.settings import convert

NOMINAL_STANCE = ((0.0, 0.1), (0.0, -0.1))
"""Where a biped looks before its first fit: beside the pelvis, left and right."""


class FootholdModel(pl.LightningModule):
    """Maps proprioception and the command [N, inputs] to footholds [N, slots, 2] in the heading frame.

    The defaults are the paper's Table I. `perception/labels.py` says which touchdown each slot holds.
    `fit_fpm` fits one. For a Trainer of your own, call `standardise`, and give it batches of the arguments of `loss`.
    """

    mean: Tensor
    std: Tensor

    def __init__(self, inputs: int = 70, horizon: int = 2, feet: int = 2, config: FpmConfig | None = None) -> None:
        super().__init__()
        self.save_hyperparameters(ignore="config", logger=False)
        self.horizon, self.feet = convert("horizon", horizon, Horizon), feet
        self.slots = slot_count(self.horizon, feet)
        self.config = config or Config.from_preset("paper").fpm
        widths = [inputs, *self.config.hidden]
        layers: list[nn.Module] = []
        for before, after in itertools.pairwise(widths):
            layers += [nn.Linear(before, after), nn.LayerNorm(after), nn.LeakyReLU(0.1)]
        self.body, self.head = nn.Sequential(*layers), nn.Linear(widths[-1], 2 * self.slots)
        for layer in self.modules():
            if isinstance(layer, nn.Linear):
                nn.init.orthogonal_(layer.weight, gain=0.1 if layer is self.head else 1.0)
                nn.init.zeros_(layer.bias)
        self.register_buffer("mean", torch.zeros(inputs))
        self.register_buffer("std", torch.ones(inputs))

    def forward(self, inputs: Tensor) -> Tensor:
        return self.head(self.body((inputs - self.mean) / self.std)).unflatten(-1, (self.slots, 2))

    @torch.no_grad()
    def fix(self, stance: Sequence[Sequence[float]] = NOMINAL_STANCE) -> FootholdModel:
        """Make the model predict the same foothold for each foot, whatever it reads."""
        self.head.weight.zero_()
        self.head.bias.copy_(torch.tensor(stance).repeat(self.slots // self.feet, 1).flatten())
        return self

    def standardise(self, inputs: Tensor) -> None:
        """Take the z-score statistics from `inputs`. A column that never varies is only centred."""
        std = inputs.std(0)
        self.mean.copy_(inputs.mean(0))
        self.std.copy_(torch.where(std > 1e-4, std, 1.0))

    def loss(self, inputs: Tensor, footholds: Tensor, observed: Tensor) -> Tensor:
        return self.loss_of(self(inputs), footholds, observed)

    def loss_of(self, predicted: Tensor, footholds: Tensor, observed: Tensor) -> Tensor:
        """The Huber loss, averaged over the coordinates that were observed."""
        each = nn.functional.huber_loss(predicted, footholds, reduction="none", delta=self.config.huber_delta)
        return (each * observed[..., None]).sum() / (2 * observed.sum().clamp(min=1))

    def training_step(self, batch: Sequence[Tensor], batch_idx: int) -> Tensor:
        return self.loss(*batch)

    def validation_step(self, batch: Sequence[Tensor], batch_idx: int) -> None:
        self.log("val_loss", self.loss(*batch), batch_size=len(batch[0]))

    def configure_optimizers(self) -> Any:
        optimizer = torch.optim.Adam(self.parameters(), lr=self.config.learning_rate, fused=True)
        if not self.config.cosine_decay:
            return optimizer
        return [optimizer], [torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, self.config.epochs)]
