"""The edges of an exported program, which takes and gives only tensors, tuples and dicts."""

from typing import Any

import torch
from torch import Tensor, nn

from keyrow.errors import InvalidTypeError, InvalidValueError
from keyrow.ops.library import demand_standard_ops, no_standard_form
from keyrow.ragged import Ragged
from keyrow.torch_private import is_called_by_export, is_exporting, pytree
from keyrow.vectors import Vectors


def as_tuples(batch: Any) -> Any:
    """Turn a batch into the plain tensors, tuples and dicts that an exported program takes.

    Args:
        batch: A `Ragged`, or dicts, tuples and lists that hold some at any depth.

    Returns:
        The same structure, with each `Ragged` as a tuple of its `(N, ...)` values, its `(B,)`
        lengths and, if it has some, its `(N,)` weights. The result of `Embeddings` becomes a dict.
        Each tensor is made contiguous, since a compiled package reads any other wrongly.

    Example:
        >>> import torch, keyrow as kr
        >>> kr.as_tuples({"user": torch.tensor([7, 8]), "tags": kr.Ragged.from_lists([[1, 2], []])})
        {'user': tensor([7, 8]), 'tags': (tensor([1, 2]), tensor([2, 0]))}
    """
    return pytree.tree_map(_contiguous, _without_keyrows(batch))


def dynamic_shapes(*examples: Any) -> tuple[Any, ...]:
    """Tell `torch.export.export` that the first dimension of every tensor may have any size.

    Args:
        *examples: The model's positional arguments, after `as_tuples`. Each tensor needs a first
            dimension of 2 or more, since torch takes a smaller one for a constant.

    Returns:
        The value for torch's argument `dynamic_shapes`, with an entry for each example.

    Example:
        >>> import torch, keyrow as kr
        >>> table, ids = kr.Table(4), torch.tensor([7, 8])
        >>> shapes = kr.dynamic_shapes(ids)
        >>> program = torch.export.export(kr.freeze(table), (ids,), dynamic_shapes=shapes)
        >>> program.module()(torch.tensor([7, 8, 9])).shape
        torch.Size([3, 4])
    """
    _refuse_keyrows(examples)
    names: dict[int, str] = {}

    def declare(path: Any, leaf: Any) -> dict[int, Any] | None:
        if not isinstance(leaf, Tensor) or not leaf.dim():
            return None
        name = f"examples{pytree.keystr(path)}"
        if len(leaf) < 2:
            raise InvalidValueError(
                f"{name} has length {len(leaf)}, which torch.export takes for a constant; give an "
                "example with at least 2 rows, and at least 2 values in each column of bags"
            )
        if names.setdefault(id(leaf), name) != name:
            raise InvalidValueError(
                f"{name} is the same tensor as {names[id(leaf)]}, so the program would read only "
                "one of them; give a clone"
            )
        return {0: torch.export.Dim.DYNAMIC}

    return pytree.tree_map_with_path(declare, examples)


def guard_exports(module: nn.Module, is_root: bool) -> None:
    """Keep keyrow's types and ops out of any program that is exported from this module."""
    if not hasattr(module, "is_frozen_root"):  # else it has the hooks from an earlier freeze
        module.register_forward_pre_hook(_enter, with_kwargs=True, prepend=True)
        module.register_forward_hook(_leave)
    vars(module)["is_frozen_root"] = is_root


def _enter(module: Any, args: Any, kwargs: Any) -> None:
    if is_exporting():
        demand_standard_ops()
        if _is_the_program(module.is_frozen_root):
            _refuse_keyrows((args, kwargs))


def _leave(module: Any, _: Any, output: Any) -> Any:
    if not is_exporting():
        return None
    is_root = module.is_frozen_root
    is_the_program = _is_the_program(is_root)
    if (is_root or is_the_program) and not torch.compiler.is_dynamo_compiling():
        _refuse_recorded_ops()
    return _without_keyrows(output) if is_the_program else None


def _is_the_program(is_root: bool) -> bool:
    """A part of a frozen model may be exported, or a module around it. `strict` hides which."""
    return is_root if torch.compiler.is_dynamo_compiling() else is_called_by_export()


def _refuse_recorded_ops() -> None:
    """A call of `torch.ops.keyrow.<name>` is recorded before any code of keyrow's runs."""
    from torch.fx.experimental.proxy_tensor import get_proxy_mode  # which takes a second

    for node in mode.tracer.graph.nodes if (mode := get_proxy_mode()) else ():
        if getattr(node.target, "namespace", None) == "keyrow":
            raise no_standard_form(f"torch.ops.{node.target}")


def _refuse_keyrows(inputs: Any) -> None:
    for leaf in pytree.tree_leaves(inputs, is_leaf=_is_keyrows):
        if _is_keyrows(leaf):
            raise InvalidTypeError(
                f"an exported program takes only tensors, tuples and dicts, and no "
                f"{type(leaf).__name__}; pass keyrow.as_tuples(batch), which makes each Ragged a "
                "tuple (values, lengths)"
            )


def _is_keyrows(value: Any) -> bool:
    return isinstance(value, (Ragged, Vectors))


def _contiguous(leaf: Any) -> Any:
    return leaf.contiguous() if isinstance(leaf, Tensor) and leaf.layout == torch.strided else leaf


def _without_keyrows(tree: Any) -> Any:
    return pytree.tree_map(_plain, tree, is_leaf=_is_keyrows)


def _plain(value: Any) -> Any:
    if isinstance(value, Ragged):
        bags = value.values, value.lengths
        return bags if value.weights is None else (*bags, value.weights)
    return _without_keyrows(dict(value)) if isinstance(value, Vectors) else value
