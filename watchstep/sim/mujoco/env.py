"""The task on MuJoCo."""

from __future__ import annotations

from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor

from watchstep.sim.env import Env
from watchstep.sim.mujoco.physics import MujocoPhysics
from watchstep.task.task import Task


class MujocoEnv(Env):
    """The task on MuJoCo, whose physics runs on `threads` threads."""

    physics: MujocoPhysics

    def __init__(self, task: Task, threads: int = 1) -> None:
        physics = MujocoPhysics(task.config.robot, task.terrain.tiles.tiles, task.events.variation, threads)
        super().__init__(task, physics)
        methods = (task.terminate, task.reward, task.reset, task.restore, task.observe)
        self.phases = {method.__name__: task.replayed(method) for method in methods}

    def advance(self, actions: Tensor) -> tuple[Tensor, Tensor]:
        task = self.task
        targets = task.act(actions)
        self.physics.push(task.push())
        force = task.events.torso_force(task.terrain.mean_level())
        self.physics.step(targets, task.events.delay, task.terrain.tile, task.env.feet_pos_w, force)
        return self.phases["terminate"](self.physics.read())

    def observe(self, moved: bool = True) -> TensorDict:
        return super().observe() if moved else self._keep(self.phases["observe"]())

    def step(self, actions: Tensor) -> tuple[TensorDict, Tensor, Tensor, dict[str, Any]]:
        fell, timed_out = self.advance(actions)
        task, done = self.task, fell | timed_out
        reward, report = self.phases["reward"]() if task.critic else (torch.zeros(self.num_envs), {})
        if done.any():
            self.physics.place(done, self.phases["reset"](done))
            self.phases["restore"](self.physics.read())
        return self.observe(moved=False), reward, done, {"time_outs": timed_out, "report": report}

    def close(self) -> None:
        self.phases.clear()
        self.physics.close()
