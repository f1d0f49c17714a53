"""Users' own walking logs, and the deploy log, as foothold data sets. docs/formats.md has the columns."""

from __future__ import annotations

import re
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import torch
from scipy.signal import savgol_filter
from scipy.spatial.transform import Rotation

from watchstep.config import STEP_DT
from watchstep.deploy.controller import Mode
from watchstep.deploy.journal import GROUPS
from watchstep.errors import InputError
from watchstep.frames import heading, rotate
from watchstep.robot import g1
from watchstep.robot.kinematics import Legs
from watchstep.spreadsheets import read_numbers

COLUMNS = {group: GROUPS[group] for group in GROUPS if group not in ("joint_target", "map", "footholds")} | {
    "contact": ["left_contact", "right_contact"],
    "episode": ["episode"],
}
KNOWN = {name for names in COLUMNS.values() for name in names}
MAX_TEXT_BYTES = 256 << 20
LONGEST_GAP, SHORTEST_EPISODE, LONGEST_EPISODE = 0.1, 1.0, 10.0
STILL = 0.3
"""Without contact columns, a foot swings when it is the faster one, and the feet's velocities differ by this much."""


def column_name(heading: str) -> str:
    """`Left Knee Joint Pos [rad]` and `left_knee_pos` are the same column."""
    words = re.findall(r"[a-z0-9]+", re.sub(r"[(\[].*", "", heading.lower()))
    return "_".join(word for word in words if word != "joint")


def read_csv_columns(path: Path) -> dict[str, np.ndarray]:
    if path.stat().st_size > MAX_TEXT_BYTES:
        raise InputError(f"{path} is over the {MAX_TEXT_BYTES >> 20} MB limit for a log. Save it as NPZ.")
    header, values = read_numbers(path, wanted=lambda heading: column_name(heading) in KNOWN)
    names = [column_name(heading) for heading in header]
    for name in KNOWN.intersection(names):
        if names.count(name) > 1:
            raise InputError(f"{path} has two columns named {name}.")
    return dict(zip(names, values.T, strict=False))


def npz_columns(path: Path, arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Each array is one column, or a whole group of them."""
    columns: dict[str, np.ndarray] = {}
    for key in arrays:
        if names := COLUMNS.get(key.lower()) or [column_name(key)] * (column_name(key) in KNOWN):
            values = np.asarray(arrays[key], dtype=float)
            widths = {len(names), g1.LEG_JOINTS} if len(names) == g1.JOINTS else {len(names)}
            if values.ndim not in (1, 2) or values.size // max(len(values), 1) not in widths:
                raise InputError(f"{path}: {key} must be rows of {len(names)} numbers; its shape is {values.shape}.")
            columns |= dict(zip(names, values.reshape(len(values), -1).T, strict=False))
    if len({len(values) for values in columns.values()}) > 1:
        raise InputError(f"{path}: its arrays do not all have the same number of rows.")
    return columns


def frames_of_log(path: Path, columns: Mapping[str, np.ndarray], max_frames: int) -> dict[str, torch.Tensor]:
    """The fields of a `FootholdData` of one robot, resampled to 20 ms and cut into episodes."""
    log = _groups(path, columns)
    rows = np.isfinite(np.hstack(list(log.values()))).all(axis=1)  # a row with an empty cell is a gap
    if "mode" in log:
        rows &= log["mode"][:, 0] == Mode.WALK
    log = {group: values[rows] for group, values in log.items()}
    if rows.sum() < 2:
        raise InputError(f"{path} has no complete rows of walking.")
    time = log["time"][:, 0]
    step = np.diff(time)
    if not 0 < np.median(step) <= LONGEST_GAP / 2 + 1e-6:
        raise InputError(f"{path}: time must rise, in seconds, by at most 0.05 a row; it moves by {np.median(step):g}.")
    if abs(np.linalg.norm(log["base_quat"], axis=1) - 1).max() > 0.1 or abs(log["joint_pos"]).max() > 2 * np.pi:
        raise InputError(f"{path}: base_qw to base_qz must be a unit quaternion, and joint positions be in radians.")
    breaks = (step < 0) | (step > LONGEST_GAP) | (np.diff(log.get("episode", 0 * log["time"])[:, 0]) != 0)
    spans = [
        span
        for span in np.split(np.arange(len(time)), np.flatnonzero(breaks) + 1)
        if np.ptp(time[span]) >= SHORTEST_EPISODE
    ]
    seconds = sum(np.ptp(time[span]) for span in spans)
    if not 0 < seconds / STEP_DT <= max_frames:
        raise InputError(
            f"{path} holds {seconds:,.0f} s of unbroken walking; from 1 to {max_frames * STEP_DT:,.0f} are read."
        )
    # Whole episodes are held out from a fit, so one long walk is cut into several.
    length = round(np.clip(seconds / 5, 2 * SHORTEST_EPISODE, LONGEST_EPISODE) / STEP_DT)
    parts = [_frames({group: values[span] for group, values in log.items()}, length) for span in spans]
    joined = {name: torch.from_numpy(np.concatenate([part[name] for part in parts]))[:, None] for name in parts[0]}
    return {name: values if values.dtype == torch.bool else values.float() for name, values in joined.items()}


def _groups(path: Path, columns: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Each group that the log has, as rows. The joints are all 29, or else the legs' 12."""
    joints = g1.JOINTS if set(COLUMNS["joint_pos"]) <= columns.keys() else g1.LEG_JOINTS
    groups = {}
    for group, names in COLUMNS.items():
        missing = [name for name in names[:joints] if name not in columns or np.isnan(columns[name]).all()]
        if not missing:
            groups[group] = np.column_stack([columns[name] for name in names[:joints]])
        elif group in ("time", "base_pos", "base_quat", "command", "joint_pos") or missing != names[:joints]:
            raise InputError(
                f"{path} has no values for {', '.join(missing[:6])}. docs/formats.md lists a log's columns."
            )
    return groups


def _frames(log: dict[str, np.ndarray], episode_length: int) -> dict[str, np.ndarray]:
    time = log["time"][:, 0] - log["time"][0, 0]
    flipped = np.r_[False, (log["base_quat"][1:] * log["base_quat"][:-1]).sum(axis=1) < 0].cumsum() % 2
    log["base_quat"] = log["base_quat"] * (1 - 2 * flipped)[:, None]  # q and -q are one turn, but do not interpolate
    even = np.arange(0, time[-1] + 1e-4, STEP_DT)
    log = {group: np.column_stack([np.interp(even, time, x) for x in values.T]) for group, values in log.items()}
    turn, position, joint_pos = (
        Rotation.from_quat(log["base_quat"], scalar_first=True),
        log["base_pos"],
        log["joint_pos"],
    )
    spin = (turn[:-1].inv() * turn[1:]).as_rotvec() / STEP_DT
    lin_vel = log.get("base_lin_vel", turn.inv().apply(np.gradient(position, STEP_DT, axis=0)))
    ang_vel = log.get("base_ang_vel", (np.vstack([spin[:1], spin]) + np.vstack([spin, spin[-1:]])) / 2)
    joint_vel = log.get("joint_vel", np.gradient(joint_pos, STEP_DT, axis=0))
    feet_b = Legs()(torch.from_numpy(joint_pos).float())[:, :, 0].numpy()
    feet = position[:, None] + np.einsum("tij,tfj->tfi", turn.as_matrix(), feet_b)
    # Noise in the base's pose moves both feet alike, so it is their motion against each other that tells a swing.
    foot_velocity = savgol_filter(feet, 7, 1, deriv=1, delta=STEP_DT, axis=0)
    speed, apart = np.linalg.norm(foot_velocity, axis=-1), np.linalg.norm(np.diff(foot_velocity, axis=1), axis=-1)
    still = (apart < STILL) | (speed < speed[:, ::-1])
    cos, sin = heading(turn.as_quat(scalar_first=True))
    velocity_w = turn.apply(lin_vel)
    relative = joint_pos - g1.MOTORS["paper"].default_pos[: joint_pos.shape[1]]
    inputs = [lin_vel, 0.2 * ang_vel, turn.inv().apply([0, 0, -1]), log["command"], relative, 0.05 * joint_vel]
    return {
        "inputs": np.hstack(inputs),
        "base_pos": position,
        "heading": np.column_stack([cos, sin]),
        "velocity": np.column_stack(rotate(velocity_w[:, 0], velocity_w[:, 1], cos, -sin)),
        "command": log["command"],
        "feet_pos": feet,
        "contact": _contact(log["contact"]) if "contact" in log else still,
        "phase": np.zeros(len(even)),
        "first": np.arange(len(even)) % episode_length == 0,
    }


def _contact(values: np.ndarray) -> np.ndarray:
    """Either 0 and 1, or a force in newtons."""
    return values > (0.5 if values.max() <= 1 else 10)
