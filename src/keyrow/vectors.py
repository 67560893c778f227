"""The result of a lookup: features by name, most of which lie side by side in one matrix."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import accumulate
from operator import ne
from typing import Any

import torch
from torch import Tensor

from keyrow.errors import InvalidTypeError, InvalidValueError, MissingKeyError, UsageError
from keyrow.torch_private import hook_count, pytree, version_of


# DDP and FSDP look for tensors only in the built-in containers and in dataclasses.
@dataclass(init=False, repr=False, eq=False)
class Vectors(Mapping[str, Any]):
    """What `Embeddings` gives: a read-only mapping from a feature's name to its vectors.

    A pooled feature is a `(B, D)` tensor, a tile is `(B, length, D)`, and a feature without pooling
    is a `Ragged`. A feature may be changed in place, which shows in `concat()`.

    It is a pytree whose leaves are the features, and then the tiles' masks. Its public part is the
    mapping, `concat` and `mask`. The constructor and the other attributes may change.

    Example:
        >>> import torch, keyrow as kr
        >>> emb = kr.Embeddings({"user": kr.Feature(kr.Table(4)), "item": kr.Feature(kr.Table(2))})
        >>> out = emb({"user": torch.tensor([7, 8, 9]), "item": torch.tensor([1, 1, 2])})
        >>> list(out), out["item"].shape, out.concat().shape
        (['user', 'item'], torch.Size([3, 2]), torch.Size([3, 6]))
    """

    features: dict[str, Any]
    masks: dict[str, Tensor]

    def __init__(
        self,
        features: Mapping[str, Any],
        joined: Tensor | None = None,
        widths: Sequence[int] = (),
        pooled: Sequence[str] | None = None,
        masks: Mapping[str, Tensor | Callable[[], Tensor]] | None = None,
    ) -> None:
        """Tools that rebuild a mapping give only the features.

        Args:
            features: Each feature by its name, or None for one that lies in `joined`.
            joined: A `(B, ΣD)` matrix of the features that are None, which is split on demand.
            widths: The D of each feature in `joined`.
            pooled: Without `joined`, the names that `concat` joins. By default, all matrices.
            masks: For each tile its mask, or a function that makes it.
        """
        if joined is None and pooled is None:
            pooled = [n for n, f in features.items() if isinstance(f, Tensor) and f.dim() == 2]
        self._features, self._joined, self._widths, self._pooled = features, joined, widths, pooled
        self._masks = masks or {}
        # In a graph, the versions of the matrix and of its parts when they last agreed.
        self._versions: tuple[int, list[int]] | None = None
        self._is_matrix_in_use = False

    @property  # type: ignore[no-redef]
    def features(self) -> Mapping[str, Any]:
        """The features as a plain dict, for the tools that take dataclasses apart."""
        self._split()
        return self._features

    @features.setter
    def features(self, features: Mapping[str, Any]) -> None:
        Vectors.__init__(self, features, pooled=self.pooled, masks=self._masks)

    @property
    def pooled(self) -> list[str]:
        """The names of the features that `concat` joins."""
        if self._pooled is None:
            return [name for name, feature in self._features.items() if feature is None]
        return list(self._pooled)

    def concat(self) -> Tensor:
        """Put the `(B, D)` features side by side in their declared order, as `(B, ΣD)`.

        Tiles and features without pooling are left out. It takes no copy, unless the mapping was
        built again, or a feature with a gradient was taken out first.
        """
        if self._joined is None or (self._versions and torch.compiler.is_compiling()):
            if not self._pooled:
                raise UsageError(
                    "there is nothing to concatenate: no feature has the shape (B, D). "
                    'Those whose pool is "tile" or None never do.'
                )
            return torch.cat(self._parts(), dim=-1)
        if self._versions and ((has_new_part := self._changes()[1]) or not self._is_matrix_in_use):
            with _in_the_graph():
                self._joined = torch.cat(self._parts(), 1) if has_new_part else self._joined.clone()
            self._versions = self._versions_now()
        self._is_matrix_in_use = True
        return self._joined

    def mask(self, name: str) -> Tensor:
        """Say which places of a tile hold real entries, and which hold padding.

        Args:
            name: A feature whose pool is "tile".

        Returns:
            `(B, length)` bools on the tile's device. They are true at real entries, even where the
            id has no row or its weight is zero. Torch's `key_padding_mask` is the opposite.

        Example:
            >>> import keyrow as kr
            >>> seen = kr.Feature(kr.Table(4), pool="tile", length=3, pad="left")
            >>> out = kr.Embeddings({"seen": seen})({"seen": kr.Ragged.from_lists([[7, 8], []])})
            >>> out.mask("seen").tolist()
            [[False, True, True], [False, False, False]]
        """
        if name not in self._features:
            raise self._no_feature(name)
        mask = self._made_mask(name) if name in self._masks else None
        if isinstance(mask, Tensor) and mask.dtype == torch.bool:
            return mask
        if name not in self._masks and getattr(self._features[name], "ndim", None) != 3:
            raise InvalidValueError(f'feature {name!r} has no mask, since its pool is not "tile"')
        raise UsageError(
            f"the mask of {name!r} was lost when a tool built the result again from its features, "
            "or cast it. Call mask() on what Embeddings gave, and pass the mask along as a tensor."
        )

    @property  # type: ignore[no-redef]
    def masks(self) -> dict[str, Tensor]:
        """The mask of each tile, by its name."""
        return {name: self._made_mask(name) for name in self._masks}

    @masks.setter
    def masks(self, masks: Mapping[str, Tensor]) -> None:
        self._masks = masks

    def __getitem__(self, name: str) -> Any:
        """Give one feature's tensor or `Ragged`.

        Args:
            name: The feature's key in the `features` of the `Embeddings`.
        """
        if name not in self._features:
            raise self._no_feature(name)
        self._split()
        return self._features[name]

    def __setitem__(self, name: str, value: Any) -> None:
        """Only for `vectors[name] += ...`, which stores the feature that it has changed."""
        if value is None or value is not self._features.get(name):
            raise InvalidTypeError(f"cannot replace {name!r}; take a dict of the features first")

    def __contains__(self, name: object) -> bool:
        return name in self._features

    def __iter__(self) -> Iterator[str]:
        """Go through the features' names in their declared order."""
        return iter(self._features)

    def __len__(self) -> int:
        """Count the features."""
        return len(self._features)

    def __repr__(self) -> str:
        return f"Vectors({self.features})"

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.features, None, (), self.pooled, self.masks)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Only the pickles of 0.1 have a state."""
        is_split = all(feature is not None for feature in state["_features"].values())
        joined = None if is_split else state["_joined"]
        Vectors.__init__(self, state["_features"], joined, state["_widths"])

    def _no_feature(self, name: str) -> MissingKeyError:
        return MissingKeyError(f"there is no feature {name!r}, only {list(self._features)}")

    def _made_mask(self, name: str) -> Tensor:
        return mask() if callable(mask := self._masks[name]) else mask

    def _parts(self) -> list[Tensor]:
        return [self._features[name] for name in self.pooled]

    def _versions_now(self) -> tuple[int, list[int]]:
        assert self._joined is not None
        # `detach_` changes a tensor but not its version. So does a hook, such as that by which
        # FSDP2 learns of a backward, and the matrix's gradient must not pass it by.
        parts = [version_of(p) + hook_count(p) if p.requires_grad else -1 for p in self._parts()]
        return version_of(self._joined), parts

    def _changes(self) -> tuple[bool, bool]:
        """Whether the matrix was changed in place, and whether a part was."""
        is_matrix_new, is_part_new = map(ne, self._versions_now(), self._versions or ())
        if is_matrix_new and is_part_new:
            raise UsageError(
                "both a feature and the result of concat() were changed in place, so they no "
                "longer agree; change a clone of one of them"
            )
        return is_matrix_new, is_part_new

    def _split(self) -> None:
        """Take the features out of the matrix, and again if that was changed in place."""
        is_compiling = torch.compiler.is_compiling()
        if self._pooled is not None and (is_compiling or not self._has_new_matrix()):
            return
        joined, self._pooled, widths = self._joined, self.pooled, list(self._widths)
        assert joined is not None
        parts: Sequence[Tensor]
        if is_compiling:  # it refuses to change such views, and fuses copies away
            parts, self._joined = [part.clone() for part in joined.split(widths, dim=1)], None
        else:
            with _in_the_graph():
                parts = _parts_of(joined, widths, self._is_matrix_in_use)
        self._features = {**self._features, **dict(zip(self._pooled, parts, strict=True))}
        if joined.requires_grad and not is_compiling:
            self._versions = self._versions_now()

    def _has_new_matrix(self) -> bool:
        if not self._versions or self._joined is None:
            return False
        return version_of(self._joined) != self._versions[0] and self._changes()[0]


@contextmanager
def _in_the_graph() -> Iterator[None]:
    """The first to ask may be logging, without gradients."""
    with torch.inference_mode(False), torch.enable_grad():
        yield


def _parts_of(matrix: Tensor, widths: list[int], is_in_use: bool) -> Sequence[Tensor]:
    """Parts that may be changed in place.

    In a graph, the backward of each slice would fill a whole matrix, and the results of `split`
    cannot be changed. So autograd takes these for copies, which is safe only while nobody else has
    the matrix.
    """
    if not matrix.requires_grad:
        return matrix.tensor_split(list(accumulate(widths))[:-1], dim=1)
    return torch.unsafe_split_with_sizes(matrix.clone() if is_in_use else matrix, widths, dim=1)


@dataclass(frozen=True)
class _MaskKey:
    """The step to a mask, in the path of a pytree's leaf."""

    name: str

    def __str__(self) -> str:
        return f".mask({self.name!r})"

    def get(self, vectors: Vectors) -> Tensor:
        return vectors.mask(self.name)


def _flatten(vectors: Vectors) -> tuple[list[Any], list[list[str]]]:
    """Masks are leaves, so that they follow their tiles to another device or into a slice."""
    masks = vectors.masks
    return [*vectors.features.values(), *masks.values()], [[*vectors], vectors.pooled, [*masks]]


def _unflatten(leaves: Any, names: list[list[str]]) -> Vectors:
    (features, pooled, tiles), leaves = names, list(leaves)
    masks = dict(zip(tiles, leaves[len(features) :], strict=True))
    # Dynamo of torch 2.6 fails on a `zip` here.
    by_name = {name: leaves[number] for number, name in enumerate(features)}
    return Vectors(by_name, pooled=pooled, masks=masks)


def _flatten_with_keys(vectors: Vectors) -> tuple[list[tuple[Any, Any]], list[list[str]]]:
    values, names = _flatten(vectors)
    keys = [*map(pytree.MappingKey, vectors), *map(_MaskKey, names[2])]
    return list(zip(keys, values, strict=True)), names


pytree.register_pytree_node(
    Vectors,
    _flatten,
    _unflatten,
    serialized_type_name="keyrow.Vectors",
    flatten_with_keys_fn=_flatten_with_keys,
)
