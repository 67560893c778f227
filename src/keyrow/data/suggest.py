"""Guess a column's type from its first rows. Only advice: the loader itself never guesses."""

import re
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from keyrow.data import lists, nested
from keyrow.data.columns import ColumnType, Float, FloatList, Id, IdList, Int
from keyrow.data.files import Csv, open_file
from keyrow.data.files.base import MAX_COLUMNS, Chunk
from keyrow.data.numbers import CellError, holds, mask_of, plain
from keyrow.data.schema import Schema
from keyrow.errors import InvalidTypeError, InvalidValueError, KeyrowError, MissingKeyError

_SAMPLE_ROWS = 4096
_NAMED_LIKE_AN_ID = re.compile(
    r"(?i:(^|[^a-z])(ids?|keys?)$)|[a-z]I[Dd]s?$|(?i:^(user|item|movie)id$)"
)


def looks_like_an_id(name: str) -> bool:
    return bool(_NAMED_LIKE_AN_ID.search(name.strip()))


def vector_width(array: Any) -> int | None:
    """The length of the first list in a column, if its cells are lists."""
    array = plain(array).drop_null()[:1]
    try:
        if nested.is_spark_vector(array.type):
            return int(nested.SparkVectors(array).sizes.max(initial=0))
        return int(lists.split_vectors(array, False)[1][-1]) if len(array) else None
    except CellError:
        return None


def suggest_columns(place: Any, csv: Csv | None, names: list[str]) -> dict[str, ColumnType | None]:
    """A type for each of these columns of one file. A column that spoils a reading gets None."""
    file = open_file(place, (), csv)
    try:
        file.select(names)
        sample = next(file.stream()).slice(0, _SAMPLE_ROWS)
    except (InvalidTypeError, InvalidValueError, MissingKeyError):
        if len(names) == 1:
            return {names[0]: None}
        first, second = names[: len(names) // 2], names[len(names) // 2 :]
        return suggest_columns(place, csv, first) | suggest_columns(place, csv, second)
    return {name: suggest(name, sample) for name in names}


def suggest(name: str, chunk: Chunk) -> ColumnType | None:
    """The first type that reads all of the chunk's column; None if none does."""
    for kind in _candidates(name, plain(chunk.arrays[name])):
        if (values := _decoded(name, kind, chunk)) is None:
            continue
        # Zeros and ones are labels or flags, which a loss and a layer take as floats. Zeros alone
        # may be the start of a sparse column of large numbers, whose digits a float would lose.
        if not isinstance(kind, Int) or np.unique(np.asarray(values)).tolist() != [0, 1]:
            return kind
        return kind if _decoded(name, Float(kind.fill), chunk) is None else Float(kind.fill)
    return None


def _decoded(name: str, kind: ColumnType, chunk: Chunk) -> Any:
    try:
        return Schema({name: kind}).decode(chunk)[name]
    except KeyrowError:
        return None


def _candidates(name: str, array: Any) -> list[ColumnType]:
    fill = 0 if np.any(mask_of(array.is_null(nan_is_null=True))) else None
    if nested.is_map(array.type):
        return [IdList(weights=name), IdList()]
    if nested.is_spark_vector(array.type):
        width = vector_width(array)
        return [FloatList(min(width, MAX_COLUMNS), fill=fill)] if width else []
    is_text, width = pa.types.is_string(array.type), vector_width(array)
    if lists.is_list(array):
        floats = width and pa.types.is_floating(array.type.value_type)
        return [*([FloatList(width, fill=fill)] if width and floats else []), IdList()]
    fractional = pa.types.is_floating(array.type) or (is_text and holds(array, ".,"))
    numbers = [Float(fill), Int(fill)] if fractional else [Int(fill), Float(fill)]
    kinds: list[ColumnType] = [] if looks_like_an_id(name) else [*numbers]
    if is_text and width and width > 1 and holds(array, "."):
        kinds.append(FloatList(width, fill=fill))
    if is_text and holds(array[:1], "["):
        kinds.append(IdList())
    if is_text and mask_of(pc.match_substring(array, "|")).mean() > 0.1:
        kinds.append(IdList(sep="|"))
    return [*kinds, Id()]
