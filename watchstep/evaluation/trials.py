"""Running a policy through fixed episodes on the full robot, with no noise, pushes or resets."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import torch

from watchstep.config import STEP_DT, Config
from watchstep.learning.runs import Run
from watchstep.perception.dataset import FootholdData
from watchstep.process import thread_count, torch_threads
from watchstep.sim.mujoco.env import MujocoEnv
from watchstep.task.curriculum import Course
from watchstep.task.task import Task


class Trials(NamedTuple):
    """N episodes to run."""

    course: Course
    start: np.ndarray  # [N, 3]: x, y and yaw
    command: np.ndarray  # [N, 3]
    seconds: float
    finish_x: float = np.inf  # an episode is over once the base is past this


class Motion(NamedTuple):
    """What came of them. A robot stays where its episode ended."""

    xy: np.ndarray  # [T + 1, N, 2], from the start
    fell_at: np.ndarray  # [N], in seconds; NaN if it did not
    data: FootholdData | None = None
    predicted: torch.Tensor | None = None  # [T, N, slots, 2], like the labels of `data`


def trial_config(config: Config, threads: int = 0) -> Config:
    """The same for every run, whatever it was trained on: 29 joints, all collisions, 5 ms, nominal in every way."""
    calm = {key: 0 for key in config.flat() if key.startswith(("noise.", "randomisation."))}
    return config.override(calm | {
        "randomisation.friction": (1, 1), "randomisation.push_every_s": 3600,
        "robot": {"body": "full", "substeps": 4},
        "episode": {"length_s": 3600, "max_tilt": 0.7, "min_height": 0.25, "hole_depth": 0.6},
        "threads": threads,
    })  # fmt: skip


@contextmanager
def playing(run: Run, config: Config, course: Course, seed: int = 0) -> Iterator[MujocoEnv]:
    """An environment for the run's policy, without rewards or a critic."""
    threads = 1 if run.policy.observer.view.encoder == "mlp" else thread_count(config.threads)
    task = Task(config, run.policy.observer, course, seed)
    with torch.no_grad(), torch_threads(threads), MujocoEnv(task, training=False) as env:
        yield env


def run_trials(run: Run, trials: Trials, threads: int = 0, record: bool = False) -> Motion:
    """Run the episodes side by side. With `record`, keep the gait and the predicted footholds too."""
    with playing(run, trial_config(run.config, threads), trials.course) as env:
        task, awake = env.task, env.physics.awake
        everyone, start = torch.arange(env.num_envs), torch.tensor(trials.start, dtype=torch.float32)
        env.physics.place(everyone, task.standing(everyone, start[:, :2], start[:, 2]))
        task.commands.hold(torch.tensor(trials.command))
        seen = env.observe()["policy"]
        path, fell_at = [trials.start[:, :2]], np.full(env.num_envs, np.nan)
        frames, predicted = [], []
        for step in range(1, round(trials.seconds / STEP_DT) + 1):
            live = torch.from_numpy(awake.copy())
            if record:  # every frame after an episode's end counts as a new episode, and so has no label
                frames.append(task.footstep_frame() | {"first": (task.age == 0) | ~live})
                predicted.append(task.seen.footholds)
            actions = torch.zeros(env.num_envs, env.num_actions)
            actions[live] = run.policy.actor.mean(seen[live])
            fell, left = (mask.numpy() for mask in env.advance(actions))
            path.append(np.where(awake[:, None], task.now.state.base_pos_w[:, :2].numpy(), path[-1]))
            fell_at[fell & awake] = step * STEP_DT
            awake &= ~(fell | left | (path[-1][:, 0] >= trials.finish_x))
            if not awake.any():
                break
            seen = env.observe(moved=False)["policy"]
    if not record:
        return Motion(np.stack(path), fell_at)
    return Motion(np.stack(path), fell_at, FootholdData.from_frames(frames), torch.stack(predicted))
