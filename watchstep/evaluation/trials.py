"""Running a policy through fixed episodes on the full robot, with no noise, pushes, resets or course holding."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch

from watchstep.config import STEP_DT, Config
from watchstep.learning import ranks
from watchstep.learning.networks import Network
from watchstep.learning.runs import Run
from watchstep.perception.dataset import FootholdData
from watchstep.perception.sensors import Sensors
from watchstep.process import thread_count, torch_threads
from watchstep.robot.symmetry import mirror_feet
from watchstep.sim import open_env
from watchstep.sim.env import Env
from watchstep.task.curriculum import TileAssignment
from watchstep.task.task import Task


class Trials(NamedTuple):
    """N episodes to run."""

    terrain: TileAssignment
    start: np.ndarray  # [N, 3]: x, y and yaw
    command: np.ndarray  # [N, 3]
    seconds: float
    finish_x: float = np.inf  # an episode is over once the base is past this
    variation: dict[str, np.ndarray] | None = None  # fields of `Variation`, in place of the nominal robot's
    blank: bool = False  # whether the actor's map reads as level ground at the lower foot


class Motion(NamedTuple):
    """What came of them. A robot stays where its episode ended."""

    xy: np.ndarray  # [T + 1, N, 2], from the start
    xy_b: np.ndarray  # likewise, the integral of the velocity in the base frame
    fell_at: np.ndarray  # [N], in seconds; NaN if it did not
    data: FootholdData | None = None
    predicted: torch.Tensor | None = None  # [T, N, slots, 2], like the labels of `data`


def trial_config(config: Config, threads: int = 0, sim: str = "mujoco") -> Config:
    """The same for every run, whatever it was trained on: all joints, all collisions, 5 ms, nominal in every way."""
    calm = {key: 0 for key in config.flat() if key.startswith(("noise.", "randomisation."))}
    return config.override(
        calm
        | {
            "randomisation.friction": (1, 1),
            "randomisation.push_every_s": 3600,
            "robot": {"body": "full", "substeps": 4, "ankle_torque": 35},
            "episode": {
                "terminations": "default",
                "length_s": 3600,
                "max_tilt": 0.7,
                "min_height": 0.25,
                "hole_depth": 0.6,
            },
            "threads": threads,
            "sim": sim,
            "device": "auto",
        }
    )


@contextmanager
def playing(
    run: Run, config: Config, terrain: TileAssignment, seed: int = 0, variation: dict[str, np.ndarray] | None = None
) -> Iterator[tuple[Env, Network]]:
    """An environment for the run's policy, without rewards or a critic, and the actor on its device."""
    device, threads = ranks.device(config.device) if config.sim == "isaac" else "cpu", thread_count(config.threads)
    policy = run.policy if device == "cpu" else copy.deepcopy(run.policy).to(device)
    task = Task(config, policy.observer, terrain, seed, device, training=False)
    drawn = {name: task.tick.new_tensor(values) for name, values in (variation or {}).items()}
    task.events.variation = task.events.variation._replace(**drawn)
    with (
        torch.no_grad(),
        torch_threads(1 if policy.observer.view.encoder == "mlp" else threads),
        open_env(task, threads) as env,
    ):
        yield env, policy.actor


def _blanked(observer: torch.nn.Module, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    """The observer's arguments, with a map of level ground at the lower foot."""
    sensors: Sensors = arguments[0]
    level = sensors.lower_foot_height()[:, None]
    return dataclasses.replace(sensors, height_map=lambda x, y: level + torch.zeros_like(x)), *arguments[1:]


def run_trials(run: Run, trials: Trials, threads: int = 0, record: bool = False, sim: str = "mujoco") -> Motion:
    """Run the episodes side by side. With `record`, keep the gait and the predicted footholds too."""
    if trials.blank:
        run = dataclasses.replace(run, policy=copy.deepcopy(run.policy))
        run.policy.observer.register_forward_pre_hook(_blanked)
    with playing(run, trial_config(run.config, threads, sim), trials.terrain, variation=trials.variation) as (
        env,
        actor,
    ):
        task = env.task
        start, live = task.tick.new_tensor(trials.start), torch.ones_like(task.nobody)
        env.physics.place(live, task.standing(start[:, :2], start[:, 2]))
        task.commands.hold(start.new_tensor(trials.command))
        observed = env.observe()["policy"]
        path, fell_at = [start[:, :2]], torch.full_like(task.episode_steps, torch.nan, dtype=torch.float64)
        path_b, frames, predicted = [torch.zeros_like(path[0])], [], []
        for step in range(1, round(trials.seconds / STEP_DT) + 1):
            if record:  # every frame after an episode's end counts as a new episode, and so has no label
                frames.append(task.footstep_frame() | {"first": (task.episode_steps == 0) | ~live})
                predicted.append(mirror_feet(task.observation.centres, task.env.mirrored))
            actions = observed.new_zeros(env.num_envs, env.num_actions)
            actions[live] = actor.mean(observed[live])
            fell, left = env.advance(actions)
            path.append(torch.where(live[:, None], task.state.base_pos_w[:, :2], path[-1]))
            path_b.append(path_b[-1] + STEP_DT * live[:, None] * task.env.base_lin_vel_b[:, :2])
            fell_at[fell & live] = step * STEP_DT
            live = live & ~(fell | left | (path[-1][:, 0] >= trials.finish_x))
            if not live.any():
                break
            env.physics.keep_awake(live)
            observed = env.observe(moved=False)["policy"]
    xy, xy_b = (torch.stack(points).double().numpy(force=True) for points in (path, path_b))
    motion = Motion(xy, xy_b, fell_at.numpy(force=True))
    if not record:
        return motion
    data = FootholdData.from_frames(frames, "cpu", layout=run.policy.observer.fpm_terms.layout)
    return motion._replace(data=data, predicted=torch.stack(predicted).cpu())
