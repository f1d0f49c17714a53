"""Our runner inside rsl-rl's, so that `isaaclab train` leaves a run folder like any other."""

from __future__ import annotations

import math
from pathlib import Path
from typing import Any

from tensordict import TensorDict

from watchstep.errors import InputError
from watchstep.files import write_atomically
from watchstep.learning import migrations, ranks, runs, user_parts, warm_start
from watchstep.learning.metrics import MetricsLog
from watchstep.learning.runner import Runner
from watchstep.sim.isaac.env import IsaacEnv


class RunnerAdapter:
    """What rsl-rl's runner takes for its algorithm. Each call goes to our runner if that has it, and else to PPO."""

    def __init__(self, runner: Runner) -> None:
        self.runner, self.cfg = runner, runner.env.env.cfg
        self.log: MetricsLog | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self.runner if hasattr(self.runner, name) else self.runner.ppo, name)

    @staticmethod
    def construct_algorithm(obs: TensorDict, env: Any, cfg: dict[str, Any], device: str) -> RunnerAdapter:
        steps = env.unwrapped.task.config.ppo.rollout_steps
        if cfg["num_steps_per_env"] not in (0, steps):
            raise InputError("Set env.watchstep.ppo.rollout_steps in place of agent.num_steps_per_env.")
        cfg["num_steps_per_env"] = steps
        runner = Runner(IsaacEnv(env.unwrapped), env.unwrapped.policy, device)
        if not env.unwrapped.cfg.playing:
            warm_start.apply(runner)
        return RunnerAdapter(runner)

    def update(self) -> dict[str, float]:
        """Write the row to `metrics.csv`, and return what rsl-rl prints as losses."""
        row, folder = self.runner.update(), self.cfg.log_dir
        if folder and ranks.rank() == 0:
            if self.log is None:  # a resumed run has a new folder, so its table starts part way
                write_atomically(Path(folder) / "config.yaml", self.runner.config.to_yaml().encode())
                self.log = MetricsLog(Path(folder), self.runner.columns, 0, events=False)
            self.log.write(row)
        shown = ("loss/", "fpm_error")
        return {k.removeprefix("loss/"): x for k, x in row.items() if k.startswith(shown) and math.isfinite(x)}

    def load(self, loaded_dict: dict[str, Any], load_cfg: dict[str, bool] | None = None, strict: bool = True) -> bool:
        """Load a checkpoint, and return whether rsl-rl is to count on from its iteration."""
        saved = migrations.upgrade(loaded_dict)
        saved.setdefault("infos", None)
        user_parts.require(saved, "The checkpoint", training=not self.cfg.playing)
        if self.cfg.playing:  # a published run has no more than this
            self.runner.policy.load_weights(saved)
            self.runner.restart_at(saved)
            return False
        runs.check_resumable(saved, self.runner.config, also_free={"ppo.robots", "seed", "sim"})
        self.runner.load(saved)
        return True
