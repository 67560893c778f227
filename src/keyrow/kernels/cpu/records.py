"""The records in which Python describes work to the kernels. Both sides use the fields' names.

An array of records covers any number of features or tables, so a launch needs no Python for each.
Whatever is not a number is an address, 0 for none, whose memory the caller keeps alive.
"""

from typing import Any

import numpy as np
import torch
from numba import from_dtype, types
from numba.extending import intrinsic

# How rows are stored: as the output's floats, in half precision, or as int8 with a scale a row.
AS_OUTPUT, FLOAT16, INT8, BFLOAT16 = range(4)
STORED_AS = {torch.float16: FLOAT16, torch.bfloat16: BFLOAT16, torch.int8: INT8}
# The integers as which kernels read them. `halves.widen` knows the same.
READ_AS = {FLOAT16: np.uint16, BFLOAT16: np.int16, INT8: np.int8}
# A bit beside those, for rows that a delta may override.
WITH_DELTA = 4
# A rule takes at most this many float32 settings.
SETTINGS = 9


def _fields(*lines: str) -> list[tuple[str, str]]:
    return [(name, "i8") for line in lines for name in line.split()]


# One feature: entry i of its bags stands for `rows[slots[i]]`, or for zeros if that is negative.
POOLING = np.dtype(
    [
        # Bag b is `offsets[b]` to `offsets[b + 1]` or, without offsets, the b-th `length` entries.
        *_fields("entries bags offsets length weights mode"),
        # With an `index`, the slots are found from `ids`, of which `kept_ids` gets a copy. If the
        # feature `learns`, that is a launch of its own, which counts the `missing`.
        *_fields("slots index ids kept_ids learns missing"),
        # A mapped table's index may be damaged, so slots from `row_count` on are not found.
        *_fields("rows width stored scales row_count"),
        # The slots after those are a delta's, whose rows and scales lie so many bytes further on.
        *_fields("delta_index filter filter_words delta_row_count row_shift scale_shift"),
        # The result or its gradient is `width` columns of the matrix number `output`.
        *_fields("output matrix stride column"),
        # A gradient counts `scale` times towards the record `update`. `result` gets a kernel's own.
        ("scale", "f8"),
        *_fields("update result"),
        # Where the CPU engine keeps the gradient's items, the ends of their parts, and its terms.
        *_fields("items part_ends first_term"),
    ],
    align=True,
)

# One table's step: apply a rule of `rules.py` to each row's sum of gradients.
UPDATE = np.dtype(
    _fields(
        "rows width extent first_state second_state third_state scalars settings",
        # Each updated slot gets `stamp` in the host column `stamps`.
        "stamps stamp",
        # Rows that are `stored` as halves are rounded by bits of the `seed`, the table's `step`
        # and the host column `ids`. A spilled table's lie at `frames[slot] - 1`, a host column too.
        "stored seed step ids frames",
        # The CPU engine's plan: the update's gradients, its parts, and its terms.
        "first_gradient gradient_count entries parts terms term_count packs",
    ),
    align=True,
)


def joined(*poolings: np.ndarray) -> np.ndarray:
    """A copy of arrays of `POOLING`, end to end. NumPy would copy them a field at a time."""
    return np.frombuffer(bytearray().join(poolings), POOLING)  # type: ignore[arg-type]


def _reader(dtype: np.dtype) -> Any:
    record = from_dtype(dtype)

    @intrinsic
    def read(_: Any, array: Any, number: Any) -> Any:
        def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
            offset = builder.mul(args[1], args[1].type(dtype.itemsize))
            return builder.inttoptr(builder.add(args[0], offset), context.get_value_type(record))

        return record(types.int64, types.int64), emit

    return read


# pooling_at(address, n) is record n of the array at that address, in place.
pooling_at, update_at = _reader(POOLING), _reader(UPDATE)
