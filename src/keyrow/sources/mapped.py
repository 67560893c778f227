"""Read-only rows in a memory-mapped folder."""

import mmap
import os
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from keyrow.buffers import Buffers, address_of, ask_for_huge_pages
from keyrow.disk.durable import local_path, storage_errors
from keyrow.disk.tensorfile import checksum_of
from keyrow.errors import InvalidTypeError, InvalidValueError
from keyrow.ids import id_tensor
from keyrow.kernels.cpu import index as index_kernels
from keyrow.kernels.cpu import mapped as kernels
from keyrow.kernels.cpu.records import AS_OUTPUT, FLOAT16, INT8
from keyrow.kernels.cpu.rows import grain_for
from keyrow.sources import mapped_format
from keyrow.sources.mapped_builder import MappedTableBuilder
from keyrow.storage.index import FIND_GRAIN

# A larger result would not stay in the cache, so it is written past it.
_STREAMED_BYTES = 4 << 20
# A huge page is read from the disk whole, which pays only if the file then stays in memory.
_MOST_BYTES_ON_HUGE_PAGES = 1 << 30
_GATHERS = {torch.float16: kernels.widen_float16_rows, torch.int8: kernels.widen_int8_rows}

_results = Buffers()


class MappedRows(NamedTuple):
    """A mapped table as others use it. `words` are its fields of a `records.POOLING`.

    `fingerprint` differs for other contents, since it covers a checksum of every tensor.
    """

    dim: int
    words: dict[str, int]
    fingerprint: str
    memory: object
    device: torch.device = torch.device("cpu")


rows_of = attrgetter("_rows")


class MappedTable:
    """Rows by id in a folder that may be larger than memory.

    The index is stored with the rows, so opening takes the same time at any size, and all
    processes share one copy in the page cache. Any thread may read. A table keeps its rows when
    the folder is replaced, until it is opened again; it is pickled as its path.

    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     table = MappedTable.create(folder, [30, 10], [[3.0, 3.5], [1.0, 1.5]])
    >>> rows, found = table.read([10, 99])
    >>> rows.tolist(), found.tolist()
    ([[1.0, 1.5], [0.0, 0.0]], [True, False])
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path = local_path(path)
        with mapped_format.open_file(self._path) as reader, storage_errors("map", reader.path):
            memory = mmap.mmap(reader.file.fileno(), reader.size, access=mmap.ACCESS_READ)
        if reader.size <= _MOST_BYTES_ON_HUGE_PAGES:
            ask_for_huge_pages(memory)
        self._bytes = np.frombuffer(memory, np.uint8)
        self._entries = reader.entries
        self._count, self._dim = reader.entries["rows"].shape
        self._addresses = {
            name: address_of(self._bytes) + entry.start for name, entry in reader.entries.items()
        }
        buckets = self._addresses["index"], reader.entries["index"].shape[0]
        self._directory = index_kernels.directory_of(*buckets)
        words = {
            "index": address_of(self._directory),
            "rows": self._addresses["rows"],
            "scales": self._addresses.get("scales", 0),
            "stored": {torch.float16: FLOAT16, torch.int8: INT8}.get(self.stored_dtype, AS_OUTPUT),
            "row_count": self._count,
        }
        fingerprint = checksum_of(repr(sorted(reader.metadata.items())).encode())
        self._rows = MappedRows(self._dim, words, fingerprint, (self._bytes, self._directory))

    @classmethod
    def create(
        cls, path: str | os.PathLike[str], ids: Any, rows: Any, *, dtype: Any = None
    ) -> Self:
        """Write a table in bounded memory, atomically replacing any at `path`, and open it.

        Args:
            ids: N distinct ids, in any form that `to_ids` takes.
            rows: An `(N, dim)` tensor, array or `np.memmap`. Or a source to read them from, so
                `MappedTable.create(path, table.ids(), table)` exports a trained table.
            dtype: How rows are stored: float32, float16, int8 (with one scale a row) or int64.
                By default integers as int64, float16 as it is, and the rest as float32.
        """
        with MappedTableBuilder(path, dtype=dtype) as builder:
            builder.append(ids, rows)
        return cls(path)

    @staticmethod
    def builder(path: str | os.PathLike[str], *, dtype: Any = None) -> MappedTableBuilder:
        """Like `create`, for rows that come in batches: `append(ids, rows)` inside a `with`."""
        return MappedTableBuilder(path, dtype=dtype)

    @property
    def path(self) -> Path:
        """The folder."""
        return self._path

    @property
    def dim(self) -> int:
        """The width of a row."""
        return self._dim

    @property
    def dtype(self) -> torch.dtype:
        """The dtype that `read` gives: int64 for int64 rows, and float32 for all others."""
        return torch.int64 if self.stored_dtype == torch.int64 else torch.float32

    @property
    def stored_dtype(self) -> torch.dtype:
        """The dtype of the rows in the file."""
        return self._entries["rows"].dtype

    def __len__(self) -> int:
        return self._count

    def ids(self) -> Tensor:
        """A copy of all ids, in the order in which they were written."""
        entry = self._entries["ids"]
        stored = self._bytes[entry.start : entry.start + entry.nbytes]
        return torch.from_numpy(stored.view(np.int64).copy())

    def read(self, ids: Any, *, out: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Rows `(N, dim)` on the CPU, zeros where an id is not found, and the mask of the found.

        Args:
            out: A contiguous CPU tensor of that shape and of `dtype`, to hold the rows.
        """
        ids = id_tensor(ids)
        count, stored, at = len(ids), self.stored_dtype, self._addresses
        if out is None:
            out = _results.tensor((count, self._dim), self.dtype)
        else:
            self._check_out(out, count)
        slots, found = np.empty(count, np.int32), np.empty(count, np.bool_)
        index_kernels.find(count, self._directory, ids, slots, grain=FIND_GRAIN)
        row_bytes = self._dim * out.element_size()
        _GATHERS.get(stored, kernels.copy_rows)(
            *(count, slots, at["rows"], at["scales"] if stored == torch.int8 else None),
            *(self._count, row_bytes // 4, out.data_ptr(), found),
            count * row_bytes >= _STREAMED_BYTES,
            grain=grain_for(row_bytes),
        )
        return out, torch.from_numpy(found)

    def _check_out(self, out: Tensor, count: int) -> None:
        if not isinstance(out, Tensor) or out.dtype != self.dtype:
            given = out.dtype if isinstance(out, Tensor) else type(out).__name__
            raise InvalidTypeError(f"out must be a tensor of {self.dtype}, not {given}")
        if out.layout != torch.strided or not out.is_cpu or not out.is_contiguous():
            raise InvalidValueError("out must be contiguous and on the CPU")
        if out.shape != (count, self._dim):
            raise InvalidValueError(
                f"out must have shape ({count}, {self._dim}), not {tuple(out.shape)}"
            )
        if out.requires_grad:
            raise InvalidValueError("out must not require a gradient")
        # So that autograd notices if it had saved the old contents.
        torch.autograd.graph.increment_version(out)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (str(self._path),)

    def __deepcopy__(self, _: object) -> Self:
        return self

    def __repr__(self) -> str:
        stored = str(self.stored_dtype).removeprefix("torch.")
        return f"MappedTable({str(self._path)!r}, {self._count:,} rows of {self._dim} {stored})"
