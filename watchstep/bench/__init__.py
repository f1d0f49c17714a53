"""`watchstep bench`: every speed that the docs quote, measured in one run so that its ratios mean something."""

from __future__ import annotations

import itertools
import os
import platform
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import mujoco
import numpy as np
import pandas as pd
import torch

import watchstep
from watchstep.bench import peer
from watchstep.config import STEP_DT, Config, Threads
from watchstep.deploy import OnnxPolicy, Pose, Runtime
from watchstep.errors import unknown
from watchstep.graph import standing_inputs
from watchstep.learning.networks import has_bfloat16
from watchstep.learning.policy import Policy
from watchstep.learning.runner import Runner
from watchstep.learning.runs import Run
from watchstep.perception.views import METHODS
from watchstep.process import thread_count, torch_threads
from watchstep.settings import convert, flatten
from watchstep.sim.mujoco.simulated import SimulatedRobot
from watchstep.training import start_runner
from watchstep.viz import explore


def seconds(work: Callable[[], object], repeats: int = 1) -> float:
    """The median time of `work`."""
    times = []
    for _ in range(repeats):
        started = time.perf_counter()
        work()
        times.append(time.perf_counter() - started)
    return float(np.median(times))


def _scaling(threads: int, scratch: Path) -> dict[str, dict[str, float]]:
    """The default `train` for a million steps on 1, 2, 4, ... cores: its rate after the first quarter.

    The serial share is the part of the work that, by Amdahl's law, would explain the speed-up.
    """
    rates = {}
    for cores in sorted({*(2**power for power in range(threads.bit_length())), threads}):
        metrics = watchstep.train(scratch / str(cores), steps=1e6, threads=cores, progress=False).metrics
        spent = metrics.iloc[-1] - metrics.iloc[len(metrics) // 4]
        rates[cores] = spent.env_steps / spent.wall_s
    return {
        f"{cores} core(s)": {
            "steps_per_s": rate,
            "speed_up": rate / rates[1],
            "serial_share": (cores * rates[1] / rate - 1) / (cores - 1) if cores > 1 else np.nan,
        }
        for cores, rate in rates.items()
    }


def _learning(threads: int, scratch: Path) -> dict[str, dict[str, float]]:
    """The default `train` for two seeds: its minutes, terrain level and locomotion scores on the way."""
    rows = {}
    for seed, millions in itertools.product((0, 1), (4, 8)):
        run = watchstep.train(
            scratch / str(seed), resume=True, progress=False, seed=seed, steps=millions * 1e6, threads=threads
        )
        scores = watchstep.evaluate(run, episodes=20, threads=threads)
        rows[f"seed {seed}, {millions} million steps"] = {
            "minutes": run.metrics.wall_s.iloc[-1] / 60,
            "terrain_level": run.terrain_level,
            "train": scores["train"],
            "ood": scores["ood"],
        }
    return rows


def _paper(threads: int, scratch: Path) -> dict[str, float]:
    """The `paper` preset's environment, task included, under an untrained policy: on its own mix, and all on noise."""
    rates = {}
    for name, kinds in (("steps_per_s", "train"), ("height_field_only.steps_per_s", "rough")):
        config = Config.from_preset("paper").override({"threads": threads, "ppo.robots": 1024, "terrain.kinds": kinds})
        with start_runner(config) as runner, torch.no_grad(), torch_threads(1):
            env = runner.env
            env.task.terrain.level.copy_(torch.arange(env.num_envs) % 10)
            env.restart()
            spent = [seconds(partial(env.step, torch.randn(env.num_envs, env.num_actions))) for _ in range(65)]
        rates[name] = env.num_envs / float(np.mean(spent[5:]))
    return rates


def _unilab(threads: int, scratch: Path) -> dict[str, dict[str, float]]:
    """Steps per second while collecting, and with the update. UniLab takes every core, whatever `threads` is."""
    same = Config.from_preset("paper").override(peer.SAME_WORK | {"threads": threads})
    steps = peer.ITERATIONS * same.steps_per_iteration
    spent = {
        "UniLab as it ships": peer.unilab_seconds(scratch, our_shapes=False),
        "UniLab with our collision shapes": peer.unilab_seconds(scratch, our_shapes=True),
    }
    for name, config in {"ours, the same task and network": same, "ours as it ships": Config(threads=threads)}.items():
        with start_runner(config, fork=True) as runner:
            phases = [partial(runner.everywhere, phase) for phase in (Runner.collect, Runner.update)]
            rounds = range(steps // config.steps_per_iteration)
            spent[name] = tuple(np.sum([list(map(seconds, phases)) for _ in rounds], axis=0))
    return {name: {"environment": steps / times[0], "with_ppo": steps / sum(times)} for name, times in spent.items()}


def _methods(threads: int, scratch: Path) -> dict[str, dict[str, float]]:
    """For each method on the `lab` preset: one PPO update of 8,192 samples, and one call of its exported file."""
    costs = {}
    for name in METHODS:
        config = Config(perception=name, threads=threads)
        with start_runner(config.override({"terrain.kinds": "flat"})) as runner:
            updates = []
            for _ in range(3):
                runner.collect()
                updates.append(seconds(runner.update))
        run = Run(scratch / "model_0.pt", config, 0, 0, 0, Policy(config).eval())
        inputs = {key: value.numpy() for key, value in standing_inputs(run.policy).items()}
        costs[name] = {
            "actor_inputs": run.policy.observer.size,
            "update_s": min(updates),
            "inference_ms": 1e3 * seconds(partial(OnnxPolicy(watchstep.export(run, scratch)), inputs), repeats=200),
        }
    return costs


def _features(threads: int, scratch: Path) -> dict[str, dict[str, float]]:
    """Seconds for each function at a small size, and at ten times that."""
    run, times = watchstep.load("pretrained"), {}
    for label, scale in (("small_s", 1), ("ten_times_s", 10)):
        collect = partial(watchstep.collect_footholds, run, robots=40 * scale, seconds=5)
        data, table = collect(), scratch / "heights.csv"
        np.savetxt(table, np.random.default_rng(0).uniform(size=(100 * scale, 1000)), fmt="%.4f", delimiter=",")
        maps, footholds = torch.zeros(1000 * scale, 33, 21), torch.zeros(1000 * scale, 2, 2)
        work: dict[str, Callable[[], object]] = {
            "collect_footholds, 10,000 frames": collect,
            "label them": data.samples,
            "save and load them": lambda data=data: data.load(data.save(scratch / "data.npz")),  # type: ignore[misc]
            "fit_fpm on them": partial(watchstep.fit_fpm, data.samples()),
            "PatchSampler, 1,000 maps": partial(watchstep.PatchSampler(), maps, footholds),
            "read a CSV of 100,000 heights": partial(watchstep.HeightMap.read, table, 0.05, 1.0),
        }
        for suite in ("locomotion", "corridor", "footholds"):
            work[f"evaluate {suite}, 2 episodes"] = partial(watchstep.evaluate, run, suite, 2 * scale, threads=threads)
        with torch_threads(threads):
            times[label] = {name: seconds(function) for name, function in work.items()}
    times["small_s"] |= {"load": seconds(watchstep.load), "export": seconds(partial(watchstep.export, run, scratch))}
    return {name: {label: row[name] for label, row in times.items() if name in row} for name in times["small_s"]}


def _runtime(threads: int, scratch: Path) -> dict[str, float]:
    """One control step on the robot's computer, from an 8 m map to joint targets."""
    runtime, robot = Runtime(watchstep.export("pretrained", scratch)), SimulatedRobot(watchstep.make_tile("stones"))
    ground, poses = robot.map(), np.random.default_rng(0).uniform(-3, 3, (5000, 4)).tolist()
    spent = [seconds(partial(runtime.step, robot.readings(), Pose(*pose), ground, (0.5, 0, 0))) for pose in poses]
    median, slow = 1e3 * np.percentile(spent, [50, 99])
    return {"median_ms": median, "p99_ms": slow, "p99_percent_of_period": slow / 10 / STEP_DT}


def _widgets(threads: int, scratch: Path) -> dict[str, float]:
    """For each explorer, the slowest of its sliders' median times from a move to a new picture."""
    run = watchstep.load("pretrained")
    data, policy = watchstep.collect_footholds(run, robots=100, seconds=8), watchstep.export(run, scratch)
    explorers = {
        "rollout": explore.rollout(data, run, robot=2),
        "command": explore.command(policy),
        "coverage": explore.coverage(data),
        "playground": explore.playground(policy),
    }
    slowest = {}
    for name, explorer in explorers.items():
        sliders = [control for control in explorer.controls.values() if hasattr(control, "readout_format")]
        moves = [
            [seconds(partial(setattr, slider, "value", value)) for value in (slider.min, slider.max) * 3]
            for slider in reversed(sliders)
        ]
        slowest[f"{name}_ms"] = 1e3 * float(np.median(moves, axis=1).max())
    return slowest


PARTS: dict[str, Callable[[int, Path], dict[str, Any]]] = {
    "scaling": _scaling,
    "learning": _learning,
    "paper": _paper,
    "methods": _methods,
    "features": _features,
    "runtime": _runtime,
    "widgets": _widgets,
    "unilab": _unilab,
}
TABLES = ("scaling", "learning", "methods", "features", "unilab")


def bench(only: Sequence[str] | None = None, threads: int = 0) -> dict[str, Any]:
    """Run the named parts; by default all but `learning`, which is long, and `unilab` where that is not set up."""
    left_out = ["learning"] if os.environ.get(peer.VARIABLE) else ["learning", "unilab"]
    possible = [name for name in PARTS if name not in left_out]
    threads, parts = thread_count(convert("threads", threads, Threads)), list(only or possible)
    for name in set(parts) - PARTS.keys():
        raise unknown("part", name, PARTS)
    machine = {
        "system": f"{platform.system()} {platform.machine()}",
        "threads": threads,
        "bfloat16": has_bfloat16("cpu"),
    }
    results: dict[str, Any] = {"machine": machine | {"mujoco": mujoco.__version__, "torch": torch.__version__}}
    for name in parts:
        print(f"Timing {name} ...", file=sys.stderr)
        with tempfile.TemporaryDirectory() as scratch:
            results[name] = PARTS[name](threads, Path(scratch))
    return results


def report(results: dict[str, Any]) -> str:
    tables = {name: pd.DataFrame(results[name]).T for name in TABLES if name in results}
    rates = flatten({name: part for name, part in results.items() if name not in tables})
    lines = [
        f"{key:<42}{f'{value:,.{1 if value > 10 else 2}f}' if isinstance(value, float) else value}"
        for key, value in rates
    ]
    return "\n\n".join(
        ["\n".join(lines), *(table.to_string(float_format="{:.5g}".format, na_rep="") for table in tables.values())]
    )
