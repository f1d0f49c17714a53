"""`train`: co-training into a run folder, from the start or from where it stopped."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from filelock import FileLock, Timeout
from tqdm.auto import tqdm

from watchstep import registry
from watchstep.config import STORED_ROBOT, Config
from watchstep.errors import InputError
from watchstep.evaluation.episodes import set_aside_after
from watchstep.files import write_output
from watchstep.learning import ranks, runs, user_parts, warm_start
from watchstep.learning.metrics import MetricsLog
from watchstep.learning.policy import Policy
from watchstep.learning.runner import Runner, new_policy, new_task
from watchstep.learning.workers import Workers, worker_count
from watchstep.perception import views
from watchstep.process import deferred_interrupt, keep_freed_memory, torch_threads
from watchstep.robot import g1, read_robot, robot_of
from watchstep.settings import flatten
from watchstep.sim import open_env, require_sim
from watchstep.task.curriculum import Curriculum
from watchstep.terrain.height_map import HeightMap

Callback = Callable[[Mapping[str, float]], None]

logger = logging.getLogger(__name__)


def train(
    out: str | Path,
    config: Config | None = None,
    *,
    resume: bool = False,
    progress: bool = True,
    on_iteration: Callback | None = None,
    stop_at: int | None = None,
    imports: str | Sequence[str] = (),
    **overrides: Any,
) -> runs.Run:
    """Co-train a policy and its foothold model, and return the finished run.

    An interrupt saves the run at the end of the current iteration, and is then raised as usual. Under
    torchrun, every process calls this with the same arguments, and the first one writes the folder.

    Args:
        out: the run folder.
        config: the settings. By default the run's own when resuming, those of `init`, or else the `lab` preset.
        resume: continue the run in `out`, if there is one, up to a total of `steps`.
        progress: whether to show a progress bar, and to say so when there is no run to resume.
        on_iteration: called with each new row of `metrics.csv`.
        stop_at: pause after this many steps, leaving the run unfinished.
        imports: modules of yours to import first, as `--import` does.
        overrides: settings to change, such as `steps=2_000_000` or `ppo={"robots": 256}`. `init=RUN` starts from
            another run's networks, levels and settings, and `fpm=FILE` takes a fitted foothold model.
    """
    import_named(imports, overrides)
    if out == "pretrained":
        raise InputError(
            "The word pretrained names the packaged run, which cannot be trained further. Choose another folder."
        )
    folder = Path(out).expanduser()
    with ranks.joined(), ExitStack() as stack:

        def prepare() -> tuple[Config, dict[str, Any] | None, HeightMap | None]:
            if not folder.is_dir():
                plan(folder, config, resume, overrides)  # refuse bad input before the folder is made
            stack.enter_context(_exclusive(folder))
            return plan(folder, config, resume, overrides)

        config, saved, height_map = ranks.on_first(prepare)
        if resume and saved is None and progress and ranks.rank() == 0:
            print(f"There is no run to resume in {out}: starting a new one.", flush=True)
        steps = min(stop_at or config.steps, config.steps)
        unwritten = ranks.on_first(lambda: not (folder / "config.yaml").exists())
        if saved is None or saved["env_steps"] < steps or unwritten:
            runner = stack.enter_context(start_runner(config, height_map, fork=True))
            if saved is not None:
                runner.everywhere(Runner.load, saved)
            else:
                runner.everywhere(warm_start.apply)
                _check_exportable(runner)
            del saved
            _learn(runner, folder, steps, progress, on_iteration)
        return ranks.on_first(lambda: runs.load(folder))


@contextmanager
def start_runner(config: Config, height_map: HeightMap | None = None, fork: bool = False) -> Iterator[Runner]:
    """A new runner on the config's simulator. The caller's random state and threads come back afterwards.

    With `fork`, workers share out the environments, where that pays. An attention encoder's update takes far longer
    than the physics, and spreads over threads by itself.
    """
    device, threads = ranks.device(config.device), ranks.threads(config.threads)
    keep_freed_memory()
    with torch.random.fork_rng(devices=[] if device == "cpu" else [device]), torch_threads(1):
        policy, terrain = new_policy(config), Curriculum(config, height_map)
        fork = fork and ranks.count() == 1 and policy.observer.view.encoder in ("mlp", "cnn")
        workers = Workers(worker_count(config, threads) if fork else 1)
        with workers.forked(), torch_threads(threads if workers.count == 1 else 1):
            terrain.keep(slice(workers.index, None, workers.count))
            task = new_task(policy, terrain, device if config.sim == "isaac" else "cpu", workers.index)
            with open_env(task, threads // workers.count) as env:
                torch.manual_seed(config.seed + ranks.rank())
                runner = Runner(env, policy, device, workers)
                if workers.index:
                    workers.serve(runner)
                yield runner


def plan(
    folder: Path, config: Config | None, resume: bool, overrides: Mapping[str, Any] | None = None
) -> tuple[Config, dict[str, Any] | None, HeightMap | None]:
    """Return the settings to train with, the checkpoint to continue from, and the user's terrain."""
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file; a run needs a folder.")
    found = runs.checkpoints(folder)
    if not found and any((folder / name).exists() for name in ("config.yaml", "metrics.csv")):
        raise runs.DamagedCheckpoint(
            f"{folder} has a config.yaml or a metrics.csv but no checkpoint to --resume from. Choose another folder."
        )
    if found and not resume:
        raise InputError(
            f"{folder} already holds a run. Continue it with --resume (resume=True), or choose another folder."
        )
    run, saved = runs.inspect(folder) if found else (None, None)
    if saved:
        user_parts.require(saved, f"The run in {folder}", training=True)
    config = (config or (resumed_config(run) if run else base_config(overrides or {}))).override(overrides or {})
    config = config.override({"perception": registry.METHODS.spelling(config.perception)})
    config = warm_start.with_inherited_settings(config, run.config if run else None)
    config = _with_robot(config, run)
    user_parts.check_names(config)
    require_sim(config.sim)
    ranks.device(config.device)
    if not saved:
        with torch.random.fork_rng(devices=[]):
            policy = Policy(config)
            views.check(policy.observer.view, policy.observer.fpm_terms)
            warm_start.load_policy(policy)
    if saved:
        runs.check_resumable(saved, config, f"The run in {folder}")
    if not config.terrain.file:
        return config, saved, None
    if saved:
        return config, saved, _resumed_terrain(saved["height_map"].numpy(), config, folder)
    return config, saved, HeightMap.from_config(config.terrain)


def base_config(overrides: Mapping[str, Any]) -> Config:
    """The settings that a new run's `overrides` change: those of its `init`, or the `lab` preset."""
    init = dict(flatten(overrides)).get("init")
    return warm_start.inherited_config(init) if init else Config()


def import_named(modules: str | Sequence[str], overrides: Mapping[str, Any]) -> None:
    """Import the user's `modules`, and that of a `fpm.class_name` which the caller has named just now."""
    registry.import_modules(modules)
    class_name = dict(flatten(overrides)).get("fpm.class_name")
    if isinstance(class_name, str) and ":" in class_name and class_name not in registry.FOOTHOLD_MODELS:
        registry.import_modules(class_name.partition(":")[0])


def _check_exportable(runner: Runner) -> None:
    """Export an untrained policy that has a user's code in it, so that a failure does not wait for the run's end."""
    if user_parts.in_policy(runner.config):
        from watchstep.exporting import policy_file

        with torch.random.fork_rng(devices=[]):
            policy = Policy(runner.config).eval()
            policy.load_state_dict(runner.policy.state_dict())
            policy.observer.view.fitted.fill_(True)  # so that the foothold model is checked too
            policy_file(policy, env_steps=0)


def resumed_config(run: runs.RunInfo) -> Config:
    """The checkpoint's settings, with those that may change on resuming as the folder's `config.yaml` has them."""
    path = run.folder / "config.yaml"
    if not path.exists():
        return run.config
    try:
        written = Config.load(path, base=run.config)
    except InputError as error:
        logger.warning("%s The run keeps its checkpoint's settings.", error)
        return run.config
    for key, (stored, edited) in runs.changed_settings(run.config, written).items():
        logger.warning("%s has %s = %s, which cannot change on resuming. The run keeps %s.", path, key, edited, stored)
    return run.config.override({key: written.flat()[key] for key in runs.MAY_CHANGE_ON_RESUME})


def _with_robot(config: Config, run: runs.RunInfo | None) -> Config:
    """`config` with its robot's description. A run has its own, whose files may be gone but must not have changed."""
    model = config.robot.model
    if model in g1.VARIANTS:
        return config
    if not run or run.config.robot.model != model:
        return config.override({STORED_ROBOT: config.robot.description or read_robot(model).to_json()})
    source = stored = robot_of(run.config.robot).source
    with suppress(InputError):
        source = read_robot(model).source
    if source != stored:
        raise InputError(
            f"The robot of {model} has changed since the run in {run.folder} began. Choose another folder to train "
            "the new robot, or move the file away to resume with the old."
        )
    return config.override({STORED_ROBOT: run.config.robot.description})


def _resumed_terrain(heights: np.ndarray, config: Config, folder: Path) -> HeightMap:
    """The checkpoint's heights. The terrain file may be gone, but must not hold others."""
    try:
        current = HeightMap.from_config(config.terrain).heights
    except InputError as error:
        logger.warning("%s The run keeps the heights in its checkpoint.", error)
        current = heights
    if current.shape != heights.shape or not np.allclose(current, heights, rtol=0, atol=1e-5, equal_nan=True):
        raise InputError(
            f"The terrain file {config.terrain.file} has changed since the run in {folder} began. Choose another "
            "folder to train on the new heights, or move the file away to resume on the old."
        )
    return HeightMap.stored(heights, config.terrain)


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


def _learn(runner: Runner, folder: Path, steps: int, progress: bool, on_iteration: Callback | None) -> None:
    config, first = runner.config, ranks.rank() == 0
    stride = config.steps_per_iteration * ranks.count()
    total = runner.env_steps + -((runner.env_steps - steps) // stride) * stride
    if ranks.count() > 1:
        runner.ppo.broadcast_parameters()
    with ExitStack() as stack:
        interrupt = stack.enter_context(deferred_interrupt())
        if not first:
            while runner.env_steps < total and not ranks.any_of(interrupt.is_set()):
                runner.everywhere(Runner.iterate)
            return
        set_aside_after(folder, runner.env_steps)
        runs.save_checkpoint(folder, runner.everywhere(Runner.save))  # first, so that whatever else is left can resume
        write_output(folder / "config.yaml", config.to_yaml().encode())
        log = stack.enter_context(closing(MetricsLog(folder, runner.columns, runner.iteration)))
        bar = stack.enter_context(
            tqdm(
                total=total,
                initial=runner.env_steps,
                unit="step",
                unit_scale=True,
                disable=not progress,
                mininterval=1,
            )
        )
        saved_at = time.monotonic()
        while runner.env_steps < total and not ranks.any_of(interrupt.is_set()):
            row = runner.everywhere(Runner.iterate)
            log.write(row)
            bar.set_postfix(reward=f"{row['mean_reward']:.2f}", level=f"{row['terrain_level']:.2f}", refresh=False)
            bar.update(stride)
            if time.monotonic() - saved_at >= config.checkpoint_every_s:
                log.sync()
                runs.save_checkpoint(folder, runner.everywhere(Runner.save))
                saved_at = time.monotonic()
            if on_iteration:
                with torch.random.fork_rng(devices=[]):
                    on_iteration(row)
        log.sync()
        runs.save_checkpoint(folder, runner.everywhere(Runner.save))
