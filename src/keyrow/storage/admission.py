"""The waiting room for ids that have not yet been seen often enough to get a row."""

import numpy as np

from keyrow.kernels.cpu.eviction import MAX_COUNT
from keyrow.kernels.cpu.index import DECLINED
from keyrow.storage.storage import Placement, Storage, evict_all, place_all

MOST_OCCURRENCES = MAX_COUNT


class Admission:
    """Counts exactly, in a storage without rows. When that is full, the longest unseen id goes."""

    def __init__(self, occurrences: int, max_waiting: int) -> None:
        self.occurrences, self.max_waiting = occurrences, max_waiting
        self.room = Storage([], capacity=max_waiting)

    def screen(self, placement: Placement) -> tuple[Placement, np.ndarray, np.ndarray]:
        """Count the missing ids and decline those that fall short.

        Gives the placement for the rest, and what `settle` needs: their positions and seats. The
        caller has made room for the missing ids in `room`.
        """
        room = self.room
        assert room.eviction is not None
        positions = np.flatnonzero(placement.slots < 0)
        ids = placement.ids[positions]
        seats = room.index.find(ids)
        place_all([Placement(room, ids, seats, int(np.count_nonzero(seats < 0)))], pin=False)
        ready = room.eviction.counts(seats) >= self.occurrences
        placement.slots[positions[~ready]] = DECLINED
        positions = positions[ready]
        return placement._replace(missing=len(positions)), positions, seats[ready]

    def settle(self, placement: Placement, positions: np.ndarray, seats: np.ndarray) -> None:
        """Free the seats of the ids that got a row. Those that were refused keep their counts."""
        self.room.release(self.room.index.erase(seats[placement.slots[positions] >= 0]))
        # A call's own ids are never its victims, and this one may have brought more than fit.
        assert self.room.eviction is not None
        self.room.eviction.begin_call(0)
        evict_all([self.room])
