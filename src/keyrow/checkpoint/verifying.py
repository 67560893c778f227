"""Find damage in a chain of saves before an increment builds on it.

Reading the whole chain each time would make an increment as slow as a full save. So a file that
this process has verified is trusted for as long as the file system says that it is untouched.
"""

import time
from pathlib import Path

from keyrow.checkpoint.manifest import Save
from keyrow.disk import durable
from keyrow.errors import StorageError

# A file's times are coarse, so a change this soon after the one before may leave them as they were.
_COARSEST_CLOCK_NS = 2 * 10**9

_sound: dict[Path, set[tuple[object, ...]]] = {}


def damage_in(folder: Path, chain: list[Save], rank: int, world_size: int) -> str | None:
    """What is wrong with this rank's share of the chain's files, if anything."""
    known, _sound[folder] = _sound.get(folder, set()), set()
    try:
        for save in chain:
            for file in sorted(save.files)[rank::world_size]:
                _verify(folder, save, file, known)
    except StorageError as error:
        return str(error)
    return None


def _verify(folder: Path, save: Save, file: str, known: set[tuple[object, ...]]) -> None:
    path = folder / save.name / file
    with durable.storage_errors("read", path):
        status = path.stat()
    has_settled = time.time_ns() - status.st_ctime_ns > _COARSEST_CLOCK_NS
    identity = path, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
    if identity not in known:
        with save.open(folder, file) as reader:
            reader.verify_all()
    if has_settled:
        _sound[folder].add(identity)
