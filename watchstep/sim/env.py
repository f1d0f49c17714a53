"""What every simulator offers: the task and its physics, as an rsl-rl environment."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any, Self

import torch
from rsl_rl.env import VecEnv
from tensordict import TensorDict
from torch import Tensor

from watchstep.task.state import RobotState
from watchstep.task.task import Task


class Physics(ABC):
    """A batch of robots. The simulator's conventions are converted here and nowhere else."""

    @abstractmethod
    def read(self) -> RobotState: ...

    @abstractmethod
    def place(self, mask: Tensor, state: RobotState) -> None:
        """Put the robots in `mask` [N] into `state`, with no contacts, holding their joints where they are."""

    @abstractmethod
    def push(self, velocity_w: Tensor) -> None:
        """Add a horizontal velocity [N, 2] to each base."""

    def keep_awake(self, mask: Tensor) -> None:  # noqa: B027
        """Say that only the robots in `mask` still matter. A simulator that can, skips the others."""

    @abstractmethod
    def state_dict(self) -> dict[str, Tensor]: ...

    @abstractmethod
    def load_state_dict(self, saved: dict[str, Tensor]) -> None: ...


class Env(VecEnv):
    """The task on a simulator, for use in a `with` block. The extras of `step` hold the task's `report`."""

    observations: TensorDict

    def __init__(self, task: Task, physics: Physics) -> None:
        self.task, self.physics, self.cfg, self.device = task, physics, task.config, task.device
        self.num_envs, self.num_actions = task.num_envs, task.actions.outputs
        self.restart()

    @abstractmethod
    def advance(self, actions: Tensor) -> tuple[Tensor, Tensor]:
        """Act and run the physics; return who fell and who timed out. Nobody is reset."""

    @abstractmethod
    def close(self) -> None: ...

    def restart(self) -> None:
        """Start a new episode in every environment, on the level that it has."""
        self.task.episode_steps.zero_()
        self.task.tracking.reach.zero_()
        everyone = torch.ones_like(self.task.nobody)
        self.physics.place(everyone, self.task.reset(everyone))
        self.observe()

    def observe(self, moved: bool = True) -> TensorDict:
        """Observe afresh; `moved` says that robots were placed since the last physics step."""
        return self._keep(self.task.observe(self.physics.read() if moved else None))

    def get_observations(self) -> TensorDict:
        return self.observations

    def _keep(self, groups: dict[str, Tensor]) -> TensorDict:
        self.observations = TensorDict(groups, batch_size=[self.num_envs])
        return self.observations

    def state_dict(self) -> dict[str, Any]:
        """All that the next step depends on."""
        observations = self.get_observations().to_dict()
        return {"task": self.task.state_dict(), "physics": self.physics.state_dict(), "observations": observations}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self.task.load_state_dict(saved["task"])
        self.physics.load_state_dict(saved["physics"])
        self.task.restore(self.physics.read())
        self._keep({group: values.to(self.device) for group, values in saved["observations"].items()})

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()
