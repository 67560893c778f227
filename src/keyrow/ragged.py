"""Bags of different lengths, stored end to end."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Self

import numpy as np
import torch
from torch import Tensor

from keyrow.errors import InvalidTypeError, InvalidValueError, UsageError
from keyrow.torch_private import pytree

# Tables are keyed by the ids that `from_codes` gives, so this can never change.
_CODE_BITS = 52
INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)


class Ragged:
    """B bags, of which bag b is `values[offsets[b]:offsets[b + 1]]`.

    Args:
        values: `(N,)` ids, or `(N, ...)` rows.
        offsets: B + 1 integers that start at 0, never fall and end at N. Kept as int64.
        weights: `(N,)` floats, one for each value.

    >>> bags = Ragged.from_lists([[7, 8], [], [9]])
    >>> len(bags), bags.values, bags.offsets
    (3, tensor([7, 8, 9]), tensor([0, 2, 2, 3]))
    """

    __slots__ = ("offsets", "values", "weights")

    def __init__(self, values: Tensor, offsets: Tensor, weights: Tensor | None = None) -> None:
        self.values = _tensor(values, "values")
        self.offsets = _integers(offsets, "offsets", dims=1).contiguous()
        self.weights = None if weights is None else _weights(weights)
        if self.values.dim() == 0:
            raise InvalidValueError("values must have shape (N, ...), but is a single number")
        if self.weights is not None and self.weights.shape != self.values.shape[:1]:
            raise InvalidValueError(
                f"weights must have shape ({len(self.values)},), one for each value, "
                f"not {tuple(self.weights.shape)}"
            )
        # A traced tensor has no contents to check.
        if not torch.compiler.is_compiling():
            _check_offsets(self.offsets, len(self.values))
            has_graph = self.values.requires_grad or getattr(self.weights, "requires_grad", False)
            if has_graph and type(self) is Ragged:
                self.__class__ = RaggedInGraph

    @classmethod
    def from_lists(cls, lists: Sequence[Any], weights: Sequence[Any] | None = None) -> Self:
        """Bags from a list, array or tensor for each; `weights` has the same structure."""
        values, lengths = _concatenate(lists, "lists")
        if weights is None:
            return cls.from_lengths(values, lengths)
        flat_weights, weight_lengths = _concatenate(weights, "weights")
        if len(weight_lengths) != len(lengths):
            raise InvalidValueError(f"weights has {len(weights)} bags, but lists has {len(lists)}")
        for bag, (wanted, given) in enumerate(zip(lengths, weight_lengths, strict=True)):
            if wanted != given:
                raise InvalidValueError(f"bag {bag} has {wanted} values, but {given} weights")
        return cls.from_lengths(values, lengths, flat_weights)

    @classmethod
    def from_lengths(
        cls, values: Tensor, lengths: Tensor | Sequence[int], weights: Tensor | None = None
    ) -> Self:
        """Bags that take `lengths[b]` values each, one after another."""
        values, lengths = _tensor(values, "values"), _integers(lengths, "lengths", dims=1)
        offsets = offsets_of(lengths)
        if not torch.compiler.is_compiling():
            if (lengths < 0).any():
                bag = int((lengths < 0).nonzero()[0])
                raise InvalidValueError(f"lengths[{bag}] is negative: {int(lengths[bag])}")
            if values.dim() and offsets[-1] != len(values):
                raise InvalidValueError(
                    f"lengths add up to {int(offsets[-1])}, but there are {len(values)} values"
                )
        return cls(values, offsets, weights)

    @classmethod
    def from_padded(cls, ids: Tensor, padding: int, weights: Tensor | None = None) -> Self:
        """Bags from `(B, L)` ids, without the id `padding`, wherever it stands.

        >>> Ragged.from_padded(torch.tensor([[0, 0, 5], [6, 7, 0]]), padding=0).tolist()
        [[5], [6, 7]]
        """
        ids = _integers(ids, "ids", dims=2)
        kept = ids != padding
        if weights is not None:
            weights = _weights(weights)
            if weights.shape != ids.shape:
                raise InvalidValueError(
                    f"weights must have the shape of ids, {tuple(ids.shape)}, "
                    f"not {tuple(weights.shape)}"
                )
            return cls(ids[kept], offsets_of(kept.sum(1)), weights[kept])
        return unchecked_ragged(ids[kept], offsets_of(kept.sum(1)), kind=cls)

    @classmethod
    def from_codes(cls, codes: Tensor, found: Tensor | None = None) -> Self:
        """Bags from `(B, L)` semantic ids, empty where the `(B,)` mask `found` is false.

        Code c of level l is the id `c + l * 2**52`, wrapped to int64, whatever L is. So one table
        can hold every level, and codes below 2**52 never share a row.

        >>> Ragged.from_codes(torch.tensor([[3, 3], [4, 5]]), torch.tensor([True, False])).tolist()
        [[3, 4503599627370499], []]
        """
        codes = _integers(codes, "codes", dims=2)
        bags, levels = codes.shape
        if levels > (most := 1 << (64 - _CODE_BITS)):
            raise InvalidValueError(f"codes has {levels} levels, and at most {most} are possible")
        ids = codes + (torch.arange(levels, device=codes.device) << _CODE_BITS)
        if found is None:
            offsets = torch.arange(bags + 1, device=ids.device) * levels
            return unchecked_ragged(ids.flatten(), offsets, kind=cls)
        found = _tensor(found, "found")
        if found.dtype != torch.bool:
            raise InvalidTypeError(f"found must be a bool mask, not {found.dtype}")
        if found.shape != (bags,):
            raise InvalidValueError(f"found must have shape ({bags},), not {tuple(found.shape)}")
        found = found.to(ids.device)
        return unchecked_ragged(ids[found].flatten(), offsets_of(found * levels), kind=cls)

    @classmethod
    def from_nested(cls, nested: Tensor, weights: Tensor | None = None) -> Self:
        """Bags from a jagged nested tensor `(B, j, ...)`. `weights` is flat, or nested alike."""
        if not isinstance(nested, Tensor) or nested.layout != torch.jagged:
            raise InvalidTypeError("nested must be a nested tensor with layout=torch.jagged")
        if not isinstance(nested.shape[1], torch.SymInt):
            raise InvalidValueError(f"nested must be ragged in dimension 1, but is {nested.shape}")
        jagged: Any = nested
        values, offsets, lengths = jagged.values(), jagged.offsets(), jagged.lengths()
        if lengths is None:
            values, offsets = values[offsets[0] : offsets[-1]], offsets - offsets[0]
        else:
            # A view, with gaps between its bags.
            starts, offsets = offsets[: len(lengths)], offsets_of(lengths)
            gaps = (starts - offsets[:-1]).repeat_interleave(lengths)
            values = values[torch.arange(len(gaps), device=gaps.device) + gaps]
        if isinstance(weights, Tensor) and weights.is_nested:
            weighted = cls.from_nested(weights)
            if not torch.equal(weighted.offsets, offsets.long()):
                raise InvalidValueError("weights must have bags of the same lengths as nested")
            weights = weighted.values
        return cls(values, offsets, weights)

    def to_nested(self) -> Tensor:
        """The values, without the weights, as a jagged nested tensor that shares their memory."""
        offsets = self.offsets.to(self.values.device)
        return torch.nested.nested_tensor_from_jagged(self.values, offsets)

    def to_padded(
        self, length: int | None = None, *, keep: Literal["first", "last"] = "first"
    ) -> tuple[Tensor, Tensor]:
        """Values `(B, length, ...)`, zero-padded on the right, and the mask of the real ones.

        `length` is by default that of the longest bag. A longer bag keeps its `keep` entries.

        >>> values, mask = Ragged.from_lists([[1, 2, 3], [4]]).to_padded(2)
        >>> values.tolist(), mask.tolist()
        ([[1, 2], [4, 0]], [[True, True], [True, False]])
        """
        if keep not in ("first", "last"):
            raise InvalidValueError(f"keep must be 'first' or 'last', not {keep!r}")
        offsets = self.offsets.to(self.values.device)
        starts, lengths = offsets[:-1], offsets.diff()
        if length is None:
            if torch.compiler.is_exporting():
                raise UsageError("under torch.export, give to_padded a length")
            length = int(lengths.max()) if len(self) else 0
        if not isinstance(length, int | np.integer) or length < 0:
            raise InvalidValueError(f"length must be an integer of 0 or more, not {length!r}")
        if keep == "last":
            starts = starts + (lengths - length).clamp(min=0)
        places = torch.arange(length, device=offsets.device)
        mask = places < lengths[:, None]
        padded = torch.cat([self.values, self.values.new_zeros(1, *self.values.shape[1:])])
        return padded[torch.where(mask, starts[:, None] + places, self.values.shape[0])], mask

    @property
    def lengths(self) -> Tensor:
        """The `(B,)` sizes of the bags."""
        return self.offsets.diff()

    def tolist(self) -> list[list[Any]]:
        """The values of each bag."""
        values, offsets = self.values.tolist(), self.offsets.tolist()
        return [values[offsets[bag] : offsets[bag + 1]] for bag in range(len(self))]

    def to(self, device: torch.device | str | int, non_blocking: bool = False) -> Self:
        """The same bags on `device`. No dtype changes: a cast would destroy ids."""
        if not isinstance(device, torch.device | str | int):
            raise InvalidTypeError(f"Ragged.to takes a device, not {device!r}")
        return pytree.tree_map(lambda part: part.to(device, non_blocking=non_blocking), self)

    def pin_memory(self) -> Self:
        """The same bags in page-locked memory."""
        return pytree.tree_map(Tensor.pin_memory, self)

    def __len__(self) -> int:
        return self.offsets.shape[0] - 1

    def __repr__(self) -> str:
        weights = "" if self.weights is None else f", weights={self.weights!r}"
        return f"Ragged(values={self.values!r}, offsets={self.offsets!r}{weights})"


@dataclass(init=False, repr=False, eq=False)
class RaggedInGraph(Ragged):
    """Bags with gradients; and any float rows of a lookup, which FSDP2 must cast in eval too.

    DDP and FSDP2 look for tensors only in the built-in containers and in dataclasses. Bags of ids
    must not be one, or Lightning would take the number of their values for the size of the batch.
    """

    __slots__ = ()

    values: Tensor = field()
    offsets: Tensor = field()
    weights: Tensor | None = field()

    def __reduce__(self) -> tuple[Any, ...]:
        return Ragged, (self.values, self.offsets, self.weights)


def unchecked_ragged(
    values: Tensor, offsets: Tensor, weights: Tensor | None = None, kind: type = Ragged
) -> Any:
    """Bags from parts that are known to be valid."""
    bags: Any = object.__new__(kind)
    bags.values, bags.offsets, bags.weights = values, offsets, weights
    return bags


def _named_parts(bags: Ragged) -> tuple[list[tuple[Any, Tensor]], None]:
    names = ("values", "offsets") if bags.weights is None else ("values", "offsets", "weights")
    return [(pytree.GetAttrKey(name), getattr(bags, name)) for name in names], None


# torch.compile finds the tensors of a module's inputs and outputs this way.
for _kind in Ragged, RaggedInGraph:
    pytree.register_pytree_node(
        _kind,
        lambda bags: ([part for _, part in _named_parts(bags)[0]], None),
        lambda parts, _, kind=_kind: unchecked_ragged(*parts, kind=kind),  # type: ignore[misc]
        serialized_type_name=f"keyrow.{_kind.__name__}",
        flatten_with_keys_fn=_named_parts,
    )


def _tensor(data: Any, name: str) -> Tensor:
    if isinstance(data, Tensor):
        if data.layout != torch.strided or data.is_nested:
            raise InvalidTypeError(f"{name} must be a dense tensor; see Ragged.from_nested")
        return data
    if isinstance(data, np.ndarray):
        data = np.require(data, requirements=["C", "W"])
    elif isinstance(data, Sequence) and not data:
        return torch.empty(0, dtype=torch.int64)
    try:
        return torch.as_tensor(data)
    except (TypeError, ValueError, RuntimeError, OverflowError) as error:
        raise InvalidTypeError(
            f"{name} must hold numbers ({error}). keyrow.to_ids turns strings and uint64 into ids."
        ) from None


def _integers(data: Any, name: str, *, dims: int) -> Tensor:
    tensor = _tensor(data, name)
    if tensor.dtype not in INTEGERS:
        raise InvalidTypeError(f"{name} must be int64 or int32, not {tensor.dtype}")
    if tensor.dim() != dims:
        raise InvalidValueError(f"{name} must be {dims}-D, but has shape {tuple(tensor.shape)}")
    return tensor.long()


def _weights(data: Any) -> Tensor:
    weights = _tensor(data, "weights")
    return weights if weights.is_floating_point() else weights.float()


def offsets_of(lengths: Tensor) -> Tensor:
    return torch.nn.functional.pad(lengths.cumsum(0), (1, 0))


def _concatenate(bags: Sequence[Any], name: str) -> tuple[Tensor, list[int]]:
    try:
        lengths = [len(bag) for bag in bags]
    except TypeError:
        raise InvalidTypeError(f"{name} must hold a list for each bag, like [[1, 2], []]") from None
    if all(isinstance(bag, list | tuple) for bag in bags):
        return _tensor([value for bag in bags for value in bag], name), lengths
    # An empty bag has no say in the dtype: `torch.tensor([])` is float.
    parts = [_tensor(bag, name) for bag in bags if len(bag)]
    if len({part.shape[1:] for part in parts}) > 1:
        raise InvalidValueError(f"the values in {name} must all have one shape")
    return torch.cat(parts) if parts else _tensor([], name), lengths


def _check_offsets(offsets: Tensor, size: int) -> None:
    if offsets.is_meta:
        return
    # NumPy's calls cost a fifth of torch's.
    bounds = offsets.cpu().numpy()
    if not len(bounds) or bounds[0] != 0:
        found = f"starts at {bounds[0]}" if len(bounds) else "is empty"
        raise InvalidValueError(f"offsets must start at 0, but {found}")
    if (falls := bounds[1:] < bounds[:-1]).any():
        at = int(falls.argmax()) + 1
        raise InvalidValueError(
            f"offsets must never fall, but offsets[{at}] is {bounds[at]} after {bounds[at - 1]}"
        )
    if bounds[-1] != size:
        raise InvalidValueError(
            f"offsets must end at the number of values, {size}, but ends at {bounds[-1]}. "
            "B bags take B + 1 offsets."
        )
