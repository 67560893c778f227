"""Turn "the rows of each bag" into "the gradients of each row", by sorting.

An entry becomes an item, `slot << 32 | term`. A term is two words: the address of a gradient row
and the factor on it. Unweighted entries share their bag's term. A stable sort by slot then puts
each row's terms side by side in an order that does not depend on the threads, and visits rows in
address order. That needs no atomics and no dedupe in the forward pass.

A table with more than one thread's share of the work is split by slot into parts. `deal` groups
each block of its items by part, so that a part reads only its own.
"""

from functools import cache
from typing import Any

import numpy as np

from keyrow.kernels.cpu.bags import bounds, divisor_of
from keyrow.kernels.cpu.compiler import Kernel, inline, kernel
from keyrow.kernels.cpu.lookup import entries_of, piece_of
from keyrow.kernels.cpu.pointers import Int64s, address_of, advance, on_stack, pointer_to
from keyrow.kernels.cpu.records import pooling_at, update_at

TERM_MASK = (1 << 32) - 1
MOST_PARTS = 64

_FEWEST_DIGIT_BITS, _MOST_DIGIT_BITS = 7, 11
_DIGITS, _MOST_ENDS = 1 << _MOST_DIGIT_BITS, MOST_PARTS + 1


@inline
def itemise(
    gradient: Any,
    first_bag: int,
    last_bag: int,
    itemsize: int,
    weights: Any,
    terms: Int64s,
    items: Int64s,
) -> int:
    """Write the terms of some bags, and the items of their entries that have a row; count those."""
    slots, offsets = pointer_to(gradient.slots, np.int32), pointer_to(gradient.offsets, np.int64)
    factors, first_term = pointer_to(address_of(terms), np.float64), gradient.first_term
    matrix, stride = gradient.matrix + gradient.column * itemsize, gradient.stride * itemsize
    length, mode, scale, count = gradient.length, gradient.mode, gradient.scale, 0
    if length == 1 and not (address_of(offsets) or address_of(weights)):  # the same, but faster
        for bag in range(first_bag, last_bag):
            term = first_term + bag
            terms[2 * term], factors[2 * term + 1] = matrix + bag * stride, scale
            items[count] = np.int64(slots[bag]) << 32 | term
            count += slots[bag] >= 0
        return count
    for bag in range(first_bag, last_bag):
        first, last = bounds(offsets, length, bag)
        divisor = divisor_of(mode, weights, first, last)
        factor = scale if divisor == 1 else scale / divisor if divisor != 0 else 0.0
        term = first_term + bag
        if not address_of(weights):
            terms[2 * term], factors[2 * term + 1] = matrix + bag * stride, factor
        for i in range(first, last):
            if address_of(weights):
                term = first_term + i
                terms[2 * term], factors[2 * term + 1] = matrix + bag * stride, factor * weights[i]
            items[count] = np.int64(slots[i]) << 32 | term
            count += slots[i] >= 0  # always stores, since a branch here could not be predicted
    return count


@inline
def _part_of(item: int, parts: int) -> int:
    """Sixteen neighbouring slots stay together, since they may share a cache line."""
    return ((item >> 36) * 0x9E3779B1 & TERM_MASK) * parts >> 32


@cache
def deal(dtype: str) -> Kernel:
    """The kernel that writes the items of the updates that have several parts, grouped by part."""
    real, itemsize = getattr(np, dtype), np.dtype(dtype).itemsize

    def deal(
        start: int,
        stop: int,
        gradients: int,
        blocks: int,
        updates: int,
        workspace: int,
        thread: int,
        scratch: int,
        scratch_stride: int,
    ) -> None:
        own = pointer_to(scratch + thread * scratch_stride, np.int64)
        # The ends of neighbouring blocks share cache lines, so the counting is done here.
        ends = on_stack(_MOST_ENDS, np.int64)
        for piece in range(start, stop):
            number, first_bag, last_bag = piece_of(gradients, blocks, piece)
            gradient = pooling_at(gradients, number)
            update = update_at(updates, gradient.update)
            parts = update.parts
            if parts == 1:
                continue
            terms = pointer_to(workspace + update.terms, np.int64)
            weights = pointer_to(gradient.weights, real)
            count = itemise(gradient, first_bag, last_bag, itemsize, weights, terms, own)
            for part in range(parts + 1):
                ends[part] = 0
            for i in range(count):
                ends[_part_of(own[i], parts) + 1] += 1
            running = ends[0] = entries_of(gradient, first_bag, last_bag)[0]
            for part in range(1, parts + 1):
                ends[part], running = running, running + ends[part]
            items = pointer_to(workspace + gradient.items, np.int64)
            for i in range(count):
                part = _part_of(own[i], parts) + 1
                items[ends[part]] = own[i]
                ends[part] += 1
            for part in range(parts + 1):
                _ends_of(gradient, workspace, piece % blocks, parts)[part] = ends[part]

    return kernel(deal, dtype)


@inline
def _ends_of(gradient: Any, workspace: int, block: int, parts: int) -> Int64s:
    """Part p of a block's items lies from `ends[p]` to `ends[p + 1]`."""
    return advance(pointer_to(workspace + gradient.part_ends, np.int64), block * (parts + 1))


@inline
def collect(
    gradients: int, update: Any, part: int, blocks: int, workspace: int, own: Int64s
) -> int:
    """Copy a part's items from where `deal` put them, and count them."""
    count = 0
    for number in range(update.first_gradient, update.first_gradient + update.gradient_count):
        gradient = pooling_at(gradients, number)
        items = pointer_to(workspace + gradient.items, np.int64)
        for block in range(blocks):
            ends = _ends_of(gradient, workspace, block, update.parts)
            first, size = ends[part], ends[part + 1] - ends[part]
            for i in range(size):
                own[count + i] = items[first + i]
            count += size
    return count


@inline
def sort(items: Int64s, count: int, extent: int) -> tuple[Int64s, Int64s, int]:
    """Sort items by their slots, which are below `extent`. `items` has room for 2 · (count + 1).

    Gives the sorted items, where each slot's run starts (and the last one ends), and the number of
    runs.
    """
    slot_bits, most_bits = 1, _FEWEST_DIGIT_BITS
    while 1 << slot_bits < extent:
        slot_bits += 1
    while most_bits < _MOST_DIGIT_BITS and 1 << most_bits < count:  # few items, so few counters
        most_bits += 1
    passes = (slot_bits + most_bits - 1) // most_bits
    bits = (slot_bits + passes - 1) // passes
    spare, mask = advance(items, count + 1), (1 << bits) - 1
    places, coming = on_stack(_DIGITS, np.uint32), on_stack(_DIGITS, np.uint32)
    for digit in range(mask + 1):
        places[digit] = 0
    for i in range(count):
        places[items[i] >> 32 & mask] += 1
    for shift in range(32, 32 + passes * bits, bits):
        running = 0
        for digit in range(mask + 1):
            places[digit], running = running, running + np.int64(places[digit])  # type: ignore[assignment]
            coming[digit] = 0
        is_last = shift + bits == 32 + passes * bits
        for i in range(count):
            item = items[i]
            place = places[item >> shift & mask]
            places[item >> shift & mask] = place + 1
            spare[place] = item
            if not is_last:
                coming[item >> shift + bits & mask] += 1
        places, coming = coming, places
        items, spare = spare, items

    runs, previous = 0, -1
    for i in range(count):
        spare[runs] = i
        runs += items[i] >> 32 != previous
        previous = items[i] >> 32
    spare[runs] = count
    return items, spare, runs
