"""How an op is registered with torch.

A public function checks what tracing can see, such as dtypes and shapes, and then calls opaque ops,
which alone look at values. So a compiled model refuses bad input with the same errors.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

from keyrow.errors import UsageError

F = TypeVar("F", bound=Callable[..., Any])

_library = torch.library.Library("keyrow", "FRAGMENT")


def public(schema: str) -> Callable[[F], F]:
    """Also offer a function as `torch.ops.keyrow.<name>`. Python callers skip the dispatcher."""

    def register(function: F) -> F:
        _library.define(function.__name__.lstrip("_") + schema)
        _library.impl(function.__name__.lstrip("_"), function, "CompositeImplicitAutograd")
        return function

    return register


def opaque(schema: str, fake: Callable[..., Any]) -> Callable[[Callable[..., Any]], Any]:
    """Make a function an internal op that tracing does not enter. `fake` gives its shapes."""

    def register(function: Callable[..., Any]) -> Any:
        name = "_" + function.__name__.lstrip("_")
        _library.define(name + schema, tags=[torch.Tag.cudagraph_unsafe])
        _library.impl(name, function, "CompositeExplicitAutograd")
        torch.library.register_fake(f"keyrow::{name}", fake, lib=_library)
        return getattr(torch.ops.keyrow, name).default

    return register


def differentiable(
    op: Any, gradient_op: Any, save: Callable[..., None], backward: Callable[..., Any]
) -> None:
    """Give `op` a backward that runs `gradient_op`, which has none of its own."""
    torch.library.register_autograd(op, backward, setup_context=save, lib=_library)
    torch.library.register_autograd(gradient_op, _refuse_second_derivative, lib=_library)


def _refuse_second_derivative(*_: Any) -> None:
    raise UsageError("keyrow's kernels have no second derivative; pass backend='torch' for one")
