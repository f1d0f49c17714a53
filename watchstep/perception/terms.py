"""Observation terms: what one is, how a user adds one, and those that read only the sensors."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Annotated, Any

import torch
from torch import Tensor

from watchstep.config import Config
from watchstep.errors import InputError
from watchstep.perception.sensors import Sensors, standing_sensors
from watchstep.registry import OBSERVATIONS
from watchstep.robot import RobotSpec, symmetry
from watchstep.robot.gait_clock import moving
from watchstep.settings import Within, convert

MAX_HISTORY = 100
SIDE = "gait_side"


@dataclass(frozen=True)
class ObservationTerm:
    """A function from the sensors, or the env, to values [N, ...]. `observation_term` describes the rest."""

    function: Callable[[Any], Tensor]
    scale: float = 1.0
    mirror: Any = None
    history: int = 1

    def __call__(self, source: Sensors) -> Tensor:
        """The values [N, size], unscaled."""
        values = self.function(source)
        return values if values.ndim == 2 and values.dtype == torch.float32 else values.reshape(len(values), -1).float()


def observation_term(function: Any = None, *, scale: float = 1.0, mirror: Any = None, history: int = 1) -> Any:
    """Register `f(sensors) -> [num_envs, ...]` under its name, for `observation.actor`, `.fpm` or `.critic`.

    Args:
        function: in the critic it is given the env, which has all that the sensors have, and the simulator's truth.
        scale: a factor on the values, to bring their spread near one.
        mirror: how the values change when left and right do; see `symmetry.stated`. For a term that reads only the
            sensors, it is worked out by default.
        history: how many control steps of values the network gets, oldest first. Before an episode they are zero.
    """
    scale = convert("scale", scale, float)
    history = convert("history", history, Annotated[int, Within(1, MAX_HISTORY)])

    def register(function: Any) -> Any:
        OBSERVATIONS.define(function.__name__, ObservationTerm(function, scale, mirror, history), function.__module__)
        return function

    return register(function) if function else register


@observation_term(mirror="vector")
def base_lin_vel(sensors: Sensors) -> Tensor:
    """The base's linear velocity, in its own frame."""
    return sensors.base_lin_vel_b


@observation_term(scale=0.2, mirror="angular")
def base_ang_vel(sensors: Sensors) -> Tensor:
    """The base's angular velocity, in its own frame."""
    return sensors.base_ang_vel_b


@observation_term(mirror="vector")
def gravity(sensors: Sensors) -> Tensor:
    """The direction of gravity, in the base frame."""
    return sensors.gravity_b


@observation_term(mirror=symmetry.COMMAND)
def command(sensors: Sensors) -> Tensor:
    """The commanded vx, vy and yaw rate."""
    return sensors.command


@observation_term(scale=0.05, mirror="joints")
def joint_vel(sensors: Sensors) -> Tensor:
    """The velocities of all joints."""
    return sensors.joint_vel


@observation_term(scale=0.05, mirror="joints")
def leg_joint_vel(sensors: Sensors) -> Tensor:
    """The velocities of the legs' joints."""
    return sensors.joint_vel[:, : sensors.robot.leg_joints]


def _joint_offsets(motors: str, legs: bool, sensors: Sensors) -> Tensor:
    """The joints' positions, less a default pose. A term's name says which pose, to have one meaning."""
    pose = _default_pose(sensors.robot, motors, legs, sensors.joint_pos.device)
    return sensors.joint_pos[:, : len(pose)] - pose


@functools.cache  # a copy in every step would make a GPU wait for the host
def _default_pose(robot: RobotSpec, motors: str, legs: bool, device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return torch.tensor(
            robot.motors[motors].default_pos[: robot.leg_joints if legs else None], device=device
        ).float()


for _motors, _part in itertools.product(("lab", "paper"), ("", "leg_")):
    _function = functools.wraps(_joint_offsets)(functools.partial(_joint_offsets, _motors, bool(_part)))
    OBSERVATIONS[f"{_part}joint_pos_{_motors}"] = ObservationTerm(_function, mirror="joints")


@observation_term(mirror="joints")
def last_action(sensors: Sensors) -> Tensor:
    """The previous action of each driven joint."""
    return sensors.last_action


@observation_term(mirror="feet_vectors")
def feet_pos(sensors: Sensors) -> Tensor:
    """The middle of each sole, in the base frame."""
    return sensors.feet_pos_b.flatten(1)


@observation_term(mirror="none")
def gait_clock(sensors: Sensors) -> Tensor:
    """The sine and cosine of the present step's phase; both 0 while the clock waits."""
    angle = 2 * math.pi * sensors.step_phase
    return torch.stack([angle.sin(), angle.cos() * (moving(sensors.command) | (angle > 0))], dim=1)


@observation_term(mirror=[-1])
def gait_side(sensors: Sensors) -> Tensor:
    """1 in the left foot's step, and -1 in the right foot's."""
    return symmetry.side(sensors.mirrored)[:, None]


def paper_state(driven: str, motors: str) -> list[str]:
    """The inputs of the paper's foothold model: 70 values on 29 joints. `driven` is `legs` or `all`."""
    part = "leg_" if driven == "legs" else ""
    return ["base_lin_vel", "base_ang_vel", "gravity", "command", f"{part}joint_pos_{motors}", f"{part}joint_vel"]


def default_actor(config: Config) -> list[str]:
    """The paper's state and the last action; with a gait clock, also the feet and the clock."""
    state = paper_state(config.robot.driven, config.robot.motors)
    return [*state, "last_action", *(["feet_pos", "gait_clock"] if config.observation.gait_period else [])]


def default_fpm(config: Config) -> list[str]:
    """The paper's state; with a gait clock, the actor's default terms and whose step it is."""
    if config.observation.gait_period:
        return [*default_actor(config), SIDE]
    return paper_state(config.robot.driven, config.robot.motors)


def normalisation(config: Config) -> dict[str, tuple[float, Tensor]]:
    """With a gait clock, the gain and the centre that give each default term a spread of about one around standing."""
    if not config.observation.gait_period:
        return {}
    standing, gains = standing_sensors(config), zip(default_actor(config), (2, 3, 5, 2, 4, 5, 1, 8, 2), strict=True)
    table = {name: (float(gain), OBSERVATIONS[name](standing)[0]) for name, gain in gains}
    return table | {"gait_clock": (2.0, torch.tensor([0.6, 0]))}


def chosen(setting: str, names: Sequence[str], default: Sequence[str], registry: Any = OBSERVATIONS) -> list[str]:
    """Resolve a setting's list of terms, in which `default` stands for several and -name takes one out."""
    terms: list[str] = []
    for name in names:
        key = registry.spelling(name.removeprefix("-"), ["default"])
        if not name.startswith("-"):
            terms += default if key == "default" else [key]
        elif key in terms:
            terms.remove(key)
        else:
            raise InputError(f"{setting} takes out {key}, which is not among {', '.join(terms) or 'its terms'}.")
    if not terms:
        raise InputError(f"{setting} is left with no term.")
    return list(dict.fromkeys(terms))
