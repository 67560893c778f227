"""The id rule: how any key becomes an int64. Stored tables depend on it, so it never changes."""

import math
import sys
from collections.abc import Iterable, Mapping, Set
from decimal import Decimal
from functools import cache
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from keyrow.buffers import address_of
from keyrow.devices import on_host
from keyrow.errors import InvalidTypeError, InvalidValueError, KeyrowError

# The id of null, of NaN and of the empty string.
NULL_ID = -1205034819632174695

_TEXTS_A_PIECE = 16_384
_KINDS = "ids are integers, whole floats, strings or bytes"


class BadIdError(KeyrowError):
    """One value cannot be an id. `position` is its flat index, and `reason` says why."""

    def __init__(self, position: int, reason: str, name: str = "values") -> None:
        super().__init__(position, reason, name)
        self.position, self.reason, self.name = position, reason, name

    def __str__(self) -> str:
        return f"{self.name}[{self.position}]: {self.reason}"


class BadIdValueError(BadIdError, InvalidValueError):
    """A number is not whole, or is too large to be exact."""


class BadIdTypeError(BadIdError, InvalidTypeError):
    """A value in a list is neither a number nor text."""


def to_ids(values: Any) -> Tensor:
    """Turn keys, such as strings, into the int64 ids that tables take.

    The loader follows the same rule. It never changes, so a key has one id on every machine.

    - An integer is itself, and a uint64 is reinterpreted. A float must be whole, and small enough
      to be exact: below 2**53 in magnitude, or 2**24 for float32.
    - A string that spells an int64 or uint64 canonically, with or without a final ".0", is that
      integer. Any other string or bytes is the XXH64, seed 0, of its UTF-8 bytes.
    - Null and NaN are the id of the empty string.

    Args:
        values: A list, a tensor, a NumPy or Arrow array, or a pandas or Polars series.

    Returns:
        An int64 tensor of the same shape. It may share memory with a tensor or NumPy array that was
        given, and it stays on a tensor's device.

    Example:
        >>> import keyrow as kr
        >>> kr.to_ids([42, 42.0, "42", "42.0", "user_7", None]).tolist()
        [42, 42, 42, 42, -293856017345041099, -1205034819632174695]
    """
    return _convert(values, "values")


def id_tensor(ids: Any, name: str = "ids") -> Tensor:
    """The argument `name` of a source's method, as a contiguous `(N,)` int64 tensor on the CPU.

    Float tensors are refused: they are rows passed by mistake, or ids that a cast has rounded.
    """
    if type(ids) is Tensor and ids.dtype is torch.int64 and ids.layout is torch.strided:
        if ids.is_cpu and ids.dim() == 1:
            return ids.contiguous()
    else:
        if isinstance(ids, Tensor) and ids.is_floating_point():
            raise InvalidTypeError(
                f"{name} must be an integer tensor, not {ids.dtype}. "
                "keyrow.to_ids converts whole floats."
            )
        ids = _convert(ids, name)
    if ids.dim() != 1:
        raise InvalidValueError(f"{name} must have shape (N,), not {tuple(ids.shape)}")
    if ids.is_meta:
        raise InvalidValueError(f"{name} is on the meta device, so it holds no ids")
    return on_host(ids).contiguous()


def ids_of_strings(strings: list[str]) -> np.ndarray | None:
    """Ids without a Python call for each string. None if one holds a NUL, or is not Unicode."""
    try:
        text = np.frombuffer("\0".join(strings).encode(), np.uint8)
    except UnicodeEncodeError:
        return None
    ids = np.empty(count := len(strings), np.int64)
    job = count, max(count, 1), address_of(text), len(text), address_of(ids)
    [left_over] = _kernels().joined_to_ids.launch([job])
    return None if left_over else ids


def holds_polars_objects(column: Any) -> bool:
    """Such a series gives Arrow the addresses of its objects, which differ for equal values."""
    kind = getattr(column, "dtype", None)
    while hasattr(kind, "inner"):
        kind = kind.inner  # type: ignore[union-attr]
    return str(kind) == "Object"


def _convert(values: Any, name: str) -> Tensor:
    try:
        if isinstance(values, Tensor):
            return _from_tensor(values, name)
        return torch.from_numpy(_from_collection(values, name))
    except BadIdError as error:
        raise type(error)(error.position, error.reason, name) from None


def _from_tensor(values: Tensor, name: str) -> Tensor:
    if values.layout != torch.strided or values.is_nested:
        raise InvalidTypeError(f"{name} must be a dense tensor, not a sparse or nested one")
    if values.dtype == torch.bool or values.is_complex():
        raise InvalidTypeError(f"{name} has dtype {values.dtype}, but {_KINDS}")
    if values.is_floating_point():
        floats = values.detach().cpu().double().numpy()
        ids = _from_floats(floats, torch.finfo(values.dtype).eps)
        return torch.from_numpy(ids).to(values.device)
    return values.view(torch.int64) if values.dtype == torch.uint64 else values.long()


def _from_collection(values: Any, name: str) -> np.ndarray:
    if isinstance(values, np.ndarray):
        return _from_numpy(values, name)
    # Whoever holds an Arrow array has imported pyarrow. Nobody else should pay for that.
    arrow = sys.modules.get("pyarrow")
    if arrow and isinstance(values, arrow.Array | arrow.ChunkedArray):
        return _from_arrow(values, name)
    if hasattr(values, "columns"):
        raise InvalidTypeError(f"{name} is a whole table; pass its id column")
    if isinstance(getattr(values, "dtype", None), np.dtype) and hasattr(values, "to_numpy"):
        return _from_numpy(values.to_numpy(), name)
    if holds_polars_objects(values):
        return _from_objects(values.to_list())
    if hasattr(values, "dtype") and hasattr(values, "__len__"):
        # A nullable column of integers would pass through float64 on its way to NumPy.
        import pyarrow as pa

        try:
            column = values.to_arrow() if hasattr(values, "to_arrow") else pa.array(values)
        except (pa.ArrowException, TypeError):
            return _from_objects(list(values))
        return _from_arrow(column, name)
    if isinstance(values, str | bytes | bytearray | Mapping) or not isinstance(values, Iterable):
        raise InvalidTypeError(
            f"{name} must be a list, array or tensor, not {type(values).__name__}. "
            "Put a single id in a list."
        )
    if isinstance(values, Set) and not isinstance(values, type({}.keys())):
        raise InvalidTypeError(f"{name} is a set, which has no order; pass a list")
    return _from_objects(values if isinstance(values, list) else list(values))


def _from_numpy(values: np.ndarray, name: str) -> np.ndarray:
    kind = values.dtype.kind
    if isinstance(values, np.ma.MaskedArray):
        present = ~np.ma.getmaskarray(values)
        return np.where(present, _from_numpy(values.filled(0), name), NULL_ID)
    if kind in "iu":
        # Torch takes neither negative strides nor read-only memory.
        return np.require(
            np.asarray(values).astype(np.int64, copy=False), requirements=["C", "A", "W"]
        )
    if kind == "f":
        return _from_floats(values, float(np.finfo(values.dtype).eps))
    if kind in "OUST":
        ids = _from_objects(values.ravel().tolist())
        if ids.size != values.size:
            raise InvalidTypeError(f"{name} holds lists, but {_KINDS}. Build a Ragged.")
        return ids.reshape(values.shape)
    raise InvalidTypeError(f"{name} has dtype {values.dtype}, but {_KINDS}")


def _from_floats(values: np.ndarray, eps: float) -> np.ndarray:
    """`eps` belongs to the dtype that the values came in: from 2 / eps on, it skips integers."""
    limit = min(2 / eps, 2.0**53)
    null = np.isnan(values)
    bad = ~null & ((np.abs(values) >= limit) | (values != np.trunc(values)))
    if bad.any():
        position = int(bad.argmax())
        raise BadIdValueError(position, _float_fault(float(values.flat[position]), limit))
    ids = np.where(null, 0, values).astype(np.int64)
    ids[null] = NULL_ID
    return ids


def _float_fault(value: float, limit: float) -> str:
    if not value.is_integer():
        return f"{value!r} is not a whole number, so it cannot be an id"
    return (
        f"{value!r} may have lost digits, since its float type is exact only below "
        f"2**{int(math.log2(limit))}. Keep such ids as integers or strings."
    )


def _from_objects(values: list[Any]) -> np.ndarray:
    kinds = set(map(type, values))
    if kinds <= {int}:
        try:
            return np.array(values, dtype=np.int64)
        except OverflowError:
            pass
    if kinds == {str} and (ids := ids_of_strings(values)) is not None:
        return ids
    if kinds <= {list, tuple}:
        if len(set(map(len, values))) > 1:
            raise BadIdTypeError(
                next(i for i, row in enumerate(values) if len(row) != len(values[0])),
                "lists of different lengths make no tensor. Flatten them and build a Ragged.",
            )
        flat = _from_objects([value for row in values for value in row])
        return flat.reshape(len(values), len(values[0]), *flat.shape[1:])
    texts = [_spell(position, value) for position, value in enumerate(values)]
    offsets = np.zeros(len(texts) + 1, np.int64)
    np.cumsum(np.fromiter(map(len, texts), np.int64, len(texts)), out=offsets[1:])
    return _from_text(np.frombuffer(b"".join(texts), np.uint8), offsets)


def _spell(position: int, value: Any) -> bytes:
    """The text that has the same id as `value`."""
    if isinstance(value, str):
        try:
            return value.encode()
        except UnicodeEncodeError:
            raise BadIdValueError(position, f"{value!r} is not valid Unicode") from None
    if isinstance(value, bytes | bytearray):
        return bytes(value)
    if value is None or type(value).__name__ == "NAType":
        return b""
    if isinstance(value, Tensor) and value.dim() == 0 and not value.is_floating_point():
        value = value.item()
    if isinstance(value, float | np.floating):
        if math.isnan(value):
            return b""
        limit = min(2 / float(np.finfo(type(value)).eps), 2.0**53)
        value = float(value)
        if abs(value) >= limit or not value.is_integer():
            raise BadIdValueError(position, _float_fault(value, limit))
    elif isinstance(value, Decimal):
        if not value.is_finite() or value != value.to_integral_value():
            raise BadIdValueError(position, f"{value} is not a whole number, so it cannot be an id")
    elif isinstance(value, bool) or not isinstance(value, int | np.integer):
        raise BadIdTypeError(position, f"this has the type {type(value).__name__}, but {_KINDS}")
    if not -(2**63) <= int(value) < 2**64:
        raise BadIdValueError(
            position, "this integer does not fit in 64 bits. Pass it as a string, to be hashed."
        )
    return b"%d" % int(value)


@cache
def _kernels() -> ModuleType:
    # Numba is slow to import, and integers do not need it.
    from keyrow.kernels.cpu import ids

    return ids


def _from_text(text: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    ids = np.empty(len(offsets) - 1, np.int64)
    if _kernels().text_to_ids(len(ids), text, len(text), offsets, ids, grain=_TEXTS_A_PIECE):
        raise InvalidValueError("a string array is damaged: its offsets lie outside its text")
    return ids


def _from_arrow(values: Any, name: str) -> np.ndarray:
    import pyarrow as pa

    if isinstance(values, pa.ChunkedArray):
        parts: list[np.ndarray] = []
        try:
            for chunk in values.chunks:
                parts.append(_from_arrow(chunk, name))
        except BadIdError as error:
            raise type(error)(error.position + sum(map(len, parts)), error.reason) from None
        return parts[0] if len(parts) == 1 else np.concatenate([np.empty(0, np.int64), *parts])

    kind, types = values.type, pa.types
    if values.null_count == len(values):
        return np.full(len(values), NULL_ID, np.int64)
    if isinstance(values, pa.ExtensionArray):
        return _from_arrow(values.storage, name)
    if types.is_dictionary(kind):
        return _from_dictionary(values, name)
    if types.is_decimal(kind):
        return _from_objects(values.to_pylist())
    if types.is_floating(kind):
        return _from_numpy(values.to_numpy(zero_copy_only=False), name)
    if types.is_integer(kind):
        ids = _from_numpy((values.fill_null(0) if values.null_count else values).to_numpy(), name)
    elif types.is_string(kind) or types.is_binary(kind):
        ids = _from_arrow_text(values, np.int32)
    elif types.is_large_string(kind) or types.is_large_binary(kind):
        ids = _from_arrow_text(values, np.int64)
    elif kind in (pa.string_view(), pa.binary_view()) or types.is_fixed_size_binary(kind):
        ids = _from_arrow_text(cast_text(values, pa.large_binary()), np.int64)
    else:
        raise InvalidTypeError(f"{name} has type {kind}, but {_KINDS}")
    if values.null_count:
        ids[values.is_null().to_numpy(zero_copy_only=False)] = NULL_ID
    return ids


def cast_text(array: Any, kind: Any) -> Any:
    """Arrow's `cast`, also from views, for which it has no kernel before its release 18."""
    import pyarrow as pa

    try:
        return array.cast(kind)
    except pa.ArrowNotImplementedError:
        return pa.array(array.to_pylist(), kind)


def _from_arrow_text(values: Any, offset_type: type) -> np.ndarray:
    _, offsets, text = values.buffers()
    bounds: np.ndarray = np.frombuffer(offsets, offset_type, values.offset + len(values) + 1)
    return _from_text(
        np.frombuffer(text or b"", np.uint8), bounds[values.offset :].astype(np.int64, copy=False)
    )


def _from_dictionary(values: Any, name: str) -> np.ndarray:
    """Convert each entry once, unless a slice uses few of them or one cannot be an id."""
    if len(values.dictionary) <= len(values):
        try:
            entries = _from_arrow(values.dictionary, name)
        except BadIdError:
            pass
        else:
            if not values.null_count:
                return entries.take(values.indices.to_numpy())
            indices = values.indices.cast("int64").fill_null(len(entries)).to_numpy()
            return np.append(entries, NULL_ID)[indices]
    if values.type.value_type in ("string_view", "binary_view"):
        # Arrow cannot gather views.
        return _from_arrow(cast_text(values.dictionary, "large_binary").take(values.indices), name)
    return _from_arrow(values.dictionary_decode(), name)
