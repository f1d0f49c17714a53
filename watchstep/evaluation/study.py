"""Many runs side by side: their curves and scores, with intervals over seeds."""

from __future__ import annotations

import itertools
import logging
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import stats

from watchstep.config import Config
from watchstep.errors import InputError
from watchstep.evaluation.records import CURVE_POINTS, CURVES, Record, runs_in
from watchstep.evaluation.suites import SUITES
from watchstep.evaluation.variants import SCORED_BY, SOURCE, cell, setting_columns, variants, varying
from watchstep.files import bundled, is_users
from watchstep.learning import runs
from watchstep.perception.views import METHODS
from watchstep.tables import read_table, write_table

IDENTITY = ["run", "method", "seed"]
COLUMNS = {
    "scores": [*IDENTITY, "status"],
    "curves": [*IDENTITY, *CURVES],
    "errors": [*IDENTITY, "horizon", "group", "step", "error_cm", "in_patch"],
    "progress": [*IDENTITY, "env_steps", "wall_s", "train", "ood"],
    "settings": [*IDENTITY, "steps"],
}
"""The columns that each table has at least."""
NUMBERS = {*itertools.chain(*COLUMNS.values())} - {"run", "method", "status", "group"}

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Study:
    """Tidy tables, each starting with `run`, `method`, `seed` and a column for each setting in which the runs differ.

    Runs count as seeds of one method only if they agree in those columns. `steps` is the steps that a run trained for.
    """

    scores: pd.DataFrame  # a row per run: its status, and percentages such as `locomotion.train`
    curves: pd.DataFrame  # up to 100 rows per run, from `metrics.csv`
    errors: pd.DataFrame  # a row per run, group of terrains and prediction step
    progress: pd.DataFrame  # a row per run and point of its training at which its locomotion was scored
    settings: pd.DataFrame = field(default_factory=lambda: _empty("settings"))  # a row per run, with every setting

    @classmethod
    def load(cls, sources: str | Path | Sequence[str | Path] = ()) -> Study:
        """Gather run folders, folders of them, and folders of saved tables. With none, the study in `data/`."""
        paths = [sources] if isinstance(sources, str | Path) else list(sources)
        return cls.joined([cls.of_folder(runs.folder_of(path)) for path in paths or [bundled("data") / "study"]])

    @classmethod
    def of_folder(
        cls, folder: Path, asked: Mapping[Path, Config] | None = None, episodes: Mapping[str, int] | None = None
    ) -> Study:
        """The runs in a folder, and those that only its saved tables still hold.

        A sweep gives the settings that it `asked` of its runs, and the `episodes` of the evaluations to prefer.
        """
        asked = asked or {}
        paths = [*(path for path in runs_in(folder) if path not in asked), *asked]
        records = [Record(path, asked.get(path)) for path in paths]
        if not records:
            if not (folder / "scores.csv").exists():
                raise InputError(f"There are no runs in {folder}, and no scores.csv.")
            return cls._read(folder)
        parts = []
        if (folder / "scores.csv").exists():
            try:
                parts = [cls._read(folder)._apart_from(records)]
            except InputError as error:
                logger.warning("%s Only the run folders beside it are read.", error)
        rows = [record.rows(episodes or {}) for record in records]
        tables = {name: _table(name, [row for part in rows for row in part[name]]) for name in COLUMNS}
        return cls.joined([cls(**tables), *parts])

    @classmethod
    def _read(cls, folder: Path) -> Study:
        """Saved tables. Only `scores.csv` has to be there."""
        scores = _read_rows(folder / "scores.csv")
        tables = {name: _empty(name) for name in COLUMNS} | {"scores": scores}
        for name in list(COLUMNS)[1:]:
            if (path := folder / f"{name}.csv").exists():
                try:
                    tables[name] = _read_rows(path)
                except InputError as error:
                    logger.warning("%s It is left out.", error)
        known = tables["settings"].drop_duplicates("run")
        if SCORED_BY not in known:  # saved before protocols were numbered
            known = known.join(pd.Series(1, known.index, name=SCORED_BY))
        unrecorded = scores[~scores.run.isin(known.run)].drop_duplicates("run")
        steps = unrecorded.reindex(columns=["env_steps"]).env_steps.where(unrecorded.status != "crashed")
        source = "/".join(folder.resolve().parts[-2:])
        guessed = unrecorded[[*IDENTITY, *setting_columns(unrecorded)]].assign(steps=steps, **{SOURCE: source})
        settings = _stacked("settings", [known, guessed])
        values = settings.drop(columns=IDENTITY).map(cell, na_action="ignore")
        tables["settings"] = pd.concat([settings[IDENTITY], values], axis=1)
        return cls.joined([cls(**tables)._only(set(scores.run))])

    def _apart_from(self, records: Sequence[Record]) -> Study:
        """These saved rows, but for those that the run folders supersede."""
        names, scores = set(self.scores.run), self.scores.drop_duplicates("run").set_index("run")
        for record in records:
            if record.name in names:
                settings = self.settings.set_index("run").drop(columns=IDENTITY[1:]).loc[record.name].dropna().to_dict()
                if record.is_continuation_of(scores.loc[record.name], settings):
                    names.remove(record.name)
                    record.settings = record.settings or settings  # one that crashed at once has none of its own
        return self._only(names)

    def _only(self, names: Collection[str]) -> Study:
        return Study(**{name: table[table.run.isin(names)] for name, table in vars(self).items()})

    @classmethod
    def joined(cls, parts: Sequence[Study]) -> Study:
        """One study of them all. A run whose name is taken gets a number after it."""
        taken: set[str] = set()
        pieces: dict[str, list[pd.DataFrame]] = {name: [] for name in COLUMNS}
        for part in parts:
            renamed = {}
            for run in part.scores.run.unique():
                choices = itertools.chain([run], (f"{run} ({number})" for number in itertools.count(2)))
                renamed[run] = next(choice for choice in choices if choice not in taken)
                taken.add(renamed[run])
            for name, table in vars(part).items():
                pieces[name].append(table.assign(run=table.run.map(renamed)))
        tables = {name: _stacked(name, found) for name, found in pieces.items()}
        tables["errors"] = tables["errors"][tables["errors"].method.map(_anticipates).astype(bool)]
        settings = tables.pop("settings")
        differing = varying(_with_stand_ins(settings).set_index("run").drop(columns=IDENTITY[1:]))
        for name, table in tables.items():
            rest = table.drop(columns=[*IDENTITY, *setting_columns(table)])
            tables[name] = pd.concat([table[IDENTITY].join(differing, on="run"), rest], axis=1).reset_index(drop=True)
        return cls(**tables, settings=settings)

    def save(self, folder: str | Path) -> None:
        """Write each table as a CSV file. A user's file is refused or, if it is of these runs, kept as a copy."""
        folder = Path(folder).expanduser()
        for path in (folder / f"{name}.csv" for name in COLUMNS):
            if is_users(path) and not _runs_named_in(path) <= set(self.scores.run):
                raise InputError(f"{path} exists, and is not a table of these runs. Move it, or choose another folder.")
        self.write(folder)

    def write(self, folder: Path) -> None:
        """Like `save`, but never refused: any file of a user's is kept under another name."""
        for name, table in vars(self).items():
            write_table(table, folder / f"{name}.csv")

    def table(self, columns: Sequence[str]) -> pd.DataFrame:
        """For each method, its settings and each score: the mean over seeds, its 95% half-width and the paper's figure.

        `seeds` counts the runs behind the mean, and `crashed` those that have no place in it.
        """
        paper, rows = paper_results().set_index("method"), []
        for _, variant, group in variants(self.scores):
            sound = group[group.status != "crashed"].reindex(columns=["seed", *columns])
            for column in columns:
                values = pd.to_numeric(sound[column], errors="coerce")
                values = values.groupby(sound.seed).mean().dropna().astype(float)  # a repeated seed counts once
                row = {"score": column, "mean": values.mean(), "interval": half_width(values), "seeds": len(values)}
                row["crashed"] = len(group) - len(sound)
                row["paper"] = paper.get(column, pd.Series()).get(variant["method"], np.nan)
                rows.append(variant | row)
        return pd.DataFrame(rows)

    def curves_over(self, axis: str, value: str = "terrain_level") -> pd.DataFrame:
        """The seeds of each method and its settings at the same points of `axis`, as far as all of them go."""
        parts = []
        for _, variant, group in variants(self.curves):
            each = group.groupby(["run", "seed"])
            at = np.linspace(each[axis].min().max(), each[axis].max().min(), CURVE_POINTS)
            for (_, seed), curve in each:
                curve = curve.sort_values(axis)
                points = {"seed": seed, axis: at, value: np.interp(at, curve[axis], curve[value])}
                parts.append(pd.DataFrame(variant | points))
        return pd.concat(parts, ignore_index=True) if parts else pd.DataFrame(columns=["method", "seed", axis, value])

    def catch_up(self, method: str, rival: str) -> pd.DataFrame:
        """What each seed of `method` took to reach the mean final score of `rival`, and how many times less that is.

        The score is the mean of `train` and `ood`; NaN means that it never got there. Each name is a method or a
        label. Where they stand for several settings, the index also has the labels of each pair.
        """
        progress = self.progress.assign(score=(self.progress.train + self.progress.ood) / 2).sort_values("env_steps")
        ours, theirs = (
            {label: rows for label, variant, rows in variants(progress) if name in (label, variant["method"])}
            or {name: progress[:0]}
            for name in (method, rival)
        )
        pairs = {(a, b): _catch_up(ours[a], theirs[b]) for a, b in itertools.product(ours, theirs)}
        return pd.concat(pairs, names=["method", "rival"]) if len(pairs) > 1 else next(iter(pairs.values()))


def half_width(values: pd.Series) -> float:
    """Half of Student's 95% interval of the mean; NaN for a single seed, which says nothing about the spread."""
    return float(stats.t.ppf(0.975, len(values) - 1) * values.sem()) if len(values) > 1 else np.nan


def paper_results() -> pd.DataFrame:
    """The paper's figures, not ours: Isaac Lab with PhysX, five seeds, 7.9 billion steps."""
    return read_table(bundled("data") / "paper_results.csv")


def _catch_up(progress: pd.DataFrame, rival: pd.DataFrame) -> pd.DataFrame:
    costs, rows = ["env_steps", "wall_s"], {}
    final = rival.groupby("seed")[["score", *costs]].last().astype(float).mean()
    for seed, points in progress.groupby("seed"):
        scores, spent = points.score.to_numpy(float), points[costs].to_numpy(float)
        rows[seed] = np.full(2, np.nan)
        if (scores >= final.score).any():
            at = int((scores >= final.score).argmax())
            pair = slice(max(at - 1, 0), at + 1)
            rows[seed] = np.array([np.interp(final.score, scores[pair], cost) for cost in spent[pair].T])
    table = pd.DataFrame.from_dict(rows, orient="index", columns=costs).rename_axis("seed")
    return table.assign(times_fewer_steps=final.env_steps / table.env_steps, times_sooner=final.wall_s / table.wall_s)


def _read_rows(path: Path) -> pd.DataFrame:
    """A saved table's rows that name a run, which leaves out totals and notes. Its numbers must be numbers."""
    table = read_table(path, COLUMNS[path.stem]).dropna(subset=IDENTITY)
    table = table.assign(**{name: table[name].str.strip() for name in ("run", "method")})
    for name in table:
        if name in NUMBERS or name.partition(".")[0] in SUITES:
            try:
                table[name] = pd.to_numeric(table[name])
            except ValueError as error:
                raise InputError(f"{path} has text in its column {name}: {error}.") from None
    return table.astype({"seed": int})


def _empty(name: str) -> pd.DataFrame:
    return pd.DataFrame(columns=COLUMNS[name])


def _table(name: str, rows: list[dict]) -> pd.DataFrame:
    table = pd.DataFrame(rows)
    return table.reindex(columns=list(dict.fromkeys([*COLUMNS[name], *table]))) if rows else _empty(name)


def _stacked(name: str, tables: Sequence[pd.DataFrame]) -> pd.DataFrame:
    filled = [table for table in tables if len(table)]
    return pd.concat(filled, ignore_index=True) if filled else _empty(name)


def _with_stand_ins(settings: pd.DataFrame) -> pd.DataFrame:
    """A run that crashed and left no settings is counted with the first of its method that has some."""
    known = settings[settings.steps.notna()]
    if known.empty:
        return settings
    unknown = settings.loc[settings.steps.isna(), IDENTITY]
    stand_ins = unknown.merge(known.drop_duplicates("method").drop(columns=["run", "seed"]), on="method", how="left")
    return _stacked("settings", [known, stand_ins])


def _anticipates(method: str) -> bool:
    """Whether a method's foothold errors mean anything. Releases up to 0.3.1 also saved those of `wild`."""
    view = METHODS.get(method)
    return getattr(getattr(view, "func", view), "anticipates", True)


def _runs_named_in(path: Path) -> set[str | None]:
    try:
        return set(read_table(path, IDENTITY).run)
    except InputError:
        return {None}
