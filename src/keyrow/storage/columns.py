"""An array with a row for each slot, which grows without copying."""

import contextlib
import mmap
from enum import Enum, auto
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch

from keyrow.buffers import Buffers, address_of, ask_for_huge_pages, map_zeros, whole_pages
from keyrow.kernels.cpu import rows as kernels
from keyrow.pooling import engine_for
from keyrow.storage.device_columns import DeviceColumn

_gathered = Buffers()


class First(Enum):
    """What a column holds for a new row."""

    DRAWN = auto()  # by the table's `init`
    ZEROS = auto()
    POLICY = auto()  # whatever the policy that keeps the column writes; it stays on the host


class ColumnSpec(NamedTuple):
    """Something that is kept for each row. The name is the one in checkpoints."""

    name: str
    width: int
    dtype: torch.dtype = torch.float32
    first: First = First.ZEROS

    def empty(self, device: torch.device) -> "AnyColumn":
        """A column without rows, for a table on `device`."""
        if self.first is First.POLICY or engine_for(device).ROWS_ON_HOST:
            return Column(self.width, self.dtype)
        return DeviceColumn(self.width, device)


class AnyColumn(Protocol):
    """What storage needs of a column, on any device. Slots are int32 arrays on the host."""

    width: int
    dtype: torch.dtype
    device: torch.device
    row_bytes: int
    # Where the device's kernels find the rows, until the column grows.
    address: int

    def reserve(self, count: int) -> None:
        """Make room for `count` rows; new ones are zeros."""

    def gather(self, slots: np.ndarray, out: torch.Tensor | None = None) -> torch.Tensor:
        """A copy of the rows, with zeros for negative slots."""

    def scatter(self, slots: np.ndarray, values: torch.Tensor) -> None:
        """Overwrite rows, skipping negative slots. The last of equal slots wins."""


class Column:
    """Rows of one width and dtype in host memory.

    The rows are one mapping, and Linux grows a mapping by moving its page tables: no row is
    copied, and room that is reserved but unused takes no memory.
    """

    device = torch.device("cpu")

    def __init__(self, width: int, dtype: torch.dtype, reserve: int = 1) -> None:
        self.width, self.dtype = width, dtype
        self.row_bytes = width * dtype.itemsize
        self._adopt(map_zeros(reserve * self.row_bytes))

    def reserve(self, count: int) -> None:
        """Make room for `count` rows; new ones are zeros. This may change `address`."""
        if count <= self.reserved:
            return
        memory = self._memory
        size = whole_pages(max(count, self.reserved * 5 // 4) * self.row_bytes)
        try:
            memory.resize(size)
            ask_for_huge_pages(memory)
        except (SystemError, BufferError):  # the system has no mremap, or a view is still alive
            memory = map_zeros(2 * size)
            memory[: len(self._memory)] = self._memory
        self._adopt(memory)

    def discard(self, start: int, stop: int) -> None:
        """Give the whole pages of these rows back to the system, which may zero them."""
        with contextlib.suppress(OSError):  # locked memory cannot be given back
            size = (stop - start) * self.row_bytes
            self._memory.madvise(mmap.MADV_DONTNEED, start * self.row_bytes, size)

    def view(self, count: int) -> torch.Tensor:
        """The first `count` rows in place. Drop the view before the column grows."""
        if count == 0:
            return torch.empty(0, self.width, dtype=self.dtype, device="cpu")
        flat = torch.from_numpy(np.frombuffer(self._memory, np.uint8, count * self.row_bytes))
        return flat.view(self.dtype).view(count, self.width)

    def flat(self, count: int) -> np.ndarray:
        """Like `view`, as a flat NumPy array."""
        return np.frombuffer(
            self._memory, str(self.dtype).removeprefix("torch."), count * self.width
        )

    def gather(self, slots: np.ndarray, out: torch.Tensor | None = None) -> torch.Tensor:
        """A copy of the rows, with zeros for negative slots."""
        if out is None:
            out = _gathered.tensor((len(slots), self.width), self.dtype)
        grain = kernels.grain_for(self.row_bytes)
        kernels.gather(len(slots), self.address, self.row_bytes, slots, out, grain=grain)
        return out

    def scatter(self, slots: np.ndarray, values: torch.Tensor) -> None:
        """Overwrite rows, skipping negative slots. The last of equal slots wins."""
        values = values.detach().to("cpu", self.dtype).contiguous()
        kernels.scatter(len(slots), self.address, self.row_bytes, slots, values)

    def clear_job(self, slots: np.ndarray) -> tuple[Any, ...]:
        """The job for `kernels.clear` that zeroes these rows."""
        grain = kernels.grain_for(self.row_bytes)
        return len(slots), grain, self.address, self.row_bytes, address_of(slots)

    def _adopt(self, memory: mmap.mmap) -> None:
        self._memory = memory
        self.address = address_of(np.frombuffer(memory, np.uint8))
        self.reserved = len(memory) // self.row_bytes
