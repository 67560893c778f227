"""Build a table's new contents from its saved parts, on as many ranks as before or on others."""

from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

import torch

from keyrow.checkpoint.reading import Part
from keyrow.storage.columns import AnyColumn
from keyrow.tables.resharding import dealt_anew, without_state
from keyrow.tables.snapshot import Restoration, fields_of
from keyrow.tables.state import TableState

# Fewer numbers than this are read in less time than it takes to start a thread.
_WORTH_A_THREAD = 1 << 18


def restore(table: TableState, parts: Sequence[Part], keep_state: bool) -> tuple[Restoration, bool]:
    """The new contents, and whether they are exactly what was saved, so that increments can follow.

    Without `keep_state`, the rows come without their optimizer state.
    """
    if len(parts) != table.distribution.size:
        return dealt_anew(table, parts, keep_state), False
    part = parts[table.distribution.rank]
    header = part.header if keep_state else without_state(part.header)
    restoration = Restoration(table, header)
    restoration.reserve(header["extent"])
    storage, sides = restoration.storage, part.sides

    def fill(fields: Mapping[str, AnyColumn]) -> None:
        for layer in part.layers():
            for name, column in fields.items():
                layer.fill(name, column, layer.slots)

    # Rows and optimizer state are read beside the rest, and while the index is built.
    is_large = header["extent"] * table.dim >= _WORTH_A_THREAD
    beside = {name: storage.columns[name] for name in header["columns"] if is_large}
    with ThreadPoolExecutor(torch.get_num_threads(), "keyrow-load") as helpers:
        reads = [helpers.submit(fill, {name: column}) for name, column in beside.items()]
        fill({name: column for name, column in fields_of(storage).items() if name not in beside})
        restoration.finish(header["extent"], sides)
        for read in reads:
            read.result()
    policies = bool(storage.eviction), bool(storage.expiry)
    saved_policies = bool(header["eviction"]), header["expiry"]
    return restoration, header == part.header and policies == saved_policies
