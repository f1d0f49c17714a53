"""Events: how the environments differ from each other, and what disturbs them.

Each term draws a value for every environment: once at the start, or anew for each episode.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from torch import Tensor

from watchstep.config import STEP_DT, Config
from watchstep.robot import robot_of
from watchstep.task.buffers import Buffers, RandomStream
from watchstep.task.curriculum import assist_force


def friction(config: Config, count: int, rng: RandomStream) -> Tensor:
    """The coefficient [N] between the robot and the terrain."""
    low, high = sorted(config.randomisation.friction)
    return rng.uniform(count, low=low, high=high)


def mass_scale(config: Config, count: int, rng: RandomStream) -> Tensor:
    """A factor [N, links] on each link's mass and inertia."""
    robot = robot_of(config.robot)
    scale = 1 + config.randomisation.link_mass * rng.uniform(count, len(robot.links))
    scale[:, robot.index(robot.torso)] *= 1 + config.randomisation.torso_mass * rng.uniform(count)
    return scale


def torso_com(config: Config, count: int, rng: RandomStream) -> Tensor:
    """A shift [N, 3] of the torso's centre of mass."""
    return config.randomisation.torso_com * robot_of(config.robot).size * rng.uniform(count, 3)


def gain_scale(config: Config, count: int, rng: RandomStream) -> Tensor:
    """A factor [N, 2, leg joints] on the legs' stiffness and damping."""
    return 1 + config.randomisation.leg_gains * rng.uniform(count, 2, robot_of(config.robot).leg_joints)


def delay(config: Config, count: int, rng: RandomStream) -> Tensor:
    """How many physics steps [N] late the targets take effect."""
    longest = math.floor(config.randomisation.max_delay / STEP_DT * config.robot.substeps + 1e-6)
    return (rng.unit(count) * (longest + 1)).floor()


def map_drift(config: Config, count: int, rng: RandomStream) -> Tensor:
    """The error [N, 3] of the position at which the map is read."""
    return config.noise.map_drift * rng.uniform(count, 3)


def unknown_share(config: Config, count: int, rng: RandomStream) -> Tensor:
    """The share [N] of the map's cells that are unknown: none, in half of the episodes."""
    return config.noise.unknown_cells * rng.uniform(count).clamp(min=0)


def map_faults(config: Config, count: int, rng: RandomStream) -> Tensor:
    """The sizes [N, 14], within +-1, of the mapper's faults in task/noise.py."""
    return rng.uniform(count, 14)


def steady_force(config: Config, count: int, rng: RandomStream) -> Tensor:
    """A constant force [N, 3] on the torso, in the world."""
    return config.randomisation.steady_force * robot_of(config.robot).weight * rng.uniform(count, 3)


def next_push(config: Config, count: int, rng: RandomStream) -> Tensor:
    """Control steps [N] until the first push."""
    return ((0.2 + rng.unit(count)) * round(config.randomisation.push_every_s / STEP_DT)).ceil()


AT_STARTUP = (friction, mass_scale, torso_com, gain_scale)
AT_RESET = (delay, map_drift, unknown_share, map_faults, steady_force, next_push)


class Variation(NamedTuple):
    """What the terms of `AT_STARTUP` drew. A simulator applies it to its models."""

    friction: Tensor
    mass_scale: Tensor
    torso_com: Tensor
    gain_scale: Tensor


class Events(Buffers):
    """Holds the `variation`, and a buffer for each term of `AT_RESET`."""

    delay: Tensor
    map_drift: Tensor
    unknown_share: Tensor
    map_faults: Tensor
    steady_force: Tensor
    next_push: Tensor

    def __init__(self, config: Config, num_envs: int, rng: RandomStream) -> None:
        super().__init__()
        self.config, self.rng = config, rng
        self.variation = Variation(*(term(config, num_envs, rng) for term in AT_STARTUP))
        self.has_force = bool(config.randomisation.steady_force or config.randomisation.assist)
        for term in AT_RESET:
            self.register_buffer(term.__name__, term(config, num_envs, rng))

    def reset(self, mask: Tensor) -> None:
        """Draw anew for the environments in `mask` [N]."""
        self.put(mask, **{term.__name__: term(self.config, len(mask), self.rng) for term in AT_RESET})

    def push(self) -> Tensor:
        """Count down one control step, and return the change [N, 2] in each base's velocity: mostly zero."""
        settings = self.config.randomisation
        self.next_push -= 1
        due = self.next_push <= 0
        self.next_push += due * round(settings.push_every_s / STEP_DT)
        return self.rng.uniform(len(due), 2) * (due * settings.push_speed)[:, None]

    def torso_force(self, mean_level: Tensor) -> Tensor | None:
        """The steady force and the assist [N, 3], in the world; None if the run has neither."""
        if not self.has_force:
            return None
        force = self.steady_force.clone()
        force[:, 2] += assist_force(self.config, mean_level)
        return force
