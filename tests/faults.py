"""Crashes and full disks, for the tests of everything that keyrow stores."""

import contextlib
import itertools
import multiprocessing
import os
import resource
import signal

import torch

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
