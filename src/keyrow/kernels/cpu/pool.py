"""Pool rows by bag, and the gradients that need the rows themselves.

Entry i stands for `rows[slots[i]]`, which is zeros where the slot is negative. Rows are
contiguous; outputs and gradients may be columns of a wider matrix, so they have a stride.
"""

from functools import cache
from typing import Any

import numpy as np
from numba import types

from keyrow.kernels.cpu.bags import MEAN, SQRTN, SUM, bounds, divisor_of
from keyrow.kernels.cpu.compiler import Kernel, inline, kernel
from keyrow.kernels.cpu.pointers import Floats, Int32s, Int64s, address_of, advance, on_stack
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

# rows, width, slots, last slot's position, weights
Entries = tuple[Floats, int, Int32s, int, Floats]

_LOOKAHEAD = 24


@inline
def _weighted_row(span: Span, entries: Entries, i: int) -> Any:
    rows, width, slots, _, weights = entries
    if slots[i] < 0:
        return filled(rows, span, 0)
    row = load(advance(rows, slots[i] * width), span)
    return row * weights[i] if address_of(weights) else row


@tiled(128, 64, 16, 4, 1)
def _sum_bag(
    span: Span, entries: Entries, first: int, last: int, divisor: float, out: Floats
) -> None:
    rows, width, slots, end, weights = entries
    result = filled(rows, span, 0)
    for i in range(first, last):
        prefetch_span(advance(rows, slots[min(i + _LOOKAHEAD, end)] * width), span)
        if slots[i] >= 0:
            row = load(advance(rows, slots[i] * width), span)
            result = multiply_add(row, weights[i], result) if address_of(weights) else result + row
    if divisor != 1:
        result = result / divisor if divisor != 0 else filled(rows, span, 0)
    store(out, span, result)


@inline
def _maximum(span: Span, entries: Entries, first: int, last: int) -> Any:
    rows, width, slots, end, _ = entries
    best = filled(rows, span, -np.inf if last > first else 0.0)
    for i in range(first, last):
        prefetch_span(advance(rows, slots[min(i + _LOOKAHEAD, end)] * width), span)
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
def _dot(span: Span, left: Floats, right: Floats, ahead: Floats, result: Floats) -> None:
    prefetch_span(ahead, span)
    result[0] += total(load(left, span) * load(right, span))


@cache
def pool(dtype: str, maximum: bool, fixed_width: int = 0) -> Kernel:
    """The kernel that writes each bag's maximum, or else its sum over the mode's divisor.

    With `fixed_width` it serves that width alone, without loops over tiles, and to the same bits.
    """
    Reals: Any = types.CPointer(getattr(types, dtype))
    pool_bag = _max_bag if maximum else _sum_bag

    def pool(
        start: int,
        stop: int,
        rows: Reals,
        width: int,
        slots: Int32s,
        entry_count: int,
        offsets: Int64s,
        length: int,
        weights: Reals,
        mode: int,
        out: Reals,
        stride: int,
    ) -> None:
        width = fixed_width or width
        entries = rows, width, slots, entry_count - 1, weights
        for bag in range(start, stop):
            first, last = bounds(offsets, length, bag)
            divisor = divisor_of(mode, weights, first, last)
            pool_bag(width, entries, first, last, divisor, advance(out, bag * stride))

    return kernel(pool, f"{'max' if maximum else 'sum'}_{dtype}_{fixed_width}")


@cache
def max_gradient(dtype: str) -> Kernel:
    """The kernel that gives each entry a gradient row: the bag's, where it is the first maximum."""
    Reals: Any = types.CPointer(getattr(types, dtype))

    def max_gradient(
        start: int,
        stop: int,
        rows: Reals,
        width: int,
        slots: Int32s,
        entry_count: int,
        offsets: Int64s,
        length: int,
        weights: Reals,
        _: int,
        gradient: Reals,
        stride: int,
        out: Reals,
    ) -> None:
        entries = rows, width, slots, entry_count - 1, weights
        for bag in range(start, stop):
            first, last = bounds(offsets, length, bag)
            _route_to_maximum(width, entries, first, last, advance(gradient, bag * stride), out)

    return kernel(max_gradient, dtype)


@cache
def weight_gradient(dtype: str) -> Kernel:
    """The kernel that gives each weight its gradient, in every mode but the maximum."""
    Reals: Any = types.CPointer(getattr(types, dtype))
    real = getattr(np, dtype)

    def weight_gradient(
        start: int,
        stop: int,
        rows: Reals,
        width: int,
        slots: Int32s,
        entry_count: int,
        offsets: Int64s,
        length: int,
        weights: Reals,
        mode: int,
        gradient: Reals,
        stride: int,
        out: Reals,
    ) -> None:
        dot = on_stack(1, real)
        for bag in range(start, stop):
            first, last = bounds(offsets, length, bag)
            divisor = divisor_of(mode, weights, first, last)
            along_result = 0.0
            for i in range(first, last):
                dot[0] = 0
                if slots[i] >= 0 and divisor != 0:
                    ahead = advance(rows, slots[min(i + _LOOKAHEAD, entry_count - 1)] * width)
                    row = advance(rows, slots[i] * width)
                    _dot(width, row, advance(gradient, bag * stride), ahead, dot)
                    dot[0] /= divisor
                out[i] = dot[0]
                along_result += dot[0] * weights[i]
            if mode != SUM and mode != MEAN and divisor != 0:  # the divisor depends on the weights
                for i in range(first, last):
                    slope = weights[i] / divisor if mode == SQRTN else 1.0
                    out[i] -= along_result * slope / divisor

    return kernel(weight_gradient, dtype)
