"""The mirror: the exchange of left and right. Every vector's mirror is a permutation with changes of sign."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from watchstep.errors import InputError, unknown
from watchstep.robot.spec import RobotSpec


class Permutation(NamedTuple):
    """The mirror image of `values` is `values[order] * sign`."""

    order: list[int]
    sign: list[int]


def signs(*sign: int) -> Permutation:
    """Values that keep their places."""
    return Permutation(list(range(len(sign))), list(sign))


def joints(robot: RobotSpec, count: int) -> Permutation:
    """A value for each of the robot's first `count` joints."""
    return Permutation(*robot.mirror[:, :count].tolist())


def pairs(count: int, each: Permutation) -> Permutation:
    """`count` blocks that come left, right, left, ..., and are `each` mirrored inside. An odd last one stays."""
    size, partners = len(each.order), [min(block ^ 1, count - 1) for block in range(count)]
    return Permutation([size * partner + k for partner in partners for k in each.order], each.sign * count)


def cells(offsets: Tensor, channels: int) -> Permutation:
    """A patch [channels, P] of cells at `offsets` [2, P], flipped in y."""
    x, y = offsets.cpu()
    flipped = ((x[:, None] - x).abs() + (y[:, None] + y).abs()).argmin(1).tolist()
    return joined([Permutation(flipped, [1] * len(flipped))] * channels)


def joined(parts: Sequence[Permutation]) -> Permutation:
    """Consecutive parts of one vector."""
    whole = Permutation([], [])
    for part in parts:
        start = len(whole.order)
        whole.order.extend(start + k for k in part.order)
        whole.sign.extend(part.sign)
    return whole


XY, XYZ, ANGULAR, COMMAND = signs(1, -1), signs(1, -1, 1), signs(-1, 1, -1), signs(1, -1, -1)
NAMED = {
    "none": lambda robot, size: signs(*[1] * size),
    "vector": lambda robot, size: XY if size == 2 else XYZ,
    "angular": lambda robot, size: ANGULAR,
    "joints": joints,
    "feet": lambda robot, size: pairs(2, signs(*[1] * (size // 2))),
    "feet_vectors": lambda robot, size: pairs(2, XY if size == 4 else XYZ),
}


def stated(mirror: Any, robot: RobotSpec, size: int) -> Permutation:
    """The mirror of `size` values, from a name in `NAMED`, a list of signs, or an (order, signs) pair."""
    if isinstance(mirror, str) and mirror not in NAMED:
        raise unknown("mirror", mirror, NAMED)
    if isinstance(mirror, str):
        mirror = NAMED[mirror](robot, size)
    order, sign = mirror if np.ndim(mirror[0]) else (range(len(mirror)), mirror)
    order, sign = list(map(int, order)), list(map(int, sign))
    fits = sorted(order) == list(range(size)) and len(sign) == size
    if not (fits and all(order[order[k]] == k and sign[k] * sign[order[k]] == 1 for k in range(size))):
        raise InputError(f"its mirror must map its {size} values onto themselves, and undo itself.")
    return Permutation(order, sign)


def inferred(values: Tensor, image: Tensor) -> Permutation | None:
    """The permutation that turns samples `values` [N, size] into their mirror `image`, if there is one."""
    size = values.shape[1]
    candidates = torch.cat([values, -values], dim=1)
    distance = torch.cdist(image.T.double(), candidates.T.double(), p=torch.inf)
    order, sign = [-1] * size, [1] * size
    for k, close in enumerate(distance <= 1e-3 * (1 + values.abs().amax(0)[:, None])):
        matches = [match for match in close.nonzero()[:, 0].tolist() if order[match % size] < 0]
        if order[k] < 0 and matches:
            best = min(matches, key=lambda match: (match % size != k, match))
            order[k], order[best % size] = best % size, k
            sign[k] = sign[best % size] = 1 if best < size else -1
    return Permutation(order, sign) if min(order) >= 0 else None


class Mirror(nn.Module):
    """Applies consecutive permutations to the last axis of a tensor."""

    order: Tensor
    sign: Tensor

    def __init__(self, *parts: Permutation) -> None:
        super().__init__()
        self.permutation = joined(parts)
        self.register_buffer("order", torch.tensor(self.permutation.order, dtype=torch.long), persistent=False)
        self.register_buffer("sign", torch.tensor(self.permutation.sign, dtype=torch.float32), persistent=False)

    def forward(self, values: Tensor, where: Tensor | None = None) -> Tensor:
        """Mirror every row, or those for which `where` is true."""
        image = values.gather(-1, self.order.expand_as(values)) * self.sign.to(values.dtype)
        return image if where is None else torch.lerp(values, image, where[..., None].to(values.dtype))


def side(mirrored: Tensor) -> Tensor:
    """The factor between y in the mirror and the true y: -1 where `mirrored`, and 1 elsewhere."""
    return 1 - 2 * mirrored.float()


def mirror_feet(points: Tensor, where: Tensor) -> Tensor:
    """Mirror the xy [..., K, 2] of points that come left, right, left, ..., in the rows of `where` [...]."""
    x, y = points.unbind(-1)
    flipped = torch.stack([x, -y], dim=-1).unbind(-2)
    image = torch.stack([flipped[k] for k in pairs(len(flipped), signs(1)).order], dim=-2)
    return torch.where(where[..., None, None], image, points)
