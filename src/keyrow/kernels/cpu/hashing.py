"""The integer hash behind the index, the owner of an id, and a row's first values."""

from typing import Any

import numpy as np

from keyrow.kernels.cpu.compiler import inline


@inline
def splitmix64(value: int) -> np.uint64:
    """The first output of the SplitMix64 generator seeded with `value`. Stored formats use it."""
    mixed = np.uint64(value) + np.uint64(0x9E3779B97F4A7C15)
    mixed = (mixed ^ (mixed >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    mixed = (mixed ^ (mixed >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return mixed ^ (mixed >> np.uint64(31))


@inline
def home_of(value: int, places: int) -> np.int64:
    """A place in `[0, places)`, from the hash's high half; the low half picks an id's rank."""
    return home_of_hash(splitmix64(value), places)


@inline
def home_of_hash(hashed: Any, places: int) -> np.int64:
    return np.int64(((np.uint64(hashed) >> np.uint64(32)) * np.uint64(places)) >> np.uint64(32))
