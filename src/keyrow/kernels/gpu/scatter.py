"""The steps of the CPU's `scatter.py`. Reductions go by a sorted order, so they need no atomics."""

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["count", "width"])
def reduce(
    order: tl.tensor,
    offsets: tl.tensor,
    count: tl.tensor,
    width: tl.tensor,
    rows: tl.tensor,
    others: tl.tensor,
    firsts: tl.tensor,
    seconds: tl.tensor,
    out: tl.tensor,
    STEP: tl.constexpr,
    GROUPS: tl.constexpr,
    DEPTH: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """A program takes `GROUPS` groups, and `DEPTH` rows of each at a time. `claim` needs zeros."""
    group = tl.program_id(0).to(tl.int64) * GROUPS + tl.arange(0, GROUPS)
    column = tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)
    first = tl.load(offsets + group, group < count, 0)
    length = tl.load(offsets + group + 1, group < count, 0) - first
    own, real = (
        group[:, None] * width + column[None, :],
        (length > 0)[:, None] & (column < width)[None, :],
    )
    result = tl.load(firsts + own, real, 0.0)
    if STEP == "sum_exp" or STEP == "claim":
        second = tl.load(seconds + own, real, 0.0)[:, None, :]
    winner = tl.full((GROUPS, COLUMNS), 2**62, tl.int64)
    start, longest = tl.zeros((), tl.int64), tl.max(length)
    while start < longest:
        step = start + tl.arange(0, DEPTH)[None, :]
        row = tl.load(order + first[:, None] + step, step < length[:, None], -1)[:, :, None]
        at, present = row * width + column[None, None, :], (row >= 0) & real[:, None, :]
        values = tl.load(rows + at, present, 0.0)
        if STEP == "sum":
            result += tl.sum(values, 1)
        elif STEP == "dot":
            result += tl.sum(values * tl.load(others + at, present, 0.0), 1)
        elif STEP == "sum_exp":
            result += tl.sum(tl.exp(tl.where(present, values - second, -float("inf"))), 1)
        elif STEP == "max":
            best = tl.max(tl.where(present & (values == values), values, -float("inf")), 1)
            best += tl.sum(tl.where(values != values, values, 0.0), 1)  # so that NaN passes through
            result = tl.maximum(result, best, tl.PropagateNan.ALL)
        else:
            wins = present & ((values == second) | (values != values))
            winner = tl.minimum(winner, tl.min(tl.where(wins, at, 2**62), 1))
        start += DEPTH
    if STEP == "claim":
        tl.store(out + winner, result, real & (winner < 2**62))
    else:
        tl.store(firsts + own, result, real)


@triton.jit(do_not_specialize=["size", "width"])
def spread(
    index: tl.tensor,
    size: tl.tensor,
    width: tl.tensor,
    rows: tl.tensor,
    others: tl.tensor,
    firsts: tl.tensor,
    seconds: tl.tensor,
    out: tl.tensor,
    STEP: tl.constexpr,
    NUMBERS: tl.constexpr,
) -> None:
    at = tl.program_id(0).to(tl.int64) * NUMBERS + tl.arange(0, NUMBERS)
    real = at < size
    own = tl.load(index + at // width, real, 0) * width + at % width
    result = tl.load(firsts + own, real, 0.0)
    if STEP == "exp":
        result *= tl.exp(tl.load(rows + at, real, 0.0) - tl.load(seconds + own, real, 0.0))
    elif STEP == "centre":
        result = tl.load(rows + at, real, 0.0) * (tl.load(others + at, real, 0.0) - result)
    tl.store(out + at, result, real)
