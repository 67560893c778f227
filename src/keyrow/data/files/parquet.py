"""Parquet files."""

from collections.abc import Iterator, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from keyrow.data.files.base import Chunk, rows_per_chunk
from keyrow.data.files.columnar import ColumnarFile
from keyrow.data.files.header import fold
from keyrow.data.files.location import Location
from keyrow.data.files.remote import Coalesced, Span, merged

_LOCAL_BUFFER_BYTES = 1 << 18
_REMOTE_BUFFER_BYTES = 64 << 20
_LARGEST_DICTIONARY_BYTES = 1 << 19
# These releases fail or crash on valid files if they read through a buffer (Arrow's GH-43949).
_IS_BUFFERING_BROKEN = pa.__version__.partition(".")[0] in ("17", "18")


class ParquetFile(ColumnarFile):
    """A piece is a row group, which is streamed page by page however large it is."""

    format = "Parquet"

    def __init__(
        self, location: Location, wanted: Sequence[str] = (), metadata: Any = None
    ) -> None:
        """`metadata` is the file's footer, if that has been read already."""
        super().__init__(location)
        with location.open() as file:
            reader = pq.ParquetFile(file, metadata=metadata)
            self._metadata = reader.metadata
            self._take_names(reader.schema_arrow, wanted)

    def _count_pieces(self) -> list[int]:
        groups = range(self._metadata.num_row_groups)
        return [self._metadata.row_group(group).num_rows for group in groups]

    def read(self, piece: int) -> Iterator[Chunk]:
        names = self._wanted_leaves() if self.paths else self._stored_names()
        batches = self.batches(piece, names, keep_dictionaries=True)
        # Decoded, a batch is somewhat larger than planned, and each part would hash a dictionary.
        yield from self._chunks(batches, self.piece_starts[piece], slack=2)

    def first_chunk(self, piece: int) -> Chunk:
        """Dictionaries take less room than their values, which would move the chunk's end."""
        batches = self.batches(piece, self._stored_names())
        return self._first_of(self._chunks(batches, self.piece_starts[piece]))

    def _wanted_leaves(self) -> list[str]:
        """The whole columns that were chosen, and the leaves to which a chosen path may lead."""
        whole = {self.names[n] for name, n in self.positions.items() if name not in self.paths}
        paths = [f"{self.names[self.positions[name]]}.{path}" for name, path in self.paths.items()]
        leaves = (leaf.path for leaf in self._metadata.schema)
        reached = [leaf for leaf in leaves if any(_may_lead(path, leaf) for path in paths)]
        return [*whole.intersection(self._stored_names()), *reached]

    def batches(
        self, piece: int, names: Sequence[str], *, keep_dictionaries: bool = False
    ) -> Iterator[Any]:
        """The record batches of a row group, with these top-level columns or leaves."""
        group, wanted = self._metadata.row_group(piece), set(names)
        leaves = [
            leaf
            for leaf in map(group.column, range(group.num_columns))
            if leaf.path_in_schema in wanted or leaf.path_in_schema.partition(".")[0] in wanted
        ]
        size = sum(max(leaf.total_uncompressed_size, 4 * leaf.num_values) for leaf in leaves)
        coded = [leaf.path_in_schema for leaf in leaves if keep_dictionaries and _is_coded(leaf)]
        with self.location.open() as file:
            source, buffer_size = self._buffered(file, leaves)
            reader = pq.ParquetFile(
                source,
                metadata=self._metadata,
                read_dictionary=coded,
                buffer_size=buffer_size,
                pre_buffer=False,
                page_checksum_verification=True,
                # Nanoseconds end in the year 2262, and Arrow would wrap around in silence.
                coerce_int96_timestamp_unit="us",
            )
            # Arrow's threads would take cores from the training step.
            yield from reader.iter_batches(
                rows_per_chunk(group.num_rows, size), [piece], names, use_threads=False
            )

    def _buffered(self, file: Any, leaves: Sequence[Any]) -> tuple[Any, int]:
        """What to read a row group from, and the size of each leaf's buffer; 0 for none."""
        budget = _LOCAL_BUFFER_BYTES
        if not self.location.is_local:
            budget, spans = _REMOTE_BUFFER_BYTES, merged(map(_span, leaves))
            if sum(stop - start for start, stop in spans) <= budget:
                return Coalesced(file, spans), 0
        return file, 0 if _IS_BUFFERING_BROKEN else max(budget // max(len(leaves), 1), 1 << 14)


def _may_lead(path: str, leaf: str) -> bool:
    """Parquet's name for a leaf has more parts: those of its lists, and of any fields below."""
    parts = iter(fold(leaf).split("."))
    return all(part in parts for part in fold(path).split("."))


def _is_coded(leaf: Any) -> bool:
    """Whether a column of text has a small dictionary for all its rows, which is hashed instead.

    Where a dictionary overflowed, the rest is plain, and Arrow would be slow to build another.
    """
    return bool(
        leaf.physical_type == "BYTE_ARRAY"
        and "." not in leaf.path_in_schema
        and 0 < leaf.data_page_offset - _span(leaf)[0] < _LARGEST_DICTIONARY_BYTES
        # A plain value takes four bytes for its length alone.
        and leaf.total_uncompressed_size < 4 * leaf.num_values
    )


def _span(leaf: Any) -> Span:
    # Some writers give 0 as the place of a dictionary that is not there.
    start = min(leaf.dictionary_page_offset or leaf.data_page_offset, leaf.data_page_offset)
    return start, start + leaf.total_compressed_size
