"""Figures with sliders. The picture is a widget, which a reloaded page finds again, and also a PNG, for GitHub."""

from __future__ import annotations

import base64
import io
from collections.abc import Callable
from pathlib import Path
from typing import Any

import ipywidgets as widgets
import numpy as np
import torch
from IPython.display import display
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from watchstep.config import STEP_DT, FpmConfig, NoiseConfig
from watchstep.deploy import ElevationMap, OnnxPolicy
from watchstep.frames import rotate
from watchstep.learning.runs import Run
from watchstep.perception.dataset import FootholdData
from watchstep.perception.fit import fit_fpm
from watchstep.perception.sampler import PatchSampler
from watchstep.sim.mujoco.playback import walk
from watchstep.terrain.catalog import TERRAINS, make_tile
from watchstep.terrain.tile import RASTER
from watchstep.viz.ground import GROUND, draw_tile
from watchstep.viz.movie import TopAndSide, pixels
from watchstep.viz.replay import Replay
from watchstep.viz.style import FOOT_COLOURS, PREDICTED, REAL, STEP_COLOURS


class Explorer:
    """Whenever one of the `controls` changes, `update` gets all their values, and the figure is shown anew."""

    def __init__(self, figure: Figure, update: Callable[..., None], *buttons: Any, **controls: Any) -> None:
        self.figure, self.update, self.controls, self.picture = figure, update, controls, widgets.Image(format="png")
        row = widgets.HBox([*controls.values(), *buttons], layout={"flex_flow": "row wrap"})
        hint = widgets.HTML("<small>If the picture does not follow, run this cell again.</small>")
        self.box = widgets.VBox([row, self.picture, hint], layout={"max_width": "900px"})
        for control in controls.values():
            control.observe(lambda change: self.redraw(), "value")
        self.redraw()
        figure.set_layout_engine("none")  # laying it out again would take longer than drawing it

    def redraw(self) -> None:
        self.update(**{name: control.value for name, control in self.controls.items()})
        pixels(self.figure).save(content := io.BytesIO(), "PNG", compress_level=3)
        self.png = self.picture.value = content.getvalue()

    def _ipython_display_(self) -> None:
        still = {"image/png": base64.b64encode(self.png).decode(), "text/plain": "Run this cell for its sliders."}
        display(self.box._repr_mimebundle_() | still, raw=True)


def _slider(label: str, value: float, low: float, high: float, step: float) -> Any:
    kind = widgets.IntSlider if isinstance(step, int) else widgets.FloatSlider
    value = round(round(value / step) * step, 2) if kind is widgets.FloatSlider else value  # or the browser would
    return kind(value, min=low, max=high, step=step, description=label, style={"description_width": "initial"})


def _figure(columns: int, **options: Any) -> tuple[Figure, Any]:
    figure = Figure(figsize=(10, 3.8), dpi=90, layout="constrained")
    return figure, figure.subplots(1, columns, **options)


def rollout(data: FootholdData, run: Run, robot: int = 0) -> Explorer:
    """Scrub through one robot of `collect_footholds(run)`: map, patches, and predicted against real footholds."""
    tile, sampler = data.tile(robot) or make_tile("flat"), run.policy.observer.sampler
    ground = ElevationMap(np.maximum(tile.raster(), -100), (-tile.extent / 2, -tile.extent / 2), RASTER)
    predicted = run.fpm(data.inputs[:, robot])[:, -2:].detach()
    patches, samples = sampler(lambda x, y: x, predicted), data.samples(run.fpm.horizon)
    samples = samples.select(samples.robot == robot)
    figure, (ax, *insets) = _figure(3, width_ratios=[2, 1, 1])
    draw_tile(tile, ax, colorbar=False)
    ax.images[0].set_interpolation("nearest")
    dots = [ax.plot([], [], ".", ms=4, color=colour, label=f"{side} patch")[0] for side, colour in FOOT_COLOURS.items()]
    feet = ax.plot([], [], "s", ms=8, mfc="white", mec="k", label="feet now")[0]
    guess = ax.plot([], [], "o", ms=8, color=PREDICTED, label="predicted")[0]
    truth = ax.plot([], [], "X", ms=8, color=REAL, mec="k", label="real")[0]
    figure.legend(loc="outside upper center", ncols=5)
    shape = run.policy.observer.view.shape
    ahead, left = 50 * sampler.resolution * np.array(shape)
    images = [
        inset.imshow(np.zeros(shape), GROUND, vmin=-30, vmax=30, origin="lower", extent=(-ahead, ahead, -left, left))
        for inset in insets
    ]
    for inset, side in zip(insets, FOOT_COLOURS, strict=True):
        inset.set(title=f"{side} patch", xlabel="ahead (cm)", ylabel="to the left (cm)")
        inset.grid(False)
    figure.colorbar(images[0], ax=insets, label="over the lower foot (cm)", shrink=0.7, extend="min")

    def update(frame: int) -> None:
        base, (cos, sin) = data.base_pos[frame, robot].numpy(), data.heading[frame, robot].tolist()

        def in_world(x: torch.Tensor, y: torch.Tensor) -> np.ndarray:
            return np.add(rotate(x.numpy(), y.numpy(), cos, sin), base[:2, None])

        for foot in range(2):
            dots[foot].set_data(x_y := in_world(patches.x[frame, foot], patches.y[frame, foot]))
            heights = ground.height(*x_y) - data.feet_pos[frame, robot, :, 2].min().item()
            images[foot].set_data(100 * heights.reshape(shape).T)
        real = samples.footholds[samples.frame == frame][samples.observed[samples.frame == frame]]
        truth.set_data(in_world(*real.T))
        guess.set_data(in_world(*predicted[frame].T))
        feet.set_data(data.feet_pos[frame, robot, :, :2].T)
        ax.set(
            xlim=(base[0] - 1.3, base[0] + 1.3), ylim=(base[1] - 0.9, base[1] + 0.9), title=f"{frame * STEP_DT:.2f} s"
        )

    first_episode = int((data.first[:, robot].cumsum(0) <= 1).sum())
    return Explorer(figure, update, frame=_slider("frame", first_episode * 2 // 3, 0, len(data.first) - 1, 1))


def command(policy: str | Path | OnnxPolicy) -> Explorer:
    """Move the command, and see where an exported policy expects its feet to land, a second after setting off."""
    policy, tile = policy if isinstance(policy, OnnxPolicy) else OnnxPolicy(policy), make_tile("flat", size=4)
    figure, ax = _figure(1)
    sampler, quiet = (
        PatchSampler(map_cells=(49, 33)),
        NoiseConfig().override(dict.fromkeys(NoiseConfig.model_fields, 0)),
    )
    dots = [ax.plot([], [], ".", color=colour, label=f"{side} patch")[0] for side, colour in FOOT_COLOURS.items()]
    guess = ax.plot([], [], "o", ms=9, color=PREDICTED, label="predicted footholds")[0]
    arrow = ax.arrow(0, 0, 0, 0, width=0.008, color="k", length_includes_head=True, label="commanded travel in 0.5 s")
    ax.set(xlim=(-1, 1), ylim=(-0.6, 0.6), aspect="equal", xlabel="ahead of the pelvis (m)", ylabel="to its left (m)")
    figure.legend(loc="outside right center")

    def update(vx: float, vy: float, yaw_rate: float) -> None:
        footholds = walk(policy, tile, (vx, vy, yaw_rate), seconds=0.9, noise=quiet).outputs[-1][1][:, -2:]
        patches = sampler(lambda x, y: x, torch.from_numpy(footholds))
        for line, x, y in zip(dots, patches.x[0], patches.y[0], strict=False):
            line.set_data(x, y)
        guess.set_data(footholds[0].T)
        arrow.set_data(dx=vx / 2, dy=vy / 2)

    return Explorer(
        figure,
        update,
        vx=_slider("forward (m/s)", 0.7, -1, 1, 0.05),
        vy=_slider("left (m/s)", 0, -0.5, 0.5, 0.05),
        yaw_rate=_slider("turn (rad/s)", 0, -1, 1, 0.05),
    )


def coverage(data: FootholdData, longest_horizon: int = 4) -> Explorer:
    """Change the horizon and the patch's size, and see how many held-out footholds it catches. Fits one model first."""
    kept, held_out = data.samples(longest_horizon).split()
    model = fit_fpm(kept, horizon=longest_horizon, config=FpmConfig(epochs=10))[0].requires_grad_(False)
    miss, steps = 100 * (held_out.footholds - model(held_out.inputs)), range(1, longest_horizon + 1)
    misses = [miss[held_out.observed & (held_out.step == step)].numpy() for step in steps]
    figure, (ax, shares) = _figure(2, width_ratios=[3, 2])
    cloud, square = (
        ax.plot([], [], ".", ms=2)[0],
        ax.add_patch(Rectangle((0, 0), 0, 0, fill=False, ec="k", lw=1.5, zorder=3)),
    )
    ax.set(
        xlim=(-60, 60), ylim=(-40, 40), aspect="equal", xlabel="ahead of the prediction (cm)", ylabel="to its left (cm)"
    )
    bars = shares.bar(steps, 0, color=[STEP_COLOURS[step] for step in steps])
    shares.set(ylim=(0, 100), xticks=steps, xlabel="prediction step", ylabel="real footholds inside (%)")

    def update(horizon: int, cells: int) -> None:
        side, shown = 5 * cells, misses[horizon - 1]
        cloud.set(data=shown[:: len(shown) // 1500 + 1].T, color=STEP_COLOURS[horizon])
        square.set_bounds(-side / 2, -side / 2, side, side)
        for step, bar, each in zip(steps, bars, misses, strict=True):
            bar.set(
                height=100 * (abs(each).max(axis=1) <= side / 2).sum() / max(len(each), 1),
                alpha=1 if step == horizon else 0.3,
            )
        ax.set_title(
            f"Step {horizon}: {bars[horizon - 1].get_height():.0f}% inside; two such patches are {2 * cells**2} cells"
        )

    sliders = {"horizon": _slider("horizon", min(2, longest_horizon), 1, longest_horizon, 1)}
    return Explorer(figure, update, **sliders, cells=_slider("cells a side", 7, 1, 15, 2))


def playground(policy: str | Path | OnnxPolicy, terrain: str = "stairs_up", difficulty: float = 0.3) -> Explorer:
    """Pick a terrain and a difficulty, press Walk, and watch an exported policy try it at 0.6 m/s."""
    policy, view = policy if isinstance(policy, OnnxPolicy) else OnnxPolicy(policy), TopAndSide()
    standing = walk(policy, make_tile("flat"), seconds=STEP_DT)
    shown: dict[str, Any] = {}
    frame, play = _slider("frame", 0, 0, 40, 1), widgets.Play(max=40, interval=200)
    widgets.jslink((play, "value"), (frame, "value"))

    def update(terrain: str, difficulty: float, frame: int) -> None:
        if shown.get("ground") != (terrain, difficulty):
            shown.update(ground=(terrain, difficulty), tile=make_tile(terrain, difficulty), verdict="press Walk")
            view.load(Replay.of(standing, shown["tile"]))
        view.show(min(frame, len(view.replay.time) - 1), f"{terrain}: {shown['verdict']}")

    def attempt(button: object = None) -> None:
        episode = walk(policy, shown["tile"], seconds=8.2, steer=True, goal=4)
        shown["verdict"] = f"{'fell after' if episode.fell else 'walked'} {episode.qpos[-1, 0]:.1f} m"
        view.load(Replay.of(episode, shown["tile"], every=10))
        frame.value = play.value = 0 if button else len(view.replay.time) // 2
        play.playing = bool(button)
        explorer.redraw()

    button = widgets.Button(description="Walk")
    button.on_click(attempt)
    explorer = Explorer(
        view.figure,
        update,
        button,
        play,
        terrain=widgets.Dropdown(options=list(TERRAINS), value=terrain),
        difficulty=_slider("difficulty", difficulty, 0, 1, 0.05),
        frame=frame,
    )
    attempt()
    return explorer
