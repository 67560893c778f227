"""Turn one of TorchRec's weight matrices into a table's rows, under their row numbers."""

import warnings
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from keyrow.errors import InvalidTypeError, InvalidValueError
from keyrow.table import Table
from keyrow.tables import claims
from keyrow.tables.state import TableState, state_of

_BYTES_AT_ONCE = 8 << 20


def table_from(weight: Tensor, config: Any) -> Table:
    """A table with the rows of `weight`. For one on `meta`, an empty table on the host."""
    bound = _exact_bound(config)
    if bound is None:
        bound = max(abs(config.get_weight_init_min()), abs(config.get_weight_init_max()))
    table = Table(weight.shape[1], init=bound, device="cpu" if weight.is_meta else weight.device)
    if not weight.is_meta:
        fill(table, weight)
    return table.requires_grad_(weight.requires_grad)


def warn_of_other_init(config: Any) -> None:
    """For a table whose rows will be drawn by keyrow, and not be copied."""
    if _exact_bound(config) is None:
        warnings.warn(
            f"the table {config.name!r} has an init_fn or uneven bounds, but its new rows will be "
            "uniform in ± the larger of its config's bounds. To start from other values, load "
            "weights into it, or build its collection on a real device before convert.",
            stacklevel=3,
        )


def check(weight: Any, shape: tuple[int, int], table: Any, key: str) -> None:
    """Refuse an entry of a `state_dict` that cannot be loaded into `table`."""
    if type(weight) not in (Tensor, nn.Parameter):
        raise InvalidTypeError(
            f"{key} must be a whole tensor, not {type(weight).__name__}; gather a sharded one"
        )
    if not weight.is_floating_point() or weight.layout != torch.strided:
        raise InvalidTypeError(f"{key} must be a dense tensor of floats, not {weight.type()}")
    if weight.is_meta:
        raise InvalidValueError(f"{key} is on the meta device, so it holds no rows to load")
    if weight.shape != shape:
        raise InvalidValueError(
            f"size mismatch for {key}: it has shape {tuple(weight.shape)} in the state_dict, but "
            f"{shape} in the model; build the model with the config that it was trained with"
        )
    if (state := state_of(table)) is None:
        raise InvalidTypeError(f"{key} cannot be loaded into a {type(table).__name__}")
    if state.dim != shape[1]:
        raise InvalidValueError(
            f"{key} has rows of width {shape[1]}, but the table in its place has dim {state.dim}; "
            "give it that dim, or leave the entry out and pass strict=False"
        )
    state.refuse_change_if_shared()
    state.refuse_pending(f"{key} cannot be loaded")
    capacity = state.limits["capacity"]
    if capacity and (count := _count_own(state, len(weight))) > capacity:
        raise InvalidValueError(
            f"{key} has {count:,} rows, more than the capacity of {capacity:,}; raise capacity"
        )


def fill(table: Table, weight: Tensor) -> None:
    """Make the rows of `weight` the table's only ones, a piece at a time. A shard takes its own."""
    state, weight = state_of(table), weight.detach()
    assert state is not None
    count = _count_own(state, len(weight))
    with claims.changing([state]):
        if state.limits["capacity"]:
            _remove_others(state, len(weight))  # or they might evict the rows that come
        # On a GPU, growing piece by piece would copy the rows again and again.
        state.storage.reserve(max(count - len(table), 0))
        for ids in _own_pieces(state, len(weight)):
            state.write(ids, weight[torch.from_numpy(ids)])
        if len(table) > count:
            _remove_others(state, len(weight))


def _exact_bound(config: Any) -> float | None:
    """The a of first values uniform in ±a, if that is what the config draws."""
    init = config.init_fn
    if isinstance(init, partial) and init.func is nn.init.uniform_:
        low, high = init.keywords.get("a", 0.0), init.keywords.get("b", 1.0)
        return high if low == -high else None
    return None


def _own_pieces(state: TableState, rows: int) -> Iterator[np.ndarray]:
    step = max(_BYTES_AT_ONCE // (4 * state.dim + 8), 1)
    for start in range(0, rows, step):
        ids = np.arange(start, min(start + step, rows))
        yield ids[state.distribution.owns(ids)]


def _count_own(state: TableState, rows: int) -> int:
    return sum(map(len, _own_pieces(state, rows)))


def _remove_others(state: TableState, rows: int) -> None:
    ids = state.ids()
    state.remove(ids[(ids < 0) | (ids >= rows)])
