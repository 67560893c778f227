"""Sum each row's gradients and apply a rule, in one pass that never stores the sums."""

from functools import cache
from typing import Any

import numpy as np

from keyrow.kernels.cpu.compiler import Kernel, brief_kernel, inline, kernel
from keyrow.kernels.cpu.halves import round_row, salt_of, widen_row
from keyrow.kernels.cpu.hashing import splitmix64
from keyrow.kernels.cpu.pointers import (
    CACHE_LINE,
    Doubles,
    Floats,
    Int32s,
    Int64s,
    address_of,
    advance,
    on_stack,
    pointer_like,
    pointer_to,
    prefetch,
)
from keyrow.kernels.cpu.records import AS_OUTPUT, FLOAT16, pooling_at, update_at
from keyrow.kernels.cpu.rows import prefetch_row
from keyrow.kernels.cpu.rules import RULES
from keyrow.kernels.cpu.simd import Span, filled, load, prefetch_span, store, tiled
from keyrow.kernels.cpu.transpose import MOST_PARTS, TERM_MASK, collect, itemise, sort

# What `plan` reports: the number of parts, and the sizes of the workspace and a thread's scratch.
PART_COUNT, WORKSPACE_BYTES, SCRATCH_BYTES, PARTS = range(4)

MIXED = -1

_ROWS_AHEAD, _TERMS_AHEAD = 20, 8
_SMALLEST_PART = 2048


@brief_kernel
def plan(
    start: int,
    stop: int,
    gradients: int,
    updates: int,
    update_count: int,
    blocks: int,
    threads: int,
    itemsize: int,
    most_packed_bytes: int,
    outcome: Int64s,
) -> None:
    """Split the updates into parts, and place what they need in a workspace. One piece.

    The range is the gradients, which come in the order of their updates. From `PARTS` on, `outcome`
    lists the parts as `update * MOST_PARTS + part`, the large ones first, so that the threads
    finish together. For no `threads`, the split depends on the sizes alone.
    """
    work = 1
    for number in range(start, stop):
        gradient = pooling_at(gradients, number)
        update = update_at(updates, gradient.update)
        update.first_gradient = number - update.gradient_count
        update.gradient_count += 1
        gradient.first_term = update.term_count
        update.term_count += gradient.entries if gradient.weights else gradient.bags
        update.entries += gradient.entries
        work += gradient.entries * max(update.width, 16)

    size = scratch = 0
    for number in range(update_count):
        update = update_at(updates, number)
        shares = update.entries * max(update.width, 16) * threads / work
        wanted = int(shares + 0.9) if threads else update.entries // (16 * _SMALLEST_PART) + 1
        update.parts = max(1, min(wanted, update.entries // _SMALLEST_PART, MOST_PARTS))
        packed_bytes = update.term_count * update.width * itemsize
        # Each part packs all terms, which a small part reads too seldom to make up for.
        is_worth_it = update.term_count * (4 * update.parts - 3) <= update.entries
        update.packs = is_worth_it and 0 < packed_bytes <= most_packed_bytes
        update.terms, size = size, size + 16 * update.term_count
        row_bytes = update.packs * packed_bytes + 2 * update.width * itemsize
        scratch = max(scratch, row_bytes + 16 * (update.entries + 1))
    for number in range(start, stop):
        gradient = pooling_at(gradients, number)
        parts = update_at(updates, gradient.update).parts
        if parts > 1:
            gradient.items, gradient.part_ends = size, size + 8 * gradient.entries
            size = gradient.part_ends + 8 * blocks * (parts + 1)

    count = 0
    for large in (True, False):
        for number in range(update_count):
            update = update_at(updates, number)
            if (
                4 * threads * update.entries * max(update.width, 16) > work * update.parts
            ) == large:
                for part in range(update.parts):
                    outcome[PARTS + count] = number * MOST_PARTS + part
                    count += 1
    outcome[PART_COUNT], outcome[WORKSPACE_BYTES] = count, size
    outcome[SCRATCH_BYTES] = (scratch // CACHE_LINE + 3) * CACHE_LINE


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


@inline
def _place_of(frames: Int32s, slot: int) -> int:
    return frames[slot] - 1 if address_of(frames) else slot


@inline
def _prefetch_slot(columns: tuple[Any, ...], slot: int, row_bytes: int) -> None:
    rows, first_state, second_state, third_state, scalars, stamps, frames, ids, stored = columns
    place = _place_of(frames, slot)
    _prefetch_if_there(rows, place, row_bytes if stored == AS_OUTPUT else row_bytes // 2)
    _prefetch_if_there(first_state, place, row_bytes)
    _prefetch_if_there(second_state, place, row_bytes)
    _prefetch_if_there(third_state, place, row_bytes)
    if address_of(scalars):
        prefetch(scalars, place)
    if address_of(stamps):
        prefetch(stamps, slot)
    if address_of(ids):
        prefetch(ids, slot)


@inline
def _ids_of_terms(gradients: int, update: Any) -> Int64s:
    """If each term is an entry of one lookup, its ids spare a cache miss for each row; else 0."""
    only = pooling_at(gradients, update.first_gradient)
    has_entries = only.weights != 0 or (only.length == 1 and only.offsets == 0)
    return pointer_to(only.kept_ids if update.gradient_count == 1 and has_entries else 0, np.int64)


@inline
def _widen(width: int, stored: int, row: int, wide: Floats) -> None:
    if stored == FLOAT16:
        widen_row(width, pointer_to(row, np.uint16), wide)
    else:
        widen_row(width, pointer_to(row, np.int16), wide)


@inline
def _round(width: int, stored: int, row: int, wide: Floats, key: int) -> None:
    if stored == FLOAT16:
        round_row(width, wide, pointer_to(row, np.uint16), key)
    else:
        round_row(width, wide, pointer_to(row, np.int16), key)


@cache
def update(
    rule_name: str, dtype: str, fixed_width: int = 0, kind: int = AS_OUTPUT, spills: bool = False
) -> Kernel:
    """The kernel for one of `RULES`. Its range is the `parts` that `plan` has listed.

    With `fixed_width` it serves that width alone, without loops over tiles, and to the same bits.
    All rows are stored as `kind`, unless that is MIXED, and tables may spill only with `spills`.
    """
    rule, is_norm = RULES[rule_name], rule_name == "norm"
    real, itemsize, stack_width = getattr(np, dtype), np.dtype(dtype).itemsize, fixed_width or 1

    def update(
        position: int,
        _: int,
        parts: Int64s,
        gradients: int,
        blocks: int,
        updates: int,
        workspace: int,
        thread: int,
        scratch: int,
        scratch_stride: int,
        results: Doubles,
    ) -> None:
        number, part = divmod(parts[position], MOST_PARTS)
        job = update_at(updates, number)
        width, own = fixed_width or job.width, scratch + thread * scratch_stride
        row_bytes, packed_terms = width * itemsize, job.term_count * job.packs
        terms = pointer_to(workspace + job.terms, np.int64)
        packed = pointer_to(own if packed_terms else 0, real)
        gradient = pointer_to(own + packed_terms * row_bytes, real)
        # A half row is updated as float32: on the stack, if it can be, and so in registers.
        wide = pointer_to(address_of(gradient) + row_bytes, np.float32)
        items = pointer_to((address_of(wide) + row_bytes | CACHE_LINE - 1) + 1, np.int64)
        wide = on_stack(stack_width, np.float32) if fixed_width else wide

        count = collect(gradients, job, part, blocks, workspace, items) if job.parts > 1 else 0
        for n in range(job.gradient_count if job.parts == 1 else 0):
            each = pooling_at(gradients, job.first_gradient + n)
            weights = pointer_to(each.weights, real)
            count += itemise(each, 0, each.bags, itemsize, weights, terms, advance(items, count))
        items, starts, runs = sort(items, count, job.extent)

        rows, scalars = pointer_to(job.rows, real), pointer_to(job.scalars, real)
        first, second = pointer_to(job.first_state, real), pointer_to(job.second_state, real)
        third, stamps = pointer_to(job.third_state, real), pointer_to(job.stamps, np.int32)
        # What a kernel has no use for is a constant zero, and so costs it nothing.
        stored, salt = job.stored if kind == MIXED else kind, salt_of(job.seed, job.step)
        frames = pointer_to(job.frames if spills else 0, np.int32)
        term_ids = _ids_of_terms(gradients, job)
        ids = pointer_to(
            job.ids if stored != AS_OUTPUT and not address_of(term_ids) else 0, np.int64
        )
        columns = rows, first, second, third, scalars, stamps, frames, ids, stored
        settings, stamp, result = pointer_to(job.settings, np.float32), job.stamp, 0.0
        for run in range(min(_ROWS_AHEAD, runs)):
            _prefetch_slot(columns, items[starts[run]] >> 32, row_bytes)
        _pack(terms, packed_terms, width, packed)
        for run in range(runs):
            _prefetch_slot(
                columns, items[starts[min(run + _ROWS_AHEAD, runs - 1)]] >> 32, row_bytes
            )
            begin, end = starts[run], starts[run + 1]
            slot = items[begin] >> 32
            if address_of(stamps):
                stamps[slot] = stamp
            _sum_terms(width, items, begin, end, count - 1, terms, packed, width, gradient)
            place = _place_of(frames, slot)
            at = place * width
            state = (
                advance(first, at),
                advance(second, at),
                advance(third, at),
                advance(scalars, place),
            )
            row, half_row = advance(rows, at), address_of(rows) + 2 * at
            if stored != AS_OUTPUT:
                _widen(width, stored, half_row, wide)
                row = pointer_like(address_of(wide), rows)
            value = rule(width, gradient, row, state, settings)
            if stored != AS_OUTPUT:
                key = ids[slot] if address_of(ids) else term_ids[items[begin] & TERM_MASK]
                _round(width, stored, half_row, wide, np.int64(splitmix64(key ^ salt)))
            if is_norm:
                result = np.maximum(result, value) if settings[0] == np.inf else result + value
        if is_norm:
            results[position] = result

    return kernel(update, f"{rule_name}_{dtype}_{fixed_width}_{kind}_{spills:d}")
