"""Features: which batch column goes through which source, and how its rows are pooled."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from types import MappingProxyType
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from keyrow.arguments import one_of, whole_number
from keyrow.devices import send
from keyrow.errors import (
    InvalidTypeError,
    InvalidValueError,
    KeyrowError,
    MissingKeyError,
    UsageError,
)
from keyrow.pooling.bags import MODES, Bags, parse
from keyrow.pooling.distinct import distinct_all
from keyrow.pooling.jobs import Pooling
from keyrow.ragged import Ragged
from keyrow.sources.source import (
    Source,
    checked_rows,
    examples_of,
    keys_beside,
    needs_keys,
    without_missing,
)
from keyrow.tables.lookup import refuse_during_backward
from keyrow.tables.pooled import Request, plan, pool
from keyrow.tables.table import Table

__all__ = ["Embeddings", "Feature", "Vectors"]

_ROLES = ("source", "transform")
_UNPOOLED = ("tile", None)
_MODES = {pool: MODES.get(pool or "", MODES["sum"]) for pool in (*MODES, *_UNPOOLED)}


@dataclass(frozen=True, eq=False)
class Feature:
    """One column of ids, the source of its rows, and their pooling.

    Args:
        source: A `Table`, `MappedTable`, `Cache` or other `Source`. Features may share one.
        pool: "sum", "mean", "weighted_mean", "sqrtn" or "max" give `(B, D)`. "tile" gives
            `(B, length, D)`, padded with zeros on the right. None gives a `Ragged` of rows.
        column: The batch key; by default the feature's own name.
        length: How many entries of each bag "tile" keeps. The others are not looked up.
        keep: Whether those are the "first" or the "last" ones.
        transform: A module applied once to each distinct row that is found, before pooling.
        wait: Whether to wait for a `Cache`'s store. By default only in eval mode.
    """

    source: Source
    _: KW_ONLY
    pool: str | None = "sum"
    column: str | None = None
    length: int | None = None
    keep: str = "first"
    transform: nn.Module | None = None
    wait: bool | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.source, Source):
            raise InvalidTypeError(
                "source must be a Table, a MappedTable, a Cache or another Source, "
                f"not {type(self.source).__name__}"
            )
        one_of(self.pool, "pool", _MODES)
        one_of(self.keep, "keep", ["first", "last"])
        one_of(self.wait, "wait", [None, True, False])
        if self.pool == "tile":
            if self.length is None:
                raise InvalidValueError('pool="tile" needs a length')
            whole_number(self.length, "length")
        elif self.length is not None or self.keep != "first":
            raise InvalidValueError(f'length and keep are for pool="tile", not for {self.pool!r}')
        if not isinstance(self.column, str | None):
            raise InvalidTypeError(f"column must be a string, not {self.column!r}")
        if not isinstance(self.transform, nn.Module | None):
            raise InvalidTypeError(f"transform must be an nn.Module, not {self.transform!r}")
        if not self.source.dtype.is_floating_point and (
            self.pool not in _UNPOOLED or self.transform is not None
        ):
            raise InvalidValueError(
                f'a source of {self.source.dtype} allows only pool=None or "tile", and no transform'
            )


class Vectors(Mapping[str, Any]):
    """What `Embeddings` gives: a read-only mapping from feature name to tensor or `Ragged`."""

    def __init__(
        self, features: dict[str, Any], joined: Tensor | None, widths: Sequence[int]
    ) -> None:
        """The features that are None lie side by side in `joined`. They are split off on demand."""
        self._features, self._joined, self._widths = features, joined, widths

    def concat(self) -> Tensor:
        """The `(B, D)` features side by side, in their declared order, without a copy."""
        if self._joined is None:
            raise UsageError('there is nothing to concatenate: every pool is "tile" or None')
        return self._joined

    def __getitem__(self, name: str) -> Any:
        if name not in self._features:
            raise MissingKeyError(f"there is no feature {name!r}, only {list(self._features)}")
        if self._features[name] is None:
            self._split()
        return self._features[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._features)

    def __len__(self) -> int:
        return len(self._features)

    def __repr__(self) -> str:
        return f"Vectors({dict(self)})"

    def _split(self) -> None:
        assert self._joined is not None
        with torch.enable_grad():  # the first to ask may be logging, under no_grad
            views = self._joined.split_with_sizes(self._widths, dim=1)
        names = [name for name, value in self._features.items() if value is None]
        self._features = self._features | dict(zip(names, views, strict=True))


@dataclass(slots=True)
class _Input:
    """A feature's ids and bags. `whole` is the bags as they came; `kept` says what a tile took."""

    ids: Tensor
    bags: Bags
    whole: Bags
    kept: Tensor | None = None


class Embeddings(nn.Module):
    """Looks up and pools all features of a batch together, in a few kernel launches.

    A feature's source is the attribute `source_<name>` and its transform `transform_<name>`, for
    the first feature that uses it. Those are their names in a checkpoint. Whatever takes such a
    place runs from then on, for all the features that shared the old one.

    >>> emb = Embeddings({"user": Feature(Table(4)), "tags": Feature(Table(2), pool="mean")})
    >>> out = emb({"user": torch.tensor([7, 8]), "tags": Ragged.from_lists([[1, 2], []])})
    >>> out["tags"].shape, out.concat().shape
    (torch.Size([2, 2]), torch.Size([2, 6]))
    """

    # By role, each feature's own attribute and the one that it shares. Pickles of 0.1 lack both.
    _attributes: dict[str, dict[str, tuple[str, str]]] | None = None
    _followed_modules: dict[str, Any] | None = None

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
        """Pool the batch's columns, each a `Ragged`, or a `(B,)` or `(B, L)` tensor of ids."""
        if torch.compiler.is_compiling():
            return torch.compiler.disable(self._look_up)(batch)
        return self._look_up(batch)

    def __setattr__(self, name: str, value: Any) -> None:
        if name.startswith(_ROLES):
            self._followed_modules = None
        if (
            name.startswith("source")
            and isinstance(value, Source)
            and not isinstance(value, nn.Module)
        ):
            self._modules.pop(name, None)  # torch lets only a module take a module's place
        super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        self._followed_modules = None
        super().__delattr__(name)

    def _follow_attributes(self) -> None:
        """Torch's tools also replace submodules straight in `_modules`, so that is compared."""
        if self._modules == self._followed_modules:
            return
        self._attributes = self._attributes or _attributes_of(self._features)
        held: dict[str, Any] = vars(self) | self._modules
        features = {}
        for name, feature in self._features.items():
            roles = self._attributes[name].items()
            parts: Any = {role: held.get(own, held.get(shared)) for role, (own, shared) in roles}
            # Lookups run outside compiled graphs, and a wrapped table would pass for read-only.
            parts["source"] = getattr(parts["source"], "_orig_mod", parts["source"])
            is_same = all(part is getattr(feature, role) for role, part in parts.items())
            try:
                features[name] = feature if is_same else replace(feature, **parts)
            except KeyrowError as error:
                raise type(error)(f"a part of feature {name!r} was replaced, but {error}") from None
        self._features, self._followed_modules = features, dict(self._modules)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        super()._apply(fn, recurse)
        self._device = fn(torch.empty(0, device=self._device)).device
        return self

    def _look_up(self, batch: Mapping[str, Any]) -> Vectors:
        refuse_during_backward()
        self._follow_attributes()
        inputs = self._parse(batch)
        # Tables come last, so that they stay unchanged if anything else fails.
        poolings: dict[str, Pooling] = {}
        requests: dict[str, Request] = {}
        for name, feature in self._features.items():
            source, given, mode = feature.source, inputs[name], _MODES[feature.pool]
            if isinstance(source, Table):
                distinct = feature.transform is not None or source.device != self._device
                requests[name] = Request(source, given.ids, given.bags, mode, distinct)
            else:
                poolings[name] = self._read(name, given, mode, batch)
        poolings.update(zip(requests, plan(list(requests.values())), strict=True))
        return self._pool(poolings, inputs)

    def _parse(self, batch: Mapping[str, Any]) -> dict[str, _Input]:
        if not hasattr(batch, "keys"):
            raise InvalidTypeError(f"batch must be a mapping, not {type(batch).__name__}")
        columns: dict[str, tuple[Tensor, Bags]] = {}
        inputs = {}
        for name, feature in self._features.items():
            column = name if feature.column is None else feature.column
            if column not in columns:
                columns[column] = parse(_value(batch, column, name), f"batch[{column!r}]")
            ids, bags = columns[column]
            if bags.weights is not None and not feature.source.dtype.is_floating_point:
                raise InvalidValueError(f"feature {name!r} reads integers, which take no weights")
            if feature.length is not None:
                places, kept = bags.tiled(feature.length, feature.keep == "last")
                inputs[name] = _Input(
                    ids if len(kept) == len(ids) else ids[kept], places, bags, kept
                )
            else:
                inputs[name] = _Input(ids, bags if feature.pool else bags.unpooled(), bags)
        if len({bags.count for _, bags in columns.values()}) > 1:
            sizes = {column: bags.count for column, (_, bags) in columns.items()}
            raise InvalidValueError(f"the batch's columns have different batch sizes: {sizes}")
        return inputs

    def _read(self, name: str, given: _Input, mode: int, batch: Mapping[str, Any]) -> Pooling:
        """Read each distinct row once from a source that is not trained."""
        feature = self._features[name]
        source = feature.source
        [(ids, reverse)] = distinct_all([given.ids.numpy()])
        wait = not self.training if feature.wait is None else feature.wait
        read = source.read if wait else getattr(source, "lookup", source.read)
        options = {}
        if needs_keys(source):
            column = name if feature.column is None else feature.column
            keys = _keys(batch, column, given)
            examples = examples_of(reverse, len(ids))
            if given.kept is not None:
                examples = given.kept.numpy()[examples]
            options["keys"] = [keys[position] for position in examples.tolist()]
        rows, found = checked_rows(source, read(torch.from_numpy(ids), **options), len(ids))
        if feature.transform is not None:
            rows, reverse = without_missing(rows, found, reverse)
        rows = rows.float() if rows.is_floating_point() else rows
        return Pooling.of_matrix(rows, reverse, given.bags, mode)

    def _pool(self, poolings: dict[str, Pooling], inputs: dict[str, _Input]) -> Vectors:
        joined: dict[str, Pooling] = {}
        apart: dict[str, Pooling] = {}
        results: dict[str, Any] = dict.fromkeys(self._features)
        for name, feature in self._features.items():
            pooling = poolings[name]
            if pooling.lookup is None:
                pooling.rows = send(pooling.rows, self._device)  # type: ignore[arg-type]
            if feature.transform is not None:
                pooling = _transformed(pooling, feature.transform, name)
            if feature.pool not in _UNPOOLED:
                joined[name] = pooling
            elif feature.source.dtype.is_floating_point:
                apart[name] = pooling
            else:
                results[name] = _exact_rows(pooling)

        outputs = [[pooling] for pooling in apart.values()] + [[*joined.values()]] * bool(joined)
        matrices = pool(outputs) if outputs else ()
        results.update(zip(apart, matrices, strict=False))
        for name, feature in self._features.items() if len(joined) < len(results) else ():
            rows, whole = results[name], inputs[name].whole
            if feature.pool == "tile":
                results[name] = rows.view(whole.count, feature.length, rows.shape[1])
            elif feature.pool is None:
                results[name] = Ragged._trusted(rows, send(whole.offsets_tensor(), rows.device))
        widths = [pooling.width for pooling in joined.values()]
        return Vectors(results, matrices[-1] if joined else None, widths)


def _attributes_of(features: Mapping[str, Feature]) -> dict[str, dict[str, tuple[str, str]]]:
    attributes: dict[str, dict[str, tuple[str, str]]] = {name: {} for name in features}
    firsts: dict[int, str] = {}
    for name, feature in features.items():
        for role in _ROLES:
            own, part = (
                f"{role}_{name.replace('%', '%25').replace('.', '%2E')}",
                getattr(feature, role),
            )
            attributes[name][role] = own, own if part is None else firsts.setdefault(id(part), own)
    return attributes


def _value(batch: Mapping[str, Any], column: str, name: str) -> Any:
    if column not in batch:
        raise MissingKeyError(
            f"feature {name!r} reads batch[{column!r}], but the batch has only {list(batch.keys())}"
        )
    return batch[column]


def _keys(batch: Mapping[str, Any], column: str, given: _Input) -> list[Any]:
    """The original value of each id in the column."""
    beside, name = keys_beside(batch, column), f"{column}.keys"
    keys = beside.tolist() if hasattr(beside, "tolist") else list(beside)
    if keys and isinstance(keys[0], list | tuple):
        keys = [key for bag in keys for key in bag]
    if len(keys) != given.whole.entries:
        raise InvalidValueError(
            f"batch[{name!r}] has {len(keys)} keys for {given.whole.entries} ids"
        )
    return keys


def _transformed(pooling: Pooling, transform: nn.Module, name: str) -> Pooling:
    assert isinstance(pooling.rows, Tensor)
    rows = transform(pooling.rows)
    if not isinstance(rows, Tensor) or rows.dim() != 2 or len(rows) != len(pooling.rows):
        given = tuple(rows.shape) if isinstance(rows, Tensor) else type(rows).__name__
        raise InvalidValueError(
            f"the transform of feature {name!r} must give a row for each row, but for "
            f"{tuple(pooling.rows.shape)} it gave {given}"
        )
    return Pooling.of_matrix(rows.float(), pooling.slots, pooling.bags, pooling.mode)


def _exact_rows(pooling: Pooling) -> Tensor:
    """Integer rows in bags of one entry or none, which no float may touch."""
    assert isinstance(pooling.rows, Tensor)
    rows, slots, offsets = pooling.rows, pooling.slots, pooling.bags.offsets
    if offsets is not None:
        slots = np.full(pooling.bags.count, len(rows))
        slots[offsets[1:] > offsets[:-1]] = pooling.slots
        rows = torch.cat([rows, rows.new_zeros(1, pooling.width)])
    return rows[send(torch.from_numpy(slots), rows.device)]
