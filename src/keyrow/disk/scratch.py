"""Files that last only as long as their process needs them."""

import os
import shutil
import tempfile
import weakref
from contextlib import suppress
from pathlib import Path
from typing import IO

from keyrow.disk import durable

_PREFIX, _LOCK = "keyrow-spill-", "keyrow-spill.lock"


class ScratchFolder:
    """A subfolder of `parent`, which a process takes when it first needs a file.

    It holds a lock on a file in there, by which others tell it from what a dead process has left.
    The parent is never locked, since a checkpoint or an export in it may be.
    """

    def __init__(self, parent: Path) -> None:
        self.parent = parent
        self._taken: tuple[int, Path] | None = None
        with durable.storage_errors("spill to", parent):
            durable.make_folder(parent)
            tempfile.TemporaryFile(dir=parent).close()
            for folder in parent.glob(f"{_PREFIX}*"):
                _remove_if_abandoned(folder)

    def new_file(self, owner: object) -> tuple[IO[bytes], Path]:
        """An empty file, which is removed with `owner` or with the subfolder."""
        with durable.storage_errors("spill to", self.parent):
            if not (self._taken and self._taken[0] == os.getpid() and self._taken[1].is_dir()):
                self._taken = os.getpid(), self._take()
            descriptor, name = tempfile.mkstemp(".rows", "", self._taken[1])
        file = os.fdopen(descriptor, "r+b", buffering=0)
        weakref.finalize(owner, _remove, os.getpid(), file, Path(name))
        return file, Path(name)

    def _take(self) -> Path:
        durable.make_folder(self.parent)
        folder = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=self.parent))
        lock = (folder / "new").open("wb")
        weakref.finalize(self, _remove, os.getpid(), lock, folder)
        durable.lock(lock.fileno())
        (folder / "new").rename(folder / _LOCK)  # only now, or it would look abandoned
        return folder


def _remove_if_abandoned(folder: Path) -> None:
    """A folder without the lock's file is not keyrow's, and one may be another user's."""
    with suppress(OSError), (folder / _LOCK).open("r+b") as lock:
        if durable.lock(lock.fileno(), wait=False):
            shutil.rmtree(folder)


def _remove(process: int, file: IO[bytes], path: Path) -> None:
    """A forked child leaves its parent's files alone."""
    file.close()
    if os.getpid() == process:
        with suppress(OSError):
            shutil.rmtree(path) if path.is_dir() else path.unlink()
