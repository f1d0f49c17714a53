"""The figures of the obstacles, margins and gait suites."""

from __future__ import annotations

import matplotlib.pyplot as plt
from matplotlib.figure import Figure

from watchstep.errors import unknown
from watchstep.evaluation import gait
from watchstep.evaluation.scoring import Scores
from watchstep.viz.style import FOOT_COLOURS, PALETTE

GOOD, BAD, NEITHER = PALETTE[0], PALETTE[5], "0.7"


def _obstacles(scores: Scores) -> Figure:
    rows = scores.episodes.assign(stuck=lambda rows: ~rows.crossed & ~rows.fell)
    counts = rows.groupby("terrain", sort=False)[["crossed", "stuck", "fell"]].sum()
    figure, ax = plt.subplots(figsize=(7, 1.3 + 0.28 * len(counts)), layout="constrained")
    counts.rename(columns={"stuck": "out of time"}).plot.barh(
        ax=ax, stacked=True, width=0.75, color=[GOOD, NEITHER, BAD], legend=False
    )
    ax.set(xlabel="tries", ylabel="obstacle, and its size (cm)", xlim=(0, scores["tries"]))
    ax.locator_params(axis="x", integer=True)
    ax.invert_yaxis()
    figure.legend(loc="outside upper center", ncols=3)
    return figure


def _margins(scores: Scores) -> Figure:
    margins = scores.episodes.assign(upright=lambda rows: ~rows.fell).groupby("group", sort=False)
    size = (1.5 + 2 * len(margins), 3.2)
    figure, axes = plt.subplots(1, len(margins), figsize=size, sharey=True, squeeze=False, layout="constrained")
    for ax, (name, rows) in zip(axes.flat, margins, strict=True):
        counts = rows.groupby("value", sort=False)[["upright", "fell"]].sum().rename(index="{:g}".format)
        counts.plot.bar(ax=ax, stacked=True, color=[GOOD, BAD], legend=False, rot=0)
        ax.set(xlabel=name, ylabel="walks", title=f"margin: {'none' if scores[name] is None else scores[name]}")
        ax.locator_params(axis="y", integer=True)
    figure.legend(*ax.get_legend_handles_labels(), loc="outside upper center", ncols=2)
    return figure


def _gait(scores: Scores) -> Figure:
    trace = scores.trace
    figure, (speed, height, force, power) = plt.subplots(4, figsize=(10, 7), sharex=True, layout="constrained")
    for name, command, colour in zip(("vx", "vy"), gait.script(trace.time.to_numpy()).T, PALETTE[3::2], strict=False):
        speed.plot(trace.time, trace[name], color=colour, label=name)
        speed.plot(trace.time, command, "--", color=colour, label=f"{name}, commanded")
    for side, colour in FOOT_COLOURS.items():
        height.plot(trace.time, 100 * trace[f"{side}_height"], color=colour, label=side)
        force.plot(trace.time, trace[f"{side}_force"], color=colour, lw=0.8)
    power.plot(trace.time, trace.power, color="0.3", lw=0.8)
    speed.set(ylabel="velocity (m/s)")
    height.set(ylabel="sole's height (cm)")
    force.set(ylabel="force (body weights)")
    power.set(ylabel="legs' power (W)", xlabel="time (s)")
    figure.legend(loc="outside upper center", ncols=6)
    return figure


FIGURES = {"obstacles": _obstacles, "margins": _margins, "gait": _gait}


def suite_plot(suite: str, scores: Scores) -> Figure:
    """Draw what `watchstep.evaluate` returned for the obstacles, margins or gait suite."""
    if suite not in FIGURES:
        raise unknown("suite with a figure", suite, FIGURES)
    return FIGURES[suite](scores)
