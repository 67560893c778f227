"""Small JSON files with a checksum, whose appearing commits the files that they list."""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from keyrow.disk import durable
from keyrow.disk.tensorfile import checksum_of
from keyrow.errors import FormatError


class NewerFormatError(FormatError):
    """A later release wrote the file, so it must be neither read nor replaced."""


@dataclass(frozen=True)
class ManifestFormat:
    """`noun` is what errors call the whole, such as "a checkpoint"."""

    name: str
    version: int
    noun: str

    @property
    def metadata(self) -> dict[str, str]:
        """For the tensor files that a manifest lists."""
        return {"format": self.name, "version": str(self.version)}

    def read(self, path: Path) -> dict[str, Any]:
        """The entries that were written."""
        document = _parsed(path)
        if document.pop("format", None) == self.name:
            version, checksum = document.pop("version", None), document.pop("checksum", None)
            if isinstance(version, int) and version > self.version:
                raise NewerFormatError(
                    f"{path} has format version {version}, and this keyrow reads up to "
                    f"{self.version}; upgrade keyrow"
                )
            if checksum == _checksum({"format": self.name, "version": version, **document}):
                return document
        raise self.damaged(path)

    def is_claimed_by(self, path: Path) -> bool:
        """Whether the file says that it has this format, be it damaged or not."""
        return _parsed(path).get("format") == self.name

    def write(self, path: Path, entries: dict[str, Any], *, is_first: bool) -> None:
        """Put the file in place atomically, once the other names in its folder are safe."""
        document = {"format": self.name, "version": self.version, **entries}
        text = json.dumps({**document, "checksum": _checksum(document)}, indent=1) + "\n"
        with durable.storage_errors("write", path):
            durable.sync_folder(path.parent)
            if is_first:
                durable.sync_parents(path.parent)
            with partial_of(path).open("w") as file:
                file.write(text)
                file.flush()
                os.fsync(file.fileno())
            os.replace(partial_of(path), path)
            durable.sync_folder(path.parent)

    def damaged(self, path: Path) -> FormatError:
        return FormatError(f"{path} is damaged, or is not the manifest of {self.noun}. Restore it.")


def partial_of(path: Path) -> Path:
    """Where a manifest lies until it is whole."""
    return path.with_name(f".{path.name}.partial")


def _parsed(path: Path) -> dict[str, Any]:
    with durable.storage_errors("read", path):
        data = path.read_bytes()
    try:
        document = json.loads(data)
    except (ValueError, RecursionError):
        return {}
    return document if isinstance(document, dict) else {}


def _checksum(document: dict[str, Any]) -> str:
    return checksum_of(json.dumps(document, sort_keys=True, separators=(",", ":")).encode())
