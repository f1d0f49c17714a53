"""A walk along +x from the side and from above, in matplotlib: for GIFs, videos and the playground's picture."""

from __future__ import annotations

import io
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure
from PIL import Image

from watchstep.config import STEP_DT
from watchstep.files import write_output
from watchstep.perception.sampler import PatchSampler
from watchstep.sim.mujoco.playback import Walk
from watchstep.terrain.tile import RASTER, Tile
from watchstep.viz.ground import GROUND
from watchstep.viz.replay import Replay
from watchstep.viz.scene import capsule_outlines
from watchstep.viz.style import DARK, FOOT_COLOURS, LIGHT, OUTLINE, PREDICTED

BEHIND, AHEAD = 1.2, 2.0
WIDTH, HEIGHT, DPI = 900, 324, 90


def pixels(figure: Figure) -> Image.Image:
    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    return Image.fromarray(np.asarray(canvas.buffer_rgba())).convert("RGB")


class TopAndSide:
    """Two panels that follow the robot. The side one shows the ground under its path."""

    def __init__(self) -> None:
        self.figure = Figure(figsize=(WIDTH / DPI, HEIGHT / DPI), dpi=DPI)
        self.figure.set_layout_engine("none")
        self.side, self.top = self.figure.subplots(
            1, 2, gridspec_kw={"left": 0.085, "right": 0.99, "bottom": 0.14, "top": 0.9}
        )
        self.profile = self.side.fill([0], [0], color="#b9b09a", lw=0)[0]
        self.image = self.top.imshow(np.zeros((1, 1)), origin="lower", cmap=GROUND, interpolation="nearest")
        self.drawn = []
        for ax, label in ((self.side, "z (m)"), (self.top, "y (m)")):
            patches = [
                ax.plot([], [], ".", ms=4, color=colour, label=f"{side} patch")[0]
                for side, colour in FOOT_COLOURS.items()
            ]
            footholds = ax.plot([], [], "o", ms=7, color=PREDICTED, label="predicted footholds")[0]
            robot = PolyCollection([], edgecolors=OUTLINE, linewidths=0.7, zorder=3)
            self.drawn.append((patches, footholds, ax.add_collection(robot) and robot))
            ax.set(xlabel="x (m)", ylabel=label, aspect="equal")
            ax.grid(False)
        self.figure.legend(handles=[footholds, *patches], ncols=3, loc="upper right", frameon=False)
        self.caption = self.figure.text(0.085, 0.93, "", parse_math=False)

    def load(self, replay: Replay) -> None:
        self.replay, (x0, x1, y0, y1) = replay, replay.ground.bounds
        x, base = np.arange(x0 + RASTER / 2, x1, RASTER), replay.base
        z = replay.ground.height(x, np.interp(x, np.maximum.accumulate(base[:, 0]), base[:, 1]))
        self.profile.set_xy(np.column_stack([np.r_[x0, x, x1], np.r_[-99, z, -99]]))
        near = replay.ground.heights[x < base[:, 0].max() + AHEAD][:, abs(x) < abs(base[:, 1]).max() + 1]
        walkable = near[near >= replay.rim - 1e-3]
        self.image.set(
            data=replay.ground.heights.T, extent=(x0, x1, y0, y1), clim=(walkable.min() - 0.1, walkable.max() + 0.02)
        )

    def show(self, frame: int, caption: str = "") -> None:
        replay = self.replay
        x, y, z = replay.base[abs(replay.time - replay.time[frame]) <= 0.4].mean(axis=0)
        x, ends = replay.base[frame, 0], replay.ends[frame]
        for (patches, footholds, robot), axes, nearness in zip(
            self.drawn, ([0, 2], [0, 1]), (-ends[..., 1], ends[..., 2]), strict=True
        ):
            for line, points in zip(patches, replay.points[frame], strict=False):
                line.set_data(points[:, axes].T)
            footholds.set_data(replay.footholds[frame][:, axes].T)
            order = np.argsort(nearness.mean(axis=1))
            robot.set_verts(list(capsule_outlines(ends[..., axes], replay.radii)[order]))
            robot.set_facecolor(np.where(replay.dark[order], DARK, LIGHT).tolist())
        self.side.set(xlim=(x - BEHIND, x + AHEAD), ylim=(z - 1.3, z + 0.8))
        self.top.set(xlim=(x - BEHIND, x + AHEAD), ylim=(y - 1.05, y + 1.05))
        self.caption.set_text(f"{replay.time[frame]:.1f} s   {caption}")


def _pictures(walk: Walk, tile: Tile, sampler: PatchSampler | None, every: int) -> Iterator[Image.Image]:
    view = TopAndSide()
    view.load(Replay.of(walk, tile, sampler, every))
    for frame in range(len(view.replay.time)):
        view.show(frame)
        yield pixels(view.figure)


def save_mp4(walk: Walk, tile: Tile, path: str | Path, sampler: PatchSampler | None = None) -> Path:
    """Write an H.264 video at 25 frames a second and true speed, and return its path."""
    import av

    content = io.BytesIO()
    with av.open(content, "w", format="mp4") as video:
        stream = video.add_stream("h264", rate=round(0.5 / STEP_DT), width=WIDTH, height=HEIGHT)
        for picture in _pictures(walk, tile, sampler, every=2):
            video.mux(stream.encode(av.VideoFrame.from_image(picture)))
        video.mux(stream.encode())
    return write_output(Path(path).expanduser(), content.getvalue())


def save_gif(walk: Walk, tile: Tile, path: str | Path, sampler: PatchSampler | None = None, every: int = 4) -> Path:
    """Write a looping GIF of every so many control steps, at true speed, and return its path."""
    pictures, content = _pictures(walk, tile, sampler, every), io.BytesIO()
    frames = [picture.quantize(48, Image.Quantize.FASTOCTREE, dither=Image.Dither.NONE) for picture in pictures]
    frames[0].save(content, "GIF", save_all=True, append_images=frames[1:], duration=20 * every, loop=0)
    return write_output(Path(path).expanduser(), content.getvalue())
