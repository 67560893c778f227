"""Run a generator ahead of its consumer, in a thread."""

import atexit
import os
import queue
import threading
from collections.abc import Generator
from contextlib import closing
from typing import Any, TypeVar

T = TypeVar("T")

_running: set["_Producer"] = set()


def ahead(items: Generator[T, None, None], depth: int) -> Generator[T, None, None]:
    """The same items, of which up to `depth` are made early. Errors arrive in their turn.

    Closing or dropping the result ends the thread and closes `items`.
    """
    if not depth:
        yield from items
        return
    producer = _Producer(items, depth)
    try:
        while not isinstance(made := producer.made.get(), BaseException):
            producer.room.release()
            yield made.pop()
        if not isinstance(made, StopIteration):
            raise made
    finally:
        producer.stop()


class _Producer(threading.Thread):
    def __init__(self, items: Generator[Any, None, None], depth: int) -> None:
        super().__init__(name="keyrow-loader", daemon=True)
        # An item travels in a list that its taker empties, so nothing here keeps it alive.
        self.made: queue.SimpleQueue[list[Any] | BaseException] = queue.SimpleQueue()
        self.room = threading.Semaphore(depth)
        self._items, self._stopped = items, False
        _running.add(self)
        self.start()

    def run(self) -> None:
        try:
            with closing(self._items):
                while self.room.acquire() and not self._stopped:
                    self.made.put([next(self._items)])
        except BaseException as error:
            self.made.put(error)

    def stop(self) -> None:
        if self in _running:
            _running.discard(self)
            self._stopped = True
            self.room.release()
            # Wakes a thread that waits for this one.
            self.made.put(StopIteration())
            if self is not threading.current_thread():
                self.join()


@atexit.register
def _stop_all() -> None:
    """A thread that is inside Arrow when the interpreter ends would abort the process."""
    for producer in list(_running):
        producer.stop()


os.register_at_fork(after_in_child=_running.clear)
