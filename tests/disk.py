"""A model of a disk that loses, in a power cut, any of what was not synced.

It looks at the real folder around each `os` call, so it also sees what file objects write.
"""

import contextlib
import itertools
import os
import shutil
import stat
from collections import defaultdict

import pytest

SYNCS = ("fsync", "fdatasync")
CALLS = (*SYNCS, "mkdir", "write", "pwrite", "replace", "rename", "link", "unlink", "rmdir")


class Killed(BaseException):
    """The process is dead: no call of its reaches the disk any more."""


class Disk:
    """Records what happens below `root`. What is there at the start counts as synced.

    `log` has `(inode, change)`. A change is a file's new bytes, the names in a folder that one call
    changed, each with its inode or None, or else None for a sync.
    """

    def __init__(self, root):
        self._root, self.log, self.names = root, [], {}
        self._contents, self._held = {}, []
        self._top = self._look(root)
        self._start = dict(self._contents)
        self.log.clear()

    def close(self):
        for descriptor in self._held:
            os.close(descriptor)

    @contextlib.contextmanager
    def recording(self, kill_after=None):
        """With `kill_after`, the block dies at the first sync that follows a call of that name."""
        called = set()

        def watched(name, call):
            def wrapped(*args, **kwargs):
                if Killed in called or (name in SYNCS and kill_after in called):
                    called.add(Killed)
                    raise Killed
                called.add(name)
                self._look(self._root)
                result = call(*args, **kwargs)
                self._look(self._root)
                if name in SYNCS and (inode := os.fstat(args[0]).st_ino) in self._contents:
                    self.log.append((inode, None))
                return result

            return wrapped

        with pytest.MonkeyPatch.context() as patch:
            for name in CALLS:
                if hasattr(os, name):
                    patch.setattr(os, name, watched(name, getattr(os, name)))
            with pytest.raises(Killed) if kill_after else contextlib.nullcontext():
                yield
        self._look(self._root)

    def images(self, log):
        """Every tree that a power cut may leave after `log`: bytes, or pairs of name and tree."""
        synced, pending = dict(self._start), defaultdict(list)
        for inode, change in log:
            if change is not None:
                pending[inode].append(change)
            elif changes := pending.pop(inode, None):
                is_file = isinstance(changes[-1], bytes)
                synced[inode] = changes[-1] if is_file else _apply(synced.get(inode, {}), changes)

        def trees_of(inode):
            changes = pending[inode]
            if isinstance(self._contents[inode], bytes):
                # As it was synced, half way through its writes, or whole.
                return {synced.get(inode, b""), *changes[len(changes) // 2 :][:1], *changes[-1:]}
            trees = set()
            for kept in itertools.product([False, True], repeat=len(changes)):
                entries = _apply(synced.get(inode, {}), itertools.compress(changes, kept))
                for children in itertools.product(*map(trees_of, entries.values())):
                    trees.add(frozenset(zip(entries, children, strict=True)))
            return trees

        return trees_of(self._top)

    def _look(self, path):
        status = path.stat()
        inode = status.st_ino
        if inode not in self._contents:
            self._held.append(os.open(path, os.O_RDONLY))  # so that its number is not used again
            self.names[inode] = str(path.relative_to(self._root))
        if stat.S_ISDIR(status.st_mode):
            old = self._contents.get(inode, {})
            new = {child.name: self._look(child) for child in path.iterdir()}
            change = {name: new.get(name) for name in old | new if old.get(name) != new.get(name)}
        else:
            old, new = self._contents.get(inode, b""), path.read_bytes()
            change = new
        self._contents[inode] = new
        if new != old:
            self.log.append((inode, change))
        return inode


def _apply(entries, changes):
    for change in changes:
        entries = entries | change
    return {name: inode for name, inode in entries.items() if inode is not None}


def restore(image, path):
    """Put one of `Disk.images` at `path`."""
    if isinstance(image, bytes):
        path.write_bytes(image)
        return
    if path.exists():
        shutil.rmtree(path)
    path.mkdir()
    for name, child in image:
        restore(child, path / name)
