"""The buffers and threads that the joins of one pass share, and that end with it."""

from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from typing import Self

import numpy as np
import torch

from keyrow.buffers import Buffers
from keyrow.sources.mapped import MappedTable

# One core cannot use all of the memory's bandwidth, and a few can.
_MOST_THREADS, _BYTES_A_THREAD = 4, 8 << 20


class Workspace:
    """With `distinct`, joins read each distinct row once, to be expanded on the device."""

    def __init__(self, buffers: int = 0, threads: int = 1, distinct: bool = False) -> None:
        self.distinct, self._threads = distinct, min(threads, _MOST_THREADS)
        self._buffers = Buffers(keep=buffers)
        self._helpers = ThreadPoolExecutor(_MOST_THREADS - 1, "keyrow-join")

    def read(self, table: MappedTable, ids: np.ndarray) -> tuple[torch.Tensor, np.ndarray]:
        """The rows of these ids, and the mask of the found."""
        rows = self._buffers.tensor((len(ids), table.dim), table.dtype)
        shares = max(min(self._threads, rows.nbytes // _BYTES_A_THREAD), 1)
        first, *others = (
            slice(*ends) for ends in pairwise(len(ids) * n // shares for n in range(shares + 1))
        )

        def read(share: slice) -> np.ndarray:
            return table.read(ids[share], out=rows[share])[1].numpy()

        helped = [self._helpers.submit(read, share) for share in others]
        return rows, np.concatenate([read(first), *(share.result() for share in helped)])

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._helpers.shutdown()
