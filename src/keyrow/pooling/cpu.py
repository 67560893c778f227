"""The CPU engine: turns poolings into jobs, so that all features share each launch."""

import math
from collections.abc import Sequence
from dataclasses import replace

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
from keyrow.pooling.jobs import Block, NewRows, Pooling, Update, address_or_zero, dense_updates

ROWS_ON_HOST = True

_NAMES = {torch.float32: "float32", torch.float64: "float64"}
# Numbers in a piece of work: worth a thread's while, and small enough to even out the threads.
_PIECE = 1 << 16
# Every part scans all of a table's items, so a part must have enough of its own to make up for it.
_SMALLEST_PART, _MOST_PARTS = 2048, 16

_outputs, _workspaces = Buffers(keep=8), Buffers(keep=2)


def empty(count: int, width: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """An uninitialised matrix."""
    return _outputs.tensor((count, width), dtype)


def pool(blocks: Sequence[Block]) -> None:
    """Write each pooling's result to its block. All have one dtype."""
    sums: list[Job] = []
    maxima: list[Job] = []
    for block in blocks:
        (maxima if block.pooling.mode == MAX else sums).append(_job(block))
    for maximum, jobs in enumerate((sums, maxima)):
        if jobs:
            pool_kernels.pool(_NAMES[blocks[0].matrix.dtype], bool(maximum)).launch(jobs)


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
    apply("keep", updates)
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
        if width == 1:
            scatter.narrow(step, dtype)(size, *operands, grain=None if reducing else piece)
        elif width and reducing:
            # Every thread scans the whole index, which narrow rows do not make up for.
            parts = min(threads.available(), size // piece + 1, width // 4 + 1)
            grain = -(-self._count // parts)
            scatter.wide(step, dtype)(self._count, size, width, *operands, grain=grain)
        elif width:
            scatter.wide(step, dtype)(size, size, width, *operands, grain=piece)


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
        0 if bags.weights is None else bags.weights.data_ptr(),
        pooling.mode,
        matrix.data_ptr() + block.column * matrix.element_size(),
        matrix.stride(0),
    )


def _terms(pooling: Pooling) -> int:
    return pooling.bags.count if pooling.bags.weights is None else pooling.bags.entries


def _run(rule: str, updates: Sequence[Update], parts: Sequence[int], results: int = 0) -> None:
    if not updates:
        return
    dtype = updates[0].gradients[0].matrix.dtype
    itemsize = dtype.itemsize
    layouts = [_Layout(u, count, itemsize) for u, count in zip(updates, parts, strict=True)]
    workspace = _workspaces.array(sum([layout.size for layout in layouts]), np.uint8)
    settings = {own: np.array(own, np.float32) for own in {u.settings for u in updates}}
    settings_at = {own: address_of(array) for own, array in settings.items()}

    base = address_of(workspace)
    itemise_jobs, update_jobs = [], []
    for number, (update, layout) in enumerate(zip(updates, layouts, strict=True)):
        items, terms, first_term = base, base + layout.terms, 0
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
        update_jobs.append(
            (
                *(layout.parts, 1, layout.parts, base, layout.entries, terms),
                *(max(update.extent - 1, 1).bit_length(), base + layout.scratch),
                *(base + layout.sums, layout.sum_bytes // itemsize, layout.width),
                *map(address_or_zero, (update.rows, *update.state)),
                *(settings_at[update.settings], address_or_zero(update.stamps), update.stamp),
                results and results + 8 * _MOST_PARTS * number,
            )
        )
        base += layout.size
    transpose.itemise(_NAMES[dtype]).launch(itemise_jobs)
    # The largest first, so that the threads finish together.
    update_jobs.sort(key=lambda job: -job[4] * job[10] // job[0])
    update_kernels.update(rule, _NAMES[dtype]).launch(update_jobs)


class _Layout:
    """Byte offsets within one update's share of the workspace, which starts with its items."""

    __slots__ = ("entries", "parts", "scratch", "size", "sum_bytes", "sums", "terms", "width")

    def __init__(self, update: Update, parts: int, itemsize: int) -> None:
        self.parts, self.entries = parts, update.entries
        self.width = update.width
        self.sum_bytes = update_kernels.sum_bytes(self.width * itemsize)
        self.scratch = 8 * (self.entries + 1)
        self.terms = self.scratch + 8 * transpose.scratch_words(self.entries, parts)
        end = self.terms + 16 * sum([_terms(gradient.pooling) for gradient in update.gradients])
        self.sums = -(-end // 64) * 64
        self.size = self.sums + parts * self.sum_bytes
