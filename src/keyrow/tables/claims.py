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
    """A `with` block that may change some tables, and read others: all, for None.

    One thread's claims nest freely.
    """

    __slots__ = ("_signals", "changed", "is_long", "read", "thread")

    def __init__(
        self, changed: Collection[object], read: Collection[object] | None, is_long: bool = False
    ) -> None:
        self.changed, self.read, self.is_long = changed, read, is_long
        self.thread = threading.get_ident()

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
            self.changed, self.read, self.is_long = (), self.changed, True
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
        if any(_clash(self, claim) for claim in _active):
            return False
        if any(claim.thread == self.thread for claim in _active):
            return True  # those ahead may be waiting for this very thread
        # First come, first served, so that readers cannot starve a writer. But a claim that waits
        # for a save would pass that wait on to tables which the save does not cover.
        return not any(
            _clash(self, ahead) and not any(c.is_long and _clash(ahead, c) for c in _active)
            for ahead in _waiting[: _waiting.index(self)]
        )


def _clash(first: Claim, second: Claim) -> bool:
    return first.thread != second.thread and any(
        one.changed and (other.read is None or set(one.changed) & {*other.read, *other.changed})
        for one, other in ((first, second), (second, first))
    )


def reading(tables: Collection[object]) -> Claim:
    """Keep these tables as they are, for a moment."""
    return Claim((), tables)


def freezing(tables: Collection[object]) -> Claim:
    """Keep these tables as they are, for as long as it takes to write them to a disk."""
    return Claim((), tables, is_long=True)


def changing(tables: Collection[object], reading: Collection[object] = ()) -> Claim:
    """Have these tables alone. No I/O belongs in the block."""
    return Claim(tables, reading)


@contextmanager
def _between_changes() -> Iterator[None]:
    global _lock, _turns
    parent = os.getpid()
    with Claim((), None):
        yield
        if os.getpid() != parent:
            _turns = threading.Condition(_lock := threading.RLock())
            _active[:] = [claim for claim in _active if claim.thread == threading.get_ident()]
            _waiting.clear()


_lock = threading.RLock()
_turns = threading.Condition(_lock)
_active: list[Claim] = []
_waiting: list[Claim] = []

forking.guard(forking.Stage.TABLES, _between_changes)
