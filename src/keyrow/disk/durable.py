"""What it takes to replace a file so that no crash can leave half of it."""

import contextlib
import errno
import fcntl
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from keyrow import signals
from keyrow.errors import InvalidTypeError, InvalidValueError, KeyrowError, StorageError

_RETRY_S = 0.01


def local_path(path: Any) -> Path:
    """A user's path, made absolute so that it survives a change of directory."""
    if not isinstance(path, str | os.PathLike):
        raise InvalidTypeError(f"path must be a string or a Path, not {type(path).__name__}")
    if not str(path) or "://" in str(path):
        raise InvalidValueError(f"path must be a folder on a mounted file system, not {path!r}")
    return Path(path).expanduser().absolute()


@contextlib.contextmanager
def storage_errors(verb: str, path: Path) -> Iterator[None]:
    """Turn the system's errors into a `StorageError` that names the file and keeps `errno`."""
    try:
        yield
    except OSError as error:
        if isinstance(error, KeyrowError):
            raise
        advice = "; raise the limit with ulimit -n" * (error.errno == errno.EMFILE)
        failure = StorageError(f"cannot {verb} {path}: {error.strerror or error}{advice}")
        failure.errno = error.errno
        raise failure from error


def make_folder(folder: Path) -> bool:
    """Make a folder and its parents, not yet synced; false if it was there."""
    if not folder.exists():  # asked first, since another rank may make it between two looks
        make_folder(folder.parent)
        folder.mkdir(exist_ok=True)
        return True
    if not folder.is_dir():
        raise StorageError(f"{folder} is a file, and a folder is needed; choose another path")
    return False


def sync_parents(folder: Path) -> None:
    """Make the way to a folder survive a power cut. Whoever made it may not have synced it."""
    folder = folder.resolve()
    while not folder.is_mount():
        folder = folder.parent
        # A folder that we may only pass through cannot be opened, and is not one that we made.
        with contextlib.suppress(PermissionError):
            sync_folder(folder)


def sync_folder(folder: Path) -> None:
    """Make the names in a folder survive a power cut."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def lock(descriptor: int, *, shared: bool = False, wait: bool = True) -> bool:
    """Take an advisory lock, which dies with its process; false if it was not to be had.

    Some network file systems have no locks. Nothing that is stored depends on one.
    """
    mode = fcntl.LOCK_SH if shared else fcntl.LOCK_EX
    while True:
        try:
            fcntl.flock(descriptor, mode | fcntl.LOCK_NB)
        except OSError as error:
            if not (wait and isinstance(error, BlockingIOError)):
                return False
        else:
            return True
        signals.allow_ctrl_c()  # which could not end a wait inside the system
        time.sleep(_RETRY_S)


@contextlib.contextmanager
def locked(folder: Path, *, shared: bool) -> Iterator[None]:
    """Hold a folder's lock: readers share it, and a writer has it alone."""
    with storage_errors("open", folder):
        descriptor = os.open(folder, os.O_RDONLY)
    with contextlib.ExitStack() as stack:
        stack.callback(os.close, descriptor)
        if lock(descriptor, shared=shared):
            # Closing is not enough: a child forked meanwhile has a copy of the descriptor.
            stack.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)
        yield
