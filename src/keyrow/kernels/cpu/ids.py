"""The id rule for text: a canonical decimal is its integer, and anything else is its XXH64."""

import numpy as np

from keyrow.kernels.cpu.compiler import inline, kernel
from keyrow.kernels.cpu.pointers import Bytes, Int64s, advance

# Numba turns a mix of signed and unsigned integers into a float, so every constant is unsigned.
U = np.uint64
_P1, _P2, _P3 = U(0x9E3779B185EBCA87), U(0xC2B2AE3D27D4EB4F), U(0x165667B19E3779F9)
_P4, _P5 = U(0x85EBCA77C2B2AE63), U(0x27D4EB2F165667C5)
_MINUS, _POINT, _ZERO = b"-.0"
_LARGEST_TENTH, _LARGEST_LAST_DIGIT = map(U, divmod(2**64 - 1, 10))
_MOST_NEGATIVE = U(2**63)


@inline
def _rotate(word: int, bits: int) -> U:
    return (U(word) << U(bits)) | (U(word) >> U(64 - bits))


@inline
def _four_bytes(text: Bytes, at: int) -> U:
    """Little-endian, at any alignment. LLVM makes one load of it."""
    low = U(text[at]) | U(text[at + 1]) << U(8)
    return low | U(text[at + 2]) << U(16) | U(text[at + 3]) << U(24)


@inline
def _eight_bytes(text: Bytes, at: int) -> U:
    return _four_bytes(text, at) | _four_bytes(text, at + 4) << U(32)


@inline
def _absorb(lane: U, word: U) -> U:
    return _rotate(lane + word * _P2, 31) * _P1


@inline
def xxh64(text: Bytes, size: int) -> U:
    """XXH64 with seed 0."""
    at, state = 0, _P5
    if size >= 32:
        a, b, c, d = _P1 + _P2, _P2, U(0), U(0) - _P1
        while at + 32 <= size:
            a = _absorb(a, _eight_bytes(text, at))
            b = _absorb(b, _eight_bytes(text, at + 8))
            c = _absorb(c, _eight_bytes(text, at + 16))
            d = _absorb(d, _eight_bytes(text, at + 24))
            at += 32
        state = _rotate(a, 1) + _rotate(b, 7) + _rotate(c, 12) + _rotate(d, 18)
        for lane in (a, b, c, d):
            state = (state ^ _absorb(U(0), lane)) * _P1 + _P4
    state += U(size)
    while at + 8 <= size:
        state = _rotate(state ^ _absorb(U(0), _eight_bytes(text, at)), 27) * _P1 + _P4
        at += 8
    if at + 4 <= size:
        state = _rotate(state ^ _four_bytes(text, at) * _P1, 23) * _P2 + _P3
        at += 4
    while at < size:
        state = _rotate(state ^ U(text[at]) * _P5, 11) * _P1
        at += 1
    state = (state ^ state >> U(33)) * _P2
    state = (state ^ state >> U(29)) * _P3
    return state ^ state >> U(32)


@inline
def _canonical_decimal(text: Bytes, size: int) -> tuple[bool, U]:
    """Whether the text is how an int64 or uint64 is printed, perhaps with ".0", and its bits."""
    if size > 2 and text[size - 2] == _POINT and text[size - 1] == _ZERO:
        size -= 2
    first = 1 if size > 0 and text[0] == _MINUS else 0
    if size == first or (text[first] == _ZERO and size > 1):
        return False, U(0)
    value = U(0)
    for at in range(first, size):
        digit = U(text[at]) - U(_ZERO)
        if digit > U(9):
            return False, U(0)
        if value > _LARGEST_TENTH or (value == _LARGEST_TENTH and digit > _LARGEST_LAST_DIGIT):
            return False, U(0)
        value = value * U(10) + digit
    if first:
        return bool(value <= _MOST_NEGATIVE), U(0) - value
    return True, value


@kernel
def text_to_ids(
    start: int, stop: int, text: Bytes, text_size: int, offsets: Int64s, ids: Int64s
) -> int:
    """The id of each `text[offsets[i]:offsets[i + 1]]`. Counts the spans outside the text."""
    outside = 0
    for i in range(start, stop):
        begin, end = offsets[i], offsets[i + 1]
        if not 0 <= begin <= end <= text_size:
            outside += 1
            continue
        value = advance(text, begin)
        is_decimal, number = _canonical_decimal(value, end - begin)
        ids[i] = np.int64(number if is_decimal else xxh64(value, end - begin))
    return outside
