"""The actor's observation. Training, evaluation and the exported graph all run this one module."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from watchstep.config import Config
from watchstep.perception import encoding, footing, terms, views
from watchstep.perception.groups import ObservationGroup
from watchstep.perception.sampler import HeightSource, Patches, PatchSampler, grid_offsets
from watchstep.perception.sensors import Sensors, standing_sensors
from watchstep.robot import symmetry
from watchstep.robot.actions import ActionTerm


class Observation(NamedTuple):
    """One step's observation of N environments."""

    actor: Tensor  # [N, size]: the terms, the patches' xy, the footing, and the cells [K, channels, P]
    fpm_inputs: Tensor  # [N, D]
    history: Tensor  # [N, history_size], for the next step
    centres: Tensor  # [N, K, 2], all the points that the method gives; mirrored in the clock's second half
    patches: Patches | None  # likewise


class Observer(nn.Module):
    """Builds the actor's observation from the sensors: its terms, and the map where the method looks."""

    own_cells: Tensor

    def __init__(self, config: Config) -> None:
        super().__init__()
        settings, example = config.observation, standing_sensors(config)
        self.encoding, self.channels = settings.encoding, encoding.CHANNELS[settings.encoding]
        self.actions = ActionTerm(config)
        actor_terms = terms.chosen("observation.actor", settings.actor, terms.default_actor(config))
        fpm_terms = terms.chosen("observation.fpm", settings.fpm, terms.default_fpm(config))
        self.terms = ObservationGroup(actor_terms, example, terms.normalisation(config))
        self.fpm_terms = ObservationGroup(fpm_terms, example)
        self.history_size = self.terms.history_size + self.fpm_terms.history_size
        self.view = views.build(config, self.fpm_terms)
        self.sampler = PatchSampler(self.view.offsets(), settings.map_cells, settings.resolution)
        self.located = 0 if isinstance(self.view, views.WholeMap) else self.view.count
        self.cells = self.view.count * self.channels * self.sampler.offsets.shape[1]
        anticipates = self.view.anticipates and self.located == 2
        self.planner = footing.Footing(settings.resolution, footing.SEARCH if settings.footing else footing.HINT_SEARCH)
        self.footing = settings.footing and anticipates  # whether the actor gets the planner's values
        self.background = None
        if settings.hints and not anticipates:
            self.background = views.Background(config, self.fpm_terms, self.view)
        if self.footing or settings.hints:
            # Each cell is read once: first those searched, and then any others of the method's own patch.
            own, cells = self.view.offsets().tolist() * self.footing, grid_offsets(*self.planner.search).tolist()
            cells += [cell for cell in own if cell not in cells]
            self.search = PatchSampler(torch.tensor(cells), settings.map_cells, settings.resolution)
            self.register_buffer("own_cells", torch.tensor([cells.index(cell) for cell in own]), persistent=False)
        self.size = self.terms.size + len(self.footholds_mirror().order) + self.cells

    @property
    def predictor(self) -> views.View:
        """The view whose foothold model, if any, is refitted in training."""
        return self.background if self.background and self.view.fpm is None else self.view

    def forward(self, sensors: Sensors, history: Tensor, fpm_sensors: Sensors | None = None) -> Observation:
        """Observe. `fpm_sensors`, if given, are what the foothold model reads in place of the actor's."""
        known: dict[str, Tensor] = {}
        actor_history, fpm_history = history[:, : self.terms.history_size], history[:, self.terms.history_size :]
        values, actor_history = self.terms(sensors, actor_history, known)
        if fpm_sensors is None or self.predictor.fpm is None:
            fpm_sensors, (inputs, fpm_history) = sensors, self.fpm_terms(sensors, fpm_history, known)
        else:
            inputs, fpm_history = self.fpm_terms(fpm_sensors, fpm_history)
        centres = self.view.centres(views.Body(fpm_sensors, inputs, self.fpm_terms.mirror))
        parts, patches = [self.terms.for_network(values, sensors.mirrored)], None
        if self.view.count:
            looked_at, source = centres[:, -self.view.count :], self._map(sensors)
            searched = self._search(source, looked_at) if self.footing else None
            if searched is not None:
                own = searched.gather(2, self.own_cells.expand(*searched.shape[:2], -1))
            patches = self.sampler(source if searched is None else lambda x, y: own, looked_at)
            parts += [self._located(looked_at)] if self.located else []
            parts += [self._planned(sensors, looked_at, searched)] if searched is not None else []
            parts.append(self.encode(patches, sensors))
        history = torch.cat([actor_history, fpm_history], dim=1) if self.history_size else history
        return Observation(torch.cat(parts, dim=1), inputs, history, centres, patches)

    def hints(self, truth: Sensors, observation: Observation) -> Tensor:
        """The predicted footholds, and the planner's values there on the true terrain: for training alone."""
        centres = observation.centres
        if self.background:
            centres = self.background.centres(views.Body(truth, observation.fpm_inputs, self.fpm_terms.mirror))
        searched = self._search(self._map(truth), centres[:, -2:])
        return torch.cat([self._located(centres[:, -2:]), self._planned(truth, centres[:, -2:], searched)], dim=1)

    def encode(self, patches: Patches, sensors: Sensors) -> Tensor:
        return encoding.encode(patches, self.encoding, sensors.lower_foot_height).flatten(1)

    def footholds_mirror(self) -> symmetry.Permutation:
        """The mirror of the patches' xy, and of the footing if the actor has it."""
        return symmetry.joined([symmetry.pairs(self.located, symmetry.XY), *([footing.MIRROR] if self.footing else [])])

    def mirror(self) -> symmetry.Mirror:
        """The mirror of `Observation.actor`, for a policy without a clock."""
        cells = symmetry.pairs(self.view.count, symmetry.cells(self.sampler.offsets, self.channels))
        return symmetry.Mirror(self.terms.mirror.permutation, self.footholds_mirror(), cells)

    def _snapped(self, centres: Tensor) -> Tensor:
        return (centres / self.sampler.resolution).round() * self.sampler.resolution

    def _located(self, centres: Tensor) -> Tensor:
        """The paper gives the actor the prediction itself. The snapped point says exactly where the cells are."""
        return (centres if self.encoding == "base" else 2 * self._snapped(centres)).flatten(1)

    def _planned(self, sensors: Sensors, centres: Tensor, searched: Tensor) -> Tensor:
        heights, command = searched[..., : math.prod(self.planner.search)], views.mirrored_command(sensors)
        return self.planner(heights, centres - self._snapped(centres), sensors.lower_foot_height(), command)

    def _map(self, sensors: Sensors) -> HeightSource:
        """The map, in the mirror where the clock says so."""
        side = symmetry.side(sensors.mirrored)[:, None]
        return lambda x, y: sensors.height_map(x, y * side)

    def _search(self, source: HeightSource, centres: Tensor) -> Tensor:
        x, y = self.search.points((centres / self.search.resolution).round())
        return source(x.flatten(1), y.flatten(1)).reshape(x.shape)
