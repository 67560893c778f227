"""Write rows with their ids and their index into a tensor file, in bounded memory."""

import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from typing import IO, Any

import numpy as np
import torch
from torch import Tensor

from keyrow.buffers import map_zeros
from keyrow.disk.tensorfile import TensorWriter, bytes_of
from keyrow.errors import InvalidValueError
from keyrow.kernels.cpu import deltas
from keyrow.kernels.cpu import index as index_kernels
from keyrow.kernels.cpu.pointers import CACHE_LINE
from keyrow.storage.index import buckets_for

# The number of dimensions of each tensor.
RANKS = {"rows": 2, "padding": 1, "index": 2, "ids": 1, "scales": 1}
DELTA_RANKS = RANKS | {"filter": 1, "start": 1}

_PIECE_BYTES = 2 << 20
_INDEX_LOAD = 0.5
_MOST_INDEX_BYTES_IN_MEMORY = 32 << 20


class DuplicateIdError(InvalidValueError):
    """Rows `first` and `second`, counted from 0, have the same `id`."""

    def __init__(self, id: int, first: int, second: int) -> None:
        super().__init__(id, first, second)
        self.id, self.first, self.second = id, first, second

    def __str__(self) -> str:
        return (
            f"ids has a duplicate: rows {self.first} and {self.second} both have the id {self.id}. "
            "Keep one row for each id."
        )


class RowsWriter:
    """Adds a mapped table's tensors to a file or, with `delta`, those of a delta under that prefix.

    Its temporary files last until `cleanup` closes.
    """

    def __init__(
        self,
        writer: TensorWriter,
        cleanup: ExitStack,
        dtype: torch.dtype,
        dim: int,
        delta: str | None = None,
    ) -> None:
        self._writer, self._prefix, self._dtype, self.count = writer, delta or "", dtype, 0
        # What follows the rows in the file waits on disk until their number is known.
        spool: Any = partial(tempfile.TemporaryFile, dir=writer.path.parent, buffering=0)
        self._ids, self._scales, self._index = (cleanup.enter_context(spool()) for _ in range(3))
        if self._prefix:
            self._align("start")
        writer.declare(self._prefix + "rows", dtype, (0, dim))

    def append(self, ids: Tensor, rows: Tensor | None, scales: Tensor | None = None) -> None:
        """Add what `mapped_rows.encode` gave. A delta's removed ids come last, without rows."""
        _spool(self._ids, bytes_of(ids))
        self.count += len(ids)
        if rows is not None:
            self._writer.append(self._prefix + "rows", rows)
        if scales is not None:
            _spool(self._scales, bytes_of(scales))

    def finish(self) -> None:
        """Write all that follows the rows."""
        buckets = self._empty_index()
        self._fill_index(buckets)
        self._align("padding")
        self._writer.declare(self._prefix + "index", torch.int64, buckets.shape)
        for piece in torch.from_numpy(buckets).split(_PIECE_BYTES // CACHE_LINE):
            self._writer.append(self._prefix + "index", piece)
        self._copy("ids", self._ids, torch.int64, (self.count,))
        if self._prefix:
            self._writer.add(self._prefix + "filter", torch.from_numpy(self._filter()))
        if self._dtype == torch.int8:
            self._copy("scales", self._scales, torch.float32, (self._scales.tell() // 4,))

    def _align(self, name: str) -> None:
        padding = torch.zeros(-self._writer.size % CACHE_LINE, dtype=torch.uint8, device="cpu")
        self._writer.add(self._prefix + name, padding)

    def _copy(
        self, name: str, spool: IO[bytes], dtype: torch.dtype, shape: tuple[int, ...]
    ) -> None:
        self._writer.declare(self._prefix + name, dtype, shape)
        for piece in _replay(spool, np.uint8):
            self._writer.append(self._prefix + name, torch.from_numpy(piece))

    def _empty_index(self) -> np.ndarray:
        """A large one lies in a file, which is slower, but may be larger than memory."""
        count = buckets_for(self.count, _INDEX_LOAD)
        shape, size = (count, index_kernels.BUCKET_WORDS), count * CACHE_LINE
        if size <= _MOST_INDEX_BYTES_IN_MEMORY:
            return np.ndarray(shape, np.int64, map_zeros(size))
        # Real zeros, not a hole: writing through a mapping to a full disk kills the process.
        zeros = np.zeros(_PIECE_BYTES, np.uint8)
        for start in range(0, size, len(zeros)):
            _spool(self._index, zeros[: size - start])
        return np.memmap(self._index, np.int64, "r+", shape=shape)

    def _fill_index(self, buckets: np.ndarray) -> None:
        count, done = len(buckets), 0
        for ids in _replay(self._ids, np.int64):
            rows = np.arange(done, done := done + len(ids), dtype=np.int32)
            if index_kernels.assign(len(ids), buckets, count, ids, rows):
                kept = np.empty_like(rows)
                directory = index_kernels.directory_of(buckets.ctypes.data, count)
                index_kernels.find(len(ids), directory, ids, kept)
                at = int((kept != rows).argmax())
                raise DuplicateIdError(int(ids[at]), int(kept[at]), int(rows[at]))

    def _filter(self) -> np.ndarray:
        words = np.zeros(self.count // deltas.IDS_A_WORD + 1, np.int64)
        for ids in _replay(self._ids, np.int64):
            deltas.add_to_filter(len(ids), words, len(words), ids)
        return words


def _spool(file: IO[bytes], data: np.ndarray) -> None:
    while len(data):
        data = data[file.write(data.data) :]


def _replay(file: IO[bytes], dtype: type) -> Iterator[np.ndarray]:
    piece: np.ndarray
    file.seek(0)
    while len(piece := np.fromfile(file, dtype, _PIECE_BYTES // np.dtype(dtype).itemsize)):
        yield piece
