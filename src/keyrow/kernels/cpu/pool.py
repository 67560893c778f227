"""Pool rows by bag, and the gradients that need the rows themselves.

Each kernel takes an array of `records.POOLING`, and its range is the pieces of `lookup.piece_of`.
It is compiled for the dtype of the result and for the way in which the rows are stored.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from keyrow.kernels.cpu.bags import MEAN, SQRTN, SUM, bounds, divisor_of
from keyrow.kernels.cpu.compiler import Kernel, inline, kernel
from keyrow.kernels.cpu.deltas import find_with_any_delta, find_without_delta
from keyrow.kernels.cpu.halves import widen
from keyrow.kernels.cpu.lookup import entries_of, keep_ids, piece_of
from keyrow.kernels.cpu.pointers import (
    Floats,
    Int32s,
    address_of,
    advance,
    on_stack,
    pointer_like,
    pointer_to,
    prefetch,
)
from keyrow.kernels.cpu.records import INT8, READ_AS, WITH_DELTA, pooling_at
from keyrow.kernels.cpu.rows import Rows, place_of, prefetch_row
from keyrow.kernels.cpu.simd import (
    Span,
    filled,
    if_beats,
    load,
    multiply_add,
    prefetch_span,
    store,
    tiled,
    total,
)

# rows, width, slots, the position of the last slot that may be read, weights
Entries = tuple[Rows, int, Int32s, int, Floats]

_LOOKAHEAD = 24


@inline
def _row(span: Span, entries: Entries, slot: int) -> Any:
    row, scales = place_of(entries[0], entries[1], slot)
    return widen(load(row, span), scales[slot] if address_of(entries[0][1]) else np.float32(1))


@inline
def _weighted_row(span: Span, entries: Entries, i: int) -> Any:
    slots, weights = entries[2], entries[4]
    if slots[i] < 0:
        return filled(weights, span, 0)
    row = _row(span, entries, slots[i])
    return row * weights[i] if address_of(weights) else row


@inline
def _prefetch_ahead(span: Span, entries: Entries, i: int) -> None:
    rows, width, slots, end, _ = entries
    slot = slots[min(i + _LOOKAHEAD, end)]
    row, scales = place_of(rows, width, slot)
    prefetch_span(row, span)
    if address_of(rows[1]):
        prefetch(scales, slot)


@tiled(128, 64, 16, 4, 1)
def _sum_bag(
    span: Span, entries: Entries, first: int, last: int, divisor: float, out: Floats
) -> None:
    slots, weights, result = entries[2], entries[4], filled(out, span, 0)
    for i in range(first, last):
        _prefetch_ahead(span, entries, i)
        if slots[i] >= 0:
            row = _row(span, entries, slots[i])
            result = multiply_add(row, weights[i], result) if address_of(weights) else result + row
    if divisor != 1:
        result = result / divisor if divisor != 0 else filled(out, span, 0)
    store(out, span, result)


@inline
def _maximum(span: Span, entries: Entries, first: int, last: int) -> Any:
    best = filled(entries[4], span, -np.inf if last > first else 0.0)
    for i in range(first, last):
        _prefetch_ahead(span, entries, i)
        row = _weighted_row(span, entries, i)
        best = if_beats(row, best, row, best)
    return best


@tiled(64, 16, 4, 1)
def _max_bag(span: Span, entries: Entries, first: int, last: int, _: float, out: Floats) -> None:
    store(out, span, _maximum(span, entries, first, last))


@tiled(16, 4, 1)
def _route_to_maximum(
    span: Span, entries: Entries, first: int, last: int, gradient: Floats, out: Floats
) -> None:
    best, unclaimed = _maximum(span, entries, first, last), load(gradient, span)
    for i in range(first, last):
        row = _weighted_row(span, entries, i)
        store(advance(out, i * entries[1]), span, if_beats(best, row, 0, unclaimed))
        unclaimed = if_beats(best, row, unclaimed, 0)


@tiled(16, 4, 1)
def _dot(span: Span, entries: Entries, i: int, gradient: Floats, result: Floats) -> None:
    _prefetch_ahead(span, entries, i)
    result[0] += total(_row(span, entries, entries[2][i]) * load(gradient, span))


@inline
def _sum(entries: Entries, first: int, last: int, mode: int, out: Floats, _: Floats) -> None:
    _sum_bag(entries[1], entries, first, last, divisor_of(mode, entries[4], first, last), out)


@inline
def _max(entries: Entries, first: int, last: int, _: int, out: Floats, __: Floats) -> None:
    _max_bag(entries[1], entries, first, last, 1.0, out)


@inline
def _max_gradient(
    entries: Entries, first: int, last: int, _: int, gradient: Floats, out: Floats
) -> None:
    """Give each entry a gradient row: the bag's, where it is the first maximum."""
    _route_to_maximum(entries[1], entries, first, last, gradient, out)


@inline
def _weight_gradient(
    entries: Entries, first: int, last: int, mode: int, gradient: Floats, out: Floats
) -> None:
    """Give each weight its gradient, in every mode but the maximum."""
    weights, dot = entries[4], pointer_like(address_of(on_stack(1, np.float64)), out)
    divisor, along_result = divisor_of(mode, weights, first, last), 0.0
    for i in range(first, last):
        dot[0] = 0
        if entries[2][i] >= 0 and divisor != 0:
            _dot(entries[1], entries, i, gradient, dot)
            dot[0] /= divisor
        out[i] = dot[0]
        along_result += dot[0] * weights[i]
    if mode != SUM and mode != MEAN and divisor != 0:  # the divisor depends on the weights
        for i in range(first, last):
            slope = weights[i] / divisor if mode == SQRTN else 1.0
            out[i] -= along_result * slope / divisor


# Each takes `(entries, first, last, mode, the bag's row of the matrix, the pooling's result)`.
_STEPS: dict[str, Callable[..., None]] = {
    "sum": _sum,
    "max": _max,
    "max_gradient": _max_gradient,
    "weight_gradient": _weight_gradient,
}


@cache
def over_bags(step_name: str, dtype: str, stored: int, fixed_width: int = 0) -> Kernel:
    """The kernel that takes a step for each bag. To pool, it first finds the slots that it lacks.

    With `fixed_width` it serves that width alone, without loops over tiles, and to the same bits.
    """
    step, real, finds = _STEPS[step_name], getattr(np, dtype), step_name in ("sum", "max")
    kind, has_deltas = READ_AS.get(stored & ~WITH_DELTA, real), bool(stored & WITH_DELTA)
    itemsize, is_scaled = np.dtype(kind).itemsize, kind is READ_AS[INT8]
    find = find_with_any_delta if has_deltas else find_without_delta
    # For bags of one id, the general loop spends more on each bag than on its row.
    has_single_loop = step_name == "sum" and fixed_width > 0

    def over_bags(start: int, stop: int, poolings: int, blocks: int) -> None:
        for piece in range(start, stop):
            number, first_bag, last_bag = piece_of(poolings, blocks, piece)
            pooling = pooling_at(poolings, number)
            begin, end = entries_of(pooling, first_bag, last_bag)
            if finds and pooling.index and not pooling.learns:
                ids, slots = keep_ids(pooling, begin, end)
                find(pooling, ids, slots, begin, end)
            width, slots = fixed_width or pooling.width, pointer_to(pooling.slots, np.int32)
            weights = pointer_to(pooling.weights, real)
            # What a kernel has no use for is a constant zero, and so costs it nothing.
            rows = (
                pointer_to(pooling.rows, kind),
                pointer_to(pooling.scales if is_scaled else 0, np.float32),
                pooling.row_count,
                pooling.row_shift if has_deltas else 0,
                pooling.scale_shift if has_deltas else 0,
            )
            for i in range(begin, min(begin + _LOOKAHEAD, end)):
                row, _ = place_of(rows, width, slots[i])
                prefetch_row(pointer_to(address_of(row), np.uint8), width * itemsize)
            entries = rows, width, slots, end - 1, weights
            offsets, length = pointer_to(pooling.offsets, np.int64), pooling.length
            matrix = advance(pointer_to(pooling.matrix, real), pooling.column)
            mode, stride, result = pooling.mode, pooling.stride, pointer_to(pooling.result, real)
            if has_single_loop and length == 1 and not (pooling.offsets or pooling.weights):
                unweighted = rows, width, slots, end - 1, pointer_to(0, real)
                for bag in range(first_bag, last_bag):
                    step(unweighted, bag, bag + 1, SUM, advance(matrix, bag * stride), result)
                continue
            for bag in range(first_bag, last_bag):
                first, last = bounds(offsets, length, bag)
                step(entries, first, last, mode, advance(matrix, bag * stride), result)

    return kernel(over_bags, f"{step_name}_{dtype}_{stored}_{fixed_width}")
