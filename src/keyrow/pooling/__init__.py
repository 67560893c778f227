"""Pooling and its gradient for many features at once, on whichever device holds the rows."""

from types import ModuleType

import torch

from keyrow.errors import InvalidValueError
from keyrow.pooling import cpu


def engine_for(device: torch.device) -> ModuleType:
    """The module that runs poolings on `device`. Each has the functions of `cpu`."""
    if device.type == "cpu":
        return cpu
    raise InvalidValueError(f"keyrow has no kernels for the device {device}")
