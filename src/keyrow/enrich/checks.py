"""Checks of the numbers that configure caches, payloads and stores."""

import math
from numbers import Integral, Real
from typing import Any

from keyrow.errors import InvalidTypeError, InvalidValueError


def whole_number(name: str, value: Any, *, at_least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise InvalidTypeError(f"{name} must be an integer, not {value!r}")
    if not at_least <= int(value) < 2**62:
        raise InvalidValueError(f"{name} must be from {at_least} to 2**62, not {value}")
    return int(value)


def amount(name: str, value: Any, *, zero: bool = False, infinite: bool = False) -> float:
    """A positive number, which may be zero or infinite only if the flags allow it."""
    if isinstance(value, bool) or not isinstance(value, Real):
        raise InvalidTypeError(f"{name} must be a number, not {value!r}")
    number = float(value)
    if not (number > 0 or (zero and number == 0)):
        raise InvalidValueError(f"{name} must be {'0 or more' if zero else 'above 0'}, not {value}")
    if math.isinf(number) and not infinite:
        raise InvalidValueError(f"{name} must be finite")
    return number
