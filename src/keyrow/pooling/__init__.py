"""Pooling and its gradient for many features at once, on whichever device holds the rows."""

from functools import cache
from importlib import import_module
from types import ModuleType

import torch

from keyrow.errors import InvalidValueError, MissingDependencyError

# The engine for each type of device. Each is a module here with the functions of `cpu`.
ENGINES = {"cpu": "cpu", "cuda": "gpu"}


def engine_for(device: torch.device) -> ModuleType:
    """The module that runs poolings on `device`."""
    if device.type not in ENGINES:
        raise InvalidValueError(f"keyrow has kernels for cpu and cuda, but none for {device}")
    return engine_named(ENGINES[device.type])


@cache
def engine_named(name: str) -> ModuleType:
    try:
        return import_module(f"{__name__}.{name}")
    except ImportError as error:
        if (error.name or "").partition(".")[0] != "triton":
            raise
        raise MissingDependencyError(
            "keyrow's GPU kernels need Triton; install keyrow with its extra `gpu`"
        ) from None
