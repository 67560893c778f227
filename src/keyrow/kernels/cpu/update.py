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
from keyrow.kernels.cpu.simd import Span, filled, load, prefetch_span, store, tiled
from keyrow.kernels.cpu.transpose import TERM_MASK, sort_part
from keyrow.kernels.cpu.transpose import scratch_bytes as sorting_bytes

_ROWS_AHEAD, _TERMS_AHEAD = 20, 8


def scratch_bytes(entries: int, packed_terms: int, row_bytes: int) -> int:
    """What one thread needs for a job: a row's sum, the packed terms, and room to sort."""
    size = (1 + packed_terms) * row_bytes + sorting_bytes(entries)
    return (size // CACHE_LINE + 3) * CACHE_LINE


@tiled(64, 16, 4, 1)
def _scale(span: Span, source: Floats, ahead: Floats, factor: float, target: Floats) -> None:
    prefetch_span(ahead, span)
    store(target, span, load(source, span) * factor)


@inline
def _pack(terms: Int64s, count: int, width: int, packed: Floats) -> None:
    """Columns of a wide matrix span many pages, and share few of the cache's sets."""
    factors = pointer_to(address_of(terms), np.float64)
    for term in range(count):
        ahead = pointer_like(terms[2 * min(term + _TERMS_AHEAD, count - 1)], packed)
        source, target = pointer_like(terms[2 * term], packed), advance(packed, term * width)
        _scale(width, source, ahead, factors[2 * term + 1], target)


@tiled(128, 64, 16, 4, 1)
def _sum_terms(
    span: Span,
    items: Int64s,
    first: int,
    last: int,
    end: int,
    terms: Int64s,
    packed: Floats,
    width: int,
    out: Floats,
) -> None:
    """Both ways round alike, so the bits do not depend on which is taken."""
    factors = pointer_to(address_of(terms), np.float64)
    result = filled(out, span, 0)
    for i in range(first, last):
        term, ahead = items[i] & TERM_MASK, items[min(i + _TERMS_AHEAD, end)] & TERM_MASK
        if address_of(packed):
            prefetch_span(advance(packed, ahead * width), span)
            result = result + load(advance(packed, term * width), span)
        else:
            prefetch_span(pointer_like(terms[2 * ahead], out), span)
            result = result + load(pointer_like(terms[2 * term], out), span) * factors[2 * term + 1]
    store(out, span, result)


@inline
def _prefetch_if_there(column: Floats, slot: int, row_bytes: int) -> None:
    if address_of(column):
        prefetch_row(pointer_to(address_of(column) + slot * row_bytes, np.uint8), row_bytes)


@cache
def update(rule_name: str, dtype: str, fixed_width: int = 0) -> Kernel:
    """The kernel for one of `RULES`. Its range is the parts into which the slots are split.

    With `fixed_width` it serves that width alone, without loops over tiles, and to the same bits.
    """
    Reals: Any = types.CPointer(getattr(types, dtype))
    rule, itemsize, is_norm = RULES[rule_name], np.dtype(dtype).itemsize, rule_name == "norm"

    def update(
        part: int,
        _: int,
        parts: int,
        items: Int64s,
        count: int,
        terms: Int64s,
        packed_terms: int,
        slot_bits: int,
        thread: int,
        scratch: int,
        scratch_stride: int,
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
        width = fixed_width or width
        own, row_bytes, result = scratch + thread * scratch_stride, width * itemsize, 0.0
        gradient = pointer_like(own + packed_terms * row_bytes, rows)
        sorting = pointer_like((address_of(gradient) + row_bytes | CACHE_LINE - 1) + 1, items)
        items, starts, runs = sort_part(items, count, part, parts, slot_bits, sorting)
        packed = pointer_like(own if packed_terms else 0, rows)
        _pack(terms, packed_terms, width, packed)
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
                width,
                items,
                starts[run],
                starts[run + 1],
                starts[runs] - 1,
                terms,
                packed,
                width,
                gradient,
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

    return kernel(update, f"{rule_name}_{dtype}_{fixed_width}")
