"""`FootholdModel` as an ordinary LightningModule, and errors in the true left and right."""

import copy
import math

import numpy as np
import pytest
import pytorch_lightning as pl
import torch
from torch.utils.data import DataLoader, TensorDataset

from watchstep import Config, FootholdModel
from watchstep.config import FpmConfig
from watchstep.evaluation.footholds import prediction_errors

pytestmark = pytest.mark.filterwarnings("ignore")


def trainer(folder, **options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    return pl.Trainer(default_root_dir=folder, accelerator="cpu", **quiet, **options)


@pytest.fixture
def samples(walking):
    return walking.samples().select(torch.arange(0, 40_000, 100))


def test_it_keeps_its_settings_and_its_inputs_and_tests_and_predicts(samples, tmp_path):
    config = FpmConfig(hidden=(16,), huber_delta=0.2)
    model, loader, fit = (
        FootholdModel.for_samples(samples, config=config),
        DataLoader(samples.dataset(), 64),
        trainer(tmp_path, max_epochs=1),
    )
    fit.fit(model, loader, loader)
    restored = FootholdModel.load_from_checkpoint(fit.checkpoint_callback.best_model_path, weights_only=True)
    assert (restored.config, restored.layout) == (config, samples.layout)
    predicted = torch.cat(fit.predict(restored, DataLoader(TensorDataset(samples.inputs), 64)))
    torch.testing.assert_close(predicted, model(samples.inputs))
    by_hand = 100 * (predicted - samples.footholds).norm(dim=-1)[samples.observed].mean()
    assert fit.test(restored, loader, verbose=False)[0]["test_error_cm"] == pytest.approx(by_hand.item(), rel=1e-4)


def test_a_runs_model_is_fitted_further_at_a_rate_that_only_falls(samples, pretrained, tmp_path):
    class Rates(pl.Callback):
        def on_train_epoch_start(self, trainer, model):
            rates.append(trainer.optimizers[0].param_groups[0]["lr"])

    model, rates = copy.deepcopy(pretrained.fpm), []
    trainer(tmp_path, max_epochs=30, callbacks=[Rates()]).fit(model, DataLoader(samples.dataset(), 400))
    assert rates == pytest.approx([5e-3 * math.cos(math.pi * epoch / 60) ** 2 for epoch in range(30)])
    assert not torch.equal(model.head.weight, pretrained.fpm.head.weight)


def test_the_left_foot_is_left_in_both_halves_of_the_gait_and_a_bias_does_not_average_out(walking, pretrained):
    samples = walking.samples()
    second_half = walking.phase[samples.frame, samples.robot] >= 0.5
    for rows in (second_half, ~second_half):
        swing = (samples.step[rows, 0] == 1).float().mean()  # how often the left foot lands next
        assert swing < 0.25 if rows is second_half else swing > 0.75
        assert (pretrained.fpm(samples.inputs[rows]) - samples.footholds[rows])[
            samples.observed[rows]
        ].abs().mean() < 0.04
    errors = prediction_errors(walking, samples, samples.footholds - torch.tensor([0, 0.05]))
    np.testing.assert_allclose(errors.dy_cm, 5, atol=1e-3)
    sideways = walking.velocity[samples.frame, samples.robot, 1]
    assert np.corrcoef(sideways, samples.footholds[..., 1].sum(1))[0, 1] > 0.7


def test_in_patch_follows_the_methods_own_pattern(walking):
    samples = walking.samples()
    snapped = (samples.footholds / 0.05).round() * 0.05

    def inside(dx, **changes):
        return prediction_errors(walking, samples, snapped + torch.tensor([dx, 0]), Config().override(changes)).in_patch

    assert inside(0.15).all() and not inside(0.2).any() and inside(0.2, observation={"patch_cells": (9, 3)}).all()
    assert inside(0.25, perception="wild").all() and not inside(0, perception="wild").any()  # rings have no middle
