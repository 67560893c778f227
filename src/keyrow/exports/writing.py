"""Write the files of one version. Rank 0 does that, and the others send it their rows."""

import secrets
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from keyrow.disk import durable
from keyrow.disk.tensorfile import TensorWriter
from keyrow.errors import InvalidValueError
from keyrow.exports.manifest import FORMAT, File, delta_prefix
from keyrow.names import the_table
from keyrow.sharding.rank_group import RankGroup
from keyrow.sources import mapped_format, mapped_rows
from keyrow.sources.mapped_writer import DELTA_RANKS, RANKS, RowsWriter
from keyrow.storage.columns import gather_on_host
from keyrow.tables.state import TableState

# Small enough to be still in the cache when it is hashed and written.
_PIECE_BYTES = 2 << 20
# Where each piece costs an exchange or a wait for the device. This is for all ranks together.
_FAR_PIECE_BYTES = 32 << 20

# ids, and what `mapped_rows.encode` gave for them
Piece = tuple[Tensor, Tensor | None, Tensor | None]


class Selection(NamedTuple):
    """What this rank has to write of a table: the rows in `slots`, and the `removed` ids."""

    table: TableState
    dtype: torch.dtype
    slots: np.ndarray
    removed: np.ndarray


class Names(NamedTuple):
    """What a new version's parts are called in the export's folder."""

    dense: str
    delta: str
    rows: str

    @classmethod
    def of(cls, number: int) -> "Names":
        suffix = f"{number:06d}-{secrets.token_hex(8)}"
        return cls(f"dense-{suffix}.safetensors", f"delta-{suffix}.safetensors", f"rows-{suffix}")

    def base(self, place: int) -> str:
        """The file of the table at that place in the model."""
        return f"{self.rows}/table-{place:05d}/{mapped_format.FILE_NAME}"


class VersionWriter:
    """All ranks make the same calls, while the tables are frozen, and get the same results."""

    def __init__(self, folder: Path, names: Names, peers: RankGroup) -> None:
        self._folder, self._names, self._peers = folder, names, peers

    def dense(self, tensors: Mapping[str, Tensor]) -> File:
        """Only rank 0's tensors count."""
        path = self._folder / self._names.dense

        def write() -> str:
            ranks = {name: tensor.dim() for name, tensor in tensors.items()}
            with TensorWriter(path, ranks, FORMAT.metadata) as writer:
                for name, tensor in tensors.items():
                    writer.add(name, tensor)
                return writer.finish()

        return File(self._names.dense, self._on_first(path, write))

    def bases(self, selections: Mapping[str, Selection]) -> dict[str, File]:
        """A mapped table for each."""
        return {
            name: self._write_rows(self._names.base(place), {name: selection}, is_delta=False)
            for place, (name, selection) in enumerate(selections.items())
        }

    def delta(self, selections: Mapping[str, Selection]) -> File:
        """One file for all."""
        return self._write_rows(self._names.delta, selections, is_delta=True)

    def _write_rows(self, name: str, selections: Mapping[str, Selection], is_delta: bool) -> File:
        path = self._folder / name
        on_first = partial(self._on_first, path)
        with ExitStack() as cleanup:
            file = _RowsFile(path, is_delta, cleanup)
            on_first(partial(file.open, selections))
            for table_name, selection in selections.items():
                on_first(partial(file.begin_table, table_name, selection))
                for pieces in self._rows(table_name, selection), self._removed(selection):
                    for arrived in self._rounds(pieces):
                        on_first(partial(file.append, arrived))
                on_first(file.end_table)
            return File(name, on_first(file.finish))

    def _on_first(self, path: Path, work: Callable[[], Any]) -> Any:
        with durable.storage_errors("write", path):
            return self._peers.agree(work, only=0)[0]

    def _rounds(self, pieces: Iterator[Piece]) -> Iterator[list[Piece]]:
        """On rank 0, every rank's next piece, for as long as any has one."""
        own: list[Piece | None] = [None]

        def advance() -> bool:
            own[0] = next(pieces, None)
            return own[0] is not None

        while any(self._peers.agree(advance)):
            yield [piece for piece in self._peers.gather_on_first(own[0]) if piece]

    def _rows(self, name: str, selection: Selection) -> Iterator[Piece]:
        storage = selection.table.storage
        for slots in self._cut(
            selection.slots, 4 * selection.table.dim + 8, storage.columns["rows"].device
        ):
            ids, rows = storage.index.ids_at(slots), gather_on_host(storage.columns["rows"], slots)
            try:
                yield torch.from_numpy(ids), *mapped_rows.encode(rows, selection.dtype, 0)
            except mapped_rows.BadRowError as error:
                raise InvalidValueError(
                    f"cannot export {the_table(name)}: in the row of id {ids[error.row]}, "
                    f"{error.reason}. Repair or remove that row, or choose another dtype."
                ) from None

    def _removed(self, selection: Selection) -> Iterator[Piece]:
        for ids in self._cut(selection.removed, 8, torch.device("cpu")):
            yield torch.from_numpy(ids), None, None

    def _cut(self, items: np.ndarray, item_bytes: int, at: torch.device) -> Iterator[np.ndarray]:
        is_near = at.type == "cpu" and self._peers.size == 1
        size = _PIECE_BYTES if is_near else _FAR_PIECE_BYTES // self._peers.size
        step = max(size // item_bytes, 1)
        return (items[start : start + step] for start in range(0, len(items), step))


class _RowsFile:
    """Rank 0's side of a mapped table or a delta. Its files are open until `cleanup` closes."""

    def __init__(self, path: Path, is_delta: bool, cleanup: ExitStack) -> None:
        self._path, self._is_delta, self._cleanup = path, is_delta, cleanup
        self._spools = cleanup.enter_context(ExitStack())

    def open(self, tables: Mapping[str, Selection]) -> None:
        if self._is_delta:
            ranks = {delta_prefix(t) + name: n for t in tables for name, n in DELTA_RANKS.items()}
            metadata = FORMAT.metadata
        else:
            [only] = tables.values()
            ranks, metadata = RANKS, mapped_format.metadata_for(only.dtype)
        durable.make_folder(self._path.parent)
        self._writer = self._cleanup.enter_context(TensorWriter(self._path, ranks, metadata))

    def begin_table(self, name: str, selection: Selection) -> None:
        prefix = delta_prefix(name) if self._is_delta else None
        layout = selection.dtype, selection.table.dim
        self._rows = RowsWriter(self._writer, self._spools, *layout, prefix)

    def append(self, pieces: list[Piece]) -> None:
        for piece in pieces:
            self._rows.append(*piece)

    def end_table(self) -> None:
        self._rows.finish()
        self._spools.close()

    def finish(self) -> str:
        checksum = self._writer.finish()
        if not self._is_delta:  # the manifest sees only to the names in its own folder
            for folder in self._path.parents[:2]:
                durable.sync_folder(folder)
        return checksum
