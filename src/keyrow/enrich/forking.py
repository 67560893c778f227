"""Keep objects that other threads may be using whole across `os.fork`.

A fork waits for each watched object's lock, so the child sees none of them half changed.
"""

import os
import threading
import weakref
from typing import Any, Protocol


class Forkable(Protocol):
    _lock: Any

    def _after_fork(self) -> None:
        """Forget the parent's threads and connections. Runs in the child, with `_lock` free."""


_watched: "weakref.WeakSet[Forkable]" = weakref.WeakSet()
_registry_lock = threading.Lock()
_held: list[Forkable] = []


def watch(forkable: Forkable) -> None:
    with _registry_lock:
        _watched.add(forkable)


def _hold_all() -> None:
    _registry_lock.acquire()
    for forkable in list(_watched):
        forkable._lock.acquire()
        _held.append(forkable)


def _release_all() -> list[Forkable]:
    held, _held[:] = list(_held), []
    for forkable in held:
        forkable._lock.release()
    _registry_lock.release()
    return held


def _start_child() -> None:
    for forkable in _release_all():
        forkable._after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_hold_all, after_in_parent=_release_all, after_in_child=_start_child)
