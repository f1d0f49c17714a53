"""Our learner inside rsl-rl's runner, so that `isaaclab train` leaves a run folder like any other."""

from __future__ import annotations

import math
from pathlib import Path
from typing import Any

from tensordict import TensorDict

from watchstep.errors import InputError
from watchstep.files import write_atomically
from watchstep.learning import ranks, runs
from watchstep.learning.learner import Learner
from watchstep.learning.metrics import MetricsLog
from watchstep.sim.isaac.env import IsaacHost


class RunnerLearner(Learner):
    log: MetricsLog | None = None

    @staticmethod
    def construct_algorithm(obs: TensorDict, env: Any, cfg: dict[str, Any], device: str) -> RunnerLearner:
        steps = env.unwrapped.task.config.ppo.rollout_steps
        if cfg["num_steps_per_env"] not in (0, steps):
            raise InputError("Set env.watchstep.ppo.rollout_steps in place of agent.num_steps_per_env.")
        cfg["num_steps_per_env"] = steps
        return RunnerLearner(IsaacHost(env.unwrapped), env.unwrapped.policy, device)

    def update(self) -> dict[str, float]:
        """Write the row to `metrics.csv`, and return what the runner prints as losses."""
        row, folder = super().update(), self.env.env.cfg.log_dir
        if folder and ranks.rank() == 0:
            if self.log is None:  # a resumed run has a new folder, so its table starts part way
                write_atomically(Path(folder) / "config.yaml", self.config.to_yaml().encode())
                self.log = MetricsLog(Path(folder), self.columns, 0, events=False)
            self.log.write(row)
        shown = ("loss/", "fpm_error")
        return {k.removeprefix("loss/"): x for k, x in row.items() if k.startswith(shown) and math.isfinite(x)}

    def load(self, loaded_dict: dict[str, Any], load_cfg: dict[str, bool] | None = None, strict: bool = True) -> bool:
        saved = runs.upgrade(loaded_dict)
        if not self.env.env.cfg.playing:
            runs.check_resumable(saved, self.config, also_free={"ppo.robots", "seed", "sim"})
            return super().load(saved, load_cfg, strict)
        super(Learner, self).load(saved, {"actor": True}, strict)  # a published run has no more than this
        level = self.course.level.new_full((1,), round(saved["terrain_level"]))
        self.restart_at(saved["env"]["task"]["course.level"] if "env" in saved else level)
        return False
