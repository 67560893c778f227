"""Parquet, ORC and Arrow files, and tables in memory."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from keyrow.data.files.base import Chunk, DataFile, rows_per_chunk
from keyrow.data.files.location import Location
from keyrow.data.files.memory import is_column, named_columns, to_arrow
from keyrow.data.numbers import CellError
from keyrow.errors import InvalidTypeError, InvalidValueError

_READ_BUFFER_BYTES = 1 << 18


class _ColumnarFile(DataFile):
    def _stored_names(self) -> list[str]:
        """The columns to read: at least one, which carries the number of rows."""
        return [self.names[n] for n in sorted(set(self.positions.values())) or [0]]

    def _chunks(self, batches: Iterable[Any], first_row: int) -> Iterator[Chunk]:
        for batch in batches:
            arrays = {name: batch[self.names[n]] for name, n in self.positions.items()}
            whole = self.chunk(arrays, batch.num_rows, first_row)
            step = rows_per_chunk(whole.size, sum(array.nbytes for array in arrays.values()))
            for start in range(0, whole.size, step):
                yield whole.slice(start, start + step)
            first_row += whole.size


class ParquetFile(_ColumnarFile):
    """A piece is a row group, which is streamed page by page however large it is."""

    format = "Parquet"

    def __init__(self, location: Location) -> None:
        super().__init__(location)
        with location.open() as file:
            reader = pq.ParquetFile(file)
            self._metadata, self.names = reader.metadata, reader.schema_arrow.names

    def _count_pieces(self) -> list[int]:
        groups = range(self._metadata.num_row_groups)
        return [self._metadata.row_group(group).num_rows for group in groups]

    def read(self, piece: int) -> Iterator[Chunk]:
        group, names = self._metadata.row_group(piece), self._stored_names()
        wanted = set(names)
        leaves = [group.column(n) for n in range(group.num_columns)]
        size = sum(
            max(leaf.total_uncompressed_size, 4 * leaf.num_values)
            for leaf in leaves
            if leaf.path_in_schema in wanted or leaf.path_in_schema.partition(".")[0] in wanted
        )
        with self.location.open() as file:
            reader = pq.ParquetFile(
                file,
                metadata=self._metadata,
                buffer_size=max(_READ_BUFFER_BYTES // len(names), 1 << 14),
                pre_buffer=False,
                page_checksum_verification=True,
            )
            # Arrow's threads would take cores from the training step.
            batches = reader.iter_batches(
                rows_per_chunk(group.num_rows, size), [piece], names, use_threads=False
            )
            yield from self._chunks(batches, self.piece_starts[piece])


class OrcFile(_ColumnarFile):
    """A piece is a stripe."""

    format = "ORC"

    def __init__(self, location: Location) -> None:
        super().__init__(location)
        with location.open() as file:
            self.names = self._reader(file).schema.names

    @staticmethod
    def _reader(file: Any) -> Any:
        # Not every build of Arrow has it.
        from pyarrow import orc

        return orc.ORCFile(file)

    def _count_pieces(self) -> list[int]:
        with self.location.open() as file:
            reader, names = self._reader(file), self._stored_names()[:1]
            return [reader.read_stripe(n, names).num_rows for n in range(reader.nstripes)]

    def read(self, piece: int) -> Iterator[Chunk]:
        with self.location.open() as file:
            stripe = self._reader(file).read_stripe(piece, self._stored_names())
        yield from self._chunks([stripe], self.piece_starts[piece])


class ArrowFile(_ColumnarFile):
    """A piece is a record batch. The stream format has no index of them, so it is one piece."""

    format = "Arrow"

    def __init__(self, location: Location) -> None:
        super().__init__(location)
        with location.open() as file:
            self._indexed = file.read(6) == b"ARROW1"
            file.seek(0)
            self.names = self._reader(file).schema.names

    def _reader(self, file: Any, fields: Sequence[int] = ()) -> Any:
        options = pa.ipc.IpcReadOptions(use_threads=False, included_fields=list(fields))
        return (pa.ipc.open_file if self._indexed else pa.ipc.open_stream)(file, options=options)

    def _count_pieces(self) -> list[int]:
        with self.location.open(mapped=True) as file:
            reader = self._reader(file, [min(self.positions.values(), default=0)])
            if not self._indexed:
                return [sum(batch.num_rows for batch in reader)]
            return [reader.get_batch(n).num_rows for n in range(reader.num_record_batches)]

    def read(self, piece: int) -> Iterator[Chunk]:
        with self.location.open(mapped=True) as file:
            reader = self._reader(file, sorted(set(self.positions.values())) or [0])
            batches = [reader.get_batch(piece)] if self._indexed else reader
            yield from self._chunks(map(_validated, batches), self.piece_starts[piece])


def _validated(batch: Any) -> Any:
    """Arrow trusts the offsets in its own files, and would crash on damaged ones."""
    batch.validate(full=True)
    return batch


class MemoryTable(DataFile):
    """An Arrow, pandas or Polars table, or a dict of columns."""

    format = "table"

    def __init__(self, table: Any, label: str = "the table") -> None:
        self.label = label
        self.names, self._columns = named_columns(table)

    def _partitions(self) -> dict[str, str | None]:
        return {}

    def select(self, wanted: Sequence[str] | None) -> None:
        super().select(wanted)
        arrays = {
            name: self._to_arrow(name, self._columns[n]) for name, n in self.positions.items()
        }
        if len({len(array) for array in arrays.values()}) > 1:
            lengths = {name: len(array) for name, array in arrays.items()}
            raise InvalidValueError(f"the columns of {self.label} differ in length: {lengths}")
        self._table = pa.table(arrays)
        self._step = rows_per_chunk(self._table.num_rows, self._table.nbytes)
        del self._columns

    def _to_arrow(self, name: str, column: Any) -> Any:
        if not is_column(column):
            raise InvalidTypeError(
                f"{self.label}, column {name!r}, is a single {type(column).__name__}. "
                "Give a list or an array, with a value for each row."
            )
        try:
            return to_arrow(column)
        except CellError as error:
            raise error.at(f"{self.label}, row {error.position + 1}", name) from None

    def _count_pieces(self) -> list[int]:
        rows = self._table.num_rows
        return [min(self._step, rows - start) for start in range(0, rows, self._step)]

    def read(self, piece: int) -> Iterator[Chunk]:
        first_row = self.piece_starts[piece]
        part = self._table.slice(first_row, self._step)
        arrays = {
            name: column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
            for name, column in zip(part.column_names, part.columns, strict=True)
        }
        yield self.chunk(arrays, part.num_rows, first_row)

    def fingerprint(self) -> bytes:
        rows = self._table.num_rows
        digest = hashlib.sha256(b"%d" % rows)
        for row in np.linspace(0, rows - 1, min(rows, 128), dtype=np.int64).tolist():
            digest.update(repr([_sample(column[row]) for column in self._table.columns]).encode())
        return digest.digest()


def _sample(cell: Any) -> Any:
    """A mixed cell counts as its text, which is what the fingerprints in saved states cover."""
    is_list = pa.types.is_list(cell.type)
    if not pa.types.is_union(cell.type.value_type if is_list else cell.type):
        return cell
    value = cell.as_py()
    if is_list:
        return pa.scalar(value and [_spelled(entry) for entry in value], pa.list_(pa.string()))
    return pa.scalar(_spelled(value), pa.string())


def _spelled(value: Any) -> str | None:
    return None if value is None else str(value)
