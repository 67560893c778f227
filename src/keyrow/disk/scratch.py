"""Files that last only as long as their process needs them."""

import os
import shutil
import tempfile
import weakref
from contextlib import suppress
from pathlib import Path
from typing import IO

from keyrow.disk import durable

_PREFIX, _LOCK = "keyrow-spill-", "lock"


class ScratchFolder:
    """A subfolder of `parent`, which a process takes when it first needs a file.

    It holds a lock on a file in there, by which others tell it from what a dead process has left.
    """

    def __init__(self, parent: Path) -> None:
        self.parent = parent
        self._taken: tuple[int, Path] | None = None
        with durable.storage_errors("spill to", parent):
            durable.make_folder(parent)
            tempfile.TemporaryFile(dir=parent).close()
            with durable.locked(parent, shared=False):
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
        with durable.locked(self.parent, shared=False):  # until then, it would look abandoned
            folder = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=self.parent))
            lock = (folder / _LOCK).open("wb")
            durable.lock(lock.fileno())
        weakref.finalize(self, _remove, os.getpid(), lock, folder)
        return folder


def _remove_if_abandoned(folder: Path) -> None:
    with suppress(OSError), (folder / _LOCK).open("ab") as lock:  # it may be another user's
        if durable.lock(lock.fileno(), wait=False):
            shutil.rmtree(folder)


def _remove(process: int, file: IO[bytes], path: Path) -> None:
    """A forked child leaves its parent's files alone."""
    file.close()
    if os.getpid() == process:
        with suppress(OSError):
            shutil.rmtree(path) if path.is_dir() else path.unlink()
