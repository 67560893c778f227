"""Checks of the ops' arguments, and the choice of a back end."""

import os
from typing import Any

import torch
from torch import Tensor

from keyrow.devices import host_copy_of, on_host_all
from keyrow.errors import InvalidTypeError, InvalidValueError
from keyrow.ops.library import needs_standard_ops, opaque
from keyrow.pooling import ENGINES

_FLOATS = (torch.float64, torch.float32, torch.float16, torch.bfloat16)
_NARROW_INTEGERS = (torch.int8, torch.uint8, torch.int16, torch.uint16, torch.uint32)
_BACKENDS = ("auto", "numba", "triton", "torch", "recis")
_MOST_GROUPS = 2**31 - 1


def floats(value: Any, name: str, dims: int | None = None) -> Tensor:
    """`value`, widened to float32 if it is of half precision."""
    _check_dense(value, name, dims)
    if value.dtype not in _FLOATS:
        raise InvalidTypeError(
            f"{name} must be float64, float32, float16 or bfloat16, not {value.dtype}"
        )
    return value.to(torch.promote_types(value.dtype, torch.float32))


def integers(value: Any, name: str) -> Tensor:
    """`value`, a flat tensor of int32 or int64, to which narrower integers are widened."""
    _check_dense(value, name, 1)
    if value.dtype in _NARROW_INTEGERS:
        return value.long()
    if value.dtype not in (torch.int32, torch.int64):
        raise InvalidTypeError(f"{name} must be int32 or int64, or narrower, not {value.dtype}")
    return value


def size(value: Any, name: str, least: int = 0) -> int:
    """`value` as a count, which may be symbolic."""
    if isinstance(value, bool) or not isinstance(value, (int, torch.SymInt)):
        if isinstance(value, bool) or not hasattr(value, "__index__"):
            raise InvalidTypeError(f"{name} must be an integer, not {value!r}")
        value = value.__index__()
    if not torch.compiler.is_compiling() and not least <= value <= _MOST_GROUPS:
        raise InvalidValueError(f"{name} must be from {least} to {_MOST_GROUPS:,}, not {value}")
    return value


def parallel(**tensors: Tensor | None) -> None:
    """The tensors that are given must have one length and one device."""
    given = [(name, tensor) for name, tensor in tensors.items() if tensor is not None]
    name, first = given[0]
    for other_name, other in given[1:]:
        if other.shape[0] != first.shape[0]:
            raise InvalidValueError(
                f"{name} has length {first.shape[0]}, but {other_name} has length {other.shape[0]}"
            )
    together(**tensors)


def together(**tensors: Tensor | None) -> None:
    """The tensors that are given must be on one device."""
    given = [(name, tensor.device) for name, tensor in tensors.items() if tensor is not None]
    for name, device in given[1:]:
        if device != given[0][1]:
            raise InvalidValueError(f"{given[0][0]} is on {given[0][1]}, but {name} is on {device}")


def engine_name(backend: str, device: torch.device) -> str | None:
    """The engine of `keyrow.pooling` that a back end stands for; None for plain PyTorch."""
    if backend not in _BACKENDS:
        raise InvalidValueError(f"backend must be one of {_BACKENDS}, not {backend!r}")
    if backend == "torch" or needs_standard_ops():
        return None
    if backend in ("auto", "recis"):
        return ENGINES.get(device.type)
    if backend == "numba" and device.type == "cpu":
        return "cpu"
    if backend == "triton" and (device.type == "cuda" or os.getenv("TRITON_INTERPRET") == "1"):
        return "gpu"
    raise InvalidValueError(f"backend {backend!r} cannot run on {device}; use backend='auto'")


def check_range(index: Tensor, count: int, name: str) -> None:
    """Refuse an index that does not lie in `[0, count)`."""
    if len(index):
        known = host_copy_of(index) if index.is_cuda else None
        extremes = (index if known is None else known).aminmax()
        lowest, highest = torch.stack(extremes).tolist() if index.is_cuda else map(int, extremes)
        if lowest < 0 or highest >= count:
            at = int(((index < 0) | (index >= count)).nonzero()[0])
            raise InvalidValueError(
                f"{name}[{at}] is {int(index[at])}, which is out of the range [0, {count})"
            )


@opaque(
    "(Tensor index, SymInt count, str name) -> Tensor",
    lambda index, *_: index.new_empty(index.shape, dtype=torch.int64),
    standard=lambda index, *_: index.long(),
)
def in_range(index: Tensor, count: int, name: str) -> Tensor:
    """An int64 copy of an index that lies in `[0, count)`."""
    check_range(index, count, name)
    return index.to(torch.int64, memory_format=torch.contiguous_format, copy=True)


def on_host(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    """Two indices of one device, where checks, plans and backward read them without a sync."""
    return _to_host(first, second) if first.is_cuda else (first, second)


@opaque(
    "(Tensor first, Tensor second) -> (Tensor, Tensor)",
    lambda *indices: tuple(index.new_empty(index.shape, device="cpu") for index in indices),
    standard=lambda *indices: indices,
)
def _to_host(first: Tensor, second: Tensor) -> tuple[Tensor, ...]:
    # Clones, since a loader's host copies must not become an op's results.
    copies = on_host_all([first, second])
    return tuple(copy.clone(memory_format=torch.contiguous_format) for copy in copies)


def _check_dense(value: Any, name: str, dims: int | None) -> None:
    if not isinstance(value, Tensor) or value.layout != torch.strided or value.is_nested:
        raise InvalidTypeError(f"{name} must be a dense tensor, not {type(value).__name__}")
    if value.dim() == 0 or (dims is not None and value.dim() != dims):
        wanted = "at least 1 dimension" if dims is None else f"{dims} dimension{'s' * (dims > 1)}"
        raise InvalidValueError(f"{name} must have {wanted}, not shape {tuple(value.shape)}")
