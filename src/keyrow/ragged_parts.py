"""Make the values, offsets and weights of a `Ragged` out of what users give, and check them."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor

from keyrow.errors import InvalidTypeError, InvalidValueError
from keyrow.ids import BadIdError, id_tensor, to_ids

INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)
# Torch has few ops for these, and promotes them to no other type.
WIDE_UNSIGNED = (torch.uint64, torch.uint32, torch.uint16)


def as_tensor(data: Any, name: str) -> Tensor:
    if isinstance(data, Tensor):
        if data.layout != torch.strided or data.is_nested:
            raise InvalidTypeError(f"{name} must be a dense tensor; see Ragged.from_nested")
        return data
    if isinstance(data, np.ndarray):
        data = np.require(data, requirements=["C", "W"])
    elif isinstance(data, Sequence) and not data:
        return torch.empty(0, dtype=torch.int64)
    try:
        return torch.as_tensor(data)
    except (TypeError, ValueError, RuntimeError, OverflowError) as error:
        is_of_ids = name in ("values", "ids", "codes")
        advice = " keyrow.to_ids turns strings and uint64 into ids." * is_of_ids
        raise InvalidTypeError(f"{name} must hold numbers ({error}).{advice}") from None


def as_integers(data: Any, name: str, *, dims: int) -> Tensor:
    tensor = as_tensor(data, name)
    if tensor.dtype not in INTEGERS:
        raise InvalidTypeError(f"{name} must be int64 or int32, not {tensor.dtype}")
    if tensor.dim() != dims:
        raise InvalidValueError(f"{name} must be {dims}-D, but has shape {tuple(tensor.shape)}")
    return tensor.long()


def as_weights(data: Any) -> Tensor:
    weights = as_tensor(data, "weights")
    return weights if weights.is_floating_point() else weights.float()


def offsets_of(lengths: Tensor) -> Tensor:
    return torch.nn.functional.pad(lengths.cumsum(0), (1, 0))


def entries_of(starts: Tensor, offsets: Tensor) -> Tensor:
    """Where each entry of the bags with these offsets comes from, if they began at `starts`."""
    gaps = (starts - offsets[:-1]).repeat_interleave(offsets.diff())
    return torch.arange(gaps.shape[0], device=gaps.device) + gaps


def listed(given: Any, name: str) -> list[Any]:
    """The bags of any iterable, which may give them only once."""
    refusal = f"{name} must hold a list for each bag, like [[1, 2], []]"
    try:
        bags = list(given)
        for bag in bags:
            len(bag)
    except TypeError:
        raise InvalidTypeError(refusal) from None
    if any(isinstance(bag, (str, bytes)) for bag in bags):
        raise InvalidTypeError(f"{refusal}, but one of its bags is a single string")
    return bags


def end_to_end(parts: Sequence[Tensor]) -> Tensor:
    """`torch.cat`, which also joins unsigned ids with others, by the id rule."""
    dtypes = [part.dtype for part in parts]
    if dtypes != dtypes[:1] * len(dtypes):
        parts = [to_ids(part) if part.dtype in WIDE_UNSIGNED else part for part in parts]
    return torch.cat(list(parts))


def concatenate(
    bags: Sequence[Any], name: str, convert: Callable[[Any, str], Tensor] = as_tensor
) -> tuple[Tensor, list[int]]:
    """The values of a list, array or tensor for each bag, end to end, and the bags' lengths."""
    lengths = [len(bag) for bag in bags]
    if all(isinstance(bag, (list, tuple)) for bag in bags):
        return convert([value for bag in bags for value in bag], name), lengths
    # An empty bag has no say in the dtype: `torch.tensor([])` is float.
    parts = [convert(bag, name) for bag in bags if len(bag)]
    if len({part.shape[1:] for part in parts}) > 1:
        raise InvalidValueError(f"the values in {name} must all have one shape")
    return end_to_end(parts) if parts else as_tensor([], name), lengths


def values_of(lists: Sequence[Any]) -> tuple[Tensor, list[int]]:
    """Like `concatenate`. If some values are no numbers, all of them go through the id rule."""
    # Torch would take a bytearray for a row of numbers, and fails on a string while it compiles.
    firsts = (bag[0] for bag in lists if isinstance(bag, (list, tuple)) and bag)
    if not any(isinstance(first, (str, bytes, bytearray)) for first in firsts):
        with suppress(InvalidTypeError):
            return concatenate(lists, "lists")
    return (torch.compiler.disable(_ids_of) if torch.compiler.is_compiling() else _ids_of)(lists)


def _ids_of(lists: Sequence[Any]) -> tuple[Tensor, list[int]]:
    with suppress(BadIdError):
        return concatenate(lists, "lists", lambda keys, _: to_ids(keys))
    # A bag at a time is slower, but its error names the bag.
    return concatenate([id_tensor(bag, f"lists[{n}]") for n, bag in enumerate(lists)], "lists")


def parts_of_nested(nested: Tensor) -> tuple[Tensor, Tensor]:
    """The values and offsets of a jagged nested tensor."""
    if not isinstance(nested, Tensor) or nested.layout != torch.jagged:
        raise InvalidTypeError("nested must be a nested tensor with layout=torch.jagged")
    if not isinstance(nested.shape[1], torch.SymInt):
        raise InvalidValueError(f"nested must be ragged in dimension 1, but is {nested.shape}")
    jagged: Any = nested
    values, offsets, lengths = jagged.values(), jagged.offsets(), jagged.lengths()
    if lengths is None:
        return values[offsets[0] : offsets[-1]], offsets - offsets[0]
    # A view, with gaps between its bags.
    starts, offsets = offsets[: len(lengths)], offsets_of(lengths)
    return values[entries_of(starts, offsets)], offsets


def check_offsets(offsets: Tensor, size: int) -> None:
    if offsets.is_meta:
        return
    # NumPy's calls cost a fifth of torch's.
    bounds = offsets.cpu().numpy()
    if not len(bounds) or bounds[0] != 0:
        found = f"starts at {bounds[0]}" if len(bounds) else "is empty"
        raise InvalidValueError(f"offsets must start at 0, but {found}")
    if (falls := bounds[1:] < bounds[:-1]).any():
        at = int(falls.argmax()) + 1
        raise InvalidValueError(
            f"offsets must never fall, but offsets[{at}] is {bounds[at]} after {bounds[at - 1]}"
        )
    if bounds[-1] != size:
        raise InvalidValueError(
            f"offsets must end at the number of values, {size}, but ends at {bounds[-1]}. "
            "B bags take B + 1 offsets."
        )
