"""The foothold prediction model (FPM): a small blind network that says where the feet will land."""

from __future__ import annotations

import dataclasses
import io
import itertools
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import pytorch_lightning as pl
import torch
from torch import Tensor, nn

from watchstep import registry
from watchstep.config import Config, FpmConfig, Horizon
from watchstep.errors import InputError
from watchstep.files import write_output
from watchstep.perception.groups import Layout
from watchstep.perception.labels import slot_count
from watchstep.perception.terms import SIDE
from watchstep.robot.symmetry import Mirror, mirror_feet
from watchstep.settings import convert

if TYPE_CHECKING:
    from watchstep.perception.dataset import Samples

NOMINAL_STANCE = ((0.0, 0.1), (0.0, -0.1))
"""Where a biped looks before its first fit: beside the pelvis, left and right."""


class FootholdModel(pl.LightningModule):
    """Maps proprioception and the command [N, inputs] to footholds [N, slots, 2] in the heading frame.

    The defaults are the paper's Table I. `perception/labels.py` says which touchdown each slot holds. A batch is
    (inputs, footholds, observed), as in `Samples.dataset`. `fit_fpm` fits a model; for a Trainer of your own, make
    one with `for_samples`.

    Inputs and footholds are in the true left and right. If the inputs say whose step it is, a call mirrors the right
    foot's steps on their way into `forward` and out of it, so that the network has only one step to learn.
    """

    mean: Tensor
    std: Tensor

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if not cls.__module__.startswith("torch."):  # tracing makes subclasses of its own
            registry.FOOTHOLD_MODELS.define(f"{cls.__module__}:{cls.__name__}", cls, cls.__module__)

    def __init__(
        self, inputs: int = 70, horizon: int = 2, feet: int = 2, config: FpmConfig | Mapping[str, Any] | None = None
    ) -> None:
        super().__init__()
        self.save_hyperparameters(ignore="config", logger=False)
        self.horizon, self.feet = convert("horizon", horizon, Horizon), feet
        self.slots = slot_count(self.horizon, feet)
        self.config = FpmConfig(**config) if isinstance(config, Mapping) else config or Config.from_preset("paper").fpm
        self.hparams.update(inputs=inputs, horizon=horizon, feet=feet, config=self.config.model_dump())
        self.layout: Layout | None = None
        self.mirror: Mirror | None = None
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

    @classmethod
    def for_samples(cls, samples: Samples, horizon: int = 2, feet: int = 2, config: FpmConfig | None = None) -> Self:
        """A new model that knows the names and the statistics of the samples' inputs."""
        if samples.footholds.shape[1] != slot_count(horizon, feet):
            raise InputError(f"These samples were not labelled for horizon {horizon}; use data.samples({horizon}).")
        options = {} if feet == 2 else {"feet": feet}  # a biped's subclass need not take it
        model = cls(samples.inputs.shape[1], horizon, config=config, **options)
        model.name_inputs(samples.layout)
        model.to(samples.inputs.device).standardise(samples.inputs)
        return model

    def __call__(self, inputs: Tensor) -> Tensor:
        if self.mirror is None:
            return super().__call__(inputs)
        right = self._right_steps(inputs)
        return mirror_feet(super().__call__(self.mirror(inputs, right)), right)

    def forward(self, inputs: Tensor) -> Tensor:
        return self.head(self.body((inputs - self.mean) / self.std)).unflatten(-1, (self.slots, 2))

    def name_inputs(self, layout: Layout | None) -> None:
        """Say which observation terms the inputs are. A run can take up only a model that knows."""
        self.layout, self.mirror = (
            layout,
            layout.mirror().to(self.mean.device) if layout and SIDE in layout.terms else None,
        )

    def standardise(self, inputs: Tensor) -> None:
        """Take the z-score statistics from `inputs`. A column that never varies is only centred."""
        inputs = inputs if self.mirror is None else self.mirror(inputs, self._right_steps(inputs))
        std = inputs.std(0)
        self.mean.copy_(inputs.mean(0))
        self.std.copy_(torch.where(std > 1e-4, std, 1.0))

    def _right_steps(self, inputs: Tensor) -> Tensor:
        assert self.layout is not None
        return inputs[..., self.layout.columns(SIDE).start] < 0

    @torch.no_grad()
    def fix(self, stance: Sequence[Sequence[float]] = NOMINAL_STANCE) -> Self:
        """Make the output layer give the same foothold for each foot, whatever the model reads."""
        footholds = torch.tensor(stance).repeat(self.slots // self.feet, 1).flatten()
        layers = [layer for layer in self.modules() if isinstance(layer, nn.Linear) and layer.bias is not None]
        for layer in [layer for layer in layers if layer.out_features == len(footholds)][-1:]:
            layer.weight.zero_()
            layer.bias.copy_(footholds)
        return self

    def loss(self, inputs: Tensor, footholds: Tensor, observed: Tensor | None = None) -> Tensor:
        """The loss of a batch. Without `observed` [N, slots], every foothold counts."""
        observed = torch.ones_like(footholds[..., 0], dtype=torch.bool) if observed is None else observed
        return self.loss_of(self(inputs), footholds, observed)

    def loss_of(self, predicted: Tensor, footholds: Tensor, observed: Tensor) -> Tensor:
        """The Huber loss, averaged over the coordinates that were observed."""
        each = nn.functional.huber_loss(predicted, footholds, reduction="none", delta=self.config.huber_delta)
        return (each * observed[..., None]).sum() / (2 * observed.sum().clamp(min=1))

    def training_step(self, batch: Sequence[Tensor], batch_idx: int) -> Tensor:
        return self.loss(*batch)

    def validation_step(self, batch: Sequence[Tensor], batch_idx: int) -> None:
        self._log_errors("val", batch)

    def test_step(self, batch: Sequence[Tensor], batch_idx: int) -> None:
        self._log_errors("test", batch)

    def predict_step(self, batch: Tensor | Sequence[Tensor], batch_idx: int = 0, dataloader_idx: int = 0) -> Tensor:
        return self(batch if isinstance(batch, Tensor) else batch[0])

    def _log_errors(self, split: str, batch: Sequence[Tensor]) -> None:
        errors = (self(batch[0]) - batch[1]).norm(dim=-1)
        errors = errors[batch[2].bool()] if len(batch) > 2 else errors
        if errors.numel():
            self.log(f"{split}_loss", self.loss(*batch), batch_size=errors.numel())
            self.log(f"{split}_error_cm", 100 * errors.mean(), batch_size=errors.numel())

    def setup(self, stage: str) -> None:
        """A run keeps its model frozen. Thaw such a one for a further fit."""
        if stage == "fit" and not any(weight.requires_grad for weight in self.parameters()):
            self.requires_grad_(True).train()

    def configure_optimizers(self) -> Any:
        """Adam. A cosine decay spans the trainer's epochs; a fit with no set number of them has none."""
        optimizer = torch.optim.Adam(self.parameters(), lr=self.config.learning_rate, fused=True)
        epochs = (self._trainer.max_epochs or 0) if self._trainer else self.config.epochs
        if not self.config.cosine_decay or epochs <= 0:
            return optimizer
        decay = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda epoch: (1 + math.cos(math.pi * epoch / epochs)) / 2)
        return [optimizer], [decay]

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["hyper_parameters"] = dict(self.hparams, config=self.config.model_dump())
        checkpoint["class_name"] = "" if type(self) is FootholdModel else convert("class_name", type(self), str)
        checkpoint["layout"] = self.layout and dataclasses.asdict(self.layout)
        terms = filter(None, map(registry.OBSERVATIONS.source, self.layout.terms if self.layout else []))
        checkpoint["user_parts"] = {registry.OBSERVATIONS.kind: list(terms)}

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.name_inputs(Layout(**checkpoint["layout"]) if checkpoint.get("layout") else None)

    def save(self, path: str | Path) -> Path:
        """Write a checkpoint for `train --fpm` and `load_from_checkpoint`, without a Trainer."""
        checkpoint = {"state_dict": self.state_dict(), "pytorch-lightning_version": pl.__version__}
        self.on_save_checkpoint(checkpoint)
        torch.save(checkpoint, content := io.BytesIO())
        return write_output(Path(path).expanduser(), content.getvalue())


def model_class(config: FpmConfig | None) -> type[FootholdModel]:
    """The class that `fpm.class_name` names. Its module must have been imported."""
    if config is None or not config.class_name:
        return FootholdModel
    module, colon, _ = config.class_name.partition(":")
    if not colon:
        raise InputError(f"fpm.class_name must be module:Class; got {config.class_name!r}.")
    if module not in registry.FOOTHOLD_MODELS.modules.values():
        registry.require({registry.FOOTHOLD_MODELS.kind: [config.class_name]}, "fpm.class_name")
    return registry.FOOTHOLD_MODELS.find(config.class_name)
