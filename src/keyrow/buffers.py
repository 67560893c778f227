"""Large host buffers on huge pages, reused as soon as nothing refers to them.

Fresh memory costs a page fault and a clearing for each page, which is several times the cost of
filling it. So anything big that is made on every step comes from here.
"""

import contextlib
import math
import mmap
import weakref
from collections import deque
from collections.abc import Sequence

import numpy as np
import numpy.typing as npt
import torch

HUGE_PAGE = 2 << 20

_SMALLEST_POOLED = 128 << 10
_LARGEST_KEPT = 512 << 20


def whole_pages(size: int) -> int:
    """`size` rounded up to pages; to huge ones if it is big, so that the system aligns it."""
    page = HUGE_PAGE if size >= HUGE_PAGE // 2 else mmap.PAGESIZE
    return max(1, -(-size // page)) * page


def map_zeros(size: int) -> mmap.mmap:
    """At least `size` zero bytes, private to this process, that take memory once touched."""
    memory = mmap.mmap(-1, whole_pages(size), flags=mmap.MAP_PRIVATE)
    ask_for_huge_pages(memory)
    return memory


def ask_for_huge_pages(memory: mmap.mmap) -> None:
    """Random access to small pages spends more time in page tables than in the data."""
    if len(memory) >= HUGE_PAGE and hasattr(mmap, "MADV_HUGEPAGE"):
        with contextlib.suppress(OSError):  # only a hint, which some kernels refuse
            memory.madvise(mmap.MADV_HUGEPAGE)


def address_of(array: np.ndarray) -> int:
    """Where an array's first element lies."""
    return int(array.ctypes.data)


class Buffers:
    """Hands out uninitialised arrays, and keeps up to `keep` released ones. Thread-safe."""

    def __init__(self, keep: int = 4) -> None:
        self._idle: deque[mmap.mmap] = deque(maxlen=keep)

    def array(self, count: int, dtype: npt.DTypeLike) -> np.ndarray:
        """A flat array. Its memory is reused once it, and every view of it, is gone."""
        size = count * np.dtype(dtype).itemsize
        if size < _SMALLEST_POOLED:
            return np.empty(count, dtype)
        memory = self._take(size)
        array = np.frombuffer(memory, dtype, count)
        if size <= _LARGEST_KEPT:
            weakref.finalize(array, self._idle.append, memory).atexit = False
        return array

    def tensor(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        """A contiguous CPU tensor that is no view, as far as autograd knows."""
        size = math.prod(shape) * dtype.itemsize
        if size < _SMALLEST_POOLED:
            return torch.empty(tuple(shape), dtype=dtype, device="cpu")
        storage = torch.from_numpy(self.array(size, np.uint8)).untyped_storage()
        return torch.empty(0, dtype=dtype, device="cpu").set_(storage, 0, tuple(shape))  # type: ignore[call-overload]

    def clear(self) -> None:
        """Give the idle buffers back to the system."""
        self._idle.clear()

    def _take(self, size: int) -> mmap.mmap:
        for _ in range(len(self._idle)):
            try:
                memory = self._idle.pop()
            except IndexError:  # another thread was quicker
                break
            if size <= len(memory) <= 4 * size:
                return memory
            self._idle.appendleft(memory)
        # Slack, so that a batch a little larger than the last still fits.
        return map_zeros(size + size // 8)
