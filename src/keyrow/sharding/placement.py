"""Decide which tables are spread by id, and which lie whole on one rank."""

from collections import Counter
from collections.abc import Collection, Mapping
from typing import Any, Literal

import numpy as np
from torch import nn

from keyrow.errors import InvalidTypeError, InvalidValueError, UsageError
from keyrow.names import listed, parts_of_features, prefixes_of, walk
from keyrow.tables.state import TableState, state_of, tables_in

Placement = Literal["by_id", "by_table"] | Mapping[str, Literal["by_id"] | int]
# The rank that holds all of a table, or None where each id has an owner of its own.
Owners = dict[TableState, int | None]

TO_PLACE_ANEW = "To change that, use keyrow.save, build and shard a new model, and use keyrow.load."


def check_placement(placement: Any) -> None:
    """Refuse what is a placement for no model."""
    if isinstance(placement, Mapping):
        for name, place in placement.items():
            is_rank = isinstance(place, int | np.integer) and type(place) is not bool and place >= 0
            if not isinstance(name, str) or not (is_rank or place == "by_id"):
                raise InvalidValueError(
                    "placement must map the name of a table to 'by_id' or to a rank, but it maps "
                    f"{name!r} to {place!r}"
                )
    elif placement not in ("by_id", "by_table"):
        kind = InvalidValueError if isinstance(placement, str) else InvalidTypeError
        raise kind(
            "placement must be 'by_id', 'by_table' or a mapping from the names of tables to "
            f"'by_id' or a rank, not {placement!r}"
        )


def owners_for(model: nn.Module, placement: Placement, ranks: int) -> Owners:
    """The places that `placement` names. The tables that it leaves out are spread by id."""
    if isinstance(placement, Mapping):
        return _as_named(model, placement, ranks)
    return _balanced(model, ranks) if placement == "by_table" else {}


def _balanced(model: nn.Module, ranks: int) -> Owners:
    """Deal the tables that are not yet sharded, the heaviest first, each to the lightest rank."""
    parts = (part for module in model.modules() for part in parts_of_features(module).values())
    features = Counter(map(state_of, parts))
    weights = {table: table.dim * max(features[table], 1) for table in tables_in([model])}
    owners = {table: table.distribution.owner for table in weights if table.distribution.is_sharded}
    if owners and owners == dict.fromkeys(weights):
        raise UsageError(f"the tables are already sharded by id. {TO_PLACE_ANEW}")
    loads = Counter[int | None]()
    for table, owner in owners.items():
        loads[owner] += weights[table]
    for family in sorted(_families(weights), key=lambda family: -sum(weights[t] for t in family)):
        taken = [owners[table] for table in family if table in owners]
        owner = taken[0] if taken else min(range(ranks), key=loads.__getitem__)
        for table in [table for table in family if table not in owners]:
            owners[table] = owner
            loads[owner] += weights[table]
    return owners


def _families(tables: Collection[TableState]) -> list[list[TableState]]:
    """A table must lie with the one that is its `init`, where its owner reads the first rows."""
    families: dict[TableState, list[TableState]] = {}
    for table in tables:
        first = table
        while (source := state_of(first.initial.source)) and source in tables:
            first = source
        families.setdefault(first, []).append(table)
    return list(families.values())


def _as_named(model: nn.Module, placement: Mapping[str, Any], ranks: int) -> Owners:
    """A key may be any name of a table, or of a module around it. The nearest one counts."""
    tables = {name: table for name, part in walk(model) if (table := state_of(part))}
    known = {prefix for name in tables for prefix in prefixes_of(name)}
    for key, place in placement.items():
        if key not in known:
            first_names = {table: name for name, table in reversed(tables.items())}
            raise InvalidValueError(
                f"placement names {key!r}, which is no table and holds none. The model's tables "
                f"are {listed(n for n, t in tables.items() if first_names[t] == n) or 'none'}."
            )
        # A script for several ranks also runs as one process, where nothing is sharded.
        if place != "by_id" and place >= ranks > 1:
            raise InvalidValueError(
                f"placement puts {key!r} on rank {place}, but the group has only {ranks} ranks"
            )
    keys: dict[TableState, list[tuple[int, str]]] = {}
    for name, table in tables.items():
        found = [(far, key) for far, key in enumerate(prefixes_of(name)) if key in placement]
        keys.setdefault(table, []).extend(found)
    return {table: _place_by(sorted(own), placement) for table, own in keys.items() if own}


def _place_by(keys: list[tuple[int, str]], placement: Mapping[str, Any]) -> int | None:
    """Keys come with their distance from one table, the nearest first."""
    least, first = keys[0]
    place = placement[first]
    for distance, key in keys:
        if distance == least and placement[key] != place:
            raise InvalidValueError(
                f"{first!r} and {key!r} share a table, but placement maps them to {place!r} and "
                f"{placement[key]!r}"
            )
    return None if place == "by_id" else int(place)
