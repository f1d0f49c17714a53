"""Turning patches of heights into network inputs [N, K, channels, P]. Every output is finite."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from watchstep.perception.sampler import Patches

HOLE_DEPTH = 0.65
HOLE, UNKNOWN, OFF_MAP = 0.3, -0.3, -0.15
FOOT_ENCODINGS: dict[str, tuple[float, float, tuple[float, float]]] = {
    "ground": (0.78, 0.7, (0.5, 0.4)),  # a camera sees no hole's bottom, so unknown is flagged much as a hole is
    "foot": (HOLE_DEPTH, 0.5, (HOLE, UNKNOWN)),
}
"""The depth from which terrain is a hole, the largest height, and the flags of a hole and of an unknown cell."""
PAPER_UNKNOWN = 1.25
CHANNELS = {"ground": 2, "foot": 2, "base": 1}


def encode(patches: Patches, encoding: str, foot_height: Callable[[], Tensor]) -> Tensor:
    """Apply the encoding that `observation.encoding` names."""
    return from_base(patches) if encoding == "base" else from_foot(patches, foot_height(), *FOOT_ENCODINGS[encoding])


def from_foot(
    patches: Patches,
    foot_height: Tensor,
    depth: float = HOLE_DEPTH,
    limit: float = 0.5,
    flags: tuple[float, float] = (HOLE, UNKNOWN),
) -> Tensor:
    """Heights over the lower foot (`foot_height` [N], relative to the base) within +-`limit`, and a flag.

    Written as a low height, a hole would read as a stair going down. So a hole, like an unknown cell, takes the
    mean height of its patch and is told apart by the flag. A wall is the largest height.
    """
    heights = patches.heights - foot_height[:, None, None]
    ground, hole = heights.clone().ge_(-depth), heights.clone().lt_(-depth)  # floats: masks are slow
    known = heights.nan_to_num_().clamp_(-limit, limit).mul_(ground)
    mean = known.sum(-1, keepdim=True) / ground.sum(-1, keepdim=True).clamp(min=1)
    missing = 1 - ground
    flag = hole.mul_(flags[0] - flags[1]).add_(missing, alpha=flags[1]).masked_fill_(patches.off_map, OFF_MAP)
    return torch.stack([known.addcmul_(missing, mean).mul_(2.5), flag], dim=2)


def from_base(patches: Patches) -> Tensor:
    """The paper's encoding: base height - ground height - 0.5, within +-1. Unknown lies outside that range."""
    return (-patches.heights - 0.5).clamp(-1, 1).masked_fill(patches.heights.isnan(), PAPER_UNKNOWN)[:, :, None]
