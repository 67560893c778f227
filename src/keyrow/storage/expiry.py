"""Which rows leave because nothing has looked them up for too long."""

import numpy as np
import torch

from keyrow.buffers import address_of
from keyrow.kernels.cpu import expiry as kernels
from keyrow.kernels.cpu.compiler import Job
from keyrow.storage.columns import Column, ColumnSpec, First

# With a longer lifetime than this, a row goes round the wheel more than once.
_MOST_SPOKES = 1 << 14


class Expiry:
    """The step of each slot's last lookup, on a timing wheel."""

    SPEC = ColumnSpec("timers", 2, torch.int32, First.POLICY)

    def __init__(self, lifetime: int, timers: Column) -> None:
        self.lifetime, self.timers = lifetime, timers
        self._spokes = min(lifetime + 2, _MOST_SPOKES)
        self._wheel = np.zeros(self._spokes * kernels.LISTS, np.uint32)

    def renew_job(self, slots: np.ndarray, step: int, ages: np.ndarray | None = None) -> Job:
        """The job for `kernels.renew`."""
        work = len(slots), max(len(slots), 1), *self._wheel_at(step)
        return *work, address_of(slots), 0 if ages is None else address_of(ages)

    def turn_job(self, step: int, expired: np.ndarray) -> Job:
        """The job for `kernels.turn`; `expired` has room for every slot."""
        return 1, 1, *self._wheel_at(step), address_of(expired)

    def last_steps(self) -> np.ndarray:
        """The low 32 bits of the step at which each slot was last looked up, in place."""
        return self.timers.flat(self.timers.reserved)[::2].view(np.uint32)

    def rebuild(self, used: np.ndarray, step: int) -> None:
        """Put these slots, and no others, on the wheel. The clock stands at `step`."""
        ages = np.uint32(step % 2**32) - self.last_steps()[used]
        # They may have been saved with a longer lifetime.
        ages = np.minimum(ages, np.uint32(self.lifetime))
        self._wheel[:] = self.timers.flat(self.timers.reserved)[:] = 0
        kernels.renew.launch([self.renew_job(used, step, ages)])

    def _wheel_at(self, step: int) -> tuple[int, ...]:
        return self.timers.address, address_of(self._wheel), self._spokes, step, self.lifetime
