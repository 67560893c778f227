"""What a pickle or a deep copy holds of a table, beside the attributes of any module."""

import pickle
import warnings
from collections.abc import Mapping
from functools import partial
from multiprocessing.context import get_spawning_popen
from typing import Any

import torch

from keyrow.errors import StorageError, UsageError
from keyrow.tables import state_dicts
from keyrow.tables.state import TableState

_SETTINGS = "_dim", "_initial", "_seed", "_limits", "_admission"
_ONLY_IN_0_1 = "_shard", "_optimizers", "_pending"
KEYS = *_SETTINGS, "_storage", "_sharing", "_stored_dtype", "_spill", *_ONLY_IN_0_1


def state_to_pickle(table: TableState) -> dict[str, Any]:
    if table.distribution.is_sharded:
        raise UsageError("a sharded table cannot be copied or pickled; use keyrow.save")
    entries = state_dicts.entries_of(table)
    state: dict[str, Any] = {"_dim": table.dim, "_initial": table.initial, "_seed": table.seed}
    state |= {"_limits": table.limits, "_admission": table.waiting, "_sharing": table.sharing}
    state |= {"_stored_dtype": table.stored_dtype, "_spill": table.spill}
    # A spawned process gets tensors through shared memory, which these would not outlive.
    return state | {"_storage": pickle.dumps(entries) if get_spawning_popen() else entries}


def unpickled(state: Mapping[str, Any], parameters: Mapping[str, Any]) -> TableState:
    dim, initial, seed, limits, waiting = map(state.__getitem__, _SETTINGS)
    stored = state.get("_stored_dtype", torch.float32)
    make = partial(TableState, dim, initial, seed, limits, waiting, parameters, stored)
    try:
        table = make(state.get("_spill"))
    except StorageError as error:  # a pickle must open on a machine that lacks the folder
        warnings.warn(f"{error}. So this table keeps all its rows in memory.", stacklevel=3)
        table = make(None)
    entries, sharing = state["_storage"], state.get("_sharing")
    if isinstance(entries, bytes):  # its dense parameters are shared with the parent's
        entries, sharing = pickle.loads(entries), torch.empty(1, device="cpu").share_memory_()
    state_dicts.load(table, entries)
    table.sharing = sharing if sharing is not None and sharing.is_shared() else None
    return table
