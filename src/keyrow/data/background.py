"""Run a generator ahead of its consumer, in a thread."""

import atexit
import queue
import threading
from collections.abc import Generator
from contextlib import closing
from typing import Any, TypeVar

from keyrow import signals

T = TypeVar("T")


def ahead(items: Generator[T, None, None], depth: int) -> Generator[T, None, None]:
    """The same items, of which up to `depth` are made early. Errors arrive in their turn.

    Closing or dropping the result ends the thread and closes `items`.
    """
    if not depth:
        yield from items
        return
    producer = _Producer(items, depth)
    try:
        with signals.deferred():
            producer.start()
        while not isinstance(made := producer.made.get(), BaseException):
            producer.room.put(True)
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
        # A semaphore, but one whose lock Ctrl-C cannot leave taken.
        self.room: queue.SimpleQueue[bool] = queue.SimpleQueue()
        for _ in range(depth):
            self.room.put(True)
        self._items, self._stopped, self._taker = items, False, threading.current_thread()

    def run(self) -> None:
        try:
            with closing(self._items):
                while self.room.get() and not self._stopped:
                    self.made.put([next(self._items)])
        except BaseException as error:
            self.made.put(error)

    def stop(self) -> None:
        if not self.is_alive():  # also true in a forked child
            return
        self._stopped = True
        self.room.put(True)
        self.made.put(StopIteration())  # wakes a thread that waits for this one
        # The garbage collector may call this in a thread of ours, for which this one is waiting.
        caller = threading.current_thread()
        if caller is self._taker or not caller.name.startswith("keyrow-"):
            self.join()


@atexit.register
def _stop_all() -> None:
    """A thread that is inside Arrow when the interpreter ends would abort the process."""
    for thread in threading.enumerate():
        if isinstance(thread, _Producer):
            thread.stop()
