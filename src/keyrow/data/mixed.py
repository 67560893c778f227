"""Columns whose values differ in type, such as `[7, "a", 8.0]`, as Arrow's dense unions.

Each type is read by its own rules, so what a value gives never depends on its neighbours.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa


def is_mixed(array: Any) -> bool:
    return isinstance(array.type, pa.DenseUnionType)


def mix(parts: Sequence[Any], places: Sequence[Any]) -> Any:
    """The values of all parts, in the order of their `places`. Equal places keep their order."""
    codes = np.repeat(np.arange(len(parts), dtype=np.int8), [len(part) for part in parts])
    offsets = np.concatenate([np.arange(len(part), dtype=np.int32) for part in parts])
    order = np.argsort(np.concatenate(places), kind="stable")
    return pa.UnionArray.from_dense(pa.array(codes[order]), pa.array(offsets[order]), list(parts))


def parts_of(array: Any) -> Iterator[tuple[np.ndarray, Any]]:
    """For each type that occurs, the rows that hold it, and their values."""
    if not len(array):
        return
    # The attributes `type_codes` and `offsets` ignore where a slice starts.
    _, code_buffer, offset_buffer, *_ = array.buffers()
    end = array.offset + len(array)
    codes = np.frombuffer(code_buffer, np.int8, end)[array.offset :]
    offsets = np.frombuffer(offset_buffer, np.int32, end)[array.offset :]
    for number, code in enumerate(array.type.type_codes):
        if len(rows := np.flatnonzero(codes == code)):
            yield rows, array.field(number).take(offsets[rows])
