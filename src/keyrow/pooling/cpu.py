"""The CPU engine: turns poolings into jobs, so that all features share each launch."""

import math
from array import array
from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor

from keyrow.buffers import Buffers, address_of
from keyrow.kernels.cpu import pool as pool_kernels
from keyrow.kernels.cpu import scatter, threads, transpose
from keyrow.kernels.cpu import update as update_kernels
from keyrow.kernels.cpu.bags import MAX, SUM
from keyrow.kernels.cpu.compiler import Job
from keyrow.kernels.cpu.initial import initialise
from keyrow.kernels.cpu.pointers import CACHE_LINE
from keyrow.kernels.cpu.rows import clear_unstamped
from keyrow.pooling.jobs import Block, NewRows, Pooling, Update, address_or_zero, dense_updates

ROWS_ON_HOST = True

_NAMES = {torch.float32: "float32", torch.float64: "float64"}
# Numbers in a piece of work: worth a thread's while, and small enough to even out the threads.
_PIECE = 1 << 16
# Every part scans all of a table's items, so a part must have enough of its own to make up for it.
_SMALLEST_PART, _MOST_PARTS = 2048, 16
# Narrow rows spend much of their time in the loops over tiles.
_FIXED_WIDTHS, _WORTH_COMPILING = {8, 16, 32, 64}, 1 << 15
_MOST_PACKED_BYTES = 2 << 20

_outputs, _workspaces = Buffers(keep=16), Buffers(keep=2)


def empty(count: int, width: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """An uninitialised matrix."""
    return _outputs.tensor((count, width), dtype)


def pool(blocks: Sequence[Block]) -> None:
    """Write each pooling's result to its block. All have one dtype."""
    sums = [block for block in blocks if block.pooling.mode != MAX]
    maxima = [block for block in blocks if block.pooling.mode == MAX]
    for own in filter(None, (sums, maxima)):
        entries = sum([block.pooling.bags.entries for block in own])
        width = _fixed_width({block.pooling.width for block in own}, entries)
        kernel = pool_kernels.pool(_NAMES[own[0].matrix.dtype], own is maxima, width)
        kernel.launch([_job(block) for block in own])


def route_maximum(gradient: Block) -> Block:
    """The gradient of a maximum, as the gradient of the same entries unpooled."""
    pooling, matrix = gradient.pooling, gradient.matrix
    routed = empty(pooling.bags.entries, pooling.width, matrix.dtype, matrix.device)
    pool_kernels.max_gradient(_NAMES[matrix.dtype]).launch([(*_job(gradient), routed.data_ptr())])
    return Block(replace(pooling, bags=pooling.bags.unpooled(), mode=SUM), routed)


def weight_gradients(gradients: Sequence[Block]) -> list[Tensor]:
    """The gradient of each pooling's weights. None is a maximum."""
    results = [g.matrix.new_empty(g.pooling.bags.entries) for g in gradients]
    jobs = [(*_job(g), result.data_ptr()) for g, result in zip(gradients, results, strict=True)]
    if jobs:
        pool_kernels.weight_gradient(_NAMES[results[0].dtype]).launch(jobs)
    return results


def row_gradients(requests: Sequence[tuple[Sequence[Block], int]]) -> list[Tensor]:
    """For each `(gradients, count)`, the dense gradient of the `count` rows that they pooled."""
    results, updates = dense_updates(requests, empty)
    # Most rows get a gradient, so zeroing all of them first would write them twice.
    counts = [update.extent for update in updates]
    for update, stamps in zip(
        updates,
        torch.zeros(sum(counts), dtype=torch.int32, device="cpu").split_with_sizes(counts),
        strict=True,
    ):
        update.stamps, update.stamp = stamps, 1
    apply("keep", updates)
    clear_unstamped.launch(
        [
            (
                u.extent,
                _PIECE // 4,
                rows.data_ptr(),
                u.width * rows.element_size(),
                u.stamps.data_ptr(),
            )
            for u, rows in zip(updates, results, strict=True)
        ]
    )
    return results


def norms(updates: Sequence[Update], power: float) -> Tensor:
    """Float64 terms whose sum is Σ|g|^power, or for infinity whose maximum is the largest |g|."""
    # The split decides the order of the sum, so here it must not depend on the threads.
    parts = [min(u.entries // (16 * _SMALLEST_PART) + 1, _MOST_PARTS) for u in updates]
    results = torch.zeros(len(updates), _MOST_PARTS, dtype=torch.float64, device="cpu")
    _run("norm", [replace(u, settings=(power,)) for u in updates], parts, results.data_ptr())
    return results.view(-1)


def apply(rule: str, updates: Sequence[Update]) -> None:
    """Run the updates, in two launches."""
    work = [u.entries * max(u.width, 16) for u in updates]
    share = max(sum(work), 1) / threads.available()
    # A table is split only if it is more than one thread's share of the work.
    parts = [
        max(1, min(_parts_for(own / share), u.entries // _SMALLEST_PART, _MOST_PARTS))
        for u, own in zip(updates, work, strict=True)
    ]
    _run(rule, updates, parts)


def initialise_rows(requests: Sequence[NewRows]) -> None:
    """Draw the first values of new rows."""
    initialise.launch(
        [
            (
                *(len(slots), max(1, _PIECE // 4 // width), rows.data_ptr(), width),
                *(
                    address_of(slots),
                    id_of_slot.data_ptr(),
                    seed,
                    scale,
                    address_or_zero(quantiles),
                ),
            )
            for rows, width, slots, id_of_slot, seed, scale, quantiles in requests
        ]
    )


class Groups:
    """The group of each row, as contiguous int64 numbers below `count`."""

    def __init__(self, index: Tensor, count: int) -> None:
        self._index, self._count = index, count

    def run(
        self,
        step: str,
        *,
        rows: Tensor | None = None,
        others: Tensor | None = None,
        first: Tensor,
        second: Tensor | None = None,
        out: Tensor | None = None,
    ) -> None:
        """Apply a step of `kernels.cpu.scatter` to every row. Matrices are contiguous."""
        size, width, dtype = len(self._index), first.shape[1], _NAMES[first.dtype]
        operands = self._index, rows, others, first, second, out
        piece, reducing = _PIECE // max(width, 1) + 1, step in scatter.REDUCING
        if width == 1 and reducing:
            self._reduce_narrow(step, rows, others, first, second, out)
        elif width == 1:
            scatter.narrow(step, dtype)(size, piece, 0, *operands, grain=piece)
        elif width and reducing:
            # Every thread scans the whole index, which narrow rows do not make up for.
            parts = min(threads.available(), size // piece + 1, width // 4 + 1)
            grain = -(-self._count // parts)
            scatter.wide(step, dtype)(self._count, size, width, *operands, grain=grain)
        elif width:
            scatter.wide(step, dtype)(size, size, width, *operands, grain=piece)

    def _reduce_narrow(
        self, step: str, rows: Any, others: Any, first: Tensor, second: Any, out: Any
    ) -> None:
        """Pieces reduce apart, and are then merged. Their number depends on sizes alone."""
        size, count = len(self._index), self._count
        affordable = 1 if step == "claim" else min(size // max(8 * count, _PIECE), _MOST_PARTS)
        pieces = 1 << max(affordable.bit_length() - 1, 0)
        partial, piece = first.expand(pieces, -1, -1).contiguous(), max(-(-size // pieces), 1)
        operands = self._index, rows, others, partial, second, out
        scatter.narrow(step, _NAMES[first.dtype])(size, piece, count, *operands, grain=piece)
        if pieces > 1:  # `first` came as the reduction's neutral value
            first.copy_(reduce(torch.maximum if step == "max" else torch.add, partial))


def _parts_for(shares: float) -> int:
    return math.ceil(shares - 0.1)


def _job(block: Block) -> Job:
    """The arguments with which every kernel of `pool_kernels` starts."""
    pooling, matrix = block.pooling, block.matrix
    bags, width = pooling.bags, pooling.width
    return (
        bags.count,
        _PIECE * bags.count // (max(width, 32) * (bags.entries + bags.count) + 1) + 1,
        pooling.rows.data_ptr(),
        width,
        pooling.slots_address,
        bags.entries,
        bags.offsets_address,
        bags.length,
        address_or_zero(bags.weights),
        pooling.mode,
        matrix.data_ptr() + block.column * matrix.element_size(),
        matrix.stride(0),
    )


def _terms(pooling: Pooling) -> int:
    return pooling.bags.count if pooling.bags.weights is None else pooling.bags.entries


def _fixed_width(widths: set[int], entries: int) -> int:
    """The width of a kernel of its own, where one is worth compiling; else 0."""
    return (
        next(iter(widths))
        if len(widths) == 1 and widths <= _FIXED_WIDTHS and entries >= _WORTH_COMPILING
        else 0
    )


def _run(rule: str, updates: Sequence[Update], parts: Sequence[int], results: int = 0) -> None:
    if not updates:
        return
    dtype = updates[0].gradients[0].matrix.dtype
    itemsize, thread_count = dtype.itemsize, min(threads.available(), sum(parts))
    # Each update's items, a spare word, and its terms; after them all, each thread's scratch.
    layouts, size, stride = [], 0, 0
    for update, own_parts in zip(updates, parts, strict=True):
        terms, row_bytes = (
            sum([_terms(g.pooling) for g in update.gradients]),
            update.width * itemsize,
        )
        packing = terms * own_parts <= update.entries and terms * row_bytes <= _MOST_PACKED_BYTES
        layouts.append((size, terms * packing))
        size += 8 * (update.entries + 1) + 16 * terms
        stride = max(
            stride, update_kernels.scratch_bytes(update.entries, terms * packing, row_bytes)
        )
    workspace = _workspaces.array(size + CACHE_LINE + thread_count * stride, np.uint8)
    base = address_of(workspace)
    scratch = (base + size | CACHE_LINE - 1) + 1
    settings = {own: array("f", own) for own in {update.settings for update in updates}}

    itemise_jobs, update_jobs = [], []
    for number, (update, own_parts, (start, packed)) in enumerate(
        zip(updates, parts, layouts, strict=True)
    ):
        items, first_term = base + start, 0
        terms = items + 8 * (update.entries + 1)
        update_jobs.append(
            (
                *(own_parts, 1, own_parts, items, update.entries, terms, packed),
                *(max(update.extent - 1, 1).bit_length(), 0, scratch, stride, update.width),
                *map(address_or_zero, (update.rows, *update.state)),
                *(
                    settings[update.settings].buffer_info()[0],
                    address_or_zero(update.stamps),
                    update.stamp,
                ),
                results and results + 8 * _MOST_PARTS * number,
            )
        )
        for gradient in update.gradients:
            pooling, matrix = gradient.pooling, gradient.matrix
            bags = pooling.bags
            itemise_jobs.append(
                (
                    bags.count,
                    _PIECE // 8 * bags.count // (bags.entries + 1) + 1,
                    pooling.slots_address,
                    bags.offsets_address,
                    bags.length,
                    address_or_zero(bags.weights),
                    pooling.mode,
                    gradient.scale * update.sign,
                    matrix.data_ptr() + gradient.column * itemsize,
                    matrix.stride(0),
                    items,
                    terms,
                    first_term,
                )
            )
            items += 8 * bags.entries
            first_term += _terms(pooling)
    transpose.itemise(_NAMES[dtype]).launch(itemise_jobs)
    # The largest first, so that the threads finish together.
    update_jobs.sort(key=lambda job: -job[4] * job[11] // job[0])
    width = _fixed_width({u.width for u in updates}, sum([u.entries for u in updates]))
    update_kernels.update(rule, _NAMES[dtype], width).launch(update_jobs, most_threads=thread_count)
