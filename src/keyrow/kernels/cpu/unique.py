"""Dedupe by hashing, in order of first appearance, and sort by small group numbers."""

from keyrow.kernels.cpu.compiler import brief_kernel, kernel
from keyrow.kernels.cpu.hashing import home_of
from keyrow.kernels.cpu.pointers import Int32s, Int64s, prefetch

_LOOKAHEAD = 16
_UNSIGNED = (1 << 32) - 1


def places_for(count: int) -> int:
    """The size of scratch table that keeps probes short for `count` ids."""
    return min((8 if count < 1 << 16 else 4) * count + 1, 2**31 - 1)


@brief_kernel
def dedupe(
    start: int,
    stop: int,
    ids: Int64s,
    table: Int32s,
    places: int,
    distinct: Int64s,
    reverse: Int32s,
) -> int:
    """Fill `distinct` and `reverse` so that `distinct[reverse] == ids`, and count the distinct.

    `table` is scratch of `places` entries, more than there are ids. Runs in one piece.
    """
    for place in range(places):
        table[place] = -1
    for i in range(start, stop):
        reverse[i] = home_of(ids[i], places)
    found = 0
    for i in range(start, stop):
        prefetch(table, reverse[min(i + 2 * _LOOKAHEAD, stop - 1)])
        prefetch(distinct, table[reverse[min(i + _LOOKAHEAD, stop - 1)]])
        # Whether an id is new cannot be predicted, so it is written as if it were.
        key = distinct[found] = ids[i]
        place = reverse[i]
        while True:
            number = min(table[place] & _UNSIGNED, found)
            if distinct[number] == key:
                break
            place = place + 1 if place + 1 < places else 0
        table[place] = reverse[i] = number
        found += number == found
    return found


@kernel
def tally(start: int, stop: int, reverse: Int32s, wide: Int64s, counts: Int64s) -> None:
    """Copy `reverse` as int64, and count its numbers onto zeros. Runs in one piece."""
    for i in range(start, stop):
        wide[i] = reverse[i]
        counts[reverse[i]] += 1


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
