"""Refitting the foothold model, from scratch, on the steps that the policy took while training."""

from __future__ import annotations

import logging
from collections.abc import Callable

import torch
from torch import Tensor

from watchstep.errors import TrainingError
from watchstep.learning import ranks
from watchstep.learning.workers import Workers
from watchstep.perception.dataset import FootholdData
from watchstep.perception.fit import fit_fpm, foothold_errors
from watchstep.perception.model import FootholdModel

log = logging.getLogger("watchstep")

Frame = dict[str, Tensor]
FRAMES_PER_STEP = 25
MIN_TOUCHDOWNS = 100
MIN_LABELLED_SHARE = 0.2


class Refitter:
    """Refits `fpm` in place every `refit_every` iterations, on the frames just before: those of the policy as it is.

    With several processes the first one fits, and the others take its weights.

    Args:
        fpm: the model, whose class and settings each fit has.
        footstep_frame: returns what `FootholdData` keeps of the present moment.
    """

    def __init__(
        self, fpm: FootholdModel, footstep_frame: Callable[[], Frame], num_envs: int, rollout_steps: int, seed: int
    ) -> None:
        self.fpm, self.config, self.footstep_frame = fpm, fpm.config, footstep_frame
        self.rollout_steps, self.seed = rollout_steps, seed
        self.frames: list[Frame] = []
        # The last frames of a recording have no touchdown ahead, so record that much longer.
        self.length = -(-self.config.samples // num_envs) + FRAMES_PER_STEP * fpm.horizon
        self.workers = Workers()
        self.early = False  # whether the first refit comes as soon as there are frames enough

    def next_refit(self, iteration: int) -> int:
        """The first iteration after `iteration` that ends with a refit."""
        scheduled = (iteration // self.config.refit_every + 1) * self.config.refit_every
        soonest = -(-self.length // self.rollout_steps)
        return min(scheduled, soonest) if self.early and iteration < soonest else scheduled

    def record(self, iteration: int, step: int) -> None:
        """Keep the frame after `step` steps of the rollout that follows `iteration` updates, if a refit needs it."""
        if ranks.rank() == 0 and (self.next_refit(iteration) - iteration) * self.rollout_steps - step < self.length:
            self.frames.append(self.footstep_frame())

    def refit_if_due(self, iteration: int) -> dict[str, float]:
        """Returns `refit` (1, or 0 if the old model was kept) and the held-out errors by step."""
        if self.next_refit(iteration - 1) != iteration:
            return {}
        frames, self.frames = self.workers.merge(self.frames), []

        def refit() -> tuple[dict[str, float], dict[str, Tensor]]:
            return self._refit(frames, iteration), {name: x.cpu() for name, x in self.fpm.state_dict().items()}

        report, weights = ranks.on_first(lambda: self.workers.on_first(refit))
        self.fpm.load_state_dict(weights)
        return report

    def _refit(self, frames: list[Frame], iteration: int) -> dict[str, float]:
        data = FootholdData.from_frames(frames, layout=self.fpm.layout)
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
        with torch.no_grad():
            predicted = self.fpm(held_out.inputs)
            if not torch.allclose(predicted, fitted(held_out.inputs), atol=1e-5):
                raise TrainingError(
                    f"{type(fitted).__name__} learns something that is not in its state_dict, and so cannot be stored. "
                    "Keep it in a parameter or a registered buffer."
                )
        errors = 100 * foothold_errors(predicted, held_out)
        steps = range(1, self.fpm.horizon + 1)
        return {"refit": 1} | {f"fpm_error_cm/step_{k}": errors[held_out.step == k].nanmean().item() for k in steps}
