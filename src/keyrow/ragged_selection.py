"""Pick, repeat, join and pad bags, given as their values, offsets and weights."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor

from keyrow.arguments import one_of
from keyrow.errors import InvalidTypeError, InvalidValueError, OutOfRangeError, UsageError
from keyrow.ragged_parts import (
    INTEGERS,
    WIDE_UNSIGNED,
    as_tensor,
    end_to_end,
    entries_of,
    offsets_of,
)
from keyrow.torch_private import is_exporting

Parts = tuple[Tensor, Tensor, Tensor | None]


def one_bag(values: Tensor, offsets: Tensor, number: int) -> Tensor:
    """A view of a bag's values."""
    if not -(count := offsets.shape[0] - 1) <= number < count:
        raise _out_of_range(number, count)
    start, stop = offsets[number % count :][:2].tolist()
    return values[start:stop]


def is_one_number(index: Any) -> bool:
    if isinstance(index, Tensor):
        return index.dim() == 0 and index.dtype in INTEGERS + WIDE_UNSIGNED
    if isinstance(index, np.ndarray):
        return index.ndim == 0 and index.dtype.kind in "iu"
    return isinstance(index, (int, np.integer)) and not isinstance(index, bool)


def some_bags(parts: Parts, index: Any) -> Parts:
    """The bags that a slice, numbers or a mask name. A slice without a step copies no value."""
    values, offsets, weights = parts
    count = offsets.shape[0] - 1
    if not isinstance(index, slice):
        return _picked(parts, _checked_index(index, count).to(offsets.device))
    try:
        start, stop, step = index.indices(count)
    except (TypeError, ValueError) as error:
        kind = InvalidTypeError if isinstance(error, TypeError) else InvalidValueError
        raise kind(f"cannot take the bags {index}: {error}") from None
    if step != 1:
        steps = torch.arange(len(range(start, stop, step)), device=offsets.device)
        return _picked(parts, start + step * steps)
    offsets = offsets[start : max(start, stop) + 1]
    first, last = offsets[[0, -1]].tolist()
    return values[first:last], offsets - first, None if weights is None else weights[first:last]


def repeated(parts: Parts, repeats: Any) -> Parts:
    """Each bag so many times in a row."""
    count, device = parts[1].shape[0] - 1, parts[1].device
    numbers = torch.arange(count, device=device)
    # In an export this may be a dynamic size, which a tensor of it would fix.
    if isinstance(repeats, (int, torch.SymInt)) and not isinstance(repeats, bool) and repeats >= 0:
        return _picked(parts, numbers.repeat_interleave(repeats))
    times = _signed(as_tensor(repeats, "repeats"))
    if times.dtype not in INTEGERS:
        raise InvalidTypeError(f"repeats must be an integer or integers, not {times.dtype}")
    if times.shape not in ((), (1,), (count,)):
        raise InvalidValueError(
            f"repeats must be one number, or one for each of the {count} bags, "
            f"but has shape {tuple(times.shape)}"
        )
    if not torch.compiler.is_compiling() and (times < 0).any():
        raise InvalidValueError(f"repeats must not be negative, but has {int(times.min())}")
    return _picked(parts, numbers.repeat_interleave(times.to(device, torch.int64)))


def joined(all_parts: Sequence[Parts]) -> Parts:
    """The bags of all, one after another. Where only some have weights, the others' are ones."""
    kinds = [(values.dtype, values.shape[1:], values.device) for values, *_ in all_parts]
    filled = all_parts
    if kinds != kinds[:1] * len(kinds):  # bags without a value may not know their kind
        filled = [parts for parts in all_parts if len(parts[0])] or all_parts[:1]
    first = filled[0][0]
    for values, *_ in filled[1:]:
        if values.is_floating_point() != first.is_floating_point():
            raise InvalidTypeError(
                f"cannot join bags of {first.dtype} and of {values.dtype}: a cast would destroy ids"
            )
        if values.shape[1:] != first.shape[1:] or values.device != first.device:
            raise InvalidValueError(
                f"cannot join values of shape {tuple(first.shape)} on {first.device} and of shape "
                f"{tuple(values.shape)} on {values.device}; only the first dimension may differ"
            )
    device = filled[0][1].device
    starts = accumulate([values.shape[0] for values, *_ in all_parts], initial=0)
    ends = [own[1:].to(device) + at for (_, own, _), at in zip(all_parts, starts, strict=False)]
    weights = next((own for *_, own in (*filled, *all_parts) if own is not None), None)
    if (like := weights) is not None:
        weights = torch.cat(
            [like.new_ones(v.shape[0]) if w is None else w.to(like.device) for v, _, w in filled]
        )
    values = end_to_end([values for values, *_ in filled])
    return values, torch.cat([filled[0][1][:1], *ends]), weights


def padded(
    values: Tensor, offsets: Tensor, length: Any, keep: str, pad: str
) -> tuple[Tensor, Tensor]:
    """As `Ragged.to_padded`."""
    one_of(keep, "keep", ["first", "last"])
    one_of(pad, "pad", ["right", "left"])
    offsets = offsets.to(values.device)
    starts, lengths = offsets[:-1], offsets.diff()
    if length is None:
        if is_exporting():
            raise UsageError("under torch.export, give to_padded a length")
        length = int(lengths.max()) if len(lengths) else 0
    if not isinstance(length, (int, np.integer)) or length < 0:
        raise InvalidValueError(f"length must be an integer of 0 or more, not {length!r}")
    length = int(length)
    if keep == "last":
        starts = starts + (lengths - length).clamp(min=0)
    places = torch.arange(length, device=offsets.device)
    if pad == "left":
        places = places - (length - lengths).clamp(min=0)[:, None]
    mask = places >= 0 if pad == "left" else places < lengths[:, None]
    with_zeros = torch.cat([values, values.new_zeros(1, *values.shape[1:])])
    return with_zeros[torch.where(mask, starts[:, None] + places, values.shape[0])], mask


def _checked_index(index: Any, count: int) -> Tensor:
    """`(N,)` int64 numbers of bags, or a `(count,)` mask."""
    refusal = "bags are indexed by an integer, a slice, 1-D integers or a 1-D bool mask, not"
    if not isinstance(index, (Tensor, np.ndarray, list, range)):
        if not hasattr(index, "to_numpy"):
            raise InvalidTypeError(f"{refusal} {type(index).__name__}")
        index = np.asarray(index)
    elif isinstance(index, Tensor) and index.dtype == torch.uint8:
        raise InvalidTypeError("torch takes uint8 for a mask, so pass index.bool() or index.long()")
    numbers = _signed(as_tensor(index, "the index"))
    if numbers.dim() != 1 or numbers.dtype not in (*INTEGERS, torch.bool):
        raise InvalidTypeError(f"{refusal} {numbers.dtype} of shape {tuple(numbers.shape)}")
    if numbers.dtype == torch.bool:
        if numbers.shape[0] != count:
            raise OutOfRangeError(f"the mask has {len(numbers)} entries for {count} bags")
        return numbers
    numbers = numbers.long()
    # A traced tensor has no contents to check, and torch's indexing refuses the same ones.
    if not torch.compiler.is_compiling():
        outside = numbers[(numbers < -count) | (numbers >= count)]
        if len(outside):
            raise _out_of_range(int(outside[0]), count)
    return numbers


def _signed(numbers: Tensor) -> Tensor:
    """Polars gives positions and lengths as uint32."""
    if numbers.dtype not in WIDE_UNSIGNED:
        return numbers
    signed = numbers.long()
    return signed.masked_fill(signed < 0, 2**63 - 1)  # wrapped, it would count from the end


def _out_of_range(number: int, count: int) -> OutOfRangeError:
    bags = "is 1 bag" if count == 1 else f"are {count} bags"
    return OutOfRangeError(f"there is no bag {number}, since there {bags}")


def _picked(parts: Parts, index: Tensor) -> Parts:
    values, offsets, weights = parts
    new_offsets = offsets_of(offsets.diff()[index])
    entries = entries_of(offsets[:-1][index], new_offsets)
    if weights is not None:
        weights = weights.index_select(0, entries.to(weights.device))
    entries = entries.to(values.device)
    if values.dtype in WIDE_UNSIGNED:  # which `index_select` does not take
        signed = getattr(torch, f"int{8 * values.dtype.itemsize}")
        values = values.view(signed).index_select(0, entries).view(values.dtype)
    else:
        values = values.index_select(0, entries)
    return values, new_offsets, weights
