"""Exchanging left and right in vectors of readings or actions."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor, nn


class Mirror(nn.Module):
    """Exchanges left and right in the last axis of a tensor: a permutation with changes of sign."""

    order: Tensor
    sign: Tensor

    def __init__(self, *parts: tuple[object, object]) -> None:
        """Join the (order, sign) of consecutive parts of a vector."""
        super().__init__()
        orders, signs = [np.asarray(order) for order, _ in parts], [np.asarray(sign) for _, sign in parts]
        starts = np.cumsum([0] + [len(order) for order in orders])
        order = np.concatenate([order + start for order, start in zip(orders, starts, strict=False)])
        sign = np.concatenate([np.broadcast_to(sign, len(order)) for order, sign in zip(orders, signs, strict=True)])
        self.register_buffer("order", torch.tensor(order, dtype=torch.long), persistent=False)
        self.register_buffer("sign", torch.tensor(sign, dtype=torch.float32), persistent=False)

    def forward(self, values: Tensor, where: Tensor | None = None) -> Tensor:
        """Mirror every row, or those for which `where` [N] is true."""
        mirrored = values.gather(1, self.order.expand(values.shape[0], -1)) * self.sign.to(values.dtype)
        return mirrored if where is None else torch.lerp(values, mirrored, where[:, None].float())

    @property
    def part(self) -> tuple[Tensor, Tensor]:
        return self.order.cpu(), self.sign.cpu()


def mirror_points(points: int, signs: list[int]) -> tuple[np.ndarray, np.ndarray]:
    """The `Mirror` part for the coordinates of `points` points that come in left and right pairs."""
    partners = np.minimum(np.arange(points) ^ 1, points - 1)
    return (partners[:, None] * len(signs) + np.arange(len(signs))).ravel(), np.tile(signs, points)
