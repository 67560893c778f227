"""What every file format gives the loader: pieces, which are read as chunks of Arrow columns."""

import difflib
import re
import unicodedata
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import pyarrow as pa

from keyrow.data.files.location import Location
from keyrow.data.numbers import CellError, Notation
from keyrow.errors import InvalidValueError, KeyrowError, MissingKeyError

MAX_COLUMNS = 65_536
MAX_CELL_BYTES = 4 << 20
MAX_LINE_BYTES = 64 << 20

CHUNK_ROWS = 1 << 16
CHUNK_BYTES = 8 << 20


class Origin:
    """Where values come from, as far as reading them depends on it: a file, or a request."""

    label: str
    # What messages call a column.
    noun = "column"
    # Whether cells are as someone typed them, and not as a program stored them.
    is_text = False

    def notation(self, name: str) -> Notation:
        """How numbers are spelled where a column holds them as text."""
        return Notation()

    def header_advice(self) -> str:
        """What else may be the cause of a missing column."""
        return ""


@dataclass(frozen=True)
class Chunk:
    """Consecutive rows of one file, by the names that were asked for."""

    file: Origin
    arrays: dict[str, Any]
    size: int
    first_row: int
    lines: np.ndarray | None = None

    def slice(self, start: int, stop: int) -> Self:
        stop = min(stop, self.size)
        return replace(
            self,
            arrays={name: array[start:stop] for name, array in self.arrays.items()},
            size=stop - start,
            first_row=self.first_row + start,
            lines=None if self.lines is None else self.lines[start:stop],
        )

    def where(self, row: int) -> str:
        """A row's place, for messages. Rows count from 1, without the header."""
        line = "" if self.lines is None else f" (line {self.lines[row]})"
        return f"{self.file.label}, row {self.first_row + row + 1}{line}"

    def blame(self, error: CellError, name: str) -> KeyrowError:
        """The error to raise for a bad value, or a bad type, in a column."""
        return error.at(self.file.label if error.of_type else self.where(error.position), name)


class DataFile(Origin, ABC):
    """A file, cut into pieces that can be read in any order."""

    format: str
    location: Location
    names: list[str]

    def __init__(self, location: Location) -> None:
        self.location, self.label = location, location.label

    def select(self, wanted: Sequence[str] | None) -> None:
        """Choose the columns to read, by default all."""
        if len(self.names) > MAX_COLUMNS:
            raise InvalidValueError(
                f"{self.label} has {len(self.names):,} columns, and the limit is {MAX_COLUMNS:,}"
            )
        header, partitions = Header(self.names), self._partitions()
        wanted = list(dict.fromkeys(self.names)) if wanted is None else wanted
        self._constants = {n: partitions[n] for n in wanted if n in partitions and n not in header}
        self.positions = {
            name: header.position(name, self) for name in wanted if name not in self._constants
        }

    def _partitions(self) -> dict[str, str | None]:
        return self.location.partitions

    def chunk(
        self, arrays: dict[str, Any], size: int, first_row: int, lines: np.ndarray | None = None
    ) -> Chunk:
        for name, value in self._constants.items():
            arrays[name] = pa.repeat(pa.scalar(value, pa.string()), size)
        return Chunk(self, arrays, size, first_row, lines)

    @cached_property
    def piece_starts(self) -> list[int]:
        """The first row of each piece, and then the number of rows. May read the whole file."""
        return np.cumsum([0, *self._count_pieces()]).tolist()

    @abstractmethod
    def _count_pieces(self) -> list[int]:
        """The number of rows in each piece."""

    @abstractmethod
    def read(self, piece: int) -> Iterator[Chunk]: ...

    def stream(self) -> Iterator[Chunk]:
        """All rows in order. Formats that are costly to count do this without counting."""
        for piece in range(len(self.piece_starts) - 1):
            yield from self.read(piece)

    def fingerprint(self) -> bytes:
        return self.location.fingerprint()


class Header:
    """Column names, matched exactly or else whatever their case, spaces and underscores."""

    def __init__(self, names: Sequence[str]) -> None:
        self._names = names
        self._exact = _positions_by(names)

    @cached_property
    def _folded(self) -> dict[str, list[int]]:
        return _positions_by([fold(name) for name in self._names])

    def _matches(self, name: str) -> list[int]:
        return self._exact.get(name) or self._folded.get(fold(name), [])

    def __contains__(self, name: str) -> bool:
        return bool(self._matches(name))

    def position(self, name: str, file: Origin) -> int:
        matches = self._matches(name)
        if len(matches) > 1:
            found = ", ".join(f"{self._names[n]!r} ({file.noun} {n + 1})" for n in matches[:5])
            raise InvalidValueError(
                f"{file.label} has several {file.noun}s that {name!r} may mean: {found}. "
                "Rename one."
            )
        if not matches:
            shown = ", ".join(repr(other[:40]) for other in self._names[:20])
            more = f" and {len(self._names) - 20:,} more" if len(self._names) > 20 else ""
            others = f", only {shown}{more}" if shown else ""
            close = difflib.get_close_matches(name, [other[:80] for other in self._names], 1)
            hint = f" Did you mean {close[0]!r}?" if close else file.header_advice()
            raise MissingKeyError(f"{file.label} has no {file.noun} {name!r}{others}.{hint}")
        return matches[0]


def fold(name: str) -> str:
    return re.sub(r"[\s_\ufeff]", "", unicodedata.normalize("NFKC", name)).casefold()


def _positions_by(names: Sequence[str]) -> dict[str, list[int]]:
    positions: dict[str, list[int]] = {}
    for position, name in enumerate(names):
        positions.setdefault(name, []).append(position)
    return positions


def rows_per_chunk(rows: int, size_in_bytes: int) -> int:
    return min(max(CHUNK_BYTES * rows // max(size_in_bytes, 1), 1), CHUNK_ROWS)
