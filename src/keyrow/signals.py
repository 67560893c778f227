"""Keep signal handlers, and so Ctrl-C, out of code that must not be cut in two.

Python runs a handler between any two bytecodes of the main thread, and a signal mask does not stop
it, since any other thread may take the signal. So for the length of a `deferred` block, each Python
handler is swapped for one that takes a note, and the real ones run when the block ends.
"""

# The wrappers in `signal` spend five times as long on their enums as on the work.
import _signal  # type: ignore[import-not-found]
import ctypes
import os
import signal
import threading
from contextlib import ExitStack
from itertools import compress
from types import FrameType
from typing import Any, Self

_SIGNALS = [int(number) for number in signal.valid_signals()]
_sigaction = ctypes.PyDLL(None).sigaction
# Larger than `struct sigaction` on any system. Its contents are only handed back.
_Action = ctypes.c_char * 256

_outermost: "deferred | None" = None


class deferred:
    """A block after which, and not in which, the signals that come during it are handled.

    Blocks nest. Outside the main thread, where no handler runs, a block does nothing.
    """

    __slots__ = ("handlers", "pending", "thread")

    def __init__(self) -> None:
        self.handlers: dict[int, Any] = {}
        self.pending: dict[int, FrameType | None] = {}

    def __enter__(self) -> Self:
        global _outermost
        if _outermost is not None or threading.get_ident() != threading.main_thread().ident:
            return self
        try:
            for number in compress(_SIGNALS, map(callable, map(_signal.getsignal, _SIGNALS))):
                self.handlers[number] = _signal.getsignal(number)
                _set_handler(number, self._stand_in)
            self.thread, _outermost = threading.get_ident(), self
        except BaseException as error:  # a handler raised before the block began
            self._restore()
            # In a program that embeds Python, `threading` may take the wrong thread for the main.
            if "only works in main thread" not in str(error):
                raise
        return self

    def __exit__(self, *_: object) -> None:
        global _outermost
        if _outermost is not self:
            return
        try:
            _outermost = None
            self._restore()
        except BaseException:  # a handler raised as the block ended
            self._restore()
            raise
        finally:
            if self.pending:
                self._handle_pending()

    def _stand_in(self, number: int, frame: FrameType | None) -> None:
        if _outermost is self:
            self.pending[number] = frame
        else:
            self.handlers[number](number, frame)

    def _restore(self) -> None:
        for number, handler in self.handlers.items():
            if _signal.getsignal(number) == self._stand_in:  # unless the block set its own
                _set_handler(number, handler)

    def _handle_pending(self) -> None:
        """In the order of their coming, and each one even if an earlier one raises."""
        with ExitStack() as handlers:
            while self.pending:
                number, frame = self.pending.popitem()
                handlers.callback(self.handlers[number], number, frame)


def allow_ctrl_c() -> None:
    """Raise a deferred `KeyboardInterrupt` now. Long work calls this where it is safe to give up.

    Other handlers still wait, since they might save, which would need what the work holds.
    """
    block = _outermost
    if (
        block is not None
        and signal.SIGINT in block.pending
        and block.handlers[signal.SIGINT] is signal.default_int_handler
        and block.thread == threading.get_ident()
    ):
        del block.pending[signal.SIGINT]
        raise KeyboardInterrupt


def _set_handler(number: int, handler: Any) -> None:
    """Python would also replace the system's handler, which may be faulthandler's or Polars'."""
    _sigaction(number, None, action := _Action())
    try:
        _signal.signal(number, handler)
    finally:
        _sigaction(number, action, None)


def _leave_to_the_parent() -> None:
    """A forked child is not owed its parent's signals, nor will it end another thread's block."""
    if (block := _outermost) is not None:
        block.pending.clear()
        if block.thread != threading.get_ident():
            block.__exit__()


os.register_at_fork(after_in_child=_leave_to_the_parent)
