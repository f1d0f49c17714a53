"""What makes two runs variants of a method rather than seeds of it, and the labels that tell variants apart."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import pandas as pd

from watchstep.config import Config

NOT_COMPARED = ("perception", "seed", "threads", "device", "checkpoint_every_s")
"""The method and the seed have columns of their own. The others do not change what is learnt."""
SOURCE = "tables_from"
"""In place of the settings, for a run known only from tables that recorded none: their folder."""
SCORED_ON = "scored_on"
"""The simulator of a run's scores, where it is not the one that it was trained on."""
SCORED_BY = "protocol"
"""The benchmarks' protocol that a run's scores follow, if it has any."""


def settings_row(config: Config) -> dict[str, Any]:
    """The settings that are compared, as the cells of a table."""
    return {key: cell(value) for key, value in config.flat().items() if key not in NOT_COMPARED}


def cell(value: Any) -> Any:
    """A setting's value as a number or as text, which is the same again when read from a CSV file."""
    if isinstance(value, tuple | list):
        return f"[{', '.join(str(cell(item)) for item in value)}]"
    if str(value).lower() in ("true", "false"):
        return str(value).lower()
    with contextlib.suppress(TypeError, ValueError):
        number = float(f"{float(value):.10g}")
        return int(number) if number.is_integer() else number
    return "none" if value in ("", None) else str(value)


def varying(settings: pd.DataFrame) -> pd.DataFrame:
    """Of a table with a row of settings for each run, the columns in which the runs differ."""
    table = settings.reindex(columns=list(dict.fromkeys([*settings, SOURCE, SCORED_BY]))).astype(object)
    recorded = table[SOURCE].isna() & table.steps.notna()
    for key in table.filter(regex=r"^rewards\."):  # a user's term weighs nothing in the runs that lack it
        table.loc[recorded & table[key].isna(), key] = 0
    table.loc[recorded & table[SCORED_BY].isna(), SCORED_BY] = table[SCORED_BY].dropna().max()  # not scored yet
    differs = (table.nunique() > 1) | (table[recorded].nunique(dropna=False) > 1)
    differs[SOURCE] = table[SOURCE].nunique(dropna=False) > 1
    return table.loc[:, differs].infer_objects()


def setting_columns(table: pd.DataFrame) -> list[str]:
    """The columns of a study's table that hold settings."""
    return [name for name in table if name.partition(".")[0] in _sections()]


@functools.cache
def _sections() -> set[str]:
    return {key.partition(".")[0] for key in settings_row(Config())} | {SOURCE, SCORED_ON, SCORED_BY}


def labels(table: pd.DataFrame) -> pd.Series:
    """Each row's method, with the settings that vary in its study, as in `fpm (ppo.robots=64)`."""
    keys = setting_columns(table)

    def label(row: dict[str, Any]) -> str:
        shown = [f"{key}={cell(row[key])}" for key in keys if pd.notna(row[key])]
        return f"{row['method']} ({', '.join(shown)})" if shown else row["method"]

    return pd.Series(map(label, table[["method", *keys]].to_dict("records")), table.index, object, "method")


def variants(table: pd.DataFrame) -> Iterator[tuple[str, dict[str, Any], pd.DataFrame]]:
    """For each method and its settings: the label, the cells that name them, and the rows."""
    for label, rows in table.groupby(labels(table), sort=False):
        yield label, rows[["method", *setting_columns(table)]].iloc[0].to_dict(), rows
