"""Pack a batch's columns into records, with a few calls however many columns there are.

Each `map` here runs in C, where a Python loop would cost microseconds a feature.
"""

from collections.abc import Sequence
from itertools import accumulate
from operator import attrgetter, itemgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor

from keyrow.buffers import Buffers, address_of
from keyrow.kernels.cpu.lookup import lay_out
from keyrow.pooling.bags import MOST_ENTRIES, parse
from keyrow.ragged import Ragged

_dtype_of, _is_cpu, _shape_of = attrgetter("dtype"), attrgetter("is_cpu"), attrgetter("shape")
_first, _buffers = itemgetter(0), Buffers()


class PackedBatch:
    """Fills in the bags, the ids and the places for the slots of some `records.POOLING`.

    Offsets and weights are copied at once, so the caller may reuse its own. With `keeps_ids`, or
    with weights, so are the ids once they are found.

    Args:
        values: For each record, a `Ragged` or a tensor of ids, in any form that `parse` takes.
        names: What to call each in an error.
    """

    __slots__ = ("_first_slot", "_ids", "_starts", "_words", "bag_counts", "entries", "weights")

    def __init__(
        self, poolings: np.ndarray, values: Sequence[Any], names: Sequence[str], keeps_ids: bool
    ) -> None:
        self._starts: list[int] = []
        if not self._pack(poolings, values, keeps_ids, is_checked=False):
            poolings["offsets"], poolings["length"] = 0, 1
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
        ids, offsets = values, []
        self.weights: dict[int, Tensor] = {}
        if ragged := Ragged in set(map(type, values)) and [
            number for number, value in enumerate(values) if type(value) is Ragged
        ]:
            ids = [value.values if type(value) is Ragged else value for value in values]
            offsets = [values[number].offsets for number in ragged]
            self.weights = {n: values[n].weights for n in ragged if values[n].weights is not None}
        try:
            if not (is_checked or _are_plain([*ids, *offsets])):
                return False
            shapes, offset_shapes = list(map(_shape_of, ids)), list(map(_shape_of, offsets))
        except RuntimeError:  # a sparse or a nested tensor has no answer to some of these
            return False
        ranks = set(map(len, shapes))
        if not ranks <= {1, 2} or not set(map(len, offset_shapes)) <= {1}:
            return False
        self.entries = self.bag_counts = list(map(_first, shapes))
        if 2 in ranks:
            self.entries = list(map(Tensor.numel, ids))
            poolings["length"] = [shape[-1] if shape[1:] else 1 for shape in shapes]
        if ragged:
            self.bag_counts = counts = self.bag_counts.copy()
            for number, (size,) in zip(ragged, offset_shapes, strict=True):
                counts[number] = size - 1
                if not size or shapes[number][1:]:
                    return False
            poolings["offsets"][ragged] = list(map(Tensor.data_ptr, offsets))
        for number, weights in self.weights.items():
            if weights.shape != shapes[number]:
                return False
            self.weights[number] = weights.to(
                torch.float32, memory_format=torch.contiguous_format, copy=True
            )
        poolings["ids"], poolings["entries"] = list(map(Tensor.data_ptr, ids)), self.entries
        poolings["bags"], self._ids = self.bag_counts, (ids, offsets)
        offset_count = sum(self.bag_counts) + len(values) if ragged else 0
        is_small = max(self.entries) <= MOST_ENTRIES
        return is_small and self._lay_out(poolings, keeps_ids or bool(self.weights), offset_count)

    def _lay_out(self, poolings: np.ndarray, keeps_ids: bool, offset_count: int) -> bool:
        total = sum(self.entries)
        kept_count = total if keeps_ids else 0
        words = _buffers.array(kept_count + offset_count + total // 2 + 1, np.int64)
        self._words, self._first_slot = words, 2 * (kept_count + offset_count)
        offsets = (start := address_of(words)) + 8 * kept_count
        buffers = offsets + 8 * offset_count, start if keeps_ids else 0, offsets
        count = len(poolings)
        return not lay_out.launch([(count, count, address_of(poolings), *buffers)])[0]


def _are_plain(tensors: Sequence[Any]) -> bool:
    return (
        set(map(type, tensors)) == {Tensor}
        and set(map(_dtype_of, tensors)) == {torch.int64}
        and all(map(_is_cpu, tensors))
        and all(map(Tensor.is_contiguous, tensors))
    )
