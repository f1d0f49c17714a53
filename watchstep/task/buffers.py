"""Per-environment state that a checkpoint holds: tensors, and a random stream."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor, nn


class RandomStream:
    """The task's own random numbers, apart from torch's global stream."""

    def __init__(self, seed: int, device: str) -> None:
        self.generator, self.device = torch.Generator(device).manual_seed(seed), device

    def uniform(self, *shape: int, low: float = -1.0, high: float = 1.0) -> Tensor:
        return torch.empty(shape, device=self.device).uniform_(low, high, generator=self.generator)

    def unit(self, *shape: int) -> Tensor:
        """Uniform in [0, 1)."""
        return self.uniform(*shape, low=0.0)


class Buffers(nn.Module):
    """A module whose buffers have a row for each environment."""

    def add(self, num_envs: int, device: str, persistent: bool = True, **shapes: Sequence[int]) -> None:
        for name, shape in shapes.items():
            self.register_buffer(name, torch.zeros(num_envs, *shape, device=device), persistent)

    def put(self, mask: Tensor, **values: Tensor | float) -> None:
        """Set the named buffers' rows in `mask` [N]. Indices would make a GPU wait for the host."""
        for name, value in values.items():
            buffer = getattr(self, name)
            buffer.copy_(torch.where(mask.view(-1, *[1] * (buffer.ndim - 1)), value, buffer))
