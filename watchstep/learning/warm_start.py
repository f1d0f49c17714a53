"""Starting a new run from earlier work: another run's networks (`init`), or a fitted foothold model (`fpm.file`)."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from watchstep import registry
from watchstep.config import Config, FpmConfig
from watchstep.errors import InputError
from watchstep.learning import runs
from watchstep.learning.policy import Policy
from watchstep.learning.runner import Runner
from watchstep.perception.groups import Layout
from watchstep.perception.model import FootholdModel, model_class
from watchstep.terrain.catalog import has_met_unseen

FROM_FPM_FILE = ("observation.fpm", "fpm.class_name", "fpm.hidden")
"""The settings that a fitted model brings with it."""
SHAPING = ("perception", "observation.", "ppo.hidden", "robot.model", "robot.driven", "robot.pace")
"""The settings that can change a network's shape."""
GENTLE_RATE = 1e-4
"""The rate to start from where the source's is not stored. A trained policy does not survive the usual one."""

log = logging.getLogger("watchstep")


def inherited_config(init: str | Path) -> Config:
    """The settings of the run `init`, but for its length and the machine that it ran on."""
    defaults = Config().flat()
    return runs.inspect(init)[0].config.override({key: defaults[key] for key in runs.MAY_CHANGE_ON_RESUME})


def with_inherited_settings(config: Config, stored: Config | None) -> Config:
    """`config` with the settings that follow from its `init` and its `fpm.file`. A `stored` run has them already."""
    if config.init:
        met_unseen = stored.terrain.met_unseen if stored else None
        stored = stored or runs.inspect(config.init)[0].config
        config = config.override(
            {"terrain.met_unseen": has_met_unseen(stored.terrain) if met_unseen is None else met_unseen}
        )
    if not config.fpm.file:
        return config
    if stored and stored.fpm.file == config.fpm.file:
        return config.override({key: stored.flat()[key] for key in FROM_FPM_FILE})
    model, present, defaults = read_fpm(config.fpm.file), config.flat(), (stored or Config()).flat()
    assert model.layout is not None
    brought = dict(
        zip(FROM_FPM_FILE, (tuple(model.layout.terms), model.config.class_name, model.config.hidden), strict=True)
    )
    for key, value in brought.items():
        if present[key] not in (value, defaults[key]):
            raise InputError(f"{config.fpm.file} brings its own {key}, {value!r}. Leave that setting out.")
    return config.override(brought)


def read_fpm(file: str) -> FootholdModel:
    """The model in a file of `FootholdModel.save` or of a Lightning Trainer, or in a run. No code in it is run."""
    path = runs.folder_of(file)
    if not path.exists():
        raise InputError(f"There is no foothold model at {file}.")
    saved = runs.read_tensors(path) if path.is_file() else {"format_version": 0}
    if isinstance(saved, dict) and "format_version" in saved:
        return runs.load(file).fpm
    if not isinstance(saved, dict) or not saved.get("layout"):
        raise InputError(
            f"{file} is not a foothold model that names its inputs. Make one with `fit_fpm` or "
            "`FootholdModel.for_samples`, and write it with its `save` or with the Trainer's `save_checkpoint`."
        )
    registry.require(saved["user_parts"], file)
    arguments = dict(saved["hyper_parameters"])
    config = FpmConfig(**arguments.pop("config") | {"class_name": saved["class_name"]})
    with torch.random.fork_rng(devices=[]):
        model = model_class(config)(arguments["inputs"], arguments["horizon"], config=config)
    if other := [name for name, value in arguments.items() if model.hparams.get(name) != value]:
        raise InputError(
            f"{file} was made with {other[0]} = {arguments[other[0]]!r}, which a run cannot store. Make that the "
            "default of a subclass."
        )
    model.name_inputs(Layout(**saved["layout"]))
    _load(model, saved["state_dict"], f"{file} does not fit the class {type(model).__name__} as it is now")
    return model.eval()


def load_policy(policy: Policy) -> bool:
    """Give a new policy the weights that its config names. Returns whether its foothold model must be fitted anew."""
    config, view, refit = policy.config, policy.observer.view, False
    source = runs.load(config.init) if config.init else None
    if source:
        _load(policy.actor, source.policy.actor.state_dict(), _misfit(config, source.config, "actor"))
        if source.config.perception == config.perception and view.fpm is None:
            view.load_state_dict(source.policy.observer.view.state_dict())
    if config.fpm.file and view.fpm is None:
        raise InputError(f"The method {config.perception!r} has no foothold model to take from {config.fpm.file}.")
    if view.fpm is None:
        ours, theirs = policy.observer.background, source.policy.observer.predictor if source else None
        if ours and ours.fpm is not None and theirs and theirs.fpm is not None and _takes_over(ours.fpm, theirs.fpm):
            ours.fitted.copy_(theirs.fitted)
        return False
    if config.fpm.file and not (source and source.config.fpm.file == config.fpm.file):
        model = read_fpm(config.fpm.file)
        if not _takes_over(view.fpm, model):
            raise InputError(
                f"{config.fpm.file} is a model of horizon {model.horizon} on {len(model.mean)} inputs. With these "
                f"settings {config.perception} needs a horizon of {view.fpm.horizon}, and those terms have "
                f"{len(view.fpm.mean)} values."
            )
        view.fitted.fill_(True)
    elif source:
        theirs = source.policy.observer.view
        refit = theirs.fpm is None or not _takes_over(view.fpm, theirs.fpm)
        view.fitted.fill_(not refit and bool(theirs.fitted))
    return refit


def apply(runner: Runner) -> None:
    """Start a new run from its `init` and its `fpm.file`, if it has them."""
    config, ppo = runner.config, runner.ppo
    if load_policy(runner.policy) and ppo.refitter:
        if not runner.workers.index:
            log.warning(
                f"The foothold model of {config.init} is of another kind. Yours is fitted on the first rollouts."
            )
        ppo.refitter.early = True
    if config.init:
        source, saved = runs.inspect(config.init)
        if "critic_state_dict" in saved:
            _load(ppo.critic, saved["critic_state_dict"], _misfit(config, source.config, "critic"))
        rate = (
            saved["optimizer_state_dict"]["param_groups"][0]["lr"] if "optimizer_state_dict" in saved else GENTLE_RATE
        )
        ppo.learning_rate = rate if config.ppo.learning_rate == source.config.ppo.learning_rate else ppo.learning_rate
        runner.earlier_steps = saved["earlier_steps"] + saved["env_steps"]
        runner.restart_at(saved)
        runner.spread_episodes()
    elif config.fpm.file:
        runner.env.observe()


def _takes_over(ours: FootholdModel, theirs: FootholdModel) -> bool:
    """Load another model's weights, and return whether ours then predicts the same from the same terms."""
    shapes = [{name: value.shape for name, value in model.state_dict().items()} for model in (ours, theirs)]
    if (shapes[0], ours.layout, ours.horizon) != (shapes[1], theirs.layout, theirs.horizon):
        return False
    ours.load_state_dict(theirs.state_dict())
    inputs = theirs.mean + theirs.std * torch.randn(64, len(theirs.mean), generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        return torch.allclose(ours(inputs.to(ours.mean.device)).cpu(), theirs(inputs), atol=1e-4)


def _load(module: torch.nn.Module, weights: Mapping[str, Any], problem: str) -> None:
    try:
        module.load_state_dict(weights)
    except RuntimeError:
        raise InputError(f"{problem}.") from None


def _misfit(config: Config, source: Config, network: str) -> str:
    changed = [key for key in runs.changed_settings(source, config) if key.startswith(SHAPING)]
    return f"The {network} of {config.init} has another shape, since these settings differ: {', '.join(changed)}"
