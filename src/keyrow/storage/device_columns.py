"""A column in a GPU's memory. See `AnyColumn`."""

import numpy as np
import torch
from torch import Tensor

from keyrow.devices import send
from keyrow.storage.precision import narrowed


class DeviceColumn:
    """Rows in one tensor. Growing copies them on the device, by half as many again."""

    def __init__(self, width: int, dtype: torch.dtype, device: torch.device) -> None:
        self.width, self.dtype, self.device = width, dtype, device
        self.row_bytes = width * dtype.itemsize
        self._rows = self._zeros(1)
        self.address = self._rows.data_ptr()

    @property
    def reserved(self) -> int:
        return len(self._rows)

    def reserve(self, count: int) -> None:
        if count > self.reserved:
            self.resize(max(count, self.reserved * 3 // 2))

    def resize(self, count: int) -> None:
        if (count := max(count, 1)) != self.reserved:
            rows, kept = self._zeros(count), min(count, self.reserved)
            rows[:kept] = self._rows[:kept]
            self._rows, self.address = rows, rows.data_ptr()

    def gather(self, slots: np.ndarray, out: Tensor | None = None) -> Tensor:
        index = self._send(slots)
        rows = torch.index_select(self._rows, 0, index.clamp(min=0), out=out)
        return rows.masked_fill_(index[:, None] < 0, 0)

    def scatter(self, slots: np.ndarray, values: Tensor, *, distinct: bool = False) -> None:
        values = send(narrowed(values, self.dtype), self.device)
        if not distinct or slots.min(initial=0) < 0:  # the device would let any equal slot win
            unique, from_end = np.unique(slots[::-1], return_index=True)
            values = values[self._send(len(slots) - 1 - from_end[unique >= 0])]
            slots = unique[unique >= 0]
        self._rows[self._send(slots)] = values

    def clear(self, slots: np.ndarray) -> None:
        self._rows.index_fill_(0, self._send(slots), 0)

    def _send(self, positions: np.ndarray) -> Tensor:
        return send(torch.from_numpy(positions.astype(np.int64)), self.device)

    def _zeros(self, count: int) -> Tensor:
        with torch.inference_mode(False):  # rows made then could never be written outside it
            return torch.zeros(count, self.width, dtype=self.dtype, device=self.device)
