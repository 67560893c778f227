"""A new row's first values, as a pure function of the seed, the id and the column."""

import numpy as np

from keyrow.kernels.cpu.compiler import kernel
from keyrow.kernels.cpu.hashing import splitmix64
from keyrow.kernels.cpu.pointers import Floats, Int32s, Int64s, address_of, advance, prefetch

QUANTILE_BITS = 16

_LOOKAHEAD = 8


@kernel
def initialise(
    start: int,
    stop: int,
    rows: Floats,
    width: int,
    slots: Int32s,
    id_of_slot: Int64s,
    seed: int,
    scale: float,
    quantiles: Floats,
) -> None:
    """Fill rows uniformly within ±scale or, given a distribution's quantiles, from those.

    Only integer arithmetic and one float32 product go into a value, so every device agrees on it.
    """
    factor = np.float32(scale)
    salt = np.int64(splitmix64(seed))
    for i in range(start, stop):
        ahead = slots[min(i + _LOOKAHEAD, stop - 1)]
        prefetch(id_of_slot, ahead)
        for column in range(0, min(width, 128), 16):
            prefetch(rows, ahead * width + column)
        row = advance(rows, slots[i] * width)
        stream = np.int64(splitmix64(id_of_slot[slots[i]] ^ salt))
        if address_of(quantiles):
            for column in range(width):
                rank = splitmix64(stream + column) >> np.uint64(64 - QUANTILE_BITS)
                row[column] = quantiles[rank] * factor
        else:
            for column in range(width):
                odd = np.int32(np.int64(splitmix64(stream + column)) >> 39 | 1)
                row[column] = np.float32(odd) * np.float32(2.0**-24) * factor + np.float32(0)
