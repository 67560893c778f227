"""Take back a change of which ids a storage holds, if an exception cuts it short.

Inserting and erasing only move slots between the index and the free stack: the ids and rows that
were there stay where they lie. So the old extent and free stack are enough to rebuild the rest.
Noting them costs next to nothing, and only a failure pays for the rebuilding.
"""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from keyrow.errors import UsageError

if TYPE_CHECKING:
    from keyrow.storage.storage import Storage


class all_or_nothing:
    """A block that may add so many ids to each storage, and erase any. It starts by making room.

    After an exception, each storage has the ids, rows and counters that it had. The uses of its
    ids may have been counted. Rows that were there may be overwritten only as the last act.
    """

    __slots__ = ("_savepoints",)

    def __init__(self, additions: Iterable[tuple["Storage", int]]) -> None:
        self._savepoints: list[tuple[Any, ...]] = []
        for storage, added in additions:
            index, reusable = storage.index, None
            if added:
                storage.reserve(added)
                if index.free_count:  # erasing will push other slots where these lie
                    reusable = index.free_slots(max(index.free_count - added, 0))
            counters = storage.inserts, storage.evictions, storage.expiries, storage.refusals
            self._savepoints.append((storage, index.extent, index.free_count, reusable, counters))

    def __enter__(self) -> None:
        pass

    def __exit__(self, failure: object, *_: object) -> None:
        for storage, *savepoint in self._savepoints if failure else ():
            storage.layout = storage.revision = object()
            try:
                _restore(storage, *savepoint)
            except Exception as error:
                storage.index = _LostIndex(repr(error))


def _restore(
    storage: "Storage",
    extent: int,
    free_count: int,
    reusable: np.ndarray | None,
    counters: tuple[int, ...],
) -> None:
    storage.inserts, storage.evictions, storage.expiries, storage.refusals = counters
    storage.index.free_count = free_count
    free = storage.index.free_slots()
    if reusable is not None:
        free[free_count - len(reusable) :] = reusable
    storage.rebuild(extent, free)


class _LostIndex:
    """Takes the place of an index that could not be rebuilt, so that nothing trusts or saves it."""

    def __init__(self, cause: str) -> None:
        self._cause = cause

    def __getattr__(self, _: str) -> Any:
        self.__len__()

    def __len__(self) -> NoReturn:
        raise UsageError(
            "this table was interrupted in the middle of a change, and taking the change back "
            f"failed with {self._cause}; load its last checkpoint"
        )
