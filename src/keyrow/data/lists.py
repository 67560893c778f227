"""Turn Arrow lists, and lists that are written out as text, into entries and offsets."""

import ast
import json
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from keyrow.data.mixed import is_mixed, mix, parts_of
from keyrow.data.numbers import CellError, holds, mask_of, nulls_of, plain, shown
from keyrow.data.rows import offsets_of

_LISTS = (pa.ListArray, pa.LargeListArray, pa.FixedSizeListArray, pa.ListViewArray)
_CONTAINERS = (list, dict, tuple, set)
_BRACKETED = r"(?s)^\[([^\[\]]*|\s*['\"].*)\]$"
_ONLY_NUMBERS = r"^[-+.eE0-9\s]*$"
_NULL_WORDS = ["", "null", "None", "nan", "NaN"]
# Without a `sep`, any of these in a cell shows that it was meant as a list.
_USUAL_SEPARATORS = "|,;"


def is_list(array: Any) -> bool:
    # A map's class is that of a list, but Arrow's functions for lists refuse it.
    return isinstance(array, (*_LISTS, pa.LargeListViewArray)) and not pa.types.is_map(array.type)


def holds_lists(array: Any) -> bool:
    return any(is_list(part) for _, part in parts_of(array)) if is_mixed(array) else is_list(array)


def flatten(lists: Any) -> tuple[Any, np.ndarray]:
    """The entries and offsets of a list array. A null list is empty."""
    lengths = pc.list_value_length(lists).fill_null(0).to_numpy()
    return plain(lists.flatten()), offsets_of(lengths)


@contextmanager
def blaming_rows(offsets: np.ndarray) -> Iterator[None]:
    """Report a bad entry at the row that holds it."""
    try:
        yield
    except CellError as error:
        row = int(np.searchsorted(offsets, error.position, "right")) - 1
        raise CellError(min(row, len(offsets) - 2), error.reason, of_type=error.of_type) from None


def split_bags(array: Any, sep: str | None) -> tuple[Any, np.ndarray]:
    """Entries, among which blanks are null, and offsets. A single value is a bag of one."""
    array = plain(array)
    if is_list(array):
        return flatten(array)
    if is_mixed(array):
        return _split_mixed(array, lambda part: split_bags(part, sep))
    if not pa.types.is_string(array.type):
        present = ~nulls_of(array)
        return array.filter(present), offsets_of(present)
    cells = pc.utf8_trim_whitespace(array)
    bracketed = np.zeros(len(cells), bool)
    if holds(cells, "["):
        bracketed = mask_of(pc.match_substring_regex(cells, _BRACKETED))
    if not bracketed.any():
        return _split_bare(cells, sep)
    bare = _split_bare(pc.if_else(bracketed, None, cells), sep)
    inner = _split_bracketed(pc.if_else(bracketed, cells, None), sep)
    # Each row has entries in only one of the two.
    rows = [np.repeat(np.arange(len(cells)), np.diff(offsets)) for _, offsets in (bare, inner)]
    order = np.argsort(np.concatenate(rows), kind="stable")
    return pa.concat_arrays([bare[0], inner[0]]).take(order), bare[1] + inner[1]


def _split_mixed(array: Any, split: Callable[[Any], tuple[Any, np.ndarray]]) -> tuple[Any, Any]:
    parts, owners = [pa.nulls(0)], [np.empty(0, np.int64)]
    for rows, part in parts_of(array):
        try:
            entries, offsets = split(part)
        except CellError as error:
            raise error.among(rows) from None
        parts.append(entries)
        owners.append(np.repeat(rows, np.diff(offsets)))
    return mix(parts, owners), offsets_of(np.bincount(np.concatenate(owners), minlength=len(array)))


def _split_bare(cells: Any, sep: str | None) -> tuple[Any, np.ndarray]:
    if sep is None and holds(cells, _USUAL_SEPARATORS):
        marked = mask_of(pc.match_substring_regex(cells, f"[{_USUAL_SEPARATORS}]"))
        for row in np.flatnonzero(marked)[:1].tolist():
            mark = next(mark for mark in _USUAL_SEPARATORS if mark in cells[row].as_py())
            advice = f"Pass IdList(sep={mark!r})."
            raise CellError(row, f"{shown(cells, row)} looks like a list. {advice}")
    cells = pc.if_else(pc.equal(cells, ""), None, cells)
    if sep is None:
        return cells.drop_null(), offsets_of(mask_of(cells.is_valid()))
    lists = pc.utf8_split_whitespace(cells) if sep == " " else pc.split_pattern(cells, sep)
    entries, offsets = flatten(lists)
    entries = pc.utf8_trim_whitespace(entries)
    return pc.if_else(pc.equal(entries, ""), None, entries), offsets


def _split_bracketed(cells: Any, sep: str | None) -> tuple[Any, np.ndarray]:
    _refuse_elided(cells)
    if holds(cells, "'\""):
        lists = [
            cell and _quoted_list(cell, sep, row) for row, cell in enumerate(cells.to_pylist())
        ]
        return flatten(pa.array(lists, pa.list_(pa.string())))
    inner = pc.utf8_trim_whitespace(pc.utf8_slice_codeunits(cells, 1, -1))
    if sep and sep.strip():
        inner = pc.replace_substring(inner, sep, ",")
    commas = pc.match_substring(inner, ",")
    if not pc.all(commas).as_py():
        # NumPy prints its arrays with spaces alone.
        numeric = pc.match_substring_regex(inner, _ONLY_NUMBERS)
        spaced = pc.and_not(pc.or_(numeric, sep == " "), commas)
        inner = pc.if_else(spaced, pc.replace_substring_regex(inner, r"\s+", ","), inner)
    entries, offsets = _split_bare(inner, ",")
    return pc.if_else(pc.is_in(entries, pa.array(_NULL_WORDS)), None, entries), offsets


def _quoted_list(cell: str, sep: str | None, row: int) -> list[bytes | None]:
    """The UTF-8 entries of a list as JSON, Python or NumPy prints it."""
    try:
        values = json.loads(cell, parse_int=str, parse_float=str)
    except (ValueError, RecursionError):
        try:
            # Python would join NumPy's `['a' 'b']` into one string.
            spaced = re.sub(_QUOTED_THEN_SPACE, lambda m: m[1] + ("," if m[2] else ""), cell)
            values = ast.literal_eval(spaced)
        except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            if cell[1:].lstrip()[0] in "'\"":
                raise CellError(row, f"{cell[:60]!r} is not a well-formed list") from None
            inner = cell[1:-1].replace(sep or ",", ",") if sep != " " else cell[1:-1]
            spaced_only = "," not in inner and (sep == " " or re.match(_ONLY_NUMBERS, inner))
            entries = (entry.strip() for entry in inner.split(None if spaced_only else ","))
            values = [None if entry in _NULL_WORDS else entry for entry in entries]
    if not isinstance(values, list) or any(isinstance(v, _CONTAINERS) for v in values):
        raise CellError(row, f"{cell[:60]!r} is not a flat list")
    try:
        return [None if v is None or v != v else str(v).encode() for v in values]
    except ValueError:  # an escape spells half a character, or an integer is too long to print
        raise CellError(row, f"{cell[:60]!r} has an entry that is not valid text") from None


_QUOTED_THEN_SPACE = r"""('(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")(\s+(?=['"]))?"""


def _refuse_elided(cells: Any) -> None:
    elided: Any = (
        mask_of(pc.match_substring_regex(cells, r"[\s,]\.\.\.[\s,]")) if holds(cells, ".") else []
    )
    if np.any(elided):
        raise CellError(
            int(np.argmax(elided)),
            "the list was printed with '...' in place of most entries. Save it again in full.",
        )


def split_vectors(array: Any, decimal_comma: bool) -> tuple[Any, np.ndarray]:
    """Entries and offsets of lists of numbers. As text they need no brackets and no `sep`."""
    if is_list(array):
        return flatten(array)
    if is_mixed(array):
        return _split_mixed(array, lambda part: split_vectors(plain(part), decimal_comma))
    if not pa.types.is_string(array.type):
        return array.drop_null(), offsets_of(mask_of(array.is_valid()))
    _refuse_elided(array)
    cells = pc.ascii_trim(array, "[](){} \t\n")
    cells = pc.if_else(pc.equal(cells, ""), None, cells)
    marks = [mark for mark in (";|" if decimal_comma else ";|,") if holds(cells, mark)]
    if not marks:
        return flatten(pc.ascii_split_whitespace(cells))
    for mark in marks[1:]:
        cells = pc.replace_substring(cells, mark, marks[0])
    marked = pc.match_substring(cells, marks[0])
    if not pc.all(marked).as_py():
        cells = pc.if_else(marked, cells, pc.replace_substring_regex(cells, r"\s+", marks[0]))
    entries, offsets = flatten(pc.split_pattern(cells, marks[0]))
    return pc.ascii_trim_whitespace(entries), offsets
