"""Turn "the rows of each bag" into "the gradients of each row", by sorting.

An entry becomes an item, `slot << 32 | term`. A term is two words: the address of a gradient row
and the factor on it. Unweighted entries share their bag's term. A stable sort by slot then puts
each row's terms side by side in an order that does not depend on the threads, and visits rows in
address order. That needs no atomics and no dedupe in the forward pass.
"""

from functools import cache
from typing import Any

import numpy as np
from numba import types

from keyrow.kernels.cpu.bags import bounds, divisor_of
from keyrow.kernels.cpu.compiler import Kernel, inline, kernel
from keyrow.kernels.cpu.pointers import (
    Int32s,
    Int64s,
    UInt32s,
    address_of,
    advance,
    on_stack,
    pointer_to,
)

TERM_MASK = (1 << 32) - 1

_MOST_DIGIT_BITS = 11
_COUNTS = 3 << _MOST_DIGIT_BITS


@cache
def itemise(dtype: str) -> Kernel:
    """The kernel that writes the items and terms of one pooling's bags."""
    Reals: Any = types.CPointer(getattr(types, dtype))

    def itemise(
        start: int,
        stop: int,
        slots: Int32s,
        offsets: Int64s,
        length: int,
        weights: Reals,
        mode: int,
        scale: float,
        gradient: Reals,
        stride: int,
        items: Int64s,
        terms: Int64s,
        first_term: int,
    ) -> None:
        factors = pointer_to(address_of(terms), np.float64)
        for bag in range(start, stop):
            first, last = bounds(offsets, length, bag)
            divisor = divisor_of(mode, weights, first, last)
            factor = scale if divisor == 1 else scale / divisor if divisor != 0 else 0.0
            address = address_of(advance(gradient, bag * stride))
            if address_of(weights):
                for i in range(first, last):
                    term = first_term + i
                    terms[2 * term], factors[2 * term + 1] = address, factor * weights[i]
                    items[i] = np.int64(slots[i]) << 32 | term
            else:
                term = first_term + bag
                terms[2 * term], factors[2 * term + 1] = address, factor
                for i in range(first, last):
                    items[i] = np.int64(slots[i]) << 32 | term

    return kernel(itemise, dtype)


@inline
def _part_of(item: int, parts: int) -> int:
    """Sixteen neighbouring slots stay together, since they may share a cache line."""
    return ((item >> 36) * 0x9E3779B1 & TERM_MASK) * parts >> 32 if item >= 0 else parts


@inline
def _digit_pass(
    source: Int64s, target: Int64s, count: int, shift: int, mask: int, places: UInt32s
) -> None:
    """`places` comes with the count of each digit."""
    running = 0
    for digit in range(mask + 1):
        places[digit], running = running, running + np.int64(places[digit])  # type: ignore[assignment]
    for i in range(count):
        item = source[i]
        place = places[item >> shift & mask]
        places[item >> shift & mask] = place + 1
        target[place] = item


def scratch_bytes(count: int) -> int:
    """The room that `sort_part` needs."""
    return 16 * (count + 1)


@inline
def sort_part(
    items: Int64s, count: int, part: int, parts: int, slot_bits: int, scratch: Int64s
) -> tuple[Int64s, Int64s, int]:
    """Sort the items of one of `parts` disjoint sets of slots, dropping negative slots.

    Gives the sorted items, where each slot's run starts (and the last one ends), and the number of
    runs. The only part may overwrite `items`, which has a spare word at its end.
    """
    own, spare, kept, signs = items, scratch, count, 0
    for i in range(count if parts == 1 else 0):
        signs |= items[i]
    if parts > 1 or signs < 0:
        own, kept = scratch, 0
        for i in range(count):  # always stores, since a branch here could not be predicted
            item = own[kept] = items[i]
            kept += _part_of(item, parts) == part
        spare = advance(own, kept + 1)

    passes = (slot_bits + _MOST_DIGIT_BITS - 1) // _MOST_DIGIT_BITS
    bits = (slot_bits + passes - 1) // passes
    counts, mask = on_stack(_COUNTS, np.uint32), (1 << bits) - 1
    for digit in range(max(passes, 2) << bits):
        counts[digit] = 0
    for i in range(kept):
        slot = own[i] >> 32
        counts[slot & mask] += 1
        counts[1 << bits | slot >> bits & mask] += 1
        if passes > 2:
            counts[2 << bits | slot >> 2 * bits] += 1
    for number in range(passes):
        _digit_pass(own, spare, kept, 32 + number * bits, mask, advance(counts, number << bits))
        own, spare = spare, own

    runs, previous = 0, -1
    for i in range(kept):
        spare[runs] = i
        runs += own[i] >> 32 != previous
        previous = own[i] >> 32
    spare[runs] = kept
    return own, spare, runs
