"""Training curves, finished or live."""

from __future__ import annotations

import io
import time
from collections.abc import Mapping
from pathlib import Path

import matplotlib.pyplot as plt
import pandas as pd
import seaborn as sns
from IPython.display import Image, display
from matplotlib.figure import Figure

from watchstep.learning.metrics import read_metrics
from watchstep.viz.style import PREDICTED

PANELS = {"mean_reward": "reward (per s)", "episode_s": "episode length (s)", "terrain_level": "mean terrain level"}


def training_curves(metrics: pd.DataFrame) -> Figure:
    """Reward, episode length and terrain level against steps, with a line at each refit of the foothold model."""
    figure, axes = plt.subplots(1, len(PANELS), figsize=(11, 3), sharex=True)
    millions = metrics.env_steps / 1e6
    refits = millions[metrics.reindex(columns=["refit"]).refit == 1]
    for ax, (column, label) in zip(axes, PANELS.items(), strict=True):
        smooth = metrics[column].rolling(max(len(metrics) // 50, 1), min_periods=1, center=True).mean()
        sns.lineplot(x=millions, y=smooth, ax=ax, estimator=None)
        for count, at in enumerate(refits):
            ax.axvline(at, color=PREDICTED, lw=1, ls=":", label=None if count else "FPM refit")
        ax.set(xlabel="environment steps (millions)", ylabel=label)
    low, high = axes[-1].get_ylim()
    axes[-1].set_ylim(min(low, high - 0.1), max(high, low + 1))  # or a level that has not moved yet shows as noise
    if len(refits):
        axes[0].legend(loc="lower right", frameon=True)
    return figure


class LiveCurves:
    """Pass as `on_iteration` to `train`: redraws `training_curves` in place, at most every `every_s` seconds.

    Given the run's `folder`, the curves of a resumed run begin at its start.
    """

    def __init__(self, every_s: float = 15.0, folder: str | Path | None = None) -> None:
        self.folder, self.rows = folder, list[Mapping[str, float]]()
        self.every_s, self.drawn_at = every_s, time.monotonic()
        self.handle = display({"text/plain": "The curves will appear here."}, raw=True, display_id=True)

    def __call__(self, row: Mapping[str, float]) -> None:
        if self.folder and not self.rows and (before := int(row["iteration"]) - 1):
            self.rows = read_metrics(Path(self.folder).expanduser(), before).to_dict("records")
        self.rows.append(row)
        if time.monotonic() - self.drawn_at >= self.every_s:
            self.show(pd.DataFrame(self.rows))

    def show(self, metrics: pd.DataFrame) -> Figure:
        """Draw `metrics` in the live figure's place, and return the figure."""
        figure, picture = training_curves(metrics), io.BytesIO()
        figure.savefig(picture, format="png", dpi=figure.dpi)
        plt.close(figure)
        if self.handle is not None:  # None outside a notebook
            self.handle.update(Image(picture.getvalue()))
        self.drawn_at = time.monotonic()
        return figure
