"""The two environments, which step physics and call the task's phases. Each is imported only when it is asked for."""

from __future__ import annotations

import importlib.util
from typing import TYPE_CHECKING

from watchstep.errors import InputError

if TYPE_CHECKING:
    from watchstep.sim.env import Env
    from watchstep.task.task import Task


def require_sim(sim: str) -> None:
    if sim == "isaac" and not all(map(importlib.util.find_spec, ("isaaclab", "mujoco_usd_converter"))):
        raise InputError(
            "Isaac Lab is not installed. It needs Python 3.12 and about 8 GB. In watchstep's folder, run "
            '`pip install ".[isaac]"`, or `conda env create -f environment.yml`.'
        )


def open_env(task: Task, threads: int = 1) -> Env:
    """Put `task` on the simulator that its config names."""
    require_sim(task.config.sim)
    if task.config.sim == "isaac":
        from watchstep.sim.isaac.env import IsaacEnv

        return IsaacEnv.of(task)
    from watchstep.sim.mujoco.env import MujocoEnv

    return MujocoEnv(task, threads)
