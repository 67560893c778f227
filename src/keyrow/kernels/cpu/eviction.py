"""Note which rows are in use, and choose the ones to evict.

Each slot has one word: when it was last used (32 bits, counting calls), how often (15 bits, 0 for
a free slot), whether that use pinned it (1 bit), and the era in which the count was taken (16
bits). Counts halve with each era that passes. All clocks wrap around.
"""

import numpy as np

from keyrow.kernels.cpu.compiler import brief_kernel, inline, kernel
from keyrow.kernels.cpu.pointers import Int32s, Int64s, on_stack, prefetch

MAX_COUNT = (1 << 15) - 1
COUNT_SHIFT, ERA_SHIFT = 32, 48

_TICK_MASK = (1 << 32) - 1
_PINNED = 1 << 47
_LOOKAHEAD, _ABREAST = 24, 256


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


@brief_kernel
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


@brief_kernel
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
    stride: int,
    tick: int,
    ticks_this_step: int,
    era: int,
    by_count: bool,
    victims: Int32s,
) -> int:
    """Free the worst row of each sample from `hand` on, and give the hand's new place.

    A sample is the slots `hand`, `hand + stride` and so on. Neighbours would not do, since ids that
    came together are alike; but neighbouring samples share cache lines, and are taken side by side.
    Pinned rows, and those of this very call, are spared; the caller has checked that enough others
    exist. Runs in one piece.
    """
    weight, worst = 1 << 32 if by_count else 0, on_stack(_ABREAST, np.int64)
    chosen = start
    while chosen < stop:
        lanes = min(_ABREAST, stride - hand, stop - chosen)
        for lane in range(lanes):
            worst[lane] = -1
        for member in range((slot_count - hand + stride - 1) // stride):
            first = hand + member * stride
            for lane in range(min(lanes, slot_count - first)):
                use = uses[first + lane]
                age, pinned = _age(use, tick), _is_pinned(use, tick, ticks_this_step)
                spared = (_stored_count(use) == 0) | (age == 0) | pinned
                badness = (MAX_COUNT - _count(use, era)) * weight + age
                # The member rides in the low bits, so this loop is a plain maximum.
                worst[lane] = max(worst[lane], -1 if spared else badness << 16 | 0xFFFF - member)
        for lane in range(lanes):
            if worst[lane] >= 0:
                victims[chosen] = hand + lane + (0xFFFF - (worst[lane] & 0xFFFF)) * stride
                uses[victims[chosen]] = 0
                chosen += 1
        hand = hand + lanes if hand + lanes < stride else 0
    return hand
