"""Turn the tables, columns and values that a program holds into Arrow arrays."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from itertools import chain
from types import NoneType
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor

from keyrow.data.lists import blaming_rows
from keyrow.data.mixed import mix
from keyrow.data.numbers import CellError
from keyrow.data.rows import offsets_of

_LISTS = (list, tuple, set, np.ndarray)
_NUMBERS = {int, float, np.int64, np.float64}
_ARROW_REFUSALS = (pa.ArrowException, OverflowError, TypeError, ValueError)


def is_table(table: Any) -> bool:
    """Whether it is an Arrow, pandas or Polars table, or a dict of columns."""
    is_frame = any(base.__name__ == "DataFrame" for base in type(table).__mro__)
    library = type(table).__module__.partition(".")[0]
    return isinstance(table, Mapping | pa.Table | pa.RecordBatch) or (
        is_frame and library in ("pandas", "polars")
    )


def named_columns(table: Any) -> tuple[list[str], list[Any]]:
    """A table's names, which may repeat, and its columns as they are."""
    if type(table).__module__.startswith("pandas"):
        if any(name is not None and name not in table.columns for name in table.index.names):
            table = table.reset_index()
        names, columns = table.columns, [column for _, column in table.items()]
    elif isinstance(table, Mapping):
        names, columns = table, list(table.values())
    elif isinstance(table, pa.Table | pa.RecordBatch):
        names, columns = table.schema.names, table.columns
    else:
        names, columns = table.columns, table.get_columns()
    return [str(name) for name in names], columns


def is_column(column: Any) -> bool:
    """Whether it holds a value for each row, and is not a single value."""
    is_single = isinstance(column, str | bytes | Mapping) or getattr(column, "ndim", 1) == 0
    return isinstance(column, Iterable) and not is_single


def to_arrow(column: Any) -> Any:
    """An array, perhaps chunked, that may share the column's memory."""
    if isinstance(column, pa.Array | pa.ChunkedArray):
        return column
    if isinstance(column, Tensor):
        column = list(column.unbind()) if column.is_nested else _to_numpy(column)
    if getattr(column, "ndim", 1) == 2 and np.size(column):
        matrix = column if isinstance(column, np.ma.MaskedArray) else np.asarray(column)
        if matrix.dtype != object:
            with suppress(*_ARROW_REFUSALS):
                return pa.FixedSizeListArray.from_arrays(matrix.reshape(-1), matrix.shape[1])
        return _from_lists(list(matrix))
    if str(getattr(column, "dtype", "object")).lower() != "object":
        with suppress(*_ARROW_REFUSALS):  # each value may still have a type of its own
            if hasattr(column, "to_arrow"):
                return column.to_arrow()
            typed = column.numpy() if hasattr(column, "numpy") else column
            return pa.array(typed, from_pandas=True)
    if hasattr(column, "to_list"):
        column = column.to_list()
    return _from_values(column if isinstance(column, list) else list(column))


def _to_numpy(tensor: Tensor) -> np.ndarray:
    tensor = tensor.to_dense()
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy(force=True)


def _from_values(values: list[Any], *, in_list: bool = False) -> Any:
    """Arrow would cast values of several types to one, and so read `True` as 1.0 or refuse it."""
    types = set(map(type, values)) - {NoneType}
    if float in types and not types <= _NUMBERS:
        # Pandas writes NaN for a null of any type.
        values = [None if type(value) is float and value != value else value for value in values]
        types = set(map(type, values)) - {NoneType}
    is_flat = not any(issubclass(kind, (*_LISTS, Tensor)) for kind in types)
    if types <= _NUMBERS or (len(types) == 1 and is_flat):
        with suppress(*_ARROW_REFUSALS):
            array = pa.array(values, from_pandas=True)
            if len(types) < 2 or not _may_be_rounded(array):
                return array
    elif types <= {list, tuple} and not in_list:
        return _from_lists(values)
    elif types == {np.ndarray} and not in_list:
        layouts = {(value.dtype, value.ndim) for value in values if value is not None}
        (dtype, ndim), *others = layouts
        if ndim == 1 and not others:
            with suppress(*_ARROW_REFUSALS):
                return (
                    _from_lists(values) if dtype.hasobject else pa.array(values, from_pandas=True)
                )
    return _type_by_type(values, in_list)


def _may_be_rounded(numbers: Any) -> bool:
    """Whether the id rule would refuse an integer among them, now that it has become a float."""
    return pa.types.is_floating(numbers.type) and (pc.max(pc.abs(numbers)).as_py() or 0) >= 2**53


def _type_by_type(values: list[Any], in_list: bool) -> Any:
    groups: dict[Any, tuple[list[int], list[Any]]] = {}
    for row, given in enumerate(values):
        value = _plain_value(given, row)
        if (is_list := isinstance(value, _LISTS)) and in_list:
            raise CellError(row, "lists of lists cannot be read", of_type=True)
        rows, alike = groups.setdefault(list if is_list else type(value), ([], []))
        rows.append(row)
        alike.append(value)
    parts = []
    for kind, (rows, alike) in groups.items():
        try:
            parts.append(_from_lists(alike) if kind is list else _from_alike(alike))
        except CellError as error:
            raise error.among(rows) from None
    return parts[0] if len(parts) == 1 else mix(parts, [rows for rows, _ in groups.values()])


def _plain_value(value: Any, row: int) -> Any:
    if isinstance(value, Tensor):
        value = _to_numpy(value)
    if isinstance(value, np.ma.MaskedArray):
        value = value.tolist()
    if isinstance(value, np.ndarray) and not value.ndim:
        value = value[()]
    if isinstance(value, float | np.floating) and value != value:
        return None
    if isinstance(value, int) and not -(2**63) <= value < 2**63:
        # The id rule reads a uint64 from its text, and hashes a larger number as a file's cell.
        try:
            return str(value)
        except ValueError:
            raise CellError(row, "the integer has too many digits") from None
    return value


def _from_alike(values: list[Any]) -> Any:
    """Values of one type, or the error of the first that Arrow cannot hold."""
    try:
        return pa.array(values, from_pandas=True)
    except _ARROW_REFUSALS as error:
        if len(values) == 1:
            reason = f"this {type(values[0]).__name__} cannot be read: {error}"
            raise CellError(0, reason, of_type=not isinstance(error, UnicodeError)) from None
    middle = len(values) // 2
    halves, parts = (range(middle), range(middle, len(values))), []
    for rows in halves:
        try:
            parts.append(_from_alike(values[rows.start : rows.stop]))
        except CellError as error:
            raise error.among(rows) from None
    return mix(parts, halves)


def _from_lists(bags: Sequence[Any]) -> Any:
    null = np.array([bag is None for bag in bags])
    offsets = offsets_of(np.array([0 if bag is None else len(bag) for bag in bags]))
    with blaming_rows(offsets):
        given = (bag for bag in bags if bag is not None)
        entries = _from_values(list(chain.from_iterable(given)), in_list=True)
    if isinstance(entries, pa.ChunkedArray):  # more text than one array holds
        return pa.array(bags, from_pandas=True)
    return pa.ListArray.from_arrays(offsets, entries, mask=pa.array(null))
