"""`sweep`: methods x settings x seeds, each trained and then evaluated in a process of its own."""

from __future__ import annotations

import contextlib
import itertools
import math
import os
import pickle
import re
import signal
import subprocess
import sys
import threading
import traceback
import zlib
from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

import cloudpickle
import pandas as pd
import submitit
from filelock import FileLock
from tqdm.auto import tqdm

from watchstep import registry
from watchstep.config import Config, Seed
from watchstep.errors import InputError
from watchstep.evaluation import suites
from watchstep.evaluation.episodes import episodes_path, save_episodes, saved_episodes
from watchstep.evaluation.records import ERROR_FILE, PROGRESS_EPISODES, summary_of
from watchstep.evaluation.study import Study
from watchstep.evaluation.variants import NOT_COMPARED, cell
from watchstep.files import remove_output, write_output
from watchstep.learning import runs
from watchstep.process import available_cores
from watchstep.settings import Within, convert, flatten
from watchstep.training import base_config, import_named, plan, train

MAX_RUNS = 1000


@dataclass
class Job(submitit.helpers.Checkpointable):
    """One run of a sweep. Running it again does only what is left, so Slurm may requeue it at any time."""

    folder: Path
    config: Config
    episodes: dict[str, int]  # by suite
    score_every: int  # steps; 0 for only at the end
    path: list[str]  # the sweep's `sys.path`, on which the user's modules are found
    parts: bytes  # the user's parts, pickled; a notebook's definitions travel whole

    def __call__(self) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        with FileLock(self.folder / ".job"):  # a killed sweep's process may still be saving
            remove_output(self.folder / ERROR_FILE)
            try:
                sys.path[:0] = [folder for folder in self.path if folder not in sys.path]
                registry.restore(pickle.loads(self.parts))
                self.score_on_the_way()
                run = train(self.folder, self.config, resume=True, progress=False)
                for suite in self.unscored_suites(run):
                    self.score(run, suite, self.episodes[suite])
            except Exception:
                self.record_crash(traceback.format_exc())
                raise

    def score_on_the_way(self) -> None:
        """Stop for a short locomotion benchmark every so often. A resumed run is the same as an unbroken one."""
        for steps in range(self.score_every, self.config.steps, self.score_every) if self.score_every else ():
            run = train(self.folder, self.config, resume=True, progress=False, stop_at=steps)
            stopped_here = run.env_steps < steps + self.config.steps_per_iteration
            if stopped_here and not self.is_scored(run, "locomotion", PROGRESS_EPISODES):
                self.score(run, "locomotion", PROGRESS_EPISODES)

    def score(self, run: runs.Run, suite: str, episodes: int) -> None:
        scores = suites.evaluate(run, suite, episodes, threads=self.config.threads, sim=self.config.sim)
        save_episodes(scores.episodes, episodes_path(run, suite, episodes, sim=self.config.sim))

    def is_scored(self, run: runs.Run, suite: str, episodes: int) -> bool:
        wanted = (suite, run.env_steps, episodes, self.config.sim)
        return any(
            not saved.was_edited() and summary_of(saved, run.config)
            for saved in saved_episodes(run)
            if (saved.suite, saved.env_steps, saved.episodes, saved.sim) == wanted
        )

    def unscored_suites(self, run: runs.Run) -> list[str]:
        wanted = [suite for suite in self.episodes if suite != "footholds" or suites.predicts_footholds(run)]
        return [suite for suite in wanted if not self.is_scored(run, suite, self.episodes[suite])]

    def finished(self) -> bool:
        if not runs.checkpoints(self.folder) or (self.folder / ERROR_FILE).exists():
            return False
        try:
            run = runs.load(self.folder)
        except InputError:  # the job will say what is wrong with it
            return False
        return run.env_steps >= self.config.steps and not self.unscored_suites(run)

    def record_crash(self, text: str) -> None:
        if not (self.folder / ERROR_FILE).exists():
            write_output(self.folder / ERROR_FILE, text.encode(errors="replace"))


def sweep(
    out: str | Path,
    methods: Sequence[str] = ("fpm", "hm", "blind"),
    seeds: Sequence[int] = (0, 1, 2),
    config: Config | None = None,
    *,
    vary: Mapping[str, Sequence[Any]] | None = None,
    suite_names: Sequence[str] = tuple(suites.SUITES),
    episodes: int | str | None = None,
    score_every: int = 0,
    workers: int = 0,
    executor: str = "local",
    slurm: Mapping[str, Any] | None = None,
    progress: bool = True,
    imports: str | Sequence[str] = (),
    **overrides: Any,
) -> pd.DataFrame:
    """Train and evaluate each method with each seed and setting, and return their rows of the folder's `scores.csv`.

    Finished runs are skipped and broken ones resumed. One that crashes is a row with its error.

    Args:
        out: the sweep's folder. Each run goes into `<method>_seed<n>`, or `<method>,<key>=<value>_seed<n>`.
        methods: names from `perception/views.py`.
        seeds: each method is trained once with each.
        config: the settings that all runs share; `overrides` change them, as in `train`.
        vary: the values to try of some settings, in every combination: `{"ppo.robots": [256, 512]}`.
        suite_names: the benchmarks to run on each.
        episodes: per terrain, as in `evaluate`.
        score_every: steps between short locomotion benchmarks during training, for `progress.csv`; 0 for none.
        workers: how many run at once; 0 for one per core locally, and for no limit on Slurm.
        executor: `local` or `slurm`.
        slurm: arguments of submitit's Slurm executor, such as `{"partition": "cpu", "time": 240}`.
        progress: whether to show a progress bar.
        imports: modules of yours to import first, as `--import` does.
    """
    import_named(imports, overrides)
    folder, config = Path(out).expanduser().resolve(), (config or base_config(overrides)).override(overrides)
    methods, seeds = convert("methods", methods, tuple[str, ...]), convert("seeds", seeds, tuple[Seed, ...])
    if both := dict(flatten(vary or {})).keys() & dict(flatten(overrides)).keys():
        raise InputError(f"{both.pop()} is both set and varied.")
    executor = convert("executor", executor, Literal["local", "slurm"])
    workers = convert("workers", workers, Annotated[int, Within(0, MAX_RUNS)])
    score_every = convert("score_every", score_every, Annotated[int, Within(0, 10**12)])
    counts = {name: suites.episode_count(name, episodes) for name in map(str.lower, suite_names)}
    config = config.override({"threads": config.threads or 1})  # fixed, since results depend on it in the last bit
    asked = {folder / name: each for name, each in _grid(config, methods, seeds, vary or {}).items()}
    if 0 < score_every < max(each.steps for each in asked.values()) / 100:
        raise InputError("score_every must be at least a hundredth of steps.")
    for path, each in asked.items():  # refuse bad names and settings before any work
        try:
            asked[path] = plan(path, each, resume=True)[0]
        except Exception as error:  # a damaged run, or a crash in a user's code, is that one job's to report
            if isinstance(error, InputError) and not isinstance(error, runs.DamagedCheckpoint):
                raise
    code = list(map(os.path.abspath, sys.path)), cloudpickle.dumps(registry.snapshot())
    jobs = [Job(path, each, counts, score_every, *code) for path, each in asked.items()]
    pending = [job for job in jobs if not job.finished()]
    if pending and executor == "slurm" and not submitit.SlurmExecutor.affinity() > 0:
        raise InputError("Slurm's commands were not found on this machine. Leave the executor at local.")
    with tqdm(total=len(jobs), initial=len(jobs) - len(pending), unit="run", disable=not progress) as bar:
        if executor == "local":
            _run_locally(pending, workers or max(available_cores() // config.threads, 1), bar)
        elif pending:
            _run_on_slurm(pending, folder, {"array_parallelism": workers or MAX_RUNS, **(slurm or {})}, bar)
    with FileLock(folder / ".tables"):  # another sweep into this folder may end at the same time
        study = Study.of_folder(folder, asked, counts)
        study.write(folder)
    return study.scores[study.scores.run.isin([path.name for path in asked])].reset_index(drop=True)


def _grid(
    config: Config, methods: Sequence[str], seeds: Sequence[int], vary: Mapping[str, Sequence[Any]]
) -> dict[str, Config]:
    """The settings of each run, under the name of its folder."""
    axes = dict(sorted(flatten(vary)))
    for key, values in axes.items():
        if key in NOT_COMPARED:
            raise InputError(
                f"{key} cannot be varied: a sweep takes methods and seeds, and varies what they learn from."
            )
        if isinstance(values, str) or not isinstance(values, Collection) or not len(values):
            raise InputError(f"vary needs a list of one or more values for {key}; got {values!r}.")
    if math.prod(map(len, (seeds, methods, *axes.values()))) > MAX_RUNS:
        raise InputError(f"methods x seeds x varied values is over the limit of {MAX_RUNS:,} runs.")
    grid = {}
    for seed, method, *values in itertools.product(seeds, methods, *axes.values()):
        each = config.override(
            {"perception": registry.METHODS.spelling(method), "seed": seed, **dict(zip(axes, values, strict=True))}
        )
        varied = "".join(f",{key}={_in_a_name(each.flat().get(key, 0))}" for key in axes)
        if len(varied) > 150:
            varied = f"{varied[:140]}-{zlib.crc32(varied.encode()):08x}"
        grid[f"{each.perception}{varied}_seed{seed}"] = each
    return grid


def _in_a_name(value: Any) -> str:
    """A setting's value as part of a folder's name. Different values give different text."""
    if isinstance(value, tuple | list):
        return "+".join(map(_in_a_name, value))
    text = str(cell(value))
    safe = re.sub(r"[^a-z0-9_.-]", "_", text.lower())
    return text if safe == text else f"{safe[-30:]}-{zlib.crc32(text.encode()):08x}"


def _run_locally(jobs: Sequence[Job], workers: int, bar: tqdm) -> None:
    children: list[subprocess.Popen[bytes]] = []
    stopping = threading.Event()

    def run(job: Job) -> None:
        job.folder.mkdir(parents=True, exist_ok=True)
        with (job.folder / "log.txt").open("ab") as log:
            command = [sys.executable, "-m", __name__]
            child = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=log, stderr=log, start_new_session=True)
        children.append(child)
        assert child.stdin is not None
        with contextlib.suppress(BrokenPipeError, ValueError), child.stdin:
            if not stopping.is_set():
                child.stdin.write(cloudpickle.dumps(job))
                child.stdin.flush()
                child.wait()
        if child.wait() and not stopping.is_set():
            job.record_crash(f"The process ended with code {child.returncode}; see log.txt.")

    pool = ThreadPoolExecutor(workers)
    try:
        for future in as_completed([pool.submit(run, job) for job in jobs]):
            future.result()
            bar.update()
    finally:
        stopping.set()
        for child in children:
            if child.stdin:
                child.stdin.close()  # it saves, and stops
        pool.shutdown(cancel_futures=True)


def _run_on_slurm(jobs: Sequence[Job], folder: Path, options: Mapping[str, Any], bar: tqdm) -> None:
    executor = submitit.SlurmExecutor(folder / "slurm", max_num_timeout=100)
    defaults = {"job_name": "watchstep", "time": 24 * 60, "cpus_per_task": jobs[0].config.threads, "mem": "8G"}
    try:
        executor.update_parameters(**{**defaults, **options})
        submitted = dict(zip(executor.submit_array(jobs), jobs, strict=True))
    except (ValueError, submitit.core.utils.FailedJobError) as error:
        raise InputError(f"Slurm did not take the jobs: {error}") from None
    for handle in submitit.helpers.as_completed(list(submitted), poll_frequency=2):
        if error_of_job := handle.exception():
            submitted[handle].record_crash(f"{error_of_job}\nSlurm job {handle.job_id} failed.")
        bar.update()


def _work() -> None:
    """A local worker: run the job that the sweep pipes in, and stop as on Ctrl-C when that pipe closes."""
    job = pickle.load(sys.stdin.buffer)

    def stop_with_the_sweep() -> None:
        os.read(sys.stdin.fileno(), 1)
        signal.raise_signal(signal.SIGTERM)

    threading.Thread(target=stop_with_the_sweep, daemon=True).start()
    job()


if __name__ == "__main__":
    _work()
