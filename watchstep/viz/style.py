"""Colours, and saving figures."""

from __future__ import annotations

import io
from collections.abc import Iterable
from pathlib import Path

import seaborn as sns
from matplotlib.figure import Figure

from watchstep.files import write_output
from watchstep.perception.views import METHODS

PALETTE = ["#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#F0E442", "#000000"]
FOOT_COLOURS = {"left": "#009E73", "right": "#0072B2"}
STEP_COLOURS = dict(enumerate(PALETTE, start=1))
PREDICTED = "#D41FA5"
REAL = "#E69F00"
LIGHT, DARK, OUTLINE = "#c9ced6", "#3c4048", "#22252a"
"""Of the robot."""
_METHOD_COLOURS = {
    "fpm": PREDICTED,
    "fpm1": "#332288",
    "fpm3": "#56B4E9",
    "fpm-cnn": "#882255",
    "fpm1-cnn": "#CC79A7",
    "hm": "#E69F00",
    "hm-cnn": "#D55E00",
    "wild": "#009E73",
    "naive": "#0072B2",
    "ame2": "#999933",
    "glad": "#44AA99",
    "blind": "#555555",
}


def use_style() -> None:
    """Set seaborn's theme for the figures that follow. Text is never read as mathematics: names stay names."""
    settings = {
        "figure.dpi": 90,
        "savefig.dpi": 130,
        "figure.constrained_layout.use": True,
        "text.parse_math": False,
        "grid.color": "0.9",
        "legend.frameon": False,
        "axes.spines.top": False,
        "axes.spines.right": False,
    }
    sns.set_theme(context="notebook", style="whitegrid", palette=PALETTE, font_scale=0.9, rc=settings)


def method_palette(methods: Iterable[str]) -> dict[str, str]:
    """A colour for each method, the same in every figure, in the registry's order."""
    present = list(dict.fromkeys(methods))
    ordered = [name for name in METHODS if name in present] + [name for name in present if name not in METHODS]
    return {name: _METHOD_COLOURS.get(name, PALETTE[-1 - index % len(PALETTE)]) for index, name in enumerate(ordered)}


def figure_folder(folder: str | Path | None = None) -> Path:
    """Make `folder`. The default is `outputs/figures`."""
    path = Path("outputs/figures" if folder is None else folder)
    path.mkdir(parents=True, exist_ok=True)
    return path


def save(figure: Figure, name: str, folder: str | Path | None = None) -> None:
    """Write `<name>.png` and `<name>.pdf` into `figure_folder(folder)`."""
    for kind, metadata in (("png", None), ("pdf", {"CreationDate": None})):
        figure.savefig(content := io.BytesIO(), format=kind, bbox_inches="tight", metadata=metadata)
        write_output(figure_folder(folder) / f"{name}.{kind}", content.getvalue())
