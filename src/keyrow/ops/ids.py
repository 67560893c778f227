"""Ops on ids, offsets and lengths. All are exact, and give their results on the input's device."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from keyrow.devices import on_host, on_host_all, send
from keyrow.errors import InvalidTypeError, InvalidValueError
from keyrow.ops import checks, reference
from keyrow.ops.library import opaque, public
from keyrow.pooling.bags import checked_offsets
from keyrow.pooling.distinct import distinct_all, with_counts
from keyrow.pooling.owners import deal_all

_THREE = "-> (Tensor, Tensor, Tensor)"


@public(f"(Tensor ids) {_THREE}")
def unique(ids: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Find the distinct ids in order of first appearance, without sorting.

    The result is deterministic. The work is done on the host, also for a CUDA tensor.

    Args:
        ids: `(N,)` int32 or int64 ids.

    Returns:
        `(unique, reverse, counts)` on the device of `ids`. `unique` is the `(U,)` distinct ids,
        `reverse` is `(N,)` int64 with `unique[reverse] == ids`, and `counts` is `(U,)` int64 that
        say how often each occurs.

    Example:
        >>> import torch, keyrow as kr
        >>> kr.ops.unique(torch.tensor([9, 3, 9]))
        (tensor([9, 3]), tensor([0, 1, 0]), tensor([2, 1]))
    """
    return _unique(checks.integers(ids, "ids"))


@public(f"(Tensor ids, int max_partition_num, int world_size) {_THREE}")
def ids_partition(
    ids: Tensor, max_partition_num: int, world_size: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Find the distinct ids, and group them by the rank that owns each.

    An id's owner is the unsigned `splitmix64(id) % max_partition_num % world_size`. The result is
    deterministic. The work is done on the host, also for a CUDA tensor.

    Args:
        ids: `(N,)` int32 or int64 ids.
        max_partition_num: The number of partitions into which ids are hashed.
        world_size: The number of ranks to which the partitions are dealt.

    Returns:
        `(unique, sizes, reverse)` on the device of `ids`. `unique` is the `(U,)` distinct ids, with
        those of rank 0 first. `sizes` is `(world_size,)` int64 that say how many each rank owns,
        and `reverse` is `(N,)` int64 with `unique[reverse] == ids`.

    Example:
        >>> import torch, keyrow as kr
        >>> kr.ops.ids_partition(torch.tensor([0, 2, 0, 1]), 65536, 2)
        (tensor([2, 0, 1]), tensor([1, 2]), tensor([1, 0, 1, 2]))
    """
    partitions = checks.size(max_partition_num, "max_partition_num", 1)
    ranks = checks.size(world_size, "world_size", 1)
    return _partition(checks.integers(ids, "ids"), partitions, ranks)


def ids_encode(ids_list: Sequence[Tensor], table_ids: Tensor | Sequence[int]) -> Tensor:
    """Shift the ids of several tables apart and join them, so that one table can hold them all.

    `out = cat([ids_list[t] + table_ids[t] for each t])`. The result is deterministic, and a sum
    that overflows int64 is an error.

    Args:
        ids_list: T tensors of integer ids, each of one dimension.
        table_ids: T integers: the offset to add to the ids of each tensor.

    Returns:
        All ids end to end, as one int64 tensor.

    Example:
        >>> import torch, keyrow as kr
        >>> kr.ops.ids_encode([torch.tensor([1, 2, 3]), torch.tensor([4, 5])], [0, 100]).tolist()
        [1, 2, 3, 104, 105]
    """
    if isinstance(table_ids, (list, tuple)):
        for offset in table_ids:
            if not isinstance(offset, (int, np.integer)) or not -(2**63) <= offset < 2**63:
                raise InvalidValueError(f"table_ids must hold int64 offsets, not {offset!r}")
        table_ids = torch.tensor(table_ids, dtype=torch.int64, device="cpu")
    return _ids_encode(ids_list, table_ids)


@public("(Tensor[] ids_list, Tensor table_ids) -> Tensor")
def _ids_encode(ids_list: Sequence[Tensor], table_ids: Any) -> Tensor:
    parts, offsets = _tensors(ids_list, "ids_list"), checks.integers(table_ids, "table_ids")
    if len(parts) != offsets.shape[0]:
        raise InvalidValueError(
            f"ids_list has length {len(parts)}, but table_ids has length {offsets.shape[0]}"
        )
    return _encode(parts, offsets)


@public("(Tensor[] offsets) -> Tensor")
def merge_offsets(offsets: Sequence[Tensor]) -> Tensor:
    """Join the offsets of several ragged tensors whose values are put end to end.

    Each tensor loses its leading 0, and is shifted by the number of values before it. The result is
    deterministic.

    Args:
        offsets: Tensors of `(B_t + 1,)` integers that start at 0 and never fall.

    Returns:
        `(ΣB_t + 1,)` offsets. They are int32 if all the given ones are, and otherwise int64.

    Example:
        >>> import torch, keyrow as kr
        >>> kr.ops.merge_offsets([torch.tensor([0, 2, 5, 7]), torch.tensor([0, 3, 6])]).tolist()
        [0, 2, 5, 7, 10, 13]
    """
    return _merge(_tensors(offsets, "offsets"))


@public("(Tensor lengths, SymInt? output_size=None) -> Tensor")
def jagged_segment_ids(lengths: Tensor, output_size: int | None = None) -> Tensor:
    """Turn the lengths of segments into the segment of each value, as the scatter ops take it.

    `out` holds each number b in turn, `lengths[b]` times. The result is deterministic.

    Args:
        lengths: `(B,)` integers, none negative.
        output_size: The sum of `lengths`. Giving it tells `torch.compile` the result's shape.

    Returns:
        A `(Σ lengths,)` int64 tensor.

    Example:
        >>> import torch, keyrow as kr
        >>> kr.ops.jagged_segment_ids(torch.tensor([2, 0, 3])).tolist()
        [0, 0, 2, 2, 2]
    """
    size = None if output_size is None else checks.size(output_size, "output_size")
    return _segment_ids(checks.integers(lengths, "lengths"), size)


def _tensors(given: Any, name: str) -> list[Tensor]:
    if not isinstance(given, (list, tuple)):
        raise InvalidTypeError(f"{name} must be a list of tensors, not {type(given).__name__}")
    if not given:
        raise InvalidValueError(f"{name} is an empty list")
    named = {f"{name}[{n}]": checks.integers(part, f"{name}[{n}]") for n, part in enumerate(given)}
    checks.together(**named)
    return list(named.values())


def _longs(like: Tensor, size: Any) -> Tensor:
    return like.new_empty(size, dtype=torch.int64)


def _unknown_size() -> Any:
    return torch.library.get_ctx().new_dynamic_size()


def _dedupe(ids: Tensor) -> tuple[np.ndarray, np.ndarray]:
    return distinct_all([on_host(ids).long().contiguous().numpy()])[0]


def _beside(like: Tensor, array: np.ndarray, dtype: torch.dtype = torch.int64) -> Tensor:
    return send(torch.from_numpy(array).to(dtype), like.device)


def _unique_shapes(ids: Tensor) -> tuple[Tensor, ...]:
    count = _unknown_size()
    return ids.new_empty(count), _longs(ids, ids.shape), _longs(ids, count)


@opaque(f"(Tensor ids) {_THREE}", _unique_shapes)
def _unique(ids: Tensor) -> tuple[Tensor, ...]:
    distinct, reverse = _dedupe(ids)
    reverse, counts = with_counts(reverse, len(distinct))
    return _beside(ids, distinct, ids.dtype), _beside(ids, reverse), _beside(ids, counts)


@opaque(
    f"(Tensor ids, int partitions, int ranks) {_THREE}",
    lambda ids, _, ranks: (
        ids.new_empty(_unknown_size()),
        _longs(ids, ranks),
        _longs(ids, ids.shape),
    ),
)
def _partition(ids: Tensor, partitions: int, ranks: int) -> tuple[Tensor, ...]:
    distinct, reverse = _dedupe(ids)
    [dealt], [sizes] = deal_all([(distinct, None)], ranks, partitions)
    reverse = dealt.places.take(reverse)
    return _beside(ids, dealt.ids, ids.dtype), _beside(ids, sizes), _beside(ids, reverse)


@opaque(
    "(Tensor[] parts, Tensor offsets) -> Tensor",
    lambda parts, _: _longs(parts[0], sum(part.shape[0] for part in parts)),
    standard=lambda parts, offsets: torch.cat([p.long() + offsets[n] for n, p in enumerate(parts)]),
)
def _encode(parts: list[Tensor], offsets: Tensor) -> Tensor:
    ends = [torch.stack(ids.aminmax()) if ids.is_cuda and len(ids) else ids for ids in parts]
    shifted, (offsets, *ends) = [], on_host_all([offsets, *ends])
    for number, (ids, own, offset) in enumerate(zip(parts, ends, offsets.tolist(), strict=True)):
        extreme = int(own.max() if offset > 0 else own.min()) if len(own) else 0
        if not -(2**63) <= extreme + offset < 2**63:
            raise InvalidValueError(
                f"the id {extreme} of ids_list[{number}] and its offset {offset} overflow int64"
            )
        shifted.append(ids.long() + offset)
    return torch.cat(shifted)


def _merged_shape(parts: list[Tensor]) -> Tensor:
    size = sum(part.shape[0] - 1 for part in parts) + 1
    return parts[0].new_empty(size, dtype=_widest(parts))


def _widest(parts: list[Tensor]) -> torch.dtype:
    return torch.int64 if any(part.dtype == torch.int64 for part in parts) else torch.int32


def _standard_merge(parts: list[Tensor]) -> Tensor:
    lengths = [parts[0].new_zeros(1), *(part.diff() for part in parts)]
    return torch.cat([part.long() for part in lengths]).cumsum(0).to(_widest(parts))


@opaque("(Tensor[] parts) -> Tensor", _merged_shape, _standard_merge)
def _merge(parts: list[Tensor]) -> Tensor:
    merged, total = [np.zeros(1, np.int64)], 0
    for number, part in enumerate(on_host_all(parts)):
        end = int(part[-1]) if len(part) else 0
        merged.append(checked_offsets(part, end, f"offsets[{number}]")[1:] + total)
        if (total := total + end) > torch.iinfo(_widest(parts)).max:
            raise InvalidValueError(f"the merged offsets overflow {_widest(parts)}")
    return _beside(parts[0], np.concatenate(merged), _widest(parts))


def _standard_segment_ids(lengths: Tensor, size: Any) -> Tensor:
    entries: Any = lengths.sum().item() if size is None else size
    return reference.bag_numbers(lengths.cumsum(0), entries)


@opaque(
    "(Tensor lengths, SymInt? size) -> Tensor",
    lambda lengths, size: _longs(lengths, _unknown_size() if size is None else size),
    _standard_segment_ids,
)
def _segment_ids(lengths: Tensor, size: int | None) -> Tensor:
    checks.check_range(known := on_host(lengths), 2**31, "lengths")
    total = int(known.sum())
    if size is not None and total != size:
        raise InvalidValueError(f"lengths add up to {total}, but there are {size} values")
    return torch.repeat_interleave(lengths.long(), output_size=total)


@opaque("(Tensor ids) -> Tensor", lambda ids: _longs(ids, ids.shape))
def numbered(ids: Tensor) -> Tensor:
    """The `reverse` of `unique` alone, whose shape does not depend on the values."""
    return _beside(ids, _dedupe(ids)[1])
