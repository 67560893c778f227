"""The file of a mapped table, as docs/formats.md specifies it."""

from pathlib import Path

import torch

from keyrow.disk.tensorfile import TensorReader
from keyrow.errors import FormatError, MissingFileError
from keyrow.kernels.cpu.deltas import IDS_A_WORD
from keyrow.kernels.cpu.index import BUCKET_WORDS
from keyrow.kernels.cpu.pointers import CACHE_LINE
from keyrow.storage.index import MAX_ROWS

# One file, so that one rename replaces all of it and a reader never sees parts of two tables.
FILE_NAME = "mapped-table.safetensors"
FORMAT, VERSION = "keyrow.mapped-table", 2
STORED_DTYPES = {
    "float32": torch.float32,
    "float16": torch.float16,
    "bfloat16": torch.bfloat16,
    "int8": torch.int8,
    "int64": torch.int64,
}
MAX_DIM = 1 << 20


def metadata_for(dtype: torch.dtype | None) -> dict[str, str]:
    """What release 0.1 can read keeps its version."""
    return {"format": FORMAT, "version": "2" if dtype == torch.bfloat16 else "1"}


def open_file(folder: Path, header_checksum: str | None = None) -> TensorReader:
    """The table's file, checked so far that no lookup can leave it."""
    if not folder.exists():
        raise MissingFileError(f"there is no mapped table at {folder}: the folder does not exist")
    way_out = "Build one with MappedTable.create or `keyrow pack`."
    if not folder.is_dir():
        raise FormatError(f"{folder} is a file, but a mapped table is a folder. {way_out}")
    if not (folder / FILE_NAME).exists():
        raise MissingFileError(f"{folder} is no mapped table: it lacks {FILE_NAME}. {way_out}")
    reader = TensorReader(folder / FILE_NAME, header_checksum)
    try:
        _check(reader)
    except FormatError:
        reader.file.close()
        raise
    return reader


def _check(reader: TensorReader) -> None:
    if reader.metadata.get("format") != FORMAT:
        raise FormatError(f"{reader.path} is not a keyrow mapped table")
    if (version := reader.metadata.get("version")) not in ("1", "2"):
        raise FormatError(
            f"{reader.path} has format version {version}, and this keyrow reads up to "
            f"{VERSION}. Upgrade keyrow, or build the table again."
        )
    check_layout(reader)


def check_layout(reader: TensorReader, delta: str = "") -> None:
    """Refuse a table, or the delta under a prefix, that a lookup could leave."""
    rows, index = reader.entries.get(delta + "rows"), reader.entries.get(delta + "index")
    if not rows or not index or len(rows.shape) != 2 or len(index.shape) != 2:
        raise reader.damaged("it lacks its rows or its index")
    (count, dim), buckets = rows.shape, index.shape[0]
    if rows.dtype not in STORED_DTYPES.values() or not 1 <= dim <= MAX_DIM or count > MAX_ROWS:
        raise reader.damaged(f"it holds rows of dtype {rows.dtype} and shape {rows.shape}")
    if not 1 <= buckets <= MAX_ROWS or index.start % CACHE_LINE or rows.start % CACHE_LINE:
        raise reader.damaged("its index is empty, or its tensors are not aligned")
    expected = {"index": (torch.int64, (buckets, BUCKET_WORDS)), "ids": (torch.int64, (count,))}
    if delta:  # its removed ids follow those of its rows
        listed = max(getattr(reader.entries.get(delta + "ids"), "nbytes", 0) // 8, count)
        expected["ids"] = (torch.int64, (listed,))
        expected["filter"] = (torch.int64, (listed // IDS_A_WORD + 1,))
    if rows.dtype == torch.int8:
        expected["scales"] = (torch.float32, (count,))
    for name, layout in expected.items():
        entry = reader.entries.get(delta + name)
        if not entry or (entry.dtype, entry.shape) != layout:
            raise reader.damaged(f"its {name!r} does not fit its rows")
