"""CSV and its relatives."""

import codecs
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from keyrow.data.files.base import MAX_CELL_BYTES, MAX_LINE_BYTES, Chunk, DataFile
from keyrow.data.files.dialect import Csv, Records, detect
from keyrow.data.files.lines import LineSource
from keyrow.data.files.location import Location
from keyrow.data.numbers import CellError, Notation, evident_decimal
from keyrow.errors import FormatError, InvalidValueError

BLOCK_BYTES = 1 << 20
_SAMPLE_BYTES = 1 << 16
_TOTAL = re.compile(rb"((grand |sub)?totals?|sum(me)?|gesamt):?", re.IGNORECASE)


@dataclass(frozen=True)
class Mark:
    """A place between two rows: a byte, and the number of lines and of rows above it."""

    offset: int
    lines: int
    rows: int


class BlockFile(DataFile):
    """A text file. A piece is a block of lines or, if the file cannot seek, all of it."""

    is_text = True
    _source: LineSource
    _start: Mark

    def _blocks(self, start: Mark, stop: int | None, parse: bool) -> Iterator[tuple[Chunk, Mark]]:
        """Each block and the place after it. Without `parse` the chunks have no columns."""
        raise NotImplementedError

    def _count_pieces(self) -> list[int]:
        marks = [self._start, *(end for _, end in self._blocks(self._start, None, parse=False))]
        self._marks = marks if self._source.seekable else [marks[0], marks[-1]]
        return np.diff([mark.rows for mark in self._marks]).tolist()

    def read(self, piece: int) -> Iterator[Chunk]:
        blocks = self._blocks(self._marks[piece], self._marks[piece + 1].offset, parse=True)
        return (chunk for chunk, _ in blocks if chunk.size)

    def stream(self) -> Iterator[Chunk]:
        return (chunk for chunk, _ in self._blocks(self._start, None, parse=True) if chunk.size)


class DelimitedFile(BlockFile):
    def __init__(self, location: Location, wanted: Sequence[str], options: Csv) -> None:
        super().__init__(location)
        self._options, self._source = options, LineSource(location, options.encoding)
        with self._source.open() as reader:
            # The second read is for a header that is too long to end in the first.
            sample = reader.read(_SAMPLE_BYTES, 1)
            sample += reader.read(_SAMPLE_BYTES, len(sample.splitlines()) + 1)
        dialect = detect(sample, wanted, options, self._source.encoding, self.label)
        if not dialect.names:
            if sample.removeprefix(codecs.BOM_UTF8).strip():
                raise FormatError(f"{self.label} has no header, or a quote in it is never closed")
            raise FormatError(f"{self.label} is empty: it has not even a header")
        self.names, self._delimiter = dialect.names, dialect.delimiter
        offset = min(dialect.offset, location.size) if self._source.seekable else dialect.offset
        self._start = Mark(offset, dialect.lines_above, 0)
        # A delimiter at the end of each line adds a column without a name, which rows may lack.
        self._width = max((n + 1 for n, name in enumerate(self.names) if name), default=1)
        details = [f"delimiter {self._delimiter!r}", self._source.encoding, self._source.codec]
        self.format = f"text ({', '.join(filter(None, details))})"
        self._notations: dict[str, Notation] = {}

    def select(self, wanted: Sequence[str] | None) -> None:
        if wanted is None:
            wanted = [
                name for name in self.names[: self._width] if name or "" not in self.names[1:]
            ]
        super().select(wanted)
        self._width = max(self._width, max(self.positions.values(), default=0) + 1)

    def header_advice(self) -> str:
        if self._options.names:
            return " These are the names that Csv(names=...) gave."
        return (
            " If the file has no header, pass Csv(names=[...]). If it was misread, pass "
            "Csv(delimiter=...), Csv(encoding=...) or Csv(skip_rows=...)."
        )

    def _blocks(self, start: Mark, stop: int | None, parse: bool) -> Iterator[tuple[Chunk, Mark]]:
        from keyrow.kernels.cpu.delimited import STRAY_QUOTE

        # Each column of a block costs a few calls, so wide files take larger blocks.
        size = min(max(BLOCK_BYTES, len(self.names) << 13), 32 << 20)
        unfinished = b""
        with self._source.open(start.offset, stop) as reader:
            while text := reader.read(max(size, len(unfinished)), start.lines + 1):
                text = unfinished + text
                records = Records(text, self._delimiter, self._options.quote)
                unfinished = text[records.bytes_done :]
                chunk = self._chunk(records, start, parse)
                lines = start.lines + records.lines_done
                start = Mark(reader.offset - len(unfinished), lines, start.rows + chunk.size)
                if records.outcome == STRAY_QUOTE or len(unfinished) > MAX_LINE_BYTES:
                    break
                yield chunk, start
        if unfinished:
            raise FormatError(
                f"{self.label}, row {start.rows + 1} (line {start.lines + 1}), opens a quote that "
                "is not closed at the end of a cell. The file may be truncated. If its quotes are "
                "ordinary characters, pass Csv(quote='')."
            )

    def _chunk(self, records: Records, start: Mark, parse: bool) -> Chunk:
        kept = self._data_records(records)
        starts = records.starts[kept]
        lines = records.lines[kept].astype(np.int64) + start.lines + 1
        chunk = self.chunk({}, len(kept), start.rows, lines)
        self._check_shape(records, kept, chunk)
        for name, position in self.positions.items() if parse else ():
            try:
                chunk.arrays[name] = self._source.decode(records.column(starts, position))
            except CellError as error:
                raise error.at(chunk.where(error.position), name) from None
        return chunk

    def _data_records(self, records: Records) -> np.ndarray:
        """All but the copies of the header that joining files leaves behind."""
        kept, last = np.arange(len(records)), self._width - 1
        if not last and self._options.names is None:
            return kept
        suspects = kept[records.widths > last]
        name = self.names[last].encode()
        suspects = suspects[records.cell_sizes[records.starts[suspects] + last] == len(name)]
        cells = records.cells.take(records.starts[suspects] + last)
        suspects = suspects[pc.equal(cells, name).to_numpy(zero_copy_only=False)]
        header = [name.encode() for name in self.names[: self._width]]
        copies = [
            record
            for record in suspects
            if [c.removeprefix(codecs.BOM_UTF8) for c in records.row(record)[: last + 1]] == header
        ]
        return np.delete(kept, copies) if copies else kept

    def _check_shape(self, records: Records, kept: np.ndarray, chunk: Chunk) -> None:
        starts, widths = records.starts[kept], records.widths[kept]
        if records.cell_sizes.max(initial=0) > MAX_CELL_BYTES:
            cell = int(records.cell_sizes.argmax())
            row = int(np.searchsorted(starts, cell, "right")) - 1
            name = self.names[min(cell - starts[row], len(self.names) - 1)]
            raise InvalidValueError(
                f"{chunk.where(row)}, column {name!r}: the cell is larger than the limit of "
                f"{MAX_CELL_BYTES >> 20} MiB"
            )
        uneven = widths < self._width
        if (longer := widths > len(self.names)).any():
            filled = np.concatenate([[0], np.cumsum(records.cell_sizes)])
            first_extra = starts + np.minimum(widths, len(self.names))
            uneven |= longer & (filled[starts + widths] > filled[first_extra])
        if uneven.any():
            row = int(uneven.argmax())
            cause = (
                "The file may be truncated, or the line may be a note"
                if widths[row] < self._width
                else f"A cell that holds {self._delimiter!r} must be in quotes"
            )
            raise FormatError(
                f"{chunk.where(row)}, has {widths[row]} cells, but there are {self._width} "
                f"columns. {cause}. If the delimiter is not {self._delimiter!r}, pass "
                "Csv(delimiter=...)."
            )
        if len(kept) > 1 and _is_total(records.row(kept[-1]), records.row(kept[-2])):
            raise InvalidValueError(
                f"{chunk.where(len(kept) - 1)}, is a row of totals and not of data. Delete it."
            )

    @cached_property
    def _evident_decimals(self) -> dict[str, str | None]:
        with self._source.open(self._start.offset) as reader:
            text = reader.read(_SAMPLE_BYTES, self._start.lines + 1)
        records = Records(text, self._delimiter, self._options.quote)
        starts = records.starts[records.widths >= self._width]
        return {
            name: evident_decimal(records.column(starts, position).cast(pa.binary()))
            for name, position in self.positions.items()
        }

    def notation(self, name: str) -> Notation:
        if name not in self._notations:
            notation = Notation(self._options.decimal, stated=True)
            if not notation.decimal:
                marks = set(self._evident_decimals.values())
                continental = "," in marks or (self._delimiter == ";" and "." not in marks)
                notation = Notation(self._evident_decimals.get(name), continental)
                if not notation.decimal and not continental and "." in marks:
                    notation = replace(notation, decimal=".")
            self._notations[name] = notation
        return self._notations[name]


def _is_total(row: list[bytes], previous: list[bytes]) -> bool:
    """Whether a word like "Total" opens the row, below a number or beside new blanks."""
    first = next((n for n, cell in enumerate(row) if cell), 0)
    if not _TOTAL.fullmatch(row[first]) or len(previous) <= first:
        return False
    return previous[first][:1].isdigit() or row.count(b"") > previous.count(b"")
