"""Which rank owns an id. Checkpoints rely on this rule."""

import numpy as np

from keyrow.kernels.cpu.bags import bounds
from keyrow.kernels.cpu.compiler import inline, kernel
from keyrow.kernels.cpu.hashing import splitmix64
from keyrow.kernels.cpu.pointers import Int32s, Int64s, address_of


@inline
def _remainder(value: np.uint64, divisor: int) -> np.uint64:
    if divisor & (divisor - 1):
        return value % np.uint64(divisor)
    return value & np.uint64(divisor - 1)


@kernel
def find_owners(
    start: int, stop: int, ids: Int64s, partitions: int, ranks: int, out: Int32s
) -> None:
    for i in range(start, stop):
        out[i] = _remainder(_remainder(splitmix64(ids[i]), partitions), ranks)


@kernel
def group_by_owner(
    start: int,
    stop: int,
    ids: Int64s,
    places: Int32s,
    ranks: int,
    sizes: Int64s,
    grouped: Int64s,
    bag_count: int,
    offsets: Int64s,
    length: int,
    lengths: Int32s,
) -> None:
    """Sort ids by owner, stably. `places` comes as each id's owner and leaves as its position.

    `sizes` is zeros, and gets each owner's number of ids. `lengths`, if given, is zeros too, and
    gets for each owner the lengths of its parts of the bags. Runs in one piece.
    """
    if address_of(lengths):
        for bag in range(bag_count):
            first, last = bounds(offsets, length, bag)
            for i in range(first, last):
                lengths[places[i] * bag_count + bag] += 1
    for i in range(start, stop):
        sizes[places[i]] += 1
    running = 0
    for rank in range(ranks):
        sizes[rank], running = running, running + sizes[rank]
    for i in range(start, stop):
        place = sizes[places[i]]
        sizes[places[i]] = place + 1
        places[i], grouped[place] = place, ids[i]
    for rank in range(ranks - 1, 0, -1):
        sizes[rank] -= sizes[rank - 1]
