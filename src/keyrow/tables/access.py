"""The lock that lets threads read tables together, or one thread change them.

Growth moves a table's memory, so a kernel must not read while another thread inserts. One lock for
all tables costs a step the same however many it has, and cannot be taken in the wrong order.
"""

import os
import threading


class _Reading:
    """Not reentrant, except within `changing`."""

    def __enter__(self) -> None:
        if _state.writer != threading.get_ident():
            with _state.turn, _state.counting:
                _state.readers += 1

    def __exit__(self, *_: object) -> None:
        if _state.writer != threading.get_ident():
            with _state.counting:
                _state.readers -= 1
                if _state.is_awaited:
                    _state.idle.notify()


class _Changing:
    """Reentrant. Holding the turn while it waits keeps new readers from starving it."""

    def __enter__(self) -> None:
        _state.turn.acquire()
        try:
            if _state.readers:
                with _state.counting:
                    _state.is_awaited = True
                    _state.idle.wait_for(lambda: not _state.readers)
                    _state.is_awaited = False
        except BaseException:
            _state.turn.release()
            raise
        _state.writer = threading.get_ident()
        _state.depth += 1

    def __exit__(self, *_: object) -> None:
        _state.depth -= 1
        if not _state.depth:
            _state.writer = None
        _state.turn.release()


class _State:
    def __init__(self) -> None:
        self.turn = threading.RLock()
        self.counting = threading.Lock()
        self.idle, self.is_awaited = threading.Condition(self.counting), False
        self.writer: int | None = None
        self.readers = self.depth = 0


def _start_afresh() -> None:
    """The threads that held the lock do not exist in a forked child."""
    global _state
    _state = _State()


_state = _State()
os.register_at_fork(after_in_child=_start_afresh)

reading, changing = _Reading(), _Changing()
