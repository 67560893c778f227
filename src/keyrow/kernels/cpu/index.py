"""The map from id to slot: open addressing over buckets of one cache line.

A bucket holds five int64 ids, their five int32 slots plus one (0 is an empty lane), and an int32
count of the ids that had to pass it by because it was full. So all zeros is an empty index, no id
is reserved, a lookup is one cache miss and one vector compare, and removal leaves no tombstone.
Lanes fill from the left. Mapped tables store this layout.

An index grows by moving its ids to new buckets, a few at a time. A boundary sweeps the old buckets:
an id whose home there lies below it is in the new ones. Homes keep their order, so the new buckets
fill from the start as the old ones fall out of use.
"""

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros

from keyrow.kernels.cpu.compiler import brief_kernel, inline, kernel
from keyrow.kernels.cpu.hashing import home_of
from keyrow.kernels.cpu.pointers import Int32s, Int64s, address_of, advance, pointer_to, prefetch
from keyrow.kernels.cpu.simd import equal_lanes, load, span_at

LANES = 5
BUCKET_WORDS = 8
# Slots below zero read as "no row". `insert` gives a row to MISSING ones and leaves others be.
MISSING, DECLINED = -1, -2

# The words of a directory. Without a move, no old home reaches the boundary.
_BUCKETS, _COUNT, _OLD_BUCKETS, OLD_COUNT, BOUNDARY = range(5)

_PASSED_BY = LANES
LOOKAHEAD = 24


@inline
def _ids_in(buckets: Int64s, bucket: int) -> Int64s:
    return advance(buckets, bucket * BUCKET_WORDS)


@inline
def _slots_in(buckets: Int64s, bucket: int) -> Int32s:
    return pointer_to(address_of(buckets) + 8 * (bucket * BUCKET_WORDS + LANES), np.int32)


@inline
def _next(bucket: int, bucket_count: int) -> int:
    return bucket + 1 if bucket + 1 < bucket_count else 0


@inline
def _locate(buckets: Int64s, bucket_count: int, bucket: int, key: int) -> tuple[int, int]:
    """The bucket and lane of `key`, searching from its home bucket; lane -1 if it is absent."""
    for _ in range(bucket_count):  # bounded, so that a damaged file cannot loop for ever
        matches = equal_lanes(load(_ids_in(buckets, bucket), span_at(0, 8)), key)
        lane = trailing_zeros(matches | 1 << LANES)
        slots = _slots_in(buckets, bucket)
        if lane < LANES and slots[lane] > 0:
            return bucket, lane
        if slots[_PASSED_BY] == 0:
            break
        bucket = _next(bucket, bucket_count)
    return bucket, -1


@inline
def _filled_lanes(slots: Int32s) -> int:
    last_half = load(advance(slots, -2), span_at(0, 8))
    return trailing_zeros(equal_lanes(last_half, 0) >> 2 | 1 << LANES)


@inline
def _put(buckets: Int64s, bucket_count: int, bucket: int, key: int, slot: int) -> None:
    """Add an absent key. The caller has made room."""
    while True:
        slots = _slots_in(buckets, bucket)
        lane = _filled_lanes(slots)
        if lane < LANES:
            _ids_in(buckets, bucket)[lane] = key
            slots[lane] = slot + 1
            return
        slots[_PASSED_BY] += 1
        bucket = _next(bucket, bucket_count)


@inline
def _home(directory: Int64s, key: int) -> tuple[Int64s, int, int]:
    """The buckets in which `key` belongs, their number, and its home among them."""
    # Arithmetic, since a branch would be a toss of a coin in the middle of a move.
    is_old = home_of(key, directory[OLD_COUNT]) >= directory[BOUNDARY]
    part = advance(directory, _OLD_BUCKETS * is_old)
    return pointer_to(part[_BUCKETS], np.int64), part[_COUNT], home_of(key, part[_COUNT])


@inline
def _prefetch_home(directory: Int64s, key: int) -> None:
    buckets, _, home = _home(directory, key)
    prefetch(buckets, home * BUCKET_WORDS)


@inline
def buckets_of(directory: Int64s) -> tuple[Int64s, int]:
    """The buckets of an index at rest, and their number."""
    return pointer_to(directory[_BUCKETS], np.int64), directory[_COUNT]


@inline
def slot_of(buckets: Int64s, bucket_count: int, home: int, key: int) -> int:
    """The slot of `key`, or MISSING."""
    bucket, lane = _locate(buckets, bucket_count, home, key)
    return _slots_in(buckets, bucket)[lane] - 1 if lane >= 0 else MISSING


def directory_of(buckets: int, bucket_count: int) -> np.ndarray:
    """The words by which kernels know an index, here one whose buckets lie at one address."""
    return np.array([buckets, bucket_count, 0, 0, 1], np.int64)


def directory_of_move(old: np.ndarray, buckets: int, bucket_count: int) -> np.ndarray:
    """The directory of an index at rest, as it starts to move to empty buckets."""
    return np.array([buckets, bucket_count, old[_BUCKETS], old[_COUNT], 0], np.int64)


@brief_kernel
def find(start: int, stop: int, directory: Int64s, ids: Int64s, slots: Int32s) -> int:
    """Write each id's slot, or MISSING, and count the missing."""
    return find_slots(directory, ids, slots, start, stop)


@inline
def find_slots(directory: Int64s, ids: Int64s, slots: Int32s, start: int, stop: int) -> int:
    """`find`, for other kernels."""
    if directory[OLD_COUNT]:
        return _find_during_move(directory, ids, slots, start, stop)
    buckets, bucket_count = buckets_of(directory)
    for i in range(start, stop):  # a loop of its own, so that the hashing is vectorised
        slots[i] = home_of(ids[i], bucket_count)
    for i in range(start, min(start + LOOKAHEAD, stop)):
        prefetch(buckets, slots[i] * BUCKET_WORDS)
    missing = 0
    for i in range(start, stop):
        prefetch(buckets, slots[min(i + LOOKAHEAD, stop - 1)] * BUCKET_WORDS)
        bucket, lane = _locate(buckets, bucket_count, np.int64(slots[i]), ids[i])
        if lane >= 0:
            slots[i] = _slots_in(buckets, bucket)[lane] - 1
        else:
            slots[i] = MISSING
            missing += 1
    return missing


@inline
def _find_during_move(directory: Int64s, ids: Int64s, slots: Int32s, start: int, stop: int) -> int:
    bucket_count, old_count, boundary = directory[_COUNT], directory[OLD_COUNT], directory[BOUNDARY]
    for i in range(start, stop):
        old_home, home = home_of(ids[i], old_count), home_of(ids[i], bucket_count)
        slots[i] = ~old_home if old_home >= boundary else home
    missing = 0
    for i in range(start, stop):
        buckets, _, home = _unpack_home(directory, slots[min(i + LOOKAHEAD, stop - 1)])
        prefetch(buckets, home * BUCKET_WORDS)
        buckets, bucket_count, home = _unpack_home(directory, slots[i])
        slots[i] = slot_of(buckets, bucket_count, home, ids[i])
        missing += slots[i] == MISSING
    return missing


@inline
def _unpack_home(directory: Int64s, packed: int) -> tuple[Int64s, int, np.int64]:
    """Like `_home`, from a home whose bits are inverted if it is an old one."""
    sign = np.int64(packed) >> 63
    part = advance(directory, _OLD_BUCKETS & sign)
    return pointer_to(part[_BUCKETS], np.int64), part[_COUNT], packed ^ sign


@brief_kernel
def insert(
    start: int,
    stop: int,
    directory: Int64s,
    ids: Int64s,
    slots: Int32s,
    id_of_slot: Int64s,
    free: Int32s,
    free_count: int,
    unused: int,
    limit: int,
    added: Int32s,
) -> int:
    """Give slots to at most `limit` distinct MISSING ids; list them in `added` and count them.

    Slots come off the top of the stack `free`, then upwards from `unused`. Runs in one piece.
    """
    count = 0
    for i in range(start, stop):
        ahead = min(i + LOOKAHEAD, stop - 1)
        if slots[ahead] == MISSING:
            _prefetch_home(directory, ids[ahead])
        if slots[i] != MISSING:
            continue
        buckets, bucket_count, home = _home(directory, ids[i])
        slots[i] = slot_of(buckets, bucket_count, home, ids[i])
        if slots[i] == MISSING and count < limit:
            reused = free_count - 1 - count
            slot = np.int64(free[reused]) if reused >= 0 else unused - 1 - reused
            if reused >= LOOKAHEAD:
                prefetch(id_of_slot, free[reused - LOOKAHEAD])
            _put(buckets, bucket_count, home, ids[i], slot)
            id_of_slot[slot] = ids[i]
            slots[i] = added[count] = slot
            count += 1
    return count


@brief_kernel
def erase(
    start: int, stop: int, directory: Int64s, id_of_slot: Int64s, slots: Int32s, erased: Int32s
) -> int:
    """Drop the ids in `slots`, skipping slots that hold none; list and count those dropped."""
    count = 0
    for i in range(start, stop):
        prefetch(id_of_slot, slots[min(i + 2 * LOOKAHEAD, stop - 1)])
        _prefetch_home(directory, id_of_slot[slots[min(i + LOOKAHEAD, stop - 1)]])
        key = id_of_slot[slots[i]]
        buckets, bucket_count, passed = _home(directory, key)
        bucket, lane = _locate(buckets, bucket_count, passed, key)
        lane_ids, lane_slots = _ids_in(buckets, bucket), _slots_in(buckets, bucket)
        if lane < 0 or lane_slots[lane] != slots[i] + 1:
            continue
        last = _filled_lanes(lane_slots) - 1
        lane_ids[lane], lane_slots[lane] = lane_ids[last], lane_slots[last]
        lane_slots[last] = 0
        while passed != bucket:
            _slots_in(buckets, passed)[_PASSED_BY] -= 1
            passed = _next(passed, bucket_count)
        erased[count] = slots[i]
        count += 1
    return count


@brief_kernel
def move(start: int, stop: int, directory: Int64s) -> int:
    """Move the boundary on by the range's length, in one piece. The old buckets are only read.

    Gives how many old buckets, from the first, may hold ids that wrapped around from the last.
    """
    buckets, bucket_count = buckets_of(directory)
    old, old_count = pointer_to(directory[_OLD_BUCKETS], np.int64), directory[OLD_COUNT]
    first = bucket = directory[BOUNDARY]
    boundary = first + stop - start
    for walked in range(1, old_count + 1):
        lane_ids, lane_slots = _ids_in(old, bucket), _slots_in(old, bucket)
        for lane in range(_filled_lanes(lane_slots)):
            key = lane_ids[lane]
            if first <= home_of(key, old_count) < boundary:
                _put(buckets, bucket_count, home_of(key, bucket_count), key, lane_slots[lane] - 1)
        if first + walked >= boundary and lane_slots[_PASSED_BY] == 0:
            break
        bucket = _next(bucket, old_count)
    directory[BOUNDARY] = boundary

    wrapped, bucket = 0, old_count - 1
    while wrapped < old_count and _slots_in(old, bucket)[_PASSED_BY]:
        wrapped, bucket = wrapped + 1, wrapped
    return wrapped


@kernel
def assign(
    start: int, stop: int, buckets: Int64s, bucket_count: int, ids: Int64s, slots: Int32s
) -> int:
    """Map each id to the slot beside it. Ids already there keep theirs, and are counted."""
    repeated = 0
    for i in range(start, stop):
        prefetch(buckets, home_of(ids[min(i + LOOKAHEAD, stop - 1)], bucket_count) * BUCKET_WORDS)
        home = home_of(ids[i], bucket_count)
        if _locate(buckets, bucket_count, home, ids[i])[1] >= 0:
            repeated += 1
        else:
            _put(buckets, bucket_count, home, ids[i], slots[i])
    return repeated
