"""Find ids in a mapped table and in the delta that overrides some of its rows.

Two searches for each id would cost nearly twice the time. So a Bloom filter of the delta's ids,
which is small enough to stay in the cache, says which one index to search. The delta's rows have
the slots after the table's.
"""

from typing import Any

import numpy as np

from keyrow.kernels.cpu.compiler import brief_kernel, inline, kernel
from keyrow.kernels.cpu.hashing import home_of, home_of_hash, splitmix64
from keyrow.kernels.cpu.index import (
    LOOKAHEAD,
    MISSING,
    buckets_of,
    find_slots,
    slot_of,
)
from keyrow.kernels.cpu.pointers import (
    CACHE_LINE,
    Int32s,
    Int64s,
    address_of,
    advance,
    on_stack,
    pointer_to,
    prefetch,
)
from keyrow.kernels.cpu.records import pooling_at

# With four bits for each, one other id in 200 passes the filter.
IDS_A_WORD = 4
_CHUNK = 1024


@inline
def _bits_of(hashed: Any) -> np.int64:
    low = 1 << (hashed & 63) | 1 << (hashed >> 6 & 63)
    return low | 1 << (hashed >> 12 & 63) | 1 << (hashed >> 18 & 63)


@kernel
def add_to_filter(start: int, stop: int, words: Int64s, word_count: int, ids: Int64s) -> None:
    """In one piece."""
    for i in range(start, stop):
        words[home_of(ids[i], word_count)] |= _bits_of(np.int64(splitmix64(ids[i])))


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
        for first in range(start, stop, _CHUNK):
            count = min(_CHUNK, stop - first)
            _find_through_filter(table, advance(ids, first), advance(slots, first), count)
    else:
        find_without_delta(table, ids, slots, start, stop)


@inline
def _find_through_filter(table: Any, ids: Int64s, slots: Int32s, count: int) -> None:
    """In short loops, which are vectorised or keep many fetches in flight: twice as fast as one."""
    base, base_size = buckets_of(pointer_to(table.index, np.int64))
    delta, delta_size = buckets_of(pointer_to(table.delta_index, np.int64))
    words, word_count = pointer_to(table.filter, np.int64), table.filter_words
    hashes, homes = on_stack(_CHUNK, np.int64), on_stack(_CHUNK, np.int64)
    in_delta = on_stack(_CHUNK, np.int64)  # all ones or all zeros: a branch would be a toss-up
    for i in range(count):
        hashes[i] = splitmix64(ids[i])
        homes[i], in_delta[i] = home_of_hash(hashes[i], word_count), _bits_of(hashes[i])
    for i in range(count):
        prefetch(words, homes[i])
    for i in range(count):
        prefetch(words, homes[i])  # keeps the compiler from a gather, which is slower
        in_delta[i] = -np.int64(words[homes[i]] & in_delta[i] == in_delta[i])
    for i in range(count):
        home = home_of_hash(hashes[i], _pick(in_delta[i], delta_size, base_size))
        homes[i] = _pick(in_delta[i], address_of(delta), address_of(base)) + home * CACHE_LINE
    for i in range(min(LOOKAHEAD, count)):
        prefetch(pointer_to(homes[i], np.int64), 0)
    for i in range(count):
        prefetch(pointer_to(homes[min(i + LOOKAHEAD, count - 1)], np.int64), 0)
        slot = slot_of(pointer_to(homes[i], np.int64), 1, 0, ids[i])
        if slot < 0 and in_delta[i]:  # it is further on, or the filter was wrong
            slot = slot_of(delta, delta_size, home_of_hash(hashes[i], delta_size), ids[i])
        if slot < 0:
            slot = slot_of(base, base_size, home_of_hash(hashes[i], base_size), ids[i])
            in_delta[i] = 0
        slots[i] = slot
    base_rows, delta_rows = table.row_count, table.delta_row_count
    for i in range(count):
        # In a delta, the numbers past its rows are those of removed ids.
        has_row = np.uint32(slots[i]) < np.uint32(_pick(in_delta[i], delta_rows, base_rows))
        slots[i] = slots[i] + (base_rows & in_delta[i]) if has_row else MISSING


@inline
def _pick(mask: int, if_set: int, otherwise: int) -> int:
    return otherwise + (if_set - otherwise & mask)


@brief_kernel
def find(start: int, stop: int, table: int, ids: Int64s, slots: Int32s) -> None:
    """The slots of ids in the table whose record lies at that address."""
    find_with_any_delta(pooling_at(table, 0), ids, slots, start, stop)
