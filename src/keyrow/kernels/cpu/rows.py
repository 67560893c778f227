"""Copy whole rows of any dtype by slot. Widths count bytes."""

from typing import Any

import numpy as np

from keyrow.kernels.cpu.compiler import inline, kernel
from keyrow.kernels.cpu.pointers import (
    CACHE_LINE,
    Bytes,
    Floats,
    Int32s,
    Int64s,
    address_of,
    advance,
    pointer_like,
    pointer_to,
    prefetch,
)
from keyrow.kernels.cpu.simd import Span, load, store, tiled

# rows, their scales, the first slot that is a delta's, and the two shifts of `records.POOLING`
Rows = tuple[Any, Floats, int, int, int]

_LOOKAHEAD = 16
# Further into a row, the CPU's own prefetcher takes over.
_PREFETCHED_BYTES = 512


def grain_for(row_bytes: int) -> int:
    """Rows a piece: enough work to be worth a thread."""
    return max(1, (1 << 17) // max(row_bytes, CACHE_LINE))


@inline
def place_of(rows: Rows, width: int, slot: int) -> tuple[Any, Floats]:
    """A slot's row of `width` elements, and the array that has its scale at `slot`."""
    base, scales, first_of_delta, row_shift, scale_shift = rows
    in_delta = -np.int64(slot >= first_of_delta)
    row = pointer_like(address_of(advance(base, slot * width)) + (row_shift & in_delta), base)
    return row, pointer_like(address_of(scales) + (scale_shift & in_delta), scales)


@inline
def prefetch_row(row: Bytes, width: int) -> None:
    """Prefetch a row's first lines, with the one into which it may straddle."""
    stop = min(width, _PREFETCHED_BYTES)
    for offset in range(0, stop - 1, CACHE_LINE):
        prefetch(row, offset)
    prefetch(row, stop - 1)


@tiled(64, 16, 4, 1)
def _copy(span: Span, source: Bytes, target: Bytes) -> None:
    store(target, span, load(source, span))


@tiled(64, 4, 1)
def _zero(span: Span, target: Bytes) -> None:
    store(target, span, 0)


@kernel
def gather(start: int, stop: int, rows: Bytes, width: int, slots: Int32s, out: Bytes) -> None:
    """`out[i] = rows[slots[i]]`, or zeros for a negative slot."""
    for i in range(start, stop):
        prefetch_row(advance(rows, slots[min(i + _LOOKAHEAD, stop - 1)] * width), width)
        if slots[i] >= 0:
            _copy(width, advance(rows, slots[i] * width), advance(out, i * width))
        else:
            _zero(width, advance(out, i * width))


@kernel
def scatter(start: int, stop: int, rows: Bytes, width: int, slots: Int32s, values: Bytes) -> None:
    """`rows[slots[i]] = values[i]`, skipping negative slots. In one piece, the last one wins."""
    for i in range(start, stop):
        prefetch_row(advance(rows, slots[min(i + _LOOKAHEAD, stop - 1)] * width), width)
        if slots[i] >= 0:
            _copy(width, advance(values, i * width), advance(rows, slots[i] * width))


@kernel
def copy(
    start: int, stop: int, width: int, source: Bytes, origins: Int32s, target: Bytes, places: Int32s
) -> None:
    """`target[places[i]] = source[origins[i]]`, skipping negative places."""
    for i in range(start, stop):
        ahead = min(i + _LOOKAHEAD, stop - 1)
        prefetch_row(advance(source, origins[ahead] * width), width)
        prefetch_row(advance(target, places[ahead] * width), width)
        if places[i] >= 0:
            _copy(width, advance(source, origins[i] * width), advance(target, places[i] * width))


@kernel
def clear(start: int, stop: int, rows: Bytes, width: int, slots: Int32s) -> None:
    """`rows[slots[i]] = 0`."""
    for i in range(start, stop):
        prefetch_row(advance(rows, slots[min(i + _LOOKAHEAD, stop - 1)] * width), width)
        _zero(width, advance(rows, slots[i] * width))


@kernel
def copy_blocks(start: int, stop: int, sources: Int64s, targets: Int64s, sizes: Int64s) -> None:
    """Copy `sizes[i]` bytes from the address `sources[i]` to the address `targets[i]`."""
    for i in range(start, stop):
        _copy(sizes[i], pointer_to(sources[i], np.uint8), pointer_to(targets[i], np.uint8))


@kernel
def clear_unstamped(start: int, stop: int, rows: Bytes, width: int, stamps: Int32s) -> None:
    """`rows[i] = 0` where `stamps[i]` is zero."""
    for i in range(start, stop):
        if not stamps[i]:
            _zero(width, advance(rows, i * width))
