"""The perception methods: each says where the actor looks, and what network reads the result."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Literal

import torch
from torch import Tensor, nn

from watchstep.config import Config
from watchstep.errors import unknown
from watchstep.perception.model import FootholdModel
from watchstep.perception.proprioception import Body
from watchstep.perception.raibert import raibert_footholds
from watchstep.perception.sampler import grid_offsets

Encoder = Literal["mlp", "cnn", "attention", "glad"]
PAPER_MAP = (33, 21)
RINGS = {0.08: 6, 0.16: 8, 0.26: 10, 0.36: 12, 0.48: 16}


class View(nn.Module):
    """A method. The actor sees the cells at `offsets` around each of the points that `centres` returns.

    To add one, subclass this and enter it in `METHODS`. Work only from `body`: where the gait clock mirrors the
    robot, it is mirrored already. Use torch operations that ONNX can export.
    """

    count = 2
    """How many patches: one per foot, left then right, or one, or none."""
    anticipates = True
    """Whether two patches lie where the feet are expected to land, so that the footing there is worth a look."""
    fpm: FootholdModel | None

    def __init__(self, config: Config, inputs: int, encoder: Encoder = "mlp") -> None:
        super().__init__()
        self.config, self.encoder, self.fpm = config, encoder, None
        self.shape: tuple[int, int] = config.observation.patch_cells

    def offsets(self) -> Tensor:
        """The pattern [P, 2] of a patch, in whole cells."""
        return grid_offsets(*self.shape)

    def centres(self, body: Body) -> Tensor:
        """Where to look [N, K, 2], in the heading frame. Of more than `count` points, the last are used."""
        raise NotImplementedError


class Footholds(View):
    """The paper's method: a patch at each foot's last predicted touchdown within the horizon."""

    def __init__(self, config: Config, inputs: int, encoder: Encoder = "mlp", horizon: int = 2) -> None:
        super().__init__(config, inputs, encoder)
        self.fpm = FootholdModel(inputs, horizon, config=config.fpm).fix().requires_grad_(False)

    def centres(self, body: Body) -> Tensor:
        assert self.fpm is not None
        return self.fpm(body.state)


class Raibert(View):
    """Patches where Raibert's heuristic puts the feet."""

    def centres(self, body: Body) -> Tensor:
        return raibert_footholds(body.velocity_h(), body.command, body.phase, self.config.observation.gait_period)


class Rings(View):
    """Rings of points around where each foot is now."""

    anticipates = False

    def offsets(self) -> Tensor:
        angles = torch.cat([torch.arange(points) * 2 * math.pi / points for points in RINGS.values()]).double()
        radii = torch.tensor([radius for radius, points in RINGS.items() for _ in range(points)])
        cells = torch.stack([angles.cos(), angles.sin()], dim=-1) * radii[:, None] / self.config.observation.resolution
        return cells.round(decimals=3).round().float()  # twice, so that mirror images round alike

    def centres(self, body: Body) -> Tensor:
        return body.feet_h()


class WholeMap(View):
    """The paper's 1.6 x 1.0 m map, whole."""

    count = 1

    def __init__(self, config: Config, inputs: int, encoder: Encoder = "mlp") -> None:
        super().__init__(config, inputs, encoder)
        rows, columns = map(min, PAPER_MAP, config.observation.map_cells)
        self.shape = (rows, columns)

    def centres(self, body: Body) -> Tensor:
        return torch.zeros_like(body.command[:, None, :2])


class Blind(WholeMap):
    """No map: the floor for every comparison."""

    count = 0


METHODS: dict[str, Callable[[Config, int], View]] = {
    "fpm": Footholds,
    "fpm1": partial(Footholds, horizon=1),
    "fpm3": partial(Footholds, horizon=3),
    "fpm-cnn": partial(Footholds, encoder="cnn"),
    "fpm1-cnn": partial(Footholds, encoder="cnn", horizon=1),
    "hm": WholeMap,
    "hm-cnn": partial(WholeMap, encoder="cnn"),
    "wild": Rings,
    "naive": Raibert,
    "ame2": partial(WholeMap, encoder="attention"),
    "glad": partial(WholeMap, encoder="glad"),
    "blind": Blind,
}
"""The registry. Add an entry to train a method of your own by name."""


def method(name: str) -> Callable[[Config, int], View]:
    if name not in METHODS:
        raise unknown("perception", name, METHODS)
    return METHODS[name]
