"""From motions to one row per episode, and from rows to the paper's percentages."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd

from watchstep.config import STEP_DT
from watchstep.terrain.benchmarks import CORRIDOR_LENGTH

MIN_SPEED = 0.1
GRACE_S = 3.0
NAMED_TERRAINS = ("stones", "gaps", "pallets")


class Scores(dict[str, Any]):
    """A suite's summary, as `watchstep evaluate --json` prints it. `episodes` holds the rows behind it."""

    episodes: pd.DataFrame
    trace: pd.DataFrame  # of the gait suite only: each physics step of its first walk

    @classmethod
    def of(cls, summary: dict[str, Any], episodes: pd.DataFrame) -> Scores:
        scores = cls(summary)
        scores.episodes = episodes
        return scores


def score_locomotion(xy_b: np.ndarray, command: np.ndarray, fell_at: np.ndarray, seconds: float) -> pd.DataFrame:
    """Score episodes meant to last `seconds`, from the integral `xy_b` [T, N, 2] of their velocity in the base frame.

    success = distance along the command / (commanded speed x seconds), within 0 to 1. Nothing after a fall counts.
    """
    speed = np.hypot(command[:, 0], command[:, 1])
    distance = ((_until_fall(xy_b, fell_at)[-1] - xy_b[0]) * command[:, :2]).sum(axis=1) / np.maximum(speed, 1e-9)
    success = np.clip(distance / np.maximum(speed * seconds, 1e-9), 0, 1)
    rows = {"vx": command[:, 0], "vy": command[:, 1], "speed": speed, "distance": distance, "success": success}
    return pd.DataFrame(rows | {"fell": ~np.isnan(fell_at), "fell_at": fell_at})


def score_corridor(xy: np.ndarray, command: np.ndarray, fell_at: np.ndarray) -> pd.DataFrame:
    """success = the share of the 4 m from the start that the base crossed before any fall."""
    distance = _until_fall(xy, fell_at)[..., 0].max(axis=0)
    reached = distance >= CORRIDOR_LENGTH
    rows = {"speed": command[:, 0], "distance": distance, "success": np.clip(distance / CORRIDOR_LENGTH, 0, 1)}
    return pd.DataFrame(rows | {"reached": reached, "fell": ~np.isnan(fell_at) & ~reached, "fell_at": fell_at})


def _until_fall(xy: np.ndarray, fell_at: np.ndarray) -> np.ndarray:
    last = np.rint(np.nan_to_num(fell_at / STEP_DT, nan=len(xy))).astype(int)
    return xy[np.minimum(np.arange(len(xy))[:, None], last), np.arange(xy.shape[1])]


def summarise_locomotion(episodes: pd.DataFrame) -> dict[str, Any]:
    """The authors' protocol drops slow commands and every fall in the first 3 s; `all_falls` drops only the former.

    A terrain on which every robot fell that early scores 0, with 100% falls: it does not vanish from the mean.
    """
    moving = episodes[episodes.speed >= MIN_SPEED]
    early = moving.fell_at < GRACE_S
    hopeless = early.groupby(moving.terrain).transform("all")
    by_protocol = moving.assign(success=moving.success.where(~early, 0.0))[~early | hopeless]

    def table(rows: pd.DataFrame) -> dict[str, float | None]:
        groups = {group: rows[rows.group == group] for group in episodes.group.unique()}
        named = {name: rows[rows.terrain == name] for name in NAMED_TERRAINS if name in set(episodes.terrain)}
        scores = {name: _percent(part, "success") for name, part in (groups | named).items()}
        return scores | {f"falls_{group}": _percent(part, "fell") for group, part in groups.items()}

    return {**table(by_protocol), "all_falls": table(moving)}


def summarise_corridor(episodes: pd.DataFrame) -> dict[str, Any]:
    groups = {"all": episodes} | {group: episodes[episodes.group == group] for group in episodes.group.unique()}
    scores, reached, fell = (
        {g: _percent(rows, c) for g, rows in groups.items()} for c in ("success", "reached", "fell")
    )
    return {**scores, "reached": reached, "fell": fell}


def summarise_footholds(episodes: pd.DataFrame) -> dict[str, Any]:
    """Means over all labelled frames, as lists by prediction step: overall, then for each group of terrains."""

    def by_step(rows: pd.DataFrame) -> dict[str, list[float | None]]:
        steps = [rows[(rows.step == step) & (rows.frames > 0)] for step in sorted(episodes.step.unique())]
        return {
            column: [round(float(np.average(s[column], weights=s.frames)), 2) if len(s) else None for s in steps]
            for column in ("error_cm", "in_patch")
        }

    return {
        **by_step(episodes),
        **{group: by_step(episodes[episodes.group == group]) for group in episodes.group.unique()},
    }


def without_group(summary: dict[str, Any], group: str) -> dict[str, Any]:
    """A summary with None for every score of one group of terrains."""
    nested = {key: without_group(value, group) for key, value in summary.items() if isinstance(value, dict)}
    return summary | nested | {key: None for key in (group, f"falls_{group}") if key in summary}


def _percent(rows: pd.DataFrame, column: str) -> float | None:
    """The mean over terrains of each one's mean, so that dropping episodes does not tilt it to the easy ones."""
    return round(100 * float(rows.groupby("terrain")[column].mean().mean()), 2) if len(rows) else None
