"""The termination terms, each a mask [N]. An episode ends in a fall, or in a time-out, which costs nothing."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from watchstep.config import STEP_DT
from watchstep.registry import TERMINATIONS
from watchstep.task.state import EnvState
from watchstep.terrain.tile import MARGIN

DEFAULT = ["tilted", "collapsed", "in_hole", "left_tile", "out_of_time"]


class TerminationTerm(NamedTuple):
    function: Callable[[EnvState], Tensor]
    time_out: bool


def termination_term(function: Any = None, *, time_out: bool = False) -> Any:
    """Register `f(env) -> [env.num_envs]` under its name, for `episode.terminations`. True ends the episode."""

    def register(function: Any) -> Any:
        TERMINATIONS.define(function.__name__, TerminationTerm(function, time_out), function.__module__)
        return function

    return register(function) if function else register


@termination_term
def tilted(env: EnvState) -> Tensor:
    """The base is tilted past `episode.max_tilt`."""
    return env.gravity_b[:, 2] > -math.cos(env.config.episode.max_tilt)


@termination_term
def collapsed(env: EnvState) -> Tensor:
    """The base is under `episode.min_height` over the lower foot."""
    return env.base_height < env.config.episode.min_height * env.robot.stature


@termination_term
def in_hole(env: EnvState) -> Tensor:
    """A foot is over `episode.hole_depth` down a hole."""
    return env.feet_pos_w[..., 2].amin(1) < env.hole_rim - env.config.episode.hole_depth


@termination_term(time_out=True)
def left_tile(env: EnvState) -> Tensor:
    """The base has passed the edge of its tile."""
    return env.base_pos_w[:, :2].abs().amax(1) > env.tiles.extent / 2 - MARGIN


@termination_term(time_out=True)
def out_of_time(env: EnvState) -> Tensor:
    """The episode has lasted `episode.length_s`."""
    return env.episode_steps >= round(env.config.episode.length_s / STEP_DT)
