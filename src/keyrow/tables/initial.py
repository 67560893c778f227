"""Where a new row's first values come from."""

from dataclasses import dataclass
from functools import cache

import numpy as np
import torch
from torch import Tensor

from keyrow.arguments import real_number
from keyrow.errors import InvalidTypeError, InvalidValueError
from keyrow.kernels.cpu.initial import QUANTILE_BITS
from keyrow.pooling.distinct import distinct_all
from keyrow.tables.source import Source, checked_rows

DEFAULT_BOUND = 0.01


@dataclass(frozen=True)
class Normal:
    """For `Table(init=...)`: normal values with mean 0 and standard deviation `std`."""

    std: float

    def __post_init__(self) -> None:
        real_number(self.std, "std")


class Initial:
    """A table's `init`, taken apart. Being no module, it keeps a source out of the model."""

    def __init__(self, init: float | Normal | Source, dim: int) -> None:
        self.source = init if isinstance(init, Source) else None
        self.kind = (
            "source"
            if self.source is not None
            else "normal"
            if isinstance(init, Normal)
            else "uniform"
        )
        if self.source is not None:
            _check_source(self.source, dim)
            self.scale = DEFAULT_BOUND
        elif isinstance(init, Normal):
            self.scale = float(init.std)
        elif hasattr(init, "__float__") and np.ndim(init) == 0:  # type: ignore[arg-type]
            self.scale = real_number(init, "init")
        else:
            raise InvalidTypeError(
                f"init must be a number, a keyrow.Normal or a Source, not {type(init).__name__}; "
                "to start from given rows, use table.write(ids, rows)"
            )

    @property
    def quantiles(self) -> Tensor | None:
        """The distribution to draw from; None for the uniform one."""
        return _normal_quantiles() if self.kind == "normal" else None

    def fetch(self, ids: np.ndarray) -> tuple[np.ndarray, Tensor]:
        """Those of `ids` that the source has, and their rows."""
        assert self.source is not None
        [(ids, _)] = distinct_all([ids])
        rows, found = checked_rows(self.source, self.source.read(torch.from_numpy(ids)), len(ids))
        return ids[found.numpy(force=True)], rows[found]


def _check_source(source: Source, dim: int) -> None:
    if source.dim != dim:
        raise InvalidValueError(f"init has rows of width {source.dim}, but the table's is {dim}")
    if not source.dtype.is_floating_point:
        raise InvalidTypeError(f"init must hold floats, not {source.dtype}")
    if getattr(source, "_needs_keys", False):
        raise InvalidValueError(
            "init is asked for rows by id, but its store's key template needs {key}; use {id}"
        )


@cache
def _normal_quantiles() -> Tensor:
    """Looking values up is faster than a logarithm, and gives the same bits on every device."""
    count = 1 << QUANTILE_BITS
    ranks = torch.arange(count, dtype=torch.float64, device="cpu")
    return torch.special.ndtri((ranks + 0.5) / count).float()
