"""Find files by path, glob, folder or URI, and open them."""

import glob
import hashlib
import lzma
import os
import re
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import PurePosixPath
from typing import Any
from urllib.parse import unquote

import pyarrow as pa
from pyarrow import fs

from keyrow.errors import FormatError, KeyrowError, MissingFileError, StorageError

FORMAT_OF_SUFFIX = {
    **dict.fromkeys([".parquet", ".parq", ".pq"], "Parquet"),
    **dict.fromkeys([".arrow", ".arrows", ".feather", ".ipc"], "Arrow"),
    **dict.fromkeys([".jsonl", ".ndjson", ".json"], "JSON"),
    **dict.fromkeys([".csv", ".tsv", ".tab", ".psv"], "text"),
    ".orc": "ORC",
}
_COMPRESSED_SUFFIXES = {".gz", ".bz2", ".zst", ".lz4", ".xz", ".zip"}
_CODEC_OF_MAGIC = {
    rb"\x1f\x8b": "gzip",
    rb"BZh\d(1AY|\x17rE)": "bz2",
    rb"\x28\xb5\x2f\xfd": "zstd",
    rb"\x04\x22\x4d\x18": "lz4",
    rb"\xfd7zXZ": "xz",
    rb"PK\x03\x04": "zip",
}
_DAMAGE = (pa.ArrowException, OSError, EOFError, lzma.LZMAError, zipfile.BadZipFile, zlib.error)
_FINGERPRINT_BYTES = 1 << 16


@dataclass(frozen=True)
class Location:
    """One file. `label` names it in messages."""

    filesystem: Any
    path: str
    label: str
    size: int

    @property
    def suffix(self) -> str:
        """The suffix that tells the format: `.csv` for `a.CSV.gz`."""
        path = PurePosixPath(self.path.lower())
        return (
            PurePosixPath(path.stem).suffix if path.suffix in _COMPRESSED_SUFFIXES else path.suffix
        )

    @property
    def partitions(self) -> dict[str, str | None]:
        """The columns that Hive and Spark keep in folder names such as `day=7`."""
        pairs = (part.partition("=") for part in PurePosixPath(self.path).parent.parts)
        return {
            unquote(name): None if value == "__HIVE_DEFAULT_PARTITION__" else unquote(value)
            for name, equals, value in pairs
            if equals
        }

    @contextmanager
    def open(self, *, mapped: bool = False) -> Iterator[Any]:
        """The file for random access. What fails inside the block is reported with its name."""
        local = isinstance(self.filesystem, fs.LocalFileSystem)
        try:
            opener = pa.memory_map if mapped and local else self.filesystem.open_input_file
            file = opener(self.path)
        except FileNotFoundError:
            raise MissingFileError(f"{self.label} is no longer there") from None
        except OSError as error:
            raise StorageError(f"{self.label} cannot be opened: {error}") from None
        try:
            with file:
                if file.size() != self.size:
                    raise self.changed()
                yield file
        except (KeyrowError, MemoryError):
            raise
        except _DAMAGE as error:
            if getattr(error, "errno", None):
                raise StorageError(f"{self.label} cannot be read: {error}") from error
            raise FormatError(
                f"{self.label} is truncated, damaged or of another format than its name says: "
                f"{error}"
            ) from error

    @contextmanager
    def decompressed(self, codec: str | None) -> Iterator[Any]:
        with self.open() as file, ExitStack() as stack:
            if codec == "xz":
                yield stack.enter_context(lzma.open(file))
            elif codec == "zip":
                archive = stack.enter_context(zipfile.ZipFile(file))
                yield stack.enter_context(archive.open(self._only_member(archive)))
            else:
                yield pa.CompressedInputStream(file, codec) if codec else file

    def _only_member(self, archive: zipfile.ZipFile) -> str:
        names = [n for n in archive.namelist() if not n.endswith("/") and not _hidden(n)]
        if "[Content_Types].xml" in names or "content.xml" in names:
            raise FormatError(f"{self.label} is a spreadsheet or a document. Save it as CSV.")
        if len(names) != 1:
            raise FormatError(f"{self.label} is an archive of {len(names)} files. Unpack it first.")
        if archive.getinfo(names[0]).flag_bits & 1:
            raise FormatError(f"{self.label} is encrypted. Unpack it first.")
        return names[0]

    def codec(self) -> str | None:
        with self.open() as file:
            head = file.read(8)
        return next((c for magic, c in _CODEC_OF_MAGIC.items() if re.match(magic, head)), None)

    def fingerprint(self) -> bytes:
        """A digest of the size and both ends, so that a file may move but not change."""
        with self.open() as file:
            head = file.read(_FINGERPRINT_BYTES)
            file.seek(max(self.size - _FINGERPRINT_BYTES, 0))
            return hashlib.sha256(b"%d %b%b" % (self.size, head, file.read())).digest()

    def changed(self) -> StorageError:
        return StorageError(f"{self.label} changed while it was in use. Make a new Loader.")


def find(name: str | os.PathLike[str]) -> list[Location]:
    """The files that a path, glob, folder or URI stands for, with `part-2` before `part-10`."""
    name = os.fspath(name)
    # A password in a URI must not reach a message.
    label = re.sub(r"(?<=://)[^/@]*@", "", name)
    try:
        found = _find_remote(name, label) if re.match(r"\w[\w+]+://", name) else _find_local(name)
    except (pa.ArrowException, OSError) as error:
        if isinstance(error, KeyrowError):
            raise
        raise StorageError(f"{label} cannot be opened: {str(error).replace(name, label)}") from None
    if not found:
        raise MissingFileError(f"no file matches {label!r}")
    return sorted(found, key=_natural_order)


def _find_local(name: str) -> list[Location]:
    filesystem, path = fs.LocalFileSystem(), os.path.expanduser(name)
    found = []
    paths = [path] if os.path.exists(path) else glob.glob(path, recursive=True)
    for match in paths:
        if match != path and os.path.basename(match).startswith("_"):
            continue
        if not (os.path.isfile(match) or os.path.isdir(match)):
            raise StorageError(f"{match} is a pipe, a device or a broken link, and not a file")
        found += _expand(filesystem, os.path.abspath(match), match)
    # `**` matches a folder and also the files in it.
    return list({location.path: location for location in found}.values())


def _find_remote(uri: str, label: str) -> list[Location]:
    if "*" not in uri:
        filesystem, path = fs.FileSystem.from_uri(uri)
        return _expand(filesystem, path, label)
    address, mark, options = uri.partition("?")
    base = address[: address.index("*")].rpartition("/")[0]
    pattern = address[len(base) + 1 :].split("/")
    filesystem, root = fs.FileSystem.from_uri(base + mark + options)
    shown = label[: label.index("*")].rpartition("/")[0]
    return [
        Location(filesystem, info.path, f"{shown}/{name}", info.size)
        for name, info in _listing(filesystem, root).items()
        if _matches(name.split("/"), pattern)
    ]


def _matches(parts: list[str], pattern: list[str]) -> bool:
    if not pattern or not parts:
        return not pattern and not parts
    if pattern[0] == "**":
        return any(_matches(parts[n:], pattern[1:]) for n in range(len(parts) + 1))
    return fnmatchcase(parts[0], pattern[0]) and _matches(parts[1:], pattern[1:])


def _expand(filesystem: Any, path: str, label: str) -> list[Location]:
    info = filesystem.get_file_info(path)
    if info.type == fs.FileType.NotFound:
        return []
    if info.is_file:
        return [Location(filesystem, path, label, info.size)]
    files = [
        Location(filesystem, info.path, f"{label.rstrip('/')}/{name}", info.size)
        for name, info in _listing(filesystem, path).items()
    ]
    # Beside files of a known format, the others are READMEs and the like.
    data = [file for file in files if file.suffix in FORMAT_OF_SUFFIX] or files
    if not data:
        raise MissingFileError(f"the folder {label} holds no data files")
    return data


def _listing(filesystem: Any, folder: str) -> dict[str, Any]:
    infos = filesystem.get_file_info(fs.FileSelector(folder, recursive=True, allow_not_found=True))
    named = {info.path[len(folder) :].lstrip("/"): info for info in infos if info.is_file}
    return {name: info for name, info in named.items() if not _hidden(name)}


def _hidden(relative_path: str) -> bool:
    """Such as `_SUCCESS` and `.part-0.crc`."""
    return any(part.startswith((".", "_")) and "=" not in part for part in relative_path.split("/"))


def _natural_order(location: Location) -> tuple[list[Any], str]:
    parts = re.split(r"([0-9]+)", location.path)
    return [int(part) if n % 2 else part for n, part in enumerate(parts)], location.path
