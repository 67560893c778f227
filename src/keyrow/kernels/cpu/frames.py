"""Which slots of a spilled table have a frame, a place in its own memory.

`frame_of` has each slot's frame plus one, so zero is "spilled". A frame's word of `uses` has the
tick of the last call that needed it, whether it differs from the spilled copy, and its heat: a
count of uses, which the clock hand takes down by one each time that it passes.
"""

import numpy as np

from keyrow.kernels.cpu.compiler import kernel
from keyrow.kernels.cpu.pointers import Int32s, Int64s, advance, on_stack, prefetch

DIRTY, TICK_SHIFT = 8, 4
# What `survey` counts, in distinct slots.
HITS, MISSES = range(2)

_HOTTEST, _LISTED, _NO_ROW, _LOOKAHEAD = 7, -1, -2, 32


@kernel
def survey(
    start: int,
    stop: int,
    slots: Int32s,
    frame_of: Int32s,
    uses: Int64s,
    word: int,
    warmth: int,
    missed: Int32s,
    counts: Int64s,
) -> None:
    """Mark the slots' frames with the tick and the dirt of `word`, and list the other slots once.

    One piece. `missed` has room for all slots.
    """
    for i in range(start, stop):  # in loops of their own, the fetches overlap
        missed[i] = frame_of[slots[i]] - 1 if slots[i] >= 0 else _NO_ROW
    hits = absent = misses = 0
    nowhere = on_stack(1, np.int64)
    nowhere[0] = word
    for i in range(start, stop):  # without a branch, which would often be mispredicted
        prefetch(uses, missed[min(i + _LOOKAHEAD, stop - 1)])
        frame = missed[i]
        place = advance(uses, frame) if frame >= 0 else nowhere
        is_first = int(place[0] >> TICK_SHIFT != word >> TICK_SHIFT)
        heat = min((place[0] & _HOTTEST) + (warmth & is_first), _HOTTEST)
        place[0], missed[absent] = word | place[0] & DIRTY | heat, slots[i]
        hits, absent = hits + is_first, absent + (frame == -1)
    for i in range(absent):
        slot = missed[misses] = missed[i]
        misses += frame_of[slot] != _LISTED
        frame_of[slot] = _LISTED
    for i in range(misses):
        frame_of[missed[i]] = 0
    counts[HITS], counts[MISSES] = hits, misses


@kernel
def choose_victims(
    start: int,
    stop: int,
    uses: Int64s,
    slot_of: Int32s,
    count: int,
    hand: int,
    tick: int,
    victims: Int32s,
    dirty_slots: Int32s,
) -> int:
    """Pick cold frames among `count`, which have enough without this tick; give the new hand.

    One piece. `dirty_slots` gets each victim's slot if it must be written back, or else -1.
    """
    found = start
    while found < stop:
        use = uses[hand]
        is_spare = int(use >> TICK_SHIFT != tick)
        is_taken = is_spare & int(use & _HOTTEST == 0)
        victims[found], dirty_slots[found] = hand, slot_of[hand] if use & DIRTY else -1
        uses[hand] = (tick << TICK_SHIFT | use & DIRTY) if is_taken else use - is_spare
        found += is_taken
        hand = hand + 1 if hand + 1 < count else 0
    return hand


@kernel
def list_coldest(
    start: int, stop: int, uses: Int64s, count: int, hand: int, frames: Int32s
) -> None:
    """Up to `count` frames, in the order in which `choose_victims` would take them. One piece."""
    found, heat, frame = start, 0, hand
    while found < stop:
        frames[found] = frame
        found += uses[frame] & _HOTTEST == heat
        frame = frame + 1 if frame + 1 < count else 0
        heat += frame == hand


@kernel
def vacate(
    start: int, stop: int, frames: Int32s, frame_of: Int32s, slot_of: Int32s, uses: Int64s
) -> None:
    """Take the frames from their slots. A frame that was never used has zeros."""
    for i in range(start, stop):
        frame = frames[i]
        if uses[frame] and slot_of[frame] >= 0:
            frame_of[slot_of[frame]] = 0
        slot_of[frame], uses[frame] = -1, 0


@kernel
def occupy(
    start: int,
    stop: int,
    frames: Int32s,
    frame_of: Int32s,
    slot_of: Int32s,
    uses: Int64s,
    slots: Int32s,
    word: int,
) -> None:
    """Give vacant frames to the slots."""
    for i in range(start, stop):
        frame, slot = frames[i], slots[i]
        frame_of[slot], slot_of[frame], uses[frame] = frame + 1, slot, word


@kernel
def translate(start: int, stop: int, slots: Int32s, frame_of: Int32s, frames: Int32s) -> None:
    """Each slot's frame; -1 if it has none, or is negative."""
    for i in range(start, stop):
        frames[i] = frame_of[slots[i]] - 1 if slots[i] >= 0 else -1
