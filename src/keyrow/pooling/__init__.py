"""Pooling and its gradients for many features at once, on whichever device holds the rows."""

from functools import cache
from importlib import import_module
from operator import attrgetter

import torch

from keyrow.errors import InvalidValueError, MissingDependencyError
from keyrow.pooling.engine import Engine

# The engine for each type of device. Each is a module here.
ENGINES = {"cpu": "cpu", "cuda": "gpu"}
# Torch spells the type out anew each time.
_type_of = cache(attrgetter("type"))


def engine_for(device: torch.device) -> Engine:
    """The engine that runs poolings on `device`."""
    if (kind := _type_of(device)) not in ENGINES:
        raise InvalidValueError(f"keyrow has kernels for cpu and cuda, but none for {device}")
    return engine_named(ENGINES[kind])


@cache
def engine_named(name: str) -> Engine:
    try:
        return import_module(f"{__name__}.{name}")
    except ImportError as error:
        if (error.name or "").partition(".")[0] != "triton":
            raise
        raise MissingDependencyError(
            "keyrow's GPU kernels need Triton; install keyrow with its extra `gpu`"
        ) from None
