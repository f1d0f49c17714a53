"""Turning patches of heights into network inputs [N, K, channels, P]. Every output is finite."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from watchstep.perception.sampler import Patches

HOLE_DEPTH = 0.65
HOLE, UNKNOWN, OFF_MAP = 0.3, -0.3, -0.15
PAPER_UNKNOWN = 1.25
CHANNELS = {"foot": 2, "base": 1}


def encode(patches: Patches, encoding: str, foot_height: Callable[[], Tensor]) -> Tensor:
    """Apply the encoding that `observation.encoding` names."""
    return from_base(patches) if encoding == "base" else from_foot(patches, foot_height())


def from_foot(patches: Patches, foot_height: Tensor) -> Tensor:
    """The `lab` encoding: heights over the lower foot (`foot_height` [N], relative to the base), and a flag.

    Written as a low height, a hole would read as a stair going down. So a hole, like an unknown cell, takes the
    mean height of its patch and is told apart by the flag. A wall is the largest height.
    """
    heights = patches.heights - foot_height[:, None, None]
    ground, hole = heights.clone().ge_(-HOLE_DEPTH), heights.clone().lt_(-HOLE_DEPTH)  # floats: masks are slow
    known = heights.nan_to_num_().clamp_(-0.5, 0.5).mul_(ground)
    mean = known.sum(-1, keepdim=True) / ground.sum(-1, keepdim=True).clamp(min=1)
    missing = 1 - ground
    flag = hole.mul_(HOLE - UNKNOWN).add_(missing, alpha=UNKNOWN).masked_fill_(patches.off_map, OFF_MAP)
    return torch.stack([known.addcmul_(missing, mean).mul_(2.5), flag], dim=2)


def from_base(patches: Patches) -> Tensor:
    """The paper's encoding: base height - ground height - 0.5, within +-1. Unknown lies outside that range."""
    return (-patches.heights - 0.5).clamp(-1, 1).masked_fill(patches.heights.isnan(), PAPER_UNKNOWN)[:, :, None]
