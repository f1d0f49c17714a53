"""The per-cell work of the `Attention` encoder on a CPU, with its gradient written out by hand.

It computes what `Attention._read` does. That takes 20 million multiplications a sample, and passes over features
of 130 kB a dozen times, so what counts is that they stay in the cache and that no pass is made twice:

- each core takes whole chunks of samples, and works through them in tiles;
- a cell is a row of one matrix, so that each layer is one product;
- of the summary's maximum, only the winning cells have a gradient.

Shapes: N samples, P cells, H heads, W = 96 features. In the backward pass, `of_x` is the gradient of x.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import adaptive_max_pool2d, conv2d, embedding_bag, pad

CHUNK, TILE = 96, 16
"""Samples to a core's turn and to the convolutions' gradients, where calls are dear; and to every other step."""
MOST_KEPT = 4096
"""The largest batch whose features are kept for its gradient: 1.1 GB in bfloat16."""


class Weights(NamedTuple):
    """What `read_cells` has gradients for, beside the query."""

    first: Tensor  # [8, channels, 5, 5]
    first_bias: Tensor
    second: Tensor  # [48, 8, 5, 5]
    second_bias: Tensor
    from_heights: Tensor  # [columns, columns 16]: a row of heights' part in that row's position embeddings
    from_xy: Tensor  # [rows, columns 16]: the part that is the same in every sample
    fuse: Tensor  # [W, 64]
    fuse_bias: Tensor
    summary: Tensor  # [64, W]
    query: Tensor  # [H 3, 64]: the summary's part in the query
    key: Tensor  # [H, 3, W]


class _Tile(NamedTuple):
    """What the gradient of a tile needs."""

    features: Tensor  # [N P, 64]
    cells: Tensor  # [N, P, W]
    winners: Tensor  # [N, 64], the rows of the cells that make the summary
    summary: Tensor  # [N, 64]
    query: Tensor  # [H, N, 3]
    through_keys: Tensor  # [N, H, W]
    attention: Tensor  # [N, P, H]
    mixed: Tensor  # [N, H, W]


def read_cells(images: Tensor, query: Tensor, weights: Weights, spare: list[Tensor]) -> tuple[Tensor, Tensor]:
    """The summary [N, 64] without its bias, and each head's mix of the cells [N, H, W], in the dtype of `images`.

    Args:
        images: [N, channels, rows, columns]. They get no gradient.
        query: [N, H 3], scaled, and without the summary's part.
        weights: in float32.
        spare: where the memory for the features waits between calls. Faulting it in anew would be slow.
    """
    keep = torch.is_grad_enabled() and len(images) <= MOST_KEPT
    return _ReadCells.apply(spare if keep else None, images, query.float(), *weights)


class _ReadCells(torch.autograd.Function):
    """Deals the chunks out to the cores. Features that were not kept for the gradient are computed again."""

    @staticmethod
    def forward(ctx: Any, spare: list[Tensor] | None, images: Tensor, query: Tensor, *parameters: Tensor) -> tuple:
        exact = Weights(*parameters)
        weights = Weights(*(each.to(images.dtype) for each in exact))._replace(query=exact.query, key=exact.key)
        chunks = [slice(start, start + CHUNK) for start in range(0, len(images), CHUNK)]
        memory = None if spare is None else _memory(spare, weights, images)
        kept = {}

        def work(chunk: slice) -> tuple[Tensor, Tensor]:
            hidden, tiles = _forward(weights, images[chunk], query[chunk], None if memory is None else memory[chunk])
            if memory is not None:
                kept[chunk.start] = hidden, tiles
            return torch.cat([tile.summary for tile in tiles]), torch.cat([tile.mixed for tile in tiles])

        ctx.save_for_backward(images, query)
        ctx.weights, ctx.chunks, ctx.kept, ctx.memory, ctx.spare = weights, chunks, kept, memory, spare
        return tuple(map(torch.cat, zip(*_on_each_core(work, chunks), strict=True)))

    @staticmethod
    def backward(ctx: Any, of_summary: Tensor, of_mixed: Tensor) -> tuple[Tensor | None, ...]:
        images, query = ctx.saved_tensors

        def work(chunk: slice) -> tuple[Tensor, dict[str, Tensor]]:
            hidden, tiles = ctx.kept.pop(chunk.start, None) or _forward(ctx.weights, images[chunk], query[chunk])
            return _backward(ctx.weights, images[chunk], hidden, tiles, of_summary[chunk], of_mixed[chunk])

        results = _on_each_core(work, ctx.chunks)
        if ctx.memory is not None:
            ctx.spare[:], ctx.memory = [ctx.memory], None
        of_weights = (torch.stack([sums[name] for _, sums in results]).float().sum(0) for name in Weights._fields)
        return None, None, torch.cat([of_query for of_query, _ in results]), *of_weights


def _memory(spare: list[Tensor], weights: Weights, images: Tensor) -> Tensor:
    """A row for each sample's large tensors, at least. NumPy, unlike torch, asks Linux for huge pages."""
    if spare and len(spare[0]) >= len(images) and spare[0].dtype == images.dtype:
        return spare.pop()
    size = images[0, 0].numel() * sum(_widths(weights)) * images.dtype.itemsize
    return torch.from_numpy(np.empty((len(images), size), np.uint8)).view(images.dtype)


def _on_each_core(work: Callable, chunks: list[slice]) -> list:
    """`map`, on torch's number of threads. Each works alone, so the results do not depend on how many there are."""

    def alone(chunk: slice) -> Any:
        with torch.inference_mode(), torch.autocast("cpu", enabled=False):
            return work(chunk)

    threads = torch.get_num_threads()
    if threads == 1:
        return list(map(alone, chunks))
    try:
        with ThreadPoolExecutor(threads, initializer=_use_one_thread) as pool:
            return list(pool.map(alone, chunks))
    finally:
        torch.set_num_threads(threads)  # for threads that start later


def _use_one_thread() -> None:
    torch.get_num_threads()  # a thread's first call sets its count to the process's
    torch.set_num_threads(1)


def _forward(
    weights: Weights, images: Tensor, query: Tensor, memory: Tensor | None = None
) -> tuple[Tensor, list[_Tile]]:
    """A chunk's first convolution, and its tiles. Their large tensors go into `memory`, if there is any."""
    hidden = conv2d(images, weights.first, weights.first_bias, padding=2)
    _elu(hidden, out=hidden)
    position = (images[:, 0].contiguous() @ weights.from_heights).add_(weights.from_xy)
    tiles = []
    for tile in _tiles(len(images)):
        size = images[tile, 0].numel() * sum(_widths(weights))
        space = images.new_empty(size) if memory is None else memory[tile].flatten()[:size]
        tiles.append(_forward_tile(weights, hidden[tile], position[tile], query[tile], space))
    return hidden, tiles


def _forward_tile(weights: Weights, hidden: Tensor, position: Tensor, query: Tensor, space: Tensor) -> _Tile:
    count, _, rows, columns = hidden.shape
    parts = space.split([count * rows * columns * width for width in _widths(weights)])
    cells, features, attention = (part.view(count, rows, columns, -1) for part in parts)
    local = _convolve(hidden.permute(0, 2, 3, 1), weights.second, weights.second_bias)
    _elu(torch.cat([local, position.view(count, rows, columns, -1)], dim=3), out=features)
    _elu(_convolve(features, weights.fuse[..., None, None], weights.fuse_bias), out=cells)
    candidates = _convolve(cells, weights.summary[..., None, None]).permute(0, 3, 1, 2)
    summary, winners = adaptive_max_pool2d(candidates, 1, return_indices=True)  # vectorised, which `max` is not
    cells, attention, summary = cells.flatten(1, 2), attention.flatten(1, 2), summary.flatten(1)
    winners = winners.flatten(1) + rows * columns * torch.arange(count)[:, None]
    query = torch.addmm(query, summary.float(), weights.query.T).view(count, len(weights.key), -1).transpose(0, 1)
    through_keys = (query @ weights.key).transpose(0, 1).to(cells.dtype, memory_format=torch.contiguous_format)
    torch.softmax(cells @ through_keys.mT, 1, out=attention)
    mixed = attention.mT @ cells
    return _Tile(features.flatten(0, 2), cells, winners, summary, query, through_keys, attention, mixed)


def _backward(
    weights: Weights, images: Tensor, hidden: Tensor, tiles: list[_Tile], of_summary: Tensor, of_mixed: Tensor
) -> tuple[Tensor, dict[str, Tensor]]:
    """The gradients of a chunk's query, and of the weights."""
    count, _, rows, columns = images.shape
    of_local = images.new_empty(count, rows, columns, len(weights.second))
    of_position = images.new_empty(count, rows, columns, weights.from_xy.shape[1] // columns)
    of_query = torch.empty(count, len(weights.query))
    sums: dict[str, Any] = defaultdict(float)
    for tile, saved in zip(_tiles(count), tiles, strict=True):
        of_features, of_query[tile], parts = _backward_tile(weights, saved, of_summary[tile], of_mixed[tile])
        of_features = of_features.view(-1, rows, columns, of_features.shape[1])
        of_local[tile], of_position[tile] = of_features.split(len(weights.second), dim=3)
        for name, part in parts.items():
            sums[name] += part.float()
    sums["from_heights"] = images[:, 0].reshape(-1, columns).T @ of_position.view(count * rows, -1)
    sums["from_xy"] = of_position.flatten(2).sum(0)
    of_local = of_local.permute(0, 3, 1, 2)
    sums["second"], sums["second_bias"] = _of_kernel(of_local, hidden, weights.second)
    of_hidden = _through_elu_(_of_input(of_local, weights.second), hidden)
    sums["first"], sums["first_bias"] = _of_kernel(of_hidden, images, weights.first)
    return of_query, sums


def _backward_tile(
    weights: Weights, tile: _Tile, of_summary: Tensor, of_mixed: Tensor
) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
    """The gradients of a tile's features before their ELU, of its query, and of the weights that it used."""
    of_mixed, cells = of_mixed.contiguous(), tile.cells.flatten(0, 1)
    of_scores = torch.ops.aten._softmax_backward_data(tile.cells @ of_mixed.mT, tile.attention, 1, cells.dtype)
    of_through_keys = (of_scores.mT @ tile.cells).float().transpose(0, 1)
    of_query = (of_through_keys @ weights.key.mT).transpose(0, 1).flatten(1)
    of_summary = (of_summary + of_query @ weights.query).to(cells.dtype)
    # The cells are both values and keys, and one product gives the sum of the two gradients.
    of_cells = torch.cat([tile.attention, of_scores], dim=2) @ torch.cat([of_mixed, tile.through_keys], dim=1)
    of_winners = of_summary[..., None] * weights.summary
    of_cells = of_cells.flatten(0, 1).index_add_(0, tile.winners.flatten(), of_winners.flatten(0, 1))
    of_cells = _through_elu_(of_cells, cells)
    parts = {
        "key": tile.query.mT @ of_through_keys,
        "query": of_query.T @ tile.summary.float(),
        "summary": embedding_bag(tile.winners.T, cells, mode="sum", per_sample_weights=of_summary.T),
        "fuse_bias": of_cells.sum(0),
        "fuse": of_cells.T @ tile.features,
    }
    return _through_elu_(of_cells @ weights.fuse, tile.features), of_query, parts


def _widths(weights: Weights) -> list[int]:
    """The numbers to a cell in a tile's `cells`, `features` and `attention`."""
    return [*weights.fuse.shape, len(weights.key)]


def _convolve(images: Tensor, kernel: Tensor, bias: Tensor | None = None) -> Tensor:
    """A convolution that keeps the size of `images` [N, rows, columns, channels]."""
    return conv2d(images.permute(0, 3, 1, 2), kernel, bias, padding=kernel.shape[-1] // 2).permute(0, 2, 3, 1)


def _tiles(count: int) -> list[slice]:
    return [slice(start, start + TILE) for start in range(0, count, TILE)]


def _elu(values: Tensor, out: Tensor) -> None:
    """ELU. Torch's spends its time in `expm1`; in bfloat16, `exp` less one is within 0.004 of it."""
    if values.dtype == torch.bfloat16:
        # Of x and exp(x) - 1, ELU is the nearer to zero. Floats of one sign are ordered by size as their bits are.
        torch.minimum(values.view(torch.int16), values.exp().sub_(1).view(torch.int16), out=out.view(torch.int16))
    else:
        torch.ops.aten.elu.out(values, out=out)


def _through_elu_(gradient: Tensor, result: Tensor) -> Tensor:
    """Carry a gradient back through the ELU that gave `result`, in place."""
    return torch.ops.aten.elu_backward.grad_input(gradient, 1, 1, 1, True, result, grad_input=gradient)


def _of_kernel(gradient: Tensor, images: Tensor, kernel: Tensor) -> tuple[Tensor, Tensor]:
    """The gradients of a 5 x 5 convolution's kernel and bias."""
    return torch.ops.aten.convolution_backward(
        gradient, images, kernel, [len(kernel)], [1, 1], [2, 2], [1, 1], False, [0, 0], 1, [False, True, True]
    )[1:]


def _of_input(gradient: Tensor, kernel: Tensor) -> Tensor:
    """The gradient of a 5 x 5 convolution's input. Its 8 channels half fill a vector, so two rows are made at once."""
    turned = kernel.transpose(0, 1).flip(2, 3)
    two_rows = torch.cat([pad(turned, (0, 0, 0, 1)), pad(turned, (0, 0, 1, 0))])
    pairs = conv2d(gradient, two_rows, stride=(2, 1), padding=(3, 2)).permute(0, 2, 3, 1)
    rows = torch.stack(pairs.chunk(2, dim=3), dim=2).flatten(1, 2)
    return rows[:, 1 : 1 + gradient.shape[2]].permute(0, 3, 1, 2)
