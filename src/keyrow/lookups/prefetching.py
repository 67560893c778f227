"""Tell spilled tables and caches which ids a later batch has."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from keyrow.lookups import keyed_jagged
from keyrow.lookups.batches import columns_of
from keyrow.lookups.feature import Feature
from keyrow.lookups.requests import keys_of
from keyrow.pooling.bags import parse
from keyrow.pooling.distinct import distinct_all
from keyrow.sources.source import needs_keys
from keyrow.tables import prefetching
from keyrow.tables.state import TableState, state_of


def prefetch(features: Mapping[str, Feature], batch: Any) -> None:
    """The batch needs only the columns of the features that have something to fetch."""
    wanted = {name: f for name, f in features.items() if _fetches(f.source)}
    columns = {name: name if f.column is None else f.column for name, f in wanted.items()}
    given = columns_of(batch, columns)
    parts: dict[TableState, list[np.ndarray]] = {}
    for name, feature in wanted.items():
        source: Any = feature.source
        (ids, bags), kept = parse(given[columns[name]], f"batch[{columns[name]!r}]"), None
        if feature.length is not None:
            ids = ids[kept := bags.tiled(feature.length, feature.keep == "last")[1]]
        if table := state_of(source):
            parts.setdefault(table, []).append(ids.numpy())
        elif needs_keys(source):
            beside = {} if keyed_jagged.is_keyed_jagged(batch) else batch
            source.prefetch(ids, keys_of(beside, columns[name], bags.entries, kept))
        else:
            source.prefetch(ids)
    if parts:
        prefetching.prefetch(_by_owner(parts))


def _fetches(source: object) -> bool:
    return bool(table.spill) if (table := state_of(source)) else hasattr(source, "prefetch")


def _by_owner(parts: dict[TableState, list[np.ndarray]]) -> dict[TableState, np.ndarray]:
    """A copy of the ids that this rank holds, from the batches of all ranks."""
    distinct = distinct_all([np.concatenate(own) for own in parts.values()])
    ids = {table: own for table, (own, _) in zip(parts, distinct, strict=True)}
    for router in dict.fromkeys(filter(None, (table.distribution.router for table in ids))):
        ids |= router.send_to_owners({t: ids[t] for t in ids if t.distribution.router is router})
    return ids
