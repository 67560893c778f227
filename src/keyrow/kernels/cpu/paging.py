"""Have the system read a mapped file's rows side by side, where faults would take them in turn."""

import mmap

import numpy as np
from numba import types

from keyrow.kernels.cpu.compiler import kernel
from keyrow.kernels.cpu.pointers import Int32s, address_of, on_stack

_madvise = types.ExternalFunction("madvise", types.int32(types.int64, types.int64, types.int32))
_mincore = types.ExternalFunction("mincore", types.int32(types.int64, types.int64, types.int64))
_WILL_NEED = mmap.MADV_WILLNEED
_SAMPLES = 16
# Linux ignores what one call asks for beyond the device's read-ahead, which is at least this.
_MOST_BYTES = 128 << 10


@kernel
def read_ahead(start: int, stop: int, rows: int, width: int, slots: Int32s, page: int) -> int:
    """A call for each row costs more than copying it, so only if a sample is not all in memory."""
    answer, is_cold = on_stack(1, np.uint8), False
    for i in range(start, stop, (stop - start) // _SAMPLES + 1):
        if slots[i] >= 0 and not is_cold:
            answer[0] = 0
            _mincore(rows + slots[i] * width & -page, 1, address_of(answer))
            is_cold = not answer[0] & 1
    first = last = 0
    for i in range(start, stop if is_cold else start):
        if slots[i] >= 0:
            row = rows + slots[i] * width
            if not first <= row <= last or row + width > first + _MOST_BYTES:
                _madvise(first, last - first, _WILL_NEED)
                first = last = row & -page
            last = max(last, row + width + page - 1 & -page)
    if is_cold:
        _madvise(first, last - first, _WILL_NEED)
    return int(is_cold)
