"""Tell which of a cache's rows are missing or too old."""

from keyrow.kernels.cpu.compiler import brief_kernel
from keyrow.kernels.cpu.pointers import Bytes, Doubles, Int32s, prefetch

_LOOKAHEAD = 24


@brief_kernel
def find_wanted(
    start: int, stop: int, slots: Int32s, expiries: Doubles, now: float, wanted: Bytes
) -> int:
    """Flag the slots that are negative or whose time has come, and count them."""
    count = 0
    for i in range(start, stop):
        prefetch(expiries, slots[min(i + _LOOKAHEAD, stop - 1)])
        wanted[i] = slots[i] < 0 or expiries[slots[i]] <= now
        count += wanted[i]
    return count
