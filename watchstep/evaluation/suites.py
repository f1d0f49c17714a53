"""`evaluate`: the locomotion, corridor and foothold suites, and the way to those of walks.py.

Episodes run in rounds, each on newly drawn terrain, so memory does not grow with their number, and the first n
episodes have the same ground, start and command however many follow.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from tqdm.auto import tqdm

from watchstep.config import Config, Count, Seed, Sim, Threads
from watchstep.deploy import OnnxPolicy
from watchstep.errors import InputError, unknown
from watchstep.evaluation import scoring
from watchstep.evaluation.footholds import prediction_errors
from watchstep.evaluation.scoring import Scores
from watchstep.evaluation.trials import Trials, run_trials
from watchstep.evaluation.walks import WALK_SUITES, evaluate_walks, is_export
from watchstep.learning.runs import Run, load
from watchstep.robot import robot_of
from watchstep.settings import convert
from watchstep.sim import require_sim
from watchstep.sim.mujoco.playback import CallablePolicy
from watchstep.sim.mujoco.simulated import MapKind
from watchstep.task.curriculum import TileAssignment
from watchstep.terrain import benchmarks
from watchstep.terrain.catalog import has_met_unseen, make_tile, tile_rng
from watchstep.terrain.height_map import HeightMap
from watchstep.terrain.tile import MARGIN, Tile

LOCOMOTION_S, CORRIDOR_S = 10.0, 12.0
LINK_MASS, TORSO_COM = 0.2, 0.05
"""How far the robots differ, either way: a share of each link's mass, and metres along each axis."""


@dataclass(frozen=True)
class Round:
    run: Run
    episodes: int  # per terrain
    seed: int
    threads: int
    own: dict[str, Tile]  # in place of the suite's terrains
    sim: str
    blank: bool

    def draw(self, name: str, terrains: int, low: list[float], high: list[float]) -> np.ndarray:
        """Uniform numbers, a row per robot in the order of `TileAssignment.of`."""
        return tile_rng(name, self.seed).uniform(low, high, (self.episodes * terrains, len(low)))

    def trials(
        self, suite: str, tiles: Mapping[str, Tile], low: list[float], high: list[float], seconds: float, mass: float
    ) -> Trials:
        """Starts and commands between `low` and `high`, on robots whose links' masses vary by the share `mass`."""
        drawn, links = self.draw(suite, len(tiles), low, high), len(robot_of(self.run.config.robot).links)
        variation = {
            "mass_scale": self.draw("masses", len(tiles), [1 - mass] * links, [1 + mass] * links),
            "torso_com": self.draw("torso", len(tiles), [-TORSO_COM] * 3, [TORSO_COM] * 3),
        }
        terrain = TileAssignment.of({name: [tile] for name, tile in tiles.items()}, len(drawn))
        return Trials(terrain, drawn[:, :3], drawn[:, 3:], seconds, variation=variation, blank=self.blank)

    def locomotion_trials(self) -> tuple[Trials, pd.DataFrame]:
        if self.own:
            groups, tiles = {name: name for name in self.own}, self.own
        else:
            groups = benchmarks.group_of(benchmarks.LOCOMOTION)
            tiles = {name: benchmarks.locomotion_tile(name, self.seed) for name in groups}
        own = tiles.get("file")
        spread = own.start_radius if own and np.isfinite(own.rim) else 1.5  # so that none starts in a hole
        low, high = [-spread, -spread, -np.pi, -1, -0.5, 0], [spread, spread, np.pi, 1, 0.5, 0]
        trials = self.trials("locomotion", tiles, low, high, LOCOMOTION_S, LINK_MASS)
        labels = pd.DataFrame({"terrain": trials.terrain.names})
        return trials, labels.assign(group=labels.terrain.map(groups), episode=labels.index // len(tiles))


def _locomotion(this: Round) -> pd.DataFrame:
    trials, labels = this.locomotion_trials()
    motion = run_trials(this.run, trials, this.threads, sim=this.sim)
    return labels.join(scoring.score_locomotion(motion.xy_b, trials.command, motion.fell_at, LOCOMOTION_S))


def _corridor(this: Round) -> pd.DataFrame:
    groups = benchmarks.group_of(benchmarks.FLOORS)
    pairs = [(floor, wall) for floor in groups for wall in benchmarks.WALLS]
    tiles = {f"{floor}/{wall}": benchmarks.corridor_tile(floor, wall, this.seed) for floor, wall in pairs}
    trials = this.trials("corridor", tiles, [0, 0, 0, 0.5, 0, 0], [0, 0, 0, 1.0, 0, 0], CORRIDOR_S, mass=0)
    motion = run_trials(this.run, trials._replace(finish_x=benchmarks.CORRIDOR_LENGTH), this.threads, sim=this.sim)
    labels = pd.DataFrame(pairs * this.episodes, columns=["terrain", "wall"])
    labels = labels.assign(group=labels.terrain.map(groups), episode=labels.index // len(tiles))
    return labels.join(scoring.score_corridor(motion.xy, trials.command, motion.fell_at))


def _footholds(this: Round) -> pd.DataFrame:
    view = this.run.policy.observer.view
    horizon = view.fpm.horizon if view.fpm is not None else 2
    trials, labels = this.locomotion_trials()
    motion = run_trials(this.run, trials, this.threads, record=True, sim=this.sim)
    assert motion.data is not None and motion.predicted is not None
    samples = motion.data.samples(horizon)
    errors = prediction_errors(motion.data, samples, motion.predicted[samples.frame, samples.robot], this.run.config)
    means = errors.groupby(["robot", "step"]).agg(
        frames=("error_cm", "size"), error_cm=("error_cm", "mean"), in_patch=("in_patch", "mean")
    )
    means = means.reindex(pd.MultiIndex.from_product([labels.index, range(1, horizon + 1)], names=["robot", "step"]))
    means = means.assign(frames=means.frames.fillna(0).astype(int), in_patch=100 * means.in_patch)
    return labels.join(means.reset_index("step")).reset_index(drop=True)


@dataclass(frozen=True)
class Suite:
    play: Callable[[Round], pd.DataFrame]
    summarise: Callable[[pd.DataFrame], dict[str, Any]]
    per_round: int  # episodes per terrain, as are the next two
    default: int
    paper: int


SUITES = {
    "locomotion": Suite(_locomotion, scoring.summarise_locomotion, per_round=40, default=80, paper=800),
    "corridor": Suite(_corridor, scoring.summarise_corridor, per_round=12, default=24, paper=192),
    "footholds": Suite(_footholds, scoring.summarise_footholds, per_round=20, default=20, paper=800),
}


def episode_count(suite: str, episodes: int | str | None) -> int:
    """Resolve a number of episodes per terrain, None for the default, or the word `paper`."""
    if suite not in SUITES:
        raise unknown("suite", suite, SUITES)
    if episodes is None:
        return SUITES[suite].default
    return SUITES[suite].paper if str(episodes).lower() == "paper" else convert("episodes", episodes, Count)


def predicts_footholds(run: Run) -> bool:
    view = run.policy.observer.view
    return view.count == 2 and view.anticipates


def summarise(suite: str, rows: pd.DataFrame, config: Config) -> dict[str, Any]:
    """The suite's scores for a run with these settings. One trained on any unseen terrain has no `ood` score."""
    summary = SUITES[suite].summarise(rows)
    return scoring.without_group(summary, "ood") if has_met_unseen(config.terrain) else summary


def evaluate(
    run: str | Path | Run | OnnxPolicy | CallablePolicy = "pretrained",
    suite: str = "locomotion",
    episodes: int | str | None = None,
    *,
    seed: int = 0,
    terrain: HeightMap | str | None = None,
    difficulty: float = 0.5,
    threads: int = 0,
    progress: bool = False,
    sim: str = "mujoco",
    map: str = "true",
    only: str | Sequence[str] = (),
    mjcf: str | Path | None = None,
) -> Scores:
    """Run a benchmark on the full robot, on terrain that no training run has seen.

    Args:
        run: whose policy to test. The last three suites also take an exported policy, or any callable
            `policy(readings, pose, ground, command) -> the G1's 29 joint targets`: see docs/benchmarks.md.
        suite: `locomotion`, `corridor` or `footholds`; `obstacles`, `margins` or `gait`.
        episodes: how many per terrain, or "paper" for the paper's count; in the last three suites, how many tries.
        seed: for the terrain, the starts and the commands. Runs given the same seed face the same episodes.
        terrain: your own heights, or a name from `TERRAINS`, in place of the 13 of the locomotion and foothold suites.
            Robots start near its middle.
        difficulty: of a named terrain, from -1 to 1.
        threads: 0 for every core.
        progress: whether to show a progress bar.
        sim: the simulator, `mujoco` or `isaac`, whichever the run was trained on.
        map: `true`; `blank`, which reads as level ground at the lower foot; or, in the last three suites, `camera`.
        only: some of the obstacles or margins, by name. An obstacle may have any size, as in `gap_45`.
        mjcf: in the last three suites, another model of the robot.
    """
    suite = str(suite).strip().lower()
    if suite not in SUITES and suite not in WALK_SUITES:
        raise unknown("suite", suite, [*SUITES, *WALK_SUITES])
    seed, threads, sim = convert("seed", seed, Seed), convert("threads", threads, Threads), convert("sim", sim, Sim)
    kind, names = convert("map", map, MapKind), convert("only", only, tuple[str, ...]) if only else ()
    if names and suite not in ("obstacles", "margins"):
        raise InputError(f"`only` chooses among the obstacles or the margins; the {suite} suite runs whole.")
    if suite in WALK_SUITES:
        if terrain or sim != "mujoco":
            raise InputError(f"The {suite} suite runs on its own terrain, in MuJoCo. Leave terrain and sim out.")
        tries = WALK_SUITES[suite].tries if episodes is None else convert("episodes", episodes, Count)
        return evaluate_walks(run, suite, tries, seed, names, kind, mjcf, threads, progress)
    if not isinstance(run, str | Path | Run) or is_export(run) or kind == "camera" or mjcf:
        raise InputError(
            f"The {suite} suite takes a run. An export, a callable, the camera's map and another MJCF are for the "
            "suites obstacles, margins and gait."
        )
    count, chosen, run = episode_count(suite, episodes), SUITES[suite], load(run)
    require_sim(sim)
    if terrain and suite == "corridor":
        raise InputError("A terrain of your own works with the locomotion and footholds suites, not with corridor.")
    if suite == "footholds" and not predicts_footholds(run):
        raise InputError(f"The method {run.config.perception!r} predicts no footholds. Use another suite.")
    rounds, size = [], chosen.per_round * (10 if terrain else 1)
    for done in tqdm(range(0, count, size), desc=suite, unit="round", disable=not progress):
        draw = (seed << 20) + done // size
        own = _own(terrain, difficulty, draw)
        rows = chosen.play(Round(run, min(size, count - done), draw, threads, own, sim, kind == "blank"))
        rounds.append(rows.assign(episode=rows.episode + done))
    table = pd.concat(rounds, ignore_index=True)
    return Scores.of(summarise(suite, table, run.config), table)


def _own(terrain: HeightMap | str | None, difficulty: float, seed: int) -> dict[str, Tile]:
    if isinstance(terrain, str):
        return {terrain: make_tile(terrain, difficulty, seed, benchmarks.LOCOMOTION_SIZE)}
    return {"file": terrain.tile(benchmarks.LOCOMOTION_SIZE + 2 * MARGIN)} if terrain else {}
