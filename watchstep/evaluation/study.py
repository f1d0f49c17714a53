"""Many runs side by side: their curves and scores, with intervals over seeds."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy import stats

from watchstep.config import Config
from watchstep.errors import InputError
from watchstep.evaluation.suites import SUITES
from watchstep.files import bundled
from watchstep.learning import runs
from watchstep.settings import flatten
from watchstep.tables import read_table, write_table

ERROR_FILE = "error.txt"
CURVE_POINTS = 100
PROGRESS_EPISODES = 20
IDENTITY = ["run", "method", "seed"]
CURVES = ["env_steps", "wall_s", "terrain_level", "mean_reward", "episode_s"]
PROGRESS = [*IDENTITY, "env_steps", "wall_s", "train", "ood"]
ERRORS = ["horizon", "group", "step", "error_cm", "in_patch"]


@dataclass(frozen=True)
class Study:
    """Tidy tables, each starting with `run`, `method` and `seed`."""

    scores: pd.DataFrame  # a row per run: its status, and percentages such as `locomotion.train`
    curves: pd.DataFrame  # up to 100 rows per run, from `metrics.csv`
    errors: pd.DataFrame  # a row per run, group of terrains and prediction step
    progress: pd.DataFrame  # a row per run and point of its training at which its locomotion was scored

    @classmethod
    def load(cls, sources: str | Path | Sequence[str | Path] = ()) -> Study:
        """Gather run folders, folders of them, and folders of saved tables. With none, the study in `data/`."""
        paths = [sources] if isinstance(sources, str | Path) else list(sources)
        return cls.joined([cls._load_one(path) for path in paths or [bundled("data") / "study"]])

    @classmethod
    def joined(cls, parts: Sequence[Study]) -> Study:
        return cls(*(pd.concat([getattr(p, f.name) for p in parts], ignore_index=True) for f in fields(cls)))

    @classmethod
    def _load_one(cls, source: str | Path) -> Study:
        path = runs.folder_of(source)
        if found := runs_in(path):
            return cls.of_runs(dict.fromkeys(found))
        if (path / "scores.csv").exists():
            needed = {"scores": [*IDENTITY, "status"], "curves": IDENTITY + CURVES, "errors": IDENTITY + ERRORS}
            scores, curves, errors = (read_table(path / f"{name}.csv", columns) for name, columns in needed.items())
            newer = path / "progress.csv"  # sweeps before release 0.3 have none
            progress = read_table(newer, PROGRESS) if newer.exists() else pd.DataFrame(columns=PROGRESS)
            return cls(scores, curves, errors, progress)
        raise InputError(f"There are no runs in {source}, and no scores.csv.")

    @classmethod
    def of_runs(cls, folders: Mapping[Path, Config | None], episodes: Mapping[str, int] | None = None) -> Study:
        """Read each run's latest curves and its saved evaluations: those of `episodes`, or else the largest."""
        scores, curves, errors, progress = [], [], [], []
        for folder, config in folders.items():
            run, problem = _open(folder)
            config = config or (run.config if run else None)
            named = re.fullmatch(r"(.+)_seed(\d+)", folder.name)
            method, seed = (
                (config.perception, config.seed) if config else (named[1], int(named[2])) if named else ("?", -1)
            )
            identity = {"run": folder.resolve().name, "method": method, "seed": seed}
            status = (
                "crashed" if problem else "done" if run and config and run.env_steps >= config.steps else "unfinished"
            )
            row: dict[str, Any] = identity | {"status": status, "error": problem or None}
            if run:
                row |= {"env_steps": run.env_steps, "terrain_level": run.terrain_level}
                curves.append(_thinned(run.metrics).assign(**identity))
                progress += [identity | point for point in _progress(run)]
                for suite, summary in _summaries(run, episodes).items():
                    if suite == "footholds":
                        errors += [identity | error for error in _error_rows(summary)]
                    else:
                        row |= dict(flatten(summary, f"{suite}."))
            scores.append(row)
        joined = pd.concat(curves, ignore_index=True) if curves else pd.DataFrame()
        return cls(
            pd.DataFrame(scores),
            joined.reindex(columns=IDENTITY + CURVES),
            pd.DataFrame(errors, columns=IDENTITY + ERRORS),
            pd.DataFrame(progress, columns=PROGRESS),
        )

    def save(self, folder: str | Path) -> None:
        for field in fields(self):
            write_table(getattr(self, field.name), Path(folder) / f"{field.name}.csv")

    def table(self, columns: Sequence[str]) -> pd.DataFrame:
        """For each method and score: the mean over seeds, its 95% half-width, and the paper's figure.

        `seeds` counts the runs behind the mean, and `crashed` those that have no place in it.
        """
        paper, rows = paper_results().set_index("method"), []
        for method, group in self.scores.groupby("method", sort=False):
            sound = group[group.status != "crashed"].reindex(columns=["seed", *columns])
            for column in columns:
                values = sound.groupby("seed")[column].mean().dropna().astype(float)  # a repeated seed counts once
                rows.append({
                    "method": method, "score": column, "mean": values.mean(), "interval": half_width(values),
                    "seeds": len(values), "crashed": len(group) - len(sound),
                    "paper": paper.get(column, pd.Series()).get(method, np.nan),
                })  # fmt: skip
        return pd.DataFrame(rows)

    def curves_over(self, axis: str, value: str = "terrain_level") -> pd.DataFrame:
        """Each method's runs at the same points of `axis`, as far as all of them go, to average over seeds."""
        parts = []
        for method, group in self.curves.groupby("method", sort=False):
            each = group.groupby(["run", "seed"])
            at = np.linspace(each[axis].min().max(), each[axis].max().min(), CURVE_POINTS)
            for (_, seed), curve in each:
                curve = curve.sort_values(axis)
                parts.append(
                    pd.DataFrame(
                        {"method": method, "seed": seed, axis: at, value: np.interp(at, curve[axis], curve[value])}
                    )
                )
        return pd.concat(parts, ignore_index=True) if parts else pd.DataFrame(columns=["method", "seed", axis, value])

    def catch_up(self, method: str, rival: str) -> pd.DataFrame:
        """For each seed of `method`: what it took to reach the mean final score of `rival`, and how many times less
        that is than `rival` took. The score is the mean of `train` and `ood`; NaN means that it never got there.
        """
        progress = self.progress.assign(score=(self.progress.train + self.progress.ood) / 2).sort_values("env_steps")
        costs, rows = ["env_steps", "wall_s"], {}
        final = progress[progress.method == rival].groupby("seed")[["score", *costs]].last().mean()
        for seed, points in progress[progress.method == method].groupby("seed"):
            scores, spent = points.score.to_numpy(float), points[costs].to_numpy(float)
            rows[seed] = np.full(2, np.nan)
            if (scores >= final.score).any():
                at = int((scores >= final.score).argmax())
                pair = slice(max(at - 1, 0), at + 1)
                rows[seed] = np.array([np.interp(final.score, scores[pair], cost) for cost in spent[pair].T])
        table = pd.DataFrame.from_dict(rows, orient="index", columns=costs).rename_axis("seed")
        return table.assign(
            times_fewer_steps=final.env_steps / table.env_steps, times_sooner=final.wall_s / table.wall_s
        )


def runs_in(path: Path) -> list[Path]:
    """Of a folder and those just inside it, the ones that hold a run, or the note of one that crashed."""
    folders = [path, *sorted(path.glob("*/"))]
    return [folder for folder in folders if runs.checkpoints(folder) or (folder / ERROR_FILE).exists()]


def half_width(values: pd.Series) -> float:
    """Half of Student's 95% interval of the mean; NaN for a single seed, which says nothing about the spread."""
    return float(stats.t.ppf(0.975, len(values) - 1) * values.sem()) if len(values) > 1 else np.nan


def paper_results() -> pd.DataFrame:
    """The paper's figures, not ours: Isaac Lab with PhysX, five seeds, 7.9 billion steps."""
    return read_table(bundled("data") / "paper_results.csv")


def _open(folder: Path) -> tuple[runs.RunInfo | None, str]:
    """The run, if it opens, and the last line of its error, if it has one."""
    note = folder / ERROR_FILE
    problem = (note.read_text(encoding="utf-8").strip().splitlines() or ["crashed"])[-1] if note.exists() else ""
    try:
        return (runs.inspect(folder)[0] if runs.checkpoints(folder) else None), problem
    except runs.DamagedCheckpoint as error:
        return None, problem or str(error)


def _thinned(metrics: pd.DataFrame) -> pd.DataFrame:
    return (
        metrics.reindex(columns=CURVES)
        .astype(float)
        .groupby(metrics.index * CURVE_POINTS // max(len(metrics), 1))
        .mean()
    )


def _summaries(run: runs.RunInfo, episodes: Mapping[str, int] | None) -> dict[str, dict[str, Any]]:
    found = {}
    for name in SUITES if episodes is None else episodes:
        pattern = f"{name}_{run.env_steps}steps_{'*' if episodes is None else episodes[name]}episodes_seed0.csv"
        if paths := list((run.folder / "evaluation").glob(pattern)):
            found[name] = SUITES[name].summarise(read_table(max(paths, key=lambda path: path.stat().st_size)))
    return found


def _progress(run: runs.RunInfo) -> list[dict[str, Any]]:
    """Each point of training with a locomotion benchmark, scored on the first episodes, which are the same in all."""
    paths = sorted((run.folder / "evaluation").glob("locomotion_*episodes_seed0.csv"), key=lambda p: p.stat().st_size)
    wall_s = run.metrics.set_index("env_steps").wall_s if run.iteration else pd.Series()
    points = []
    for steps, path in sorted({int(re.findall(r"\d+", path.name)[0]): path for path in paths}.items()):
        if steps in wall_s.index:
            summary = SUITES["locomotion"].summarise(read_table(path).query(f"episode < {PROGRESS_EPISODES}"))
            points.append(
                {"env_steps": steps, "wall_s": wall_s[steps], "train": summary["train"], "ood": summary["ood"]}
            )
    return points


def _error_rows(summary: Mapping[str, Any]) -> list[dict[str, Any]]:
    horizon = len(summary["error_cm"])
    return [
        {"horizon": horizon, "group": group, "step": k + 1, **{key: summary[group][key][k] for key in ERRORS[-2:]}}
        for group in ("train", "ood")
        for k in range(horizon)
    ]
