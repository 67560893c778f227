"""What a version of an export consists of, as docs/formats.md specifies it."""

import re
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

from keyrow.disk.manifests import ManifestFormat
from keyrow.disk.tensorfile import TensorReader
from keyrow.errors import FormatError, MissingFileError
from keyrow.sources import mapped_format

FORMAT = ManifestFormat("keyrow.export", 1, "an export")
NAME = re.compile(r"version-([0-9]{6}|[1-9][0-9]{6,})\.json")
# The random digits keep a name from ever meaning other bytes, even in a folder that is made anew.
PART_NAME = re.compile(
    r"rows-[0-9]{6,}-[0-9a-f]{16}|(dense|delta)-[0-9]{6,}-[0-9a-f]{16}\.safetensors"
)


@dataclass(frozen=True)
class File:
    """A path within the export, and the checksum of its header, which holds its tensors'."""

    path: str
    checksum: str

    @property
    def part(self) -> str:
        """The entry of the export's folder in which the file lies."""
        return self.path.partition("/")[0]

    def open(self, folder: Path) -> TensorReader:
        path = folder / self.path
        if not path.is_file():
            raise MissingFileError(
                f"the export is incomplete: {path} is missing. If the folder is being copied, "
                "try again when that is done."
            )
        if path.name == mapped_format.FILE_NAME:
            return mapped_format.open_file(path.parent, self.checksum)
        return TensorReader(path, self.checksum)


@dataclass(frozen=True)
class TableEntry:
    """A table has `rows` rows in this version, and had `base_rows` in its mapped table `base`."""

    dim: int
    dtype: str
    rows: int
    base_rows: int
    base: File


@dataclass(frozen=True)
class Manifest:
    """One version. It has a `delta` unless it is its own `base`, the last full version."""

    number: int
    base: int
    dense: File
    delta: File | None
    tables: dict[str, TableEntry]

    @classmethod
    def read(cls, folder: Path, number: int) -> Self:
        path = path_of(folder, number)
        entries = FORMAT.read(path)
        tables: dict[str, Any] = {
            name: TableEntry(**table | {"base": File(**table["base"])})
            for name, table in entries["tables"].items()
        }
        delta = entries["delta"] and File(**entries["delta"])
        manifest = cls(entries["number"], entries["base"], File(**entries["dense"]), delta, tables)
        if manifest.number != number:
            raise FormatError(f"{path} describes version {manifest.number}; give it its old name")
        if not all(PART_NAME.fullmatch(f.part) and ".." not in f.path for f in manifest.files):
            raise FORMAT.damaged(path)
        return manifest

    @property
    def files(self) -> list[File]:
        delta = [self.delta] if self.delta else []
        return [self.dense, *delta, *(table.base for table in self.tables.values())]

    def write(self, folder: Path, *, is_first: bool) -> None:
        FORMAT.write(path_of(folder, self.number), asdict(self), is_first=is_first)


def path_of(folder: Path, number: int) -> Path:
    return folder / f"version-{number:06d}.json"


def delta_prefix(table: str) -> str:
    """What the names of a table's tensors in a delta start with."""
    return f"table:{table}/"
