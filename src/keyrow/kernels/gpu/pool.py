"""Pool rows by bag, and the gradients that need the rows. See the CPU's `pool.py`.

A program takes `BAGS` bags side by side, and `COLUMNS` columns at a time.
"""

import triton
import triton.language as tl

from keyrow.kernels.gpu.bags import (
    EXTRA,
    MATRIX,
    MEAN,
    MODE,
    SQRTN,
    STRIDE,
    SUM,
    WIDTH,
    WORDS,
    entries_at,
    factors_of,
    own_bags,
    pointer,
    rows_at,
)


@triton.jit
def _block(
    job: tl.tensor, bag: tl.tensor, exists: tl.tensor, column: tl.tensor, DTYPE: tl.constexpr
) -> tl.tuple:
    """The bags' places in the job's matrix, and which are real."""
    places = pointer(job + MATRIX, DTYPE) + bag[:, None] * tl.load(job + STRIDE) + column[None, :]
    return places, exists[:, None] & (column < tl.load(job + WIDTH))[None, :]


@triton.jit
def _maximum(
    job: tl.tensor,
    first: tl.tensor,
    length: tl.tensor,
    column: tl.tensor,
    DTYPE: tl.constexpr,
    STORED: tl.constexpr,
    BAGS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tuple:
    """Each column's first maximum, and its place in the bag. NaN beats all."""
    best, winner = tl.zeros((BAGS, COLUMNS), DTYPE), tl.zeros((BAGS, COLUMNS), tl.int64)
    step, longest = tl.zeros((), tl.int64), tl.max(length)
    while step < longest:
        slot, weight = entries_at(job, first + step, step < length, DTYPE)
        row = rows_at(job, slot, column, DTYPE, STORED) * weight[:, None]
        beats = (step == 0) | (row > best) | ((row != row) & (best == best))
        beats &= (step < length)[:, None]
        best, winner = tl.where(beats, row, best), tl.where(beats, step, winner)
        step += 1
    return best, winner


@triton.jit
def pool(
    jobs: tl.tensor,
    MAXIMUM: tl.constexpr,
    DTYPE: tl.constexpr,
    STORED: tl.constexpr,
    BAGS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """`tl.program_id(2)` picks the columns."""
    job = jobs + tl.program_id(1) * WORDS
    bag, exists, first, length = own_bags(job, BAGS)
    column = tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)
    if MAXIMUM:
        result = _maximum(job, first, length, column, DTYPE, STORED, BAGS, COLUMNS)[0]
    else:
        result = tl.zeros((BAGS, COLUMNS), DTYPE)
        step, longest = tl.zeros((), tl.int64), tl.max(length)
        while step < longest:
            for ahead in tl.static_range(4):  # unrolled, so that several loads are in flight
                slot, weight = entries_at(job, first + step + ahead, step + ahead < length, DTYPE)
                result += rows_at(job, slot, column, DTYPE, STORED) * weight[:, None]
            step += 4
        factor = factors_of(job, first, length, DTYPE)[:, None]
        result = tl.where(factor != 0, result * factor, 0.0)
    places, real = _block(job, bag, exists, column, DTYPE)
    tl.store(places, result, real)


@triton.jit
def max_gradient(
    jobs: tl.tensor,
    DTYPE: tl.constexpr,
    STORED: tl.constexpr,
    BAGS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """`EXTRA` is a row of zeros for each entry; a first maximum gets its bag's gradient."""
    job = jobs + tl.program_id(1) * WORDS
    bag, exists, first, length = own_bags(job, BAGS)
    column = tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)
    entry = first[:, None] + _maximum(job, first, length, column, DTYPE, STORED, BAGS, COLUMNS)[1]
    places, real = _block(job, bag, exists & (length > 0), column, DTYPE)
    out = pointer(job + EXTRA, DTYPE) + entry * tl.load(job + WIDTH) + column[None, :]
    tl.store(out, tl.load(places, real), real)


@triton.jit
def _dots(
    job: tl.tensor,
    bag: tl.tensor,
    exists: tl.tensor,
    slot: tl.tensor,
    DTYPE: tl.constexpr,
    STORED: tl.constexpr,
    BAGS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    dots, start = tl.zeros((BAGS,), DTYPE), tl.zeros((), tl.int64)
    while start < tl.load(job + WIDTH):
        column = start + tl.arange(0, COLUMNS)
        places, real = _block(job, bag, exists & (slot >= 0), column, DTYPE)
        dots += tl.sum(rows_at(job, slot, column, DTYPE, STORED) * tl.load(places, real, 0.0), 1)
        start += COLUMNS
    return dots


@triton.jit
def weight_gradient(
    jobs: tl.tensor,
    DTYPE: tl.constexpr,
    STORED: tl.constexpr,
    BAGS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """`EXTRA` gets each weight's gradient, in every mode but the maximum."""
    job = jobs + tl.program_id(1) * WORDS
    bag, exists, first, length = own_bags(job, BAGS)
    mode, factor = tl.load(job + MODE), factors_of(job, first, length, DTYPE)
    along_result, longest = tl.zeros((BAGS,), DTYPE), tl.max(length)
    step = tl.zeros((), tl.int64)
    while (step < longest) & (mode != SUM) & (mode != MEAN):  # the divisor depends on the weights
        slot, weight = entries_at(job, first + step, step < length, DTYPE)
        along_result += (
            _dots(job, bag, exists, slot, DTYPE, STORED, BAGS, COLUMNS) * weight * factor
        )
        step += 1
    step = tl.zeros((), tl.int64)
    while step < longest:
        slot, weight = entries_at(job, first + step, step < length, DTYPE)
        slope = tl.where(mode == SQRTN, weight * factor, 1.0)
        result = (
            _dots(job, bag, exists, slot, DTYPE, STORED, BAGS, COLUMNS) - along_result * slope
        ) * factor
        tl.store(pointer(job + EXTRA, DTYPE) + first + step, result, step < length)
        step += 1
