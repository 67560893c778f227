"""JSON Lines, and whole JSON documents of the size of a side table."""

import codecs
import json
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.json

from keyrow.data.files import delimited
from keyrow.data.files.base import MAX_CELL_BYTES, MAX_LINE_BYTES, Chunk, DataFile, Header
from keyrow.data.files.delimited import BlockFile, Mark
from keyrow.data.files.lines import LineSource
from keyrow.errors import FormatError, InvalidTypeError, InvalidValueError

MAX_DOCUMENT_BYTES = 256 << 20
_SAMPLE_LINES = 1000
# Numbers stay text until their column says what they are, so no id passes through a float.
_parse_as_text = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=str).decode
_TYPE_OF = {bool: pa.bool_(), int: pa.int64(), float: pa.float64(), str: pa.string()}


def open_json(source: LineSource, wanted: Sequence[str]) -> DataFile:
    """Tell by its content whether a `.json` file has a record on each line."""
    with source.open() as reader:
        head = reader.read(MAX_LINE_BYTES if source.location.size < MAX_LINE_BYTES else 1 << 20, 1)
    first, _, rest = head.removeprefix(codecs.BOM_UTF8).strip().partition(b"\n")
    if source.location.suffix in (".jsonl", ".ndjson"):
        return JsonLinesFile(source, wanted)
    if first.startswith(b"{") and first.rstrip().endswith(b"}"):
        record = _record(first, f"{source.location.label}, line 1,")
        if rest or (wanted and all(name in record for name in wanted)):
            return JsonLinesFile(source, wanted)
    return JsonDocument(source)


class JsonLinesFile(BlockFile):
    format = "JSON Lines"

    def __init__(self, source: LineSource, wanted: Sequence[str]) -> None:
        super().__init__(source.location)
        self._source, self._start = source, Mark(0, 0, 0)
        self._examples: dict[str, Any] = {}
        # A record may leave out its nulls, so read on until each wanted field has shown up.
        for lines, numbers, _ in self._lines(self._start, None):
            for count, (line, number) in enumerate(zip(lines, numbers, strict=True), 1):
                for name, value in _record(
                    line, f"{self.label}, line {number},", json.loads
                ).items():
                    if self._examples.get(name) in (None, []):
                        self._examples[name] = value
                if count == _SAMPLE_LINES and self._has_seen(wanted):
                    break
            if self._has_seen(wanted) or numbers[-1:].sum() > 100 * _SAMPLE_LINES:
                break
        if not self._examples:
            raise FormatError(f"{self.label} is empty: it has no record")
        self.names = list(self._examples)

    def _has_seen(self, wanted: Sequence[str]) -> bool:
        header = Header(list(self._examples))
        return all(name in header or name in self._partitions() for name in wanted)

    def _lines(
        self, start: Mark, stop: int | None
    ) -> Iterator[tuple[list[bytes], np.ndarray, Mark]]:
        with self._source.open(start.offset, stop) as reader:
            while text := reader.read(delimited.BLOCK_BYTES, start.lines + 1):
                lines = text.removeprefix(codecs.BOM_UTF8).splitlines()
                kept = [n for n, line in enumerate(lines) if line.strip()]
                numbers = np.array(kept, np.int64) + start.lines + 1
                start = Mark(reader.offset, start.lines + len(lines), start.rows + len(kept))
                yield [lines[n] for n in kept], numbers, start

    def _blocks(self, start: Mark, stop: int | None, parse: bool) -> Iterator[tuple[Chunk, Mark]]:
        for lines, numbers, end in self._lines(start, stop):
            chunk = self.chunk({}, len(lines), end.rows - len(lines), numbers)
            if parse and lines:
                fields = {name: self.names[n] for name, n in self.positions.items()}
                arrays = self._parse_typed(lines, fields)
                if arrays is None:
                    records = [_record(line, f"{chunk.where(n)},") for n, line in enumerate(lines)]
                    arrays = {name: _column(records, f, chunk) for name, f in fields.items()}
                chunk.arrays.update(arrays)
            yield chunk, end

    def _parse_typed(self, lines: list[bytes], fields: dict[str, str]) -> dict[str, Any] | None:
        """Arrow's fast reading, or None unless each field keeps the type that it first had."""
        types = {field: _arrow_type(self._examples[field]) for field in fields.values()}
        if None in types.values() or max(map(len, lines)) > MAX_CELL_BYTES:
            return None
        text = b"\n".join(lines)
        try:
            table = pyarrow.json.read_json(
                pa.BufferReader(text),
                pyarrow.json.ReadOptions(use_threads=False, block_size=len(text) + 1),
                pyarrow.json.ParseOptions(pa.schema(types), unexpected_field_behavior="ignore"),
            )
            table.validate(full=True)
        except pa.ArrowInvalid:
            return None
        if table.num_rows != len(lines):
            return None
        return {name: table[field].combine_chunks() for name, field in fields.items()}


class JsonDocument(DataFile):
    """An array of records, or an object, whose keys become the column "key".

    The object's values give the other columns if they are records, and else the column "value".
    """

    format = "JSON"
    is_text = True

    def __init__(self, source: LineSource) -> None:
        super().__init__(source.location)
        text = b""
        with source.open() as reader:
            while more := reader.read(MAX_LINE_BYTES // 2, 1):
                text += more
                if len(text) > MAX_DOCUMENT_BYTES:
                    raise InvalidValueError(
                        f"{self.label} is one JSON document above the limit of "
                        f"{MAX_DOCUMENT_BYTES >> 20} MiB. Save it as JSON Lines, which streams."
                    )
        try:
            # Pairs, since a dict would hide repeated keys.
            document = json.loads(
                text, parse_int=str, parse_float=str, parse_constant=str, object_pairs_hook=tuple
            )
        except (ValueError, RecursionError) as error:
            raise FormatError(f"{self.label} is truncated or is not JSON: {error}") from None
        self.keyed = isinstance(document, tuple)
        if self.keyed:
            self._records = [
                {"key": key, **(dict(value) if isinstance(value, tuple) else {"value": value})}
                for key, value in document
            ]
        elif isinstance(document, list) and all(isinstance(item, tuple) for item in document):
            self._records = [dict(item) for item in document]
        else:
            raise FormatError(f"{self.label} must hold an object, or an array of objects")
        self.names = list({name: None for record in self._records for name in record})

    def select(self, wanted: Sequence[str] | None) -> None:
        super().select(wanted)
        self._chunk = chunk = self.chunk({}, len(self._records), 0)
        for name, position in self.positions.items():
            chunk.arrays[name] = _column(self._records, self.names[position], chunk)
        del self._records

    def _count_pieces(self) -> list[int]:
        return [self._chunk.size]

    def read(self, piece: int) -> Iterator[Chunk]:
        yield self._chunk


def _record(line: bytes, where: str, parse: Any = _parse_as_text) -> dict[str, Any]:
    try:
        record = parse(line.decode())
    except (ValueError, RecursionError) as error:
        reason = getattr(error, "msg", error)
        raise FormatError(f"{where} is truncated or is not a line of JSON: {reason}") from None
    if not isinstance(record, dict):
        raise FormatError(f"{where} must be a JSON object")
    return record


def _arrow_type(example: Any) -> Any:
    if not isinstance(example, list):
        return _TYPE_OF.get(type(example))
    entry = _TYPE_OF.get(type(example[0])) if example else None
    return None if entry is None else pa.list_(entry)


def _column(records: list[dict[str, Any]], field: str, chunk: Chunk) -> Any:
    """A field as strings or, if any record has a list there, as lists of strings."""

    def spell(value: Any, row: int) -> str | None:
        if isinstance(value, bool):
            return "true" if value else "false"
        if value is not None and not isinstance(value, str):
            raise InvalidTypeError(
                f"{chunk.where(row)}, column {field!r}: objects and lists of lists cannot be read"
            )
        if value and len(value) > MAX_CELL_BYTES:
            raise InvalidValueError(
                f"{chunk.where(row)}, column {field!r}: the cell is larger than the limit of "
                f"{MAX_CELL_BYTES >> 20} MiB"
            )
        return value and value.encode(errors="replace").decode()

    values = [record.get(field) for record in records]
    if not any(isinstance(value, list) for value in values):
        return pa.array([spell(value, row) for row, value in enumerate(values)], pa.string())
    lists = [value if isinstance(value, list | None) else [value] for value in values]
    spelled = [bag and [spell(entry, row) for entry in bag] for row, bag in enumerate(lists)]
    return pa.array(spelled, pa.list_(pa.string()))
