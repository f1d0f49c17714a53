"""The two hosts, which step physics and call the task's phases. Each is imported only when it is asked for."""

from __future__ import annotations

import importlib.util
from typing import TYPE_CHECKING

from watchstep.errors import InputError

if TYPE_CHECKING:
    from watchstep.sim.host import Host
    from watchstep.task.task import Task


def require_host(sim: str) -> None:
    if sim == "isaac" and not all(map(importlib.util.find_spec, ("isaaclab", "mujoco_usd_converter"))):
        raise InputError(
            "Isaac Lab is not installed. It needs Python 3.12 and about 8 GB. In watchstep's folder, run "
            '`pip install ".[isaac]"`, or `conda env create -f environment.yml`.'
        )


def open_host(task: Task, threads: int = 1, training: bool = True) -> Host:
    """Put `task` on the host that its config names. Outside training there are no rewards and no critic."""
    require_host(task.config.sim)
    if task.config.sim == "isaac":
        from watchstep.sim.isaac.env import IsaacHost

        return IsaacHost.of(task, training)
    from watchstep.sim.mujoco.env import MujocoHost

    return MujocoHost(task, threads, training)
