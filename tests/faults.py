"""Crashes, full disks, signals and lack of memory."""

import contextlib
import itertools
import multiprocessing
import os
import resource
import signal
import sys
import threading

import pytest
import torch

from keyrow.kernels.cpu.compiler import Kernel
from keyrow.storage.columns import Column

DISK_CALLS = ("mkdir", "pwrite", "fsync", "replace", "unlink", "rmdir")


def start_child(work):
    """Run `work` in a forked process."""

    def run():
        torch.set_num_threads(1)  # a forked child has lost OpenMP's threads
        work()

    child = multiprocessing.get_context("fork").Process(target=run)
    child.start()
    return child


def killed_at_call(number, work):
    """Run `work` in a child that gets SIGKILL at its disk call `number`; false if it finished."""
    calls = itertools.count()

    def deadly(call):
        def wrapped(*args, **kwargs):
            if next(calls) == number:
                os.kill(os.getpid(), signal.SIGKILL)
            return call(*args, **kwargs)

        return wrapped

    def run():
        for name in DISK_CALLS:
            setattr(os, name, deadly(getattr(os, name)))
        work()

    child = start_child(run)
    child.join()
    assert child.exitcode in (0, -signal.SIGKILL)
    return child.exitcode != 0


def signalled_at(moment, work, handler=signal.default_int_handler):
    """Run `work` with a SIGINT at keyrow's moment number `moment`; false if it has fewer.

    The moments are those at which Python handles signals: as a function starts, and after one in C.
    """
    moments, handled = itertools.count(), []

    def watch(frame, event, _):
        is_keyrow = frame.f_globals.get("__name__", "").startswith("keyrow.")
        if is_keyrow and event in ("call", "c_return") and next(moments) == moment:
            sys.setprofile(None)
            handled.append(False)
            signal.raise_signal(signal.SIGINT)

    def handle(*arguments):
        handled[0] = True
        handler(*arguments)

    # Only Python's own handler may give up a save, so it is not wrapped.
    installed = handler if handler is signal.default_int_handler else handle
    before = signal.signal(signal.SIGINT, installed)
    # Python only prints a KeyboardInterrupt that falls in a finalizer.
    hook, sys.unraisablehook = sys.unraisablehook, lambda _: handled.append(True)
    try:
        sys.setprofile(watch)
        work()
    except KeyboardInterrupt:
        handled[0] = True
    finally:
        sys.setprofile(None)
        sys.unraisablehook = hook
        left = signal.signal(signal.SIGINT, before)
    assert handled != [False], "the signal was never handled"
    assert left is installed, "the handler was not put back"
    return bool(handled)


def at_every_moment(trial, step=1):
    """Call `trial(0)`, `trial(step)` and so on, until one gives false."""
    assert next(moment for moment in itertools.count(0, step) if not trial(moment)) > step


def failed_at(number, work):
    """Run `work` with a `MemoryError` at its launch or mapping `number`; false if it has fewer."""
    calls = itertools.count()

    def failing(method):
        def wrapped(*args, **kwargs):
            if next(calls) == number:
                raise MemoryError("planted")
            return method(*args, **kwargs)

        return wrapped

    with pytest.MonkeyPatch.context() as patch:
        for kind, name in (Kernel, "launch"), (Column, "__init__"), (Column, "reserve"):
            patch.setattr(kind, name, failing(getattr(kind, name)))
        try:
            work()
        except MemoryError:
            return True
    return False


def finishes(work, patience_s=60):
    """Whether `work` ends in another thread while this one waits."""
    done = threading.Event()
    threading.Thread(target=lambda: (work(), done.set()), daemon=True).start()
    return done.wait(patience_s)


@contextlib.contextmanager
def file_size_limit(size):
    """Make the system refuse to write any file past `size` bytes, as a full disk does."""
    soft, hard = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, hard))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, (soft, hard))


def flip_byte(path, position):
    data = bytearray(path.read_bytes())
    data[position] ^= 0x01
    path.write_bytes(data)
