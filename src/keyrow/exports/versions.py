"""The versions in an export's folder: find one while they come and go, and remove the old ones."""

import errno
import os
import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from keyrow.checkpoint import manifest as checkpoints
from keyrow.disk import durable
from keyrow.disk.manifests import partial_of
from keyrow.errors import MissingFileError, StorageError
from keyrow.exports.manifest import NAME, PART_NAME, Manifest, path_of

T = TypeVar("T")


def numbers_in(folder: Path) -> list[int]:
    """The versions that have a manifest, rising."""
    return sorted(int(match[1]) for match in map(NAME.fullmatch, _names_in(folder)) if match)


def is_in(folder: Path) -> bool:
    """Whether keyrow has exported here, or begun to."""
    return any(NAME.fullmatch(name) or PART_NAME.fullmatch(name) for name in _names_in(folder))


def open_version(folder: Path, number: int | None, use: Callable[[Manifest], T]) -> T:
    """`use` a version's manifest, by default the newest's. Readers take no lock.

    So an exporter may remove that version meanwhile, and then this starts over.
    """
    while True:
        seen = _names_in(folder)
        try:
            return use(Manifest.read(folder, _chosen(folder, number)))
        except OSError as error:
            is_missing = isinstance(error, MissingFileError) or error.errno == errno.ENOENT
            if not is_missing or seen == _names_in(folder):
                raise


def prune(folder: Path, keep: int) -> None:
    """Under the folder's lock, remove all but the newest versions, and what crashes have left.

    A version whose manifest is damaged does not count.
    Nothing that keyrow did not write is touched.
    """
    numbers, kept, is_any_damaged = numbers_in(folder), list[Manifest](), False
    older = numbers.copy()
    while older and len(kept) < keep:
        try:
            kept.append(Manifest.read(folder, older.pop()))
        except StorageError:
            is_any_damaged = True
    for number in older:
        path_of(folder, number).unlink()
    partial_of(path_of(folder, max(numbers, default=0) + 1)).unlink(missing_ok=True)
    if is_any_damaged:
        return  # it may yet be restored, and nobody knows which files it needs
    needed = {file.part for manifest in kept for file in manifest.files}
    if unneeded := list(filter(PART_NAME.fullmatch, _names_in(folder) - needed)):
        durable.sync_folder(folder)  # until then, a power cut may bring their manifests back
        for name in unneeded:
            remove(folder / name)


def remove(part: Path) -> None:
    """Remove a file or a folder, if it can be. A later export tries again."""
    shutil.rmtree(part, ignore_errors=True)
    with suppress(OSError):
        part.unlink()


def _chosen(folder: Path, number: int | None) -> int:
    if not (numbers := numbers_in(folder)):
        cause = "it holds no finished version" if folder.is_dir() else "there is no such folder"
        if checkpoints.is_in(folder):
            cause = "it is a checkpoint. Read it with keyrow.load, and then call keyrow.export"
        raise MissingFileError(f"there is no export at {folder}: {cause}")
    if number is not None and number not in numbers:
        raise MissingFileError(
            f"there is no {path_of(folder, number)}; the folder keeps the versions {numbers}"
        )
    return numbers[-1] if number is None else number


def _names_in(folder: Path) -> set[str]:
    with durable.storage_errors("read", folder), suppress(FileNotFoundError, NotADirectoryError):
        return set(os.listdir(folder))
    return set()
