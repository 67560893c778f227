"""Build a perfect hash that a program can evaluate with two remainders.

An id's bucket is `id % bucket_count`, and its place is `shifts[bucket] + id % moduli[bucket]`. Each
bucket in turn gets the smallest modulus that sends its ids to free places, one of them the lowest.
So no place stays free for long, and the only gaps are among the last few.

Both kernels run in one piece.
"""

import numpy as np

from keyrow.kernels.cpu.compiler import inline, kernel
from keyrow.kernels.cpu.pointers import Bytes, Int32s, Int64s, UInt16s, on_stack, prefetch

END = -1
LARGEST_MODULUS = 2**15 - 1
# Far more than chance puts into a bucket. The modulus that parts k ids grows as k².
_FULLEST_BUCKET = 24
# Random ids try 3 moduli for each bucket. Ids that need far more do better in other buckets.
_MOST_TRIES_A_BUCKET = 32
_LOOKAHEAD = 16


@kernel
def link(
    start: int, stop: int, ids: Int64s, bucket_count: int, firsts: Int32s, nexts: Int32s
) -> None:
    """Chain the positions of each bucket's ids. `firsts` starts out as `END`."""
    for i in range(start, stop):
        bucket = ids[i] % bucket_count
        nexts[i], firsts[bucket] = firsts[bucket], i


@inline
def _collect(ids: Int64s, nexts: Int32s, i: int, members: Int64s) -> int:
    """Copy a chain's distinct ids, and count them; -1 if they are too many."""
    count = 0
    while i != END:
        is_new = True
        for known in range(count):
            is_new &= members[known] != ids[i]
        if is_new:
            if count == _FULLEST_BUCKET:
                return -1
            members[count] = ids[i]
            count += 1
        i = nexts[i]
    return count


@inline
def _take(places: Int64s, count: int, shift: int, is_taken: Bytes) -> bool:
    """Take all of some places, or else none."""
    for member in range(count):
        if is_taken[shift + places[member]]:
            for earlier in range(member):
                is_taken[shift + places[earlier]] = 0
            return False
        is_taken[shift + places[member]] = 1
    return True


@kernel
def place(
    start: int,
    stop: int,
    ids: Int64s,
    nexts: Int32s,
    shifts: Int32s,
    moduli: UInt16s,
    keys: Int64s,
    is_taken: Bytes,
) -> int:
    """Fill in the buckets, and the id at each place; count the places, or give 0 for a failure.

    `shifts` comes in as the `firsts` of `link`. Place 0 stays free. `keys` and `is_taken` have room
    for `LARGEST_MODULUS` + 1 more than the ids.
    """
    members, places = on_stack(_FULLEST_BUCKET, np.int64), on_stack(_FULLEST_BUCKET, np.int64)
    lowest_free = size = 1
    tries_left = _MOST_TRIES_A_BUCKET * stop + LARGEST_MODULUS
    for bucket in range(start, stop):
        ahead = shifts[min(bucket + _LOOKAHEAD, stop - 1)]
        prefetch(ids, ahead)
        prefetch(nexts, ahead)
        count = _collect(ids, nexts, shifts[bucket], members)
        if count < 0:
            return 0
        modulus, shift = max(count, 1), 0
        while count:
            lowest = modulus
            for member in range(count):
                places[member] = members[member] % modulus
                lowest = min(lowest, places[member])
            shift = lowest_free - lowest
            if _take(places, count, shift, is_taken):
                break
            if modulus == LARGEST_MODULUS or not tries_left:
                return 0
            modulus, tries_left = modulus + 1, tries_left - 1
        moduli[bucket], shifts[bucket] = modulus, shift
        for member in range(count):
            keys[shift + places[member]] = members[member]
            size = max(size, shift + places[member] + 1)
        while is_taken[lowest_free]:
            lowest_free += 1
    return size
