"""The task hosted on MuJoCo, as an rsl-rl environment."""

from __future__ import annotations

from typing import Any, Self

import torch
from rsl_rl.env import VecEnv
from tensordict import TensorDict
from torch import Tensor

from watchstep.process import thread_count
from watchstep.sim.mujoco.physics import Physics
from watchstep.task.task import Task


class MujocoEnv(VecEnv):
    """Use it in a `with` block, or call `close`, to stop its threads."""

    def __init__(self, task: Task, training: bool = True) -> None:
        """Outside training there are no rewards and no observation for the critic."""
        self.task, self.cfg, self.training, self.device = task, task.config, training, "cpu"
        self.num_envs, self.num_actions = task.robots, task.drive.actions
        self.max_episode_length, self.episode_length_buf = task.max_age, task.age
        threads = thread_count(task.config.threads)
        self.physics = Physics(task.config.robot, task.course.atlas.tiles, task.variation, threads)
        everyone = torch.arange(self.num_envs)
        self.physics.place(everyone, task.reset(everyone))
        self.observe()

    def observe(self, moved: bool = True) -> TensorDict:
        """Observe afresh; `moved` says that robots were placed since the last physics step."""
        groups = self.task.observe(self.physics.read() if moved else None, critic=self.training)
        self.observations = TensorDict(groups, batch_size=[self.num_envs])
        return self.observations

    def get_observations(self) -> TensorDict:
        return self.observations

    def advance(self, actions: Tensor) -> tuple[Tensor, Tensor]:
        """Act and run the physics; return who fell and who ran out of time or ground. Nobody is reset."""
        task, disturbances = self.task, self.task.disturbances
        targets = task.act(actions)
        self.physics.push(disturbances.push())
        force = disturbances.torso_force(task.course.mean_level())
        self.physics.step(targets, disturbances.delay, task.course.tile, task.now.feet_w, force)
        return task.judge(self.physics.read())

    def step(self, actions: Tensor) -> tuple[TensorDict, Tensor, Tensor, dict[str, Any]]:
        task = self.task
        fell, timed_out = self.advance(actions)
        done = fell | timed_out
        finished = done.nonzero()[:, 0]
        extras = {"time_outs": timed_out, "exploded": task.check_explosions(), "episode_steps": task.age[finished]}
        reward, extras["reward_terms"] = task.reward() if self.training else (torch.zeros(self.num_envs), None)
        if len(finished):
            self.physics.place(finished, task.reset(finished))
        return self.observe(moved=bool(len(finished))), reward, done, extras

    def state_dict(self) -> dict[str, Any]:
        """All that the next step depends on."""
        observations = self.observations.to_dict()
        return {"task": self.task.state_dict(), "physics": self.physics.state_dict(), "observations": observations}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self.task.load_state_dict(saved["task"])
        self.physics.load_state_dict(saved["physics"])
        self.task.restore(self.physics.read())
        self.observations = TensorDict(saved["observations"], batch_size=[self.num_envs])

    def close(self) -> None:
        self.physics.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()
