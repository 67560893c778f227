"""The map from id to slot, in ops that every runtime has.

ONNX has no wrapping multiplication, no shift of signed integers and no search, so this is a perfect
hash made of remainders. It needs no probing: an id can only be in one place, which is its slot.
"""

import math
import zlib
from collections.abc import Iterator
from itertools import count

import numpy as np
import torch
from torch import Tensor, nn

from keyrow.errors import InvalidValueError
from keyrow.kernels.cpu import perfect_hash as kernels

_IDS_IN_A_BUCKET = 2
_SPARE_PLACES = kernels.LARGEST_MODULUS + 1
_MOST_IDS = 2**31 - 1 - _SPARE_PLACES


class FrozenIndex(nn.Module):
    """Gives each of some ids a slot of its own from 1 on, and all other ids slot 0.

    It takes 11 bytes an id. A few slots belong to no id.

    Args:
        ids: Contiguous int64, in which an id may repeat.
    """

    id_count: Tensor
    keys: Tensor
    moduli: Tensor
    shifts: Tensor

    def __init__(self, ids: np.ndarray) -> None:
        super().__init__()
        if len(ids) > _MOST_IDS:
            raise InvalidValueError(f"a frozen table holds at most {_MOST_IDS:,} ids")
        attempts = (_build(ids, bucket_count) for bucket_count in _bucket_counts(ids))
        for name, array in next(filter(None, attempts)).items():
            self.register_buffer(name, torch.from_numpy(array))

    def forward(self, ids: Tensor) -> Tensor:
        """The slots of `(N,)` int64 ids."""
        buckets = ids % self.moduli.shape[0]
        moduli, shifts = self.moduli.index_select(0, buckets), self.shifts.index_select(0, buckets)
        places = (shifts.long() + ids % moduli.long()).clamp(0, self.keys.shape[0] - 1)
        return places * (self.keys.index_select(0, places) == ids)

    def ids(self) -> Tensor:
        slots = torch.arange(1, len(self.keys), device=self.keys.device)
        return self.keys[1:][self(self.keys[1:]) == slots]


def _build(ids: np.ndarray, bucket_count: int) -> dict[str, np.ndarray] | None:
    """The buffers, or None if the ids crowd into few buckets."""
    shifts, nexts = np.full(bucket_count, kernels.END, np.int32), np.empty(len(ids), np.int32)
    kernels.link(len(ids), ids, bucket_count, shifts, nexts)
    moduli, room = np.empty(bucket_count, np.int16), len(ids) + _SPARE_PLACES
    # A gap holds an id whose own place is elsewhere, so nothing matches there.
    keys, is_taken = np.full(room, ids[0] if len(ids) else 0, np.int64), np.zeros(room, np.bool_)
    if not (size := kernels.place(bucket_count, ids, nexts, shifts, moduli, keys, is_taken)):
        return None
    keys.resize(size, refcheck=False)
    id_count = np.array(np.count_nonzero(is_taken))
    return {"id_count": id_count, "keys": keys, "moduli": moduli, "shifts": shifts}


def _bucket_counts(ids: np.ndarray) -> Iterator[int]:
    """Primes to try. All but the first depend on every id, so no pattern of ids defeats them."""
    least = len(ids) // _IDS_IN_A_BUCKET + 2
    yield _next_prime(least)
    random = np.random.default_rng(zlib.crc32(ids.data))
    for attempt in count(1):
        yield _next_prime(least + int(random.integers(attempt * (least // 16 + 16))))


def _next_prime(least: int) -> int:
    return next(n for n in count(least) if all(n % d for d in range(2, math.isqrt(n) + 1)))
