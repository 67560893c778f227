"""Parquet, ORC and Arrow files, and tables in memory."""

import hashlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from keyrow.data.files.base import Chunk, DataFile, rows_per_chunk
from keyrow.data.files.location import Location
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
        if type(table).__module__.startswith("pandas"):
            if any(name is not None and name not in table.columns for name in table.index.names):
                table = table.reset_index()
            self._columns = [column for _, column in table.items()]
            names = table.columns
        elif isinstance(table, Mapping):
            names, self._columns = list(table), list(table.values())
        elif isinstance(table, pa.Table | pa.RecordBatch):
            names, self._columns = table.schema.names, table.columns
        else:
            names, self._columns = table.columns, table.get_columns()
        self.names = [str(name) for name in names]

    @staticmethod
    def takes(table: Any) -> bool:
        is_frame = any(base.__name__ == "DataFrame" for base in type(table).__mro__)
        library = type(table).__module__.partition(".")[0]
        return isinstance(table, Mapping | pa.Table | pa.RecordBatch) or (
            is_frame and library in ("pandas", "polars")
        )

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
        if isinstance(column, pa.Array | pa.ChunkedArray):
            return column
        if hasattr(column, "to_arrow"):
            return column.to_arrow()
        if getattr(column, "ndim", 1) == 2:
            matrix = np.asarray(column)
            return pa.FixedSizeListArray.from_arrays(matrix.reshape(-1), matrix.shape[1])
        try:
            return pa.array(
                column.numpy() if hasattr(column, "numpy") else column, from_pandas=True
            )
        except (pa.ArrowException, OverflowError, TypeError) as error:
            reason = str(error)
        if isinstance(column, Iterable):
            # Numbers among strings, or integers above int64: the id rule reads them as text.
            cells = [_spelled(cell) for cell in column]
            try:
                return pa.array(cells, from_pandas=True)
            except (pa.ArrowException, TypeError):
                pass
        raise InvalidTypeError(f"{self.label}, column {name!r}, has no single type: {reason}")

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
            digest.update(repr([column[row] for column in self._table.columns]).encode())
        return digest.digest()


def _spelled(cell: Any) -> Any:
    if isinstance(cell, list | tuple):
        return [_spelled(entry) for entry in cell]
    is_number = isinstance(cell, int | np.integer) or (isinstance(cell, float) and cell == cell)
    return str(cell) if is_number else cell
