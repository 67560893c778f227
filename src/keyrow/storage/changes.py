"""What changed in a table since a version, for incremental checkpoints and publishing."""

from collections import deque

import numpy as np
import torch

from keyrow.storage.columns import Column, ColumnSpec, First
from keyrow.storage.index import Index

_VERSIONS_KEPT = 1024
# Past the larger of this and the table's size, writing the whole table is cheaper than its changes.
_FEWEST_REMOVALS_KEPT = 1 << 20


class Changes:
    """Stamps each changed row with the current period, and logs removed ids by period.

    A version names the end of a period. It is random rather than counted: after an older
    checkpoint is loaded, the same period comes again with other contents.
    """

    SPEC = ColumnSpec("stamps", 1, torch.int32, First.POLICY)

    def __init__(self, stamps: Column) -> None:
        self.stamps, self.period = stamps, 1
        self.versions: dict[str, int] = {}
        # The same for checkpoints, which need no log: they store the free slots.
        self.saves: dict[str, int] = {}
        self.removals: deque[tuple[int, np.ndarray]] = deque()
        self._removed_count = 0

    @property
    def nbytes(self) -> int:
        return 8 * self._removed_count

    def mark(self, version: str) -> None:
        """End the period and name it."""
        self.versions[version] = self.period
        self.period += 1
        if len(self.versions) > _VERSIONS_KEPT:
            self._forget_before(min(self.versions.values()) + 1)

    def forget(self, version: str) -> None:
        """Drop a version, and the removals that no other needs."""
        self.versions.pop(version, None)
        self._forget_before(min(self.versions.values(), default=self.period))

    def name_last_period(self, save: str) -> None:
        """Note that a checkpoint holds the table as it was when the last period ended."""
        self.saves = dict([*self.saves.items(), (save, self.period - 1)][-_VERSIONS_KEPT:])

    def changed_after(self, period: int, index: Index) -> np.ndarray:
        """The slots in use that changed in a later period."""
        changed = self.stamps.flat(index.extent) > period
        changed[index.free_slots()] = False
        return np.flatnonzero(changed).astype(np.int32)

    def since(self, version: str, index: Index) -> tuple[np.ndarray, np.ndarray] | None:
        """The slots changed and the ids gone since `version`; None if it is unknown or expired."""
        period = self.versions.get(version)
        if period is None:
            return None
        logged = [ids for when, ids in self.removals if when > period]
        removed = np.unique(np.concatenate([np.empty(0, np.int64), *logged]))
        return self.changed_after(period, index), removed[index.find(removed) < 0]

    def stamp(self, slots: np.ndarray) -> None:
        """Note that the slots that are not negative have changed."""
        self.stamps.flat(self.stamps.reserved)[slots[slots >= 0]] = self.period

    def log_removal(self, ids: np.ndarray, table_size: int, period: int | None = None) -> None:
        """Note removed ids. When the log overflows, the oldest versions expire."""
        if not self.versions or not len(ids):
            return
        self.removals.append((self.period if period is None else period, ids))
        self._removed_count += len(ids)
        while self._removed_count > max(table_size, _FEWEST_REMOVALS_KEPT):
            self._forget_before(self.removals[0][0])

    def _forget_before(self, period: int) -> None:
        self.versions = {name: end for name, end in self.versions.items() if end >= period}
        while self.removals and self.removals[0][0] <= period:
            self._removed_count -= len(self.removals.popleft()[1])
