"""A run folder's rows for the tables of a study. A side file that cannot be read costs only its own rows."""

from __future__ import annotations

import logging
import math
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from watchstep.config import Config
from watchstep.errors import InputError
from watchstep.evaluation import suites
from watchstep.evaluation.episodes import PROTOCOL, SavedEpisodes, saved_episodes
from watchstep.evaluation.variants import SCORED_BY, SCORED_ON, SOURCE, settings_row
from watchstep.files import is_users
from watchstep.learning import runs
from watchstep.settings import flatten

ERROR_FILE = "error.txt"
RUN_NAME = re.compile(r"(?P<method>.+?)(?P<varied>,.+)?_seed(?P<seed>\d+)")
"""Of a sweep's run folder."""
CURVE_POINTS = 100
PROGRESS_EPISODES = 20
CURVES = ["env_steps", "wall_s", "terrain_level", "mean_reward", "episode_s"]

logger = logging.getLogger(__name__)


def runs_in(path: Path) -> list[Path]:
    """Of a folder and those just inside it, the ones that hold a run, or the note of a sweep's run that crashed."""
    return [
        folder
        for folder in (path, *sorted(path.glob("*/")))
        if runs.checkpoints(folder) or (RUN_NAME.fullmatch(folder.name) and (folder / ERROR_FILE).is_file())
    ]


def summary_of(saved: SavedEpisodes, config: Config, episodes: float = math.inf) -> dict[str, Any] | None:
    """The scores of a saved evaluation's first `episodes`, or None if its file is no longer sound."""
    try:
        rows = saved.read()
        return suites.summarise(saved.suite, rows[rows.episode < episodes], config)
    except InputError as error:
        logger.warning("%s Its scores are left out.", error)
    except (AttributeError, KeyError, TypeError, ValueError):
        logger.warning("%s has lost a column, or has text for a number. Its scores are left out.", saved.path)
    return None


class Record:
    """What a run folder holds. `config` stands in for the run's settings where it has no sound checkpoint."""

    def __init__(self, folder: Path, config: Config | None = None) -> None:
        self.folder, self.name = folder, folder.resolve().name
        self.run: runs.RunInfo | None = None
        self.error, self.metrics = "", pd.DataFrame(columns=CURVES)
        self.settings: dict[str, Any] = {}
        heights = None
        if runs.checkpoints(folder):
            try:
                self.run, content = runs.inspect(folder)
                heights = content.get("height_map")
            except InputError as error:
                self.error = str(error)
        self.config = self.run.config if self.run else config
        self.finished = self.run is not None and self.run.env_steps >= (config or self.run.config).steps
        self.error = self._noted_error() or self.error
        by_protocol = {number: saved_episodes(self.run, number) for number in (1, PROTOCOL) if self.run}
        protocol = max(filter(by_protocol.__getitem__, by_protocol), default=0)
        self.evaluations = by_protocol.get(protocol, [])
        if self.config:
            self.settings = settings_row(self.config) | {"steps": self._steps(config or self.config)}
            if protocol:
                self.settings[SCORED_BY] = protocol
            sims = {saved.sim for saved in self.evaluations}
            if sims and self.config.sim not in sims:
                self.settings[SCORED_ON] = sims.pop()
            sim = self.settings.get(SCORED_ON, self.config.sim)
            self.evaluations = [saved for saved in self.evaluations if saved.sim == sim]
        if heights is not None:
            self.settings["terrain.heights"] = f"crc {runs.checksum([heights])}"
        try:
            self.metrics = self.run.metrics.reindex(columns=CURVES) if self.run else self.metrics
        except InputError as error:
            logger.warning("%s Its curves are left out.", error)

    def _noted_error(self) -> str:
        """The last line of `error.txt`. A user's note under that name does not make a finished run a crashed one."""
        note = self.folder / ERROR_FILE
        if not note.is_file() or (self.finished and is_users(note)):
            return ""
        lines = note.read_text(encoding="utf-8", errors="replace").replace("\0", "").strip().splitlines()
        return lines[-1] if lines else "crashed"

    def _steps(self, asked: Config) -> int:
        """The steps trained. A crashed run is counted with those that it was meant to join."""
        if self.run and (self.finished or not self.error):
            return self.run.env_steps
        return math.ceil(asked.steps / asked.steps_per_iteration) * asked.steps_per_iteration

    def is_continuation_of(self, scores: Mapping[str, Any], settings: Mapping[str, Any]) -> bool:
        """Whether these rows of saved tables describe this run, as it is or as it was earlier."""
        steps = scores.get("env_steps", math.nan)
        if pd.isna(steps) or self.run is None:
            return pd.isna(steps) or bool(runs.checkpoints(self.folder))
        if scores.get("weights") == f"crc {self.run.weights_checksum}":
            return True
        if SOURCE not in settings:
            shared = (settings.keys() & self.settings.keys()) - {"steps", SCORED_ON, SCORED_BY}
            return steps <= self.run.env_steps and all(settings[key] == self.settings[key] for key in shared)
        points = [*zip(self.metrics.env_steps, self.metrics.terrain_level, strict=True)]
        points.append((self.run.env_steps, self.run.terrain_level))
        level = scores.get("terrain_level", math.nan)
        return any(math.isclose(x, steps, rel_tol=1e-5) and math.isclose(y, level, abs_tol=1e-4) for x, y in points)

    def rows(self, episodes: Mapping[str, int]) -> dict[str, list[dict[str, Any]]]:
        """The rows of each table. A suite's scores are of so many `episodes`, if it has those, or else of the most."""
        status = "crashed" if self.error else "done" if self.finished else "unfinished"
        scores: dict[str, Any] = {"status": status, "error": self.error or None}
        errors = []
        if self.run:
            scores |= {"env_steps": self.run.env_steps, "terrain_level": self.run.terrain_level}
            for suite in suites.SUITES:
                summary = self._summary(suite, self.run.env_steps, episodes.get(suite)) or {}
                if suite == "footholds":
                    errors = _error_rows(summary)
                else:
                    scores |= {key: _number(value) for key, value in flatten(summary, f"{suite}.")}
            scores["weights"] = f"crc {self.run.weights_checksum}"
        thinned = self.metrics.astype(float).groupby(self.metrics.index * CURVE_POINTS // max(len(self.metrics), 1))
        tables = {
            "scores": [scores],
            "curves": thinned.mean().to_dict("records"),
            "errors": errors,
            "progress": self._progress(),
            "settings": [self.settings],
        }
        return {name: [self._identity() | row for row in rows] for name, rows in tables.items()}

    def _identity(self) -> dict[str, Any]:
        if self.config:
            return {"run": self.name, "method": self.config.perception, "seed": self.config.seed}
        named = RUN_NAME.fullmatch(self.name)
        return {
            "run": self.name,
            "method": named["method"] if named else "?",
            "seed": int(named["seed"]) if named else -1,
        }

    def _summary(self, suite: str, steps: int, wanted: int | None, first: float = math.inf) -> dict[str, Any] | None:
        assert self.config is not None
        found = [saved for saved in self.evaluations if (saved.suite, saved.env_steps) == (suite, steps)]
        found.sort(key=lambda saved: (saved.episodes == wanted, saved.episodes, bool(saved.weights_checksum)))
        summaries: Iterable = (summary_of(saved, self.config, first) for saved in reversed(found))
        return next(filter(None, summaries), None)

    def _progress(self) -> list[dict[str, Any]]:
        """Each point of training with a locomotion benchmark, scored on the first episodes, which all of them share."""
        wall_s, points = dict(zip(self.metrics.env_steps, self.metrics.wall_s, strict=True)), []
        for steps in sorted({saved.env_steps for saved in self.evaluations}):
            if summary := self._summary("locomotion", steps, None, PROGRESS_EPISODES):
                scores = {group: _number(summary.get(group)) for group in ("train", "ood")}
                points.append({"env_steps": steps, "wall_s": wall_s.get(steps, math.nan), **scores})
        return points


def _number(score: float | None) -> float:
    return math.nan if score is None else score


def _error_rows(summary: Mapping[str, Any]) -> list[dict[str, Any]]:
    horizon = len(summary.get("error_cm", ()))
    return [
        {"horizon": horizon, "group": group, "step": k + 1}
        | {key: _number(summary[group][key][k]) for key in ("error_cm", "in_patch")}
        for group in ("train", "ood")
        if summary.get(group)
        for k in range(horizon)
    ]
