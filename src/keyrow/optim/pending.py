"""The gradients that backward has recorded in tables."""

from collections.abc import Iterable, Sequence
from typing import Any

from torch import nn

from keyrow.errors import InvalidTypeError, UsageError
from keyrow.pooling.jobs import Block
from keyrow.tables.lookup import version_of
from keyrow.tables.table import Table


def modules_of(given: Any) -> list[nn.Module]:
    """A module, or an iterable of them, as a list."""
    several = isinstance(given, Iterable) and not isinstance(given, nn.Module)
    modules = list(given) if several else [given]
    for module in modules:
        if not isinstance(module, nn.Module):
            raise InvalidTypeError(
                f"keyrow.optim takes modules, not a {type(module).__name__}: "
                "pass the model itself, rather than model.parameters()"
            )
    return modules


def routers_of(tables: Sequence[Table]) -> dict[Any, list[Table]]:
    """The sharded tables, by the router that carries their traffic."""
    routers: dict[Any, list[Table]] = {}
    for table in tables:
        if table._shard:
            routers.setdefault(table._shard.router, []).append(table)
    return routers


def gradients_of(table: Table) -> list[Block]:
    """What was recorded for this process's rows, with slots that are valid now."""
    gradients = []
    for gradient, version in table._pending:
        if version_of(gradient.matrix) != version:
            raise UsageError(
                "a tensor that was passed to backward() was changed in place before step() had "
                "read it; pass a clone, or call zero_grad() to drop these gradients"
            )
        gradient.pooling.lookup.refresh()
        gradients.append(gradient)
    return gradients
