"""Rows as a mapped table stores them. A value that the stored dtype would ruin is refused."""

import math
from collections.abc import Collection
from typing import Any

import numpy as np
import torch
from torch import Tensor

from keyrow.errors import InvalidTypeError, InvalidValueError
from keyrow.sources.mapped_format import STORED_DTYPES


class BadRowError(InvalidValueError):
    """The value at `row` and `column`, both counted from 0, cannot be stored for `reason`."""

    def __init__(self, row: int, column: int, reason: str) -> None:
        super().__init__(row, column, reason)
        self.row, self.column, self.reason = row, column, reason

    def __str__(self) -> str:
        return f"rows[{self.row}, {self.column}]: {self.reason}"


def stored_dtype(dtype: Any, choices: Collection[str] = STORED_DTYPES) -> torch.dtype:
    """The argument `dtype`, as torch, NumPy or a string spells it."""
    name = str(getattr(dtype, "__name__", dtype)).removeprefix("torch.")
    if name not in choices:
        raise InvalidValueError(f"dtype must be one of {', '.join(choices)}, not {dtype!r}")
    return STORED_DTYPES[name]


def float_dtype(dtype: Any) -> torch.dtype:
    """The same, for rows of floats."""
    return stored_dtype(dtype, [name for name in STORED_DTYPES if name != "int64"])


def default_dtype(rows: Tensor) -> torch.dtype:
    if rows.is_floating_point() or rows.dtype == torch.bool:
        return torch.float16 if rows.dtype == torch.float16 else torch.float32
    return torch.int64


def as_matrix(rows: Any) -> Tensor | np.ndarray:
    """The argument `rows` as a matrix of real numbers, without reading it if it is one already."""
    if isinstance(rows, Tensor):
        is_real = rows.layout == torch.strided and not rows.is_complex()
    else:
        if np.ma.is_masked(rows):
            raise InvalidValueError("rows has masked values; fill them first")
        try:
            rows = np.asarray(rows)
            if rows.dtype == object and rows.ndim == 1:  # a data frame's column of vectors
                rows = np.array(rows.tolist())
        except ValueError:
            raise InvalidValueError("rows must all have the same length") from None
        is_real = rows.dtype.kind in "fiub" and rows.dtype.itemsize <= 8
    if not is_real:
        raise InvalidTypeError(f"rows must be a dense matrix of numbers, but holds {rows.dtype}")
    if rows.ndim != 2:
        hint = "; for one value an id, pass rows[:, None]" if rows.ndim == 1 else ""
        raise InvalidValueError(f"rows must have shape (N, dim), not {tuple(rows.shape)}{hint}")
    return rows


def as_tensor(rows: Tensor | np.ndarray) -> Tensor:
    if isinstance(rows, Tensor):
        return rows.detach().cpu()
    return torch.from_numpy(np.require(rows, rows.dtype.newbyteorder("="), ["C", "A", "W"]))


def encode(rows: Tensor, dtype: torch.dtype, first_row: int) -> tuple[Tensor, Tensor | None]:
    """The rows in `dtype`, and for int8 their scales."""

    def refuse(bad: Tensor, reason: str) -> None:
        if bad.any():
            row, column = bad.nonzero()[0].tolist()
            raise BadRowError(first_row + row, column, f"{rows[row, column].item()} {reason}")

    if dtype == torch.int8:
        floats = rows.float()
        scales = floats.abs().amax(1) / 127
        if not scales.isfinite().all():
            refuse(~floats.isfinite(), "cannot be stored as int8, which needs finite values")
        steps = floats / torch.where(scales > 0, scales, 1)[:, None]
        return steps.round_().clamp_(-127, 127).to(dtype), scales
    if dtype == torch.int64:
        if rows.is_floating_point():
            exact = rows.abs() < 2 / torch.finfo(rows.dtype).eps
            refuse(~exact | (rows != rows.trunc()), "is no exact integer, so it cannot be int64")
        return rows.view(dtype) if rows.dtype == torch.uint64 else rows.long(), None
    stored = rows.to(dtype)
    # The extremes take a tenth of the time of a mask.
    if rows.dtype != dtype and len(rows) and not all(map(math.isfinite, stored.aminmax())):
        refuse(stored.isinf() & rows.isfinite(), f"is too large for {dtype}")
    return stored, None
