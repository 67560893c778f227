"""Parse flat JSON lists of numbers, one list a row, straight into a matrix."""

import numpy as np

from keyrow.kernels.cpu.compiler import inline, kernel
from keyrow.kernels.cpu.pointers import Bytes, Int64s, address_of, advance, pointer_to

_BAD = -1
_OPEN, _CLOSE, _COMMA, _MINUS, _PLUS, _POINT, _ZERO, _LOWER_E, _UPPER_E = b"[],-+.0eE"
_SPACE, _TAB, _NEWLINE, _RETURN = b" \t\n\r"
_INT64_MIN = -(2**63)
# Digits past the eighteenth cannot change a float32.
_FULL_MANTISSA = 10**17
_MAX_POWER = 308
_POWERS_OF_TEN = np.array([float(10**power) for power in range(_MAX_POWER + 1)])


@inline
def _peek(text: Bytes, at: int, end: int) -> int:
    return np.int64(text[at]) if at < end else 0  # type: ignore[return-value]


@inline
def _is_digit(text: Bytes, at: int, end: int) -> bool:
    return 0 <= _peek(text, at, end) - _ZERO <= 9


@inline
def _skip_space(text: Bytes, at: int, end: int) -> int:
    while _peek(text, at, end) in (_SPACE, _TAB, _NEWLINE, _RETURN):
        at += 1
    return at


@inline
def _starts_number(text: Bytes, at: int, end: int) -> bool:
    """JSON wants a digit here, and no leading zero."""
    return _is_digit(text, at, end) and not (text[at] == _ZERO and _is_digit(text, at + 1, end))


@inline
def _integer(text: Bytes, at: int, end: int) -> tuple[int, int]:
    """An int64, which may end in `.0`, and the position after it."""
    negative = _peek(text, at, end) == _MINUS
    at += negative
    if not _starts_number(text, at, end):
        return 0, _BAD
    # Counting downwards reaches -2**63, which has no positive twin.
    value = 0
    while _is_digit(text, at, end):
        digit = text[at] - _ZERO
        if value < _INT64_MIN // 10 + 1 or value * 10 < _INT64_MIN + digit:
            return 0, _BAD
        value = value * 10 - digit
        at += 1
    if _peek(text, at, end) == _POINT and _peek(text, at + 1, end) == _ZERO:
        at += 2
        while _peek(text, at, end) == _ZERO:
            at += 1
    if negative:
        return value, at
    return -value, _BAD if value == _INT64_MIN else at


@inline
def _exponent(text: Bytes, at: int, end: int) -> tuple[int, int]:
    """The power of ten that may end a number, and the position after it."""
    if _peek(text, at, end) not in (_LOWER_E, _UPPER_E):
        return 0, at
    sign = _peek(text, at + 1, end)
    at += 2 if sign in (_PLUS, _MINUS) else 1
    if not _is_digit(text, at, end):
        return 0, _BAD
    power = 0
    while _is_digit(text, at, end):
        power = min(power * 10 + text[at] - _ZERO, 2**48)
        at += 1
    return -power if sign == _MINUS else power, at


@inline
def _float(text: Bytes, at: int, end: int) -> tuple[float, int]:
    """A number, to within a few float64 roundings, and the position after it."""
    negative = _peek(text, at, end) == _MINUS
    at += negative
    if not _starts_number(text, at, end):
        return 0.0, _BAD
    mantissa = scale = 0
    while _is_digit(text, at, end):
        if mantissa < _FULL_MANTISSA:
            mantissa = mantissa * 10 + text[at] - _ZERO
        else:
            scale += 1
        at += 1
    if _peek(text, at, end) == _POINT:
        at += 1
        if not _is_digit(text, at, end):
            return 0.0, _BAD
        while _is_digit(text, at, end):
            if mantissa < _FULL_MANTISSA:
                mantissa = mantissa * 10 + text[at] - _ZERO
                scale -= 1
            at += 1
    power, at = _exponent(text, at, end)
    factor = _POWERS_OF_TEN[min(abs(scale + power), _MAX_POWER)]
    value = mantissa * factor if scale + power >= 0 else mantissa / factor
    return -value if negative else value, at


@inline
def _parse_list(
    text: Bytes, at: int, end: int, first: int, dim: int, integers: bool, row: Int64s
) -> int:
    """Keep `dim` numbers from the `first` on. Gives the length of the whole list."""
    floats = pointer_to(address_of(row), np.float64)
    at = _skip_space(text, at, end)
    bracketed = _peek(text, at, end) == _OPEN
    at += bracketed
    count = 0
    while True:
        at = _skip_space(text, at, end)
        kept = first <= count < first + dim
        if kept and integers:
            row[count - first], at = _integer(text, at, end)
        else:
            value, at = _float(text, at, end)
            if kept:
                floats[count - first] = value
        if at == _BAD:
            return _BAD
        count += 1
        at = _skip_space(text, at, end)
        if _peek(text, at, end) != _COMMA:
            break
        at += 1
    if bracketed:
        if _peek(text, at, end) != _CLOSE:
            return _BAD
        at = _skip_space(text, at + 1, end)
    return count if at == end else _BAD


@kernel
def parse_json_rows(
    start: int,
    stop: int,
    text: Bytes,
    offsets: Int64s,
    first: int,
    dim: int,
    integers: bool,
    rows: Int64s,
    lengths: Int64s,
) -> None:
    """Fill `rows`, int64 or float64, and give each list's length, or -1 if it is unparsable."""
    for n in range(start, stop):
        row = advance(rows, n * dim)
        lengths[n] = _parse_list(text, offsets[n], offsets[n + 1], first, dim, integers != 0, row)
