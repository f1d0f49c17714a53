"""Networks that digest the map before the actor's MLP. Each maps an observation [N, size] to [N, `size`]."""

from __future__ import annotations

import math
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import batch_norm
from torch.utils.checkpoint import checkpoint

from watchstep.learning.attention_cpu import Weights, read_cells
from watchstep.perception.observer import Observer


class Flat(nn.Module):
    """No encoder: the MLP reads every cell."""

    xy: Tensor  # [P, 2], of a patch's cells, in metres

    def __init__(self, observer: Observer) -> None:
        super().__init__()
        self.size = observer.size
        self.rest = observer.size - observer.cells
        self.patches, self.image = observer.view.count, (observer.channels, *observer.view.shape)
        self.register_buffer("xy", observer.sampler.offsets.T * observer.sampler.resolution, persistent=False)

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
            nn.Conv2d(self.image[0], 16, 3, stride, padding=1),
            nn.ELU(inplace=True),  # its gradient then needs no exponential
            nn.Conv2d(16, 8, 3, 2, padding=1),
            nn.ELU(inplace=True),
        )
        self.size = self.rest + self.patches * self.layers(torch.zeros(1, *self.image)).numel()

    def forward(self, observation: Tensor) -> Tensor:
        features = self.layers(self.images(observation)).reshape(observation.shape[0], -1)
        return torch.cat([observation[:, : self.rest].to(features.dtype), features], dim=1)


class Attention(Flat):
    """AME2's encoder, from its published description: one query, made of the map's summary and proprioception."""

    WIDTH, HEADS, CHUNK = 96, 32, 1024
    FEW = 8
    """On fewer samples than this, as in the exported graph, the plain form runs on a CPU too."""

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
        self.spare: list[Tensor] = []
        self.size = self.rest + 128 + 64 + self.WIDTH

    def forward(self, observation: Tensor) -> Tensor:
        rest, images = observation[:, : self.rest], self.images(observation)
        count, proprio = observation.shape[0], self.proprio(rest)
        if observation.is_cpu and count >= self.FEW and not observation.requires_grad:
            summary, mixed = self._read_on_cpu(images, proprio)
        elif count <= self.CHUNK:
            summary, mixed = self._read(images, proprio)
        else:  # a sample's features take megabytes, so they are computed again for the gradient
            read = partial(checkpoint, self._read, use_reentrant=False)
            parts = map(read, images.split(self.CHUNK), proprio.split(self.CHUNK))
            summary, mixed = map(torch.cat, zip(*parts, strict=True))
        return torch.cat([rest, proprio, summary, _values(self.value, mixed)], dim=1)

    def _read(self, images: Tensor, proprio: Tensor) -> tuple[Tensor, Tensor]:
        """The map's summary [N, 64], and each head's mix of the cells [N, heads, 96]."""
        count = images.shape[0]
        xyz = torch.cat([self.xy.expand(count, -1, -1), images[:, 0].reshape(count, -1, 1)], dim=2)
        local = self.local(images).permute(0, 2, 3, 1).flatten(1, 2)
        cells = self.fuse(torch.cat([local, self.position(xyz)], dim=2))  # [N, P, 96]
        summary = self.summary(cells).max(1).values
        queries = _through_keys(self.key, self.query(torch.cat([summary, proprio], dim=1)), self.HEADS)
        return summary, (queries @ cells.mT).softmax(-1) @ cells

    def _read_on_cpu(self, images: Tensor, proprio: Tensor) -> tuple[Tensor, Tensor]:
        """`_read`, faster on a batch."""
        rows, columns = images.shape[2:]
        own, scale = dict(self.named_parameters()), (self.WIDTH // self.HEADS) ** -0.5
        of_xy, of_z = own["position.0.weight"].split(2, dim=1)
        query = scale * self.query(torch.cat([self.summary.bias.expand(len(images), -1), proprio], dim=1))
        weights = Weights(
            first=own["local.0.weight"],
            first_bias=own["local.0.bias"],
            second=own["local.2.weight"],
            second_bias=own["local.2.bias"],
            from_heights=torch.kron(torch.eye(columns), of_z.T.contiguous()),
            from_xy=((self.xy[:, None] * of_xy).sum(2) + own["position.0.bias"]).view(rows, -1),
            fuse=own["fuse.0.weight"],
            fuse_bias=own["fuse.0.bias"],
            summary=self.summary.weight,
            query=scale * self.query.weight[:, : self.summary.out_features],
            key=self.key.weight.unflatten(0, (self.HEADS, -1)),
        )
        summary, mixed = read_cells(images.to(proprio.dtype), query, weights, self.spare)
        return summary + self.summary.bias, mixed


class LaggedBatchNorm(nn.BatchNorm2d):
    """BatchNorm whose statistics hold still through a rollout and the update on it, as PPO's ratio needs.

    rsl-rl stays in training mode for both, and only the update has gradients. So passes with gradients gather
    statistics, and the next pass without them adopts those. No sample's result depends on the rest of its batch.
    """

    next_mean: Tensor
    next_var: Tensor

    def __init__(self, channels: int) -> None:
        super().__init__(channels)
        self.register_buffer("next_mean", torch.zeros(channels))
        self.register_buffer("next_var", torch.ones(channels))

    def forward(self, images: Tensor) -> Tensor:
        assert self.running_mean is not None and self.running_var is not None
        if self.training and torch.is_grad_enabled():  # a minibatch is shuffled, so its start is a fair sample
            batch_norm(images[:32].detach().float(), self.next_mean, self.next_var, training=True)
        elif self.training:
            self.running_mean.copy_(self.next_mean)
            self.running_var.copy_(self.next_var)
        return batch_norm(images, self.running_mean, self.running_var, self.weight, self.bias)


class Glad(Flat):
    """GLAD's encoder, from its published description: a context of the whole map, and attention on its best tokens."""

    WIDTH, HEADS, KEPT = 64, 16, 32
    gumbel: Tensor

    def __init__(self, observer: Observer) -> None:
        super().__init__(observer)
        self.tokens = nn.Sequential(
            nn.Conv2d(2 + self.image[0], 16, 5, stride=2, padding=2),
            nn.ReLU(inplace=True),
            LaggedBatchNorm(16),
            nn.Conv2d(16, self.WIDTH, 3, padding=1),
            nn.ReLU(inplace=True),
            LaggedBatchNorm(self.WIDTH),
        )
        self.scores = nn.Linear(self.WIDTH, 2, bias=False)  # a token's weight in the context, and its worth
        self.proprio = nn.Sequential(nn.Linear(self.rest, 64), nn.ELU())
        self.query = nn.Linear(self.WIDTH + 64, self.WIDTH)
        self.key, self.value = nn.Linear(self.WIDTH, self.WIDTH, bias=False), nn.Linear(self.WIDTH, self.WIDTH)
        tokens = math.prod(math.ceil(cells / 2) for cells in self.image[1:])
        gumbel = np.random.default_rng(0).gumbel(size=(1021, tokens))
        self.register_buffer("gumbel", torch.from_numpy(gumbel).float(), persistent=False)
        self.size = self.rest + 2 * self.WIDTH

    def forward(self, observation: Tensor) -> Tensor:
        """On a CPU, in chunks that fit the cache."""
        chunks = observation.split(128) if observation.is_cpu else [observation]
        return torch.cat([self._encode(chunk) for chunk in chunks])

    def _encode(self, observation: Tensor) -> Tensor:
        rest, heights = observation[:, : self.rest], self.images(observation).permute(0, 2, 3, 1)
        xy = self.xy.to(heights.dtype).reshape(*self.image[1:], 2).expand(heights.shape[0], -1, -1, -1)
        xyz = torch.cat([xy, heights], dim=3).permute(0, 3, 1, 2)
        tokens = self.tokens(xyz).permute(0, 2, 3, 1).flatten(1, 2)  # [N, 187, 64]
        weight, worth = self.scores(tokens).float().unbind(2)
        context = (weight.softmax(1)[:, None] @ tokens)[:, 0]
        kept = self._keep(tokens, worth + self._noise(rest) if self.training else worth)
        queries = _through_keys(self.key, self.query(torch.cat([context, self.proprio(rest)], dim=1)), self.HEADS)
        return torch.cat([rest, context, _values(self.value, (queries @ kept.mT).softmax(-1) @ kept)], dim=1)

    def _keep(self, tokens: Tensor, worth: Tensor) -> Tensor:
        """The best tokens. Their values are unchanged, but `worth` gets the gradient of a softmax, straight through."""
        best = worth.topk(min(self.KEPT, worth.shape[1])).indices
        rows = best + worth.shape[1] * torch.arange(worth.shape[0], device=best.device)[:, None]
        kept = tokens.flatten(0, 1).index_select(0, rows.flatten()).unflatten(0, best.shape)
        soft = worth.softmax(1).gather(1, best)[..., None]
        return kept * (1 + (soft - soft.detach())).to(kept.dtype)

    def _noise(self, proprioception: Tensor) -> Tensor:
        """Gumbel noise [N, tokens], picked by the observation's bits, so that the update sees the rollout's.

        Drawn afresh, it would move PPO's ratio with no change of the weights. Rollouts may be stored as bfloat16.
        """
        bits = proprioception.detach().bfloat16().view(torch.int16)
        return self.gumbel[bits.sum(1) % len(self.gumbel)]


def _through_keys(key: nn.Linear, query: Tensor, heads: int) -> Tensor:
    """Each head's query [N, heads, W], scaled and carried through the key weights.

    With a single query that is cheaper than making a key for each cell, and so is mixing the cells before the value
    weights, as `_values` expects. The result is ordinary multi-head attention.
    """
    query = query.unflatten(1, (heads, -1))
    return torch.einsum("nhd,hdw->nhw", query * query.shape[-1] ** -0.5, key.weight.unflatten(0, (heads, -1)))


def _values(value: nn.Linear, mixed: Tensor) -> Tensor:
    """The result [N, W] of attention, from each head's mix of the cells [N, heads, W]."""
    weight = value.weight.unflatten(0, (mixed.shape[1], -1)).mT.contiguous()
    return (mixed.transpose(0, 1).contiguous() @ weight).transpose(0, 1).flatten(1) + value.bias


ENCODERS: dict[str, type[Flat]] = {"mlp": Flat, "cnn": Convolutions, "attention": Attention, "glad": Glad}
