"""The actor's observation. Training, evaluation and the exported graph all run this one module."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from watchstep.config import Config
from watchstep.perception import encoding, views
from watchstep.perception.footing import MIRROR_SIGNS, SEARCH, Footing
from watchstep.perception.proprioception import Body, Proprioception, Readings
from watchstep.perception.sampler import HeightSource, Patches, PatchSampler, grid_offsets
from watchstep.robot.drive import Drive
from watchstep.robot.mirror import Mirror, mirror_points


class Observation(NamedTuple):
    actor: Tensor  # [N, size]: proprioception, the patches' xy, the footing, then the cells [K, channels, P]
    fpm_inputs: Tensor
    footholds: Tensor  # [N, K, 2], all that the method predicts; mirrored if the clock is in its second half
    patches: Patches | None  # likewise
    footing: tuple[Tensor, ...] = ()  # the patches' xy and the footing, if the actor is told of it


class Observer(nn.Module):
    """Readings and a map in, the actor's observation out. The caller keeps the clock and the last action."""

    in_search: Tensor

    def __init__(self, config: Config) -> None:
        super().__init__()
        seen = config.observation
        self.encoding, self.channels = seen.encoding, encoding.CHANNELS[seen.encoding]
        self.drive = Drive(config)
        self.proprioception = Proprioception(self.drive)
        self.view = views.method(config.perception)(config, self.proprioception.state_size)
        self.sampler = PatchSampler(self.view.offsets(), seen.map_cells, seen.resolution)
        self.located = 0 if isinstance(self.view, views.WholeMap) else self.view.count
        self.cells = self.view.count * self.channels * self.sampler.offsets.shape[1]
        self.size = self.proprioception.size + 2 * self.located + self.cells
        self.footing = None
        if seen.footing and self.view.anticipates and self.located == 2:
            self.footing, self.size = Footing(seen.resolution), self.size + 2 * len(MIRROR_SIGNS)
            # Each cell is read once: first those searched, and then any others of the method's own patch.
            own, cells = self.view.offsets().tolist(), grid_offsets(*SEARCH).tolist()
            cells += [cell for cell in own if cell not in cells]
            self.search = PatchSampler(torch.tensor(cells), seen.map_cells, seen.resolution)
            self.register_buffer("in_search", torch.tensor([cells.index(cell) for cell in own]), persistent=False)

    def forward(
        self, readings: Readings, heights: Tensor | HeightSource, tick: Tensor, last_action: Tensor,
        true_body: Body | None = None,
    ) -> Observation:  # fmt: skip
        """`true_body`, if given, is what the foothold model reads in place of the noisy readings."""
        body = self.proprioception(readings, tick, last_action)
        guide = true_body if true_body is not None and self.view.fpm is not None else body
        footholds = self.view.centres(guide)
        if not self.view.count:
            return Observation(body.proprio, guide.state, footholds, None)
        centres = footholds[:, -self.view.count :]
        source = self.source(heights, tick)
        if self.footing:
            x, y = self.search.points((centres / self.search.resolution).round())
            searched = source(x.flatten(1), y.flatten(1)).reshape(x.shape)
            own = searched.gather(2, self.in_search.expand(*x.shape[:2], -1))
        patches = self.sampler((lambda x, y: own) if self.footing else source, centres)
        # The paper gives the actor the prediction itself. The snapped point says exactly where the cells are.
        where = (centres if self.encoding == "base" else 2 * patches.centres).flatten(1)
        told: tuple[Tensor, ...] = (where,) if self.located else ()
        if self.footing:
            told += (self.footing(searched[..., : SEARCH[0] * SEARCH[1]], centres - patches.centres, body),)
        actor = torch.cat([body.proprio, *told, self.encode(patches, body)], dim=1)
        return Observation(actor, guide.state, footholds, patches, told if self.footing else ())

    def source(self, heights: Tensor | HeightSource, tick: Tensor) -> HeightSource:
        """The map, in the mirror when the clock says so."""
        source, side = self.sampler.source(heights) if isinstance(heights, Tensor) else heights, self.side(tick)
        return lambda x, y: source(x, y * side)

    def encode(self, patches: Patches, body: Body) -> Tensor:
        if self.encoding == "base":
            return encoding.from_base(patches).flatten(1)
        return encoding.from_foot(patches, body.lower_foot_height()).flatten(1)

    def side(self, tick: Tensor) -> Tensor:
        """The factor [N, 1] between y as the networks see it and the true y."""
        return 1 - 2 * self.drive.mirrored(tick)[:, None].float()

    def true_footholds(self, footholds: Tensor, tick: Tensor) -> Tensor:
        """Undo the mirror, so that the left foot's slots come first and y is left."""
        mirror = Mirror(mirror_points(int(footholds.shape[1]), [1, -1])).to(footholds.device)
        return mirror(footholds.flatten(1), self.drive.mirrored(tick)).reshape(footholds.shape)

    def mirror(self) -> Mirror:
        """The exchange of left and right in `Observation.actor`, for a policy without a clock."""
        cells = mirror_cells(self.sampler, self.view.count, self.channels)
        told = self.mirror_footing() or [mirror_points(self.located, [1, -1])]
        return Mirror(self.proprioception.mirror_unclocked.part, *told, cells)

    def mirror_footing(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """The `Mirror` parts for `Observation.footing`."""
        return [mirror_points(2, [1, -1]), mirror_points(2, MIRROR_SIGNS)] if self.footing else []


def mirror_cells(sampler: PatchSampler, patches: int, channels: int) -> tuple[np.ndarray, int]:
    """The `Mirror` part for encoded patches: left and right change places, and each is flipped in y."""
    x, y = sampler.offsets.cpu()
    flipped = ((x[:, None] - x).abs() + (y[:, None] + y).abs()).argmin(1).numpy()
    blocks = mirror_points(patches, [1] * channels)[0]
    return (blocks[:, None] * len(flipped) + flipped).ravel(), 1
