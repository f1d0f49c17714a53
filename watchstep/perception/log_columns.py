"""The columns of a walking log, by name and in SI units. docs/logs.md lists them."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from watchstep import units
from watchstep.deploy.recorder import GROUPS
from watchstep.errors import InputError
from watchstep.robot import RobotSpec
from watchstep.spreadsheets import read_columns

MAX_TEXT_BYTES = 256 << 20
UNITS = {
    "time": units.TIME,
    "base_pos": units.LENGTH,
    "base_lin_vel": units.SPEED,
    "base_ang_vel": units.ANGULAR_SPEED,
    "command": units.SPEED,
    "command_yaw_rate": units.ANGULAR_SPEED,
    "joint_pos": units.ANGLE,
    "joint_vel": units.ANGULAR_SPEED,
}
"""The units that a group, or a single column, may be in. The others have none."""
AS_SI = dict.fromkeys(["s", "m", "rad", "si"], 1.0)
"""A whole table is often labelled with one of these, which then only says that it is in SI units."""


def names_by_group(robot: RobotSpec) -> dict[str, list[str]]:
    """The deploy log's columns, with this robot's joints, and two groups more."""
    names = {group: GROUPS[group] for group in GROUPS if group not in ("joint_target", "map", "footholds")}
    names |= {f"joint_{kind}": [_heading(f"{x}_{kind}").name for x in robot.joint_names] for kind in ("pos", "vel")}
    return names | {"contact": ["left_contact", "right_contact"], "episode": ["episode"]}


def _group_of(robot: RobotSpec) -> dict[str, str]:
    return {name: group for group, names in names_by_group(robot).items() for name in names}


def of_csv(path: Path, robot: RobotSpec) -> dict[str, np.ndarray]:
    """The known columns of a CSV log, by name, in SI units."""
    if path.stat().st_size > MAX_TEXT_BYTES:
        raise InputError(f"{path} is over the {MAX_TEXT_BYTES >> 20} MB limit for a log. Save it as NPZ.")
    group_of = _group_of(robot)
    header, values = read_columns(path, wanted=lambda text: _heading(text).name in group_of)
    return _in_si_units(path, list(zip(map(_heading, header), values.T, strict=True)), group_of)


def of_npz(path: Path, arrays: Mapping[str, np.ndarray], robot: RobotSpec) -> dict[str, np.ndarray]:
    """The known columns of an NPZ log, by name, in SI units. Each array is one column, or a whole group of them."""
    columns, groups, group_of = [], names_by_group(robot), _group_of(robot)
    for key in arrays:
        heading = _heading(key)
        names = [heading.name] if heading.name in group_of else groups.get(units.parse_heading(key).name)
        if not names:
            continue
        values = np.asarray(arrays[key], dtype=float)
        widths = {len(names), robot.leg_joints} if len(names) == robot.joints else {len(names)}
        if values.ndim not in (1, 2) or values.size // max(len(values), 1) not in widths:
            raise InputError(f"{path}: {key} must be rows of {len(names)} numbers; its shape is {values.shape}.")
        for name, column in zip(names, values.reshape(len(values), -1).T, strict=False):
            columns.append((heading._replace(name=name), column))
    if len({len(column) for _, column in columns}) > 1:
        raise InputError(f"{path}: its arrays do not all have the same number of rows.")
    return _in_si_units(path, columns, group_of)


def _heading(text: str) -> units.Heading:
    """`Left Knee Joint Pos [rad]` and `left_knee_pos` are the same column."""
    heading = units.parse_heading(text)
    return heading._replace(name="_".join(word for word in heading.name.split("_") if word != "joint"))


def _in_si_units(
    path: Path, columns: list[tuple[units.Heading, np.ndarray]], group_of: Mapping[str, str]
) -> dict[str, np.ndarray]:
    plain = {heading.name for heading, _ in columns if not heading.suffixed}
    converted = {}
    for (name, stated, suffixed), values in columns:
        if suffixed and name in plain:
            continue  # `time_ns` beside `time`
        if name in converted:
            raise InputError(f"{path} has two columns named {name}.")
        known = UNITS.get(name) or UNITS.get(group_of[name])
        factors = {(AS_SI | known).get(units.symbol(unit), 0) for unit in stated} if known and stated else {1.0}
        if 0 in factors or len(factors) > 1:
            raise InputError(f"{path}: cannot convert {name} from the unit {' and '.join(stated)!r}. Use SI units.")
        converted[name] = values * factors.pop()
    return converted


def grouped(path: Path, columns: Mapping[str, np.ndarray], robot: RobotSpec) -> dict[str, np.ndarray]:
    """Each group that the log has, as rows. The joints are all of them, or else the legs'."""
    known, groups = names_by_group(robot), {}
    joints = robot.joints if set(known["joint_pos"]) <= columns.keys() else robot.leg_joints
    for group, names in known.items():
        missing = [name for name in names[:joints] if name not in columns or np.isnan(columns[name]).all()]
        if not missing:
            groups[group] = np.column_stack([columns[name] for name in names[:joints]])
        elif group in ("time", "base_pos", "base_quat", "command", "joint_pos") or missing != names[:joints]:
            raise InputError(f"{path} has no values for {', '.join(missing[:6])}. docs/logs.md lists a log's columns.")
    return groups
