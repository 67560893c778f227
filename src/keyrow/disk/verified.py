"""Remember which files are sound, so that an increment need not read all that it builds on.

A file that this process has verified or written is trusted for as long as the file system says
that it is untouched.
"""

import os
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path

from keyrow.disk import durable
from keyrow.disk.tensorfile import TensorReader
from keyrow.errors import MissingFileError, StorageError

# A file's times are coarse, so a change this soon after the one before may leave them as they were.
_COARSEST_CLOCK_NS = 2 * 10**9

_sound: dict[Path, set[object]] = {}


def damage_in(folder: Path, files: Mapping[Path, Callable[[], TensorReader]]) -> str | None:
    """What is wrong with the files that these functions open, if anything.

    The folder's other files are forgotten.
    """
    known, _sound[folder] = _sound.get(folder, set()), set()
    try:
        for path, open_file in files.items():
            identity = _identity(path)
            if identity is None or identity not in known:
                with open_file() as reader:
                    reader.verify_all()
            _sound[folder].add(identity)
    except (StorageError, MissingFileError) as error:
        return str(error)
    return None


def trust(folder: Path, written: list[Path]) -> None:
    """Trust files that were just written, and no others of the folder."""
    _sound[folder] = set()
    for path in written:
        with suppress(OSError):  # then it will be verified
            earlier = time.time_ns() - 2 * _COARSEST_CLOCK_NS
            os.utime(path, ns=(earlier, earlier))  # so that even the very next change shows
            _sound[folder].add(_identity(path))


def _identity(path: Path) -> object | None:
    """What any change to the file will alter; None if it is too early to be sure of that."""
    with durable.storage_errors("read", path):
        status = path.stat()
    if time.time_ns() - status.st_mtime_ns <= _COARSEST_CLOCK_NS:
        return None
    return path, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
