"""Turn decoded rows into a batch of tensors, on the host or on a device."""

from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from keyrow.data.rows import Gathered, Lists, Rows
from keyrow.devices import remember_host_copy, send
from keyrow.ragged import unchecked_ragged
from keyrow.torch_private import pytree

Batch = dict[str, Any]


class Delivery:
    """`prepare` runs in the loader's thread, and `hand_over` in the consumer's."""

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def prepare(self, rows: Rows) -> Any:
        return {name: self._convert(column) for name, column in rows.items()}

    def hand_over(self, prepared: Any) -> Batch:
        return prepared

    def _send(self, tensor: Tensor) -> Tensor:
        return tensor.to(self._device)

    def _convert(self, column: Any) -> Any:
        if isinstance(column, np.ndarray):
            return (
                column.tolist() if column.dtype == object else self._send(torch.from_numpy(column))
            )
        if isinstance(column, Gathered):
            rows = self._send(column.rows)
            return rows if column.picks is None else rows[self._convert(column.picks)]
        assert isinstance(column, Lists)
        values = self._convert(column.values)
        if isinstance(values, list):
            bounds = column.offsets.tolist()
            return [values[start:stop] for start, stop in pairwise(bounds)]
        weights = None if column.weights is None else self._convert(column.weights)
        return unchecked_ragged(values, self._convert(column.offsets), weights)


class HostDelivery(Delivery):
    """Most columns are arrays of numbers, which need only to be wrapped."""

    def prepare(self, rows: Rows) -> Any:
        array, wrap = np.ndarray, torch.from_numpy
        return {
            name: wrap(column)
            if type(column) is array and not column.dtype.hasobject
            else self._convert(column)
            for name, column in rows.items()
        }


class CudaDelivery(Delivery):
    """Copies from pinned memory on a stream of its own, beside the training step."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._stream = torch.cuda.Stream(device)

    def prepare(self, rows: Rows) -> Any:
        with torch.cuda.stream(self._stream):
            return super().prepare(rows), self._stream.record_event()

    def hand_over(self, prepared: Any) -> Batch:
        batch, copied = prepared
        stream = torch.cuda.current_stream(self._device)
        stream.wait_event(copied)
        for column in batch.values():
            for tensor in () if isinstance(column, list) else pytree.tree_leaves(column):
                tensor.record_stream(stream)
        return batch

    def _send(self, tensor: Tensor) -> Tensor:
        sent = send(tensor, self._device)
        if tensor.is_cpu and tensor.dtype == torch.int64:
            remember_host_copy(sent, tensor)
        return sent


_DELIVERIES: dict[str, type[Delivery]] = {"cpu": HostDelivery, "cuda": CudaDelivery}


def delivery_to(device: torch.device) -> Delivery:
    return _DELIVERIES.get(device.type, Delivery)(device)
