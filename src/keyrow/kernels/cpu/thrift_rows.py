"""Parse Thrift compact-protocol structs whose field 1 is a list of numbers, one struct a row.

Every step consumes at least one byte of input, so no length field decides how long a parse runs.
Type 13 is a float to fbthrift, and a UUID to Apache Thrift. Doubles are read as big-endian.
"""

import numpy as np

from keyrow.kernels.cpu.compiler import inline, kernel
from keyrow.kernels.cpu.pointers import Bytes, Int64s, address_of, advance, on_stack, pointer_to

STOP, TRUE, FALSE, BYTE, I16, I32, I64, DOUBLE, BINARY, LIST, SET, MAP, STRUCT, FLOAT = range(14)
# In a list's header, this size says that the real one follows.
LONG_LIST = 15

_BAD = -1
_MAX_DEPTH = 32
_UUID_BYTES = 16


@inline
def _byte(data: Bytes, at: int) -> int:
    """Signed, since Numba makes a float of a signed and an unsigned integer together."""
    return np.int64(data[at])  # type: ignore[return-value]


@inline
def _varint(data: Bytes, at: int, end: int) -> tuple[int, int]:
    """The 64 bits of a varint, and the position after it."""
    bits = shift = 0
    while at < end:
        byte = _byte(data, at)
        at += 1
        if shift == 63 and byte > 1:
            break
        bits |= (byte & 0x7F) << shift
        if byte < 0x80:
            return bits, at
        shift += 7
    return 0, _BAD


@inline
def _signed(data: Bytes, at: int, end: int) -> tuple[int, int]:
    bits, at = _varint(data, at, end)
    return ((bits >> 1) & (2**63 - 1)) ^ -(bits & 1), at


@inline
def _size(data: Bytes, at: int, end: int) -> tuple[int, int]:
    """A count of things that each take a byte or more."""
    size, at = _varint(data, at, end)
    return (size, at) if 0 <= size <= end - at else (0, _BAD)


@inline
def _big_endian(data: Bytes, at: int, width: int) -> int:
    bits = 0
    for position in range(at, at + width):
        bits = bits << 8 | _byte(data, position)
    return bits


@inline
def _list_header(data: Bytes, at: int, end: int) -> tuple[int, int, int]:
    """The elements' type and count, and the position of the first."""
    if at >= end:
        return 0, 0, _BAD
    kind, size, at = _byte(data, at) & 0x0F, _byte(data, at) >> 4, at + 1
    if size == LONG_LIST:
        size, at = _size(data, at, end)
    return kind, size, at


@inline
def _field_header(data: Bytes, at: int, end: int, previous: int) -> tuple[int, int, int]:
    """A field's type and number, and the position of its value."""
    if at >= end or (_byte(data, at) != STOP and _byte(data, at) & 0x0F == STOP):
        return STOP, 0, _BAD
    kind, delta, at = _byte(data, at) & 0x0F, _byte(data, at) >> 4, at + 1
    if kind == STOP or delta:
        return kind, previous + delta, at
    number, at = _signed(data, at, end)
    return kind, number, at


@inline
def _skip_scalar(data: Bytes, at: int, end: int, kind: int, apache: bool) -> int:
    if I16 <= kind <= I64:
        return _varint(data, at, end)[1]
    if kind == BINARY:
        size, at = _size(data, at, end)
        return at + size
    width = 1 if TRUE <= kind <= BYTE else 4 if kind == FLOAT else 8 if kind == DOUBLE else 0
    if apache and kind == FLOAT:
        width = _UUID_BYTES
    return at + width if 0 < width <= end - at else _BAD


@inline
def _skip_field(data: Bytes, at: int, end: int, kind: int, apache: bool) -> int:
    """The position after a field's value, however it nests."""
    # For each open container: the values left (-1 in a struct), and the two types in turn.
    left, kinds = on_stack(_MAX_DEPTH, np.int64), on_stack(_MAX_DEPTH, np.int64)
    depth, in_struct = 0, True
    while True:
        if LIST <= kind <= STRUCT:
            if depth == _MAX_DEPTH:
                return _BAD
            left[depth] = -1
            if kind == MAP:
                pairs, at = _size(data, at, end)
                left[depth] = 2 * pairs
                if pairs:
                    kinds[depth], at = _byte(data, at), at + 1
            elif kind != STRUCT:
                element, left[depth], at = _list_header(data, at, end)
                kinds[depth] = element << 4 | element
            depth += 1
        elif not (in_struct and kind in (TRUE, FALSE)):  # such a field is all header
            at = _skip_scalar(data, at, end, kind, apache)
        while depth and at != _BAD:
            top = depth - 1
            in_struct = left[top] < 0
            if in_struct:
                kind, _, at = _field_header(data, at, end, 0)
                if kind != STOP:
                    break
            elif left[top]:
                kind = kinds[top] & 0x0F if left[top] & 1 else kinds[top] >> 4
                left[top] -= 1
                break
            depth = top
        if at == _BAD or not depth:
            return at


@inline
def _parse_list(
    data: Bytes, at: int, end: int, first: int, dim: int, integers: bool, apache: bool, row: Int64s
) -> tuple[int, int]:
    """Keep `dim` numbers from the `first` on. Gives the list's length and the position after."""
    kind, size, at = _list_header(data, at, end)
    has_floats = kind == DOUBLE or (kind == FLOAT and not apache)
    if at == _BAD or not (kind == I64 if integers else has_floats):
        return 0, _BAD
    if integers:
        for position in range(size):
            value, at = _signed(data, at, end)
            if at == _BAD:
                break
            if first <= position < first + dim:
                row[position - first] = value
        return size, at
    width = 4 if kind == FLOAT else 8
    if size * width > end - at:
        return 0, _BAD
    floats = pointer_to(address_of(row), np.float64)
    for column in range(min(dim, size - first)):
        source = at + (first + column) * width
        if kind == FLOAT:
            floats[column] = np.uint32(_big_endian(data, source, 4)).view(np.float32)
        else:
            row[column] = _big_endian(data, source, 8)
    return size, at + size * width


@inline
def _parse_struct(
    data: Bytes, at: int, end: int, first: int, dim: int, integers: bool, apache: bool, row: Int64s
) -> int:
    length, number = _BAD, 0
    while True:
        kind, number, at = _field_header(data, at, end, number)
        if at == _BAD or kind == STOP:
            return length if at == end else _BAD
        if number == 1 and kind == LIST:
            length, at = _parse_list(data, at, end, first, dim, integers, apache, row)
        else:
            at = _skip_field(data, at, end, kind, apache)
        if at == _BAD:
            return _BAD


@kernel
def parse_thrift_rows(
    start: int,
    stop: int,
    data: Bytes,
    offsets: Int64s,
    first: int,
    dim: int,
    integers: bool,
    rows: Int64s,
    lengths: Int64s,
    apache: bool,
) -> None:
    """Fill `rows`, int64 or float64, and give each list's length, or -1 if it is unparsable."""
    for n in range(start, stop):
        row = advance(rows, n * dim)
        lengths[n] = _parse_struct(
            data, offsets[n], offsets[n + 1], first, dim, integers != 0, apache != 0, row
        )
