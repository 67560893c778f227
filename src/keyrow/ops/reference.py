"""The reductions in plain PyTorch: the definition that the kernels are tested against.

Indices are int64 and in range. Rows are `(N, D)`, in float32 or float64. Frozen models
are exported with these, so they take sizes from `shape`, which stays symbolic, and never by `len`.
"""

import math

import torch
from torch import Tensor


def scatter(rows: Tensor, index: Tensor, count: int, reduction: str) -> Tensor:
    if reduction == "sum":
        return sums_by_group(rows, index, count)
    if reduction == "mean":
        return sums_by_group(rows, index, count) / sums_by_group(
            torch.ones_like(rows), index, count
        ).clamp(min=1)
    if reduction == "max":
        maxima = _first_maximum(rows, index, count)
        return torch.where(maxima == -math.inf, maxima.detach(), maxima)
    top = extremes_by_group(rows.detach(), index, count, "amax", -math.inf)
    void = top == -math.inf
    powers = (rows - top.masked_fill(void, 0)[index]).exp()
    totals = sums_by_group(powers, index, count).masked_fill(void, 1)
    if reduction == "softmax":
        return powers / totals[index]
    return torch.where(top.isfinite(), top + totals.log(), top)


def pool(rows: Tensor, weights: Tensor | None, index: Tensor, count: int, combiner: str) -> Tensor:
    """Row i belongs to the bag `index[i]`."""
    weights = torch.ones_like(rows[:, :1]) if weights is None else weights[:, None]
    if combiner == "max":
        return _first_maximum(rows * weights, index, count)
    sums = sums_by_group(rows * weights, index, count)
    if combiner == "sum":
        return sums
    terms = {"mean": torch.ones_like(weights), "weighted_mean": weights, "sqrtn": weights**2}
    totals = sums_by_group(terms[combiner], index, count)
    divisors = totals.masked_fill(totals == 0, 1)
    return (sums / (divisors.sqrt() if combiner == "sqrtn" else divisors)).masked_fill(
        totals == 0, 0
    )


def tile(
    rows: Tensor, weights: Tensor | None, offsets: Tensor, bs: list[int], tile_len: list[int]
) -> Tensor:
    rows = rows if weights is None else rows * weights[:, None]
    padded = torch.cat([rows, rows.new_zeros(1, rows.shape[1])])
    tiles, first = [padded[:0]], 0
    for count, length in zip(bs, tile_len, strict=True):
        starts, stops = offsets[first : first + count], offsets[first + 1 : first + count + 1]
        entries = starts[:, None] + torch.arange(length, device=rows.device)
        tiles.append(
            padded[torch.where(entries < stops[:, None], entries, rows.shape[0]).flatten()]
        )
        first += count
    return torch.cat(tiles)


def bag_numbers(ends: Tensor, entries: int) -> Tensor:
    """Each entry's bag, which is the number of bags that end at or before it."""
    endings = ends.new_zeros(entries + 1).scatter_add(0, ends, torch.ones_like(ends))
    return endings.cumsum(0)[:-1]


def sums_by_group(rows: Tensor, index: Tensor, count: int) -> Tensor:
    # `index_add` would become ONNX's ScatterND, whose threads may race on a repeated index.
    zeros = rows.new_zeros(count, rows.shape[1])
    return zeros.scatter_add(0, index[:, None].expand_as(rows), rows)


def extremes_by_group(rows: Tensor, index: Tensor, count: int, which: str, start: float) -> Tensor:
    first = rows.new_full((count, rows.shape[1]), start)
    return first.scatter_reduce(0, index[:, None].expand_as(rows), rows, which)


def _first_maximum(rows: Tensor, index: Tensor, count: int) -> Tensor:
    top = extremes_by_group(rows.detach(), index, count, "amax", -math.inf)
    size = rows.shape[0]
    positions = torch.arange(size, device=rows.device)[:, None]
    candidates = torch.where((rows == top[index]) | rows.isnan(), positions, size)
    padded = torch.cat([rows, rows.new_zeros(1, rows.shape[1])])
    return padded.gather(0, extremes_by_group(candidates, index, count, "amin", size))
