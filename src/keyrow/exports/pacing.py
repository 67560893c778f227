"""Let a refresh hold the interpreter only briefly at a time.

A call gives up the GIL in each kernel and each torch op, and may then wait 5 ms to get it back from
a thread that runs Python. So a refresh works in short spells, far enough apart that a call seldom
meets two.
"""

import time
from collections.abc import Callable
from typing import Any

# Called between small pieces of work.
Pause = Callable[[], None]

_SPELL_S, _REST_S = 50e-6, 1e-3
# Or a model with very many Python objects would take twenty times as long as its copying does.
_MOST_REST_S = 1.0


def never() -> None:
    """The pause of work that disturbs nobody."""


def paced() -> Pause:
    """A pause that rests whenever a spell is over, until it has rested enough."""
    deadline, rested = time.perf_counter() + _SPELL_S, 0.0

    def pause() -> None:
        nonlocal deadline, rested
        if rested < _MOST_REST_S and (start := time.perf_counter()) > deadline:
            time.sleep(_REST_S)
            rested += time.perf_counter() - start
            deadline = time.perf_counter() + _SPELL_S

    return pause


class PausingMemo(dict[int, Any]):
    """A memo for `copy.deepcopy`, which asks it for every object."""

    def __init__(self, pause: Pause) -> None:
        self._pause = pause

    def get(self, *args: Any) -> Any:
        self._pause()
        return super().get(*args)
