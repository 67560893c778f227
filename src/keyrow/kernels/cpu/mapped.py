"""Gather stored rows at the speed of a copy, widening them to float32 on the way."""

from functools import cache
from typing import Any

import numpy as np

from keyrow.kernels.cpu.compiler import Kernel, inline, kernel
from keyrow.kernels.cpu.halves import widen
from keyrow.kernels.cpu.pointers import (
    CACHE_LINE,
    Bytes,
    Floats,
    Int32s,
    address_of,
    advance,
    pointer_to,
    prefetch,
)
from keyrow.kernels.cpu.records import READ_AS, pooling_at
from keyrow.kernels.cpu.rows import place_of
from keyrow.kernels.cpu.simd import Span, load, span_at, store, store_past_caches

_LANES = CACHE_LINE // 4
# One core gets more from memory by following several rows at once, a strip of columns at a time.
_ABREAST, _STRIP = 8, 128
# How far the prefetches run ahead of the copy, in columns.
_LEAD = 1024


@inline
def _copy(row: Any, scale: float, out: Floats, span: Span) -> None:
    store(out, span, widen(load(row, span), scale))


@inline
def _copy_strip(
    row: Any, ahead: Any, scale: float, out: Floats, first: int, width: int, stream: bool
) -> None:
    """Copy the strip that starts at column `first`, and prefetch the same of the row `ahead`."""
    stop = min(first + _STRIP, width)
    for column in range(first, stop - _LANES + 1, _LANES):
        prefetch(ahead, column)
        span = span_at(column, _LANES)
        if stream:
            store_past_caches(out, span, widen(load(row, span), scale))
        else:
            _copy(row, scale, out, span)
    if width < _LANES:
        prefetch(ahead, 0)
        for column in range(width):
            _copy(row, scale, out, span_at(column, 1))
    elif stop % _LANES:
        prefetch(ahead, width - _LANES)
        _copy(row, scale, out, span_at(width - _LANES, _LANES))
    prefetch(ahead, stop - 1)


@cache
def gather(stored: int) -> Kernel:
    """Copying moves bits and computes nothing, so it also serves int64, as pairs of float32."""
    kind = READ_AS.get(stored, np.float32)

    def gather(
        start: int,
        stop: int,
        source: int,
        slots: Int32s,
        width: int,
        out: Floats,
        found: Bytes,
        bypass_cache: bool,
    ) -> None:
        """Row `slots[i]` into `out[i]`, or zeros if that is negative. `source` is a record."""
        # Only whole lines can be streamed. Sharing one with a plain store is ten times slower.
        stream = bypass_cache != 0 and width % _LANES == 0 and address_of(out) % CACHE_LINE == 0
        table = pooling_at(source, 0)
        stored_rows, all_scales = pointer_to(table.rows, kind), pointer_to(table.scales, np.float32)
        rows = stored_rows, all_scales, table.row_count, table.row_shift, table.scale_shift
        lead = min(max(_LEAD // width, _ABREAST), 16)
        for group in range(start, stop, _ABREAST):
            for first in range(0, width, _STRIP):
                for i in range(group, min(group + _ABREAST, stop)):
                    slot, coming = slots[i], slots[min(i + lead, stop - 1)]
                    target = advance(out, i * width)
                    found[i] = present = slot >= 0
                    if not present:
                        for column in range(first, min(first + _STRIP, width)):
                            target[column] = 0
                        continue
                    row, scales = place_of(rows, width, slot)
                    ahead, scales_ahead = place_of(rows, width, coming)
                    scale = np.float32(1)
                    if address_of(all_scales):
                        prefetch(scales_ahead, coming)
                        scale = scales[slot]
                    _copy_strip(row, ahead, scale, target, first, width, stream)

    return kernel(gather, kind.__name__)
