"""Claims on tables: many threads may read a table together, or one may change it.

Growth moves a table's memory, so a kernel must not read while another thread inserts. A claim
names all the tables that it needs and gets them at once. So it costs the same for any number of
tables, cannot be taken in the wrong order, and holds nothing while it waits.

Signal handlers wait for the end of a claim, and a fork waits for the claims that change tables. So
nobody ever sees a change half made. What happens after an exception is in `rollback`.
"""

import os
import threading
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Self

from keyrow import forking, signals

# How often a claim that waits looks for signals.
_PATIENCE_S = 0.05


class Claim:
    """A `with` block over some tables, or over all for None. One thread's claims nest freely."""

    __slots__ = ("_changes", "_is_long", "_signals", "_tables", "_thread")

    def __init__(self, tables: Collection[object] | None, changes: bool, is_long: bool) -> None:
        self._tables, self._changes, self._is_long = tables, changes, is_long
        self._thread = threading.get_ident()

    def __enter__(self) -> Self:
        while True:
            self._signals, has_begun = signals.deferred().__enter__(), False
            try:
                with _lock:
                    if has_begun := not (_active or _waiting) or self._await_turn():
                        _active.append(self)
                        return self
            finally:
                if not has_begun:
                    self._signals.__exit__()

    def __exit__(self, *_: object) -> None:
        with _lock:
            _active.remove(self)
            if _waiting:
                _turns.notify_all()
        self._signals.__exit__()

    def freeze(self) -> None:
        """Go on as `freezing` does, and let no change come between."""
        with _lock:
            self._changes, self._is_long = False, True
            _turns.notify_all()

    def _await_turn(self) -> bool:
        """False if a signal came first, whose handler should not have to wait as well."""
        _waiting.append(self)
        try:
            while not self._may_begin():
                if self._signals.pending:
                    return False
                _turns.wait(_PATIENCE_S)
            return True
        finally:
            _waiting.remove(self)
            _turns.notify_all()

    def _may_begin(self) -> bool:
        if any(map(self._excludes, _active)):
            return False
        if any(claim._thread == self._thread for claim in _active):
            return True  # those ahead may be waiting for this very thread
        # First come, first served, so that readers cannot starve a writer. But a claim that waits
        # for a save would pass that wait on to tables which the save does not cover.
        return not any(
            self._excludes(ahead) and not any(c._is_long and ahead._excludes(c) for c in _active)
            for ahead in _waiting[: _waiting.index(self)]
        )

    def _excludes(self, other: "Claim") -> bool:
        if self._thread == other._thread or not (self._changes or other._changes):
            return False
        if self._tables is None or other._tables is None:
            return True
        return not set(self._tables).isdisjoint(other._tables)


def reading(tables: Collection[object]) -> Claim:
    """Keep these tables as they are, for a moment."""
    return Claim(tables, False, False)


def freezing(tables: Collection[object]) -> Claim:
    """Keep these tables as they are, for as long as it takes to write them to a disk."""
    return Claim(tables, False, True)


def changing(tables: Collection[object]) -> Claim:
    """Have these tables alone. No I/O belongs in the block."""
    return Claim(tables, True, False)


@contextmanager
def _between_changes() -> Iterator[None]:
    global _lock, _turns
    parent = os.getpid()
    with Claim(None, False, False):
        yield
        if os.getpid() != parent:
            _turns = threading.Condition(_lock := threading.RLock())
            _active[:] = [claim for claim in _active if claim._thread == threading.get_ident()]
            _waiting.clear()


_lock = threading.RLock()
_turns = threading.Condition(_lock)
_active: list[Claim] = []
_waiting: list[Claim] = []

forking.guard(forking.Stage.TABLES, _between_changes)
