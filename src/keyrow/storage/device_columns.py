"""A column in a GPU's memory. See `AnyColumn`."""

import numpy as np
import torch
from torch import Tensor

from keyrow.devices import send


class DeviceColumn:
    """Float32 rows in one tensor. Growing copies them on the device, by half as many again."""

    dtype = torch.float32

    def __init__(self, width: int, device: torch.device) -> None:
        self.width, self.device, self.row_bytes = width, device, 4 * width
        self._rows = self._zeros(1)
        self.address = self._rows.data_ptr()

    @property
    def reserved(self) -> int:
        return len(self._rows)

    def reserve(self, count: int) -> None:
        if count > self.reserved:
            grown = self._zeros(max(count, self.reserved * 3 // 2))
            grown[: self.reserved] = self._rows
            self._rows, self.address = grown, grown.data_ptr()

    def gather(self, slots: np.ndarray, out: Tensor | None = None) -> Tensor:
        index = self._send(slots)
        rows = torch.index_select(self._rows, 0, index.clamp(min=0), out=out)
        return rows.masked_fill_(index[:, None] < 0, 0)

    def scatter(self, slots: np.ndarray, values: Tensor) -> None:
        # The device would let any of several equal slots win.
        distinct, from_end = np.unique(slots[::-1], return_index=True)
        last = self._send(len(slots) - 1 - from_end[distinct >= 0])
        values = send(values.detach(), self.device).to(self.dtype)
        self._rows[self._send(distinct[distinct >= 0])] = values[last]

    def clear(self, slots: np.ndarray) -> None:
        self._rows.index_fill_(0, self._send(slots), 0)

    def _send(self, positions: np.ndarray) -> Tensor:
        return send(torch.from_numpy(positions.astype(np.int64)), self.device)

    def _zeros(self, count: int) -> Tensor:
        with torch.inference_mode(False):  # rows made then could never be written outside it
            return torch.zeros(count, self.width, dtype=self.dtype, device=self.device)
