"""Map the rows of a version."""

from collections.abc import Mapping
from pathlib import Path

from keyrow.disk.mapping import MappedFile
from keyrow.exports.manifest import File, Manifest, delta_prefix
from keyrow.exports.pacing import Pause
from keyrow.sources.mapped_format import check_layout
from keyrow.sources.mapped_reader import Layer, MappedRows


class MappedVersion:
    """Once it is made, the files may be removed. Those in `known` are not opened again."""

    def __init__(
        self, folder: Path, manifest: Manifest, known: Mapping[File, MappedFile], pause: Pause
    ) -> None:
        self._pause = pause
        self.files: dict[File, MappedFile] = {}
        self.rows: dict[str, MappedRows] = {}
        self._new: list[MappedFile] = []
        deltas = [delta_prefix(name) for name in manifest.tables]
        delta = manifest.delta and self._map(folder, manifest.delta, known, deltas)
        for name, table in manifest.tables.items():
            pause()
            base = Layer(self._map(folder, table.base, known, []))
            layer = Layer(delta, delta_prefix(name)) if delta else None
            self.rows[name] = MappedRows(base, layer, awaits_delta=True)

    def verify(self) -> None:
        """Check the files that were not known."""
        for file in self._new:
            file.verify(self._pause)

    def _map(
        self, folder: Path, file: File, known: Mapping[File, MappedFile], deltas: list[str]
    ) -> MappedFile:
        if (mapped := known.get(file)) is None:
            with file.open(folder) as reader:
                for prefix in deltas:
                    self._pause()
                    check_layout(reader, prefix)
                self._new.append(mapped := MappedFile(reader))
        self.files[file] = mapped
        return mapped
