"""Where, near each predicted foothold, a sole would lie flat. This is ours, and not in the paper.

The foothold model is blind, so it says where the foot is going; this says where it had better go. Each spot within
30 cm along and 15 cm across costs, over the cells that a sole there would cover,

    6 (share in a hole) + 2 (share unknown) + min(25 (spread of the heights), 2) + 5 (step beyond 0.4 m)

and the best spot has the least cost plus 20 dx^2 + 30 dy^2 from the prediction, in metres.
"""

from __future__ import annotations

import torch
from torch import Tensor, nn

from watchstep.perception.encoding import HOLE_DEPTH
from watchstep.perception.proprioception import Body
from watchstep.perception.sampler import Patches, grid_offsets

SEARCH = (17, 9)
SOLE_ALONG, SOLE_ACROSS = [5, 5, 3, 0], [3, 2, 0]
"""The weight of a cell, by its distance from the sole's middle."""
STEPS_PER_METRE = 256
MIRROR_SIGNS = [1, -1, 1, -1, 1, 1, 1, 1, 1]


class Footing(nn.Module):
    """For each patch, 9 values: the offsets, heights and costs of the best spot and of the best one that is not
    short of the prediction, and the cost of the predicted spot itself."""

    under: Tensor
    spots: Tensor
    pull: Tensor
    nearness: Tensor

    def __init__(self, resolution: float) -> None:
        super().__init__()
        spots = grid_offsets(SEARCH[0] - 4, SEARCH[1] - 2)
        along, across = (grid_offsets(*SEARCH)[:, None] - spots).abs().long().unbind(-1)
        under = torch.tensor(SOLE_ALONG)[along.clamp(max=3)] * torch.tensor(SOLE_ACROSS)[across.clamp(max=2)]
        spots, stiffness = spots * resolution, torch.tensor([20.0, 30.0])
        constants = {
            "under": under.float(),  # [cells, spots]
            "spots": spots,
            "pull": (2 * stiffness * spots).T,
            "nearness": spots.square() @ stiffness + torch.linspace(1e-3, 0, len(spots)),  # so that there are no ties
        }
        for name, value in constants.items():
            self.register_buffer(name, value, persistent=False)
        self.area = float(under[:, 0].sum())

    def forward(self, patches: Patches, predicted: Tensor, body: Body) -> Tensor:
        """`patches` are of `SEARCH` cells around `predicted` [N, K, 2]. Returns [N, 9 K]."""
        # In whole steps the sums are exact, so that torch and onnxruntime choose the same spot.
        foot = body.lower_foot_height()[:, None, None] * STEPS_PER_METRE
        level, limit = foot.round(), round(HOLE_DEPTH * STEPS_PER_METRE)
        heights = (patches.heights * STEPS_PER_METRE).round() - level
        solid, hole = (heights >= -limit).float(), (heights < -limit).float()
        heights = heights.nan_to_num().clamp(-limit, limit) * solid
        holes, known, total, squares = (x @ self.under for x in (hole, solid, heights, heights * heights))
        mean = total / known.clamp(min=1)
        variance = (squares / known.clamp(min=1) - mean * mean).clamp(min=0) / STEPS_PER_METRE**2
        height = (mean + (level - foot)) / STEPS_PER_METRE
        cost = (4 * holes - 2 * known) / self.area + 2 + 5 * (height.abs() - 0.4).clamp(min=0)
        cost = cost + (25 * (variance + 0.02**2).sqrt() - 0.5).clamp(max=2)  # 2 cm of spread may be noise
        score = cost + self.nearness - (predicted - patches.centres) @ self.pull
        short = nn.functional.normalize(body.command[:, None, :2], dim=2) @ self.spots.T < -0.01
        best = torch.stack([score.min(-1).indices, (score + 10 * short).min(-1).indices], dim=-1)
        offsets = self.spots.index_select(0, best.flatten()).reshape(*best.shape[:2], 4)
        costs = torch.cat([cost.gather(-1, best), cost[..., self.spots.shape[0] // 2, None]], dim=-1)
        return torch.cat([8 * offsets, 5 * height.gather(-1, best), 0.5 * costs], dim=-1).flatten(1)
