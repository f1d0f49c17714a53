"""Which of a user's terms, methods, terrains and foothold models a run is made of. A checkpoint records them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from watchstep import registry
from watchstep.config import Config
from watchstep.errors import InputError
from watchstep.perception.model import model_class
from watchstep.task import critic, rewards, terminations  # noqa: F401  (they register our own terms)
from watchstep.terrain import catalog

TRAINING_ONLY = (registry.REWARDS.kind, registry.TERRAINS.kind)
"""A run can be evaluated and exported without its parts of these kinds."""


def used_by(config: Config) -> dict[str, list[str]]:
    """The `module:name` of each of the user's parts, by kind."""
    observation = config.observation
    names = [
        (registry.REWARDS, list(rewards.weights(config))),
        (registry.TERMINATIONS, config.episode.terminations),
        (registry.OBSERVATIONS, [*observation.actor, *observation.critic, *observation.fpm]),
        (registry.METHODS, [config.perception]),
        (registry.TERRAINS, list(catalog.resolve([kind for kind in config.terrain.kinds if kind.lower() != "file"]))),
        (registry.FOOTHOLD_MODELS, [config.fpm.class_name] if config.fpm.class_name else []),
    ]
    found = {}
    for parts, used in names:
        spelt = {parts.spelling(name, ["default"]) for name in used if not name.startswith("-")}
        found[parts.kind] = sorted(source for name in spelt if (source := parts.source(name)))
    return {kind: sources for kind, sources in found.items() if sources}


def check_names(config: Config) -> None:
    """Refuse settings that name a part which is not registered."""
    if config.fpm.class_name:
        model_class(config.fpm)
    used_by(config)


def in_policy(config: Config) -> bool:
    """Whether any of the user's code would be in the exported graph."""
    without_critic = used_by(config.override({"observation.critic": "default"}))
    return any(
        parts.kind in without_critic for parts in (registry.OBSERVATIONS, registry.METHODS, registry.FOOTHOLD_MODELS)
    )


def require(saved: Mapping[str, Any], where: object, training: bool = False) -> None:
    """Refuse a checkpoint whose parts are missing or, for `training`, one of whose parts a user has since replaced."""
    if (recorded := saved.get("user_parts")) is None:  # releases up to 0.3 kept no record
        return
    registry.require({kind: x for kind, x in recorded.items() if training or kind not in TRAINING_ONLY}, where)
    for kind, sources in used_by(Config(**saved["config"])).items() if training else ():
        known = [source.partition(":")[2] for source in recorded.get(kind, [])]
        if replaced := [source for source in sources if source.partition(":")[2] not in known]:
            raise InputError(f"{where} was trained with watchstep's own {kind}, which {replaced[0]} has replaced.")
