"""Take the wanted fields out of a request, whichever form it came in."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from operator import itemgetter
from typing import Any

import pyarrow as pa

from keyrow.data.files.base import Chunk, Header, Origin
from keyrow.data.files.memory import is_column, is_table, named_columns, to_arrow
from keyrow.data.numbers import CellError
from keyrow.errors import InvalidTypeError, InvalidValueError, KeyrowError

Cells = Sequence[Any]

# Up to here, an array is read sooner as Python values than by Arrow's calls.
_MOST_ROWS_UNPACKED = 256


@dataclass
class Request:
    """Each field is in `cells` as Python values, in `arrays` as Arrow's, or in both."""

    size: int
    cells: dict[str, Cells]
    arrays: dict[str, Any]

    def array(self, field: str) -> Any:
        if field not in self.arrays:
            self.arrays[field] = _array(self.cells[field], field)
        return self.arrays[field]


class RequestChunk(Chunk):
    """Consecutive records. The index in an error is that of the request."""

    def blame(self, error: CellError, name: str) -> KeyrowError:
        return _blame(error, name, self.first_row)


class Fields:
    """The names to take from each request. They are matched as a file's column names are."""

    def __init__(self, names: Sequence[str]) -> None:
        self._names = tuple(names)
        self._get = getter_of(names)

    def of(self, records: Any) -> Request:
        if type(records) is not list:
            if is_table(records):
                return self._of_table(records)
            if not is_column(records) or hasattr(records, "read"):
                advice = " Call collect() on it." if hasattr(records, "collect") else ""
                raise InvalidTypeError(
                    "records must be a list of dicts, a dict of columns, or an Arrow, pandas or "
                    f"Polars table, not {type(records).__name__}.{advice}"
                )
            records = list(records)
        columns = zip(*self._values(records), strict=True)
        return Request(len(records), dict(zip(self._names, columns, strict=False)), {})

    def _values(self, records: list[Any]) -> list[Cells]:
        # A defaultdict would make up the field that it lacks.
        if set(map(type, records)) == {dict}:
            try:
                return list(map(self._get, records))
            except KeyError:
                pass
        return [self._values_by_header(record, index) for index, record in enumerate(records)]

    def _values_by_header(self, record: Any, index: int) -> Cells:
        if not isinstance(record, Mapping):
            raise InvalidTypeError(
                f"records[{index}] must be a dict of fields, not {type(record).__name__}"
            )
        try:
            positions = _positions(tuple(map(str, record)), self._names)
        except KeyrowError as error:
            raise type(error)(f"records[{index}]{error}") from None
        values = list(record.values())
        return [values[position] for position in positions]

    def _of_table(self, table: Any) -> Request:
        names, columns = named_columns(table)
        if not names and not isinstance(table, Mapping) and not len(table):
            return Request(0, {}, {})  # made from no records, it could not learn their fields
        try:
            positions = _positions(tuple(names), self._names)
        except KeyrowError as error:
            raise type(error)(f"the request{error}") from None
        request, lengths = Request(0, {}, {}), {}
        for name, position in zip(self._names, positions, strict=True):
            column = columns[position]
            if type(column) in (list, tuple):
                request.cells[name] = column
            else:
                column = request.arrays[name] = _array(column, name)
                if len(column) <= _MOST_ROWS_UNPACKED and _unpacks_exactly(column.type):
                    request.cells[name] = column.to_pylist()
            request.size = lengths[name] = len(column)
        if len(set(lengths.values())) > 1:
            raise InvalidValueError(f"the columns of the request differ in length: {lengths}")
        return request


def getter_of(names: Sequence[str]) -> Callable[[Any], Cells]:
    """Gives a mapping's values under these names. Unlike `itemgetter`, also one in a tuple."""
    return itemgetter(*names) if len(names) > 1 else _OneName(*names)


@dataclass(frozen=True)
class _OneName:
    name: str

    def __call__(self, mapping: Mapping[str, Any]) -> Cells:
        return (mapping[self.name],)


class _Unnamed(Origin):
    """Its errors are to be put after the name of a record or of a request."""

    label, noun = "", "field"

    def header_advice(self) -> str:
        return " Send None for a null. If requests never have it, leave it out of the encoder."


@lru_cache(maxsize=64)
def _positions(given: tuple[str, ...], wanted: Iterable[str]) -> list[int]:
    header = Header(given)
    return [header.position(name, _Unnamed()) for name in wanted]


def _array(column: Any, field: str) -> Any:
    if not is_column(column):
        raise InvalidTypeError(
            f"records is a dict, so each value must be a column, but {field!r} is a single "
            f"{type(column).__name__}. Put one record in a list, as in encode([record])."
        )
    try:
        array = to_arrow(column)
    except CellError as error:
        raise _blame(error, field) from None
    return array.combine_chunks() if isinstance(array, pa.ChunkedArray) else array


def _unpacks_exactly(kind: Any) -> bool:
    types = pa.types
    if types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind):
        kind = kind.value_type
    is_text = types.is_string(kind) or types.is_large_string(kind)
    return bool(is_text or types.is_integer(kind) or types.is_floating(kind))


def _blame(error: CellError, field: str, first_index: int = 0) -> KeyrowError:
    return error.at(f"records[{first_index + error.position}]", field, "field")
