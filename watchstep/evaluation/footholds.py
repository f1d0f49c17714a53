"""Recording a policy's footholds, and measuring how well they were predicted."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from watchstep.config import STEP_DT, Config, Robots, Seconds, Seed
from watchstep.errors import InputError
from watchstep.evaluation.trials import playing
from watchstep.learning.runs import Run, load
from watchstep.perception.dataset import MAX_FRAMES, FootholdData, Samples
from watchstep.perception.fit import foothold_errors
from watchstep.perception.observer import Observer
from watchstep.perception.raibert import raibert_footholds
from watchstep.perception.sampler import grid_offsets
from watchstep.robot import G1, RobotSpec
from watchstep.settings import convert
from watchstep.task.curriculum import TileAssignment
from watchstep.terrain import catalog


def collect_footholds(
    run: str | Path | Run = "pretrained",
    robots: int = 200,
    seconds: float = 10.0,
    terrains: str | Sequence[str] = "train",
    difficulty: float | None = None,
    seed: int = 0,
    sim: str = "mujoco",
) -> FootholdData:
    """Let a policy walk under random commands, with the noise and pushes of its training, and record it.

    Args:
        run: whose policy walks.
        robots: how many walk at once. They are dealt out evenly over the terrains, and reset when they fall.
        seconds: how long each is recorded.
        terrains: names from the catalogue; "train" is the paper's mix. Robot i walks `make_tile(its terrain,
            difficulty, seed)`, which no training run has seen.
        difficulty: from -1 to 1. By default, that which the run had reached.
        seed: for the terrain, the commands and the noise.
        sim: the simulator, `mujoco` or `isaac`.
    """
    robots, seconds = convert("robots", robots, Robots), convert("seconds", seconds, Seconds)
    seed, names = convert("seed", seed, Seed), catalog.resolve(convert("terrains", terrains, tuple[str, ...]))
    steps = round(seconds / STEP_DT)
    if robots * steps > MAX_FRAMES:
        raise InputError(f"robots x seconds gives {robots * steps:,} frames; the limit is {MAX_FRAMES:,}.")
    run = load(run)
    difficulty = run.difficulty if difficulty is None else difficulty
    assignment = TileAssignment.of({name: [catalog.make_tile(name, difficulty, seed)] for name in names}, robots)
    frames = []
    with playing(run, run.config.override({"threads": 0, "sim": sim, "device": "auto"}), assignment, seed) as (
        env,
        actor,
    ):
        for _ in range(steps):
            frames.append(env.task.footstep_frame())
            env.step(actor.mean(env.get_observations()["policy"]))
    details = {"terrain": tuple(assignment.names), "difficulty": difficulty, "seed": seed}
    return FootholdData.from_frames(frames, "cpu", layout=run.policy.observer.fpm_terms.layout, **details)


def raibert_baseline(data: FootholdData, samples: Samples, gait_period: float, robot: RobotSpec = G1) -> Tensor:
    """Raibert's prediction [M, 2, 2] for samples of horizon 2."""
    at = samples.frame, samples.robot
    return raibert_footholds(data.velocity[at], data.command[at], data.phase[at], gait_period, robot.stance.tolist())


def prediction_errors(
    data: FootholdData, samples: Samples, predicted: Tensor, config: Config | None = None
) -> pd.DataFrame:
    """One row for each coming touchdown of each sample, with the error of `predicted` [M, slots, 2].

    `in_patch` says whether the real foothold lay in a cell of the patch, of the method in `config`, around its
    prediction. `wait_s` is the time until the touchdown. `dx_cm` and `dy_cm` are the real foothold minus the
    prediction, forwards and to the true left.
    """
    with torch.random.fork_rng(devices=[]):
        observer = Observer(config or Config())
    resolution, predicted = observer.sampler.resolution, predicted.detach()
    cell = (samples.footholds / resolution).round() - (predicted / resolution).round()
    own = (
        observer.sampler.offsets.T if observer.located else grid_offsets(*(config or Config()).observation.patch_cells)
    )
    as_number = torch.tensor([1000.0, 1.0])
    inside = torch.isin(cell.clamp(-400, 400) @ as_number, own @ as_number)
    row, slot = (samples.observed & (samples.step > 0)).nonzero(as_tuple=True)
    frame, robot, miss = samples.frame[row], samples.robot[row], 100 * (samples.footholds - predicted)[row, slot]
    columns = {
        "robot": robot,
        "frame": frame,
        "step": samples.step[row, slot],
        "phase": data.phase[frame, robot],
        "wait_s": samples.wait[row, slot] * STEP_DT,
        "error_cm": 100 * foothold_errors(predicted, samples)[row, slot],
        "dx_cm": miss[:, 0],
        "dy_cm": miss[:, 1],
        "in_patch": inside[row, slot],
    }
    table = pd.DataFrame({name: values.detach().numpy() for name, values in columns.items()})
    table = table.astype(dict.fromkeys(table.select_dtypes("float32"), float))
    if data.terrain:
        names, codes = np.unique(data.terrain, return_inverse=True)
        table.insert(0, "terrain", pd.Categorical.from_codes(codes[robot.numpy()], names))
    return table
