"""Tell tables and caches which ids a later batch has."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from keyrow.lookups import keyed_jagged, transfers
from keyrow.lookups.batches import columns_of
from keyrow.lookups.feature import Feature
from keyrow.lookups.plan import LookupPlan
from keyrow.lookups.requests import keys_of
from keyrow.pooling.bags import Bags, parse
from keyrow.pooling.distinct import distinct_all
from keyrow.sources.source import needs_keys
from keyrow.tables import prefetching
from keyrow.tables.found_ahead import prefetch_find
from keyrow.tables.state import TableState, state_of


def prefetch(features: Mapping[str, Feature], batch: Any, plan: Callable[[], LookupPlan]) -> None:
    """The batch needs only the columns of the features that have something to fetch."""
    if torch.compiler.is_compiling():  # it cannot trace work on addresses
        torch.compiler.disable(prefetch)(features, batch, plan)
        return
    wanted = {name: f for name, f in features.items() if _fetches(f.source)}
    columns = {name: name if f.column is None else f.column for name, f in wanted.items()}
    # Splitting a KeyedJaggedTensor may read from the device, even for no column.
    is_keyed = keyed_jagged.is_keyed_jagged(batch)
    given = columns_of(batch, columns) if columns or not is_keyed else {}
    if not is_keyed or transfers.without_reading((batch.values(), batch.lengths()), with_bags=True):
        _find_ahead(features, batch)  # first, so that it does not wait behind a disk
    # All ranks must take part, so this one is not skipped even if it has to read the ids.
    tables = [
        table for f in features.values() if (table := state_of(f.source)) and finds_ahead(table)
    ]
    for router in dict.fromkeys(filter(None, (table.distribution.router for table in tables))):
        plan().send_ahead(batch, router)
    parts: dict[TableState, list[np.ndarray]] = {}
    for name, feature in wanted.items():
        source: Any = feature.source
        ids, bags = parse(given[columns[name]], f"batch[{columns[name]!r}]")
        if (kept := _kept(feature, bags)) is not None:
            ids = ids[kept]
        if table := state_of(source):
            parts.setdefault(table, []).append(ids.numpy())
        elif needs_keys(source):
            beside = {} if is_keyed else batch
            source.prefetch(ids, keys_of(beside, columns[name], bags.entries, kept))
        else:
            source.prefetch(ids)
    if parts:
        prefetching.prefetch(_by_owner(parts))


def finds_ahead(table: TableState) -> bool:
    """On the CPU, the step needs the cores."""
    return table.device.type == "cuda"


def _find_ahead(features: Mapping[str, Feature], batch: Any) -> None:
    """A sharded table is left out, since its index gets other ids than these."""
    present, wanted = set(batch.keys()), []
    for name, feature in features.items():
        key = name if feature.column is None else feature.column
        table = state_of(feature.source)
        if key in present and table and finds_ahead(table) and not table.distribution.router:
            wanted.append((table, feature, key))
    given = columns_of(batch, {key: key for *_, key in wanted}) if wanted else {}
    parts: dict[TableState, list[tuple[Feature, np.ndarray, Bags]]] = {}
    for table, feature, key in wanted:
        # A read would make the host wait for the very work that the find is to hide behind.
        column = transfers.without_reading(given[key], with_bags=feature.length is not None)
        if column is not None:
            ids, bags = parse(column, f"batch[{key!r}]")
            parts.setdefault(table, []).append((feature, ids.numpy(), bags))
    if parts:
        prefetch_find({table: _looked_up(own) for table, own in parts.items()})


def _looked_up(columns: list[tuple[Feature, np.ndarray, Bags]]) -> Iterator[np.ndarray]:
    """Lazy, since cutting a tile would cost the caller as much as the find that it is spared."""
    for feature, ids, bags in columns:
        yield ids if (kept := _kept(feature, bags)) is None else ids[kept.numpy()]


def _kept(feature: Feature, bags: Bags) -> Tensor | None:
    """The positions of the ids that a tile looks up. Other poolings look all up."""
    return None if feature.length is None else bags.tiled(feature.length, feature.keep == "last")[1]


def _fetches(source: object) -> bool:
    return bool(table.spill) if (table := state_of(source)) else hasattr(source, "prefetch")


def _by_owner(parts: dict[TableState, list[np.ndarray]]) -> dict[TableState, np.ndarray]:
    """A copy of the ids that this rank holds, from the batches of all ranks."""
    distinct = distinct_all([np.concatenate(own) for own in parts.values()])
    ids = {table: own for table, (own, _) in zip(parts, distinct, strict=True)}
    for router in dict.fromkeys(filter(None, (table.distribution.router for table in ids))):
        ids |= router.send_to_owners({t: ids[t] for t in ids if t.distribution.router is router})
    return ids
