"""Lay a batch's features out in memory, find their slots, and cut them into pieces of work."""

from typing import Any

import numpy as np

from keyrow.kernels.cpu.bags import bounds
from keyrow.kernels.cpu.compiler import brief_kernel, inline, kernel
from keyrow.kernels.cpu.index import find_slots
from keyrow.kernels.cpu.pointers import Int32s, Int64s, address_of, advance, fetch_add, pointer_to
from keyrow.kernels.cpu.records import POOLING, pooling_at

# The words that describe a column of a batch, which are fields of its record.
_IDS, ENTRIES, _OFFSETS, BAGS, _LENGTH, COLUMN_WORDS = range(6)
# A column with this for its length has the lengths of its bags in the place of their offsets.
BY_LENGTHS = -1

_WORDS, _MISSING = POOLING.itemsize // 8, POOLING.names.index("missing")  # type: ignore[union-attr]


@brief_kernel
def lay_out(
    start: int, stop: int, columns: Int64s, poolings: int, slots: int, kept_ids: int, offsets: int
) -> int:
    """Give each feature its column and its stretch of three buffers; copy its offsets. One piece.

    Counts the features whose offsets do not divide their entries.
    """
    bad = 0
    for number in range(start, stop):
        pooling, column = pooling_at(poolings, number), advance(columns, number * COLUMN_WORDS)
        pooling.ids, pooling.entries = column[_IDS], column[ENTRIES]
        pooling.offsets, pooling.bags = column[_OFFSETS], column[BAGS]
        pooling.length = column[_LENGTH]
        pooling.slots, pooling.kept_ids = slots, kept_ids
        slots += 4 * pooling.entries
        kept_ids += 8 * pooling.entries if kept_ids else 0
        if pooling.offsets:
            given, copy = pointer_to(pooling.offsets, np.int64), pointer_to(offsets, np.int64)
            bags, falls = pooling.bags, 0
            if pooling.length == BY_LENGTHS:
                pooling.length, copy[0] = 1, 0
                for i in range(bags):  # capped, so that the sum cannot wrap around
                    copy[i + 1] = copy[i] + min(given[i], pooling.entries + 1)
            else:
                for i in range(bags + 1):
                    copy[i] = given[i]
            for i in range(bags):
                falls += copy[i + 1] < copy[i]
            bad += falls > 0 or copy[0] != 0 or copy[bags] != pooling.entries
            pooling.offsets, offsets = offsets, offsets + 8 * (bags + 1)
    return bad


@inline
def piece_of(poolings: int, blocks: int, piece: int) -> tuple[int, ...]:
    """The number of a piece's pooling, and its range of bags. A pooling has `blocks` pieces."""
    number, block = divmod(piece, blocks)
    bags = pooling_at(poolings, number).bags
    return number, bags * block // blocks, bags * (block + 1) // blocks


@inline
def entries_of(pooling: Any, first_bag: int, last_bag: int) -> tuple[int, int]:
    """The first entry of some bags, and the one past their last."""
    if first_bag == last_bag:
        return 0, 0
    offsets = pointer_to(pooling.offsets, np.int64)
    first, _ = bounds(offsets, pooling.length, first_bag)
    return first, bounds(offsets, pooling.length, last_bag - 1)[1]


@inline
def keep_ids(pooling: Any, start: int, stop: int) -> tuple[Int64s, Int32s]:
    """Copy some of a pooling's ids, if it keeps them. Gives all its ids, and their slots."""
    ids, kept = pointer_to(pooling.ids, np.int64), pointer_to(pooling.kept_ids, np.int64)
    for i in range(start, stop if address_of(kept) else start):
        kept[i] = ids[i]
    return ids, pointer_to(pooling.slots, np.int32)


@kernel
def find(start: int, stop: int, poolings: int, blocks: int, learns: bool) -> int:
    """Find the slots of the tables that learn, or of those that do not; count the missing."""
    total = 0
    for piece in range(start, stop):
        number, block = divmod(piece, blocks)
        pooling = pooling_at(poolings, number)
        if pooling.index and pooling.learns == learns:
            first, last = pooling.entries * block // blocks, pooling.entries * (block + 1) // blocks
            ids, slots = keep_ids(pooling, first, last)
            missing = find_slots(pointer_to(pooling.index, np.int64), ids, slots, first, last)
            if missing:
                fetch_add(pointer_to(poolings, np.int64), number * _WORDS + _MISSING, missing)
                total += missing
    return total
