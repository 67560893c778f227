"""Dedupe by hashing, in order of first appearance, and sort by small group numbers."""

from keyrow.kernels.cpu.compiler import kernel
from keyrow.kernels.cpu.hashing import home_of
from keyrow.kernels.cpu.pointers import Int32s, Int64s, address_of, prefetch

_LOOKAHEAD = 16


def places_for(count: int) -> int:
    """The size of scratch table that keeps probes short for `count` ids."""
    return min(3 * count + 1, 2**31 - 1)


@kernel
def dedupe(
    start: int,
    stop: int,
    ids: Int64s,
    table: Int32s,
    places: int,
    distinct: Int64s,
    reverse: Int32s,
    counts: Int64s,
) -> int:
    """Fill `distinct` and `reverse` so that `distinct[reverse] == ids`, and count the distinct.

    `table` is scratch of `places` entries, more than there are ids. `counts` may be left out.
    Runs in one piece.
    """
    for place in range(places):
        table[place] = -1
    for i in range(start, stop):
        reverse[i] = home_of(ids[i], places)
    found = 0
    for i in range(start, stop):
        prefetch(table, reverse[min(i + _LOOKAHEAD, stop - 1)])
        key, place = ids[i], reverse[i]
        while table[place] >= 0 and distinct[table[place]] != key:
            place = place + 1 if place + 1 < places else 0
        if table[place] < 0:
            table[place] = found
            distinct[found] = key
            found += 1
        reverse[i] = table[place]
    if address_of(counts):
        for number in range(found):
            counts[number] = 0
        for i in range(start, stop):
            counts[reverse[i]] += 1
    return found


@kernel
def sort_by_group(
    start: int, stop: int, index: Int64s, group_count: int, order: Int64s, offsets: Int64s
) -> None:
    """A stable counting sort, in one piece. `offsets` is `group_count + 2` zeros, one to spare."""
    for i in range(start, stop):
        offsets[index[i] + 2] += 1
    for group in range(2, group_count + 2):
        offsets[group] += offsets[group - 1]
    for i in range(start, stop):
        order[offsets[index[i] + 1]] = i
        offsets[index[i] + 1] += 1
