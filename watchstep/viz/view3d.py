"""An animated 3D view that any browser can draw: it needs no WebGL, no server and no internet."""

from __future__ import annotations

import base64
import html
import json
from pathlib import Path

import numpy as np

from watchstep.files import write_output
from watchstep.perception.sampler import PatchSampler
from watchstep.sim.mujoco.playback import Walk
from watchstep.terrain.tile import Tile
from watchstep.viz.replay import Replay
from watchstep.viz.style import DARK, FOOT_COLOURS, LIGHT, OUTLINE, PREDICTED

CELL, REACH = 0.05, 1.8
MAX_POINTS = 100_000


def _packed(metres: np.ndarray) -> str:
    """As 16-bit numbers of 2 mm."""
    return base64.b64encode(np.rint(np.nan_to_num(metres) * 500).clip(-32767, 32767).astype("<i2").tobytes()).decode()


class View3D:
    """The G1 on its terrain, with its predicted footholds and patches. Show it in a notebook, or `save` it.

    A walk is shown at 25 frames a second, or at fewer if that would make the page larger than about 1 MB.
    """

    def __init__(self, walk: Walk, tile: Tile, sampler: PatchSampler | None = None, title: str = "") -> None:
        points = len(walk.time) * (50 + 2 * (sampler.offsets.shape[1] if sampler else 49))
        replay = Replay.of(walk, tile, sampler, every=max(2, -(-points // MAX_POINTS)))
        low = np.maximum(np.floor((replay.base[:, :2].min(axis=0) - REACH) / CELL) * CELL, -tile.extent / 2)
        high = np.minimum(replay.base[:, :2].max(axis=0) + REACH, tile.extent / 2)
        x, y = (np.arange(start + CELL / 2 + 1e-4, stop, CELL) for start, stop in zip(low, high, strict=True))
        scene = {
            "title": title,
            "time": replay.time.round(3).tolist(),
            "radii": replay.radii.tolist(),
            "fills": np.where(replay.dark, DARK, LIGHT).tolist(),
            "outline": OUTLINE,
            "predicted": PREDICTED,
            "feet": list(FOOT_COLOURS.values()),
            "patches": replay.points.shape[1],
            "rim": max(replay.rim, -99),
            "cell": CELL,
            "reach": REACH,
            "corner": low.tolist(),
            "cells": [len(x), len(y)],
            "ground": _packed(replay.ground.height(x[:, None], y)),
            **{name: _packed(getattr(replay, name)) for name in ("base", "ends", "points", "footholds")},
        }
        page = Path(__file__).with_name("view3d.html").read_text(encoding="utf-8")
        self.html = page.replace("SCENE_JSON", json.dumps(scene).replace("<", "\\u003c"))

    def save(self, path: str | Path) -> Path:
        """Write one HTML file that holds everything."""
        return write_output(Path(path).expanduser(), self.html.encode())

    def _repr_html_(self) -> str:
        style = "width: 100%; max-width: 900px; height: 480px; border: 0"
        page = html.escape(self.html)
        return f'<iframe title="3D view" sandbox="allow-scripts" style="{style}" srcdoc="{page}"></iframe>'

    def __repr__(self) -> str:
        return "An animated 3D view. Run this cell in Jupyter to see it."
