"""Users' own walking logs, and the deploy log, as foothold data sets. docs/logs.md has the columns."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from scipy.signal import savgol_filter
from scipy.spatial.transform import Rotation

from watchstep.config import STEP_DT
from watchstep.deploy.controller import Mode
from watchstep.errors import InputError
from watchstep.frames import heading, rotate
from watchstep.perception import log_columns, plausibility
from watchstep.perception.plausibility import Log
from watchstep.robot import RobotSpec
from watchstep.robot.kinematics import Legs

HELD = ("command", "mode", "episode")
"""Groups that keep their last value through empty cells, since they are often logged more slowly."""
LONGEST_GAP, SHORTEST_EPISODE, LONGEST_EPISODE = 0.1, 1.0, 10.0
STILL = 0.3
"""Without contact columns, a foot swings when it is the faster one, and the feet's velocities differ by this much."""


def frames_of_log(
    path: Path, columns: Mapping[str, np.ndarray], robot: RobotSpec, max_frames: int
) -> dict[str, torch.Tensor]:
    """The fields of a `FootholdData` of one robot, resampled to 20 ms and cut into episodes."""
    log = _walking_rows(path, log_columns.grouped(path, columns, robot))
    plausibility.check_ranges(path, log, robot)
    time = log["time"][:, 0]
    breaks = (np.diff(time) < 0) | (np.diff(time) > LONGEST_GAP)
    if "episode" in log:
        breaks |= np.diff(log["episode"][:, 0]) != 0
    began = time[np.r_[True, breaks]][np.r_[0, breaks.cumsum()]]
    log["time"] = (time - began)[:, None]  # since the walk began. It runs on through a jump
    spans = np.split(np.arange(len(time)), np.flatnonzero(breaks | plausibility.pose_jumps(path, time, log)) + 1)
    spans = [span for span in spans if np.ptp(time[span]) >= SHORTEST_EPISODE]
    seconds = sum(np.ptp(time[span]) for span in spans)
    if not 0 < seconds / STEP_DT <= max_frames:
        raise InputError(
            f"{path} holds {seconds:,.0f} s of unbroken walking; from 1 to {max_frames * STEP_DT:,.0f} are read. "
            "A gap, time going back or a jump of the pose breaks a walk."
        )
    walks = [_resample({group: values[span] for group, values in log.items()}, robot) for span in spans]
    order = plausibility.quaternion_order(path, walks)
    for walk in walks:
        walk["base_quat"] = walk["base_quat"][:, order]
    velocities = [_velocities(walk) for walk in walks]
    for group in velocities[0].keys() & log.keys():
        logged, derived = (np.vstack([part[group] for part in parts]) for parts in (walks, velocities))
        plausibility.check_velocity(path, group, logged, derived)
    # Whole episodes are held out from a fit, so one long walk is cut into several.
    length = round(np.clip(seconds / 5, 2 * SHORTEST_EPISODE, LONGEST_EPISODE) / STEP_DT)
    parts = [_frames(derived | walk, length) for derived, walk in zip(velocities, walks, strict=True)]
    joined = {name: torch.from_numpy(np.concatenate([part[name] for part in parts]))[:, None] for name in parts[0]}
    return {name: values if values.dtype == torch.bool else values.float() for name, values in joined.items()}


def _walking_rows(path: Path, log: Log) -> Log:
    """The complete rows of walking, one for each moment."""
    log = {group: pd.DataFrame(values).ffill().to_numpy() if group in HELD else values for group, values in log.items()}
    filled = {group: np.isfinite(values).all(axis=1) for group, values in log.items()}
    complete = np.all(list(filled.values()), axis=0)
    sparsest = min(filled, key=lambda group: filled[group].sum())
    share = filled[sparsest].mean()
    hint = f" {sparsest} has empty cells in {1 - share:.0%} of the rows." if share < 0.9 else ""
    rows = np.flatnonzero(complete & (log["mode"][:, 0] == Mode.WALK) if "mode" in log else complete)
    if len(rows) < 2:
        raise InputError(f"{path} has no complete rows of walking.{hint}")
    rows = rows[np.diff(log["time"][rows, 0], prepend=-np.inf) != 0]
    step = np.median(np.diff(log["time"][rows, 0])) if len(rows) > 1 else 0
    if not 0 < step <= LONGEST_GAP / 2 + 1e-6:
        raise InputError(
            f"{path}: time must rise, in seconds, by at most 0.05 a row; it moves by {step:g}."
            + (hint or " State any other unit in the header, such as [ms] for milliseconds.")
        )
    return {group: values[rows] for group, values in log.items()}


def _resample(log: Log, robot: RobotSpec) -> Log:
    """An unbroken walk at 20 ms a row, with the soles in the base frame as `feet_b`."""
    time = log["time"][:, 0] - log["time"][0, 0]
    quat = log["base_quat"]
    flipped = np.r_[False, (quat[1:] * quat[:-1]).sum(axis=1) < 0].cumsum() % 2
    log = log | {"base_quat": quat * (1 - 2 * flipped)[:, None]}  # q and -q are one turn, but do not interpolate
    even = np.arange(0, time[-1] + 1e-4, STEP_DT)
    walk = {group: np.column_stack([np.interp(even, time, x) for x in values.T]) for group, values in log.items()}
    joint_pos = np.tile(robot.motors["lab"].default_pos, (len(even), 1))
    joint_pos[:, : walk["joint_pos"].shape[1]] = walk["joint_pos"]
    return walk | {"feet_b": Legs(robot)(torch.from_numpy(joint_pos).float())[:, :, 0].numpy()}


def _velocities(walk: Log) -> Log:
    """The velocities that a walk's positions give."""
    turn = Rotation.from_quat(walk["base_quat"], scalar_first=True)
    spin = (turn[:-1].inv() * turn[1:]).as_rotvec() / STEP_DT
    return {
        "base_lin_vel": turn.inv().apply(np.gradient(walk["base_pos"], STEP_DT, axis=0)),
        "base_ang_vel": (np.vstack([spin[:1], spin]) + np.vstack([spin, spin[-1:]])) / 2,
        "joint_vel": np.gradient(walk["joint_pos"], STEP_DT, axis=0),
    }


def _frames(log: Log, episode_length: int) -> dict[str, np.ndarray]:
    turn = Rotation.from_quat(log["base_quat"], scalar_first=True)
    position, lin_vel = log["base_pos"], log["base_lin_vel"]
    feet = plausibility.feet_in_world(log, log["base_quat"])
    # Noise in the base's pose moves both feet alike, so it is their motion against each other that tells a swing.
    foot_velocity = savgol_filter(feet, 7, 1, deriv=1, delta=STEP_DT, axis=0)
    speed, apart = np.linalg.norm(foot_velocity, axis=-1), np.linalg.norm(np.diff(foot_velocity, axis=1), axis=-1)
    still = (apart < STILL) | (speed < speed[:, ::-1])
    cos, sin = heading(turn.as_quat(scalar_first=True))
    velocity_w = turn.apply(lin_vel)
    sensors = {
        "base_lin_vel_b": lin_vel,
        "base_ang_vel_b": log["base_ang_vel"],
        "gravity_b": turn.inv().apply([0, 0, -1]),
        "command": log["command"],
        "joint_pos": log["joint_pos"],
        "joint_vel": log["joint_vel"],
    }
    frame = round(log["time"][0, 0] / STEP_DT) + np.arange(len(feet))
    return {
        **{f"sensors.{name}": values for name, values in sensors.items()},
        "base_pos": position,
        "heading": np.column_stack([cos, sin]),
        "velocity": np.column_stack(rotate(velocity_w[:, 0], velocity_w[:, 1], cos, -sin)),
        "command": log["command"],
        "feet_pos": feet,
        "contact": _contact(log["contact"]) if "contact" in log else still,
        "phase": np.zeros(len(feet)),
        "first": (frame % episode_length == 0) | (frame == frame[0]),
    }


def _contact(values: np.ndarray) -> np.ndarray:
    """Either 0 and 1, or a force in newtons."""
    return values > (0.5 if values.max() <= 1 else 10)
