"""The CPU engine's scatters: cuts rows and their groups into pieces for the threads."""

from functools import reduce
from typing import Any

import torch
from torch import Tensor

from keyrow.buffers import Buffers
from keyrow.kernels.cpu import exp_sums, scatter, threads
from keyrow.kernels.cpu.pointers import CACHE_LINE

_NAMES = {torch.float32: "float32", torch.float64: "float64"}
# Numbers in a piece of work: worth a thread's while, and small enough to even out the threads.
_PIECE = 1 << 16
_MOST_PARTS = 16
# An output of so many bytes would not stay in the caches anyway.
_LARGE = 32 << 20

_partials = Buffers(keep=2)


class Groups:
    """The group of each row, as contiguous int64 numbers below `count`."""

    def __init__(self, index: Tensor, count: int) -> None:
        self._index, self._count = index, count

    def run(
        self,
        step: str,
        *,
        rows: Tensor | None = None,
        others: Tensor | None = None,
        first: Tensor,
        second: Tensor | None = None,
        out: Tensor | None = None,
    ) -> None:
        """Apply a step of `kernels.cpu.scatter` to every row. Matrices are contiguous."""
        size, width, dtype = len(self._index), first.shape[1], _NAMES[first.dtype]
        if width == 1 and step == "exp" and second is not None:
            # In pairs, a group is one cache miss. This interleaves faster than `stack`.
            first = torch.view_as_real(torch.complex(first, second))
        operands = self._index, rows, others, first, second, out
        piece, reducing = _PIECE // max(width, 1) + 1, step in scatter.REDUCING
        if width == 1 and reducing:
            self._reduce_narrow(step, rows, others, first, second, out)
        elif width == 1:
            scatter.narrow(step, dtype)(size, piece, 0, *operands, grain=piece)
        elif width and reducing:
            # Every thread scans the whole index, which narrow rows do not make up for.
            parts = min(threads.available(), size // piece + 1, width // 4 + 1)
            grain = -(-self._count // parts)
            scatter.wide(step, dtype)(self._count, size, width, *operands, grain=grain)
        elif width:
            if step == "exp" and out is not None and _is_large_and_aligned(out):
                step = "exp_large"
            scatter.wide(step, dtype)(size, size, width, *operands, grain=piece)

    def exp_sums(self, rows: Tensor, shift: Tensor, totals: Tensor) -> bool:
        """Fill `shift` and `totals` as `kernels.cpu.exp_sums` describes.

        This alone is safe for any index, and gives true if it has seen that all of it is in range.
        """
        size, count, dtype = len(self._index), self._count, _NAMES[rows.dtype]
        if rows.shape[1] != 1 or not size:
            shift.fill_(torch.finfo(rows.dtype).min)
            self.run("sum_exp", rows=rows, first=totals.zero_(), second=shift)
            return False
        pieces = self._pieces()
        pairs, piece = _partials.tensor((pieces, count, 2), rows.dtype), -(-size // pieces)
        refused = exp_sums.narrow(dtype)(size, piece, count, self._index, rows, pairs, grain=piece)
        exp_sums.merge(dtype)(count, pieces, count, pairs, shift, totals, grain=_PIECE // 4)
        return not refused

    def _pieces(self) -> int:
        """How many pieces of narrow rows reduce apart. That depends on sizes alone."""
        affordable = min(len(self._index) // max(8 * self._count, _PIECE), _MOST_PARTS)
        return 1 << max(affordable.bit_length() - 1, 0)

    def _reduce_narrow(
        self, step: str, rows: Any, others: Any, first: Tensor, second: Any, out: Any
    ) -> None:
        size, count = len(self._index), self._count
        pieces = 1 if step == "claim" else self._pieces()
        partial, piece = first.expand(pieces, -1, -1).contiguous(), max(-(-size // pieces), 1)
        operands = self._index, rows, others, partial, second, out
        scatter.narrow(step, _NAMES[first.dtype])(size, piece, count, *operands, grain=piece)
        if pieces > 1:  # `first` came as the reduction's neutral value
            first.copy_(reduce(torch.maximum if step == "max" else torch.add, partial))


def _is_large_and_aligned(matrix: Tensor) -> bool:
    row_bytes = matrix.shape[1] * matrix.element_size()
    return matrix.nbytes >= _LARGE and matrix.data_ptr() % CACHE_LINE == row_bytes % CACHE_LINE == 0
