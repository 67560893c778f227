"""A batch's column of bags, and its pooling in standard ops.

Sizes come from `shape`, never from `len`, and nothing branches on them. So one traced program
serves every batch, also one of a single bag or without any id.
"""

import math
from typing import Any

import torch
from torch import Tensor

from keyrow.errors import InvalidTypeError, InvalidValueError
from keyrow.ids import id_tensor
from keyrow.ops.reference import bag_numbers, extremes_by_group, sums_by_group
from keyrow.pooling.bags import parse, parts_of_tuple
from keyrow.ragged import Ragged, unchecked_ragged
from keyrow.ragged_parts import INTEGERS, offsets_of


def is_traced() -> bool:
    """Whether tensors stand for any batch, so that their contents must not be read."""
    return torch.compiler.is_compiling() or torch.jit.is_tracing()


def moved(tensor: Tensor, device: torch.device) -> Tensor:
    """Unlike `to`, this and `cast` add nothing to a program if there is nothing to do."""
    return tensor if tensor.device == device else tensor.to(device)


def cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor if tensor.dtype == dtype else tensor.to(dtype)


def checked_ids(ids: Any, name: str) -> Tensor:
    """`(N,)` ids as int64."""
    if isinstance(ids, Tensor) and ids.dtype in INTEGERS and ids.dim() == 1:
        return cast(ids, torch.int64)
    if is_traced():
        given = f"{ids.dim()}-D {ids.dtype}" if isinstance(ids, Tensor) else type(ids).__name__
        raise InvalidTypeError(f"{name} must be a 1-D tensor of int64 or int32, not {given}")
    return id_tensor(ids, name)


class Column:
    """`count` bags of flat `ids`: by their lengths or, without those, `length` to a bag.

    Args:
        value: Anything that `parse` takes.
        device: Where the rows are pooled. The ids stay where they are.
    """

    def __init__(self, value: Any, name: str, device: torch.device) -> None:
        self._name, self.device = name, device
        self._found: dict[Any, tuple[Tensor, Tensor]] = {}
        self._lengths: Tensor | None = None
        self._numbers: Tensor | None = None
        self.weights: Tensor | None = None
        is_dense = isinstance(value, Tensor) and not value.is_nested and value.dim() in (1, 2)
        if not is_dense and not (is_traced() and isinstance(value, (Ragged, tuple))):
            ids, bags = parse(value, name)
            value = bags.around(ids)
        if is_dense:
            self._length: Any = None if value.dim() == 1 else value.shape[1]
            self.ids, self.count = checked_ids(value.flatten(), name), value.shape[0]
            return
        if isinstance(value, Ragged):
            value = value.values, value.lengths, value.weights
        ids, lengths, weights = parts_of_tuple(value, name)
        self.ids, self.count = checked_ids(ids, name), lengths.shape[0]
        self._lengths = moved(lengths, device)
        if weights is not None:
            self.weights = moved(cast(weights, torch.float32), device)

    @property
    def lengths(self) -> Tensor:
        if self._lengths is not None:
            return self._lengths
        ones = torch.ones(self.count, dtype=torch.int64, device=self.device)
        return ones if self._length is None else ones * self._length

    def ragged(self, values: Tensor) -> Ragged:
        """These bags around other values."""
        return unchecked_ragged(values, offsets_of(self.lengths))

    def found_in(self, table: Any) -> tuple[Tensor, Tensor]:
        """The slots and rows of the ids in a `FrozenTable`, looked up once for all features."""
        if table not in self._found:
            slots = table.slots_of(self.ids)
            self._found[table] = slots, table.rows_at(slots)
        return self._found[table]

    def weighted(self, rows: Tensor, weights: Tensor | None) -> Tensor:
        if weights is not None and not rows.is_floating_point():
            raise InvalidValueError(f"{self._name} reads integers, which take no weights")
        return rows if weights is None else rows * weights[:, None]

    def pooled(self, rows: Tensor, pool: str) -> Tensor:
        """`(count, D)` float32 from a weighted row for each id."""
        rows = cast(rows, torch.float32)
        if self._lengths is None and self._length is None:
            return rows
        if pool == "max":
            maxima = extremes_by_group(rows, self._bag_numbers(), self.count, "amax", -math.inf)
            return maxima.masked_fill(self.lengths[:, None] == 0, 0)
        sums = self._sums(rows)
        if pool == "sum":
            return sums
        if pool == "mean" or self.weights is None:
            sizes = self.lengths.clamp(min=1).float()[:, None]
            return sums / (sizes.sqrt() if pool == "sqrtn" else sizes)
        # As in the kernels: in float32, 1e-25 squared is 0, and weights that cancel leave noise.
        weights = self.weights[:, None].double()
        divisors = self._sums(weights * weights).sqrt() if pool == "sqrtn" else self._sums(weights)
        divisors = divisors.float()
        is_zero = divisors == 0
        return (sums / divisors.masked_fill(is_zero, 1)).masked_fill(is_zero, 0)

    def tiled(self, length: int, keep: Any, pad: Any) -> tuple[Tensor, Tensor | None, Tensor]:
        """`length` ids and weights for each bag, end to end, and the `(count, length)` mask."""
        ids, is_real = self.ragged(self.ids).to_padded(length, keep=keep, pad=pad)
        if self.weights is None:
            return ids.flatten(), None, is_real
        weights, _ = self.ragged(self.weights).to_padded(length, keep=keep, pad=pad)
        return ids.flatten(), weights.flatten(), is_real

    def _sums(self, rows: Tensor) -> Tensor:
        if self._lengths is None:
            return rows.view(self.count, self._length, rows.shape[1]).sum(1)
        return sums_by_group(rows, self._bag_numbers(), self.count)

    def _bag_numbers(self) -> Tensor:
        if self._numbers is None:
            self._numbers = bag_numbers(self.lengths.cumsum(0), self.ids.shape[0])
        return self._numbers
