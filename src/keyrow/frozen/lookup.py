"""What a frozen `Embeddings` does with a batch."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from keyrow.errors import InvalidValueError, UsageError
from keyrow.frozen.columns import Column, cast, is_traced, moved
from keyrow.frozen.table import FrozenTable
from keyrow.lookups.batches import columns_of
from keyrow.lookups.feature import UNPOOLED, Feature
from keyrow.lookups.requests import transformed
from keyrow.vectors import Vectors


def look_up(
    features: Mapping[str, Feature],
    parts: Mapping[str, Mapping[str, Any]],
    batch: Any,
    device: torch.device,
) -> Vectors:
    """Pool each feature, with the source and the transform that `parts` has for it."""
    keys = {name: name if f.column is None else f.column for name, f in features.items()}
    given = columns_of(batch, keys)
    columns = {key: Column(value, f"batch[{key!r}]", device) for key, value in given.items()}
    counts = {key: column.count for key, column in columns.items()}
    if not is_traced() and len(set(counts.values())) > 1:
        raise InvalidValueError(f"the batch's columns have different batch sizes: {counts}")
    results = {
        name: _result(name, feature, columns[keys[name]], device, **parts[name])
        for name, feature in features.items()
    }
    pooled = {name: results[name] for name, f in features.items() if f.pool not in UNPOOLED}
    joined = torch.cat(list(pooled.values()), 1) if pooled else None
    return Vectors(results | dict.fromkeys(pooled), joined, [p.shape[1] for p in pooled.values()])


def _result(
    name: str,
    feature: Feature,
    column: Column,
    device: torch.device,
    source: FrozenTable,
    transform: nn.Module | None,
) -> Any:
    if not isinstance(source, FrozenTable):
        raise UsageError(
            f"feature {name!r} of a frozen model was given a {type(source).__name__} for its "
            "source; call keyrow.freeze on the model again"
        )
    weights = column.weights
    if feature.length is None:
        slots = source.slots_of(column.ids)
    else:
        ids, is_real = column.tiled(column.ids, feature.length, feature.keep)
        slots = source.slots_of(ids) * moved(is_real, source.device)
        if weights is not None:
            weights, _ = column.tiled(weights, feature.length, feature.keep)
    rows = moved(source.rows_at(slots), device)
    if transform is not None:
        is_missing: Tensor = moved(slots == 0, device)
        rows = transformed(rows, transform, name).masked_fill(is_missing[:, None], 0)
    if feature.pool is not None and feature.length is None:
        return cast(column.pooled(rows, feature.pool), source.dtype)
    rows = cast(column.weighted(rows, weights), source.dtype)
    if feature.length is None:
        return column.ragged(rows)
    return rows.view(column.count, feature.length, rows.shape[1])
