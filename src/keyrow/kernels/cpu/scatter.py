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
from keyrow.kernels.cpu.pointers import Floats, Int64s, address_of, advance, on_stack, pointer_to
from keyrow.kernels.cpu.rows import prefetch_row
from keyrow.kernels.cpu.simd import Span, decay, if_beats, load, multiply_add, span_at, store, tiled

_BLOCK, _LOOKAHEAD = 1024, 12


def _sum(span: Span, row: Floats, _: Floats, first: Floats, __: Floats, ___: Floats) -> None:
    store(first, span, load(first, span) + load(row, span))


def _max(span: Span, row: Floats, _: Floats, first: Floats, __: Floats, ___: Floats) -> None:
    new, best = load(row, span), load(first, span)
    store(first, span, if_beats(new, best, new, best))


def _sum_exp(span: Span, row: Floats, _: Floats, first: Floats, shift: Floats, __: Floats) -> None:
    store(first, span, load(first, span) + decay(load(row, span) - load(shift, span)))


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


def _centre(span: Span, row: Floats, other: Floats, mean: Floats, _: Floats, out: Floats) -> None:
    store(out, span, load(row, span) * (load(other, span) - load(mean, span)))


# These change their group, so a group belongs to one thread.
REDUCING = {"sum": _sum, "max": _max, "sum_exp": _sum_exp, "dot": _dot, "claim": _claim}
SPREADING = {"copy": _copy, "exp": _exp, "centre": _centre}


@tiled(16, 1)
def _decay(span: Span, values: Floats) -> None:
    store(values, span, decay(load(values, span)))


@inline
def _prefetch(rows: Floats, number: int, row_bytes: int) -> None:
    if address_of(rows):
        prefetch_row(pointer_to(address_of(rows) + number * row_bytes, np.uint8), row_bytes)


@cache
def narrow(step_name: str, dtype: str) -> Kernel:
    """The kernel for rows of one number. Its range is rows.

    Piece n of a reducing step has `firsts` of its own, `n * stride` further on. Exponentials are
    taken a block at a time, so that they fill a vector.
    """
    Reals: Any = types.CPointer(getattr(types, dtype))
    step, real = inline((REDUCING | SPREADING)[step_name]), getattr(np, dtype)
    in_blocks, reducing = step_name in ("exp", "sum_exp"), step_name in REDUCING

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
        firsts, powers = advance(firsts, start // piece * stride), on_stack(_BLOCK, real)
        if in_blocks:
            for block in range(start, stop, _BLOCK):
                size, groups = min(_BLOCK, stop - block), advance(index, block)
                for i in range(size):
                    powers[i] = rows[block + i] - seconds[groups[i]]
                _decay(size, powers)
                for i in range(size):
                    if reducing:
                        firsts[groups[i]] += powers[i]
                    else:
                        out[block + i] = powers[i] * firsts[groups[i]]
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
    step = tiled(16, 4, 1)((REDUCING | SPREADING)[step_name])
    by_group, itemsize = step_name in REDUCING, np.dtype(dtype).itemsize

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
        own, row_bytes = on_stack(_BLOCK, np.int64), width * itemsize
        begin, end = (0, count) if by_group else (start, stop)
        for block in range(begin, end, _BLOCK):
            kept = 0
            for i in range(block, min(block + _BLOCK, end)):
                own[kept] = i
                kept += (start <= index[i]) & (index[i] < stop) | (not by_group)
            for position in range(kept):
                ahead = own[min(position + _LOOKAHEAD, kept - 1)]
                if by_group:
                    _prefetch(rows, ahead, row_bytes)
                    _prefetch(others, ahead, row_bytes)
                _prefetch(firsts, index[ahead], row_bytes)
                _prefetch(seconds, index[ahead], row_bytes)
                at, group = own[position] * width, index[own[position]] * width
                first, second = advance(firsts, group), advance(seconds, group)
                step(width, advance(rows, at), advance(others, at), first, second, advance(out, at))

    return kernel(wide, f"{step_name}_{dtype}")
