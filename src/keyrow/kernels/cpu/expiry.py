"""A timing wheel that finds the rows whose time is up without looking at the others.

Each slot has two words: the step of its last lookup, and a link in the list of a spoke. A lookup
only rewrites the step. When the wheel reaches a spoke, its rows either expire or move to the spoke
on which they are now due. A spoke is several lists, walked side by side to overlap cache misses.
"""

import numpy as np

from keyrow.kernels.cpu.compiler import inline, kernel
from keyrow.kernels.cpu.pointers import Int32s, UInt32s, address_of, on_stack, prefetch

LISTS = 16

# A link is a slot plus _FIRST. Zeroed memory is an empty list and an unlisted slot.
_UNLISTED, _END, _FIRST = 0, 1, 2
_STEP_MASK = (1 << 32) - 1
_LOOKAHEAD = 24


@inline
def _enlist(timers: UInt32s, wheel: UInt32s, spokes: int, slot: int, due: int) -> None:
    head = due % spokes * LISTS + slot % LISTS
    timers[2 * slot + 1] = max(wheel[head], _END)
    wheel[head] = slot + _FIRST


@kernel
def renew(
    start: int,
    stop: int,
    timers: UInt32s,
    wheel: UInt32s,
    spokes: int,
    step: int,
    lifetime: int,
    slots: Int32s,
    ages: UInt32s,
) -> None:
    """Note a lookup of the slots that are not negative: at `step`, or `ages` before it."""
    for i in range(start, stop):
        prefetch(timers, 2 * slots[min(i + _LOOKAHEAD, stop - 1)])
        slot = np.int64(slots[i])
        if slot >= 0:
            last = step - np.int64(ages[i]) if address_of(ages) else step
            timers[2 * slot] = last
            if timers[2 * slot + 1] == _UNLISTED:
                _enlist(timers, wheel, spokes, slot, last + lifetime + 1)


@kernel
def turn(
    start: int,
    stop: int,
    timers: UInt32s,
    wheel: UInt32s,
    spokes: int,
    step: int,
    lifetime: int,
    expired: Int32s,
) -> int:
    """Empty the spoke of `step`; list and count the slots unused for over `lifetime` steps."""
    links = on_stack(LISTS, np.int64)
    for lane in range(LISTS):
        links[lane] = wheel[step % spokes * LISTS + lane]
        wheel[step % spokes * LISTS + lane] = 0
    count, walking = 0, True
    while walking:
        walking = False
        for lane in range(LISTS):
            slot = links[lane] - _FIRST
            if slot < 0:
                continue
            walking = True
            links[lane] = timers[2 * slot + 1]
            prefetch(timers, 2 * (links[lane] - _FIRST))
            steps_left = lifetime - ((step - np.int64(timers[2 * slot])) & _STEP_MASK)
            if steps_left >= 0:
                _enlist(timers, wheel, spokes, slot, step + steps_left + 1)
            else:
                timers[2 * slot + 1] = _UNLISTED
                expired[count] = slot
                count += 1
    return count
