"""Bags of different lengths, stored end to end."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Self, overload

import numpy as np
import torch
from torch import Tensor

from keyrow import ragged_selection as selection
from keyrow.errors import InvalidTypeError, InvalidValueError
from keyrow.ragged_parts import (
    as_integers,
    as_tensor,
    as_weights,
    check_offsets,
    concatenate,
    listed,
    offsets_of,
    parts_of_nested,
    values_of,
)
from keyrow.torch_private import pytree

# Tables are keyed by the ids that `from_codes` gives, so this can never change.
_CODE_BITS = 52


class Ragged:
    """B lists of different lengths, called bags, stored end to end without padding.

    Bag b is `values[offsets[b]:offsets[b + 1]]`. This is how a batch holds a column of lists, such
    as each user's history. The three arguments are also attributes.

    Args:
        values: `(N,)` ids, or `(N, ...)` rows of any dtype.
        offsets: `(B + 1,)` integers that start at 0, never fall and end at N. They become int64.
        weights: `(N,)` floats, one for each value, by which pooling multiplies its row.

    Example:
        >>> import torch, keyrow as kr
        >>> bags = kr.Ragged(torch.tensor([7, 8, 9]), offsets=torch.tensor([0, 2, 2, 3]))
        >>> len(bags), bags.lengths, bags.to("cpu").tolist()
        (3, tensor([2, 0, 1]), [[7, 8], [], [9]])
        >>> kr.Ragged.from_lengths(bags.values, [1, 2]).tolist()
        [[7], [8, 9]]
        >>> kr.Ragged.from_nested(bags.to_nested()).tolist()
        [[7, 8], [], [9]]
    """

    __slots__ = ("offsets", "values", "weights")

    def __init__(self, values: Tensor, offsets: Tensor, weights: Tensor | None = None) -> None:
        self.values = as_tensor(values, "values")
        self.offsets = as_integers(offsets, "offsets", dims=1).contiguous()
        self.weights = None if weights is None else as_weights(weights)
        if self.values.dim() == 0:
            raise InvalidValueError("values must have shape (N, ...), but is a single number")
        if self.weights is not None and self.weights.shape != self.values.shape[:1]:
            raise InvalidValueError(
                f"weights must have shape ({len(self.values)},), one for each value, "
                f"not {tuple(self.weights.shape)}"
            )
        # A traced tensor has no contents to check.
        if not torch.compiler.is_compiling():
            check_offsets(self.offsets, len(self.values))
            has_graph = self.values.requires_grad or getattr(self.weights, "requires_grad", False)
            if has_graph and type(self) is Ragged:
                self.__class__ = RaggedInGraph

    @classmethod
    def from_lists(cls, lists: Sequence[Any], weights: Sequence[Any] | None = None) -> Self:
        """Make bags from Python lists.

        Args:
            lists: A list, array or tensor for each of the B bags. Strings, bytes and None become
                ids as in `to_ids`. Numbers alone stay as they are.
            weights: A number for each value, in lists of the same lengths.

        Example:
            >>> import keyrow as kr
            >>> kr.Ragged.from_lists([["42", "user_7"], []]).tolist()
            [[42, -293856017345041099], []]
        """
        bags = listed(lists, "lists")
        if any(isinstance(each, Ragged) for each in (lists, *bags)):  # which would lose its weights
            raise InvalidTypeError("from_lists takes no Ragged; Ragged.cat(parts) joins several")
        values, lengths = values_of(bags)
        if weights is None:
            return cls.from_lengths(values, lengths)
        weights = listed(weights, "weights")
        flat_weights, weight_lengths = concatenate(weights, "weights")
        if len(weight_lengths) != len(lengths):
            raise InvalidValueError(f"weights has {len(weights)} bags, but lists has {len(bags)}")
        for bag, (wanted, given) in enumerate(zip(lengths, weight_lengths, strict=True)):
            if wanted != given:
                raise InvalidValueError(f"bag {bag} has {wanted} values, but {given} weights")
        return cls.from_lengths(values, lengths, flat_weights)

    @classmethod
    def from_lengths(
        cls, values: Tensor, lengths: Tensor | Sequence[int], weights: Tensor | None = None
    ) -> Self:
        """Make bags that take `lengths[b]` values each, one after another.

        Args:
            values: `(N,)` ids, or `(N, ...)` rows.
            lengths: `(B,)` integers that add up to N.
            weights: `(N,)` floats, one for each value.
        """
        values, lengths = as_tensor(values, "values"), as_integers(lengths, "lengths", dims=1)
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
        """Make bags from a padded matrix of ids.

        Args:
            ids: `(B, L)` integers.
            padding: The id to leave out, wherever it stands.
            weights: `(B, L)` floats, one for each id.

        Example:
            >>> import torch, keyrow as kr
            >>> kr.Ragged.from_padded(torch.tensor([[0, 0, 5], [6, 7, 0]]), padding=0).tolist()
            [[5], [6, 7]]
        """
        ids = as_integers(ids, "ids", dims=2)
        kept = ids != padding
        if weights is not None:
            weights = as_weights(weights)
            if weights.shape != ids.shape:
                raise InvalidValueError(
                    f"weights must have the shape of ids, {tuple(ids.shape)}, "
                    f"not {tuple(weights.shape)}"
                )
            return cls(ids[kept], offsets_of(kept.sum(1)), weights[kept])
        return unchecked_ragged(ids[kept], offsets_of(kept.sum(1)), kind=cls)

    @classmethod
    def from_codes(cls, codes: Tensor, found: Tensor | None = None) -> Self:
        """Make bags from semantic ids, which describe each item by one code at each of L levels.

        Code c of level l becomes the id `c + l * 2**52`, wrapped to int64, whatever L is. So one
        table can hold every level, and codes below 2**52 never share a row.

        Args:
            codes: `(B, L)` integers, with L at most 4,096.
            found: `(B,)` bools, as a source's `read` gives them. A bag is empty where it is false.

        Example:
            >>> import torch, keyrow as kr
            >>> codes, found = torch.tensor([[3, 3], [4, 5]]), torch.tensor([True, False])
            >>> kr.Ragged.from_codes(codes, found).tolist()
            [[3, 4503599627370499], []]
        """
        codes = as_integers(codes, "codes", dims=2)
        bags, levels = codes.shape
        if levels > (most := 1 << (64 - _CODE_BITS)):
            raise InvalidValueError(f"codes has {levels} levels, and at most {most} are possible")
        ids = codes + (torch.arange(levels, device=codes.device) << _CODE_BITS)
        if found is None:
            offsets = torch.arange(bags + 1, device=ids.device) * levels
            return unchecked_ragged(ids.flatten(), offsets, kind=cls)
        found = as_tensor(found, "found")
        if found.dtype != torch.bool:
            raise InvalidTypeError(f"found must be a bool mask, not {found.dtype}")
        if found.shape != (bags,):
            raise InvalidValueError(f"found must have shape ({bags},), not {tuple(found.shape)}")
        found = found.to(ids.device)
        return unchecked_ragged(ids[found].flatten(), offsets_of(found * levels), kind=cls)

    @classmethod
    def from_nested(cls, nested: Tensor, weights: Tensor | None = None) -> Self:
        """Make bags from one of torch's nested tensors.

        Args:
            nested: A `(B, j, ...)` tensor of the layout `torch.jagged`.
            weights: `(N,)` floats, or a nested tensor whose bags have the same lengths.
        """
        values, offsets = parts_of_nested(nested)
        if isinstance(weights, Tensor) and weights.is_nested:
            weighted = cls.from_nested(weights)
            if not torch.equal(weighted.offsets, offsets.long()):
                raise InvalidValueError("weights must have bags of the same lengths as nested")
            weights = weighted.values
        return cls(values, offsets, weights)

    @classmethod
    def cat(cls, parts: Sequence["Ragged"]) -> Self:
        """Join the bags of several `Ragged`, one after another.

        Args:
            parts: At least one `Ragged`. If only some have weights, the others' weights are ones.

        Example:
            >>> import keyrow as kr
            >>> one, other = kr.Ragged.from_lists([[1, 2]]), kr.Ragged.from_lists([[], [3]])
            >>> kr.Ragged.cat([one, other]).tolist()
            [[1, 2], [], [3]]
        """
        if not isinstance(parts, Sequence) or not all(isinstance(p, Ragged) for p in parts):
            raise InvalidTypeError("parts must be a list of Ragged, as in Ragged.cat([one, other])")
        if not parts:
            raise InvalidValueError("parts is empty, but Ragged.cat needs at least one Ragged")
        kind = RaggedInGraph if any(isinstance(part, RaggedInGraph) for part in parts) else cls
        return unchecked_ragged(*selection.joined(list(map(_parts_of, parts))), kind=kind)

    def repeat_interleave(self, repeats: int | Tensor | Sequence[int]) -> Self:
        """Repeat each bag in place, with its weights, as to score many items for one history.

        Args:
            repeats: How often each bag comes: one number for all, or `(B,)` integers.

        Example:
            >>> import keyrow as kr
            >>> kr.Ragged.from_lists([[1, 2], [3]]).repeat_interleave(2).tolist()
            [[1, 2], [1, 2], [3], [3]]
        """
        return unchecked_ragged(*selection.repeated(_parts_of(self), repeats), kind=type(self))

    def to_nested(self) -> Tensor:
        """Give a `(B, j, ...)` jagged tensor that shares the values' memory, without weights."""
        offsets = self.offsets.to(self.values.device)
        return torch.nested.nested_tensor_from_jagged(self.values, offsets)

    def to_padded(
        self,
        length: int | None = None,
        *,
        keep: Literal["first", "last"] = "first",
        pad: Literal["right", "left"] = "right",
    ) -> tuple[Tensor, Tensor]:
        """Pad the bags with zeros to one length. The weights are left out.

        Args:
            length: The places for each bag. By default, as many as the longest bag needs.
            keep: Whether a longer bag keeps its "first" or its "last" entries.
            pad: Whether the zeros of a shorter bag go on the "right" or on the "left".

        Returns:
            The `(B, length, ...)` values, and `(B, length)` bools that are true at the real ones.

        Example:
            >>> import keyrow as kr
            >>> values, mask = kr.Ragged.from_lists([[1, 2, 3], [4]]).to_padded(2)
            >>> values.tolist(), mask.tolist()
            ([[1, 2], [4, 0]], [[True, True], [True, False]])
        """
        return selection.padded(self.values, self.offsets, length, keep, pad)

    @property
    def lengths(self) -> Tensor:
        """The `(B,)` sizes of the bags, as int64."""
        return self.offsets.diff()

    def tolist(self) -> list[list[Any]]:
        """Give the values of each bag as a Python list."""
        values, offsets = self.values.tolist(), self.offsets.tolist()
        return [values[offsets[bag] : offsets[bag + 1]] for bag in range(len(self))]

    def to(self, device: torch.device | str | int, non_blocking: bool = False) -> Self:
        """Give the same bags on another device. No dtype changes, since a cast would destroy ids.

        Args:
            device: Where the values, offsets and weights go.
            non_blocking: As for `torch.Tensor.to`.
        """
        if not isinstance(device, (torch.device, str, int)):
            raise InvalidTypeError(f"Ragged.to takes a device, not {device!r}")
        return pytree.tree_map(lambda part: part.to(device, non_blocking=non_blocking), self)

    def pin_memory(self) -> Self:
        """Give the same bags in page-locked memory, from which a copy to a GPU need not wait."""
        return pytree.tree_map(Tensor.pin_memory, self)

    def __len__(self) -> int:
        """Give B, the number of bags."""
        return self.offsets.shape[0] - 1

    @overload
    def __getitem__(self, index: int) -> Tensor: ...
    @overload
    def __getitem__(self, index: slice | list[Any] | range | Tensor | np.ndarray) -> Self: ...
    # Loops work through this. With `__iter__`, Lightning would take a bag's size for the batch's.
    def __getitem__(self, index: Any) -> Any:
        """Pick one bag, or several.

        Args:
            index: An integer gives a view of that bag's values. A slice, a list or tensor of
                integers, or a `(B,)` mask gives a `Ragged` of those bags, with their weights.

        Example:
            >>> import keyrow as kr
            >>> bags = kr.Ragged.from_lists([[1, 2], [], [3]])
            >>> bags[0], bags[1:].tolist(), bags[bags.lengths > 0].tolist()
            (tensor([1, 2]), [[], [3]], [[1, 2], [3]])
        """
        if selection.is_one_number(index):
            return selection.one_bag(self.values, self.offsets, int(index))
        return unchecked_ragged(*selection.some_bags(_parts_of(self), index), kind=type(self))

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


def _parts_of(bags: Ragged) -> selection.Parts:
    return bags.values, bags.offsets, bags.weights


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
