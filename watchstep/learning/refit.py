"""Refitting the foothold model, from scratch, on the steps that the policy took while training."""

from __future__ import annotations

import logging

import torch
from torch import Tensor

from watchstep.config import FpmConfig
from watchstep.learning import ranks
from watchstep.perception.dataset import FootholdData
from watchstep.perception.fit import fit_fpm, foothold_errors
from watchstep.perception.model import FootholdModel

log = logging.getLogger("watchstep")

FRAMES_PER_STEP = 25
MIN_TOUCHDOWNS = 100
MIN_LABELLED_SHARE = 0.2


class Refitter:
    """Keeps only the frames just before each refit: those of the policy as it is then.

    With several processes the first one records and fits, and the others take its weights.
    """

    def __init__(self, fpm: FootholdModel, config: FpmConfig, robots: int, rollout_steps: int, seed: int) -> None:
        self.fpm, self.config, self.rollout_steps, self.seed = fpm, config, rollout_steps, seed
        self.frames: list[dict[str, Tensor]] = []
        # The last frames of a recording have no touchdown ahead, so record that much longer.
        self.length = -(-config.samples // robots) + FRAMES_PER_STEP * fpm.horizon

    def wants_frame(self, iteration: int, step: int) -> bool:
        """Whether to record the frame after `step` steps of the rollout that follows `iteration` updates."""
        every = self.config.refit_every
        return ranks.rank() == 0 and (every - iteration % every) * self.rollout_steps - step < self.length

    def refit_if_due(self, iteration: int) -> dict[str, float]:
        """Refit in place. Returns `refit` (1, or 0 if the old model was kept) and the held-out errors by step."""
        if iteration % self.config.refit_every:
            return {}
        report = self._refit(iteration) if ranks.rank() == 0 else {}
        ranks.share_weights(self.fpm)
        return report

    def _refit(self, iteration: int) -> dict[str, float]:
        data, self.frames = FootholdData.from_frames(self.frames), []
        samples, touchdowns = data.samples(self.fpm.horizon), int(data.touchdowns().sum())
        share = len(samples.inputs) / data.first.numel()
        if touchdowns < MIN_TOUCHDOWNS or share < MIN_LABELLED_SHARE or len(samples.episode.unique()) < 2:
            log.warning(
                f"Iteration {iteration}: too few steps to fit on ({touchdowns} touchdowns, {share:.0%} of the frames "
                "labelled). Keeping the previous foothold model."
            )
            return {"refit": 0}
        seed = self.seed + iteration
        chosen = torch.randperm(len(samples.inputs), generator=torch.Generator().manual_seed(seed))
        train, held_out = samples.select(chosen[: self.config.samples]).split(seed=seed)
        fitted = fit_fpm(train, None, self.fpm.horizon, self.config, seed, self.fpm.feet)[0]
        self.fpm.load_state_dict(fitted.state_dict())
        errors = 100 * foothold_errors(self.fpm(held_out.inputs), held_out)
        steps = range(1, self.fpm.horizon + 1)
        return {"refit": 1} | {f"fpm_error_cm/step_{k}": errors[held_out.step == k].nanmean().item() for k in steps}
