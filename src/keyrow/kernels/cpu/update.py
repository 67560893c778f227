"""Sum each row's gradients and apply a rule, in one pass that never stores the sums."""

from functools import cache
from typing import Any

import numpy as np
from numba import types

from keyrow.kernels.cpu.compiler import Kernel, inline, kernel
from keyrow.kernels.cpu.pointers import (
    CACHE_LINE,
    Doubles,
    Floats,
    Int32s,
    Int64s,
    address_of,
    advance,
    pointer_like,
    pointer_to,
    prefetch,
)
from keyrow.kernels.cpu.rows import prefetch_row
from keyrow.kernels.cpu.rules import RULES
from keyrow.kernels.cpu.simd import Span, filled, load, multiply_add, prefetch_span, store, tiled
from keyrow.kernels.cpu.transpose import TERM_MASK, sort_part

_ROWS_AHEAD, _TERMS_AHEAD = 12, 8


def sum_bytes(row_bytes: int) -> int:
    """The scratch for one part's running sum. Parts must not share a cache line."""
    return (row_bytes // CACHE_LINE + 2) * CACHE_LINE


@tiled(128, 64, 16, 4, 1)
def _sum_terms(
    span: Span, items: Int64s, first: int, last: int, end: int, terms: Int64s, out: Floats
) -> None:
    factors = pointer_to(address_of(terms), np.float64)
    result = filled(out, span, 0)
    for i in range(first, last):
        ahead = items[min(i + _TERMS_AHEAD, end)] & TERM_MASK
        prefetch_span(pointer_like(terms[2 * ahead], out), span)
        term = items[i] & TERM_MASK
        gradient = load(pointer_like(terms[2 * term], out), span)
        result = multiply_add(gradient, factors[2 * term + 1], result)
    store(out, span, result)


@inline
def _prefetch_if_there(column: Floats, slot: int, row_bytes: int) -> None:
    if address_of(column):
        prefetch_row(pointer_to(address_of(column) + slot * row_bytes, np.uint8), row_bytes)


@cache
def update(rule_name: str, dtype: str) -> Kernel:
    """The kernel for one of `RULES`. Its range is the parts into which the slots are split."""
    Reals: Any = types.CPointer(getattr(types, dtype))
    rule, itemsize, is_norm = RULES[rule_name], np.dtype(dtype).itemsize, rule_name == "norm"

    def update(
        part: int,
        _: int,
        parts: int,
        items: Int64s,
        count: int,
        terms: Int64s,
        slot_bits: int,
        scratch: Int64s,
        sums: Reals,
        sum_stride: int,
        width: int,
        rows: Reals,
        first_state: Reals,
        second_state: Reals,
        third_state: Reals,
        scalars: Reals,
        settings: Floats,
        stamps: Int32s,
        stamp: int,
        results: Doubles,
    ) -> None:
        items, starts, runs = sort_part(items, count, part, parts, slot_bits, scratch)
        gradient, row_bytes, result = advance(sums, part * sum_stride), width * itemsize, 0.0
        for run in range(runs):
            ahead = items[starts[min(run + _ROWS_AHEAD, runs - 1)]] >> 32
            _prefetch_if_there(rows, ahead, row_bytes)
            _prefetch_if_there(first_state, ahead, row_bytes)
            _prefetch_if_there(second_state, ahead, row_bytes)
            _prefetch_if_there(third_state, ahead, row_bytes)
            if address_of(scalars):
                prefetch(scalars, ahead)
            slot = items[starts[run]] >> 32
            if address_of(stamps):
                prefetch(stamps, ahead)
                stamps[slot] = stamp
            _sum_terms(
                width, items, starts[run], starts[run + 1], starts[runs] - 1, terms, gradient
            )
            at = slot * width
            state = (
                advance(first_state, at),
                advance(second_state, at),
                advance(third_state, at),
                advance(scalars, slot),
            )
            value = rule(width, gradient, advance(rows, at), state, settings)
            if is_norm:
                result = np.maximum(result, value) if settings[0] == np.inf else result + value
        if is_norm:
            results[part] = result

    return kernel(update, f"{rule_name}_{dtype}")
