"""`mujoco.batch.Batch` or, in MuJoCo releases before 3.17, a plain loop that does the part of it which we use."""

from __future__ import annotations

import copy
import importlib.util
from typing import Any

import mujoco
import numpy as np

STATE = ("time", "qpos", "qvel", "xfrc_applied")
CONSTANTS = ("body_subtreemass", "body_invweight0", "dof_invweight0", "dof_M0")
"""What `mj_setConst` works out from the masses."""


class Loop:
    """Many simulations of one model, stepped one after another on one thread."""

    def __init__(self, model: mujoco.MjModel, count: int) -> None:
        self.model, self.data, self.count = copy.copy(model), mujoco.MjData(model), count
        self.bound = {name: self._rows(getattr(self.data, name)) for name in (*STATE, "sensordata")}
        self.expanded: dict[str, np.ndarray] = {}

    def bind(self, name: str) -> np.ndarray:
        return self.bound[name]

    def expand(self, name: str) -> np.ndarray:
        if name not in self.expanded:
            self.expanded[name] = self._rows(getattr(self.model, name))
        return self.expanded[name]

    def set_const(self) -> None:
        constants = {name: self.expand(name) for name in CONSTANTS}
        for sim in range(self.count):
            for name, rows in self.expanded.items():
                getattr(self.model, name)[:] = rows[sim]
            mujoco.mj_setConst(self.model, self.data)
            for name, rows in constants.items():
                rows[sim] = getattr(self.model, name)

    def rollout(self, nstep: int, control: np.ndarray, ids: np.ndarray, record: tuple[()] = ()) -> None:
        model, data, time = self.model, self.data, self.bound["time"]
        state = [(getattr(data, name), self.bound[name]) for name in STATE[1:]]
        given = [*state, *((getattr(model, name), rows) for name, rows in self.expanded.items())]
        returned = [*state[:2], (data.sensordata, self.bound["sensordata"])]
        for sim, controls in zip(ids.tolist(), control, strict=True):
            for field, rows in given:
                field[:] = rows[sim]
            data.time = time[sim]
            for data.ctrl[:] in controls:
                mujoco.mj_step(model, data)
            for field, rows in returned:
                rows[sim] = field
            time[sim] = data.time

    def _rows(self, field: Any) -> np.ndarray:
        return np.repeat(np.asarray(field)[None], self.count, axis=0)


def make_batch(model: mujoco.MjModel, count: int, threads: int) -> Any:
    if importlib.util.find_spec("mujoco.batch") is None:
        return Loop(model, count)
    return importlib.import_module("mujoco.batch").Batch(model, count, threads)
