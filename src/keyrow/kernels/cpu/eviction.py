"""Note which rows are in use, and choose the ones to evict.

Each slot has one word: when it was last used (32 bits, counting calls), how often (15 bits, 0 for
a free slot), whether that use pinned it (1 bit), and the era in which the count was taken (16
bits). Counts halve with each era that passes. All clocks wrap around.
"""

from keyrow.kernels.cpu.compiler import inline, kernel
from keyrow.kernels.cpu.pointers import Int32s, Int64s, prefetch

MAX_COUNT = (1 << 15) - 1
COUNT_SHIFT, ERA_SHIFT = 32, 48

_TICK_MASK = (1 << 32) - 1
_PINNED = 1 << 47
_LOOKAHEAD = 24


@inline
def _age(use: int, tick: int) -> int:
    return (tick - use) & _TICK_MASK


@inline
def _stored_count(use: int) -> int:
    return use >> COUNT_SHIFT & MAX_COUNT


@inline
def _count(use: int, era: int) -> int:
    return _stored_count(use) >> min((era - (use >> ERA_SHIFT)) & 0xFFFF, 15)


@inline
def _is_pinned(use: int, tick: int, ticks_this_step: int) -> bool:
    return (use & _PINNED != 0) & (_age(use, tick) < ticks_this_step)


@kernel
def touch(
    start: int,
    stop: int,
    uses: Int64s,
    slots: Int32s,
    tick: int,
    ticks_this_step: int,
    era: int,
    pin: bool,
) -> int:
    """Count a use of each slot that is not negative; give the number newly pinned. One piece."""
    newly_pinned = 0
    stamp = (era & 0xFFFF) << ERA_SHIFT | tick & _TICK_MASK
    for i in range(start, stop):
        prefetch(uses, slots[min(i + _LOOKAHEAD, stop - 1)])
        if slots[i] >= 0:
            use = uses[slots[i]]
            was_pinned = _is_pinned(use, tick, ticks_this_step)
            pinned = was_pinned | pin
            count = min(_count(use, era) + 1, MAX_COUNT)
            uses[slots[i]] = stamp | count << COUNT_SHIFT | pinned * _PINNED
            newly_pinned += pinned - was_pinned
    return newly_pinned


@kernel
def count_pinned(
    start: int, stop: int, uses: Int64s, slots: Int32s, tick: int, ticks_this_step: int
) -> int:
    """How many of `slots` are pinned."""
    pinned = 0
    for i in range(start, stop):
        pinned += _is_pinned(uses[slots[i]], tick, ticks_this_step)
    return pinned


@kernel
def choose_victims(
    start: int,
    stop: int,
    uses: Int64s,
    slot_count: int,
    hand: int,
    window: int,
    tick: int,
    ticks_this_step: int,
    era: int,
    by_count: bool,
    victims: Int32s,
) -> int:
    """Free the worst row of each window of slots from `hand` on, and give the hand's new place.

    Neighbouring slots hold unrelated ids, so a window is a fair sample that costs two cache lines
    where a random one would cost sixteen. Pinned rows, and those of this very call, are spared; the
    caller has checked that enough others exist. Runs in one piece.
    """
    weight = 1 << 32 if by_count else 0
    chosen = start
    while chosen < stop:
        end = min(hand + window, slot_count)
        worst = -1
        for slot in range(hand, end):
            use = uses[slot]
            age = _age(use, tick)
            spared = (_stored_count(use) == 0) | (age == 0) | _is_pinned(use, tick, ticks_this_step)
            badness = (MAX_COUNT - _count(use, era)) * weight + age
            # The place in the window rides in the low bits, so this loop is a plain maximum.
            worst = max(worst, -1 if spared else badness << 16 | end - 1 - slot)
        if worst >= 0:
            victims[chosen] = end - 1 - (worst & 0xFFFF)
            uses[victims[chosen]] = 0
            chosen += 1
        hand = end if end < slot_count else 0
    return hand
