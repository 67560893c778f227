"""The result of a lookup: features by name, most of which lie side by side in one matrix."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from keyrow.errors import InvalidTypeError, MissingKeyError, UsageError
from keyrow.torch_private import pytree, version_of

_CHANGED_UNDER = (
    "{} was changed in place, and with it {}, which shares its memory and was already in use; "
    "change a clone, or use an operation that is not in place"
)


# DDP and FSDP look for tensors only in the built-in containers and in dataclasses.
@dataclass(init=False, repr=False, eq=False)
class Vectors(Mapping[str, Any]):
    """What `Embeddings` gives: a read-only mapping from feature name to tensor or `Ragged`.

    It is a pytree, and `Vectors(mapping)` builds one again from its features. A feature may be
    changed in place, which shows in `concat()`.

    Args:
        joined: A matrix of the features that are None, with these `widths`, to split on demand.
        pooled: Without one, the features that `concat` joins. By default, all matrices.

    >>> Vectors({"user": torch.zeros(1, 2), "item": torch.ones(1, 1)}).concat()
    tensor([[0., 0., 1.]])
    """

    features: dict[str, Any]

    def __init__(
        self,
        features: Mapping[str, Any],
        joined: Tensor | None = None,
        widths: Sequence[int] = (),
        pooled: Sequence[str] | None = None,
    ) -> None:
        if joined is None and pooled is None:
            pooled = [n for n, f in features.items() if isinstance(f, Tensor) and f.dim() == 2]
        self._features, self._joined, self._widths, self._pooled = features, joined, widths, pooled
        # The matrix's version when it was split into parts that autograd takes for copies.
        self._split_at: int | None = None
        self._is_matrix_in_use = False

    @property  # type: ignore[no-redef]
    def features(self) -> dict[str, Any]:
        """The features as a plain dict."""
        self._split()
        return dict(self._features)

    @property
    def pooled(self) -> list[str]:
        """The names of the features that `concat` joins."""
        if self._pooled is None:
            return [name for name, feature in self._features.items() if feature is None]
        return list(self._pooled)

    def concat(self) -> Tensor:
        """The `(B, D)` features side by side, in their declared order.

        That takes no copy, unless a feature was changed in place or the mapping was built again.
        """
        if self._joined is None or (self._split_at is not None and self._may_have_new_part()):
            if not self._pooled:
                raise UsageError('there is nothing to concatenate: every pool is "tile" or None')
            return torch.cat(self._parts(), dim=-1)
        if self._split_at is not None and not self._is_matrix_in_use:
            _guard(self._joined, self._parts())
        self._is_matrix_in_use = True
        return self._joined

    def __getitem__(self, name: str) -> Any:
        if name not in self._features:
            raise MissingKeyError(f"there is no feature {name!r}, only {list(self._features)}")
        self._split()
        return self._features[name]

    def __setitem__(self, name: str, value: Any) -> None:
        """Only for `vectors[name] += ...`, which stores the feature that it has changed."""
        if value is None or value is not self._features.get(name):
            raise InvalidTypeError(f"cannot replace {name!r}; take a dict of the features first")

    def __contains__(self, name: object) -> bool:
        return name in self._features

    def __iter__(self) -> Iterator[str]:
        return iter(self._features)

    def __len__(self) -> int:
        return len(self._features)

    def __repr__(self) -> str:
        return f"Vectors({self.features})"

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.features, None, (), self.pooled)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Only the pickles of 0.1 have a state."""
        is_split = all(feature is not None for feature in state["_features"].values())
        joined = None if is_split else state["_joined"]
        Vectors.__init__(self, state["_features"], joined, state["_widths"])

    def _parts(self) -> list[Tensor]:
        return [self._features[name] for name in self.pooled]

    def _may_have_new_part(self) -> bool:
        """Whether a feature was changed in place, which compiled code cannot tell."""
        if torch.compiler.is_compiling():
            return True
        has_new_part = any(map(version_of, self._parts()))
        if has_new_part and self._has_new_matrix():
            raise UsageError(_CHANGED_UNDER.format("a feature", "the result of concat()"))
        return has_new_part

    def _has_new_matrix(self) -> bool:
        if self._joined is None or self._split_at is None or torch.compiler.is_compiling():
            return False
        return version_of(self._joined) != self._split_at

    def _split(self) -> None:
        """Take the features out of the matrix, and again if that was changed in place."""
        if self._pooled is not None and (not self._has_new_matrix() or self._may_have_new_part()):
            return
        joined, self._pooled = self._joined, self.pooled
        assert joined is not None
        parts: Sequence[Tensor]
        if torch.compiler.is_compiling():  # it refuses to change such views, and fuses copies away
            parts = [part.clone() for part in joined.split_with_sizes(self._widths, dim=1)]
            self._joined = None
        else:
            # The first to ask may be logging, without gradients.
            with torch.inference_mode(False), torch.enable_grad():
                parts = self._views_of(joined)
        self._features = {**self._features, **dict(zip(self._pooled, parts, strict=True))}

    def _views_of(self, joined: Tensor) -> Sequence[Tensor]:
        if not joined.requires_grad:
            return joined.tensor_split(list(accumulate(self._widths))[:-1], dim=1)
        # The backward of each slice would fill a whole matrix, and the results of `split` cannot
        # be changed in place. These have neither fault, but autograd takes them for copies.
        parts = torch.unsafe_split_with_sizes(joined, self._widths, dim=1)
        self._split_at = version_of(joined)
        if self._is_matrix_in_use:
            _guard(joined, parts)
        return parts


def _guard(matrix: Tensor, parts: Sequence[Tensor]) -> None:
    """Refuse a backward through a matrix or its parts, once the other was changed in place."""
    # Detached tensors share the versions, and make no circle with the graph.
    whole, pieces, version = matrix.detach(), [part.detach() for part in parts], version_of(matrix)
    from_parts: list[Tensor] = []

    def after_split(gradients: Sequence[Tensor], _: object) -> None:
        if version_of(whole) != version:
            raise UsageError(_CHANGED_UNDER.format("the result of concat()", "each feature"))
        from_parts[:] = gradients

    def at_matrix(gradient: Tensor) -> None:
        is_only_from_parts = bool(from_parts) and from_parts.pop() is gradient
        if not is_only_from_parts and any(map(version_of, pieces)):
            raise UsageError(_CHANGED_UNDER.format("a feature", "the result of concat()"))

    assert parts[0].grad_fn
    parts[0].grad_fn.register_hook(after_split)
    matrix.register_hook(at_matrix)


def _flatten(vectors: Vectors) -> tuple[list[Any], list[list[str]]]:
    return list(vectors.features.values()), [list(vectors), vectors.pooled]


def _flatten_with_keys(vectors: Vectors) -> tuple[list[tuple[Any, Any]], list[list[str]]]:
    values, names = _flatten(vectors)
    return list(zip(map(pytree.MappingKey, vectors), values, strict=True)), names


pytree.register_pytree_node(
    Vectors,
    _flatten,
    lambda values, names: Vectors(dict(zip(names[0], values, strict=True)), pooled=names[1]),
    serialized_type_name="keyrow.Vectors",
    flatten_with_keys_fn=_flatten_with_keys,
)
