"""What an engine is asked to do. Slots and bags are on the host; the rest is with the rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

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
    unused. If there are `stamps`, an address on the host, each updated slot gets `stamp` there.
    """

    gradients: Sequence[Block]
    rows: Rows | None
    extent: int
    state: Sequence[Rows | None] = (None, None, None, None)
    settings: tuple[float, ...] = ()
    sign: float = 1.0
    stamps: int = 0
    stamp: int = 0
