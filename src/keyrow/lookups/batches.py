"""Take the columns that some features read out of a batch."""

from collections.abc import Mapping
from typing import Any

from keyrow.errors import InvalidTypeError, MissingKeyError
from keyrow.lookups import keyed_jagged


def columns_of(batch: Any, keys: Mapping[str, str]) -> dict[str, Any]:
    """The columns of a mapping or a `KeyedJaggedTensor`, given each feature's key."""
    distinct = dict.fromkeys(keys.values())
    if not isinstance(batch, dict) and keyed_jagged.is_keyed_jagged(batch):
        return keyed_jagged.columns_of(batch, distinct)
    if not hasattr(batch, "keys"):
        raise InvalidTypeError(f"batch must be a mapping, not {type(batch).__name__}")
    for name, key in keys.items():
        if key not in batch:
            raise MissingKeyError(
                f"feature {name!r} reads batch[{key!r}], but there are only {[*batch.keys()]}"
            )
    return {key: batch[key] for key in distinct}
