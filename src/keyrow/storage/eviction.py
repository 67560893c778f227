"""Which rows leave when a table is over its capacity."""

import numpy as np
import torch

from keyrow.buffers import address_of
from keyrow.kernels.cpu import eviction as kernels
from keyrow.kernels.cpu.compiler import Job
from keyrow.storage.columns import Column, ColumnSpec, First

POLICIES = ("lru", "lfu")

# A victim is the worst of _SAMPLE rows. In a table of up to _EFFORT rows it is the worst of more,
# as long as a call looks at no more than that many in all. So small tables evict exactly.
_SAMPLE, _EFFORT = 16, 1 << 15
# LFU counts halve after this many uses for each row of capacity, as in TinyLFU.
_USES_PER_ERA, _SHORTEST_ERA = 10, 1000


class Eviction:
    """Recency and frequency for each slot. A row is pinned from its lookup to the next step."""

    SPEC = ColumnSpec("uses", 1, torch.int64, First.POLICY)
    CLOCKS = ("tick", "era", "uses_this_era", "hand", "ticks_this_step")

    def __init__(self, capacity: int, policy: str, uses: Column) -> None:
        self.capacity, self.policy, self.uses = capacity, policy, uses
        self.tick = self.era = self.uses_this_era = self.hand = 0
        self.ticks_this_step = self.pinned = 0

    def begin_call(self, uses: int) -> None:
        """Advance the clocks for a lookup or write of `uses` ids."""
        self.tick += 1
        self.ticks_this_step += 1
        if self.policy == "lfu":
            if self.uses_this_era >= max(_USES_PER_ERA * self.capacity, _SHORTEST_ERA):
                self.era += 1
                self.uses_this_era = 0
            self.uses_this_era += uses

    def unpin_all(self) -> None:
        self.ticks_this_step = self.pinned = 0

    def touch_job(self, slots: np.ndarray, pin: bool) -> Job:
        """The job for `kernels.touch`; add its result to `pinned`."""
        work = len(slots), max(len(slots), 1), self.uses.address, address_of(slots)
        return *work, self.tick, self.ticks_this_step, self.era, pin

    def victims_job(self, victims: np.ndarray, extent: int) -> Job:
        """The job for `kernels.choose_victims`; its result is the new `hand`."""
        stride = -(-extent // max(_SAMPLE, _EFFORT // len(victims) if extent <= _EFFORT else 0))
        work = len(victims), len(victims), self.uses.address, extent, self.hand % stride, stride
        clocks = self.tick, self.ticks_this_step, self.era
        return *work, *clocks, self.policy == "lfu", address_of(victims)

    def count_pinned(self, slots: np.ndarray) -> int:
        """How many of these distinct slots are pinned."""
        if not self.ticks_this_step:
            return 0
        clocks = self.tick, self.ticks_this_step
        return kernels.count_pinned(len(slots), self.uses.address, slots, *clocks)

    def counts(self, slots: np.ndarray | slice) -> np.ndarray:
        """How often each slot was used, as last written down."""
        return self.uses.flat(self.uses.reserved)[slots] >> kernels.COUNT_SHIFT & kernels.MAX_COUNT

    def rebuild(self, extent: int, used: np.ndarray, free: np.ndarray) -> None:
        """Make the uses agree with an index that was built anew."""
        uses = self.uses.flat(self.uses.reserved)
        uses[:extent][self.counts(slice(extent)) == 0] |= 1 << kernels.COUNT_SHIFT  # zero is free
        uses[free] = uses[extent:] = 0
        self.pinned = self.count_pinned(used)

    def forget(self, slots: np.ndarray) -> None:
        """Mark slots as free."""
        self.pinned -= self.count_pinned(slots)
        self.uses.flat(self.uses.reserved)[slots] = 0
