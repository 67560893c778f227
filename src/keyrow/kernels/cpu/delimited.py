"""Cut delimited text into cells.

Arrow's CSV reader takes no delimiter of two bytes, cannot say on which line a value stood, and
lets one stray quote swallow the rows after it. So this finds the cells, and Arrow parses them.
"""

from keyrow.kernels.cpu.compiler import inline, kernel
from keyrow.kernels.cpu.pointers import Bytes, Int32s, Int64s

# Why splitting stopped.
END_OF_TEXT, OPEN_QUOTE, STRAY_QUOTE = range(3)

_LF, _CR = 10, 13


@inline
def _ends_line(byte: int) -> bool:
    return (byte == _LF) | (byte == _CR)


@inline
def _is_padding(byte: int) -> bool:
    """A space or a tab, or the NUL and Ctrl-Z that old exporters leave behind."""
    return (byte == 32) | (byte == 9) | (byte == 0) | (byte == 26)


@inline
def _is_delimiter(text: Bytes, at: int, delimiter: Bytes, width: int) -> bool:
    matched = 0
    while matched < width and text[at + matched] == delimiter[matched]:
        matched += 1
    return matched == width


@inline
def _skip_padding(text: Bytes, at: int, delimiter: Bytes, width: int) -> int:
    while _is_padding(text[at]) and not _is_delimiter(text, at, delimiter, width):
        at += 1
    return at


@inline
def _copy_quoted(
    text: Bytes, at: int, size: int, quote: int, cells: Bytes, filled: int
) -> tuple[int, int, int]:
    """Copy up to the closing quote. Gives its place (or `size`), `filled`, and the lines passed."""
    lines = 0
    while _is_padding(text[at]):
        at += 1
    while at < size:
        byte = text[at]
        if byte == quote:
            if text[at + 1] != quote:
                break
            at += 1
        elif _ends_line(byte):
            if byte == _CR and at + 1 < size and text[at + 1] == _LF:
                at += 1
            byte = _LF
            lines += 1
        cells[filled] = byte
        filled += 1
        at += 1
    return at, filled, lines


@kernel
def split_cells(
    _: int,
    size: int,
    text: Bytes,
    delimiter: Bytes,
    width: int,
    quote: int,
    cells: Bytes,
    cell_ends: Int32s,
    record_ends: Int32s,
    record_lines: Int32s,
    progress: Int64s,
) -> int:
    """Split `text` into records of trimmed, unquoted cells, and leave out the blank records.

    The text ends with a line end, which neither the delimiter nor the quote holds, so every scan
    stops inside it. `quote` is -1 for none. Each output has room for `size + 1` entries, and the
    two lists of ends start with a 0, as Arrow's offsets do. `progress` receives the records,
    bytes and lines that were finished.
    """
    at = line = filled = cell_count = records = 0
    cell_ends[0] = record_ends[0] = 0
    progress[0] = progress[1] = progress[2] = 0
    first_byte = delimiter[0]
    while at < size:
        record_lines[records] = line
        filled_before = filled
        while True:
            at = _skip_padding(text, at, delimiter, width)
            begin, quoted = filled, False
            if text[at] == quote:
                after, filled, lines = _copy_quoted(text, at + 1, size, quote, cells, filled)
                if after >= size:
                    return OPEN_QUOTE
                after = _skip_padding(text, after + 1, delimiter, width)
                if _ends_line(text[after]) or _is_delimiter(text, after, delimiter, width):
                    at, line, quoted = after, line + lines, True
                elif lines:
                    return STRAY_QUOTE
                else:
                    # As in `"Weird Al" Yankovic`: the quotes belong to the text.
                    filled = begin
            while True:
                byte = text[at]
                if _ends_line(byte) or (
                    byte == first_byte and _is_delimiter(text, at, delimiter, width)
                ):
                    break
                cells[filled] = byte
                filled += 1
                at += 1
            while filled > begin and _is_padding(cells[filled - 1]):
                filled -= 1
            cell_count += 1
            cell_ends[cell_count] = filled
            if _ends_line(byte):
                break
            at += width
        at += 2 if text[at] == _CR and at + 1 < size and text[at + 1] == _LF else 1
        line += 1
        # A lone `""` is how a null is written in a file of one column.
        if filled > filled_before or (quoted and cell_count == record_ends[records] + 1):
            records += 1
            record_ends[records] = cell_count
        else:
            cell_count = record_ends[records]
        progress[0], progress[1], progress[2] = records, at, line
    return END_OF_TEXT
