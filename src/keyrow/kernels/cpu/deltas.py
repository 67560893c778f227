"""Find ids in a mapped table and in the delta that overrides some of its rows.

Two searches for each id would cost nearly twice the time. So a Bloom filter of the delta's ids,
which is small enough to stay in the cache, says which one index to search. The delta's rows have
the slots after the table's.
"""

from typing import Any

import numpy as np

from keyrow.kernels.cpu.compiler import brief_kernel, inline, kernel
from keyrow.kernels.cpu.hashing import home_of, splitmix64
from keyrow.kernels.cpu.index import (
    BUCKET_WORDS,
    LOOKAHEAD,
    MISSING,
    buckets_of,
    find_slots,
    slot_of,
)
from keyrow.kernels.cpu.pointers import Int32s, Int64s, pointer_to, prefetch
from keyrow.kernels.cpu.records import pooling_at

# With four bits for each, one other id in 200 passes the filter.
IDS_A_WORD = 4


@inline
def _bits_of(key: int) -> np.int64:
    hashed = np.int64(splitmix64(key))
    low = 1 << (hashed & 63) | 1 << (hashed >> 6 & 63)
    return low | 1 << (hashed >> 12 & 63) | 1 << (hashed >> 18 & 63)


@kernel
def add_to_filter(start: int, stop: int, words: Int64s, word_count: int, ids: Int64s) -> None:
    """In one piece."""
    for i in range(start, stop):
        words[home_of(ids[i], word_count)] |= _bits_of(ids[i])


@inline
def find_without_delta(table: Any, ids: Int64s, slots: Int32s, start: int, stop: int) -> None:
    """Write each id's slot, or MISSING. `table` is a `records.POOLING`."""
    find_slots(pointer_to(table.index, np.int64), ids, slots, start, stop)
    row_count = table.row_count
    for i in range(start, stop if row_count >= 0 else start):
        slots[i] = slots[i] if slots[i] < row_count else MISSING


@inline
def find_with_any_delta(table: Any, ids: Int64s, slots: Int32s, start: int, stop: int) -> None:
    if table.delta_index:
        _find_through_filter(table, ids, slots, start, stop)
    else:
        find_without_delta(table, ids, slots, start, stop)


@inline
def _find_through_filter(table: Any, ids: Int64s, slots: Int32s, start: int, stop: int) -> None:
    base, base_size = buckets_of(pointer_to(table.index, np.int64))
    delta, delta_size = buckets_of(pointer_to(table.delta_index, np.int64))
    words, word_count = pointer_to(table.filter, np.int64), table.filter_words
    base_rows, delta_rows = table.row_count, table.delta_row_count
    # A home in the delta has its bits inverted. No branch asks which, since that is a toss-up.
    for i in range(start, stop):
        bits = _bits_of(ids[i])
        passes = np.int64(words[home_of(ids[i], word_count)] & bits == bits)
        slots[i] = home_of(ids[i], base_size + passes * (delta_size - base_size)) ^ -passes
    for i in range(start - LOOKAHEAD, stop):
        coming = np.int64(slots[min(i + LOOKAHEAD, stop - 1)]) if stop > start else 0
        prefetch(delta if coming < 0 else base, (coming ^ coming >> 63) * BUCKET_WORDS)
        if i < start:
            continue
        sign = np.int64(slots[i]) >> 63
        buckets, size = delta if sign else base, delta_size if sign else base_size
        slot = slot_of(buckets, size, slots[i] ^ sign, ids[i])
        if slot & sign < 0:  # the filter was wrong
            slot, sign = slot_of(base, base_size, home_of(ids[i], base_size), ids[i]), np.int64(0)
        # In a delta, the numbers past its rows are those of removed ids.
        has_row = np.uint64(slot) < np.uint64(delta_rows if sign else base_rows)
        slots[i] = slot + (base_rows & sign) if has_row else MISSING


@brief_kernel
def find(start: int, stop: int, table: int, ids: Int64s, slots: Int32s) -> None:
    """The slots of ids in the table whose record lies at that address."""
    find_with_any_delta(pooling_at(table, 0), ids, slots, start, stop)
