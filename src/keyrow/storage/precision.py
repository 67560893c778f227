"""The types in which a table stores its rows."""

import torch
from torch import Tensor

STORED_DTYPES = {name: getattr(torch, name) for name in ("float32", "bfloat16", "float16")}

_LARGEST_FLOAT16 = torch.finfo(torch.float16).max


def name_of(dtype: str | torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def narrowed(values: Tensor, dtype: torch.dtype) -> Tensor:
    """The nearest values of `dtype`, outside any graph. float16 saturates, as it does in a step."""
    values = values.detach().to(dtype)
    return values.clamp(-_LARGEST_FLOAT16, _LARGEST_FLOAT16) if dtype == torch.float16 else values
