"""The robot: its description, its simulated body, and what turns actions into joint targets."""

from __future__ import annotations

import functools
from pathlib import Path

from watchstep.config import RobotConfig
from watchstep.errors import InputError, unknown
from watchstep.robot import g1
from watchstep.robot.spec import RobotSpec


def read_robot(model: str | Path = "g1", ankle_torque: float = RobotConfig().ankle_torque) -> RobotSpec:
    """The robot that a value of `robot.model` names: one of the G1's variants, or a YAML file."""
    name = str(model).strip().lower()
    if name in g1.VARIANTS:
        return g1.variant(name, ankle_torque)
    if not name.endswith((".yaml", ".yml")):
        raise InputError(f"{unknown('robot', str(model), g1.VARIANTS)} Your own robot is a .yaml file: docs/robots.md.")
    from watchstep.robot.derive import derive

    return derive(Path(model).expanduser())


@functools.lru_cache(maxsize=64)
def robot_of(config: RobotConfig) -> RobotSpec:
    """The robot of a run, which needs no file if the run holds its `description`."""
    if not config.description:
        return read_robot(config.model, config.ankle_torque)
    try:
        return RobotSpec.from_json(config.description)
    except (ValueError, KeyError, TypeError, AttributeError):
        raise InputError(f"The stored description of the robot {config.model} is damaged.") from None


G1 = read_robot()
