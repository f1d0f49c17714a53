"""The task hosted on MuJoCo."""

from __future__ import annotations

from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor

from watchstep.sim.host import Host
from watchstep.sim.mujoco.physics import MujocoPhysics
from watchstep.task.task import Task


class MujocoHost(Host):
    physics: MujocoPhysics

    def __init__(self, task: Task, threads: int = 1, training: bool = True) -> None:
        physics = MujocoPhysics(task.config.robot, task.course.atlas.tiles, task.variation, threads)
        super().__init__(task, physics, training)

    def advance(self, actions: Tensor) -> tuple[Tensor, Tensor]:
        task, disturbances = self.task, self.task.disturbances
        targets = task.act(actions)
        self.physics.push(disturbances.push())
        force = disturbances.torso_force(task.course.mean_level())
        self.physics.step(targets, disturbances.delay, task.course.tile, task.now.feet_w, force)
        return task.judge(self.physics.read())

    def step(self, actions: Tensor) -> tuple[TensorDict, Tensor, Tensor, dict[str, Any]]:
        fell, timed_out = self.advance(actions)
        task, done = self.task, fell | timed_out
        reward, report = task.reward() if self.training else (torch.zeros(self.num_envs), {})
        if done.any():
            self.physics.place(done, task.reset(done))
            task.restore(self.physics.read())
        if self.training and not task.disturbances.has_force:
            self.physics.head_start(task.disturbances.delay, task.course.tile, task.now.feet_w)
        return self.observe(moved=False), reward, done, {"time_outs": timed_out, "report": report}

    def close(self) -> None:
        self.physics.close()
