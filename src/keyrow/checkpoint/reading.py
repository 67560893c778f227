"""A checkpoint that is open for reading, and the tables in it."""

from collections.abc import Iterator
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from keyrow.checkpoint import manifest, outlines, trees
from keyrow.disk import durable
from keyrow.disk.tensorfile import TensorReader
from keyrow.errors import InvalidValueError, MissingKeyError
from keyrow.storage.columns import AnyColumn, Column
from keyrow.storage.precision import STORED_DTYPES
from keyrow.tables.snapshot import SIDES


class Checkpoint:
    """Within its `with` block, no save can remove the files. Everything read is verified."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._stack = ExitStack()
        # Closed ones, for their headers: a long chain has more files than may be open at once.
        self._readers: dict[tuple[str, str], TensorReader] = {}

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            if self.folder.is_dir():
                stack.enter_context(durable.locked(self.folder, shared=True))
            self.chain = manifest.read(self.folder)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    @cached_property
    def contents(self) -> dict[str, Any]:
        """What `TrainingJob.contents` gave."""
        return self.tree(manifest.SHARED, "contents")

    def open(self, save: manifest.Save, file: str) -> TensorReader:
        if (save.name, file) not in self._readers:
            with save.open(self.folder, file) as reader:
                self._readers.setdefault((save.name, file), reader)
        return self._readers[save.name, file].reopened()

    def tree(self, file: str, name: str) -> Any:
        with self.open(self.chain[-1], file) as reader:
            return trees.read(reader, name)

    def outline(self, name: str) -> Any:
        """A tree of the shared file, with an `Unread` for each tensor."""
        with self.open(self.chain[-1], manifest.SHARED) as reader:
            return outlines.read(reader, name)

    def filled(self, outline: Any) -> Any:
        """Some part of an outline, with tensors of its own."""
        with self.open(self.chain[-1], manifest.SHARED) as reader:
            return outlines.filled(reader, outline)

    def parts(self, table: str) -> list["Part"]:
        if table not in self.contents["tables"]:
            raise MissingKeyError(
                f"{self.folder} has no table {table!r}, only {list(self.contents['tables'])}"
            )
        return [Part(self, table, rank) for rank in range(self.contents["tables"][table])]

    def verify(self, rank: int = 0, world_size: int = 1) -> None:
        """Check whatever has not been read. Each rank takes its share of the files."""
        for save in self.chain:
            for number, file in enumerate(sorted(save.files)):
                if number % world_size == rank:
                    with self.open(save, file) as reader:
                        reader.verify_all()


class Part:
    """One rank's part of a saved table, over the whole chain."""

    def __init__(self, checkpoint: Checkpoint, table: str, rank: int) -> None:
        self._checkpoint = checkpoint
        self._prefix, self._file = f"table:{table}", manifest.rank_file(rank)

    @cached_property
    def header(self) -> dict[str, Any]:
        return self._checkpoint.tree(self._file, self._prefix)

    @cached_property
    def sides(self) -> dict[str, Tensor]:
        prefix = f"{self._prefix}/side/"
        with self._checkpoint.open(self._checkpoint.chain[-1], self._file) as reader:
            return {
                name: reader.read(prefix + name)
                for name in SIDES
                if prefix + name in reader.entries
            }

    def layers(self) -> Iterator["Layer"]:
        """The saves from the newest back, each with the rows that no later one replaced."""
        wanted = np.ones(self.header["extent"], bool)
        wanted[self.sides["free"].numpy()] = False
        for save in reversed(self._checkpoint.chain):
            with self._checkpoint.open(save, self._file) as reader:
                slots = self._slots_in(reader)
                if len(self._checkpoint.chain) == 1 and len(slots) == self.header["rows"]:
                    yield Layer(reader, f"{self._prefix}/field/", slots)
                    return
                if len(slots) and not 0 <= slots.min() <= slots.max() < len(wanted):
                    raise reader.damaged(f"the slots of {self._prefix} are out of range")
                if not (live := wanted[slots]).all():
                    slots[~live] = -1
                wanted[slots if live.all() else slots[live]] = False
                yield Layer(reader, f"{self._prefix}/field/", slots)
        if wanted.any():
            raise reader.damaged(f"its chain of increments lacks rows of {self._prefix}")

    def rows(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Ids and their rows, in pieces."""
        for layer in self.layers():
            ids = layer.whole("ids").view(-1)
            for place, rows in layer.pieces("rows", self.header["dim"], torch.float32):
                live = torch.from_numpy(layer.slots[place] >= 0)
                yield ids[place][live], rows[live].float()

    def _slots_in(self, reader: TensorReader) -> np.ndarray:
        if f"{self._prefix}/slots" in reader.entries:
            return reader.read(f"{self._prefix}/slots").numpy()
        every = np.arange(trees.read(reader, self._prefix)["extent"], dtype=np.int32)
        free = reader.read(f"{self._prefix}/side/free").numpy()
        return np.delete(every, free) if len(free) else every


class Layer:
    """One save's rows of a part. `slots` has each one's slot, or -1 if it is out of date."""

    def __init__(self, reader: TensorReader, prefix: str, slots: np.ndarray) -> None:
        self._reader, self._prefix, self.slots = reader, prefix, slots

    def whole(self, field: str) -> Tensor:
        return self._reader.read(self._prefix + field)

    def pieces(self, field: str, width: int, dtype: torch.dtype) -> Iterator[tuple[slice, Tensor]]:
        """A field's rows and their places; none if the field came later, and so was zeros."""
        start = 0
        for piece in (
            self._reader.stream(self._prefix + field)
            if self._saved_dtype(field, width, dtype)
            else ()
        ):
            yield slice(start, start + len(piece)), piece
            start += len(piece)

    def fill(self, field: str, column: AnyColumn, slots: np.ndarray) -> None:
        """Put the rows in rising `slots` of a column, leaving out those whose slot is -1."""
        is_prefix = len(slots) and slots[-1] == len(slots) - 1 and slots.min() == 0
        if (
            is_prefix
            and isinstance(column, Column)
            and self._saved_dtype(field, column.width, column.dtype) == column.dtype
        ):
            self._reader.read(self._prefix + field, column.view(len(slots)))
            return
        for place, values in self.pieces(field, column.width, column.dtype):
            column.scatter(slots[place], values)

    def _saved_dtype(self, field: str, width: int, dtype: torch.dtype) -> torch.dtype | None:
        """That is `dtype`, or for the rows any stored type; None if the field is not there."""
        entry = self._reader.entries.get(self._prefix + field)
        dtypes = STORED_DTYPES.values() if field == "rows" else [dtype]
        if entry and (entry.shape != (len(self.slots), width) or entry.dtype not in dtypes):
            raise self._reader.damaged(f"{self._prefix + field} has the wrong shape")
        return entry.dtype if entry else None


class SavedVectors:
    """The ids and rows of one saved table, in pieces. With no name, it must be the only one."""

    def __init__(self, path: str | Path, table: str | None) -> None:
        self._folder = durable.local_path(path)
        with Checkpoint(self._folder) as checkpoint:
            names = list(checkpoint.contents["tables"])
            if table is None and len(names) != 1:
                raise InvalidValueError(f"{path} has the tables {names}; choose one with --table")
            self._table = names[0] if table is None else table
            self.count = sum(part.header["rows"] for part in checkpoint.parts(self._table))

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        with Checkpoint(self._folder) as checkpoint:
            for part in checkpoint.parts(self._table):
                yield torch.empty(0, dtype=torch.int64), torch.empty(0, part.header["dim"])
                yield from part.rows()

    def where(self, row: int) -> str:
        return f"{self._folder}, table {self._table!r}"
