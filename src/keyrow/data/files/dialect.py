"""Work out how a delimited text file was saved: its delimiter, and where its header is."""

import codecs
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from keyrow import arguments
from keyrow.data.files.base import Header
from keyrow.errors import InvalidTypeError, InvalidValueError

# On a tie the earlier one wins. Hive writes the last.
_DELIMITERS = (",", "\t", ";", "::", "|", "\x01")
_SAMPLE_RECORDS = 64


@dataclass(frozen=True)
class Csv:
    """How a text file was saved. What is left as None is detected.

    Args:
        delimiter: What separates cells; it may be several characters.
        encoding: Any that Python knows. UTF-8, UTF-16, UTF-32 and Latin-1 are detected.
        names: The columns of a file that has no header.
        decimal: The decimal mark, "." or ",".
        quote: The character around cells that hold delimiters, or "" if the file has none.
        skip_rows: The number of lines above the header or, with `names`, above the data.
    """

    delimiter: str | None = None
    encoding: str | None = None
    names: Sequence[str] | None = None
    decimal: str | None = None
    _: KW_ONLY
    quote: str = '"'
    skip_rows: int | None = None

    def __post_init__(self) -> None:
        arguments.text(self.delimiter, "delimiter", optional=True, empty=False)
        arguments.text(self.encoding, "encoding", optional=True)
        arguments.text(self.quote, "quote")
        if len(self.quote.encode()) > 1 or self.quote.isspace():
            raise InvalidValueError(f"quote must be one ASCII character or '', not {self.quote!r}")
        if set(self.delimiter or "") & {"\n", "\r", self.quote}:
            raise InvalidValueError("delimiter must hold neither a line end nor the quote")
        if self.decimal not in (None, ".", ","):
            raise InvalidValueError(f"decimal must be '.' or ',', not {self.decimal!r}")
        if self.skip_rows is not None:
            arguments.whole_number(self.skip_rows, "skip_rows", 0)
        if self.encoding is not None:
            try:
                "a".encode(self.encoding)
            except LookupError:
                raise InvalidValueError(f"there is no encoding {self.encoding!r}") from None
        if self.names is not None:
            names = list(self.names) if isinstance(self.names, Sequence) else []
            if isinstance(self.names, str) or {type(name) for name in names} != {str}:
                raise InvalidTypeError(f"names must be a list of strings, not {self.names!r}")
            object.__setattr__(self, "names", tuple(names))


class Records:
    """Text that ends with a line end, cut into cells. See `split_cells`."""

    def __init__(self, text: bytes, delimiter: str, quote: str) -> None:
        from keyrow.kernels.cpu.delimited import split_cells

        if text[-1:] not in b"\r\n":
            raise AssertionError("the kernel relies on a final line end")
        cells = np.empty(len(text) + 1, np.uint8)
        cell_ends, record_ends, lines = (np.empty(len(cells), np.int32) for _ in range(3))
        cell_ends[0] = record_ends[0] = 0
        progress, mark = np.zeros(3, np.int64), np.frombuffer(delimiter.encode(), np.uint8)
        self.outcome = split_cells(
            len(text),
            np.frombuffer(text, np.uint8),
            mark,
            len(mark),
            ord(quote) if quote else -1,
            cells,
            cell_ends,
            record_ends,
            lines,
            progress,
        )
        count, self.bytes_done, self.lines_done = progress.tolist()
        self.starts, self.lines = record_ends[:count], lines[:count]
        self.widths = np.diff(record_ends[: count + 1])
        cell_ends = cell_ends[: record_ends[count] + 1]
        self.cell_sizes = np.diff(cell_ends)
        buffers = [None, pa.py_buffer(cell_ends), pa.py_buffer(cells)]
        self.cells = pa.Array.from_buffers(pa.binary(), len(self.cell_sizes), buffers)

    def __len__(self) -> int:
        return len(self.starts)

    def row(self, record: int) -> list[bytes]:
        return list(self.cells.slice(self.starts[record], self.widths[record]).to_pylist())

    def column(self, starts: np.ndarray, position: int) -> Any:
        """Cell `position` of the records that start at `starts`. A blank one is null."""
        cells = starts + position
        blank = self.cell_sizes[cells] == 0
        return self.cells.take(pa.array(cells, mask=blank if blank.any() else None))


@dataclass(frozen=True)
class Dialect:
    delimiter: str
    names: list[str]
    # Where the data starts: a byte, and the number of lines above it.
    offset: int
    lines_above: int


def detect(
    sample: bytes, wanted: Sequence[str], options: Csv, encoding: str | None, label: str
) -> Dialect:
    """Choose the reading of `sample` that finds the most wanted columns in the evenest rows."""
    offset = len(codecs.BOM_UTF8) if sample.startswith(codecs.BOM_UTF8) else 0
    lines = sample[offset:].splitlines(keepends=True)
    above = options.skip_rows or 0
    if above and above >= len(lines):
        raise InvalidValueError(f"skip_rows={above} passes all of the start of {label}")
    delimiters = [options.delimiter] if options.delimiter else list(_DELIMITERS)
    if lines and (hint := re.match(rb'"?sep=([ -~\t])"?\s*$', lines[above])):
        # Excel's way to name the delimiter.
        delimiters, above = [options.delimiter or hint[1].decode()], above + 1
    text = b"".join(lines[above:])
    readings = [_Reading(text, delimiter, wanted, options, encoding) for delimiter in delimiters]
    best = max(readings, key=lambda reading: reading.score)
    rivals = [r.delimiter for r in readings if r.score == best.score]
    if options.names and len(options.names) > 1 and len(rivals) > 1 and best.score[0] == 1:
        raise InvalidValueError(
            f"{label} splits into {len(options.names)} columns at either of {rivals}. "
            "Choose with Csv(delimiter=...)."
        )
    above += best.lines_above
    return Dialect(best.delimiter, best.names, offset + sum(map(len, lines[:above])), above)


class _Reading:
    """A sample, as one delimiter cuts it."""

    def __init__(
        self, text: bytes, delimiter: str, wanted: Sequence[str], options: Csv, encoding: str | None
    ) -> None:
        self.delimiter, self._encoding = delimiter, encoding
        self._records = records = Records(text, delimiter, options.quote)
        self._widths = records.widths[:_SAMPLE_RECORDS].tolist()
        self.names, self.lines_above = list(options.names or ()), 0
        self.score: tuple[float, ...] = (0,)
        if not len(records):
            return
        if options.names:
            self.score = (self._share_that_fit(0), self._widths[0] > 1 or len(self.names) == 1)
            return
        header = 0 if options.skip_rows is not None else self._find_header(wanted)
        self.names = self._names_in(header)
        following = records.lines[header + 1 : header + 2].tolist()
        self.lines_above = following[0] if following else records.lines_done
        found = self._found(header, wanted)
        self.score = (found, len(self.names) > 1, self._share_that_fit(header), len(self.names))

    def _names_in(self, record: int) -> list[str]:
        return [self._decode(cell).strip() for cell in self._records.row(record)]

    def _decode(self, cell: bytes) -> str:
        if self._encoding not in ("iso8859-1", "cp1252"):
            try:
                return cell.decode()
            except UnicodeDecodeError:
                pass
        return cell.decode("cp1252", errors="replace")

    def _found(self, record: int, wanted: Sequence[str]) -> int:
        header = Header(self._names_in(record))
        return sum(name in header for name in wanted)

    def _share_that_fit(self, first: int) -> float:
        """The share of the records from `first` on that have a cell for each name."""
        width = len(self.names)
        fits = [
            cells == width or (cells > width and not any(self._records.row(record)[width:]))
            for record, cells in enumerate(self._widths[first:], first)
        ]
        return sum(fits) / len(fits)

    def _find_header(self, wanted: Sequence[str]) -> int:
        """Pass over titles, but never over what may be data."""
        counts = Counter(self._widths)
        usual = max(counts, key=lambda width: (counts[width], width))
        records = range(len(self._widths))
        first_full = next((n for n in records if self._is_full(n, usual)), 0)
        best, most = first_full, self._found(first_full, wanted)
        for record in records:
            if most == len(wanted):
                break
            found = self._found(record, wanted)
            # Further down, one match may be a value that happens to spell a column's name.
            if found > most and (found > 1 or record < first_full):
                best, most = record, found
        return best

    def _is_full(self, record: int, usual_width: int) -> bool:
        cells = self._records.row(record)
        filled = sum(map(bool, cells))
        wide = len(cells) >= usual_width - 1 and filled >= min(usual_width, 2)
        # Pandas leaves the name of its index blank.
        unnamed_index = len(cells) == usual_width == 2 and not cells[0]
        return (wide and 2 * filled >= usual_width) or unnamed_index
