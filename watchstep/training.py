"""`train`: co-training into a run folder, from the start or from where it stopped."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout
from tqdm.auto import tqdm

from watchstep.config import Config
from watchstep.errors import InputError
from watchstep.files import write_atomically
from watchstep.learning import runs
from watchstep.learning.learner import Learner
from watchstep.learning.metrics import MetricsLog
from watchstep.learning.networks import Policy
from watchstep.perception import views
from watchstep.process import deferred_interrupt, thread_count, torch_threads
from watchstep.sim.mujoco.env import MujocoEnv
from watchstep.task.curriculum import Curriculum
from watchstep.task.task import Task
from watchstep.terrain import catalog
from watchstep.terrain.height_map import HeightMap

MAY_CHANGE_ON_RESUME = {"steps", "threads", "checkpoint_every_s"}
Callback = Callable[[Mapping[str, float]], None]


def train(
    out: str | Path, config: Config | None = None, *, resume: bool = False, progress: bool = True,
    on_iteration: Callback | None = None, **overrides: Any,
) -> runs.Run:  # fmt: skip
    """Co-train a policy and its foothold model, and return the finished run.

    An interrupt saves the run at the end of the current iteration, and is then raised as usual.

    Args:
        out: the run folder.
        config: the settings. By default the `lab` preset or, when resuming, the run's own.
        resume: continue the run in `out`, if there is one, up to a total of `steps`.
        progress: whether to show a progress bar.
        on_iteration: called with each new row of `metrics.csv`.
        overrides: settings to change, such as `steps=2_000_000` or `ppo={"robots": 256}`.
    """
    folder = Path(out).expanduser()
    if not folder.is_dir():
        plan(folder, config, resume, overrides)  # refuse bad input before the folder is made
    with _exclusive(folder):
        config, saved, height_map = plan(folder, config, resume, overrides)
        if saved is None or saved["env_steps"] < config.steps or not (folder / "config.yaml").exists():
            with start_learner(config, height_map) as learner:
                if saved is not None:
                    learner.load_state_dict(saved)
                del saved
                runs.save_checkpoint(folder, learner.state_dict())  # first, so that whatever else is left can resume
                write_atomically(folder / "config.yaml", config.to_yaml().encode())
                _learn(learner, folder, progress, on_iteration)
    return runs.load(folder)


@contextmanager
def start_learner(config: Config, height_map: HeightMap | None = None) -> Iterator[Learner]:
    """A new learner on MuJoCo. The caller's random state and thread count come back when the block ends."""
    with torch.random.fork_rng(devices=[]), torch_threads(thread_count(config.threads)):
        torch.default_generator.manual_seed(config.seed)
        policy = Policy(config)
        # The task's stream must differ from the global one, which draws the actions.
        task = Task(config, policy.observer, Curriculum(config, height_map), seed=config.seed + 2**31)
        with MujocoEnv(task) as env:
            yield Learner(env, policy)


def plan(
    folder: Path, config: Config | None, resume: bool, overrides: Mapping[str, Any] | None = None
) -> tuple[Config, dict[str, Any] | None, HeightMap | None]:
    """Return the settings to train with, the checkpoint to continue from, and the user's terrain."""
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file; a run needs a folder.")
    found = runs.checkpoints(folder)
    if not found and any((folder / name).exists() for name in ("config.yaml", "metrics.csv")):
        raise InputError(
            f"{folder} has a config.yaml or a metrics.csv but no checkpoint to --resume from. Choose another folder."
        )
    if found and not resume:
        raise InputError(
            f"{folder} already holds a run. Continue it with --resume (resume=True), or choose another folder."
        )
    saved = runs.read_checkpoint(found[-1]) if found else None
    stored = Config().override(saved["config"]) if saved else None
    if config is None and (folder / "config.yaml").exists():
        config = Config.load(folder / "config.yaml")
    config = (config or stored or Config()).override(overrides or {})
    views.method(config.perception)
    catalog.resolve([name for name in config.terrain.kinds if name.lower() != "file"])
    if saved and stored:
        if "env" not in saved:
            raise InputError(f"{folder} holds a published policy, without the state that --resume needs.")
        before = stored.flat()
        for key, value in config.flat().items():
            if value != before[key] and key not in MAY_CHANGE_ON_RESUME:
                raise InputError(
                    f"The run in {folder} has {key} = {before[key]}, and cannot resume with {value}. "
                    "Choose another folder for other settings."
                )
    if not config.terrain.file:
        return config, saved, None
    if saved:
        return config, saved, HeightMap(saved["height_map"].numpy(), config.terrain.cell_size)
    return config, saved, HeightMap.from_config(config.terrain)


@contextmanager
def _exclusive(folder: Path) -> Iterator[None]:
    folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder / ".lock")
    try:
        lock.acquire(blocking=False)
    except Timeout:
        raise InputError(f"Another process is training in {folder}.") from None
    try:
        yield
    finally:
        lock.release()


def _learn(learner: Learner, folder: Path, progress: bool, on_iteration: Callback | None) -> None:
    config = learner.config
    total = -(-config.steps // config.steps_per_iteration) * config.steps_per_iteration
    bar = tqdm(
        total=total, initial=learner.env_steps, unit="step", unit_scale=True, disable=not progress, mininterval=1
    )
    with (
        deferred_interrupt() as interrupt,
        bar,
        closing(MetricsLog(folder, learner.columns, learner.ppo.iteration)) as log,
    ):
        saved_at = time.monotonic()
        while learner.env_steps < total and not interrupt.is_set():
            row = learner.iterate()
            log.write(row)
            bar.set_postfix(reward=f"{row['mean_reward']:.2f}", level=f"{row['terrain_level']:.2f}", refresh=False)
            bar.update(config.steps_per_iteration)
            if time.monotonic() - saved_at >= config.checkpoint_every_s:
                log.sync()
                runs.save_checkpoint(folder, learner.state_dict())
                saved_at = time.monotonic()
            if on_iteration:
                with torch.random.fork_rng(devices=[]):
                    on_iteration(row)
        log.sync()
        runs.save_checkpoint(folder, learner.state_dict())
