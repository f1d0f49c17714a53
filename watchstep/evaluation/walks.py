"""The obstacles, margins and gait suites: walks of one robot in playback, with sensor noise and delay."""

from __future__ import annotations

import bisect
import dataclasses
import math
import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from tqdm.auto import tqdm

from watchstep.config import NoiseConfig
from watchstep.deploy import OnnxPolicy
from watchstep.errors import InputError, unknown
from watchstep.evaluation import gait
from watchstep.evaluation.scoring import Scores
from watchstep.exporting import policy_file
from watchstep.learning.runs import Run, load
from watchstep.process import thread_count
from watchstep.sim.mujoco.playback import CallablePolicy, Walk, robot_of_policy, walk
from watchstep.sim.mujoco.simulated import Conditions, MapKind
from watchstep.terrain import courses, shapes
from watchstep.terrain.catalog import tile_rng
from watchstep.terrain.tile import Tile

NOISE = NoiseConfig(lin_vel=0.1, ang_vel=0.2, gravity=0.03, joint_pos=0.01, joint_vel=1.0, heights=0.01)
FRICTION, DELAY = 0.8, 0.01
SPEEDS, ALLOWED_DISTANCE = (0.5, 0.8), 6.5
"""A crossing is commanded at a speed in this range, and has as long as that takes to cover this distance."""
PUSH_TIMES = (3.0, 6.0, 9.0)
MARGINS: dict[str, tuple[float, ...]] = {  # the values tried, from mild to severe
    "delay_ms": (10, 20, 30, 40, 50, 60, 70, 80, 100, 120),
    "friction": (0.8, 0.6, 0.5, 0.4, 0.3, 0.25, 0.2, 0.15, 0.1),
    "push_m_s": (0.25, 0.5, 0.75, 1.0, 1.25, 1.5, 1.75, 2.0, 2.5, 3.0),
    "load_kg": (2, 5, 10, 15, 20, 25, 30),
    "gain_share": (1.0, 0.9, 0.8, 0.7, 0.6, 0.5, 0.4, 0.3),
    "imu_tilt_deg": (1, 2, 4, 6, 8, 10, 12, 15, 20),
}


@dataclasses.dataclass(frozen=True)
class Walker:
    """What the walks of one evaluation share."""

    policy: OnnxPolicy | CallablePolicy
    map: MapKind
    mjcf: str | Path | None
    tries: int
    seed: int
    threads: int
    pool: Executor
    bar: tqdm

    @property
    def level(self) -> Tile:
        """Level ground. With this rim, a G1 has fallen once its pelvis is under 0.45 m."""
        return Tile(24.0, shapes.slab(24.0), rim=0.25 * robot_of_policy(self.policy).stature)

    def walk(self, tile: Tile, rng: np.random.Generator, changes: dict[str, Any], **options: Any) -> Walk:
        """One walk, with `changes` to the nominal conditions and delay."""
        changes = {"friction": FRICTION, "delay": DELAY} | changes
        options |= {"delay": changes.pop("delay"), "seed": int(rng.integers(2**31)), "noise": NOISE, "map": self.map}
        done = walk(self.policy, tile, mjcf=self.mjcf, conditions=Conditions(**changes), **options)
        self.bar.update()
        return done


def _obstacles(walker: Walker, names: Sequence[str]) -> Scores:
    def cross(name: str, episode: int) -> dict[str, Any]:
        rng, speed = tile_rng(f"obstacles/{name}", walker.seed, episode), np.linspace(*SPEEDS, walker.tries)[episode]
        options = {"command": (speed, 0, 0), "seconds": ALLOWED_DISTANCE / speed, "steer": True, "goal": courses.GOAL}
        done = walker.walk(courses.course_tile(name, rng), rng, {}, **options)
        labels = {"terrain": name, "group": courses.kind_and_size(name)[0], "episode": episode, "speed": speed}
        return labels | {"distance": done.qpos[:, 0].max(), "crossed": done.reached, "fell": done.fell}

    pairs = [(name, episode) for name in names for episode in range(walker.tries)]
    rows = pd.DataFrame(walker.pool.map(lambda pair: cross(*pair), pairs))
    return Scores.of({name: int(rows.crossed[rows.terrain == name].sum()) for name in names}, rows)


def perturbation(margin: str, value: float, rng: np.random.Generator) -> dict[str, Any]:
    """The changes to a walk for one value of a margin. Pushes, and the IMU's tilt, take any level direction."""
    angles = rng.uniform(-np.pi, np.pi, len(PUSH_TIMES))
    vectors = value * np.column_stack([np.cos(angles), np.sin(angles)])
    changes: dict[str, dict[str, Any]] = {
        "delay_ms": {"delay": value / 1000},
        "friction": {"friction": value},
        "push_m_s": {"pushes": np.column_stack([PUSH_TIMES, vectors]).tolist()},
        "load_kg": {"load": value},
        "gain_share": {"gain_share": value},
        "imu_tilt_deg": {"imu_tilt": np.radians(vectors[0]).tolist()},
    }
    return changes[margin]


def search_margin(
    values: Sequence[float], upright: Callable[[float, range], list[bool]], tries: int, batch: int = 1
) -> tuple[float | None, dict[float, list[bool]]]:
    """A value at which nine walks in ten end upright while at the next they do not, and the walks that showed it.

    Bisection with single walks finds where to start. A value is then tried only until its result is known, `batch`
    walks at a time. `upright(value, episodes)` makes those walks.
    """
    needed, walks = math.ceil(0.9 * tries), dict[float, list[bool]]()

    def holds(value: float, needed: int = needed, tries: int = tries) -> bool:
        seen, ready = walks.setdefault(value, []), list[bool]()
        while sum(seen) < needed and seen.count(False) <= tries - needed:
            ready = ready or upright(value, range(len(seen), len(seen) + min(batch, needed - sum(seen))))
            seen.append(ready.pop(0))
        return sum(seen) >= needed

    index = bisect.bisect(values, False, key=lambda value: not holds(value, 1, 1))
    while index < len(values) and holds(values[index]):
        index += 1
    return next((value for value in reversed(values[:index]) if holds(value)), None), walks


def _margins(walker: Walker, names: Sequence[str]) -> Scores:
    def search(name: str) -> tuple[float | None, dict[float, list[bool]]]:
        def upright(value: float, episode: int) -> bool:
            rng = tile_rng(f"margins/{name}", walker.seed, episode)
            changes = perturbation(name, value, rng)
            return not walker.walk(walker.level, rng, changes, command=gait.script, seconds=gait.SCRIPT_S).fell

        def together(value: float, episodes: range) -> list[bool]:
            return list(walker.pool.map(upright, [value] * len(episodes), episodes))

        return search_margin(MARGINS[name], together, walker.tries, math.ceil(walker.threads / len(names)))

    searches = ThreadPoolExecutor(len(names))  # these only wait for the walks, and end when their pool does
    found = searches.map(search, names)
    searches.shutdown(wait=False)
    summary, rows = {}, []
    for name, (summary[name], walks) in zip(names, found, strict=True):
        for value in filter(walks.__contains__, MARGINS[name]):
            rows += [("flat", name, episode, value, not up) for episode, up in enumerate(walks[value])]
    return Scores.of(summary, pd.DataFrame(rows, columns=["terrain", "group", "episode", "value", "fell"]))


def _gait(walker: Walker, names: Sequence[str]) -> Scores:
    def record(episode: int) -> tuple[dict[str, Any], pd.DataFrame | None]:
        recorder, rng = gait.GaitRecorder(), tile_rng("gait", walker.seed, episode)
        done = walker.walk(walker.level, rng, {}, command=gait.script, seconds=gait.CREEP_S[1], on_step=recorder)
        row, trace = {"terrain": "flat", "group": "gait", "episode": episode, "fell": done.fell}, recorder.trace(done)
        if not done.fell:
            targets = np.concatenate([outputs[0] for outputs in done.outputs])
            row |= gait.measure(trace, targets, done.qpos[:, :2], done.robot)
        return row, None if episode else trace

    found, traces = zip(*walker.pool.map(record, range(walker.tries)), strict=True)
    rows = pd.DataFrame(found).reindex(columns=["terrain", "group", "episode", "fell", *gait.MEASURES])
    means = {name: None if np.isnan(mean) else round(mean, 3) for name, mean in rows[gait.MEASURES].mean().items()}
    scores = Scores.of(means | {"falls": int(rows.fell.sum())}, rows)
    scores.trace = traces[0]
    return scores


class WalkSuite(NamedTuple):
    play: Callable[[Walker, Sequence[str]], Scores]
    tries: int  # by default
    parts: Sequence[str]  # likewise


WALK_SUITES = {
    "obstacles": WalkSuite(_obstacles, 10, courses.COURSES),
    "margins": WalkSuite(_margins, 10, tuple(MARGINS)),
    "gait": WalkSuite(_gait, 3, ()),
}


def is_export(source: object) -> bool:
    """Whether this is an exported policy, its file, or a folder that holds one and no run."""
    if not isinstance(source, str | Path):
        return isinstance(source, OnnxPolicy)
    path = Path(source).expanduser()
    return path.suffix.lower() == ".onnx" or ((path / "policy.onnx").is_file() and not any(path.glob("model_*.pt")))


def as_export(source: str | Path | Run | OnnxPolicy) -> OnnxPolicy:
    """Open an exported policy, or export a run."""
    if isinstance(source, OnnxPolicy):
        return source
    if not isinstance(source, str | Path | Run):
        raise InputError(f"Expected a run, an exported policy or a callable; got {type(source).__name__}.")
    if not isinstance(source, Run) and is_export(source):
        return OnnxPolicy(Path(source).expanduser())
    run = load(source)
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder) / "policy.onnx").write_bytes(policy_file(run.policy, run.env_steps))
        return OnnxPolicy(path)


def evaluate_walks(
    source: str | Path | Run | OnnxPolicy | CallablePolicy,
    suite: str,
    tries: int,
    seed: int,
    only: Sequence[str],
    map: MapKind,
    mjcf: str | Path | None,
    threads: int,
    progress: bool,
) -> Scores:
    """Run one of `WALK_SUITES`. The arguments are those of `watchstep.evaluate`."""
    names = list(dict.fromkeys(name.strip().lower() for name in only)) or WALK_SUITES[suite].parts
    for name in names:
        if suite == "obstacles":
            courses.kind_and_size(name)
        elif name not in MARGINS:
            raise unknown("margin", name, MARGINS)
    policy = source if callable(source) else as_export(source)
    threads = thread_count(threads) if isinstance(policy, OnnxPolicy) else 1  # a callable keeps one walk's state
    pool = ThreadPoolExecutor(threads)
    try:
        total = None if suite == "margins" else tries * max(len(names), 1)
        with tqdm(total=total, desc=suite, unit="walk", disable=not progress) as bar:
            scores = WALK_SUITES[suite].play(Walker(policy, map, mjcf, tries, seed, threads, pool, bar), names)
    finally:
        pool.shutdown(cancel_futures=True)
    scores["tries"] = tries
    return scores
