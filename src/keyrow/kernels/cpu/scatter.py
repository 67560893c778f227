"""Reduce rows into groups that come in any order, and spread a group's values back over its rows.

Rows stream past once, unsorted. To reduce wide rows, each thread takes a range of groups and picks
its own rows out of the stream, so a group is always summed in row order, whatever the threads.

A step takes `(span, row, other, first, second, out)`: `row` and `other` belong to a row, and
`first` and `second` to its group. It uses what it needs.
"""

from functools import cache
from typing import Any

import numpy as np
from numba import types

from keyrow.kernels.cpu.compiler import Kernel, inline, kernel
from keyrow.kernels.cpu.exp_sums import add_row
from keyrow.kernels.cpu.pointers import Floats, Int64s, address_of, advance, on_stack
from keyrow.kernels.cpu.simd import (
    Span,
    decay,
    if_beats,
    load,
    multiply_add,
    prefetch_tile,
    span_at,
    store,
    store_past_caches,
    tiled,
)

_BLOCK = 1024
# How far ahead rows are prefetched: in bytes, and at most in rows.
_BYTES_AHEAD, _ROWS_AHEAD = 3072, 12


def _sum(span: Span, row: Floats, _: Floats, first: Floats, __: Floats, ___: Floats) -> None:
    store(first, span, load(first, span) + load(row, span))


def _max(span: Span, row: Floats, _: Floats, first: Floats, __: Floats, ___: Floats) -> None:
    new, best = load(row, span), load(first, span)
    store(first, span, if_beats(new, best, new, best))


def _dot(span: Span, row: Floats, other: Floats, first: Floats, _: Floats, __: Floats) -> None:
    store(first, span, multiply_add(load(row, span), load(other, span), load(first, span)))


def _claim(span: Span, row: Floats, _: Floats, left: Floats, best: Floats, out: Floats) -> None:
    values, maximum, unclaimed = load(row, span), load(best, span), load(left, span)
    store(out, span, if_beats(maximum, values, 0, unclaimed))
    store(left, span, if_beats(maximum, values, unclaimed, 0))


def _copy(span: Span, _: Floats, __: Floats, first: Floats, ___: Floats, out: Floats) -> None:
    store(out, span, load(first, span))


def _exp(span: Span, row: Floats, _: Floats, factor: Floats, shift: Floats, out: Floats) -> None:
    store(out, span, decay(load(row, span) - load(shift, span)) * load(factor, span))


def _exp_large(
    span: Span, row: Floats, _: Floats, factor: Floats, shift: Floats, out: Floats
) -> None:
    store_past_caches(out, span, decay(load(row, span) - load(shift, span)) * load(factor, span))


def _centre(span: Span, row: Floats, other: Floats, mean: Floats, _: Floats, out: Floats) -> None:
    store(out, span, load(row, span) * (load(other, span) - load(mean, span)))


# These change their group, so a group belongs to one thread.
REDUCING = {"sum": _sum, "max": _max, "sum_exp": add_row, "dot": _dot, "claim": _claim}
SPREADING = {"copy": _copy, "exp": _exp, "exp_large": _exp_large, "centre": _centre}


_exp_block = tiled(16, 1)(_exp)


@inline
def _prefetch(span: Span, matrix: Floats, start: int) -> None:
    if address_of(matrix):
        prefetch_tile(advance(matrix, start), span)


@cache
def narrow(step_name: str, dtype: str) -> Kernel:
    """The kernel for rows of one number. Its range is rows.

    Piece n of a reducing step has `firsts` of its own, `n * stride` further on. "exp" goes a
    block at a time, to fill a vector, and finds each group's first and second paired in `firsts`.
    """
    Reals: Any = types.CPointer(getattr(types, dtype))
    step, real = inline((REDUCING | SPREADING)[step_name]), getattr(np, dtype)
    in_blocks = step_name == "exp"

    def narrow(
        start: int,
        stop: int,
        piece: int,
        stride: int,
        index: Int64s,
        rows: Reals,
        others: Reals,
        firsts: Reals,
        seconds: Reals,
        out: Reals,
    ) -> None:
        firsts = advance(firsts, start // piece * stride)
        if in_blocks:
            factors, shifts = on_stack(_BLOCK, real), on_stack(_BLOCK, real)
            for block in range(start, stop, _BLOCK):
                size, groups = min(_BLOCK, stop - block), advance(index, block)
                for i in range(size):
                    factors[i], shifts[i] = firsts[2 * groups[i]], firsts[2 * groups[i] + 1]
                _exp_block(size, advance(rows, block), others, factors, shifts, advance(out, block))
        else:
            for i in range(start, stop):
                first, second = advance(firsts, index[i]), advance(seconds, index[i])
                row, other = advance(rows, i), advance(others, i)
                step(span_at(0, 1), row, other, first, second, advance(out, i))

    return kernel(narrow, f"{step_name}_{dtype}")


@cache
def wide(step_name: str, dtype: str) -> Kernel:
    """The kernel for any width. Its range is groups for a reducing step, and else rows."""
    Reals: Any = types.CPointer(getattr(types, dtype))
    step = inline((REDUCING | SPREADING)[step_name])
    by_group, itemsize = step_name in REDUCING, np.dtype(dtype).itemsize

    @tiled(32, 16, 4, 1)
    def run(span: Span, matrices: Any, at: int, group: int, next_at: int, next_group: int) -> None:
        rows, others, firsts, seconds, out = matrices
        # A tile at a time, since a whole row's prefetches fill the queue and stall the arithmetic.
        _prefetch(span, rows, next_at)
        _prefetch(span, others, next_at)
        _prefetch(span, firsts, next_group)
        _prefetch(span, seconds, next_group)
        first, second = advance(firsts, group), advance(seconds, group)
        step(span, advance(rows, at), advance(others, at), first, second, advance(out, at))

    def wide(
        start: int,
        stop: int,
        count: int,
        width: int,
        index: Int64s,
        rows: Reals,
        others: Reals,
        firsts: Reals,
        seconds: Reals,
        out: Reals,
    ) -> None:
        own, matrices = on_stack(_BLOCK, np.int64), (rows, others, firsts, seconds, out)
        lookahead = min(_BYTES_AHEAD // (width * itemsize) + 1, _ROWS_AHEAD)
        begin, end = (0, count) if by_group else (start, stop)
        for block in range(begin, end, _BLOCK):
            kept = 0
            for i in range(block, min(block + _BLOCK, end)):
                own[kept] = i
                kept += (start <= index[i]) & (index[i] < stop) | (not by_group)
            for position in range(kept):
                row, ahead = own[position], own[min(position + lookahead, kept - 1)]
                at, group = row * width, index[row] * width
                run(width, matrices, at, group, ahead * width, index[ahead] * width)

    return kernel(wide, f"{step_name}_{dtype}")
