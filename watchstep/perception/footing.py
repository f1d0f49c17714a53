"""Where, near each predicted foothold, a sole would lie flat. These hints are ours, and not in the paper.

The foothold model is blind, so it says where the foot is going; this says where it had better go. Each spot near
the prediction costs, over the cells that a sole there would cover,

    6 (share in a hole) + 2 (share unknown) + min(25 (spread of the heights), 2) + 5 (step beyond 0.4 m)

and the best spot has the least cost plus 20 dx^2 + 30 dy^2 from the prediction, in metres.
"""

from __future__ import annotations

import torch
from torch import Tensor, nn

from watchstep.perception.encoding import HOLE_DEPTH
from watchstep.perception.sampler import grid_offsets
from watchstep.robot import symmetry

SEARCH, HINT_SEARCH = (17, 9), (13, 7)
"""The cells read around each prediction: where the actor is told of the footing, and for the hints alone."""
SOLE_ALONG, SOLE_ACROSS = [3, 5, 5, 5, 3], [2, 3, 2]
"""The weights of the cells under a sole."""
STEPS_PER_METRE = 256
MIRROR = symmetry.pairs(2, symmetry.signs(1, -1, 1, -1, 1, 1, 1, 1, 1))
SIZE = len(MIRROR.order)


class Footing(nn.Module):
    """For each patch, 9 values: the offsets, heights and costs of the best spot and of the best one that is not
    short of the prediction, and the cost of the predicted spot itself."""

    along: Tensor
    across: Tensor
    spots: Tensor
    numbers: Tensor
    pull: Tensor
    nearness: Tensor

    def __init__(self, resolution: float, search: tuple[int, int] = SEARCH) -> None:
        super().__init__()
        self.search = search
        spots, stiffness = grid_offsets(search[0] - 4, search[1] - 2) * resolution, torch.tensor([20.0, 30.0])
        no_ties = torch.linspace(1e-3, 0, len(spots))
        constants = {
            "along": _sliding(SOLE_ALONG, search[0]),
            "across": _sliding(SOLE_ACROSS, search[1]),
            "spots": spots,
            "numbers": torch.arange(len(spots)).float()[:, None],
            "pull": 2 * stiffness * spots,
            "nearness": (spots.square() @ stiffness + no_ties)[:, None],
        }
        for name, value in constants.items():
            self.register_buffer(name, value, persistent=False)

    def forward(self, heights: Tensor, predicted: Tensor, foot_height: Tensor, command: Tensor) -> Tensor:
        """The footing [N, 9 K] in `heights` [N, K, P] of `search` cells, for footholds `predicted` [N, K, 2] from
        their middle. `foot_height` [N] is the lower sole's, over the base.

        Inside, the N K patches are the last axis, and masks are floats: both are several times as fast.
        """
        # In whole steps the sums are exact, so that torch and onnxruntime choose the same spot.
        envs, feet = heights.shape[:2]
        foot = (foot_height * STEPS_PER_METRE)[:, None].expand(-1, feet).flatten()
        level, limit = foot.round(), round(HOLE_DEPTH * STEPS_PER_METRE)
        steps = (heights * STEPS_PER_METRE).flatten(0, 1).round_().sub_(level[:, None])
        solid, holes = steps.clone().ge_(-limit), self._under(steps.clone().lt_(-limit))
        known, steps = self._under(solid), steps.nan_to_num_().clamp_(-limit, limit).mul_(solid)
        cost = holes.mul_(4).sub_(known, alpha=2).div_(sum(SOLE_ALONG) * sum(SOLE_ACROSS)).add_(2)
        mean = self._under(steps).div_(known.clamp_(min=1))
        variance = self._under(steps.square_()).div_(known).sub_(mean * mean).clamp_(min=0).div_(STEPS_PER_METRE**2)
        height = mean.add_(level - foot).div_(STEPS_PER_METRE)
        cost.add_(height.abs().sub_(0.4).clamp_(min=0), alpha=5)
        cost.add_(variance.add_(0.02**2).sqrt_().mul_(25).sub_(0.5).clamp_(max=2))  # 2 cm of spread may be noise
        score = (cost + self.nearness).sub_(self.pull @ predicted.flatten(0, 1).T)
        direction = nn.functional.normalize(command[:, None, :2], dim=2).expand(-1, feet, -1).flatten(0, 1)
        not_short = (self.spots @ direction.T).lt_(-0.01).mul_(10).add_(score)
        best = torch.stack([self._least(score), self._least(not_short)])
        offsets = self.spots.index_select(0, best.T.flatten()).reshape(-1, 4)
        costs = torch.cat([cost.gather(0, best), cost[self.spots.shape[0] // 2, None]])
        return torch.cat([8 * offsets, 5 * height.gather(0, best).T, 0.5 * costs.T], dim=1).reshape(envs, -1)

    def _under(self, cells: Tensor) -> Tensor:
        """For each spot, the weighted sum [spots, M] of the cells [M, P] under a sole there."""
        rows = self.across @ cells.reshape(-1, self.search[1]).T
        return (self.along @ rows.reshape(-1, self.search[0]).T).reshape(self.spots.shape[0], -1)

    def _least(self, score: Tensor) -> Tensor:
        """`score.argmin(0)`, at a quarter of its cost."""
        return score.le_(score.amin(0)).mul_(self.numbers).amax(0).long()


def _sliding(weights: list[int], cells: int) -> Tensor:
    """The matrix that slides `weights` over a line of cells."""
    spare = cells - len(weights)
    return torch.tensor([[0] * k + weights + [0] * (spare - k) for k in range(spare + 1)]).float()
