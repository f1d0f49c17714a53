"""The YAML file that describes a user's robot. docs/robots.md has its keys."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import pydantic
import yaml

from watchstep.errors import InputError, unknown
from watchstep.settings import Settings, Within, parse_yaml

ByJoint = dict[str, float]
"""Values by regular expressions over the joints' names."""
Capsule = tuple[float, float, float, float, float, float, float]
NONE: Any = pydantic.Field(default_factory=dict)


class RobotFile(Settings):
    """Six keys are enough. The others replace what would be worked out."""

    mjcf: str  # relative to this file
    base: str
    feet: tuple[str, str]
    default_joint_pos: ByJoint
    stiffness: ByJoint
    damping: ByJoint
    torque_limit: ByJoint = NONE
    armature: ByJoint = NONE
    sole: tuple[float, float, float, float, float] | None = None  # its middle in the left foot's body, length, width
    shapes: dict[str, list[Capsule]] = NONE  # by body: radius, from, to
    mirror: dict[str, str] = NONE  # a joint's counterpart, after a minus if they turn opposite ways
    leg_actions: list[list[float]] | None = None
    size: Annotated[float, Within(0.1, 10)] | None = None

    @classmethod
    def read(cls, path: Path) -> RobotFile:
        values = {str(key).strip().lower(): value for key, value in parse_yaml(path, yaml.safe_load, dict).items()}
        if strange := [key for key in values if key not in cls.model_fields]:
            raise InputError(f"{path}: {unknown('key', strange[0], cls.model_fields)}")
        if missing := [key for key, field in cls.model_fields.items() if field.is_required() and key not in values]:
            raise InputError(f"{path} lacks the key {' and the key '.join(missing)}.")
        try:
            return cls(**values)
        except InputError as error:
            raise InputError(f"{path}: {error}") from None

    def by_joint(self, key: str, joints: list[str]) -> np.ndarray:
        """A key's value for each joint; NaN where no pattern matches. The one that matches fewest joints wins."""
        values, widths = np.full(len(joints), np.nan), np.full(len(joints), np.inf)
        matches = {pattern: _matching(key, pattern, joints) for pattern in getattr(self, key)}
        for pattern, found in sorted(matches.items(), key=lambda item: -len(item[1])):
            value = getattr(self, key)[pattern]
            if value < 0 and key != "default_joint_pos":
                raise InputError(f"{key} must not be negative; {pattern!r} has {value:g}.")
            if tied := [joints[j] for j in found if widths[j] == len(found) and values[j] != value]:
                raise InputError(f"{key} gives the joint {tied[0]} two values; one is from {pattern!r}.")
            values[found], widths[found] = value, len(found)
        return values


def _matching(key: str, pattern: str, joints: list[str]) -> list[int]:
    try:
        found = [j for j, name in enumerate(joints) if re.fullmatch(pattern, name, re.IGNORECASE)]
    except re.error as error:
        raise InputError(f"{key}: {pattern!r} is not a regular expression ({error}).") from None
    if not found:
        raise InputError(f"{key}: {pattern!r} matches no joint's whole name. The joints are {', '.join(joints)}.")
    return found
