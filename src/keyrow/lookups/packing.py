"""Pack a batch's columns into records: one look at each column, and one launch for all."""

import struct
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor

from keyrow.buffers import Buffers, address_of
from keyrow.kernels.cpu.lookup import BAGS, BY_LENGTHS, COLUMN_WORDS, ENTRIES, lay_out
from keyrow.pooling.bags import MOST_ENTRIES, copy_of_weights, parse
from keyrow.ragged import Ragged

_buffers = Buffers()


class PackedBatch:
    """Fills in the bags, the ids and the places for the slots of some `records.POOLING`.

    Offsets and weights are copied at once, so the caller may reuse its own. With `keeps_ids`, or
    with weights, so are the ids once they are found.

    Args:
        values: For each record, its bags of ids, in any form that `parse` takes.
        names: What to call each in an error.
    """

    __slots__ = ("_first_slot", "_held", "_starts", "_words", "bag_counts", "entries", "weights")

    def __init__(
        self, poolings: np.ndarray, values: Sequence[Any], names: Sequence[str], keeps_ids: bool
    ) -> None:
        self._starts: list[int] = []
        if not self._pack(poolings, values, keeps_ids, is_checked=False):
            # Something is unusual or wrong, and `parse` converts it or says what.
            distinct = dict(zip(map(id, values), zip(values, names, strict=True), strict=True))
            parsed = {key: parse(value, name) for key, (value, name) in distinct.items()}
            plain = {key: bags.around(ids) for key, (ids, bags) in parsed.items()}
            self._pack(poolings, [plain[id(value)] for value in values], keeps_ids, is_checked=True)

    def slots_of(self, number: int) -> np.ndarray:
        return self._words.view(np.int32)[self._first_slot :][self._span(number)]

    def ids_of(self, number: int) -> np.ndarray:
        return self._words[self._span(number)]

    def _span(self, number: int) -> slice:
        self._starts = self._starts or list(accumulate(self.entries, initial=0))
        return slice(self._starts[number], self._starts[number + 1])

    def _pack(
        self, poolings: np.ndarray, values: Sequence[Any], keeps_ids: bool, is_checked: bool
    ) -> bool:
        """False unless all are contiguous int64 tensors on the host, and valid."""
        self.weights: dict[int, Tensor] = {}
        self._held = [*values]
        columns: list[int] = []
        offset_count, int64 = 0, torch.int64
        try:
            for value in values:
                if type(value) is Ragged:
                    ids, offsets, weights = value.values, value.offsets, value.weights
                    if not (is_checked or (_is_plain(ids) and _is_plain(offsets))):
                        return False
                    (entries,), (size,) = ids.shape, offsets.shape
                    if not size or (weights is not None and weights.shape != (entries,)):
                        return False
                    if weights is not None:
                        self.weights[len(columns) // COLUMN_WORDS] = copy_of_weights(weights)
                    columns += ids.data_ptr(), entries, offsets.data_ptr(), size - 1, 1
                    self._held += ids, offsets
                    offset_count += size
                # `_is_plain` spelled out, since a model may have hundreds of these.
                elif is_checked or (
                    type(value) is Tensor
                    and value.dtype is int64
                    and value.is_cpu
                    and value.is_contiguous()
                ):
                    shape = value.shape
                    bags, length = (shape[0], 1) if len(shape) == 1 else shape
                    columns += value.data_ptr(), bags * length, 0, bags, length
                elif type(value) is tuple and _is_plain_tuple(value):
                    (entries,), (bags,) = value[0].shape, value[1].shape
                    if value[2:]:
                        self.weights[len(columns) // COLUMN_WORDS] = copy_of_weights(value[2])
                    columns += value[0].data_ptr(), entries, value[1].data_ptr(), bags, BY_LENGTHS
                    offset_count += bags + 1
                else:
                    return False
        except (RuntimeError, ValueError):  # a sparse or nested tensor, or the wrong rank
            return False
        self.entries, self.bag_counts = columns[ENTRIES::COLUMN_WORDS], columns[BAGS::COLUMN_WORDS]
        if max(self.entries) > MOST_ENTRIES:
            return False

        total, count = sum(self.entries), len(values)
        kept_count = total if keeps_ids or self.weights else 0
        self._words = _buffers.array(kept_count + offset_count + total // 2 + 1, np.int64)
        self._first_slot, start = 2 * (kept_count + offset_count), address_of(self._words)
        places = start + 4 * self._first_slot, kept_count and start, start + 8 * kept_count
        packed = np.frombuffer(struct.pack(f"{len(columns)}q", *columns), np.int64)
        job = count, count, address_of(packed), address_of(poolings), *places
        return not lay_out.launch([job])[0]


def _is_plain_tuple(bags: tuple[Any, ...]) -> bool:
    """Not without any bag, since the kernel knows such a column by the address of its lengths."""
    if len(bags) == 3:
        if type(bags[2]) is not Tensor or bags[2].layout is not torch.strided:
            return False
        return _is_plain_tuple(bags[:2]) and bags[2].shape == bags[0].shape
    return len(bags) == 2 and _is_plain(bags[0]) and _is_plain(bags[1]) and bags[1].numel() > 0


def _is_plain(tensor: Any) -> bool:
    return (
        type(tensor) is Tensor
        and tensor.dtype is torch.int64
        and tensor.is_cpu
        and tensor.is_contiguous()
    )
