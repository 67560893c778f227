"""A checkpoint's `state_dict`: the tables inside it, and the entry that points to the others."""

import copy
import json
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import nn

from keyrow import signals
from keyrow.checkpoint.job import TrainingJob
from keyrow.checkpoint.matching import Matcher
from keyrow.checkpoint.restoring import restore
from keyrow.errors import FormatError, UsageError
from keyrow.integrations.lightning import folders
from keyrow.sharding.rank_group import RankGroup
from keyrow.tables import snapshot
from keyrow.tables.state import TableState, state_of, tables_in
from keyrow.tables.state_dicts import HEADER, SHARD_PREFIX

VERSION = 1
_ENTRY = "keyrow_folder"
_ONLY_SHARD = SHARD_PREFIX.format(0, 1)

_file: ContextVar[Any] = ContextVar("file", default=None)


@contextmanager
def read_from(file: Any) -> Iterator[None]:
    """Tell `load` which file the state came from."""
    token = _file.set(file)
    try:
        yield
    finally:
        _file.reset(token)


def needs_folder(model: nn.Module) -> bool:
    return any(map(_goes_to_folder, tables_in([model])))


def for_the_file(model: nn.Module, state_dict: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    """`state_dict()`, without the tables that go to the folder."""
    if not needs_folder(model):
        return state_dict()
    with snapshot.without_tables():
        state = state_dict()
    for prefix, table in _tables_by_prefix(model).items():
        if not _goes_to_folder(table):
            state |= model.get_submodule(prefix[:-1]).state_dict(prefix=prefix)
    return state


def mark(state: dict[str, Any], save: str) -> None:
    """Name the save that has the rest, inside the state, so that nothing loads it without."""
    text = json.dumps({"version": VERSION, "save": save}).encode()
    state[_ENTRY] = torch.tensor(list(text), dtype=torch.uint8, device="cpu")


def check_version(stored: Mapping[str, Any]) -> None:
    if stored["version"] > VERSION:
        raise FormatError(
            f"keyrow's part of this checkpoint has format version {stored['version']}, and this "
            f"keyrow reads up to {VERSION}; upgrade keyrow"
        )


def load(
    model: nn.Module, given: Mapping[str, Any], load_state_dict: Callable[..., Any], strict: bool
) -> Any:
    """`load_state_dict(given, strict)`, with the folder's tables, on any number of ranks."""
    tables, state = _tables_by_prefix(model), _dealt_to_shards(model, given)
    if _ENTRY not in state:
        return load_state_dict(state, strict)
    outside = {prefix: table for prefix, table in tables.items() if prefix + HEADER not in given}
    read, unused = _read_folder(model, _save_named_by(state.pop(_ENTRY)), set(outside.values()))
    keys = load_state_dict(state, False)
    filled = {prefix + HEADER for prefix, table in outside.items() if table in read}
    keys.missing_keys[:] = [key for key in keys.missing_keys if key not in filled]
    keys.unexpected_keys.extend(f"{name}.{HEADER}" for name in unused)
    if strict and (keys.missing_keys or keys.unexpected_keys):
        raise UsageError(
            f"the checkpoint does not fit the module. It lacks {keys.missing_keys}, and the module "
            f"lacks {keys.unexpected_keys}. For a model that has changed, pass strict=False, or "
            "give the folder beside the file to keyrow.warm_start."
        )
    with signals.deferred():
        for restoration in read.values():
            restoration.commit()
    return keys


def _goes_to_folder(table: TableState) -> bool:
    return table.distribution.is_sharded or table.spill is not None


def _tables_by_prefix(model: nn.Module) -> dict[str, TableState]:
    parts = model.named_modules(remove_duplicate=False)
    return {f"{name}.": table for name, part in parts if (table := state_of(part))}


def _dealt_to_shards(model: nn.Module, given: Mapping[str, Any]) -> Any:
    """A copy in which whole tables count as one shard of one, from which ranks take their rows."""
    state: Any = copy.copy(given) if isinstance(given, dict) else dict(given)
    for prefix, table in _tables_by_prefix(model).items():
        if table.distribution.is_sharded:
            own = [key.removeprefix(prefix) for key in given if key.startswith(prefix)]
            if HEADER in own and "shard" not in _document(given[prefix + HEADER]):
                state.update({prefix + _ONLY_SHARD + k: state.pop(prefix + k) for k in own})
    return state


def _document(entry: Any) -> dict[str, Any]:
    try:
        return dict(json.loads(entry.numpy(force=True).tobytes()))
    except (AttributeError, TypeError, ValueError):
        raise FormatError("keyrow's part of this state is damaged, perhaps by a cast") from None


def _save_named_by(entry: Any) -> str:
    check_version(document := _document(entry))
    if _file.get() is None:
        raise UsageError(
            "the tables of this state are in the folder beside its .ckpt file, and "
            "load_state_dict does not know the path. Use load_from_checkpoint(path), or give the "
            "Trainer ckpt_path=path."
        )
    return document["save"]


def _read_folder(
    model: nn.Module, save: str, wanted: set[TableState]
) -> tuple[dict[TableState, snapshot.Restoration], list[str]]:
    """The tables' new contents, and the names of the saved ones for which the model has no place.

    `keyrow.load` would wait for all ranks, though one alone may call `load_from_checkpoint`. It
    would also set the random state, and know nothing of `strict=False`.
    """
    job, read, unused = TrainingJob(model, (), None), {}, list[str]()

    def work() -> None:
        with folders.opened(_file.get(), save) as saved:
            matcher = Matcher(job, saved.contents, {})
            matches = matcher.tables(job.tables)
            for name, twin in matches.items():
                if (table := job.tables[name]) in wanted:
                    read[table] = restore(table, saved, twin, None)
            unused.extend(
                name
                for name in saved.contents["tables"]
                if name not in matches.values() and not matcher.is_read_only_now(name)
            )
        for message in matcher.reorderings():
            warnings.warn(message, stacklevel=1)

    job.meet("load")
    (RankGroup.holding(job.tables.values()) or RankGroup()).agree(work)
    return read, unused
