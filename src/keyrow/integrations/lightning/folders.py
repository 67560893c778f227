"""The folder `<name>.ckpt.keyrow`, which holds the tables that its `.ckpt` file cannot.

The folder is written first, and the file names the save in it. The two cannot be replaced at once,
so an old folder is set aside until its file is gone, under a name that tells which file that is.
"""

import glob
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from torch import nn

from keyrow.checkpoint.job import TrainingJob
from keyrow.checkpoint.reading import Checkpoint
from keyrow.checkpoint.saving import save_job
from keyrow.disk import durable
from keyrow.errors import FormatError, InvalidValueError, MissingFileError

_FOLDER, _ASIDE = ".keyrow", ".keyrow.old-"


def require_local(path: Any) -> Path:
    if not _is_local(path):
        raise InvalidValueError(
            "the tables of this checkpoint are in a folder beside its file, so it needs a path on "
            f"a mounted file system, not {path!r}. Work there, and copy the file with its folder."
        )
    return durable.local_path(path)


def save(path: Any, model: nn.Module) -> str:
    """Write the folder of the file `path`, on all ranks, and give the name of the save."""
    folder, job = _folder_of(require_local(path)), TrainingJob(model, (), None)
    job.meet("checkpoint")
    job.peers.agree(lambda: set_aside(path), only=0)
    try:
        return save_job(job, folder, allow_pending=True)
    except BaseException:
        if not job.peers.rank:
            _put_back(path)
        raise


@contextmanager
def opened(path: Any, name: str) -> Iterator[Checkpoint]:
    """The save of that name, from beside the file or, if that is a link, beside its target."""
    file = require_local(path)
    folder = _folder_of(file.resolve())
    for each in [_folder_of(file), folder, *set_aside_at(file), *set_aside_at(file.resolve())]:
        if (each / name).is_dir():
            with Checkpoint(each) as saved:
                if saved.chain[-1].name == name:
                    yield saved
                    return
    if not folder.exists():
        raise MissingFileError(
            f"the tables of {file} are in the folder {folder}, which is not there. Copy, move and "
            "rename the file and its folder together."
        )
    raise FormatError(
        f"{folder} holds another save than the one that {file} was written with ({name}). Put "
        "back the folder that belongs to this file, or use another checkpoint."
    )


def any_at(path: Any) -> bool:
    """Whether the file has a folder, in its place or set aside."""
    return _is_local(path) and bool(_folder_of(path).exists() or set_aside_at(path))


def set_aside(path: Any) -> None:
    """Keep the folder of a file that is about to be replaced."""
    if not _is_local(path) or not (folder := _folder_of(path)).exists():
        return
    with durable.storage_errors("rename", folder):
        if (aside := _aside_of(path)) and not aside.exists():
            folder.rename(aside)
            durable.sync_folder(folder.parent)
        else:  # a save that never got its file
            shutil.rmtree(folder)


def set_aside_at(path: Any) -> list[Path]:
    if not _is_local(path):
        return []
    return [Path(found) for found in glob.glob(f"{glob.escape(_beside(path, _ASIDE))}*")]


def remove_replaced(path: Any) -> None:
    """Remove what was set aside for files that are no longer there."""
    file = durable.local_path(path)
    with durable.storage_errors("sync", file), suppress(FileNotFoundError):
        # Lightning does not sync its file, and a power cut could bring the old one back.
        for written in file, file.parent:
            durable.sync_folder(written)
    _remove_all([aside for aside in set_aside_at(path) if aside != _aside_of(path)])


def remove(path: Any) -> None:
    """Remove the folders of a file that was removed. Those of a link's target stay."""
    _remove_all([_folder_of(path), *set_aside_at(path)])


def remove_if_link(path: Any) -> None:
    """`save_last="link"` replaces a file without telling the strategy."""
    if any_at(path) and os.path.islink(path):
        remove(path)


def _put_back(path: Any) -> None:
    with suppress(OSError):  # it loads from where it is, too
        if (aside := _aside_of(path)) and aside.exists():
            _remove_all([_folder_of(path)])
            aside.rename(_folder_of(path))


def _remove_all(folders: list[Path]) -> None:
    for folder in folders:
        with durable.storage_errors("remove", folder), suppress(FileNotFoundError):
            shutil.rmtree(folder)


def _is_local(path: Any) -> bool:
    return isinstance(path, str | os.PathLike) and bool(str(path)) and "://" not in str(path)


def _beside(path: Any, suffix: str) -> str:
    return f"{durable.local_path(path)}{suffix}"


def _folder_of(path: Any) -> Path:
    return Path(_beside(path, _FOLDER))


def _aside_of(path: Any) -> Path | None:
    try:
        status = durable.local_path(path).stat()
    except FileNotFoundError:
        return None
    return Path(_beside(path, f"{_ASIDE}{status.st_ino}-{status.st_mtime_ns}"))
