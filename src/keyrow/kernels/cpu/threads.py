"""The one place that fans work out to threads.

Work runs on torch's own OpenMP team. A second pool would fight it for the cores, because the
team spins for a while after each torch op.
"""

import ctypes
import os
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

import torch

from keyrow import torch_private

Entry = ctypes.CFUNCTYPE(None, ctypes.c_void_p)

_FORKED_WITHOUT_EXEC = 0x40
_MAIN_THREAD = threading.main_thread().ident


def _born_of_fork() -> bool:
    """Whether the fork came before this import, where no at-fork hook could see it."""
    try:
        flags = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6]
    except OSError:
        return False
    return bool(int(flags) & _FORKED_WITHOUT_EXEC)


def _note_fork() -> None:
    global _forked
    _forked = True


_forked = _born_of_fork()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)


class training:
    """A block whose launches fan out from any thread: some trainers loop outside the main one."""

    def __enter__(self) -> None:
        _local.depth += 1

    def __exit__(self, *_: object) -> None:
        _local.depth -= 1


class _Local(threading.local):
    depth = 0


_local = _Local()


def available() -> int:
    """How many threads a launch from here uses, if it uses more than one.

    A forked child has lost the team's threads and would wait for them for ever. Outside `training`,
    other threads stay serial: a loader should leave the cores to the step, and a web server has
    forty threads of its own.
    """
    if _forked or not (_local.depth or threading.get_ident() == _MAIN_THREAD):
        return 1
    return torch.get_num_threads()


def fan_out(entry: Callable[[int], None], work: int, threads: int) -> None:
    """Call the C function `entry(work)` on all `available()` threads at once, without the GIL.

    For a smaller team, OpenMP would end the other threads, and start them again for the next.
    """
    if parallel := _openmp_parallel():
        parallel(entry, work, threads, 0)
    else:
        list(_plain_pool().map(entry, [work] * threads))


@cache
def _openmp_parallel() -> Callable[..., None] | None:
    # Looking the symbol up through torch's library finds the very runtime that torch links.
    parallel = getattr(ctypes.CDLL(torch_private.LIBRARY_PATH), "GOMP_parallel", None)
    if parallel is not None:
        parallel.argtypes = [Entry, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint]
        parallel.restype = None
    return parallel


@cache
def _plain_pool() -> ThreadPoolExecutor:
    """For builds of torch whose OpenMP lacks the GNU entry points."""
    return ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="keyrow")
