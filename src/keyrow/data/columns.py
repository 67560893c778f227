"""Column types: what a column of a file becomes in a batch."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from decimal import Decimal
from numbers import Real
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from keyrow import arguments
from keyrow.data import lists
from keyrow.data.files.base import MAX_COLUMNS, Chunk
from keyrow.data.numbers import (
    CellError,
    Notation,
    holds,
    mask_of,
    plain,
    shown,
    to_floats,
    to_integers,
)
from keyrow.data.rows import Bags, Rows, take_rows
from keyrow.errors import InvalidTypeError, InvalidValueError
from keyrow.ids import NULL_ID, BadIdError, to_ids


@dataclass(frozen=True)
class ColumnType(ABC):
    """`column` is the file's name for the column, where that is not its name in the batch."""

    column: str | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        arguments.text(self.column, "column", optional=True)

    def _source(self, name: str) -> str:
        return name if self.column is None else self.column

    def _sources(self, name: str) -> list[str]:
        return [self._source(name)]

    @abstractmethod
    def _decode(self, name: str, chunk: Chunk) -> Rows:
        """The column and its companions. A `CellError` is blamed on the column `_source`."""

    @abstractmethod
    def _unmatched(self, name: str) -> Rows:
        """One row, for a key that a side table lacks."""


@dataclass(frozen=True)
class Id(ColumnType):
    """One id in each row, by the rule of `to_ids`: an int64 tensor `(B,)`.

    `keep_keys` adds the original values, as a list, under the column's name plus ".keys".
    """

    keep_keys: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        arguments.flag(self.keep_keys, "keep_keys")

    def _decode(self, name: str, chunk: Chunk) -> Rows:
        array = chunk.arrays[self._source(name)]
        if lists.is_list(array):
            raise CellError(0, "it holds lists. Use IdList.", of_type=True)
        ids, array = _ids(array, chunk, self._source(name))
        return {name: ids, f"{name}.keys": _keys(array)} if self.keep_keys else {name: ids}

    def _unmatched(self, name: str) -> Rows:
        keys = {f"{name}.keys": np.array([None])} if self.keep_keys else {}
        return {name: np.array([NULL_ID]), **keys}


@dataclass(frozen=True)
class IdList(ColumnType):
    """A bag of ids in each row: a `Ragged`. A null list is empty, and null entries are dropped.

    Args:
        sep: What separates the entries of a text cell. `[1, 2]` needs none.
        weights: The name of a column with a list of as many numbers in each row.
        max_length: Keep only this many entries, the last ones.
        keep_keys: Add the original values, a list for each bag, under the name plus ".keys".
    """

    sep: str | None = None
    weights: str | None = None
    max_length: int | None = None
    keep_keys: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        arguments.text(self.sep, "sep", optional=True, empty=False)
        arguments.text(self.weights, "weights", optional=True)
        arguments.flag(self.keep_keys, "keep_keys")
        if self.max_length is not None:
            arguments.whole_number(self.max_length, "max_length", 1)

    def _sources(self, name: str) -> list[str]:
        return [self._source(name), *([] if self.weights is None else [self.weights])]

    def _decode(self, name: str, chunk: Chunk) -> Rows:
        entries, offsets = lists.split_bags(chunk.arrays[self._source(name)], self.sep)
        present = ~mask_of(entries.is_null(nan_is_null=True))
        with lists.blaming_rows(offsets):
            ids, entries = _ids(entries, chunk, self._source(name))
        weights = (
            None if self.weights is None else self._weights(self.weights, chunk, offsets, present)
        )
        columns = {name: Bags(ids, offsets, weights, name)}
        if self.keep_keys:
            columns[f"{name}.keys"] = Bags(_keys(entries), offsets, None, name)
        if not present.all():
            columns = {key: bags.keep_entries(present) for key, bags in columns.items()}
        if self.max_length is not None and np.diff(offsets).max(initial=0) > self.max_length:
            columns = {key: bags.keep_last(self.max_length) for key, bags in columns.items()}
        return columns

    def _weights(
        self, source: str, chunk: Chunk, offsets: np.ndarray, present: np.ndarray
    ) -> np.ndarray:
        with _blaming(chunk, source):
            entries, own_offsets = lists.split_bags(chunk.arrays[source], self.sep)
            if (uneven := np.diff(own_offsets) != np.diff(offsets)).any():
                row = int(uneven.argmax())
                given, wanted = np.diff(own_offsets)[row], np.diff(offsets)[row]
                raise CellError(row, f"there are {given} weights for {wanted} ids")
            with lists.blaming_rows(offsets):
                weights = to_floats(entries, _entry_notation(chunk, source), np.nan)
                if (null := np.isnan(weights) & present).any():
                    raise CellError(int(null.argmax()), "a weight is blank, null or NaN")
        return weights

    def _unmatched(self, name: str) -> Rows:
        offsets = np.zeros(2, np.int64)
        weights = None if self.weights is None else np.empty(0, np.float32)
        keys = Bags(np.empty(0, object), offsets, None, name)
        ids = Bags(np.empty(0, np.int64), offsets, weights, name)
        return {name: ids, f"{name}.keys": keys} if self.keep_keys else {name: ids}


@dataclass(frozen=True)
class Float(ColumnType):
    """A float32 tensor `(B,)`. A null or NaN is an error unless `fill` takes its place."""

    fill: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_float_fill(self.fill)

    def _decode(self, name: str, chunk: Chunk) -> Rows:
        source = self._source(name)
        return {name: to_floats(chunk.arrays[source], chunk.file.notation(source), self.fill)}

    def _unmatched(self, name: str) -> Rows:
        return {name: np.zeros(1, np.float32)}


@dataclass(frozen=True)
class Int(ColumnType):
    """An int64 tensor `(B,)`. A null is an error unless `fill` takes its place.

    Timestamps and dates give seconds since 1970, in UTC unless they name a zone.
    """

    fill: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.fill is not None:
            arguments.whole_number(self.fill, "fill", -(2**63), 2**63 - 1)

    def _decode(self, name: str, chunk: Chunk) -> Rows:
        source = self._source(name)
        return {name: to_integers(chunk.arrays[source], chunk.file.notation(source), self.fill)}

    def _unmatched(self, name: str) -> Rows:
        return {name: np.zeros(1, np.int64)}


@dataclass(frozen=True)
class FloatList(ColumnType):
    """A vector of `dim` numbers in each row: a float32 tensor `(B, dim)`.

    A null vector or entry is an error unless `fill` takes its place.
    """

    dim: int
    fill: float | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        arguments.whole_number(self.dim, "dim", 1, MAX_COLUMNS)
        _check_float_fill(self.fill)

    def _decode(self, name: str, chunk: Chunk) -> Rows:
        source = self._source(name)
        array, notation = plain(chunk.arrays[source]), _entry_notation(chunk, source)
        entries, offsets = lists.split_vectors(array, notation.decimal == ",")
        null = mask_of(array.is_null())
        if self.fill is None and null.any():
            raise CellError(int(null.argmax()), "the vector is null. Give the column a fill=.")
        if (uneven := (np.diff(offsets) != self.dim) & ~null).any():
            row = int(uneven.argmax())
            raise CellError(row, f"the vector has {np.diff(offsets)[row]} numbers, not {self.dim}")
        with lists.blaming_rows(offsets):
            vectors = to_floats(entries, notation, self.fill).reshape(-1, self.dim)
        if not null.any():
            return {name: vectors}
        filled = np.full((len(null), self.dim), self.fill, np.float32)
        filled[~null] = vectors
        return {name: filled}

    def _unmatched(self, name: str) -> Rows:
        return {name: np.zeros((1, self.dim), np.float32)}


class Schema:
    """The `columns=` of a loader or a side table."""

    def __init__(self, columns: Mapping[str, ColumnType]) -> None:
        if not isinstance(columns, Mapping):
            raise InvalidTypeError(
                f"columns must be a dict such as {{'user': kr.Id()}}, not {type(columns).__name__}"
            )
        if not columns:
            raise InvalidValueError("columns is empty. Name at least one, as in {'user': kr.Id()}.")
        for name, kind in columns.items():
            arguments.text(name, "each key of columns")
            if not isinstance(kind, ColumnType):
                raise InvalidTypeError(
                    f"columns[{name!r}] must be Id(), IdList(), Float(), FloatList(dim) or Int(), "
                    f"with the brackets, and not {kind!r}"
                )
        self.types = dict(columns)
        sources = (source for name, kind in columns.items() for source in kind._sources(name))
        self.sources = list(dict.fromkeys(sources))
        if len(self.unmatched()) != sum(len(k._unmatched(n)) for n, k in columns.items()):
            raise InvalidValueError("a name in columns is also that of another column's '.keys'")

    def decode(self, chunk: Chunk) -> Rows:
        rows: Rows = {}
        for name, kind in self.types.items():
            with _blaming(chunk, kind._source(name)):
                rows |= kind._decode(name, chunk)
        return rows

    def unmatched(self) -> Rows:
        return {k: v for name, kind in self.types.items() for k, v in kind._unmatched(name).items()}

    def empty(self) -> Rows:
        return take_rows(self.unmatched(), slice(0, 0))


@contextmanager
def _blaming(chunk: Chunk, source: str) -> Iterator[None]:
    try:
        yield
    except CellError as error:
        place = chunk.file.label if error.of_type else chunk.where(error.position)
        raise error.at(place, source) from None


def _check_float_fill(fill: Any) -> None:
    if fill is not None and not isinstance(fill, Real):
        raise InvalidTypeError(f"fill must be a number, not {fill!r}")


def _entry_notation(chunk: Chunk, source: str) -> Notation:
    """A list such as `1,5` says nothing of the decimal mark, so only a stated one counts."""
    notation = chunk.file.notation(source)
    return notation if notation.stated else Notation()


def _ids(array: Any, chunk: Chunk, source: str) -> tuple[np.ndarray, Any]:
    """The ids, and the keys that they were made from."""
    if pa.types.is_run_end_encoded(array.type):
        array = plain(array)
    if chunk.file.is_text and pa.types.is_string(array.type):
        _refuse_rounded(array)
        if holds(array, ",") and chunk.file.notation(source).decimal == ",":
            array = pc.replace_substring_regex(array, r"^(-?[0-9]+),0$", r"\1")
    if pa.types.is_boolean(array.type) or pa.types.is_date32(array.type):
        # As they would be spelled in a text file.
        array = array.cast(pa.string())
    try:
        return to_ids(array).numpy(), array
    except BadIdError as error:
        raise CellError(error.position, error.reason) from None
    except InvalidTypeError:
        raise CellError(0, f"its type, {array.type}, is not that of an id", of_type=True) from None


def _refuse_rounded(cells: Any) -> None:
    if holds(cells, "+"):
        rounded = mask_of(pc.match_substring_regex(cells, r"^-?[0-9]([.,][0-9]+)?[eE]\+[0-9]+$"))
        if rounded.any():
            row = int(rounded.argmax())
            raise CellError(
                row,
                f"the id {shown(cells, row)} was saved in exponent notation, as spreadsheets do, "
                "and its digits were lost. Export the file again with that column as text.",
            )


def _keys(array: Any) -> np.ndarray:
    """The values as int, str, bytes or None."""
    array = plain(array)
    values = array.to_pylist()
    if pa.types.is_floating(array.type) or pa.types.is_decimal(array.type):
        values = [int(v) if isinstance(v, float | Decimal) and v == v else None for v in values]
    return np.fromiter(values, object, len(values))
