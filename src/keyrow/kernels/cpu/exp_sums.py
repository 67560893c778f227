"""Each group's Σ exp(row), as `total · exp(shift)`, in one pass over the rows.

A group's shift is one of its values, and gives way only to one that beats it by a margin. So no
term overflows, and a lone value stays exact. Following every new maximum would rescale the total
for each row of a rising series, and the roundings would add up.

An empty group has the total 0. NaN makes the total NaN, and so does a second +inf.
"""

from functools import cache
from typing import Any

import numpy as np
from numba import types

from keyrow.kernels.cpu.compiler import Kernel, inline, kernel
from keyrow.kernels.cpu.pointers import Floats, Int64s, advance, on_stack
from keyrow.kernels.cpu.simd import Span, decay, if_above, load, multiply_add, span_at, store, tiled

_MARGIN = 1
# The groups of a block stay in the first cache between its loops.
_BLOCK = 256


@inline
def _weigh(value: Any, shift: Any) -> tuple[Any, Any, Any]:
    """The new shift, and under it the factor for the old total and the value's own term."""
    gap = value - shift
    power = decay(if_above(gap, _MARGIN, shift - value, gap))
    # Without the + 0, storing this would compile to a masked store, which is slow on some CPUs.
    raised = if_above(gap, _MARGIN, value, shift + 0)
    return raised, if_above(gap, _MARGIN, power, 1), if_above(gap, _MARGIN, 1, power)


def add_row(span: Span, row: Floats, _: Floats, total: Floats, shift: Floats, __: Floats) -> None:
    """A step of `scatter`. Shifts start at the lowest finite number, and totals at 0."""
    raised, factor, term = _weigh(load(row, span), load(shift, span))
    store(shift, span, raised)
    store(total, span, multiply_add(load(total, span), factor, term))


@tiled(16, 1)
def _weigh_block(span: Span, rows: Floats, shifts: Floats, factors: Floats, terms: Floats) -> None:
    _, factor, term = _weigh(load(rows, span), load(shifts, span))
    store(factors, span, factor)
    store(terms, span, term)


@tiled(16, 1)
def _merge(span: Span, shifts: Floats, totals: Floats, shift: Floats, total: Floats) -> None:
    raised, factor, term = _weigh(load(shifts, span), load(shift, span))
    store(shift, span, raised)
    store(total, span, multiply_add(load(total, span), factor, term * load(totals, span)))


@cache
def narrow(dtype: str) -> Kernel:
    """For rows of one number. Each piece fills its own `count` pairs of shift and total.

    A piece stops, and gives 1, at a group that is out of range.
    """
    Reals: Any = types.CPointer(getattr(types, dtype))
    real, lowest = getattr(np, dtype), np.finfo(dtype).min

    def narrow_exp_sums(
        start: int, stop: int, piece: int, count: int, index: Int64s, rows: Reals, pairs: Reals
    ) -> int:
        pairs, both = advance(pairs, start // piece * 2 * count), span_at(0, 2)
        for group in range(count):
            pairs[2 * group], pairs[2 * group + 1] = lowest, 0
        shifts, margins = on_stack(_BLOCK, real), on_stack(2, real)
        factors, terms = on_stack(_BLOCK, real), on_stack(_BLOCK, real)
        # A choice between scalars would compile to a branch. So whole pairs are chosen, and NaN,
        # which nothing is above, protects the total.
        margins[0], margins[1] = _MARGIN, np.nan
        for block in range(start, stop, _BLOCK):
            size, groups = min(_BLOCK, stop - block), advance(index, block)
            values, signs = advance(rows, block), 0
            for i in range(size):
                signs |= groups[i] | (count - 1 - groups[i])
            if signs < 0:
                return 1
            for i in range(size):
                pair = advance(pairs, 2 * groups[i])
                old, value, shifts[i] = load(pair, both), values[i], pair[0]
                store(pair, both, if_above(value - old, load(margins, both), value, old))
            _weigh_block(size, values, shifts, factors, terms)
            for i in range(size):
                at = 2 * groups[i] + 1
                pairs[at] = pairs[at] * factors[i] + terms[i]
        return 0

    return kernel(narrow_exp_sums, dtype)


@cache
def merge(dtype: str) -> Kernel:
    """Join the pieces of `narrow`, in their order. Its range is groups."""
    Reals: Any = types.CPointer(getattr(types, dtype))
    real = getattr(np, dtype)

    def merge_exp_sums(
        start: int, stop: int, pieces: int, count: int, pairs: Reals, shift: Reals, total: Reals
    ) -> None:
        shifts, totals = on_stack(_BLOCK, real), on_stack(_BLOCK, real)
        for block in range(start, stop, _BLOCK):
            size = min(_BLOCK, stop - block)
            own_shift, own_total = advance(shift, block), advance(total, block)
            _unzip(size, advance(pairs, 2 * block), own_shift, own_total)
            for piece in range(1, pieces):
                _unzip(size, advance(pairs, 2 * (piece * count + block)), shifts, totals)
                _merge(size, shifts, totals, own_shift, own_total)

    return kernel(merge_exp_sums, dtype)


@inline
def _unzip(size: int, pairs: Floats, shifts: Floats, totals: Floats) -> None:
    for i in range(size):
        shifts[i], totals[i] = pairs[2 * i], pairs[2 * i + 1]
