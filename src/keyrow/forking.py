"""Make `os.fork` wait until no other thread is in the middle of a change.

The child has only the thread that forked, so nobody would finish such a change or free its lock.
"""

import os
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from enum import IntEnum
from typing import Any

from keyrow import signals


class Stage(IntEnum):
    """The order in which a fork waits. Whoever holds one of these may need a later one."""

    WATCHED, TABLES, NUMBA, LLVM = range(4)


_watched: "weakref.WeakKeyDictionary[Any, tuple[Any, Any]]" = weakref.WeakKeyDictionary()
_watched_lock = threading.RLock()
_guards: dict[Stage, Callable[[], AbstractContextManager[Any]]] = {}
_forks: dict[int, ExitStack] = {}


def guard(stage: Stage, around_fork: Callable[[], AbstractContextManager[Any]]) -> None:
    """Enter `around_fork()` before each fork, and leave it in both processes."""
    _guards[stage] = around_fork


def watch(owner: object, lock: Any, in_child: Callable[[Any], None] | None = None) -> None:
    """While `owner` lives, hold `lock` across each fork. A child then calls `in_child(owner)`."""
    with _watched_lock:
        _watched[owner] = lock, in_child


@contextmanager
def _holding_watched() -> Iterator[None]:
    parent = os.getpid()
    with _watched_lock, ExitStack() as locks:
        held = list(_watched.items())
        for _, (lock, _) in held:
            locks.enter_context(lock)
        yield
    for owner, (_, in_child) in held:
        if in_child and os.getpid() != parent:
            in_child(owner)


def _before_fork() -> None:
    stack = _forks[threading.get_ident()] = ExitStack()
    stack.enter_context(signals.deferred())
    for stage in Stage:
        if stage in _guards:
            stack.enter_context(_guards[stage]())


def _after_fork() -> None:
    _forks.pop(threading.get_ident()).close()


guard(Stage.WATCHED, _holding_watched)
os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork)
