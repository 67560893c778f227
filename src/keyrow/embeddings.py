"""The module that looks up and pools all features of a batch."""

from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import Tensor, nn

from keyrow import torch_private
from keyrow.errors import (
    InvalidTypeError,
    InvalidValueError,
    KeyrowError,
)
from keyrow.lookups.feature import Feature, with_parts
from keyrow.lookups.plans import Plans, refuse_export
from keyrow.lookups.prefetching import prefetch
from keyrow.names import parts_of_features
from keyrow.sources.source import Source
from keyrow.vectors import Vectors

__all__ = ["Embeddings", "Feature", "Vectors"]

_ROLES = ("source", "transform")


class Embeddings(nn.Module):
    """A module that looks up and pools all features of a batch together.

    Use it where you would use one `nn.EmbeddingBag` for each feature. A feature's source is the
    attribute `source_<name>` and its transform `transform_<name>`, for the first feature that uses
    it. Those are their names in a checkpoint. Whatever you put in such a place runs from then on,
    for all the features that shared the old one.

    Args:
        features: Each `Feature` by its name, which is its key in the result and, unless it has a
            `column`, in the batch. Their order is that of `concat()`.

    Example:
        >>> import torch, keyrow as kr
        >>> user, tags = kr.Feature(kr.Table(4)), kr.Feature(kr.Table(2), pool="mean")
        >>> emb = kr.Embeddings({"user": user, "tags": tags})
        >>> batch = {"user": torch.tensor([7, 8]), "tags": kr.Ragged.from_lists([[1, 2, 3], []])}
        >>> out = emb(batch)
        >>> out["tags"].shape, out.concat().shape
        (torch.Size([2, 2]), torch.Size([2, 6]))
        >>> emb.stats()["source_tags"]["rows"]
        3
    """

    # By role, each feature's own attribute and the one that it shares. Pickles of 0.1 lack both.
    _attributes: dict[str, dict[str, tuple[str, str]]] | None = None
    _followed_modules: dict[str, Any] | None = None
    _frozen_lookup: Callable[..., Vectors] | None = None

    def __init__(self, features: Mapping[str, Feature]) -> None:
        super().__init__()
        if not isinstance(features, Mapping):
            raise InvalidTypeError(f"features must map names to Features, not be {features!r}")
        if not features:
            raise InvalidValueError("features is empty")
        self._features = dict(features)
        for name, feature in self._features.items():
            if not isinstance(name, str) or not isinstance(feature, Feature):
                raise InvalidTypeError(
                    f"features must map strings to Features, as in {{'user': Feature(table)}}, "
                    f"but {name!r} maps to {type(feature).__name__}"
                )
        self._attributes = _attributes_of(self._features)
        for name, feature in self._features.items():
            for role, (_, shared) in self._attributes[name].items():
                if (part := getattr(feature, role)) is not None:
                    setattr(self, shared, part)
        # Where the vectors go. Rows that live elsewhere are sent there, each distinct one once.
        devices = [parameter.device for parameter in self.parameters()]
        self._device = next((d for d in devices if d.type != "cpu"), torch.device("cpu"))

    @property
    def features(self) -> Mapping[str, Feature]:
        """The features by name, with the sources and transforms that they have now."""
        self._follow_attributes()
        return MappingProxyType(self._features)

    def forward(self, batch: Mapping[str, Any]) -> Vectors:
        """Look up and pool every feature. Call it as `emb(batch)`.

        Args:
            batch: A mapping with B bags of ids for each feature's column, or TorchRec's
                `KeyedJaggedTensor`. A column is a `Ragged`, a `(B,)` or `(B, L)` integer tensor, or
                a tuple `(values, lengths)` or `(values, lengths, weights)`. Other keys are ignored.

        Returns:
            A mapping from each feature's name to its vectors, in the shape that its `pool` gives.
        """
        if self._frozen_lookup:
            return self._frozen_lookup(self._features, self._parts(), batch, self._device)
        if torch.compiler.is_compiling():
            refuse_export()
            return torch.compiler.disable(self._look_up)(batch)
        return self._look_up(batch)

    if TYPE_CHECKING:

        def __call__(self, batch: Any) -> Vectors: ...

    def prefetch(self, batch: Mapping[str, Any]) -> None:
        """Start the host's work for a batch that comes later, on another thread.

        Spilled tables and caches bring its rows in. Tables on a GPU find its ids in their index,
        unless the ids would have to be read from the device. The call waits for none of that, adds
        no id to a table, and changes no result of one.

        If a table that spills or lies on a GPU is sharded, all ranks must call it, since it sends
        the ids to their owners. Call it in the mode in which the batch will be looked up.

        Args:
            batch: The later batch, in any form that `forward` takes.

        Example:
            >>> import torch, keyrow as kr
            >>> emb = kr.Embeddings({"user": kr.Feature(kr.Table(4))})
            >>> now, later = {"user": torch.tensor([7])}, {"user": torch.tensor([8])}
            >>> out = emb(now)
            >>> emb.prefetch(later)  # and then run the dense layers on `out`
        """
        prefetch(self.features, batch, lambda: self._plans.current(self._device, is_lookup=False))

    def stats(self) -> dict[str, dict[str, int]]:
        """Collect the `stats()` of each source that has them, such as a `Table` or a `Cache`.

        Returns:
            The counts by the source's attribute here, so a source that features share comes once.
        """
        named: dict[int, tuple[str, Any]] = {}
        for name, feature in self.features.items():
            named.setdefault(id(feature.source), (attribute_name("source", name), feature.source))
        return {name: source.stats() for name, source in named.values() if hasattr(source, "stats")}

    def __setattr__(self, name: str, value: Any) -> None:
        if name.startswith(_ROLES):
            self._followed_modules = None
        if (
            name.startswith("source")
            and isinstance(value, Source)
            and not isinstance(value, nn.Module)
        ):
            # Torch lets only a module take a module's place.
            torch_private.submodules_of(self).pop(name, None)
        super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        self._followed_modules = None
        super().__delattr__(name)

    def __getstate__(self) -> dict[str, Any]:
        self._follow_attributes()  # or a table that was replaced would be pickled too
        state = dict(super().__getstate__())
        del state["_plans"], state["_followed_modules"]
        return state

    def _follow_attributes(self) -> None:
        """Torch's tools also replace submodules straight in their dict, so that is compared."""
        if torch_private.submodules_of(self) == self._followed_modules:
            return
        self._attributes = self._attributes or _attributes_of(self._features)
        features = {}
        for name, parts in self._parts().items():
            feature = self._features[name]
            # Lookups run outside compiled graphs, and a wrapped table would pass for read-only.
            parts["source"] = torch_private.uncompiled(parts["source"])
            is_same = all(part is getattr(feature, role) for role, part in parts.items())
            try:
                features[name] = feature if is_same else with_parts(feature, **parts)
            except KeyrowError as error:
                raise type(error)(f"a part of feature {name!r} was replaced, but {error}") from None
        self._features, self._plans = features, Plans(features)
        self._followed_modules = dict(torch_private.submodules_of(self))

    def _parts(self) -> dict[str, dict[str, Any]]:
        """What stands now in the places of each feature's source and transform."""
        assert self._attributes

        def held(own: str, shared: str) -> Any:
            return getattr(
                self,
                own if own in torch_private.submodules_of(self) or own in vars(self) else shared,
                None,
            )

        return {
            name: {role: held(*places) for role, places in roles.items()}
            for name, roles in self._attributes.items()
        }

    @torch_private.named(torch_private.CONVERTING)
    def _convert(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        torch_private.convert(super(), fn, recurse)
        self._device = fn(torch.empty(0, device=self._device)).device
        return self

    def _look_up(self, batch: Mapping[str, Any]) -> Vectors:
        self._follow_attributes()
        return Vectors(*self._plans.current(self._device)(batch, self.training))


def use_frozen_lookup(embeddings: Embeddings, look_up: Callable[..., Vectors]) -> None:
    """From now on call `look_up(features, parts, batch, device)` in the place of the kernels.

    The module stays, so that a subclass, its hooks and its attributes go on working.
    """
    vars(embeddings)["_frozen_lookup"] = look_up


def attribute_name(role: str, feature: str) -> str:
    """The attribute for a feature's "source" or "transform". Torch allows no dot in one."""
    return f"{role}_{feature.replace('%', '%25').replace('.', '%2E')}"


@parts_of_features.register
def _parts_of_features(module: Embeddings) -> dict[str, Any]:
    features = module.features.items()
    return {attribute_name(role, n): getattr(f, role) for n, f in features for role in _ROLES}


def _attributes_of(features: Mapping[str, Feature]) -> dict[str, dict[str, tuple[str, str]]]:
    attributes: dict[str, dict[str, tuple[str, str]]] = {name: {} for name in features}
    firsts: dict[int, str] = {}
    for name, feature in features.items():
        for role in _ROLES:
            own, part = attribute_name(role, name), getattr(feature, role)
            attributes[name][role] = own, own if part is None else firsts.setdefault(id(part), own)
    return attributes
