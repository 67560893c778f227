"""A column in a scratch file, with a fixed place for each slot. See `AnyColumn`."""

import mmap
import os
from pathlib import Path
from typing import IO

import numpy as np
import torch
from torch import Tensor

from keyrow.disk.durable import storage_errors
from keyrow.disk.scratch import ScratchFolder
from keyrow.disk.tensorfile import bytes_of
from keyrow.errors import StorageError, UsageError
from keyrow.kernels.cpu import paging
from keyrow.storage.columns import Column
from keyrow.storage.precision import narrowed

_ROWS_A_SAMPLE = 1 << 16


class FileColumn(Column):
    """The file is mapped, since a system call for each row would take longer than a step.

    Where a mapping cannot be read or written, the system ends the process. So the disk's room is
    taken before it is needed, and each access first looks at the file's size and the room left.
    """

    def __init__(self, folder: ScratchFolder, width: int, dtype: torch.dtype) -> None:
        super().__init__(width, dtype)
        self._folder, self.reserved = folder, 0
        # The process that made the file, the file, and its path.
        self._opened: tuple[int, IO[bytes], Path] | None = None

    def reserve(self, count: int) -> None:
        if count <= self.reserved:
            return
        self._opened = self._opened or (os.getpid(), *self._folder.new_file(self))
        descriptor, path = self._checked_file()
        size, old_size = max(count, self.reserved * 9 // 8) * self.row_bytes, self._size
        with storage_errors("spill more rows to", path):
            if hasattr(os, "posix_fallocate"):
                try:
                    os.posix_fallocate(descriptor, old_size, size - old_size)
                except OSError:
                    os.ftruncate(descriptor, old_size)  # it may have taken all that was left
                    raise
            else:
                os.ftruncate(descriptor, size)
            memory = mmap.mmap(descriptor, size)
            memory.madvise(mmap.MADV_RANDOM)
        self._adopt(memory)

    def prepare_read(self, slots: np.ndarray) -> None:
        self.read_ahead(slots)

    def prepare_write(self, slots: np.ndarray) -> bool:
        """A file system that copies on write needs new room for the pages that it overwrites."""
        if not self._opened:
            return True
        self.read_ahead(slots)
        with storage_errors("spill rows to", self._opened[2]):
            disk = os.fstatvfs(self._opened[1].fileno())
        return disk.f_bavail * disk.f_frsize > len(slots) * (self.row_bytes + 2 * mmap.PAGESIZE)

    def scatter(self, slots: np.ndarray, values: Tensor, *, distinct: bool = False) -> None:
        if self.prepare_write(slots):
            super().scatter(slots, values, distinct=distinct)
        else:  # writing what is there takes the room, so that a failure leaves the old rows
            self._write_by_calls(slots, self.gather(slots))
            self._write_by_calls(slots, narrowed(values, self.dtype))

    def read_ahead(self, slots: np.ndarray) -> bool:
        """Start to read these rows from the disk; false if they seem to be in memory already."""
        if not self._opened:
            return False
        self._checked_file()
        place = self.address, self.row_bytes, slots, mmap.PAGESIZE
        return bool(paging.read_ahead(len(slots), *place, grain=_ROWS_A_SAMPLE))

    def _write_by_calls(self, slots: np.ndarray, values: Tensor) -> None:
        descriptor, path = self._checked_file()
        rows = bytes_of(values).reshape(-1, self.row_bytes)
        with storage_errors("spill rows to", path):
            for slot, row in zip(slots.tolist(), map(bytes, rows), strict=True):
                while slot >= 0 and row:
                    row = row[os.pwrite(descriptor, row, (slot + 1) * self.row_bytes - len(row)) :]

    @property
    def _size(self) -> int:
        return self.reserved * self.row_bytes

    def _checked_file(self) -> tuple[int, Path]:
        assert self._opened
        process, file, path = self._opened
        if process != os.getpid():
            raise UsageError(
                "a forked process cannot use a table that has spilled to disk, since its parent "
                "goes on changing the files. Build or load the table after the fork, or read an "
                "export of it."
            )
        if os.fstat(file.fileno()).st_size < self._size:
            raise StorageError(
                f"{path} was cut short, and a table's rows with it; load the last checkpoint"
            )
        return file.fileno(), path
