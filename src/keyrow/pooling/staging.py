"""What a GPU launch needs from the host, sent in one copy that nothing waits for."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

_ALIGNMENT = 16


def stage(tables: Sequence[Sequence[Sequence[Any]]], device: torch.device) -> list[Tensor]:
    """Tables of int64 words, on the device.

    A word may be a contiguous host array. It travels too, becomes its address there, and lives
    for as long as any of the tables.
    """
    words = [np.empty((len(table), len(table[0])), np.int64) for table in tables]
    cells = (cell for table in tables for row in table for cell in row)
    arrays = {id(array): array for array in (*words, *cells) if isinstance(array, np.ndarray)}
    places, size = {}, 0
    for key, array in arrays.items():
        places[key], size = size, size + -(-array.nbytes // _ALIGNMENT) * _ALIGNMENT
    sent = torch.empty(size, dtype=torch.uint8, device=device)
    addresses = {key: sent.data_ptr() + place for key, place in places.items()}
    for own, table in zip(words, tables, strict=True):
        own[:] = [[addresses.get(id(cell), cell) for cell in row] for row in table]
    host = torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=sent.is_cuda)
    for key, array in arrays.items():
        if array.size:  # torch copies on all its threads
            host[places[key] :][: array.nbytes] = torch.from_numpy(array.reshape(-1).view(np.uint8))
    sent.copy_(host, non_blocking=True)
    return [sent[places[id(own)] :][: own.nbytes].view(torch.int64) for own in words]
