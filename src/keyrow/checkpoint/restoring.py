"""Build a table's new contents from its saved parts, on the same ranks as before or on others."""

from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

import torch

from keyrow.checkpoint.reading import Checkpoint, Part
from keyrow.devices import current_stream, on_stream
from keyrow.errors import FormatError, InvalidValueError
from keyrow.names import the_table
from keyrow.storage.columns import AnyColumn
from keyrow.tables.resharding import dealt_anew, with_state
from keyrow.tables.snapshot import Restoration, fields_of, owner_in, stored_dtype_of
from keyrow.tables.state import TableState

# Fewer numbers than this are read in less time than it takes to start a thread.
_WORTH_A_THREAD = 1 << 18


def restore(
    table: TableState, checkpoint: Checkpoint, name: str, state: Collection[str] | None
) -> Restoration:
    """The saved table `name` as new contents, with these columns of optimizer state, or all."""
    way_out = ""
    try:
        if (parts := checkpoint.parts(name))[0].header["dim"] != table.dim:
            way_out = ". To start it afresh and keep the rest, use keyrow.warm_start."
        restoration, is_exact = _restore(table, parts, state)
    except (InvalidValueError, FormatError) as error:
        raise type(error)(
            f"cannot load {the_table(name)} of {checkpoint.folder}: {error}{way_out}"
        ) from None
    if is_exact and (log := restoration.storage.changes):
        # Under the saved name, since an increment of another name would lack the earlier rows.
        log.name_last_period(f"{checkpoint.chain[-1].name}/{name}")
    return restoration


def _restore(
    table: TableState, parts: Sequence[Part], state: Collection[str] | None
) -> tuple[Restoration, bool]:
    """Also whether the contents are exactly what was saved, so that increments can follow."""
    place = table.distribution
    if len(parts) != place.size or owner_in(parts[place.rank].header) != place.owner:
        return dealt_anew(table, parts, state), False
    part = parts[place.rank]
    header = with_state(part.header, state)
    restoration = Restoration(table, header)
    restoration.reserve(header["extent"])
    storage, sides, stream = restoration.storage, part.sides, current_stream(table.device)

    def fill(fields: Mapping[str, AnyColumn]) -> None:
        with on_stream(stream):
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
    is_alike = policies == saved_policies and stored_dtype_of(header) == table.stored_dtype
    return restoration, is_alike and header == part.header
