"""Scores over seeds, with the paper's beside them."""

from __future__ import annotations

import textwrap
from collections.abc import Sequence
from typing import TYPE_CHECKING

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from watchstep.evaluation.variants import labels, variants
from watchstep.viz.style import method_palette

if TYPE_CHECKING:
    from watchstep.evaluation.study import Study


def score_table(table: pd.DataFrame) -> pd.DataFrame:
    """Lay `Study.table` out for reading: a row of ours for each method and its settings, and under it the paper's."""
    rows = {}
    for method, _, scores in variants(table):
        names = scores.score.str.split(".", n=1).str[-1].str.removeprefix("all_falls.")
        seeds, crashed = scores.seeds.max(), scores.crashed.max()
        source = f"ours, {seeds} seed{'' if seeds == 1 else 's'}" if seeds else "ours: not scored on this suite"
        source += f"; {crashed} crashed" if crashed else ""
        cells = [_text(mean) + _text(half, " ± ") for mean, half in zip(scores["mean"], scores.interval, strict=True)]
        rows[method, source] = dict(zip(names, cells, strict=True))
        if scores.paper.notna().any():
            rows[method, "the paper"] = dict(zip(names, map(_text, scores.paper), strict=True))
    return pd.DataFrame.from_dict(rows, orient="index").rename_axis(columns="%")


def _text(value: float, prefix: str = "") -> str:
    return "" if np.isnan(value) else f"{prefix}{value:.1f}"


def score_plot(study: Study, columns: Sequence[str]) -> Figure:
    """For each score: every seed, the mean with its 95% interval, and the paper's figure."""
    palette, table = method_palette(labels(study.scores)), study.table(columns)
    sound = study.scores[study.scores.status != "crashed"]
    sound = sound.reindex(columns=columns).assign(method=labels(sound))
    names = [textwrap.fill(label, 45) for label in palette]
    height = 1.4 + 0.2 * len(names) * (1 + max(len(name.splitlines()) for name in names))
    figure, axes = plt.subplots(1, len(columns), figsize=(11, height), sharey=True, squeeze=False)
    for ax, column in zip(axes.flat, columns, strict=True):
        rows = table.set_index(labels(table))
        rows = rows[rows.score == column]
        for y, (method, colour) in enumerate(palette.items()):
            row, seeds = rows.loc[method], sound[column][sound.method == method]
            ax.errorbar(row["mean"], y, xerr=row.interval, fmt="o", color=colour, label="ours: mean and 95% interval")
            ax.plot(seeds, [y] * len(seeds), "k|", ms=10, label="ours: one seed")
            ax.plot(row.paper, y, "D", mfc="white", mec="k", label="the paper")
        ax.set(xlabel=f"{column} (%)", xlim=(0, 100), yticks=range(len(palette)), yticklabels=names)
        ax.set_ylim(len(palette) - 0.5, -0.5)
    handles, entries = ax.get_legend_handles_labels()
    unique = dict(zip(entries, handles, strict=True))
    figure.legend(unique.values(), unique.keys(), loc="outside upper center", ncols=3)
    return figure


def regression_line(step: pd.Series, error_cm: pd.Series, ax: Axes) -> None:
    """The least-squares line of the paper's Fig. 5, with its slope in the legend. One step gives no line."""
    if step.nunique() > 1:
        slope, intercept = np.polyfit(step.astype(float), error_cm.astype(float), 1)
        ends = np.array([step.min(), step.max()])
        ax.plot(ends, intercept + slope * ends, "k--", lw=1, label=f"ours: {slope:.1f} cm a step")
    if ax.get_legend_handles_labels()[1]:
        ax.legend(loc="lower right", fontsize=8)
