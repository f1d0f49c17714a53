"""Networks that digest the map before the actor's MLP. Each maps an observation [N, size] to [N, `size`]."""

from __future__ import annotations

from functools import partial

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from watchstep.perception.observer import Observer


class Flat(nn.Module):
    """No encoder: the MLP reads every cell."""

    def __init__(self, observer: Observer) -> None:
        super().__init__()
        self.size = observer.size
        self.rest = observer.size - observer.cells
        self.image = (observer.channels, *observer.view.shape)

    def forward(self, observation: Tensor) -> Tensor:
        return observation

    def images(self, observation: Tensor) -> Tensor:
        """The patches as a batch of images [N K, channels, rows, columns]."""
        return observation[:, self.rest :].reshape(-1, *self.image).contiguous(memory_format=torch.channels_last)


class Convolutions(Flat):
    """Two 3 x 3 convolutions, shared by the patches. On a large image both have a stride of 2."""

    def __init__(self, observer: Observer) -> None:
        super().__init__(observer)
        stride = 2 if min(self.image[1:]) > 9 else 1
        self.layers = nn.Sequential(
            nn.Conv2d(self.image[0], 16, 3, stride, padding=1), nn.ELU(),
            nn.Conv2d(16, 8, 3, 2, padding=1), nn.ELU(),
        )  # fmt: skip
        self.size = self.rest + observer.view.count * self.layers(torch.zeros(1, *self.image)).numel()

    def forward(self, observation: Tensor) -> Tensor:
        features = self.layers(self.images(observation)).reshape(observation.shape[0], -1)
        return torch.cat([observation[:, : self.rest].to(features.dtype), features], dim=1)


class Attention(Flat):
    """AME2's encoder, from its published description: one query, made of the map's summary and proprioception."""

    WIDTH, HEADS, CHUNK = 96, 32, 32
    xy: Tensor

    def __init__(self, observer: Observer) -> None:
        super().__init__(observer)
        self.local = nn.Sequential(
            nn.Conv2d(self.image[0], 8, 5, padding=2), nn.ELU(), nn.Conv2d(8, 48, 5, padding=2), nn.ELU()
        )
        self.position = nn.Sequential(nn.Linear(3, 16), nn.ELU())
        self.fuse = nn.Sequential(nn.Linear(48 + 16, self.WIDTH), nn.ELU())
        self.summary = nn.Linear(self.WIDTH, 64)
        self.proprio = nn.Sequential(nn.Linear(self.rest, 128), nn.ELU())
        self.query = nn.Linear(64 + 128, self.WIDTH)
        self.key, self.value = nn.Linear(self.WIDTH, self.WIDTH, bias=False), nn.Linear(self.WIDTH, self.WIDTH)
        self.register_buffer("xy", observer.sampler.offsets.T * observer.sampler.resolution, persistent=False)
        self.size = self.rest + 128 + 64 + self.WIDTH

    def forward(self, observation: Tensor) -> Tensor:
        """Work in chunks, and in training recompute each for its gradient: a sample's features take megabytes."""
        if observation.shape[0] <= self.CHUNK:
            return self._attend(observation)
        attend = partial(checkpoint, self._attend, use_reentrant=False) if torch.is_grad_enabled() else self._attend
        return torch.cat([attend(rows) for rows in observation.split(1024 if observation.is_cuda else self.CHUNK)])

    def _attend(self, observation: Tensor) -> Tensor:
        count, images = observation.shape[0], self.images(observation)
        xyz = torch.cat([self.xy.expand(count, -1, -1), images[:, 0].reshape(count, -1, 1)], dim=2)
        local = self.local(images).permute(0, 2, 3, 1).flatten(1, 2)
        cells = self.fuse(torch.cat([local, self.position(xyz)], dim=2))  # [N, P, 96]
        summary, proprio = self.summary(cells).max(1).values, self.proprio(observation[:, : self.rest])
        query = self.query(torch.cat([summary, proprio], dim=1)).view(count, self.HEADS, -1)
        # With a single query it is cheaper to carry it through the key weights than to make a key for each cell,
        # and to mix the cells before the value weights. The result is ordinary multi-head attention.
        key, value = (layer.weight.view(self.HEADS, -1, self.WIDTH) for layer in (self.key, self.value))
        scores = torch.einsum("nhd,hdw->nhw", query, key) @ cells.mT * query.shape[-1] ** -0.5
        attended = torch.einsum("nhw,hdw->nhd", scores.softmax(-1) @ cells, value).flatten(1) + self.value.bias
        return torch.cat([observation[:, : self.rest], proprio, summary, attended], dim=1)


ENCODERS: dict[str, type[Flat]] = {"mlp": Flat, "cnn": Convolutions, "attention": Attention}
