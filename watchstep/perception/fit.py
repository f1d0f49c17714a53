"""Fitting a foothold model with Lightning, leaving the process as it was found."""

from __future__ import annotations

import gc
import logging
import os
import signal
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import pandas as pd
import pytorch_lightning as pl
import torch
from pytorch_lightning.plugins.environments import LightningEnvironment
from torch import Tensor

from watchstep.config import FpmConfig
from watchstep.errors import InputError, TrainingError
from watchstep.perception.dataset import Samples
from watchstep.perception.model import FootholdModel, model_class
from watchstep.process import deferred_interrupt, torch_threads


def fit_fpm(
    train: Samples,
    held_out: Samples | None = None,
    horizon: int = 2,
    config: FpmConfig | None = None,
    seed: int = 0,
    feet: int = 2,
) -> tuple[FootholdModel, pd.DataFrame]:
    """Fit a new model from scratch, of the class that `config.class_name` names.

    Returns it with its learning curves: a row for each epoch and split, holding `loss` and `error_cm`. Without
    `held_out` samples no curves are computed.
    """
    if len(train.inputs) < 2:
        raise InputError("There are too few steps to fit on. Record more walking.")
    gc.collect()  # Lightning leaves each fit's samples in cycles, which would pile up over a long run
    device = train.inputs.device
    with _undisturbed(), torch_threads(1), deferred_interrupt() as interrupt:  # too small a network for more
        torch.default_generator.manual_seed(seed)
        model = model_class(config).for_samples(train, horizon, feet, config)
        curves = _Curves({"train": train, "held out": held_out} if held_out else {}, interrupt)
        trainer = pl.Trainer(
            accelerator=device.type,
            devices=[device.index] if device.index is not None else 1,
            plugins=[LightningEnvironment()],  # one process, even under torchrun or Slurm
            default_root_dir=os.devnull,  # under Slurm it would load any `hpc_ckpt` in the working folder
            max_epochs=model.config.epochs,
            callbacks=[curves],
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )
        trainer.fit(model, _Batches(train, model.config.batch_size))
    model.trainer = None  # or the model would keep the trainer, and the trainer the samples
    if not all(weight.isfinite().all() for weight in model.state_dict().values()):
        raise TrainingError("The foothold model's weights are not finite after its fit.")
    return model.to(device).eval(), pd.DataFrame(curves.rows)


def foothold_errors(predicted: Tensor, samples: Samples) -> Tensor:
    """The distance [M, S] from each prediction to its touchdown, in metres; NaN where that was not observed."""
    return (predicted - samples.footholds).norm(dim=-1).where(samples.observed, torch.nan)


class _Batches:
    """Shuffled batches, each gathered in one call: a DataLoader would cost more than the network does."""

    def __init__(self, samples: Samples, size: int) -> None:
        self.columns = samples.inputs, samples.footholds, samples.observed
        self.count = -(-len(samples.inputs) // size)

    def __len__(self) -> int:
        return self.count

    def __iter__(self) -> Iterator[list[Tensor]]:
        for index in torch.randperm(len(self.columns[0])).to(self.columns[0].device).tensor_split(self.count):
            yield [column.index_select(0, index) for column in self.columns]


class _Curves(pl.Callback):
    def __init__(self, splits: dict[str, Samples], interrupt: threading.Event) -> None:
        self.splits, self.interrupt = splits, interrupt
        self.rows: list[dict[str, Any]] = []
        self.on_sigterm = signal.getsignal(signal.SIGTERM)

    def on_train_start(self, trainer: pl.Trainer, model: Any) -> None:
        if signal.getsignal(signal.SIGTERM) is not self.on_sigterm:  # Lightning's would exit before anything is saved
            signal.signal(signal.SIGTERM, self.on_sigterm)

    @torch.no_grad()
    def on_train_epoch_end(self, trainer: pl.Trainer, model: Any) -> None:
        trainer.should_stop = self.interrupt.is_set()
        model.eval()
        for name, samples in self.splits.items():
            predicted = torch.cat([model(rows) for rows in samples.inputs.split(2048)])  # small enough for the cache
            loss = model.loss_of(predicted, samples.footholds, samples.observed).item()
            error = 100 * foothold_errors(predicted, samples).nanmean().item()
            self.rows.append({"epoch": trainer.current_epoch + 1, "split": name, "loss": loss, "error_cm": error})
        model.train()


@contextmanager
def _undisturbed() -> Iterator[None]:
    """Silence Lightning, and restore what a fit changes: random state, grad mode, flags and environment."""
    loggers = {log: log.level for log in map(logging.getLogger, ("pytorch_lightning", "lightning_fabric"))}
    benchmark, environment = torch.backends.cudnn.benchmark, set(os.environ)
    try:
        for log in loggers:
            log.setLevel(logging.ERROR)
        with (
            torch.random.fork_rng(devices=[]),
            torch.inference_mode(False),
            torch.enable_grad(),
            warnings.catch_warnings(),
        ):
            warnings.filterwarnings("ignore", module="pytorch_lightning")
            yield
    finally:
        torch.backends.cudnn.benchmark = benchmark
        for name in set(os.environ) - environment:
            del os.environ[name]
        for log, level in loggers.items():
            log.setLevel(level)
