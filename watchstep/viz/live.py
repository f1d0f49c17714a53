"""`play`: a policy that walks in real time in the browser, steered by the user. The server is on loopback alone."""

from __future__ import annotations

import contextlib
import io
import math
import queue
import threading
import time
from collections import deque
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated, Any, ClassVar, Self

import numpy as np
import viser

from watchstep.config import STEP_DT, Difficulty
from watchstep.deploy import OnnxPolicy
from watchstep.evaluation.walks import as_export, is_export
from watchstep.learning.runs import Run, load
from watchstep.registry import TERRAINS
from watchstep.settings import Within, convert
from watchstep.sim.mujoco.playback import Playback
from watchstep.terrain.catalog import make_tile
from watchstep.terrain.height_map import HeightMap
from watchstep.viz.live_scene import LiveScene

HOST, OWN_TERRAIN, TILE_SIZE = "127.0.0.1", "your file", 14.0
SLIDERS = {  # the limit, and the keys that raise and lower it. W, A, S, D and the arrows are viser's, for the camera
    "forward (m/s)": (1.0, "I", "K"),
    "left (m/s)": (0.5, "U", "O"),
    "turn (rad/s)": (1.0, "J", "L"),
}
KEY_STEP, LIE_S = 0.2, 1.5


class Viewer:
    """A running `play`. It simulates in a thread of its own, and only while a browser is looking."""

    _open: ClassVar[dict[int, Viewer]] = {}

    def __init__(self, run: Run | OnnxPolicy, terrain: str | HeightMap, difficulty: float, port: int) -> None:
        self.own = terrain if isinstance(terrain, HeightMap) else None
        name = TERRAINS.spelling(terrain) if isinstance(terrain, str) else OWN_TERRAIN
        self.policy, self.sampler = as_export(run), run.policy.observer.sampler if isinstance(run, Run) else None
        self.requests, self.closed = queue.SimpleQueue[Callable[[], None]](), threading.Event()
        if port in self._open:  # a notebook's cell, run again
            self._open.pop(port).close()
        with contextlib.redirect_stdout(io.StringIO()):
            self.server = viser.ViserServer(HOST, port, "watchstep", verbose=False)
        self.url, self._open[port] = f"http://{HOST}:{self.server.get_port()}", self
        self.server.initial_camera.position, self.server.initial_camera.look_at = (-1.0, -2.4, 1.0), (0.3, 0, -0.2)
        self._add_controls(name, difficulty)
        self.reset()
        self.thread = threading.Thread(target=self._run, daemon=True)
        self.thread.start()

    def _add_controls(self, terrain: str, difficulty: float) -> None:
        gui: Any = self.server.gui
        gui.configure_theme(show_share_button=False, show_logo=False, control_width="large")  # sharing would go online
        self.status, self.sliders = gui.add_markdown(""), []
        for label, (limit, more, less) in SLIDERS.items():
            slider = gui.add_slider(f"{label} [{more}, {less}]", -limit, limit, 0.05, 0.0)
            self.sliders.append(slider)
            for key, change in ((more, KEY_STEP), (less, -KEY_STEP)):
                gui.add_command(f"{label} {change:+}", hotkey=key).on_trigger(
                    self._later(partial(_nudge, slider, change))
                )
        self.terrain = gui.add_dropdown(
            "terrain", [*([OWN_TERRAIN] if self.own else []), *TERRAINS], initial_value=terrain
        )
        self.difficulty = gui.add_slider("difficulty", -1.0, 1.0, 0.05, difficulty)
        self.camera, self.paused = gui.add_checkbox("camera's map [M]", False), gui.add_checkbox("paused [B]", False)
        self.push_speed = gui.add_slider("push (m/s)", 0.0, 3.0, 0.1, 0.8)
        for label, key, action in (("Stand", "X", self.stand), ("Push", "P", self.push), ("Reset", "R", self.reset)):
            gui.add_button(f"{label} [{key}]").on_click(self._later(action))
            gui.add_command(label, hotkey=key).on_trigger(self._later(action))
        for box, key in ((self.camera, "M"), (self.paused, "B")):
            gui.add_command(box.label, hotkey=key).on_trigger(self._later(partial(_toggle, box)))

    def _later(self, action: Callable[[], None]) -> Callable[[Any], None]:
        """A callback that leaves `action` to the simulation's thread."""
        return lambda event: self.requests.put(action)

    def stand(self) -> None:
        for slider in self.sliders:
            slider.value = 0.0

    def push(self) -> None:
        angle = self.playback.body.rng.uniform(-math.pi, math.pi)
        self.playback.body.data.qvel[:2] += self.push_speed.value * np.array([math.cos(angle), math.sin(angle)])

    def reset(self) -> None:
        """Start again, in the middle of the chosen terrain."""
        name, difficulty = self.chosen = self.terrain.value, self.difficulty.value
        tile = self.own.tile() if self.own and name == OWN_TERRAIN else make_tile(name, difficulty, size=TILE_SIZE)
        self.playback, self.fell_at = Playback(self.policy, tile, seed=time.time_ns()), math.inf
        self.scene = LiveScene(self.server.scene, self.playback, self.policy, self.sampler)
        self.scene.update(self.playback.step((0, 0, 0)))

    def _run(self) -> None:
        due, times = time.monotonic(), deque[float](maxlen=100)
        while not self.closed.wait(max(due - time.monotonic(), 0)):
            due = max(due + STEP_DT, time.monotonic() - 0.1)  # after a stall it does not race to catch up
            while not self.requests.empty():
                self.requests.get()()
            if self.chosen != (self.terrain.value, self.difficulty.value):
                self.reset()
            times.append(time.monotonic())
            if self.server.get_clients() and not self.paused.value:
                self._step(rate=(len(times) - 1) * STEP_DT / max(times[-1] - times[0], STEP_DT))

    def _step(self, rate: float) -> None:
        playback, body = self.playback, self.playback.body
        playback.map = "camera" if self.camera.value else "true"
        frame = playback.step([slider.value for slider in self.sliders])
        if body.fallen():
            self.fell_at = min(self.fell_at, body.data.time)
        if playback.steps % 2 == 0:
            with self.server.atomic():
                self.scene.update(frame)
        if playback.steps % 10 == 0:
            motion = f"{np.hypot(*frame[2][:2]):.1f} m/s, heading {math.degrees(body.pose().yaw):.0f}°"
            state = "**fallen**" if self.fell_at < math.inf else motion
            self.status.content = f"{body.data.time:.1f} s: {state}. Real time × {rate:.2f}"  # noqa: RUF001
        if body.at_edge() or body.data.time > self.fell_at + LIE_S:
            self.reset()

    def wait(self) -> None:
        """Block until it is closed."""
        self.thread.join()
        if not self.closed.is_set():
            raise OSError("The simulation stopped with the error above.")

    def close(self) -> None:
        """Stop simulating, and free the port."""
        if not self.closed.is_set():
            self.closed.set()
            self.thread.join()
            with contextlib.redirect_stdout(io.StringIO()):
                self.server.stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"The live viewer, at {self.url} while its kernel runs."

    def _repr_html_(self) -> str:
        return f'<iframe title="live viewer" src="{self.url}" style="width: 100%; height: 560px; border: 0"></iframe>'


def _nudge(slider: Any, change: float) -> None:
    slider.value = round(min(max(slider.value + change, slider.min), slider.max), 2)


def _toggle(box: Any) -> None:
    box.value = not box.value


def play(
    run: str | Path | Run | OnnxPolicy = "pretrained",
    terrain: str | HeightMap = "stairs_up",
    difficulty: float = 0.3,
    port: int = 8080,
) -> Viewer:
    """Start the live viewer, and return at once. As a notebook cell's last line, it shows there.

    Args:
        run: a run, or an exported policy.
        terrain: to begin on: a name from the catalogue, or your own.
        difficulty: of a named terrain, from -1 to 1.
        port: on 127.0.0.1. If another program has it, the next free one is taken: see the result's `url`.
    """
    difficulty = convert("difficulty", difficulty, Difficulty)
    port = convert("port", port, Annotated[int, Within(1024, 65_000)])
    return Viewer(
        as_export(run) if isinstance(run, OnnxPolicy) or is_export(run) else load(run), terrain, difficulty, port
    )
