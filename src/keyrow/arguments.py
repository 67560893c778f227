"""Checks for the plain arguments of public functions."""

import math
import numbers
from collections.abc import Collection
from typing import Any, TypeVar

from keyrow.errors import InvalidTypeError, InvalidValueError

T = TypeVar("T")


def whole_number(value: Any, name: str, least: int = 1, most: float = math.inf) -> int:
    """`value` as an int within the bounds."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise InvalidTypeError(f"{name} must be an integer, not {value!r}")
    if not least <= int(value) <= most:
        bound = f"at least {least:,}" if int(value) < least else f"at most {most:,}"
        raise InvalidValueError(f"{name} must be {bound}, not {value}")
    return int(value)


def real_number(value: Any, name: str, below: float = math.inf) -> float:
    """`value` as a float from zero up to, but not including, `below`."""
    if isinstance(value, bool) or not hasattr(value, "__float__"):
        raise InvalidTypeError(f"{name} must be a number, not {value!r}")
    if not 0 <= float(value) < below:
        bound = "finite" if below == math.inf else f"below {below}"
        raise InvalidValueError(f"{name} must be at least 0 and {bound}, not {value}")
    return float(value)


def one_of(value: T, name: str, choices: Collection[T]) -> T:
    """`value`, if it is among the choices."""
    if value not in list(choices):
        listed = ", ".join(map(repr, choices))
        raise InvalidValueError(f"{name} must be one of {listed}, not {value!r}")
    return value


def flag(value: Any, name: str) -> bool:
    """`value` as a bool."""
    if value not in (True, False):
        raise InvalidTypeError(f"{name} must be True or False, not {value!r}")
    return bool(value)


def text(value: Any, name: str, *, optional: bool = False, empty: bool = True) -> None:
    """Refuse what is no string."""
    if not isinstance(value, str) and not (optional and value is None):
        raise InvalidTypeError(f"{name} must be a string, not {value!r}")
    if value == "" and not empty:
        raise InvalidValueError(f"{name} must not be empty")
