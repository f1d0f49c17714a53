"""The critic's observation, and the terms that only it may have. All of it is read from the true terrain."""

from __future__ import annotations

import functools

import torch
from torch import Tensor, nn

from watchstep.config import Config, ObservationConfig
from watchstep.perception import encoding, footing, terms
from watchstep.perception.groups import ObservationGroup
from watchstep.perception.observer import Observation, Observer
from watchstep.perception.sampler import Patches, PatchSampler
from watchstep.perception.terms import observation_term
from watchstep.robot import symmetry
from watchstep.task.state import EnvState

PRIVILEGED = ["foot_contact", "sole_clearance", "tracking_error", "height_scan"]


@observation_term(mirror="feet")
def foot_contact(env: EnvState) -> Tensor:
    """Whether each foot is down."""
    return env.foot_contact


@observation_term(scale=4, mirror=symmetry.pairs(2, symmetry.Permutation([0, 2, 1, 4, 3], [1] * 5)))
def sole_clearance(env: EnvState) -> Tensor:
    """The heights of five points of each sole over the terrain, within 25 cm."""
    return env.sole_clearance.clamp(-0.25, 0.25)


@observation_term(scale=4, mirror=symmetry.COMMAND)
def tracking_error(env: EnvState) -> Tensor:
    """The filtered errors in velocity that the rewards use."""
    return env.tracking_error


def _scan_mirror(config: Config) -> symmetry.Permutation:
    points = _scan_points(config.observation, torch.device("cpu"))
    return symmetry.cells(torch.cat([points.x[0], points.y[0]]), encoding.CHANNELS[config.observation.encoding])


@observation_term(mirror=_scan_mirror)
def height_scan(env: EnvState) -> Tensor:
    """A grid of `observation.critic_cells` around the base, encoded as the actor's patches are."""
    points = _scan_points(env.config.observation, env.command.device)
    scan = points._replace(heights=env.height_map(points.x[0], points.y[0])[:, None])
    return encoding.encode(scan, env.config.observation.encoding, env.lower_foot_height)


@functools.lru_cache(maxsize=8)
def _scan_points(settings: ObservationConfig, device: torch.device) -> Patches:
    with torch.inference_mode(False):
        sampler = PatchSampler(settings.critic_cells, settings.critic_cells, settings.critic_resolution).to(device)
        return sampler(lambda x, y: x, torch.zeros(1, 1, 2, device=device))


class CriticObserver(nn.Module):
    """The terms of `observation.critic`, and then the hints. An actor that is told of the footing implies those."""

    def __init__(self, config: Config, example: EnvState) -> None:
        super().__init__()
        names = terms.chosen("observation.critic", config.observation.critic, terms.default_actor(config) + PRIVILEGED)
        self.terms = ObservationGroup(names, example, terms.normalisation(config))
        self.hints = config.observation.hints

    def forward(self, env: EnvState, history: Tensor, observer: Observer, actor: Observation) -> tuple[Tensor, Tensor]:
        """Return the observation and the next history."""
        values, history = self.terms(env, history)
        values = self.terms.for_network(values, env.mirrored)
        if self.hints or observer.footing:
            values = torch.cat([values, observer.hints(env, actor)], dim=1)
        return values, history

    def mirror(self, observer: Observer) -> symmetry.Mirror:
        """The mirror of the observation, for a policy without a clock."""
        hints = [symmetry.pairs(2, symmetry.XY), footing.MIRROR] if self.hints or observer.footing else []
        return symmetry.Mirror(self.terms.mirror.permutation, *hints)
