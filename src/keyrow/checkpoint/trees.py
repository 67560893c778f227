"""Nested values with tensors in them, as JSON and a flat set of tensors. Nothing is pickled."""

import json
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from keyrow.errors import InvalidTypeError
from keyrow.tables.tensorfile import DTYPE_CODES, TensorReader


def flatten(tree: Any, name: str) -> dict[str, Tensor]:
    """A tree's tensors, named by their paths, and its JSON as the bytes of the tensor `name`."""
    tensors: dict[str, Tensor] = {}

    def encode(value: Any, path: str) -> Any:
        if isinstance(value, np.generic):
            value = value.item()
        if isinstance(value, float) and not math.isfinite(value):
            return {"float": repr(value)}
        if value is None or isinstance(value, bool | int | float | str):
            return value
        if isinstance(value, Tensor) and value.layout == torch.sparse_coo:
            whole = value.coalesce()
            return {"sparse": encode([whole.indices(), whole.values(), list(value.shape)], path)}
        if isinstance(value, Tensor) and _is_plain(value):
            while path in tensors:
                path += "'"
            tensors[path] = value
            return {"tensor": path}
        if isinstance(value, Mapping):
            return {"dict": [[encode(k, path), encode(v, f"{path}/{k}")] for k, v in value.items()]}
        if isinstance(value, list | tuple):
            items = [encode(item, f"{path}/{n}") for n, item in enumerate(value)]
            return items if isinstance(value, list) else {"tuple": items}
        kind = f"{value.type()} tensor" if isinstance(value, Tensor) else type(value).__name__
        raise InvalidTypeError(
            f"{path} is a {kind}, but a checkpoint holds only JSON values and plain tensors"
        )

    text = json.dumps(encode(tree, name), separators=(",", ":")).encode()
    return {name: torch.from_numpy(np.frombuffer(text, np.uint8).copy()), **tensors}


def read(reader: TensorReader, name: str) -> Any:
    """The tree that was flattened under `name`, with its tensors on the CPU."""
    makers = {
        "float": float,
        "tensor": reader.read,
        "sparse": lambda parts: torch.sparse_coo_tensor(*parts, check_invariants=True),
        "dict": dict,
        "tuple": tuple,
    }

    def decode(tagged: dict[str, Any]) -> Any:
        [(tag, contents)] = tagged.items()
        return makers[tag](contents)  # type: ignore[operator]

    return json.loads(reader.read(name).numpy().tobytes(), object_hook=decode)


def _is_plain(tensor: Tensor) -> bool:
    ordinary = type(tensor) in (Tensor, torch.nn.Parameter, torch.nn.Buffer) and not tensor.is_meta
    return ordinary and tensor.layout == torch.strided and tensor.dtype in DTYPE_CODES
