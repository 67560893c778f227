"""What an engine is asked to do. Slots and bags are on the host; the rest is with the rows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from keyrow.buffers import address_of
from keyrow.pooling.bags import Bags


class Rows(Protocol):
    """Contiguous rows: a matrix, or a table's column."""

    @property
    def device(self) -> torch.device: ...

    def data_ptr(self) -> int: ...


@dataclass(slots=True)
class Pooling:
    """Entry i of `bags` is `rows[slots[i]]`, or zeros for a negative slot. Slots are in range.

    The weights of `bags` are contiguous, with the dtype and device of the rows. `lookup` is for the
    layer above, when the rows are a table's.
    """

    rows: Rows
    width: int
    slots: np.ndarray
    slots_address: int
    bags: Bags
    mode: int
    lookup: Any = None

    @classmethod
    def of_matrix(cls, rows: Tensor, slots: np.ndarray, bags: Bags, mode: int) -> "Pooling":
        return cls(rows.contiguous(), rows.shape[1], slots, address_of(slots), bags, mode)


@dataclass(slots=True)
class Block:
    """A pooling's columns of a matrix, from `column` on: its result, or the gradient of that.

    The matrix has a row for each bag, and a column stride of one. A gradient counts `scale` times.
    """

    pooling: Pooling
    matrix: Tensor
    column: int = 0
    scale: float = 1.0


@dataclass(slots=True)
class Update:
    """Apply a rule of `kernels.cpu.rules` to each row's sum of `gradients`, none of them maxima.

    Slots are below `extent`. `state` is the rule's three columns and its scalars, None where
    unused. If there are `stamps`, a column on the host, each updated slot gets `stamp` there.
    """

    gradients: Sequence[Block]
    rows: Rows | None
    extent: int
    state: Sequence[Rows | None] = (None, None, None, None)
    settings: tuple[float, ...] = ()
    sign: float = 1.0
    stamps: Any = None
    stamp: int = 0
    width: int = field(init=False)
    entries: int = field(init=False)

    def __post_init__(self) -> None:
        self.width = self.gradients[0].pooling.width
        self.entries = sum([gradient.pooling.bags.entries for gradient in self.gradients])


class NewRows(NamedTuple):
    """Draw first values for `slots`, whose ids are in the host column `id_of_slot`."""

    rows: Rows
    width: int
    slots: np.ndarray
    id_of_slot: Any
    seed: int
    scale: float
    quantiles: Tensor | None


def address_or_zero(rows: Rows | None) -> int:
    return 0 if rows is None else rows.data_ptr()


def dense_updates(
    requests: Sequence[tuple[Sequence[Block], int]], empty: Callable[..., Tensor]
) -> tuple[list[Tensor], list[Update]]:
    """For each `(gradients, count)`, `count` rows and the update that fills those in use."""
    if not requests:
        return [], []
    like, shapes = requests[0][0][0].matrix, [(n, own[0].pooling.width) for own, n in requests]
    sizes = [count * width for count, width in shapes]
    parts = empty(sum(sizes), 1, like.dtype, like.device).split_with_sizes(sizes)
    results = [part.view(shape) for part, shape in zip(parts, shapes, strict=True)]
    return results, [Update(own, r, n) for (own, n), r in zip(requests, results, strict=True)]
