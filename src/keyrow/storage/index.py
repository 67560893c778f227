"""The index that gives each id a slot, a small number that addresses its row."""

from collections.abc import Sequence

import numpy as np
import torch

from keyrow.buffers import address_of
from keyrow.errors import InvalidValueError
from keyrow.kernels.cpu import index as kernels
from keyrow.kernels.cpu.compiler import Job
from keyrow.storage.columns import Column

MAX_ROWS = 2**31 - 3
FIND_GRAIN = 2048

# Shares of the lanes in use: at which the index grows, and just after. Fuller is slower, since
# more ids miss their home bucket; at the lower one an id costs 37 bytes.
_FULLEST, _EMPTIEST = 0.6, 0.35


def buckets_for(count: int, load: float = _FULLEST) -> int:
    """How many buckets hold `count` ids at the given share of their lanes."""
    return int(count / (kernels.LANES * load)) + 1


class Index:
    """Maps int64 ids to int32 slots and back. An id keeps its slot until it is erased.

    Slots below `extent` are either in use or on the free stack. Arrays are flat and contiguous.
    """

    def __init__(self) -> None:
        self.extent = 0
        self.free_count = 0
        self.has_freed = False
        self.id_of_slot = Column(1, torch.int64)
        self._free = Column(1, torch.int32)
        self._adopt(_empty_buckets(buckets_for(64)), buckets_for(64))

    def __len__(self) -> int:
        return self.extent - self.free_count

    @property
    def nbytes(self) -> int:
        return self.bucket_count * self.buckets.row_bytes + 8 * self.extent + 4 * self.free_count

    def find(self, ids: np.ndarray) -> np.ndarray:
        """Each id's slot, or -1."""
        slots = np.empty(len(ids), np.int32)
        kernels.find.launch([self.find_job(len(ids), address_of(ids), address_of(slots))])
        return slots

    def find_job(self, count: int, ids: int, slots: int) -> Job:
        """The job for `kernels.find` on the ids and slots at these addresses."""
        return count, FIND_GRAIN, self.address, ids, slots

    def insert(self, ids: np.ndarray) -> np.ndarray:
        """Each id's slot, after adding the ids that are new."""
        slots = np.full(len(ids), kernels.MISSING, np.int32)
        self.reserve(len(ids))
        insert_all([(self, ids, slots, len(ids))])
        return slots

    def erase(self, slots: np.ndarray) -> np.ndarray:
        """Free slots, and give those that were in use."""
        return erase_all([(self, slots)])[0]

    def ids_at(self, slots: np.ndarray) -> np.ndarray:
        """The ids that these slots hold, or last held."""
        return self.id_of_slot.flat(self.extent)[slots]

    def free_slots(self, start: int = 0) -> np.ndarray:
        """The free stack, from the bottom up."""
        return self._free.flat(self.free_count)[start:].copy()

    def used_slots(self) -> np.ndarray:
        """The slots in use, in order."""
        slots = np.arange(self.extent, dtype=np.int32)
        return np.delete(slots, self.free_slots()) if self.free_count else slots

    def extent_after(self, added: int) -> int:
        return self.extent + max(0, added - self.free_count)

    def reserve(self, added: int) -> None:
        """Make room for `added` more ids."""
        if len(self) + added > MAX_ROWS:
            raise InvalidValueError(
                f"a table holds at most {MAX_ROWS:,} rows on a rank; set a capacity, or shard it"
            )
        self.id_of_slot.reserve(self.extent_after(added))
        self.reserve_buckets(added)

    def reserve_buckets(self, added: int) -> None:
        """The slow part of `reserve`. It fills new buckets, and leaves the old ones as they are."""
        size = len(self)
        if buckets_for(size + added) > self.bucket_count:
            count = max(buckets_for(size, _EMPTIEST), buckets_for(size + added, 0.45))
            buckets = _empty_buckets(count)
            if size:
                kernels.rehash(self.bucket_count, self.buckets.address, buckets.address, count)
            self._adopt(buckets, count)

    def rebuild(self, extent: int, free: np.ndarray) -> bool:
        """Start over from a filled `id_of_slot` and a free stack; false if an id repeats."""
        self.extent, self.free_count = extent, len(free)
        self.has_freed = len(free) > 0
        self._free.reserve(len(free))
        self._free.flat(len(free))[:] = free
        count = buckets_for(max(len(self), 64), 0.45)
        self._adopt(_empty_buckets(count), count)
        used = self.used_slots()
        ids = self.ids_at(used) if len(free) else self.id_of_slot.flat(extent)
        return not kernels.assign(len(used), self.buckets.address, self.bucket_count, ids, used)

    def _adopt(self, buckets: Column, count: int) -> None:
        self.buckets, self.bucket_count = buckets, count
        self._directory = kernels.directory_of(buckets.address, count)
        # Where `kernels.find` finds the index, until it grows.
        self.address = address_of(self._directory)


def _empty_buckets(count: int) -> Column:
    return Column(kernels.BUCKET_WORDS, torch.int64, reserve=count)


def insert_all(requests: Sequence[tuple[Index, np.ndarray, np.ndarray, int]]) -> list[np.ndarray]:
    """For each `(index, ids, slots, limit)`, fill in the missing slots; give the slots added.

    At most `limit` ids are added, for which the index has reserved room. No index comes twice.
    """
    added = [np.empty(limit, np.int32) for *_, limit in requests]
    jobs = [
        (
            *(len(ids), max(len(ids), 1), index.buckets.address, index.bucket_count),
            *(address_of(ids), address_of(slots), index.id_of_slot.address),
            *(index._free.address, index.free_count, index.extent, limit, address_of(room)),
        )
        for (index, ids, slots, limit), room in zip(requests, added, strict=True)
    ]
    counts = kernels.insert.launch(jobs)
    for (index, *_), count in zip(requests, counts, strict=True):
        index.extent = index.extent_after(count)
        index.free_count = max(0, index.free_count - count)
    return [room[:count] for room, count in zip(added, counts, strict=True)]


def erase_all(requests: Sequence[tuple[Index, np.ndarray]]) -> list[np.ndarray]:
    """For each `(index, slots)`, free the slots; give those that were in use."""
    jobs = []
    for index, slots in requests:
        index._free.reserve(index.free_count + len(slots))
        jobs.append(
            (
                *(len(slots), max(len(slots), 1), index.buckets.address, index.bucket_count),
                *(index.id_of_slot.address, address_of(slots)),
                index._free.address + 4 * index.free_count,
            )
        )
    erased = []
    for (index, _), count in zip(requests, kernels.erase.launch(jobs), strict=True):
        index.free_count += count
        index.has_freed |= count > 0
        erased.append(index._free.flat(index.free_count)[index.free_count - count :].copy())
    return erased
