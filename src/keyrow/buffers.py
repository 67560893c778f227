"""Large host buffers on huge pages, reused as soon as nothing refers to them.

Fresh memory costs a page fault and a clearing for each page, which is several times the cost of
filling it. So anything big that is made on every step comes from here.
"""

import contextlib
import ctypes
import math
import mmap
import sys
from collections import deque

import numpy as np
import torch

HUGE_PAGE = 2 << 20

_SMALLEST_POOLED = 128 << 10
_LARGEST_KEPT = 512 << 20
_NUMPY_TYPES: dict[torch.dtype, type[np.generic]] = {
    getattr(torch, name): getattr(np, name)
    for name in ("float64", "float32", "float16", "int64", "int32", "uint8")
}
_ITEM_BYTES = {kind: dtype.itemsize for dtype, kind in _NUMPY_TYPES.items()}
_OBJECT_HEAD, _word_at = object.__basicsize__, ctypes.c_size_t.from_address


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
    """Where an array's first element lies.

    That is the first field of NumPy's C struct. Asking `array.ctypes` takes ten times as long.
    """
    return _word_at(id(array) + _OBJECT_HEAD).value


class Buffers:
    """Hands out uninitialised arrays, and keeps up to `keep` blocks for that. Thread-safe."""

    def __init__(self, keep: int = 4) -> None:
        self._blocks: deque[np.ndarray] = deque(maxlen=keep)

    def array(self, shape: int | tuple[int, ...], dtype: type[np.generic]) -> np.ndarray:
        """A contiguous array. Its memory is reused once it, and every view of it, is gone."""
        size = (shape if isinstance(shape, int) else math.prod(shape)) * _ITEM_BYTES[dtype]
        if size < _SMALLEST_POOLED:
            return np.empty(shape, dtype)
        return np.ndarray(shape, dtype, self._take(size))

    def tensor(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        """A contiguous CPU tensor that is no view, as far as autograd knows."""
        if math.prod(shape) * dtype.itemsize < _SMALLEST_POOLED or dtype not in _NUMPY_TYPES:
            return torch.empty(shape, dtype=dtype, device="cpu")
        return torch.from_numpy(self.array(shape, _NUMPY_TYPES[dtype]))

    def _take(self, size: int) -> np.ndarray:
        for _ in range(len(self._blocks)):
            try:  # while it is out of the queue, no other thread can take it
                held = [self._blocks.pop()]
            except IndexError:
                break
            # Every array over a block refers to it, so a free one is known only to that list.
            is_free, block = _references_to(held) == _UNSHARED, held[0]
            if is_free and size <= len(block) <= 4 * size:
                self._blocks.append(block)
                return block
            self._blocks.appendleft(block)
        # Slack, so that a batch a little larger than the last still fits.
        block = np.frombuffer(map_zeros(size + size // 8), np.uint8)
        if size <= _LARGEST_KEPT:
            self._blocks.append(block)
        return block


def _references_to(held: list[np.ndarray]) -> int:
    """Not of a local, whose count depends on the Python, the code around it, and any debugger."""
    return sys.getrefcount(held[0])


_UNSHARED = _references_to([np.empty(0)])
