"""Teach a Unitree G1 to walk by watching its step.

The names below load on first use, so importing the package is instant.
"""

from __future__ import annotations

import importlib
import os
from typing import Any

__version__ = "0.5.0"

# By default torch's idle threads spin for milliseconds. When anything else wants a core, they starve the thread
# that they are waiting for, and training slows down many times over. This is read when torch is first imported.
os.environ.setdefault("GOMP_SPINCOUNT", "3000")

_HOMES = {
    "Config": "watchstep.config",
    "FootholdData": "watchstep.perception.dataset",
    "FootholdModel": "watchstep.perception.model",
    "HeightMap": "watchstep.terrain.height_map",
    "InputError": "watchstep.errors",
    "PatchSampler": "watchstep.perception.sampler",
    "RobotSpec": "watchstep.robot",
    "collect_footholds": "watchstep.evaluation.footholds",
    "evaluate": "watchstep.evaluation.suites",
    "export": "watchstep.exporting",
    "fit_fpm": "watchstep.perception.fit",
    "import_modules": "watchstep.registry",
    "load": "watchstep.learning.runs",
    "make_tile": "watchstep.terrain.catalog",
    "observation_term": "watchstep.task.critic",
    "play": "watchstep.viz.live",
    "read_robot": "watchstep.robot",
    "reward_term": "watchstep.task.rewards",
    "sweep": "watchstep.sweeps",
    "termination_term": "watchstep.task.terminations",
    "train": "watchstep.training",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'watchstep' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return __all__
