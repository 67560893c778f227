"""Batches from requests, by the same rules as batches from files."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict
from functools import cache
from typing import Any

import pyarrow as pa
import torch

from keyrow.data import lists, nested
from keyrow.data.columns import ColumnType, Id, IdList, source_of
from keyrow.data.delivery import Batch, delivery_to
from keyrow.data.files import Csv, check_csv
from keyrow.data.files.base import Chunk
from keyrow.data.join_base import UnmatchedError
from keyrow.data.joins import (
    Join,
    JoinFile,
    checked_joins,
    key_of,
    missing_of,
    steps_of,
)
from keyrow.data.mixed import is_mixed, parts_of
from keyrow.data.numbers import holds, plain
from keyrow.data.request import Fields, Request, RequestChunk
from keyrow.data.rows import Lists, RowError, Rows, concatenate, take_rows
from keyrow.data.schema import Schema
from keyrow.data.shortcuts import shortcuts_for
from keyrow.data.spelling import Spelling
from keyrow.data.workspace import Workspace
from keyrow.devices import device_named
from keyrow.errors import FormatError, InvalidValueError, KeyrowError, MissingKeyError

_PICKLE_VERSION = 1
_DERIVED = "_schema", "_fields", "_shortcuts", "_columns", "_steps", "_in_order"


class Encoder:
    """Turns a request into the batch that a `Loader` gives for the same values.

    Use it to serve a model the features that it was trained on. A record's row never depends on the
    other records, and a batch shares no memory with its request. Any thread may call an encoder,
    also in a forked process. It can be pickled if the sources of its joins can.

    Args:
        columns: The fields to read, as for a `Loader`. Other fields are ignored.
        joins: Any `Join` and `JoinFile`, which run in this order. None of them may drop rows.
        csv: With a `Csv`, strings are read as the cells of a text file that was saved so: trimmed,
            null if blank, and with its decimal mark. `Loader.encoder` sets this for you.
        device: Where the batches go. By default they stay on the host.

    Example:
        >>> import keyrow as kr
        >>> encode = kr.Encoder({"user": kr.Id(), "seen": kr.IdList(max_length=2)})
        >>> batch = encode([{"user": 7, "seen": [1, 2, 3]}, {"user": "8", "seen": None}])
        >>> batch["user"].tolist(), batch["seen"].tolist()
        ([7, 8], [[2, 3], []])
    """

    def __init__(
        self,
        columns: Mapping[str, ColumnType],
        *,
        joins: Sequence[Join | JoinFile] = (),
        csv: Csv | Spelling | None = None,
        device: torch.device | str | int | None = None,
    ) -> None:
        self._schema, self._joins = Schema(columns), checked_joins(joins)
        self._device = device_named("cpu" if device is None else device)
        self._spelling = csv if isinstance(csv, Spelling) else _spelling_of(csv)
        self._derive()
        self._check_joins()

    def __call__(self, records: Any) -> Batch:
        """Encode one request.

        Args:
            records: B records, as a list of dicts, a dict of columns, or an Arrow, pandas or Polars
                table. A null is None or NaN. A missing field is an error, unless it is `optional`.

        Returns:
            A dict of `(B, ...)` tensors and of `Ragged` with B bags.
        """
        request = self._fields.of(records)
        rows = self._decode(request) if request.size else self._schema.empty()
        delivery = delivery_to(self._device)
        return delivery.hand_over(delivery.prepare(self._join(rows)))

    def __getstate__(self) -> dict[str, Any]:
        """Only the arguments, so that a pickle does not depend on how this release uses them."""
        state = {name: value for name, value in vars(self).items() if name not in _DERIVED}
        state |= {"_spelling": asdict(self._spelling), "_pickle_format": _PICKLE_VERSION}
        return state | {"_columns": self._schema.columns}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if (version := vars(self).pop("_pickle_format")) > _PICKLE_VERSION:
            raise FormatError(
                f"this Encoder has format version {version}, and this keyrow reads up to "
                f"{_PICKLE_VERSION}; upgrade keyrow"
            )
        self._schema, self._spelling = Schema(state["_columns"]), Spelling.of(state["_spelling"])
        self._derive()

    def _derive(self) -> None:
        schema, spelling = self._schema, self._spelling
        self._fields = Fields(schema.sources, schema.required)
        self._shortcuts = shortcuts_for(schema.types, spelling)
        self._columns = {name: _Column(name, kind, spelling) for name, kind in schema.types.items()}
        self._steps = steps_of(schema, self._joins)
        self._in_order: Rows = dict.fromkeys(schema.empty())

    def _decode(self, request: Request) -> Rows:
        rows, done = self._in_order.copy(), 0
        for shortcut in self._shortcuts:
            if read := shortcut(request):
                rows |= read
                done += len(read)
        if done < len(rows):
            for name, column in self._columns.items():
                if rows[name] is None:
                    rows |= column.decode(request)
        return rows

    def _join(self, rows: Rows) -> Rows:
        for step in self._steps:
            try:
                rows = step(rows, _workspace(self._device))
            except UnmatchedError as error:
                raise MissingKeyError(
                    f"records[{error.row}]: {error.fact}. To allow that, pass missing='zeros'."
                ) from None
            except RowError as error:
                raise error.at(f"records[{error.row}]") from None
        return rows

    def _check_joins(self) -> None:
        """Joining no rows finds a wrong column name or type now."""
        rows = self._join(self._schema.empty())
        for join in self._joins:
            # With a list for its key, a join drops entries, and every row stays.
            if missing_of(join) == "drop" and not isinstance(rows[key_of(join)], Lists):
                raise InvalidValueError(
                    f"the join on {key_of(join)!r} has missing='drop', but an Encoder gives a row "
                    "for each record. Make a keyrow.Encoder whose join has missing='zeros', and "
                    "read its '.found' mask; or missing='error'."
                )


class _Column:
    """One column alone, for when the shortcut over all of its type has declined."""

    def __init__(self, name: str, kind: ColumnType, spelling: Spelling) -> None:
        self._schema, self._spelling = Schema({name: kind}), spelling
        self._shortcuts = shortcuts_for({name: kind}, spelling)
        # From these characters in any cell, a loader learns how all cells of a column spell their
        # numbers. Records must not learn from each other.
        self._telling_marks = {
            source: "[,;|." if spelling.notation(source).continental else "[,;|"
            for source in self._schema.sources
        }
        source = source_of(kind, name)
        if isinstance(kind, Id | IdList) and getattr(kind, "weights", None) != source:
            del self._telling_marks[source]

    def decode(self, request: Request) -> Rows:
        for shortcut in self._shortcuts:
            if rows := shortcut(request):
                return rows
        arrays = {
            name: self._spelling.as_cells(request.array(name)) for name in self._schema.sources
        }
        rows = self._decode_apart(RequestChunk(self._spelling, arrays, request.size, 0))
        # A copy, since Arrow may have passed the caller's own memory through.
        return take_rows(rows, slice(0, request.size))

    def _decode_apart(self, chunk: Chunk) -> Rows:
        """What the loader gives for each record alone. Halving also finds the first bad one."""
        if chunk.size == 1:
            return self._schema.decode(chunk)
        if not any(_holds(chunk.arrays[n], marks) for n, marks in self._telling_marks.items()):
            with suppress(KeyrowError):
                return self._schema.decode(chunk)
        middle = chunk.size // 2
        halves = chunk.slice(0, middle), chunk.slice(middle, chunk.size)
        return concatenate([self._decode_apart(half) for half in halves])


def _holds(array: Any, marks: str) -> bool:
    """Whether any text in the array, or in its lists, has one of the characters."""
    if is_mixed(array):
        return any(_holds(part, marks) for _, part in parts_of(array))
    if lists.is_list(array := nested.side_of(plain(array), 1)):
        return _holds(array.flatten(), marks)
    return pa.types.is_string(array.type) and holds(array, marks)


def _spelling_of(csv: Csv | None) -> Spelling:
    check_csv(csv)
    return Spelling() if csv is None else Spelling.of_csv(csv)


@cache
def _workspace(device: torch.device) -> Workspace:
    """It keeps no buffers and starts no threads, so all calls can share it."""
    return Workspace(distinct=device.type != "cpu")
