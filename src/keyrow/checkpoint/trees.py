"""Nested values with tensors in them, as JSON and a flat set of tensors. Nothing is pickled.

Whatever `flatten` accepts, `read` gives back equal.
"""

import itertools
import json
import math
import re
from collections import Counter
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from keyrow import torch_private
from keyrow.disk.tensorfile import DTYPE_CODES, TensorReader
from keyrow.errors import InvalidTypeError, InvalidValueError
from keyrow.sharding import dtensors

# Well within what Python parses, however deep in its stack the loading happens.
_MAX_DEPTH, _LONGEST_INT = 100, 10**4300 - 1
_SURROGATE_PAIR = re.compile("[\ud800-\udbff][\udc00-\udfff]")
_COUNTERS = "counters:{}"


def flatten(tree: Any, name: str, *, with_shards: bool = False) -> dict[str, Tensor]:
    """A tree's tensors, named by their paths, and its JSON as the bytes of the tensor `name`.

    `with_shards` lets DTensors pass, for a caller that will gather them.
    """
    encoder = _Encoder(name, with_shards)
    text = json.dumps(encoder.encode(tree, name, 0), separators=(",", ":")).encode()
    flat = {name: torch.from_numpy(np.frombuffer(text, np.uint8).copy()), **encoder.tensors}
    if encoder.counters:
        flat[_COUNTERS.format(name)] = torch.tensor(encoder.counters, device="cpu")
    return flat


def read(reader: TensorReader, name: str) -> Any:
    """The tree that was flattened under `name`, with its tensors on the CPU."""
    listed, numbers = _COUNTERS.format(name), itertools.count()
    counters = set(reader.read(listed).tolist() if listed in reader.entries else ())
    makers = {
        "float": float,
        "tensor": reader.read,
        "sparse": lambda parts: _sparse(*parts),
        "dict": lambda pairs: Counter(dict(pairs)) if next(numbers) in counters else dict(pairs),
        "tuple": tuple,
    }

    def untag(tagged: dict[str, Any]) -> Any:
        [(tag, contents)] = tagged.items()
        return makers[tag](contents)  # type: ignore[operator]

    return json.loads(reader.read(name).numpy().tobytes(), object_hook=untag)


class _Encoder:
    def __init__(self, name: str, with_shards: bool) -> None:
        self.tensors: dict[str, Tensor] = {}
        # Which dicts are Counters: MultiStepLR cannot resume with a plain one.
        self.counters: list[int] = []
        self._name, self._with_shards, self._dicts = name, with_shards, 0
        self._ancestors: set[int] = set()

    def encode(self, value: Any, path: str, depth: int) -> Any:
        if depth > _MAX_DEPTH:
            raise InvalidValueError(f"{path[:80]}... is nested too deeply to be saved")
        if isinstance(value, Tensor):
            return self._tensor(value, path)
        if isinstance(value, np.void) and value.dtype.names is not None:
            value = tuple(value[field] for field in value.dtype.names)
        if not isinstance(value, Mapping | list | tuple):
            return _scalar(value, path)
        if id(value) in self._ancestors:
            raise InvalidValueError(f"{path} contains itself, so it cannot be saved")
        self._ancestors.add(id(value))
        if isinstance(value, Mapping):
            encoded: Any = {"dict": self._pairs(value, path, depth + 1)}
        else:
            items = [self.encode(item, f"{path}/{n}", depth + 1) for n, item in enumerate(value)]
            encoded = items if isinstance(value, list) else {"tuple": items}
        self._ancestors.remove(id(value))
        return encoded

    def _pairs(self, mapping: Mapping[Any, Any], path: str, depth: int) -> list[list[Any]]:
        pairs, seen = [], set()
        for key, value in mapping.items():
            encoded = self.encode(key, f"{path}/<key>", depth)
            if (loaded := _as_key(encoded, path)) in seen:
                raise InvalidValueError(f"{path} has two keys that would both load as {loaded!r}")
            seen.add(loaded)
            pairs.append([encoded, self.encode(value, f"{path}/{loaded}", depth)])
        if isinstance(mapping, Counter):
            self.counters.append(self._dicts)
        self._dicts += 1
        return pairs

    def _tensor(self, tensor: Tensor, path: str) -> dict[str, Any]:
        is_shard = isinstance(tensor, dtensors.kind())
        if is_shard and not self._with_shards:
            raise InvalidTypeError(
                f"{path} is a DTensor, of which this rank has only a part; "
                "pass its full_tensor(), which every rank must call"
            )
        local = tensor.detach().to_local() if is_shard else tensor  # type: ignore[attr-defined]
        if kind := _odd_kind(local):
            raise _unsupported(path, f"is a {kind} tensor")
        if tensor.is_sparse:
            # Not coalesced, which would change the order of later sums.
            parts = *torch_private.sparse_parts(tensor), list(tensor.shape)
            try:
                _sparse(*parts)
            except RuntimeError as error:
                raise InvalidValueError(f"{path} is an invalid sparse tensor: {error}") from None
            return {"sparse": self.encode(list(parts), path, 0)}
        _check_memory(local, path)
        # Other readers of safetensors want names in UTF-8, which has no surrogates.
        name = path.encode(errors="backslashreplace").decode()
        while name == self._name or name in self.tensors:
            name += "'"
        self.tensors[name] = tensor
        return {"tensor": name}


def _scalar(value: Any, path: str) -> Any:
    """As its built-in type, whatever a subclass such as an enum makes of `repr` or `==`."""
    # Not times: their `item` is a bare count, without the unit.
    if isinstance(value, np.generic) and value.dtype.kind in "biuf":
        value = value.item()
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, float):
        value = float.__float__(value)
        return value if math.isfinite(value) else {"float": repr(value)}
    if isinstance(value, int):
        if abs(value) > _LONGEST_INT:
            raise InvalidValueError(f"{path} has too many digits; save it as hex()")
        return int.__index__(value)
    if isinstance(value, str):
        if _SURROGATE_PAIR.search(value):
            raise InvalidValueError(
                f"{path} has two surrogates in a row, which JSON would join into one character"
            )
        return str.__str__(value)
    raise _unsupported(path, f"has the type {type(value).__name__}")


def _as_key(encoded: Any, path: str) -> Hashable:
    """What is equal to another's result exactly if the two keys are equal once loaded."""
    match encoded:
        case {"float": text}:
            return float(text)
        case {"tuple": items}:
            return tuple([_as_key(item, path) for item in items])
        case {"tensor": _} | {"sparse": _}:
            return _TensorKey()
        case list() | dict():
            raise InvalidTypeError(f"{path} has a key that would load as a list or a dict")
    return encoded


class _TensorKey:
    """Like a tensor, it is a key that only itself matches."""

    def __repr__(self) -> str:
        return "<tensor>"


def _sparse(indices: Tensor, values: Tensor, shape: list[int]) -> Tensor:
    return torch.sparse_coo_tensor(
        indices.cpu(), values.cpu(), shape, device="cpu", check_invariants=True
    )


def _odd_kind(tensor: Tensor) -> str | None:
    if torch.nn.parameter.is_lazy(tensor):
        return "lazy module's uninitialized"
    if tensor.is_nested or tensor.is_meta:
        return "nested" if tensor.is_nested else "meta"
    if tensor.layout not in (torch.strided, torch.sparse_coo):
        return str(tensor.layout)
    if not tensor.is_sparse and type(tensor) not in (Tensor, torch.nn.Parameter, torch.nn.Buffer):
        return type(tensor).__name__
    return None if tensor.dtype in DTYPE_CODES else str(tensor.dtype)


def _check_memory(tensor: Tensor, path: str) -> None:
    """Try, without touching its bytes, what writing a tensor needs."""
    try:
        if tensor.numel() and not tensor.data_ptr():
            raise RuntimeError("it has no storage")
        tensor.detach().as_strided(tensor.shape, tensor.stride())  # its storage may have shrunk
        if not tensor.is_contiguous():
            torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")  # it may be expanded
    except RuntimeError as error:
        raise InvalidValueError(f"{path} is a tensor that cannot be copied: {error}") from None


def _unsupported(path: str, fault: str) -> InvalidTypeError:
    return InvalidTypeError(
        f"{path} {fault}, but a checkpoint holds only JSON values and plain tensors"
    )
