"""Muon on the hidden matrices and Adam on the rest, as the one optimiser that rsl-rl expects.

`torch.optim.Muon` takes matrices only, and always works in bfloat16, which is many times slower than float32
on a processor without it.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from watchstep.learning.workers import Workers

MOMENTUM = 0.95
NEWTON_SCHULZ = [(7.574, -20.891, 14.758), (3.207, -2.361, 0.48), (2.223, -1.578, 0.398)]
"""Odd quintics, each the closest to 1 over the range that the one before leaves, starting from 0.02 to 1.02."""


def orthogonalise(matrix: Tensor, dtype: torch.dtype) -> Tensor:
    """Bring every singular value over a fiftieth of the matrix's norm to within 11% of one."""
    tall = matrix.shape[0] > matrix.shape[1]
    x = ((matrix.T if tall else matrix) / (matrix.norm() + 1e-7)).to(dtype)
    for a, b, c in NEWTON_SCHULZ:
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.T if tall else x


class MuonAdam(torch.optim.Adam):
    """Muon's steps are scaled to the size of Adam's, so that one rate serves both. Workers share out the matrices."""

    def __init__(
        self,
        matrices: Iterable[Tensor],
        others: Iterable[Tensor],
        lr: float,
        dtype: torch.dtype,
        workers: Workers | None = None,
    ) -> None:
        super().__init__([{"params": list(matrices)}, {"params": list(others)}], lr=lr, fused=True)
        self.dtype, self.workers = dtype, workers or Workers()

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        if weights := self.param_groups[0]["params"]:
            self._step_matrices(weights, self.param_groups[0]["lr"])
        return super().step()

    def _step_matrices(self, weights: list[Any], lr: float) -> None:
        sizes = [weight.numel() for weight in weights]
        joined = weights[0].new_zeros(sum(sizes))
        directions = [part.view_as(weight) for part, weight in zip(joined.split(sizes), weights, strict=True)]
        for index, (weight, direction) in enumerate(zip(weights, directions, strict=True)):
            state = self.state[weight]
            if not state:
                state.update(step=torch.zeros(()), momentum=torch.zeros_like(weight))
            state["momentum"].lerp_(weight.grad, 1 - MOMENTUM)
            if index * self.workers.count // len(weights) == self.workers.index:
                direction.copy_(orthogonalise(weight.grad.lerp(state["momentum"], MOMENTUM), self.dtype))
            weight.grad = None  # so that Adam passes over it
        self.workers.sum(joined)
        for weight, direction in zip(weights, directions, strict=True):
            weight.add_(direction, alpha=-lr * 0.2 * max(weight.shape) ** 0.5)
