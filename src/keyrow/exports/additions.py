"""What a user has added to a `Table`: the served one takes its constants, and lacks the rest."""

from typing import Any

from torch import nn

from keyrow import torch_private
from keyrow.errors import InvalidTypeError
from keyrow.table import Table

_CONSTANT = bool | int | float | str | None
_OPERATORS = {"__call__", "__len__", "__getitem__", "__contains__", "__iter__"}
# No answer depends on these.
_UNSERVED = {"training", "extra_repr", "reset_parameters", "write", "remove", "export", "stats"}


def constants_of(table: nn.Module) -> dict[str, Any]:
    return {name: v for name, v in _additions(table).items() if isinstance(v, _CONSTANT)}


def refuse_additions(table: nn.Module, name: str) -> None:
    for lost, value in _additions(table).items():
        if not isinstance(value, _CONSTANT | classmethod):
            raise InvalidTypeError(
                f"cannot serve {name}: the table in its place would lack the {lost!r} of this "
                f"{type(table).__name__}. Move that to a module that holds the table."
            )


def _additions(table: nn.Module) -> dict[str, Any]:
    """Private names are left out, since only the table's other code would use them."""
    added: dict[str, Any] = {}
    for kind in reversed(type(table).__mro__):
        if kind not in Table.__mro__:
            added |= vars(kind)
    added.pop("forward", None)  # which matters only if the table is called
    added |= vars(table) | torch_private.buffers_of(table) | torch_private.submodules_of(table)
    return {
        name: value
        for name, value in added.items()
        if name in _OPERATORS or not (name.startswith("_") or name in _UNSERVED)
    }
