"""Naming a device, and getting ids back from it without waiting for it."""

from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from keyrow.errors import InvalidValueError
from keyrow.torch_private import version_of

_host_copies = WeakTensorKeyDictionary()


def device_named(device: Any) -> torch.device:
    """The argument `device`, which must be there. A GPU comes with its number."""
    try:
        device = torch.device(device)
    except (RuntimeError, TypeError) as error:
        raise InvalidValueError(f"device must name a device, not {device!r}: {error}") from None
    if device.type != "cuda":
        return torch.device("cpu") if device.type == "cpu" else device
    if not torch.cuda.is_available():
        cause = "finds no GPU" if torch.version.cuda else "was built without CUDA"
        raise InvalidValueError(f"device is {str(device)!r}, but torch {cause}; use device='cpu'")
    number = torch.cuda.current_device() if device.index is None else device.index
    if number >= (count := torch.cuda.device_count()):
        raise InvalidValueError(f"device is {str(device)!r}, but there are only {count} GPUs")
    return torch.device("cuda", number)


def remember_host_copy(sent: Tensor, original: Tensor) -> None:
    """Note what a device tensor was copied from. The index needs its ids on the host."""
    if not sent.is_inference():
        _host_copies[sent] = original, version_of(sent)


def host_copy_of(sent: Tensor) -> Tensor | None:
    """What a loader copied the tensor from, unless it has changed since."""
    original, version = _host_copies.get(sent, (None, None))
    return original if original is not None and version == version_of(sent) else None


def on_host(tensor: Tensor) -> Tensor:
    """The tensor on the CPU; without a sync where that can be done."""
    known = tensor if tensor.is_cpu or tensor.is_meta else host_copy_of(tensor)
    return tensor.cpu() if known is None else known


def send(tensor: Tensor, device: torch.device) -> Tensor:
    """The tensor on `device`. A copy to a GPU goes through pinned memory, so nothing waits."""
    if tensor.is_cpu and device.type == "cuda":
        return _Send.apply(tensor, device)
    return tensor.to(device)


class _Send(torch.autograd.Function):
    @staticmethod
    def forward(_: Any, tensor: Tensor, device: torch.device) -> Tensor:
        return tensor.pin_memory().to(device, non_blocking=True)

    @staticmethod
    def backward(_: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient.cpu(), None
