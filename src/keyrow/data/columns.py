"""Column types: what a column of a file becomes in a batch."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import singledispatch
from numbers import Real
from typing import Any

import numpy as np

from keyrow import arguments
from keyrow.data import lists
from keyrow.data.files.base import MAX_COLUMNS, Chunk
from keyrow.data.keys import ids_of, keys_of
from keyrow.data.numbers import (
    CellError,
    Notation,
    mask_of,
    nulls_of,
    plain,
    to_floats,
    to_integers,
)
from keyrow.data.rows import Lists, Rows, take_rows
from keyrow.errors import InvalidTypeError, InvalidValueError
from keyrow.ids import NULL_ID


@dataclass(frozen=True)
class ColumnType:
    """`column` is the file's name for the column, where that is not its name in the batch."""

    column: str | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        arguments.text(self.column, "column", optional=True)


@dataclass(frozen=True)
class Id(ColumnType):
    """One id in each row, by the rule of `to_ids`: an int64 tensor `(B,)`.

    `keep_keys` adds the original values, as a list, under the column's name plus ".keys".
    """

    keep_keys: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        arguments.flag(self.keep_keys, "keep_keys")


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


@dataclass(frozen=True)
class Float(ColumnType):
    """A float32 tensor `(B,)`. A null or NaN is an error unless `fill` takes its place."""

    fill: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_float_fill(self.fill)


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
        sources = [(source_of(k, name), getattr(k, "weights", None)) for name, k in columns.items()]
        self.sources = list(dict.fromkeys(s for pair in sources for s in pair if s is not None))
        if len(self.unmatched()) != sum(len(_unmatched(k, n)) for n, k in columns.items()):
            raise InvalidValueError("a name in columns is also that of another column's '.keys'")

    def decode(self, chunk: Chunk) -> Rows:
        rows: Rows = {}
        for name, kind in self.types.items():
            with _blaming(chunk, source_of(kind, name)):
                rows |= decode(kind, name, chunk)
        return rows

    def unmatched(self) -> Rows:
        return {k: v for n, kind in self.types.items() for k, v in _unmatched(kind, n).items()}

    def empty(self) -> Rows:
        return take_rows(self.unmatched(), slice(0, 0))


@singledispatch
def decode(kind: Any, name: str, chunk: Chunk) -> Rows:
    """The column and its companions: here a `Float` or an `Int`, and below the other types."""
    array, notation = chunk.arrays[source := source_of(kind, name)], chunk.file.notation(source)
    if isinstance(kind, Int):
        return {name: to_integers(array, notation, kind.fill)}
    return {name: to_floats(array, notation, kind.fill)}


@decode.register
def _decode_id(kind: Id, name: str, chunk: Chunk) -> Rows:
    array = chunk.arrays[source := source_of(kind, name)]
    if lists.holds_lists(array):
        raise CellError(0, "it holds lists. Use IdList.", of_type=True)
    ids = {name: ids_of(array, chunk.file, source)}
    return ids | {f"{name}.keys": keys_of(array, chunk.file, source)} if kind.keep_keys else ids


@decode.register
def _decode_id_list(kind: IdList, name: str, chunk: Chunk) -> Rows:
    entries, offsets = lists.split_bags(chunk.arrays[source := source_of(kind, name)], kind.sep)
    present = ~nulls_of(entries)
    with lists.blaming_rows(offsets):
        ids = ids_of(entries, chunk.file, source)
    weights = _weights(kind, name, chunk, offsets, present)
    columns = {name: Lists(ids, offsets, weights, name)}
    if kind.keep_keys:
        columns[f"{name}.keys"] = Lists(keys_of(entries, chunk.file, source), offsets, None, name)
    if not present.all():
        columns = {key: bags.keep_entries(present) for key, bags in columns.items()}
    if kind.max_length is not None and np.diff(offsets).max(initial=0) > kind.max_length:
        columns = {key: bags.keep_last(kind.max_length) for key, bags in columns.items()}
    return columns


def _weights(
    kind: IdList, name: str, chunk: Chunk, offsets: np.ndarray, present: np.ndarray
) -> Any:
    if (source := kind.weights) is None:
        return None
    with _blaming(chunk, source):
        entries, own_offsets = lists.split_bags(chunk.arrays[source], kind.sep)
        given, wanted = np.diff(own_offsets), np.diff(offsets)
        if (uneven := given != wanted).any():
            # A single id that is null takes its weight with it, as it does inside a list.
            spare = nulls_of(plain(chunk.arrays[source_of(kind, name)])) & (given == 1)
            if (uneven := uneven & ~spare).any():
                row = int(uneven.argmax())
                raise CellError(row, f"there are {given[row]} weights for {wanted[row]} ids")
            entries = entries.filter(np.repeat(~spare, given))
        with lists.blaming_rows(offsets):
            weights = to_floats(entries, _entry_notation(chunk, source), np.nan)
            if (null := np.isnan(weights) & present).any():
                raise CellError(int(null.argmax()), "a weight is blank, null or NaN")
    return weights


@decode.register
def _decode_float_list(kind: FloatList, name: str, chunk: Chunk) -> Rows:
    source = source_of(kind, name)
    array, notation = plain(chunk.arrays[source]), _entry_notation(chunk, source)
    entries, offsets = lists.split_vectors(array, notation.decimal == ",")
    null = mask_of(array.is_null())
    if kind.fill is None and null.any():
        raise CellError(int(null.argmax()), "the vector is null. Give the column a fill=.")
    if (uneven := (np.diff(offsets) != kind.dim) & ~null).any():
        row = int(uneven.argmax())
        raise CellError(row, f"the vector has {np.diff(offsets)[row]} numbers, not {kind.dim}")
    with lists.blaming_rows(offsets):
        vectors = to_floats(entries, notation, kind.fill).reshape(-1, kind.dim)
    if not null.any():
        return {name: vectors}
    filled = np.full((len(null), kind.dim), kind.fill, np.float32)
    filled[~null] = vectors
    return {name: filled}


def _unmatched(kind: ColumnType, name: str) -> Rows:
    """One row, for a key that a side table lacks."""
    if isinstance(kind, Id):
        keys = {f"{name}.keys": np.array([None])} if kind.keep_keys else {}
        return {name: np.array([NULL_ID]), **keys}
    if isinstance(kind, IdList):
        offsets = np.zeros(2, np.int64)
        weights = None if kind.weights is None else np.empty(0, np.float32)
        no_keys = Lists(np.empty(0, object), offsets, None, name)
        ids = Lists(np.empty(0, np.int64), offsets, weights, name)
        return {name: ids, f"{name}.keys": no_keys} if kind.keep_keys else {name: ids}
    shape = (1, kind.dim) if isinstance(kind, FloatList) else (1,)
    return {name: np.zeros(shape, np.int64 if isinstance(kind, Int) else np.float32)}


def source_of(kind: ColumnType, name: str) -> str:
    return name if kind.column is None else kind.column


@contextmanager
def _blaming(chunk: Chunk, source: str) -> Iterator[None]:
    try:
        yield
    except CellError as error:
        raise chunk.blame(error, source) from None


def _check_float_fill(fill: Any) -> None:
    if fill is not None and not isinstance(fill, Real):
        raise InvalidTypeError(f"fill must be a number, not {fill!r}")


def _entry_notation(chunk: Chunk, source: str) -> Notation:
    """A list such as `1,5` says nothing of the decimal mark, so only a stated one counts."""
    notation = chunk.file.notation(source)
    return notation if notation.stated else Notation()
